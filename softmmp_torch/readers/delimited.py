"""Delimited text, through Arrow's CSV reader. Every cell stays text.

Arrow gets a block of lines as they are. It cannot say on which line a row began, and a stray
quotation mark would cost it the rest of the file. So a block that turns out to be irregular is gone
through line by line here, and its rows are mended or refused.
"""

import csv
import io
import itertools
import math
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.csv
from pyarrow import compute

from softmmp_torch.features.tables.cells import looks_numeric
from softmmp_torch.readers.files import count_lines
from softmmp_torch.readers.grid import PREVIEW, Block, Grid

DELIMITERS = "\t", ";", ",", "|", " "
"""The separators, in order of preference: a file with semicolons may have commas in its numbers."""
MAX_CELL_LINES = 1000
"""A quotation mark that stays open for longer is a mistake."""
MAX_BYTES = 2**31 - 1
csv.field_size_limit(MAX_BYTES)

Line = tuple[int, str]


class Delimited(Grid):
    def __init__(self, path: Path, lines: Iterator[str]) -> None:
        start = list(itertools.islice(lines, PREVIEW))
        self.delimiter = next((d for d in DELIMITERS if _splits(start, d)), ",")
        numbered = enumerate(itertools.chain(start, lines), start=1)
        self.lines, previewed = itertools.tee(numbered)
        first_rows = itertools.islice(self._rows(Lines(previewed), 0, math.inf), PREVIEW)
        super().__init__(path, iter(list(first_rows)))

    def count_rows(self, most: int) -> int:
        return count_lines(self.path, most, width=len(self.preview[-1][1]))

    def blocks(self, first: int, width: int, size: int) -> Iterator[Block]:
        source = Lines(self.lines)
        deque(self._rows(source, 0, first - 1), maxlen=0)  # Passes over the titles and the header.
        while lines := source.take(size):
            if block := self._regular_block(lines, width):
                yield block
            else:
                source.put_back(lines)
                yield self.block_of(dict(self._rows(source, width, last=lines[-1][0])), width)

    def frames(self, rows: Iterable[Any], width: int) -> tuple[pd.DataFrame, pd.DataFrame]:
        text = io.StringIO()
        writer = csv.writer(text, delimiter=self.delimiter, quoting=csv.QUOTE_ALL)
        for row in rows:
            if isinstance(row, str):
                text.write(row)
            else:
                writer.writerow(row)
        return _frames(self._read(text.getvalue(), width))

    def _read(self, text: str, width: int) -> pa.Table:
        names = list(map(str, range(width)))
        header = self.delimiter.join(names) + "\n"  # Arrow refuses a text with no line at all.
        types = dict.fromkeys(names, pa.large_string())
        return pyarrow.csv.read_csv(
            pa.BufferReader((header + text).encode()),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=MAX_BYTES),
            pyarrow.csv.ParseOptions(delimiter=self.delimiter, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(check_utf8=False, column_types=types),
        )

    def _regular_block(self, lines: list[Line], width: int) -> Block | None:
        """The lines as Arrow reads them, if each is one row of `width` cells, not all empty."""
        texts = [text for _, text in lines]
        whole = "".join(texts)
        # Arrow would keep a quotation mark that follows a space, and close one at the very end.
        has_odd_quotes = '"' in whole and (' "' in whole or texts[-1].count('"') % 2)
        if self.delimiter == " " or has_odd_quotes:
            return None
        try:
            table = self._read(whole, width)
        except pa.ArrowInvalid:
            return None
        if len(table) != len(lines):
            return None
        numbers = pd.RangeIndex(lines[0][0], lines[-1][0] + 1)
        cells, written = (frame.set_axis(numbers) for frame in _frames(table))
        return None if cells.isna().all(axis=1).any() else Block(cells, written)

    def _rows(self, source: "Lines", width: int, last: float) -> Iterator[tuple[int, Any]]:
        """The rows that start up to line `last`: a regular line as it is, and any other as cells.

        `width` is 0 in the preview, where it is still to be found.
        """
        delimiter = self.delimiter
        cell = rf'(?:"(?:[^"]++|"")*+"|[^"{delimiter}\r\n]*+)'
        regular = re.compile(rf"(?:{cell}[{delimiter}]){{{max(0, width - 1)}}}{cell}\r?\n?")
        may_pass = width and delimiter != " "
        for number, text in source:
            if number > last:
                source.put_back([(number, text)])
                return
            is_regular = (
                regular.fullmatch(text) if '"' in text else text.count(delimiter) == width - 1
            )
            # A lone quotation mark opens a cell that starts with a line break.
            if not text.strip(f'{delimiter} \t\r\n"') and text.count('"') % 2 == 0:
                if self.keeps_empty_rows and text.strip(" \r\n"):
                    yield number, []
            elif may_pass and is_regular:
                yield number, text
            elif (cells := self._cells((number, text), source, width)) is not None:
                yield number, cells

    def _cells(self, line: Line, source: "Lines", width: int) -> list[str] | None:
        """The row that starts on `line`, which a quoted cell may spread over several; or None for a
        fault.

        A stray quotation mark costs at most its own row. Tab-separated files often know no quoting,
        and there it is only a character.
        """
        number, text = line
        taken = [line]
        is_open = text.count('"') % 2 == 1
        texts = itertools.chain([text], source.texts_into(taken) if is_open else ())
        try:
            cells = next(_parse(texts, self.delimiter, strict=is_open))
        except csv.Error:
            cells = None
        swallows_rows = cells is not None and self._are_rows(taken, width)
        as_written = text.rstrip("\r\n").split(self.delimiter)
        is_whole = cells is not None and not swallows_rows
        is_unquoted = self.delimiter == "\t" and len(as_written) == width
        if is_whole and not (is_unquoted and len(cells or ()) != width):
            return cells
        source.put_back(taken[1:])
        if is_unquoted:
            return as_written
        if swallows_rows:
            self.faults[number] = (
                f"a quotation mark opens a cell here, and one in row {taken[-1][0]} closes it, "
                "but these "
                "lines look like rows of their own. Remove the marks, or quote their cells"
            )
        elif width:
            self.faults[number] = "a cell is not closed. Check its quotation marks"
        return None

    def _are_rows(self, lines: list[Line], width: int) -> bool:
        """Whether the lines of what parses as one row would be rows themselves, but for quotation
        marks."""
        rows = [text.rstrip("\r\n").split(self.delimiter) for _, text in lines if text.strip()]
        whole = [row for row in rows if len(row) == width]
        if len(whole) < 2 or 2 * len(whole) <= len(rows):
            return False
        if self.delimiter == "\t":
            return True

        def fits(cell: str, place: int) -> bool:
            is_known = any(cell in cells[place : place + 1] for _, cells in self.preview)
            return is_known or (len(whole) > 2 and looks_numeric(cell))

        # Prose has commas too. But it has no label, and no number, at the same place in each line.
        return any(
            all(fits(row[place].strip(' "'), place) for row in whole) for place in range(width)
        )


