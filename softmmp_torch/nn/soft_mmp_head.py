"""The Soft-MMP head: a mixture for each class, its pseudo-probability, and their loss."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from softmmp_torch.checks import check_number
from softmmp_torch.nn.head import Head, across_ranks
from softmmp_torch.nn.mixture import diagonal_coefficients, mix
from softmmp_torch.nn.precision import full_precision, widened
from softmmp_torch.nn.soft_mmp import PseudoProbability, SoftMMPLoss, pseudo_probability

RUNNING_SAMPLES = 32.0
"""A class's mixture is centred on the mean of about this many of its latest samples."""
VARIANCE_FLOOR = 0.1
INITIAL_BETA = 7.0
"""The first β, times the count of features."""
PEAK_SCORE = 4.0
"""The first score at the centre of a class. The loss draws the class's samples up to it."""
SOFT_MMP_WEIGHT, PEAK_WEIGHT = 0.3, 0.05
"""The weights beside the cross-entropy's. Much more of either kept a weak backbone from learning."""


class SoftMMPHead(Head):
    """A classification head for any backbone, whose confidence also falls far from every class.

    >>> head = SoftMMPHead(in_features=8, n_classes=3)
    >>> features, labels = torch.randn(5, 8), torch.tensor([0, 1, 2, 0, 1])
    >>> head.loss(features, labels).backward()
    >>> head(features).shape
    torch.Size([5, 3])

    The mixtures are diagonal. They start from the first batch and follow the backbone: in training
    mode, `loss` centres each class on its latest samples, and takes the features' scale from them.

    Args:
        in_features: The width of the backbone's output.
        n_classes: The labels run from 0 to one less than this.
        n_components: Gaussians in each class's mixture.
    """

    sums: Tensor
    """`[classes, features + 2]`: fading sums of the features, of their mean square, and of 1."""

    def __init__(self, in_features: int, n_classes: int, n_components: int = 1) -> None:
        super().__init__()
        for name, value in {
            "in_features": in_features,
            "n_classes": n_classes,
            "n_components": n_components,
        }.items():
            check_number(name, value, whole=True, least=1)
        shape = n_classes, n_components, in_features
        self.logits = nn.Parameter(torch.zeros(shape[:2]))
        self.offsets = nn.Parameter(0.1 * torch.randn(shape) * (n_components > 1))
        self.log_variances = nn.Parameter(torch.full(shape, math.log(1 - VARIANCE_FLOOR)))
        self.pseudo = PseudoProbability(
            n_classes, kappa=math.exp(PEAK_SCORE), beta=INITIAL_BETA / in_features
        )
        self.objective = SoftMMPLoss(n_classes)
        self.register_buffer("sums", torch.zeros(n_classes, in_features + 2))

    def forward(self, features: Tensor) -> Tensor:
        with full_precision(features):
            total = self.sums.sum(0)
            centre, square = (total[:-1] / total[-1].clamp(min=1)).split([len(total) - 2, 1])
            variance = square - centre.square().mean()
            scale = torch.where(variance > 1e-4 * square, variance, 1).rsqrt()
            counts = self.sums[:, -1:]
            anchors = (self.sums[:, :-2] - counts * centre) / counts.clamp(min=1e-6) * scale
            z = (widened(features, self.offsets) - centre) * scale
            variances = self.log_variances.exp() + VARIANCE_FLOOR
            coefficients = diagonal_coefficients(self.logits, anchors[:, None] + self.offsets, variances)
            squares, linear, constant = coefficients.flatten(0, 1).split([z.shape[1], z.shape[1], 1], dim=1)
            # Measured from the peak of a standard normal density, so that β turns the score about it.
            terms = torch.addmm(constant[:, 0] + z.shape[1] / 2 * math.log(2 * math.pi), z, linear.T).addmm(
                z * z, squares.T
            )
            return self.pseudo.score(mix(terms.unflatten(1, self.logits.shape)))

    def assess(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The confidence is Eq. 1 of the winner's score, times its share among the classes.

        That score is counted from just below `PEAK_SCORE`, or Eq. 1 would round to 1 for most inputs.
        """
        scores = self(features)
        best, share = scores.amax(1).double(), scores.double().softmax(1).amax(1)
        return scores, pseudo_probability(best - (PEAK_SCORE - 1)) * share

    def loss(self, features: Tensor, labels: Tensor) -> Tensor:
        """Eq. 6, plus the scores' cross-entropy, since Eq. 6 never compares one class with another."""
        if self.training:
            self._update_statistics(features.detach(), labels)
        scores = self(features)
        behind = (PEAK_SCORE - scores.gather(1, labels[:, None])).relu().log1p().mean()
        eq_6 = self.objective(pseudo_probability(scores), labels)
        return functional.cross_entropy(scores, labels) + SOFT_MMP_WEIGHT * eq_6 + PEAK_WEIGHT * behind

    def _update_statistics(self, features: Tensor, labels: Tensor) -> None:
        x = features.to(self.sums.dtype)
        rows = torch.cat([x, x.square().mean(1, keepdim=True), torch.ones_like(x[:, :1])], dim=1)
        sums = across_ranks(torch.zeros_like(self.sums).index_add_(0, labels, rows))
        sums = sums.nan_to_num(0.0, 0.0, 0.0)
        self.sums.mul_((-sums[:, -1:] / RUNNING_SAMPLES).exp()).add_(sums)
