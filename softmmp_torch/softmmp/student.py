"""Soft-MMP's small model: diagonal mixtures without rotations, which their linear map makes up
for."""

import math
from functools import partial

import torch
from torch import Generator, Tensor, nn

from softmmp_torch.data.folds import Folds
from softmmp_torch.distillation.sizes import Size
from softmmp_torch.distillation.student import StudentNetwork
from softmmp_torch.linalg import k_means
from softmmp_torch.maps.base import MapData
from softmmp_torch.nn.mixture import (
    ABSENT,
    Frames,
    diagonal_coefficients,
    lifted_log_density,
    statistics,
)
from softmmp_torch.nn.soft_mmp_head import INITIAL_BETA, VARIANCE_FLOOR
from softmmp_torch.softmmp.scale import Scale, make_start
from softmmp_torch.softmmp.start import Mixtures, most_components
from softmmp_torch.states import Tensors

ROWS_PER_COMPONENT = 16
"""The k-means that starts a mixture sees so many rows for each of its components."""
MAX_COMPONENTS = 64


class StudentMixtures(StudentNetwork):
    """The logit is β·(log p + the class's bias), with one β for all the classes of a fold."""

    LEARNING_RATE = 0.04

    def __init__(
        self, counts: Tensor, scale: Scale, z: Tensor, targets: Tensor, generator: Generator
    ) -> None:
        """`counts` has the components of each class."""
        super().__init__()
        self.counts = counts
        components = int(counts.max())
        self.scale = scale
        folds, rows, classes = targets.shape
        priorities = targets.mT / torch.rand(classes, rows, generator=generator).to(z).clamp(
            min=1e-12
        )
        places = priorities.topk(min(rows, ROWS_PER_COMPONENT * max(4, components))).indices
        own = torch.cat([each[place] for each, place in zip(z, places, strict=True)]).cpu().mT
        counts = counts.cpu().repeat(folds)
        members = (
            k_means(own, torch.ones_like(own[:, 0]), counts, 1, components, generator)[:, 0] + 1e-6
        )
        means = (
            (members @ own.mT / members.sum(2, keepdim=True)).unflatten(0, (folds, classes)).to(z)
        )
        self.means = nn.Parameter(means)
        self.log_variances = nn.Parameter(torch.zeros_like(means))
        is_padding = torch.arange(components) >= counts.view(folds, classes, 1)
        self.logits = nn.Parameter((ABSENT * is_padding).to(z))
        self.biases = nn.Parameter(z.new_zeros(folds, classes, 1))
        self.log_beta = nn.Parameter(
            z.new_full((folds, 1, 1), math.log(min(1, INITIAL_BETA / z.shape[2])))
        )

    def forward(self, z: Tensor) -> Tensor:
        variances = self.log_variances.exp() + VARIANCE_FLOOR
        coefficients = diagonal_coefficients(self.logits, self.means, variances)
        log_densities = lifted_log_density(coefficients, statistics(z, full=False))
        return (log_densities + self.biases) * self.log_beta.exp()

    def start(self, folds: Folds) -> Tensors:
        tensors = (
            each.data.flatten(0, 1) for each in (self.logits, self.means, self.log_variances.exp())
        )
        fits = Mixtures(Frames.none(folds.n_folds * folds.n_classes, self.means), *tensors)
        return make_start(
            fits, VARIANCE_FLOOR, self.counts, self.biases.data.flatten(), folds, self.scale
        )


def student_sizes(
    data: MapData, n_components: int | str, scale: Scale, features: int
) -> list[Size]:
    """The sizes of mixture from the fewest components to the most that the samples can bear.

    `scale` is the user's κ and β.
    """
    classes = data.folds.n_classes
    most = min(MAX_COMPONENTS, max(1, len(data.folds.labels) // (classes * ROWS_PER_COMPONENT)))
    limits = data.cached(most_components)

    def size(components: int) -> Size:
        counts = limits.clamp(max=components)
        numbers = classes * (int(counts.max()) * (2 * features + 1) + 2) + 1
        return Size(features, numbers, partial(StudentMixtures, counts, scale))

    return list(map(size, range(1, most + 1) if isinstance(n_components, str) else [n_components]))
