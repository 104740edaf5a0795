"""The maps of earlier versions that no fit makes any more."""

from typing import Any

from torch import Tensor

from softmmp_torch.features.sparse import SparseFeatures
from softmmp_torch.maps import map_named
from softmmp_torch.maps.base import Map
from softmmp_torch.maps.perceptron import Perceptron
from softmmp_torch.nn.tiling import in_tiles
from softmmp_torch.states import Tensors


class EmbeddingMap(Map):
    """Up to version 5, the network map was one perceptron, trained under Gaussians."""

    NAME = "network"
    TAKES_SPARSE = True

    perceptron: Perceptron

    def transform(self, scaled: Any) -> Tensor:
        if isinstance(scaled, SparseFeatures):
            return self.perceptron(scaled)
        return in_tiles(self.perceptron, scaled, 4 * len(self.perceptron.first))


def restore_map(name: str, state: Tensors) -> Map:
    """Build the map of this name and state dict, of whichever version."""
    is_embedding = name == EmbeddingMap.NAME and "perceptron.first" in state
    return (EmbeddingMap if is_embedding else map_named(name)).from_state_dict(state)
