"""Maps: from an encoder's features to the few that a network sees. Here are their kinds, by
name."""

from softmmp_torch.maps.base import Map, MapData
from softmmp_torch.maps.evidence import EvidenceMap, MixedMap
from softmmp_torch.maps.identity import IdentityMap
from softmmp_torch.maps.linear import LinearMap
from softmmp_torch.maps.network import CombinedMap, NetworkMap
from softmmp_torch.maps.pca import PlainMap, PooledMap

__all__ = ["Map", "MapData", "register_map"]

MAPS: dict[str, type[Map]] = {
    kind.NAME: kind
    for kind in (CombinedMap, NetworkMap, PlainMap, PooledMap, MixedMap, EvidenceMap)
}
"""In the order in which `auto` prefers them."""


def register_map(kind: type[Map]) -> type[Map]:
    """A class decorator. It lets `map=`, `auto` and `load` use a map of your own."""
    MAPS[kind.NAME] = kind
    return kind


def map_named(name: str) -> type[Map]:
    kinds = {LinearMap.NAME: LinearMap, IdentityMap.NAME: IdentityMap} | MAPS
    if name not in kinds:
        raise ValueError(
            f"The map {name!r} is not registered. Import the module that defines it first."
        )
    return kinds[name]
