"""The last link: from class scores and an outlier score to probabilities, a label and its
confidence.

A label may be wrong because the input is ambiguous between classes, or unfamiliar to them all.
The confidence is low in either case.
"""

from typing import Self

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from softmmp_torch.states import FittedModule

DOUBLING_SCORES = 1.0, 2.0
MAX_AUROC_LOSS = 0.01
"""The lower score knows unknown classes better. It is taken if it costs at most this in knowing
mistakes."""
MIN_MISTAKES = 10
OUTLIER_SCORE = 3.3
"""The outlier score at which an input is as likely as not to belong to no class."""
OUTLIER_SLOPE = 5.0
"""The slope of the log-odds of belonging to no class, against the outlier score."""
POWERS = 0.2, 2.0
SLOPE_PRIOR, BIAS_PRIOR = 1.0, 0.3
"""The deviations of the normal priors on a covariate's slope, and on the rest of each class's
bias."""


def calibrated_log_proba(scores: Tensor, calibration: Tensor, biases: Tensor) -> Tensor:
    """log softmax(bias - (deficit / temperature) ^ power), for each class's deficit from the best
    score.

    The power tames the long tail of a density's deficits.
    """
    temperature, power = calibration
    # At 0 the power has no gradient.
    deficits = (scores.amax(1, keepdim=True) - scores).clamp(min=1e-30)
    return (biases.to(scores.dtype) - (deficits / temperature) ** power).log_softmax(1)


@torch.enable_grad()
def fit_calibration(
    scores: Tensor,
    labels: Tensor,
    weights: Tensor,
    covariates: Tensor,
    is_judged: Tensor,
    design_effect: int = 1,
) -> tuple[Tensor, Tensor]:
    """The temperature and the power, and the classes' biases, with the least log-loss.

    A class has few mistakes to learn its bias from. So the biases are mostly a linear function of
    `covariates`, `[classes, any]`, such as the log of each class's share. A class that could not
    be held out is not `is_judged`: it takes no part, and gets no bias. It takes `design_effect`
    samples to be worth an independent one.
    """
    if is_judged.sum() < 2:
        is_judged = torch.ones_like(is_judged)
    scores = scores[:, is_judged].double()
    labels = (is_judged.cumsum(0) - 1)[labels]
    covariates = covariates[is_judged]
    weights = weights.double() / weights.sum()
    size = 1 / float(weights.square().sum()) / design_effect
    covariates = covariates.double() - covariates.double().mean(0)
    rivals = scores.scatter(1, scores.argmax(1, keepdim=True), -torch.inf).argmax(1)
    # As in Platt scaling, allow for one error more than was seen, or a clean sheet means certainty.
    smoothing = 1 / (len(labels) / design_effect + 2)
    basis = torch.cat([SLOPE_PRIOR * covariates, BIAS_PRIOR * torch.eye(scores.shape[1])], dim=1)

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        x = torch.tensor(values, requires_grad=True)
        log_p = calibrated_log_proba(scores, x[:2].exp(), basis @ x[2:])
        own, other = (log_p.gather(1, classes[:, None])[:, 0] for classes in (labels, rivals))
        total = x[2:].square().sum() / 2 - size * own.lerp(other, smoothing) @ weights
        return total.item(), torch.autograd.grad(total, x)[0].numpy()

    typical = np.log(
        float((scores.amax(1) - scores.gather(1, rivals[:, None])[:, 0]).mean()) + 1e-12
    )
    bounds = [(typical - 12, typical + 6), tuple(np.log(POWERS)), *[(None, None)] * basis.shape[1]]
    start = np.append([typical - 2, 0.0], np.zeros(basis.shape[1]))
    x = torch.from_numpy(minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds).x)
    biases = torch.zeros(len(is_judged)).masked_scatter(is_judged, (basis @ x[2:]).float())
    return x[:2].exp(), biases


def log_loss(log_proba: Tensor, labels: Tensor, weights: Tensor) -> float:
    return -float((log_proba.gather(1, labels[:, None])[:, 0] * weights).sum() / weights.sum())


