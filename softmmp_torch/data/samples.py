"""What every reader is asked, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from softmmp_torch.features.layout import Layout

PER_SAMPLE = "y", "names", "groups", "kept", "weights"
BLOCK_VALUES = 2**21
"""Files are read in blocks of about this many values, so that prediction needs bounded memory."""


@dataclass(frozen=True)
class ReadOptions:
    """Rules that a model or a run must keep, to go on seeing its files as it was trained on them."""

    transpose_emnist: bool = True
    typed_labels: bool = True
    """Whether labels that are written as numbers become numbers."""
    check_totals: bool = True
    drop_index: bool = True
    """Whether a named index in a Parquet file is left out."""
    image_suffixes: Sequence[str] | None = None
    """Those that count in a training folder. None is all that can be read."""
    split_by_groups: bool = True
    """Whether the test split keeps duplicates and groups on one side."""
    diverse_test: bool = True
    """Whether one common row or large group is kept from being most of the test split."""


@dataclass(frozen=True)
class Query:
    labelled: bool = True
    label: str | None = None
    """A table's label column, by name or position; or the label file of an IDX file."""
    ignore: Sequence[str] = ()
    layout: Layout | None = None
    """None for training data, whose layout is still to be found."""
    images_only: bool = False
    in_colour: bool = False
    groups: str | None = None
    """The column, or the array, that names each sample's group."""
    keep: Sequence[str] = ()
    """Columns to hand over as text, beside the features."""
    options: ReadOptions = field(default_factory=ReadOptions)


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

    def __getitem__(self, rows: Any) -> "Samples":
        parts = {name: part[rows] for name in PER_SAMPLE if (part := getattr(self, name)) is not None}
        return replace(
            self, x=self.x.iloc[rows] if isinstance(self.x, pd.DataFrame) else self.x[rows], **parts
        )


def numbered(prefix: object, numbers: Any) -> np.ndarray:
    start = f"{prefix}:"
    return np.array([f"{start}{number}" for number in numbers], dtype=object)
