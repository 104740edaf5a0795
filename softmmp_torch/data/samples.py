"""What every reader is asked, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

BLOCK_VALUES = 2**19
"""Files are read in blocks of about this many values, so that prediction needs bounded memory."""


@dataclass(frozen=True)
class Layout:
    """Where a training file kept its features. A model remembers it, to read later files alike."""

    positions: list[int]
    """Each feature's column, or its index in a LIBSVM file."""
    names: list[str] | None = None
    width: int | None = None
    """The table's columns, the label and the ignored ones included."""
    label_position: int | None = None
    label_name: str | None = None
    from_libsvm: bool = False


@dataclass(frozen=True)
class Query:
    labelled: bool = True
    label: str | None = None
    """A table's label column, by name or position; or the label file of an IDX file."""
    ignore: Sequence[str] = ()
    layout: Layout | None = None
    """None for training data, whose layout is still to be found."""
    images_only: bool = False


@dataclass(frozen=True)
class Samples:
    x: Any
    """Rows of features, a stack of images, or `ImageFiles`."""
    y: np.ndarray | None
    names: np.ndarray
    """Where each sample came from, in words that let a user find it."""
    layout: Layout | None = None

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, rows: Any) -> "Samples":
        y = None if self.y is None else self.y[rows]
        return replace(self, x=self.x[rows], y=y, names=self.names[rows])


def numbered(prefix: object, numbers: Any) -> np.ndarray:
    return np.array([f"{prefix}:{number}" for number in numbers], dtype=object)
