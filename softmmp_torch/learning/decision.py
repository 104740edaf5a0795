"""The last link: from scores and strangeness to probabilities and one confidence, for either network.

A label may be wrong because the input is ambiguous between classes, or unfamiliar to them all.
The confidence is low in either case.
"""

import torch
from torch import Tensor

from softmmp_torch.learning.calibration import calibrated_log_proba
from softmmp_torch.learning.fitted import Fitted

WARY = 2.0
"""The strangeness at which the odds of a mistake count double, as in Xia and Bouganis's SIRC (2022)."""
FOREIGN = 3.3
"""The strangeness at which an input is as likely as not to belong to no class."""
STEEP = 5.0


class Decision(Fitted):
    calibration: Tensor
    """The temperature and the power of `calibrated_log_proba`."""

    def forward(self, scores: Tensor) -> Tensor:
        return calibrated_log_proba(scores, self.calibration)

    @staticmethod
    def doubts(log_proba: Tensor, strangeness: Tensor) -> tuple[Tensor, Tensor]:
        """The odds against the label: for being ambiguous, and for being unfamiliar."""
        ambiguous = (-log_proba.amax(1, keepdim=True) + log_proba).double().exp().sum(1) - 1
        t = strangeness.clamp(max=30)
        return ambiguous, ambiguous * (2 * (t - WARY)).exp() + (STEEP * (t - FOREIGN)).exp()

    @classmethod
    def confidence(cls, log_proba: Tensor, strangeness: Tensor) -> Tensor:
        ambiguous, unfamiliar = cls.doubts(log_proba, strangeness)
        return 1 / (1 + ambiguous + unfamiliar)

    @staticmethod
    def share_stranger(strangeness: Tensor) -> Tensor:
        return torch.special.erfc(strangeness / 2**0.5) / 2