class Lines:
    """Numbered lines, of which those that were read too soon can be put back."""

    def __init__(self, lines: Iterator[Line]) -> None:
        self.lines = lines
        self.unread = list[Line]()

    def __iter__(self) -> Iterator[Line]:
        return self

    def __next__(self) -> Line:
        return self.unread.pop() if self.unread else next(self.lines)

    def texts_into(self, taken: list[Line]) -> Iterator[str]:
        """The next lines that a cell may span. Each that is read is added to `taken`."""
        for line in itertools.islice(self, MAX_CELL_LINES - 1):
            taken.append(line)
            yield line[1]

    def take(self, count: int) -> list[Line]:
        lines = [self.unread.pop() for _ in range(min(count, len(self.unread)))]
        return lines + list(itertools.islice(self.lines, count - len(lines)))

    def put_back(self, lines: list[Line]) -> None:
        self.unread.extend(reversed(lines))


def _frames(table: pa.Table) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A block's cells, trimmed and with the empty ones missing; and the same as they are
    written."""
    trimmed = map(compute.utf8_trim_whitespace, table.columns)
    cells = (compute.if_else(compute.equal(each, ""), None, each) for each in trimmed)
    return _as_frame(cells), _as_frame(table.columns)


def _as_frame(columns: Iterable[pa.ChunkedArray]) -> pd.DataFrame:
    return pd.DataFrame(dict(enumerate(map(pd.arrays.ArrowStringArray, columns))))


def _parse(lines: Iterable[str], delimiter: str, strict: bool = False) -> Iterator[list[str]]:
    if delimiter == " ":
        lines = map(_without_margins, lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _without_margins(line: str) -> str:
    """Return a space-separated line with spaces for its tabs, and with none at either end."""
    text = line.rstrip("\r\n")
    return text.replace("\t", " ").strip(" ") + line[len(text) :]


def _splits(lines: list[str], delimiter: str) -> bool:
    """Whether most rows have several cells. Below one word, spaces must part even rows with
    numbers."""
    with suppress(csv.Error):
        rows = [cells for cells in _parse(lines, delimiter) if any(map(str.strip, cells))]
        if delimiter == " " and rows and len(rows[0]) == 1:
            is_even = len(rows) > 2 and len(set(map(len, rows[1:]))) == 1 < len(rows[1])
            return is_even and any(map(looks_numeric, rows[-1]))
        return 2 * sum(len(cells) > 1 for cells in rows) > len(rows)
    return False
