"""The kinds of map, by name."""

from dataclasses import replace

from softmmp_torch import distributed
from softmmp_torch.maps.base import FoldMaps, Map, MapData
from softmmp_torch.maps.evidence import EvidenceMap, MixedMap
from softmmp_torch.maps.network import MIN_ROWS, NetworkMap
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


def fit_maps(name: str, data: MapData) -> list[FoldMaps]:
    """The map of this name; or for "auto", all that suit the data and that validation can choose among."""
    if name != "auto":
        kinds = [MAPS[name]]
    else:
        kinds = (
            [kind for kind in MAPS.values() if kind.suits(data)]
            if data.folds.n_folds > 1
            else [NetworkMap if data.stream else PlainMap]
        )
    if NetworkMap in kinds:  # More rows are the network's to gain from.
        data = replace(data, max_kernel_rows=MIN_ROWS)
    # The network goes first, as it alone has checkpoints.
    fitted = {kind: kind.fit(data) for kind in sorted(kinds, key=lambda kind: kind is not NetworkMap)}
    fits = map(fitted.__getitem__, kinds)
    return [replace(fit, maps=[distributed.broadcast(each) for each in fit.maps]) for fit in fits]
