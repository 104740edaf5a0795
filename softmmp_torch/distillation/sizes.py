"""The sizes of student that a budget of parameters allows."""

from collections.abc import Callable
from typing import NamedTuple

from softmmp_torch.decisions.decision import Decision
from softmmp_torch.decisions.familiarity import GeometrySize
from softmmp_torch.distillation.student import Build
from softmmp_torch.maps.base import MapData
from softmmp_torch.states import count_numbers

NETWORK_SHARE = 0.75
"""The map's and the network's share of the budget above the smallest model. Familiarity has the
rest."""
STUDENT_FEATURES, CANDIDATES = 16, 3
"""With few classes, this many features are tried; then half as many, and so on."""


class Size(NamedTuple):
    """One size of a student."""

    features: int
    parameters: int
    """The count of numbers in the network's state dict."""
    build: Build


Sizes = Callable[[MapData, int], list[Size]]
"""The sizes that a student's network may have on so many features, the smallest first."""


def affordable_sizes(
    sizes_of: Sizes, data: MapData, decision: Decision, budget: int | None
) -> list[Size]:
    """A few ways to spend a budget, if there is one: for each count of features, the largest that
    fits."""
    if budget is None:
        return []
    scaling = data.scalings[0]
    shape = (data.features.shape[2], data.folds.n_classes)
    columns = scaling.n_outputs
    fixed = count_numbers(scaling, decision) + GeometrySize(1, 1).within(0, *shape).parameters(
        *shape
    )

    def cost(size: Size) -> int:
        return (columns + 1) * size.features + size.parameters

    if budget < (least := fixed + cost(sizes_of(data, 1)[0])):
        raise ValueError(
            f"max_parameters={budget} is too small for {columns:,} features and "
            f"{data.folds.n_classes:,} classes. The least that would do is {least}."
        )
    room = least - fixed + NETWORK_SHARE * (budget - least)
    most = min(data.n_features, max(STUDENT_FEATURES, 2 * min(columns, data.folds.n_classes)))
    most = max(count for count in range(1, most + 1) if cost(sizes_of(data, count)[0]) <= room)
    counts = dict.fromkeys(max(1, most >> halvings) for halvings in range(CANDIDATES))
    return [[size for size in sizes_of(data, count) if cost(size) <= room][-1] for count in counts]
