"""Delimited text. Every cell stays text."""

import csv
import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from pyarrow import compute

from softmmp_torch.data.grid import PREVIEW, Grid, Row
from softmmp_torch.data.streams import count_lines

DELIMITERS = "\t", ";", ",", "|", " "
"""In order of preference: a file with semicolons may well have commas in its numbers."""
MAX_CELL_LINES = 1000
"""A quotation mark that stays open for longer is a mistake."""


class Delimited(Grid):
    def __init__(self, path: Path, lines: Iterator[str]) -> None:
        start = list(itertools.islice(lines, PREVIEW))
        self.path, self.delimiter = path, next((d for d in DELIMITERS if _splits(start, d)), ",")
        super().__init__(self._rows(enumerate(itertools.chain(start, lines), start=1)))

    def count_rows(self, most: int) -> int:
        return count_lines(self.path, most, len(self.preview[-1][1]))

    def column(self, position: int, cells: Sequence[Any]) -> Any:
        texts = compute.utf8_trim_whitespace(pa.array(cells, pa.large_string()))
        return pd.arrays.ArrowStringArray(compute.if_else(compute.equal(texts, ""), None, texts))

    def _rows(self, lines: Iterator[tuple[int, str]]) -> Iterator[Row]:
        """A quoted cell may spread a row over several lines. One that is never closed costs only its own."""
        unread, blank = list[tuple[int, str]](), f'{self.delimiter} \t\r\n"'
        while line := (unread.pop() if unread else next(lines, None)):
            (number, text), taken = line, [line]

            def texts(taken: list[tuple[int, str]] = taken) -> Iterator[str]:
                yield taken[0][1]
                while len(taken) < MAX_CELL_LINES and (more := unread.pop() if unread else next(lines, None)):
                    taken.append(more)
                    yield more[1]

            if not (quotes := text.count('"')) % 2:
                if text.strip(blank):
                    plain = text.split(self.delimiter.strip(" ") or None)
                    yield number, next(_parse([text], self.delimiter)) if quotes else plain
                continue
            try:
                yield number, next(_parse(texts(), self.delimiter, strict=True))
            except csv.Error:
                self.faults[number] = "a cell is not closed. Check its quotation marks"
                unread.extend(reversed(taken[1:]))


def _parse(lines: Iterable[str], delimiter: str, strict: bool = False) -> Iterator[list[str]]:
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip(" ") for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _splits(lines: list[str], delimiter: str) -> bool:
    """Whether most rows have several cells. Spaces must split them evenly, or they are a sentence's."""
    with suppress(csv.Error):
        sizes = [len(cells) for cells in _parse(lines, delimiter) if any(map(str.strip, cells))]
        is_even = delimiter != " " or sizes[:1] != [1] or len(set(sizes[1:])) == 1
        return is_even and 2 * sum(size > 1 for size in sizes) > len(sizes)
    return False
