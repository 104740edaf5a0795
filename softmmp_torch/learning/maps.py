"""The map: from an encoder's features to the few, well-scaled ones that a network sees.

Each fold has its own, fitted on the samples that it trains on. So a held-out sample looks to its
fold's model as a fresh one looks to the final model.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from softmmp_torch.learning.folds import Folds
from softmmp_torch.learning.projection import Projection, Scaling, fit_projection, fit_scaling
from softmmp_torch.states import group


class Map(nn.Module):
    def __init__(self, scaling: Scaling, projection: Projection) -> None:
        super().__init__()
        self.scaling, self.projection = scaling, projection

    @classmethod
    def restore(cls, tensors: Mapping[str, Tensor]) -> "Map":
        return cls(Scaling(**group(tensors, "scaling")), Projection(**group(tensors, "projection")))

    def forward(self, features: Tensor) -> Tensor:
        return self.projection(self.scaling(features))

    def multiply_adds(self) -> int:
        return self.projection.matrix.numel()


@dataclass(frozen=True)
class MapRequest:
    n_features: int
    shared_units: bool


def fit_maps(features: Tensor, folds: Folds, request: MapRequest) -> list[Map]:
    """One for each fold, from `[versions, samples, columns]`, and all of one size."""
    maps = []
    for rows in folds.weights > 0:
        x, labels = features[0, rows], folds.labels[rows]
        scaling = fit_scaling(x, labels, request.shared_units)
        maps.append(Map(scaling, fit_projection(scaling.in_blocks(x), labels, request.n_features)))
    size = len(maps[0].projection.shift)
    return [Map(each.scaling, each.projection.resized(size)) for each in maps]


def through(maps: list[Map], features: Tensor, folds: Folds) -> Folds:
    """`folds`, with the samples as each fold's map shows them."""
    rows = features.flatten(0, 1)
    x = torch.stack([each.projection(each.scaling.in_blocks(rows)) for each in maps])
    return replace(folds, x=x.unflatten(1, features.shape[:2]))
