"""The last link: from class scores and an outlier score to probabilities and one confidence.

A label may be wrong because the input is ambiguous between classes, or unfamiliar to them all.
The confidence is low in either case.
"""

import torch
from torch import Tensor

from softmmp_torch.decisions.calibration import calibrated_log_proba
from softmmp_torch.fitted import FittedModule

DOUBLING_SCORE = 2.0
"""The outlier score at which the odds of a mistake count double, as in Xia and Bouganis's SIRC (2022)."""
OUTLIER_SCORE = 3.3
"""The outlier score at which an input is as likely as not to belong to no class."""
OUTLIER_SLOPE = 5.0


class Decision(FittedModule):
    calibration: Tensor
    """The temperature and the power of `calibrated_log_proba`."""

    def forward(self, scores: Tensor) -> Tensor:
        return calibrated_log_proba(scores, self.calibration)

    @staticmethod
    def odds_against(log_proba: Tensor, outlier_score: Tensor) -> tuple[Tensor, Tensor]:
        """The odds against the label: for being ambiguous, and for being unfamiliar."""
        ambiguous = (-log_proba.amax(1, keepdim=True) + log_proba).double().exp().sum(1) - 1
        t = outlier_score.clamp(max=30)
        return ambiguous, ambiguous * (2 * (t - DOUBLING_SCORE)).exp() + (
            OUTLIER_SLOPE * (t - OUTLIER_SCORE)
        ).exp()

    @classmethod
    def confidence(cls, log_proba: Tensor, outlier_score: Tensor) -> Tensor:
        ambiguous, unfamiliar = cls.odds_against(log_proba, outlier_score)
        return 1 / (1 + ambiguous + unfamiliar)

    @staticmethod
    def p_value(outlier_score: Tensor) -> Tensor:
        return torch.special.erfc(outlier_score / 2**0.5) / 2
