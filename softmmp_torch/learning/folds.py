"""The training data, seen through validation folds.

Fold 0 holds nothing out, and becomes the model. Each further fold trains beside it, as more
problems in the same batch, without the samples that it holds out. What those folds measure (the
settings, the stopping point, the calibration) is carried over to fold 0.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

ENOUGH_HELD_OUT = 2000
"""Folds are added until this many samples, or all of them, are held out once."""


@dataclass(frozen=True)
class Folds:
    x: Tensor
    """`[versions, samples, features]`: the samples, then their distorted copies."""
    labels: Tensor
    """`[samples]`, from 0 to `n_classes` - 1."""
    sample_weights: Tensor
    held_out_by: Tensor
    """`[samples]`: the fold that holds a sample out, or -1."""
    n_classes: int
    n_folds: int

    @property
    def weights(self) -> Tensor:
        """`[folds, samples]`: the sample weights, with 0 where a fold holds a sample out."""
        folds = torch.arange(self.n_folds, device=self.labels.device)
        return self.sample_weights * (self.held_out_by != folds[:, None])

    @property
    def held_out(self) -> Tensor:
        """The indices of the samples that some fold holds out."""
        return (self.held_out_by > 0).nonzero()[:, 0]

    def out_of_fold(self, values: Tensor) -> Tensor:
        """From `[folds, samples, ...]`, each held-out sample's value in the fold that never saw it."""
        samples = self.held_out
        return values[self.held_out_by[samples], samples]


def make_folds(
    x: Tensor, labels: Tensor, sample_weights: Tensor, fraction: float, generator: torch.Generator
) -> Folds:
    """Hold out `fraction` of every class, in as many disjoint folds as scarce data calls for."""
    wanted = 0
    if fraction > 0:
        wanted = min(int(1 / fraction), math.ceil(ENOUGH_HELD_OUT / (fraction * len(labels))))
    held_out_by = hold_out(labels, fraction, wanted, generator)
    n_folds = 1 + max(0, int(held_out_by.max()))
    return Folds(x, labels, sample_weights, held_out_by, int(labels.max()) + 1, n_folds)


def hold_out(labels: Tensor, fraction: float, parts: int, generator: torch.Generator) -> Tensor:
    """Each sample's part, from 1 to `parts`, or -1. A part has `fraction` of each class, at most ½."""
    order = torch.randperm(len(labels), generator=generator).to(labels.device)
    order = order[labels[order].argsort(stable=True)]
    order = order[labels.bincount()[labels[order]] > 1]  # A class of one sample has none to spare.
    part = torch.full_like(labels, -1)
    if parts:
        # Deal the samples out like cards, class after class, to 1 / fraction places.
        place = (torch.arange(len(order)).double() % (1 / fraction)).long().to(labels.device)
        part[order] = torch.where(place < parts, place + 1, -1)
    return part
