"""The map: from an encoder's features to the few, well-scaled ones that a network sees.

    features -> scaling -+-----------------------------+-> projection -> z
                         +-> warp -> views -> evidence -+

Each fold has its own, fitted on the samples that it trains on. So a held-out sample looks to its
fold's model as a fresh one looks to the final model.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from softmmp_torch.maps.kernel_ridge import Views, Warp, evidence_of
from softmmp_torch.maps.projection import Projection, Scaling
from softmmp_torch.states import group


class Map(nn.Module):
    """Without a warp and views, this is the paper's plain PCA."""

    def __init__(
        self, scaling: Scaling, projection: Projection, warp: Warp | None = None, views: Views | None = None
    ) -> None:
        super().__init__()
        self.scaling, self.projection, self.warp, self.views = scaling, projection, warp, views

    @classmethod
    def restore(cls, tensors: Mapping[str, Tensor]) -> "Map":
        plain = Scaling(**group(tensors, "scaling")), Projection(**group(tensors, "projection"))
        if not group(tensors, "views"):
            return cls(*plain)
        return cls(*plain, Warp(**group(tensors, "warp")), Views(**group(tensors, "views")))

    def forward(self, features: Tensor) -> Tensor:
        scaled = self.scaling(features)
        if self.warp is None or self.views is None:
            return self.projection(scaled)
        return self.projection(torch.cat([scaled, evidence_of(scaled, self.warp, self.views)], dim=1))

    def for_training(self, features: Tensor, evidence: Tensor | None) -> Tensor:
        """`[versions, samples, features]`, with the `evidence` that each sample gets when it is left out."""
        scaled = self.scaling.in_blocks(features.flatten(0, 1))
        matrix, columns = self.projection.matrix, scaled.shape[1]
        z = (scaled @ matrix[:columns] - self.projection.shift).unflatten(0, features.shape[:2])
        return z if evidence is None else z + evidence.float() @ matrix[columns:]

    def multiply_adds(self) -> int:
        learned = (
            0
            if self.views is None
            else len(self.views.gains) * self.views.landmarks.numel() + self.views.coefficients.numel()
        )
        return self.projection.matrix.numel() + learned
