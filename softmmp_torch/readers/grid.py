"""A table file as a grid of cells as they are written, before anything is known about its
columns."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from softmmp_torch.readers.files import count_lines

PREVIEW = 200
"""The header and the label are judged from this many rows."""

Row = tuple[int, list[Any]]
"""A row's number as an editor or a spreadsheet shows it, and its cells.

Row 0 holds the names of a format that keeps them apart from the cells.
"""


@dataclass(frozen=True)
class Block:
    cells: pd.DataFrame
    """The index has the rows' numbers, and the columns are numbered from 0. An empty cell is
    missing."""
    written: pd.DataFrame
    """The same cells with the spaces round them, to be copied as keys."""
    faults: Mapping[int, str] = field(default_factory=dict)
    """What is wrong with each row that is not here, by its number."""

    def with_columns(self, constants: Iterable[str]) -> "Block":
        for value in constants:
            for frame in {id(frame): frame for frame in (self.cells, self.written)}.values():
                frame[frame.shape[1]] = pd.Series(value or None, frame.index, "string[pyarrow]")
        return self


class Grid:
    """A format gives its rows that are not blank, and notes in `faults` those that it cannot
    read."""

    row_groups: list[int] | None = None
    """The parts of the file to read, in a format that has parts. None is all."""
    needed_columns: Sequence[int] = ()
    """The positions of the columns whose cells will be used."""
    keeps_empty_rows = False
    """Whether a row of empty cells is a sample. Without a label it is none, but it can be
    predicted."""

    def __init__(self, path: Path, rows: Iterator[Row]) -> None:
        self.path = path
        self.faults = dict[int, str]()
        self.weights = dict[int, float]()
        first_rows = list(itertools.islice(rows, PREVIEW))
        self.preview = [(number, tidy(cells)) for number, cells in first_rows]
        self.rows = itertools.chain(first_rows, rows)

    def count_rows(self, most: int) -> int:
        """Count the rows cheaply. The count is exact only as to whether it is past `most`."""
        return count_lines(self.path, most, 1)

    def blocks(self, first: int, width: int, size: int) -> Iterator[Block]:
        """The body from row `first` on, `size` rows at a time."""
        body = self.body(first, width)
        while (rows := dict(itertools.islice(body, size))) or self.faults:
            yield self.block_of(rows, width)

    def block_of(self, rows: dict[int, Any], width: int) -> Block:
        """These rows, by their numbers, with the faults so far. A short row ends in missing
        values."""
        fitted = {}
        for number, cells in rows.items():
            if not isinstance(cells, list) or len(cells) == width:
                fitted[number] = cells
            elif (count := len(filled(tidy(cells)))) <= width:
                fitted[number] = cells[:width] + [None] * (width - len(cells))
            else:
                self.faults[number] = f"it has {count} cells, but the table has {width} columns"
        cells, written = (
            frame.set_axis(list(fitted)) for frame in self.frames(fitted.values(), width)
        )
        faults = self.faults
        self.faults = {}
        return Block(cells, written, faults)

    def body(self, first: int, width: int) -> Iterator[Row]:
        return (row for row in self.rows if row[0] >= first)

    def frames(self, rows: Iterable[Any], width: int) -> tuple[pd.DataFrame, pd.DataFrame]:
        """A block's `cells`, and the same as they are `written`."""
        written = pd.DataFrame(list(rows), columns=range(width), dtype=object)
        return pd.DataFrame(
            {place: self.column(place, cells) for place, cells in written.items()}
        ), written

    def column(self, position: int, cells: Sequence[Any]) -> Any:
        return pd.Series([None if cell == "" else cell for cell in tidy(cells)], dtype=object)


def tidy(values: Any) -> list[Any]:
    """The cells without the spaces round them, and with "" for an empty one."""
    return ["" if v is None else v.strip() if isinstance(v, str) else v for v in values]


def filled(cells: list[Any]) -> list[Any]:
    """A row's cells without the blank ones at its end."""
    return cells[
        : next((len(cells) - i for i, cell in enumerate(reversed(cells)) if cell != ""), 0)
    ]
