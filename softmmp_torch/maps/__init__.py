"""Maps: from an encoder's features to the few that a network sees."""

from softmmp_torch.maps.base import Map, MapData
from softmmp_torch.maps.registry import register_map

__all__ = ["Map", "MapData", "register_map"]