class Decision(FittedModule):
    calibration: Tensor
    """The temperature and the power of `calibrated_log_proba`."""
    biases: Tensor
    log_class_weights: Tensor
    """As in scikit-learn, `class_weight` moves the probabilities that are reported."""
    offsets: Tensor
    """`[classes]`: added to the log-probabilities to choose the label, in the role of the paper's
    log κ."""
    costs: Tensor
    """`[true, predicted]`, or empty. With costs, the label is that of the least expected cost."""
    doubling_score: Tensor
    """The outlier score at which the odds of a mistake count double, as in Xia and Bouganis's SIRC
    (2022)."""

    @classmethod
    def neutral(cls, n_classes: int) -> Self:
        """The softmax of the scores, and its most probable class."""
        zeros = {
            name: torch.zeros(n_classes) for name in ("biases", "log_class_weights", "offsets")
        }
        no_costs = torch.zeros(0, n_classes)
        usual = torch.tensor(max(DOUBLING_SCORES))
        return cls(calibration=torch.ones(2), costs=no_costs, doubling_score=usual, **zeros)

    def calibrated(
        self, scores: Tensor, labels: Tensor, weights: Tensor, sizes: Tensor, design_effect: int = 1
    ) -> Self:
        """Return this decision with the calibration and the biases that suit held-out scores.

        `sizes` are the classes' weights among all the samples, in units of the average sample.
        Those give the classes' shares, whichever samples happened to be held out.
        """
        held = labels.bincount(weights.double(), minlength=len(sizes))
        is_judged = (held > 0) | (sizes == 0)
        covariates = torch.stack([sizes.log1p(), self.log_class_weights, self.biases], dim=1)
        weights = weights * (sizes / held)[labels]
        calibration, biases = fit_calibration(
            scores, labels, weights, covariates, is_judged, design_effect
        )
        return self.replace(calibration=calibration, biases=biases)

    def forward(self, scores: Tensor) -> Tensor:
        """The log of `predict_proba`."""
        return calibrated_log_proba(scores, self.calibration, self.biases + self.log_class_weights)

    def label(self, log_proba: Tensor) -> Tensor:
        if len(self.costs):
            return (log_proba.exp() @ self.costs.to(log_proba.dtype)).argmin(1)
        return (log_proba + self.offsets).argmax(1)

    def odds_against(self, log_proba: Tensor, label: Tensor) -> Tensor:
        """The odds that another class than `label` is the true one, at the classes' real
        frequencies."""
        real = (log_proba - self.log_class_weights).double()
        return (real - real.gather(1, label[:, None])).clamp(max=600).exp().sum(1) - 1

    def confidence(self, odds_against: Tensor, outlier_score: Tensor) -> Tensor:
        """The outlier score multiplies the odds of a mistake, and far out it rejects by itself."""
        t = outlier_score.clamp(max=30)
        foreign = (OUTLIER_SLOPE * (t - OUTLIER_SCORE)).exp()
        return 1 / (1 + odds_against * (1 + (2 * (t - self.doubling_score)).exp()) + foreign)

    def with_doubling_score(self, log_proba: Tensor, outlier_score: Tensor, labels: Tensor) -> Self:
        """This decision with the doubling score that suits these held-out samples."""
        best = log_proba.argmax(1)
        odds = self.odds_against(log_proba, best)
        right = best == labels
        eager, usual = (
            self.replace(doubling_score=torch.tensor(score)) for score in DOUBLING_SCORES
        )
        ranks = (
            each.confidence(odds, outlier_score).argsort().argsort() for each in (usual, eager)
        )
        lost = torch.sub(*ranks)[right].sum() / (right.sum() * (~right).sum()).clamp(min=1)
        return eager if lost <= MAX_AUROC_LOSS and (~right).sum() >= MIN_MISTAKES else usual


def p_value(outlier_score: Tensor) -> Tensor:
    # As onnxruntime needs it.
    t = outlier_score.float() if torch.compiler.is_compiling() else outlier_score
    return torch.special.erfc(t / 2**0.5).to(outlier_score) / 2
