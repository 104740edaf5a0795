"""The last link: from class scores and an outlier score to probabilities, a label and its confidence.

A label may be wrong because the input is ambiguous between classes, or unfamiliar to them all.
The confidence is low in either case.
"""

from typing import Self

import torch
from torch import Tensor

from softmmp_torch.decisions.calibration import calibrated_log_proba
from softmmp_torch.fitted import FittedModule

DOUBLING_SCORES = 1.0, 2.0
MAX_AUROC_LOSS = 0.01
"""The lower score knows unknown classes better. It is taken if it costs at most this in knowing mistakes."""
MIN_MISTAKES = 10
OUTLIER_SCORE = 3.3
"""The outlier score at which an input is as likely as not to belong to no class."""
OUTLIER_SLOPE = 5.0
"""Of the log-odds of belonging to no class, against the outlier score."""


class Decision(FittedModule):
    calibration: Tensor
    """The temperature and the power of `calibrated_log_proba`."""
    biases: Tensor
    log_class_weights: Tensor
    """As in scikit-learn, `class_weight` moves the probabilities that are reported."""
    offsets: Tensor
    """`[classes]`: added to the log-probabilities to choose the label, in the role of the paper's log κ."""
    costs: Tensor
    """`[true, predicted]`, or empty. With costs, the label is that of the least expected cost."""
    doubling_score: Tensor
    """The outlier score at which the odds of a mistake count double, as in Xia and Bouganis's SIRC (2022)."""

    @classmethod
    def neutral(cls, n_classes: int) -> Self:
        """The softmax of the scores, and its most probable class."""
        zeros = {name: torch.zeros(n_classes) for name in ("biases", "log_class_weights", "offsets")}
        return cls(
            calibration=torch.ones(2),
            costs=torch.zeros(0, n_classes),
            doubling_score=torch.tensor(max(DOUBLING_SCORES)),
            **zeros,
        )

    def forward(self, scores: Tensor) -> Tensor:
        """The log of `predict_proba`."""
        return calibrated_log_proba(scores, self.calibration, self.biases + self.log_class_weights)

    def label(self, log_proba: Tensor) -> Tensor:
        if len(self.costs):
            return (log_proba.exp() @ self.costs.to(log_proba.dtype)).argmin(1)
        return (log_proba + self.offsets).argmax(1)

    def odds_against(self, log_proba: Tensor, label: Tensor) -> Tensor:
        """That another class than `label` is the true one, at the classes' real frequencies."""
        real = (log_proba - self.log_class_weights).double()
        return (real - real.gather(1, label[:, None])).clamp(max=600).exp().sum(1) - 1

    def confidence(self, odds_against: Tensor, outlier_score: Tensor) -> Tensor:
        """The outlier score multiplies the odds of a mistake, and far out it rejects by itself."""
        t = outlier_score.clamp(max=30)
        foreign = (OUTLIER_SLOPE * (t - OUTLIER_SCORE)).exp()
        return 1 / (1 + odds_against * (1 + (2 * (t - self.doubling_score)).exp()) + foreign)

    def with_doubling_score(self, log_proba: Tensor, outlier_score: Tensor, labels: Tensor) -> Self:
        """The one that suits these held-out samples."""
        best = log_proba.argmax(1)
        odds, right = self.odds_against(log_proba, best), best == labels
        eager, usual = (self.replace(doubling_score=torch.tensor(score)) for score in DOUBLING_SCORES)
        ranks = (each.confidence(odds, outlier_score).argsort().argsort() for each in (usual, eager))
        lost = torch.sub(*ranks)[right].sum() / (right.sum() * (~right).sum()).clamp(min=1)
        return eager if lost <= MAX_AUROC_LOSS and (~right).sum() >= MIN_MISTAKES else usual


def p_value(outlier_score: Tensor) -> Tensor:
    return torch.special.erfc(outlier_score / 2**0.5) / 2
