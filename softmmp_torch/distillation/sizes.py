"""How a budget of parameters is spent: on a student's map and network first, then on
familiarity."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from softmmp_torch.decisions.decision import Decision
from softmmp_torch.decisions.familiarity import LEAST_GEOMETRY
from softmmp_torch.distillation.student import Build
from softmmp_torch.maps.base import MapData
from softmmp_torch.maps.binning import Ramps
from softmmp_torch.maps.linear import choose_ramps
from softmmp_torch.states import count_numbers

TARGET_ENCODING_SHARE = 0.5
"""The most of a budget for the class frequencies of many categories. The rarest go without."""
NETWORK_SHARE = 0.75
"""The map's and the network's share of what the smallest model leaves, unless they need it all."""
RAMP_SHARE = 0.4
"""The most of that for the map's ramps."""
FAMILIARITY_SHARE = 0.4
"""The most of a budget for familiarity, however much is left."""
STUDENT_FEATURES, CANDIDATES = 16, 3
"""With few classes, this many features are tried; then half as many, and so on."""


class Size(NamedTuple):
    """One size of a student."""

    features: int
    parameters: int
    """The count of numbers in the network's state dict."""
    build: Build
    has_ramps: bool = True


Sizes = Callable[[MapData, int], list[Size]]
"""The sizes that a student's network may have on so many features, the smallest first."""


@dataclass(frozen=True)
class StudentPlan:
    """A few ways to spend a budget. Validation chooses among them."""

    ramps: list[Ramps]
    """Each fold's."""
    sizes: list[Size]
    """For each count of features, the largest that leaves familiarity its share; and one without
    the ramps, if that has room for a larger network."""
    largest: Size | None
    """Where the budget limits the features: the most of them, with the least familiarity."""


def plan_student(sizes_of: Sizes, data: MapData, decision: Decision, budget: int) -> StudentPlan:
    """Raises a `ValueError` if the budget is too small for any student."""
    columns = data.scalings[0].n_outputs
    classes = data.folds.n_classes

    def count_fixed(data: MapData) -> int:
        of_geometry = LEAST_GEOMETRY.parameters(data.features.shape[2], classes)
        return count_numbers(data.scalings[0], decision) + of_geometry

    fixed = count_fixed(data)
    smallest = columns + 1 + sizes_of(data, 1)[0].parameters
    least = fixed + smallest
    if budget < least:
        enough = budget
        while enough < least:  # A larger budget gets a larger target encoding.
            enough = least
            most_values = int(TARGET_ENCODING_SHARE * enough)
            least = smallest + count_fixed(
                replace(data, max_target_values=most_values, _results={})
            )
        raise ValueError(
            f"max_parameters={budget} is too small for {columns:,} features and "
            f"{classes:,} classes. The least that would do is {least}."
        )

    wanted = min(data.n_features, max(STUDENT_FEATURES, 2 * min(columns, classes)))
    spare = NETWORK_SHARE * (budget - least)
    ramps = choose_ramps(data, int(RAMP_SHARE * spare / (wanted + Ramps.NUMBERS_EACH)))

    def fitting(features: int, room: float, has_ramps: bool = True) -> list[Size]:
        of_ramps = len(ramps[0].columns) * (features + Ramps.NUMBERS_EACH) if has_ramps else 0
        left = room - (columns + 1) * features - of_ramps
        sizes = (size for size in sizes_of(data, features) if size.parameters <= left)
        return [size._replace(has_ramps=has_ramps) for size in sizes]

    def most_features(room: float) -> int:
        return next(count for count in range(wanted, 0, -1) if fitting(count, room))

    room = least - fixed + spare
    most = most_features(room)
    counts = dict.fromkeys(max(1, most >> halvings) for halvings in range(CANDIDATES))
    sizes = [fitting(count, room)[-1] for count in counts]
    for size in list(sizes):
        if (bare := fitting(size.features, room, has_ramps=False)[-1]).parameters > size.parameters:
            sizes.append(bare)
    utmost = most_features(budget - fixed)
    largest = fitting(utmost, budget - fixed)[-1] if utmost > most else None
    return StudentPlan(ramps, sizes, largest)


def room_for_familiarity(budget: int, used: int) -> int:
    """The numbers that familiarity may hold, when the other links hold `used`."""
    return min(budget - used, int(FAMILIARITY_SHARE * budget))
