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

    def _rows(self, lines: Iterator[tuple[int, str]], width: int) -> Iterator[tuple[int, Any]]:
        """A regular line of `width` cells is given as it is, and any other as its cells.

        A quoted cell may spread a row over several lines. One that is never closed costs only its own.
        """
        delimiter, unread, blank = self.delimiter, list[tuple[int, str]](), f'{self.delimiter} \t\r\n"'
        cell = rf'(?:"(?:[^"]++|"")*+"|[^"{delimiter}\r\n]*+)'
        is_regular = re.compile(rf"(?:{cell}[{delimiter}]){{{max(0, width - 1)}}}{cell}\r?\n?").fullmatch
        may_pass = width and delimiter != " "
        while line := (unread.pop() if unread else next(lines, None)):
            (number, text), taken = line, [line]
            if not text.strip(blank):
                continue
            if may_pass and (is_regular(text) if '"' in text else text.count(delimiter) == width - 1):
                yield line
                continue

            def texts(taken: list[tuple[int, str]] = taken) -> Iterator[str]:
                yield taken[0][1]
                while len(taken) < MAX_CELL_LINES and (more := unread.pop() if unread else next(lines, None)):
                    taken.append(more)
                    yield more[1]

            is_open = text.count('"') % 2 == 1
            try:
                yield number, next(_parse(texts() if is_open else [text], delimiter, strict=is_open))
            except csv.Error:
                if width:
                    self.faults[number] = "a cell is not closed. Check its quotation marks"
                unread.extend(reversed(taken[1:]))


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
