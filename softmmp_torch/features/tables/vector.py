"""Columns of lists. A list of numbers of one length is an embedding."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute
from torch import Tensor

from softmmp_torch.features.encoder import Role
from softmmp_torch.features.tables.cells import MISSING, is_number_type
from softmmp_torch.features.tables.column import Column, ColumnKind, Parsed
from softmmp_torch.features.tables.unused import Unused


@dataclass(frozen=True)
class Vector(ColumnKind):
    NAME = "vector"

    dimensions: int

    @classmethod
    def detect(cls, column: Column) -> Any:
        """An embedding; or for any other column of lists, an `Unused` with the reason."""
        if (lists := _lists_of_numbers(column.array)) is None:
            is_list = isinstance(column.first, list | tuple | np.ndarray)
            return (
                Unused("lists of other things than numbers; --text brings it back")
                if is_list
                else None
            )
        lengths = set(compute.list_value_length(lists).unique().to_pylist()) - {None, 0}
        return cls(*lengths) if len(lengths) == 1 else Unused("lists that have no one length")

    @property
    def roles(self) -> list[Role]:
        return [Role.EMBEDDING] * self.dimensions

    @property
    def inputs(self) -> int:
        return self.dimensions

    def parse(self, column: Column) -> Parsed:
        numbers = np.full((len(column.cells), self.dimensions), np.nan)
        lists = _lists_of_numbers(column.array)
        if lists is None and len(numbers) > 1:  # Some cell is no such list. Halving finds it.
            half = len(numbers) // 2
            top, faults = self.parse(Column(column.name, column.cells.iloc[:half]))
            bottom, more = self.parse(Column(column.name, column.cells.iloc[half:]))
            return np.vstack([top, bottom]), faults | {
                half + row: fault for row, fault in more.items()
            }
        if lists is None:
            is_missing = column.first is None or str(column.first) in MISSING
            return numbers, {} if is_missing else {0: "it is no list of numbers"}
        lengths = compute.list_value_length(lists).fill_null(0).to_numpy()
        fits = lengths == self.dimensions
        numbers[fits] = (
            compute.list_flatten(lists.filter(fits)).to_numpy().reshape(-1, self.dimensions)
        )
        wrong = np.flatnonzero(~fits & (lengths > 0)).tolist()
        return numbers, {
            row: f"it has {lengths[row]} numbers, and not {self.dimensions}" for row in wrong
        }

    def invert(self, features: Tensor) -> Tensor:
        return features

    def summary(self) -> str:
        return f"Embeddings of {self.dimensions} numbers"


def _lists_of_numbers(array: pa.ChunkedArray | None) -> pa.ChunkedArray | None:
    """The cells as lists of floats, if they are such. A CSV file has them as text in square
    brackets."""
    if array is None:
        return None
    if array.type == pa.large_string() and compute.any(compute.starts_with(array, "[")).as_py():
        array = compute.if_else(
            compute.is_in(array, pa.array([*MISSING, "[]"], array.type)), None, array
        )
        array = compute.split_pattern_regex(compute.utf8_trim(array, "[] \n"), r"[,\s]+")
    elif not (hasattr(array.type, "value_field") and is_number_type(array.type.value_type)):
        return None
    try:
        return array.cast(pa.large_list(pa.float64()), safe=False)
    except pa.ArrowInvalid:
        return None
