"""Tables as streams of rows, whatever the file format. Blank rows and trailing blanks are dropped."""

import csv
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from softmmp_torch.data.numbers import looks_numeric
from softmmp_torch.data.streams import open_text

Row = tuple[int, list[Any]]
"""A row's number as an editor or a spreadsheet shows it, and its cells. An empty cell is ""."""

DELIMITERS = "\t", ";", ",", "|", " "
"""In order of preference: a file with semicolons may well have commas in its numbers."""


def read_rows(path: Path) -> Iterator[Row]:
    reader = {".parquet": _parquet, ".xlsx": _workbook, ".xlsm": _workbook}.get(path.suffix.lower(), _text)
    for number, values in reader(path):
        cells = ["" if v is None else v.strip() if isinstance(v, str) else v for v in values]
        while cells and cells[-1] == "":
            cells.pop()
        if cells:
            yield number, cells


def _text(path: Path) -> Iterator[tuple[int, Iterable[Any]]]:
    with open_text(path) as file:
        start = list(itertools.islice(file, 200))
        delimiter = next((d for d in DELIMITERS if _splits(start, d)), ",")
        reader = _parse(itertools.chain(start, file), delimiter, strict=True)
        line = 1
        try:
            for cells in reader:
                yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise ValueError(f"{path}, row {line}: {error}. Check its quotation marks.") from None


def _splits(lines: list[str], delimiter: str) -> bool:
    """Whether most rows have several cells."""
    try:
        rows = [cells for cells in _parse(lines, delimiter, strict=False) if any(map(str.strip, cells))]
    except csv.Error:
        return False
    return 2 * sum(len(cells) > 1 for cells in rows) > len(rows)


def _parse(lines: Iterable[str], delimiter: str, strict: bool) -> Any:
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip(" ") for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _workbook(path: Path) -> Iterator[tuple[int, Iterable[Any]]]:
    import openpyxl

    book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    try:
        sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        for sheet in sheets:
            sheet.reset_dimensions()  # Some writers state a wrong size, which would cut the table short.
        sheet, *others = list(filter(_has_numbers, sheets)) or sheets[:1]
        if others:
            titles = ", ".join(repr(each.title) for each in (sheet, *others))
            raise ValueError(f"{path} has numbers on several sheets: {titles}. Hide or delete all but one.")
        for number, cells in enumerate(sheet.iter_rows(), start=1):
            yield number, map(_as_shown, cells)
    finally:
        book.close()


def _has_numbers(sheet: Any) -> bool:
    """Whether several of the first rows have any, unlike those of a cover or a page of notes."""
    rows = sheet.iter_rows(max_row=200, values_only=True)
    return sum(any(map(looks_numeric, row)) for row in rows) > 1


def _as_shown(cell: Any) -> Any:
    """A spreadsheet stores the label 007 as the number 7 with the format 000."""
    if isinstance(cell.value, int) and len(cell.number_format) > 1 and set(cell.number_format) == {"0"}:
        return str(cell.value).zfill(len(cell.number_format))
    return cell.value


def _parquet(path: Path) -> Iterator[tuple[int, Iterable[Any]]]:
    """The names are row 0."""
    from pyarrow import parquet

    with parquet.ParquetFile(path) as file:
        names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
        yield 0, names
        batches = file.iter_batches(batch_size=1024, columns=names)
        rows = (zip(*(column.to_pylist() for column in batch.columns), strict=True) for batch in batches)
        yield from enumerate(itertools.chain.from_iterable(rows), start=1)
