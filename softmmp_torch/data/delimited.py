"""Delimited text, through Arrow's CSV reader. Every cell stays text.

Arrow cannot say on which line a row began, and a stray quotation mark would cost it the rest of the file. So
the lines are numbered here, and the few that are not regular are mended or refused before it sees them.
"""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.csv
from pyarrow import compute

from softmmp_torch.data.grid import PREVIEW, Grid, Row
from softmmp_torch.features.tables.cells import looks_numeric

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
        self.lines, previewed = itertools.tee(enumerate(itertools.chain(start, lines), start=1))
        super().__init__(path, iter(list(itertools.islice(self._rows(previewed, 0), PREVIEW))))

    def body(self, first: int, width: int) -> Iterator[Row]:
        return itertools.dropwhile(lambda row: row[0] < first, self._rows(self.lines, width))

    def frames(self, rows: Iterable[Any], width: int) -> tuple[pd.DataFrame, pd.DataFrame]:
        text, names = io.StringIO(), list(map(str, range(width)))
        writer = csv.writer(text, delimiter=self.delimiter, quoting=csv.QUOTE_ALL)
        writer.writerow(names)
        for row in rows:
            (text.write if isinstance(row, str) else writer.writerow)(row)
        types = dict.fromkeys(names, pa.large_string())
        written = pyarrow.csv.read_csv(
            pa.BufferReader(text.getvalue().encode()),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=MAX_BYTES),
            pyarrow.csv.ParseOptions(delimiter=self.delimiter, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(check_utf8=False, column_types=types),
        ).columns
        trimmed = map(compute.utf8_trim_whitespace, written)
        cells = (compute.if_else(compute.equal(each, ""), None, each) for each in trimmed)
        return _as_frame(cells), _as_frame(written)

    def _rows(self, lines: Iterator[Line], width: int) -> Iterator[tuple[int, Any]]:
        """A regular line of `width` cells is given as it is, and any other as its cells.

        The preview's `width` is 0, as it is still to be found.
        """
        delimiter, source = self.delimiter, Lines(lines)
        cell = rf'(?:"(?:[^"]++|"")*+"|[^"{delimiter}\r\n]*+)'
        is_regular = re.compile(rf"(?:{cell}[{delimiter}]){{{max(0, width - 1)}}}{cell}\r?\n?").fullmatch
        may_pass = width and delimiter != " "
        for number, text in source:
            if not text.strip(f'{delimiter} \t\r\n"'):
                if self.keeps_empty_rows and text.strip(" \r\n"):
                    yield number, []
            elif may_pass and (is_regular(text) if '"' in text else text.count(delimiter) == width - 1):
                yield number, text
            elif (cells := self._cells((number, text), source, width)) is not None:
                yield number, cells

    def _cells(self, line: Line, source: "Lines", width: int) -> list[str] | None:
        """The row that starts on `line`, which a quoted cell may spread over several; or None for a fault.

        A stray quotation mark costs at most its own row. Tab-separated files often know no quoting, and
        there it is only a character.
        """
        number, text = line
        taken, is_open = [line], text.count('"') % 2 == 1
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
                f"a quotation mark opens a cell here, and one in row {taken[-1][0]} closes it, but these "
                "lines look like rows of their own. Remove the marks, or quote their cells"
            )
        elif width:
            self.faults[number] = "a cell is not closed. Check its quotation marks"
        return None

    def _are_rows(self, lines: list[Line], width: int) -> bool:
        """Whether the lines of what parses as one row would be rows themselves, but for quotation marks."""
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
        return any(all(fits(row[place].strip(' "'), place) for row in whole) for place in range(width))


class Lines:
    """Numbered lines, of which those that were read too soon can be put back."""

    def __init__(self, lines: Iterator[Line]) -> None:
        self.lines, self.unread = lines, list[Line]()

    def __iter__(self) -> Iterator[Line]:
        return self

    def __next__(self) -> Line:
        return self.unread.pop() if self.unread else next(self.lines)

    def texts_into(self, taken: list[Line]) -> Iterator[str]:
        """The next lines that a cell may span. Each that is read is added to `taken`."""
        for line in itertools.islice(self, MAX_CELL_LINES - 1):
            taken.append(line)
            yield line[1]

    def put_back(self, lines: list[Line]) -> None:
        self.unread.extend(reversed(lines))


def _as_frame(columns: Iterable[pa.ChunkedArray]) -> pd.DataFrame:
    return pd.DataFrame(dict(enumerate(map(pd.arrays.ArrowStringArray, columns))))


def _parse(lines: Iterable[str], delimiter: str, strict: bool = False) -> Iterator[list[str]]:
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip(" ") for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _splits(lines: list[str], delimiter: str) -> bool:
    """Whether most rows have several cells. Below one word, spaces must part even rows with numbers."""
    with suppress(csv.Error):
        rows = [cells for cells in _parse(lines, delimiter) if any(map(str.strip, cells))]
        if delimiter == " " and rows and len(rows[0]) == 1:
            is_even = len(rows) > 2 and len(set(map(len, rows[1:]))) == 1 < len(rows[1])
            return is_even and any(map(looks_numeric, rows[-1]))
        return 2 * sum(len(cells) > 1 for cells in rows) > len(rows)
    return False
