"""The kinds of map, by name."""

from softmmp_torch.maps.base import Map
from softmmp_torch.maps.evidence import EvidenceMap, MixedMap
from softmmp_torch.maps.network import NetworkMap
from softmmp_torch.maps.pca import PlainMap, PooledMap

MAPS: dict[str, type[Map]] = {
    kind.NAME: kind for kind in (PlainMap, PooledMap, MixedMap, EvidenceMap, NetworkMap)
}


def register_map(kind: type[Map]) -> type[Map]:
    """A class decorator. It lets `map=`, `auto` and `load` use a map of your own."""
    MAPS[kind.NAME] = kind
    return kind


def map_named(name: str) -> type[Map]:
    if name not in MAPS:
        raise ValueError(f"The map {name!r} is not registered. Import the module that defines it first.")
    return MAPS[name]
