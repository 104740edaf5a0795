"""Delimited text. We find the separator and where each row starts, and pandas parses the cells."""

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
from pandas.api import types

from softmmp_torch.data.grid import PREVIEW, Block, Row, squared_up, tidy
from softmmp_torch.data.streams import count_lines
from softmmp_torch.features.tables.cells import AMBIGUOUS, GAPS, SPELLED

DELIMITERS = "\t", ";", ",", "|", " "
"""In order of preference: a file with semicolons may well have commas in its numbers."""
LONGEST_CELL = 1000
"""In lines. A quotation mark that stays open for longer is a mistake."""
EXTRA_CELLS = 8
"""Cells looked at past the table's last column."""
WITH_COMMA = re.compile(r"[-+−]?(\d*|[1-9]\d{0,2}([.\s]\d{3})+),\d+([eE][-+]?\d+)?")

Line = tuple[int, str]


class Delimited:
    def __init__(self, path: Path, lines: Iterable[Line], **dialect: Any) -> None:
        """`dialect` fixes the `delimiter`, and perhaps the `quotechar` and `escapechar`."""
        self.path, self.faults, lines = path, dict[int, str](), iter(lines)
        start = list(itertools.islice(lines, PREVIEW))
        texts = [text for _, text in start]
        self.dialect = dialect or {"delimiter": next((d for d in DELIMITERS if _splits(texts, d)), ",")}
        self.records = self._records(itertools.chain(start, lines))
        self.seen: list[Line] = []
        self.preview: list[Row] = []
        for number, text in self.records:
            self.seen.append((number, text))
            if any(cells := tidy(next(_parse([text], strict=False, **self.dialect), []))):
                self.preview.append((number, cells))
            if len(self.preview) == PREVIEW:
                break

    def count_rows(self, most: int) -> int:
        return count_lines(self.path, most, len(self.preview[-1][1]))

    def blocks(
        self, first: int, width: int, rows: int, verbatim: Collection[int], used: Collection[int]
    ) -> Iterator[Block]:
        body = (cells for number, cells in self.preview if number >= first)
        commas = any(_has_decimal_comma(row[p]) for row in body for p in used if p < len(row))
        records = itertools.chain((line for line in self.seen if line[0] >= first), self.records)
        while (block := list(itertools.islice(records, rows))) or self.faults:
            cells = self._parse_block(block, width, verbatim, commas)
            faults, self.faults = self.faults, {}
            for position in used if commas else ():
                if not types.is_numeric_dtype(cells[position]):
                    cells[position] = _with_points(cells[position], position, faults)
            yield squared_up(cells, width, faults)

    def _parse_block(
        self, block: list[Line], width: int, verbatim: Collection[int], commas: bool
    ) -> pd.DataFrame:
        delimiter, columns = self.dialect["delimiter"], range(width + EXTRA_CELLS)
        # Given a header and `usecols`, pandas takes rows of any length.
        text = "".join([delimiter.join(map(str, columns)), "\n", *(text for _, text in block)])
        cells = pd.read_csv(
            io.BytesIO(text.encode()),
            **self.dialect | {"delimiter": r"\s+" if delimiter == " " else delimiter},
            usecols=columns,
            index_col=False,
            dtype=dict.fromkeys(map(str, verbatim), object),
            na_values={str(p): [""] if p in verbatim else GAPS for p in columns},
            keep_default_na=False,
            decimal="," if commas else ".",
            skipinitialspace=True,
            skip_blank_lines=False,
            low_memory=False,
        )
        if len(cells) != len(block):
            raise ValueError(
                f"the rows from {block[0][0]} on run into each other. Check their quotation marks."
            )
        return cells.set_axis(columns, axis=1).set_axis([number for number, _ in block])

    def _records(self, lines: Iterator[Line]) -> Iterator[Line]:
        """Each row's first line number, and its text, which a quoted cell may spread over several lines."""
        quote, unread = self.dialect.get("quotechar", '"'), list[Line]()
        while line := (unread.pop() if unread else next(lines, None)):
            if quote not in line[1] or not line[1].count(quote) % 2:
                if not line[1].isspace():
                    yield line
                continue
            taken = [line]

            def texts(taken: list[Line] = taken) -> Iterator[str]:
                yield taken[0][1]
                while len(taken) < LONGEST_CELL and (more := unread.pop() if unread else next(lines, None)):
                    taken.append(more)
                    yield more[1]

            try:
                next(_parse(texts(), strict=True, **self.dialect))
            except csv.Error:
                self.faults[line[0]] = "a cell is not closed. Check its quotation marks"
                unread.extend(reversed(taken[1:]))
            else:
                yield line[0], "".join(text for _, text in taken)


def _parse(lines: Iterable[str], strict: bool, **dialect: Any) -> Iterator[list[str]]:
    if dialect["delimiter"] == " ":
        lines = (line.replace("\t", " ").strip(" ") for line in lines)
    return csv.reader(lines, skipinitialspace=True, strict=strict, **dialect)


def _splits(lines: list[str], delimiter: str) -> bool:
    """Whether most rows have several cells."""
    with suppress(csv.Error):
        rows = [cells for cells in _parse(lines, False, delimiter=delimiter) if any(map(str.strip, cells))]
        return 2 * sum(len(cells) > 1 for cells in rows) > len(rows)
    return False


def _has_decimal_comma(cell: str) -> bool:
    """Whether the cell has a comma that can be nothing else."""
    digits = match["digits"] if "," in cell and (match := SPELLED.fullmatch(cell.lstrip("−"))) else ""
    return bool(WITH_COMMA.fullmatch(digits)) and not AMBIGUOUS.fullmatch(digits)


def _with_points(column: pd.Series, position: int, faults: dict[int, str]) -> pd.Series:
    """Respell the numbers in a column that pandas left as text, in a file with decimal commas."""
    cells = column.astype(object)
    for number, cell in column.dropna().items():
        if match := SPELLED.fullmatch(text := str(cell).strip().replace("−", "-")):
            digits = match["digits"]
            if WITH_COMMA.fullmatch(digits):
                cells[number] = text.replace(digits, digits.replace(".", "").replace(",", "."))
            elif "." in digits:
                faults[number] = (
                    f"{text!r} in column {position} has a point, but other cells have decimal commas. "
                    "Save it with one mark only"
                )
    return cells
