"""Finding a model's columns in a later table: by name where both have names, else by position."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from softmmp_torch.checks import listed


@dataclass(frozen=True)
class Layout:
    """Where the training data kept its columns."""

    positions: list[int]
    """Each column's place in the training file, or its index in a LIBSVM file."""
    names: list[str] | None = None
    width: int | None = None
    """The file's columns, the label and the ignored ones included."""
    label_position: int | None = None
    label_name: str | None = None
    from_libsvm: bool = False
    unused: Sequence[int] = ()
    """Which of `positions` the encoder left out, so that a later table may lack them."""
    partitions: int = 0
    """How many of the last columns were the names of folders."""

    @classmethod
    def of(cls, X: Any) -> "Layout":
        labels = list(getattr(X, "columns", ()))
        names = (
            [str(label) for label in labels] if any(isinstance(n, str) for n in labels) else None
        )
        refuse_twins(names or [], names or [])
        return cls(list(range(X.shape[1])), names)

    @property
    def used(self) -> list[int]:
        unused = set(self.unused)
        return [column for column in range(len(self.positions)) if column not in unused]

    def name(self, column: int) -> str:
        return self.names[column] if self.names else str(self.positions[column])

    def describe(self, column: int) -> str:
        return (
            f"column {self.names[column]!r}" if self.names else f"column {self.positions[column]}"
        )

    def select(self, X: Any) -> Any:
        """The columns of `X` that are in use, in the order of training."""
        used = self.used
        count = X.shape[1]
        if self.names and any(isinstance(label, str) for label in getattr(X, "columns", ())):
            places = find_names(
                [self.names[column] for column in used], [str(n) for n in X.columns]
            )
        elif count == len(self.positions):
            places = used
        elif count == self.width:
            places = [self.positions[column] for column in used]
        elif count == len(used):
            places = list(range(count))
        else:
            raise ValueError(
                f"X has {count} features, but softmmp is expecting {len(self.positions)} features "
                "as input."
            )
        if places == list(range(count)):
            return X
        return X.iloc[:, places] if isinstance(X, pd.DataFrame) else X[:, np.array(places)]


def find_names(wanted: Sequence[str], names: Sequence[str]) -> list[int]:
    """The place of each wanted name: as spelled, or else regardless of case if that is
    unambiguous."""
    exact = defaultdict(list)
    alike = defaultdict(list)
    claimed = set(wanted)
    for place, name in enumerate(names):
        exact[name].append(place)
        if name not in claimed:
            alike[folded(name)].append(place)
    found = {name: exact.get(name) or alike.pop(folded(name), []) for name in wanted}
    if missing := [name for name, places in found.items() if not places]:
        raise ValueError(
            f"The model needs columns that are missing here: {listed(missing)}. "
            f"The columns are {listed(names)}."
        )
    refuse_twins([name for name, places in found.items() for _ in places], wanted)
    return [found[name][0] for name in wanted]


def refuse_twins(names: Sequence[str], used: Sequence[str]) -> None:
    counts = Counter(names)
    if twins := sorted({name for name in used if counts[name] > 1}):
        raise ValueError(f"Several columns share a name: {listed(twins)}. Rename them.")


def find_column(wanted: str | int, names: Sequence[str] | None, count: int) -> int:
    """The place of a column that a user names, or numbers from 0 or from the end. A name goes
    first."""
    text = str(wanted)
    if isinstance(wanted, str) and names:
        alike = [place for place, name in enumerate(names) if folded(name) == folded(text)]
        if text in names or len(alike) == 1:
            return names.index(text) if text in names else alike[0]
    if is_position(text) and -count <= int(text) < count:
        return int(text) % count
    known = (
        f"The columns are {listed(names)}"
        if names
        else f"With no header, give a position below {count}"
    )
    raise ValueError(f"There is no column {wanted!r}. {known}.")


def is_position(text: str) -> bool:
    return bool(re.fullmatch(r"-?\d+", text))


def folded(name: str) -> str:
    return name.strip().casefold()
