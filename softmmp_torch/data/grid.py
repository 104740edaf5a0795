"""A table file as a grid of cells, before anything is known about its header or its columns."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import pandas as pd

PREVIEW = 200
"""The header, the label and the decimal mark are judged from this many rows."""

Row = tuple[int, list[Any]]
"""A row's number as an editor or a spreadsheet shows it, and its cells. An empty cell is "".

Row 0 holds the names of a format that keeps them apart from the cells.
"""


@dataclass(frozen=True)
class Block:
    cells: pd.DataFrame
    """Its index is the rows' numbers, and its columns are numbered from 0. An empty cell is NaN."""
    faults: Mapping[int, str] = field(default_factory=dict)
    """What is wrong with each row that is not here, by its number."""


class Grid(Protocol):
    preview: list[Row]
    """The first rows that are not blank."""

    def count_rows(self, most: int) -> int:
        """Found cheaply, and exact only as to whether it is past `most`."""

    def blocks(
        self, first: int, width: int, rows: int, verbatim: Collection[int], used: Collection[int]
    ) -> Iterator[Block]:
        """The body from row `first` on. The `verbatim` columns stay as written; `used` are the features."""


def tidy(values: Any) -> list[Any]:
    return ["" if v is None else v.strip() if isinstance(v, str) else v for v in values]


def filled(cells: list[Any]) -> list[Any]:
    """Without the trailing blanks."""
    return cells[: next((len(cells) - i for i, cell in enumerate(reversed(cells)) if cell != ""), 0)]


def squared_up(cells: pd.DataFrame, width: int, faults: dict[int, str]) -> Block:
    """Without blank rows, and without those that are wider than the table."""
    extra = cells.iloc[:, width:].notna()
    for number in cells.index[extra.any(axis=1)]:
        count = width + 1 + extra.loc[number].to_numpy().nonzero()[0][-1]
        faults[number] = f"it has {count} cells, but the table has {width} columns"
    kept = cells.notna().any(axis=1) & ~cells.index.isin(list(faults))
    return Block((cells if kept.all() else cells[kept]).reindex(columns=range(width)), faults)
