"""The Soft-MMP head: a mixture for each class, its pseudo-probability, and their loss."""

import math
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from softmmp_torch.checks import check_number
from softmmp_torch.devices import full_precision, widened, widest_float
from softmmp_torch.nn.head import Head, across_ranks
from softmmp_torch.nn.labels import check_labels
from softmmp_torch.nn.mixture import diagonal_coefficients
from softmmp_torch.nn.soft_mmp import PseudoProbability, SoftMMPLoss, pseudo_probability

RUNNING_SAMPLES = 32.0
"""A class's mixture is centred on the mean of about this many of its latest samples."""
VARIANCE_FLOOR = 0.1
INITIAL_BETA = 7.0
"""The first β, times the count of features."""
PEAK_SCORE = 4.0
"""The first score at the centre of a class. The loss draws the class's samples up to it."""
SOFT_MMP_WEIGHT, PEAK_WEIGHT = 0.3, 0.05
"""The weights beside the cross-entropy's. Much more of either kept a weak backbone from
learning."""
CLIP_RATIO = 4.0
"""In training, a sample is drawn in to at most this many times the usual distance from the
centre."""
MAX_DEVIATIONS = 1e6
"""Further values are clipped only so that their squares stay finite."""


class SoftMMPHead(Head):
    """A classification head for any backbone, whose confidence also falls far from every class.

    >>> head = SoftMMPHead(in_features=8, n_classes=3)
    >>> features, labels = torch.randn(5, 8), torch.tensor([0, 1, 2, 0, 1])
    >>> head.loss(features, labels).backward()
    >>> head(features).shape
    torch.Size([5, 3])

    The mixtures are diagonal. They start from the first batch and follow the backbone: in training
    mode, `loss` centres each class on its latest samples, and takes the features' scale from them.
    As in batch renormalisation, the gradient goes through the batch's own centre and scale.

    Args:
        in_features: The width of the backbone's output.
        n_classes: The labels run from 0 to one less than this.
        n_components: Gaussians in each class's mixture.
    """

    RUNNING_SUMS = ("sums",)

    sums: Tensor
    """`[classes, features + 2]`: fading sums of the features, of their mean square, and of 1."""
    sums_across_ranks = True
    """Whether `loss` shares its statistics with the other ranks of torch's process group, if there
    is one."""
    product: Callable[[Tensor, Tensor], Tensor] = staticmethod(torch.matmul)

    def __init__(self, in_features: int, n_classes: int, n_components: int = 1) -> None:
        super().__init__()
        check_number("in_features", in_features, integer=True, min=1)
        check_number("n_classes", n_classes, integer=True, min=1)
        check_number("n_components", n_components, integer=True, min=1)
        shape = n_classes, n_components, in_features
        self.logits = nn.Parameter(torch.zeros(shape[:2]))
        self.offsets = nn.Parameter(0.1 * torch.randn(shape) * (n_components > 1))
        self.log_variances = nn.Parameter(torch.full(shape, math.log(1 - VARIANCE_FLOOR)))
        self.pseudo = PseudoProbability(
            n_classes, math.exp(PEAK_SCORE), beta=INITIAL_BETA / in_features
        )
        self.objective = SoftMMPLoss(n_classes)
        self.register_buffer("sums", torch.zeros(n_classes, in_features + 2))

    def forward(self, features: Tensor) -> Tensor:
        with full_precision(features):
            centre, scale = _standardisation(self.sums)
            counts = self.sums[..., -1:]
            anchors = (self.sums[..., :-2] - counts * centre) / counts.clamp(min=1e-6) * scale
            z = ((widened(features, self.sums) - centre) * scale).clamp(
                -MAX_DEVIATIONS, MAX_DEVIATIONS
            )
            variances = widened(self.log_variances, z).exp() + VARIANCE_FLOOR
            coefficients = diagonal_coefficients(
                self.logits, anchors[..., None, :] + self.offsets, variances
            )
            lifted = torch.cat([z * z, z, torch.ones_like(z[..., :1])], dim=-1)
            terms = self.product(lifted, coefficients.flatten(-3, -2).mT)
            terms = terms.unflatten(-1, self.logits.shape[-2:])
            log_density = terms[..., 0] if terms.shape[-1] == 1 else terms.logsumexp(-1)
            # Measured from the peak of a standard normal density, so that β turns the score about
            # it.
            return self.pseudo.score(log_density + z.shape[-1] / 2 * math.log(2 * math.pi))

    def assess(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The confidence is Eq. 1 of the winner's score, times its share among the classes.

        That score is counted from just below `PEAK_SCORE`, or Eq. 1 would round to 1 for most
        inputs.
        """
        scores = self(features)
        wide = widest_float(scores)
        best = scores.amax(1).to(wide)
        share = scores.to(wide).softmax(1).amax(1)
        return scores, pseudo_probability(best - (PEAK_SCORE - 1)) * share

    def loss(self, features: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        """Eq. 6, plus the scores' cross-entropy, since Eq. 6 never compares one class with
        another."""
        with full_precision(features):
            x = widened(features, self.sums)
            n_classes = self.sums.shape[-2]
            checked = check_labels(labels, x, n_classes)
            own = checked.by_class(n_classes)
            counted = checked.counted
            x = x.where(counted[:, None], 0)
            weights = torch.ones_like(x[..., 0]) if weights is None else weights
            if self.training:
                x = self._renormalised(
                    self._clipped(x, counted), own.detach() * (weights > 0)[..., None]
                )
            scores = self(x)
            own_scores = scores.gather(-1, checked.classes.expand(*scores.shape[:-1], -1))
            cross_entropies = scores.logsumexp(-1, keepdim=True) - own_scores
            shortfalls = (PEAK_SCORE - own_scores).relu().log1p()
            losses = (checked.shares * (cross_entropies + PEAK_WEIGHT * shortfalls)).sum(-1)
            eq_6 = self.objective.of_shares(pseudo_probability(scores), own, weights).mean(-1)
            return (losses * weights).sum(-1) / counted.sum().clamp(min=1) + SOFT_MMP_WEIGHT * eq_6

    def stacked(self, count: int) -> Self:
        """Turn this into `count` independent heads, for features and weights with that leading
        axis."""
        for module in self.modules():
            for name, parameter in module.named_parameters(recurse=False):
                setattr(module, name, nn.Parameter(torch.stack([parameter.detach()] * count)))
        self.sums = torch.stack([self.sums] * count)
        return self

    def _clipped(self, x: Tensor, counted: Tensor) -> Tensor:
        """Draw far samples in. One wild sample must not move the running statistics, nor the
        backbone."""
        centre, scale = _standardisation(self.sums)
        distances = (x.detach() - centre).abs().amax(-1, keepdim=True)
        # The running scale has a vote, so that a batch of one has something to go by.
        vote = torch.where(
            self.sums[..., -1:].sum(-2, keepdim=True) > 0, CLIP_RATIO / scale, torch.inf
        )
        votes = torch.cat([distances.where(counted[:, None], torch.inf), vote], dim=-2)
        usual = votes.sort(-2).values.index_select(-2, counted.sum(0, keepdim=True) // 2)
        return centre + (x - centre) * (CLIP_RATIO * usual / distances).where(usual > 0, 1).clamp(
            max=1
        )

    def _renormalised(self, x: Tensor, own: Tensor) -> Tensor:
        """Update the running sums. Returns `x`, with the gradient of a standardisation by the
        batch.

        Without it, the backbone would go on shifting and stretching its output, which the head
        undoes.
        """
        rows = torch.cat(
            [x, x.square().mean(-1, keepdim=True), torch.ones_like(x[..., :1])], dim=-1
        )
        sums = across_ranks(own.mT @ rows) if self.sums_across_ranks else own.mT @ rows
        with torch.no_grad():
            new = sums.where(sums.isfinite().all(-1, keepdim=True), 0)
            self.sums.mul_((-new[..., -1:] / RUNNING_SAMPLES).exp()).add_(new)
        centre, scale = _standardisation(sums)
        # A lone sample is its own centre, and must keep its gradient.
        share = 1 - 1 / new[..., -1:].sum(-2, keepdim=True).clamp(min=1)
        return x.lerp((x - centre) * (scale / scale.detach()) + centre.detach(), share)


def _standardisation(sums: Tensor) -> tuple[Tensor, Tensor]:
    """The centre `[..., 1, features]`, and one over the deviation."""
    total = sums.sum(-2, keepdim=True)
    centre, square = (total[..., :-1] / total[..., -1:].clamp(min=1)).tensor_split([-1], dim=-1)
    variance = square - centre.square().mean(-1, keepdim=True)
    return centre, torch.where(variance > 1e-4 * square, variance, 1).rsqrt()
