"""The kinds of column that the encoder of tables knows, and the choice among them."""

from softmmp_torch.features.tables.category import Category
from softmmp_torch.features.tables.column import Column, ColumnKind
from softmmp_torch.features.tables.date import Date
from softmmp_torch.features.tables.number import Number
from softmmp_torch.features.tables.text import Text
from softmmp_torch.features.tables.unused import SCARCE, Unused, is_scarce
from softmmp_torch.features.tables.vector import Vector

__all__ = ["Column", "ColumnKind", "register_column_kind"]

COLUMN_KINDS: list[type[ColumnKind]] = [Vector, Date, Text, Unused, Number, Category]
"""The kinds in the order in which they are asked. The last takes any column."""


def register_column_kind(kind: type[ColumnKind]) -> type[ColumnKind]:
    """A class decorator. `TableEncoder` then asks this kind first, and `load` knows it."""
    COLUMN_KINDS.insert(0, kind)
    return kind


def column_kind_named(name: str) -> type[ColumnKind]:
    if not (found := [kind for kind in COLUMN_KINDS if name == kind.NAME]):
        raise ValueError(
            f"The column kind {name!r} is not registered. Import the module that defines it first."
        )
    return found[0]


def choose_kind(column: Column, wanted: type[ColumnKind] | None) -> ColumnKind:
    """The fitted kind of a column. `wanted` is the user's own choice."""
    return Unused(SCARCE) if is_scarce(column) else fit_kind(column, wanted)


def fit_kind(column: Column, wanted: type[ColumnKind] | None) -> ColumnKind:
    """The kind that is `wanted`, or else the first that detects the column, fitted on it."""
    if wanted:
        return wanted.fit(column)
    return next(filter(None, (kind.detect(column) for kind in COLUMN_KINDS)))
