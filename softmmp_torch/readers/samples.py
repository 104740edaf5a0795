"""What every reader is asked, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from softmmp_torch.features.layout import Layout

PER_SAMPLE = "y", "names", "groups", "kept", "weights"
BLOCK_VALUES = 2**21
"""Files are read in blocks of about this many values, so that prediction needs bounded memory."""
BLOCK_ROWS = 2**16
"""The most rows of a table that is read for prediction. A narrow one's cells may be long texts."""


@dataclass(frozen=True)
class Query:
    labelled: bool = True
    label: str | None = None
    """A table's label column, by name or position; or the label file of an IDX file."""
    ignore: Sequence[str] = ()
    layout: Layout | None = None
    """The model's columns; or None for training data, whose layout is still to be found."""
    images_only: bool = False
    in_colour: bool = False
    groups: str | None = None
    """The column, or the array, that names each sample's group."""
    keep: Sequence[str] = ()
    """Columns to hand over as text, beside the features."""
    classes: Sequence[str] = ()
    """The model's labels, which are never taken for missing values."""


@dataclass(frozen=True)
class Samples:
    x: Any
    """A DataFrame whose index is the file's row numbers, an array, or `ImageFiles`."""
    y: np.ndarray | None
    names: np.ndarray
    """Where each sample came from, in words that let a user find it."""
    layout: Layout | None = None
    groups: np.ndarray | None = None
    faults: Sequence[str] = ()
    """What is wrong with the rows that could not be read, and are not here."""
    kept: np.ndarray | None = None
    """`[samples, columns]`: the text of those that `Query.keep` names."""
    weights: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.names)

    def describe_fault(self, row: int, fault: str) -> str:
        file, _, number = self.names[row].rpartition(":")
        return f"{file}, row {number}, {fault}."

    def __getitem__(self, rows: Any) -> "Samples":
        whole = {name: getattr(self, name) for name in PER_SAMPLE}
        parts = {name: part[rows] for name, part in whole.items() if part is not None}
        x = self.x.iloc[rows] if isinstance(self.x, pd.DataFrame) else self.x[rows]
        return replace(self, x=x, **parts)


def numbered(prefix: object, numbers: Any) -> np.ndarray:
    start = f"{prefix}:"
    return np.array([f"{start}{number}" for number in numbers], dtype=object)
