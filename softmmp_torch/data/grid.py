"""A table file as a grid of cells as they are written, before anything is known about its columns."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

PREVIEW = 200
"""The header and the label are judged from this many rows."""

Row = tuple[int, list[Any]]
"""A row's number as an editor or a spreadsheet shows it, and its cells.

Row 0 holds the names of a format that keeps them apart from the cells.
"""


@dataclass(frozen=True)
class Block:
    cells: pd.DataFrame
    """Its index is the rows' numbers, and its columns are numbered from 0. An empty cell is a gap."""
    faults: Mapping[int, str] = field(default_factory=dict)
    """What is wrong with each row that is not here, by its number."""


class Grid:
    """A format gives its rows that are not blank, and notes in `faults` those that it cannot read."""

    def __init__(self, rows: Iterator[Row]) -> None:
        self.rows, self.faults, self.weights = rows, dict[int, str](), dict[int, float]()
        self.first_rows = list(itertools.islice(rows, PREVIEW))
        self.preview = [(number, tidy(cells)) for number, cells in self.first_rows]

    def count_rows(self, most: int) -> int:
        """Found cheaply, and exact only as to whether it is past `most`."""
        return 0

    def blocks(self, first: int, width: int, size: int) -> Iterator[Block]:
        """The body from row `first` on."""
        body = itertools.chain((row for row in self.first_rows if row[0] >= first), self.rows)
        while (block := dict(itertools.islice(body, size))) or self.faults:
            for number, cells in [row for row in block.items() if len(row[1]) != width]:
                block[number] = cells[:width] + [None] * (width - len(cells))
                if (count := len(filled(tidy(cells)))) > width:
                    self.faults[number] = f"it has {count} cells, but the table has {width} columns"
                    del block[number]
            columns = zip(*block.values(), strict=True) if block else [()] * width
            table = pd.DataFrame({place: self.column(place, cells) for place, cells in enumerate(columns)})
            faults, self.faults = self.faults, {}
            yield Block(table.set_axis(list(block)), faults)

    def column(self, position: int, cells: Sequence[Any]) -> Any:
        return pd.Series([None if cell == "" else cell for cell in tidy(cells)], dtype=object)


def tidy(values: Any) -> list[Any]:
    """With "" for an empty cell."""
    return ["" if v is None else v.strip() if isinstance(v, str) else v for v in values]


def filled(cells: list[Any]) -> list[Any]:
    """Without the trailing blanks."""
    return cells[: next((len(cells) - i for i, cell in enumerate(reversed(cells)) if cell != ""), 0)]
