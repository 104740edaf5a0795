"""Tables whose cells have types of their own: xlsx workbooks and Parquet."""

import itertools
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from softmmp_torch.data.grid import PREVIEW, Block, Row, filled, squared_up, tidy
from softmmp_torch.data.headers import LABEL_NAMES, looks_numeric
from softmmp_torch.data.samples import Query
from softmmp_torch.features.tables.layout import folded


class Workbook:
    def __init__(self, path: Path) -> None:
        self.rows = _sheet_rows(path)
        self.preview = list(itertools.islice(self.rows, PREVIEW))

    def count_rows(self, most: int) -> int:
        return 0  # A sheet's stated size cannot be trusted, so its rows are counted as they come.

    def blocks(
        self, first: int, width: int, rows: int, verbatim: Collection[int], used: Collection[int]
    ) -> Iterator[Block]:
        body = itertools.chain((row for row in self.preview if row[0] >= first), self.rows)
        while block := dict(itertools.islice(body, rows)):
            cells = pd.DataFrame(list(block.values()), index=list(block), dtype=object)
            cells = cells.mask(cells.isna() | (cells == ""), np.nan)
            typed = {p: cells[p] if p in verbatim else cells[p].infer_objects() for p in cells}
            yield squared_up(pd.DataFrame(typed), width, {})


def _sheet_rows(path: Path) -> Iterator[Row]:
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
        for number, row in enumerate(sheet.iter_rows(), start=1):
            if filled(cells := tidy(map(_as_shown, row))):
                yield number, cells
    finally:
        book.close()


def _has_numbers(sheet: Any) -> bool:
    """Whether several of the first rows have any, unlike those of a cover or a page of notes."""
    rows = sheet.iter_rows(max_row=PREVIEW, values_only=True)
    return sum(any(map(looks_numeric, row)) for row in rows) > 1


def _as_shown(cell: Any) -> Any:
    """A spreadsheet stores the label 007 as the number 7 with the format 000."""
    if isinstance(cell.value, int) and len(cell.number_format) > 1 and set(cell.number_format) == {"0"}:
        return str(cell.value).zfill(len(cell.number_format))
    return cell.value


class Parquet:
    def __init__(self, path: Path, query: Query) -> None:
        from pyarrow import parquet

        self.file = parquet.ParquetFile(path)
        schema = self.file.schema_arrow
        # pandas stores its index as columns. They are no features, but may be asked for by name.
        index = (schema.pandas_metadata or {}).get("index_columns", [])
        asked = [query.label, query.groups, *query.ignore, *LABEL_NAMES]
        if query.layout:
            asked += [query.layout.label_name, *(query.layout.names or ())]
        wanted = {folded(name) for name in asked if name}
        self.names = [
            name
            for name in schema.names
            if name not in index
            or folded(name) in wanted
            or (not query.options.drop_index and not name.startswith("__"))
        ]
        first = itertools.islice(self.file.iter_batches(PREVIEW, columns=self.names), 1)
        rows = (row for batch in first for row in zip(*batch.to_pydict().values(), strict=True))
        self.preview: list[Row] = [(0, tidy(self.names)), *enumerate(map(tidy, rows), start=1)]

    def count_rows(self, most: int) -> int:
        return self.file.metadata.num_rows

    def blocks(
        self, first: int, width: int, rows: int, verbatim: Collection[int], used: Collection[int]
    ) -> Iterator[Block]:
        number = 1
        with self.file:
            for batch in self.file.iter_batches(rows, columns=self.names):
                cells = batch.replace_schema_metadata().to_pandas().set_axis(range(width), axis=1)
                for position in verbatim:  # pandas would turn whole numbers with a gap into floats.
                    if batch.column(position).null_count:
                        cells[position] = pd.Series(batch.column(position).to_pylist(), dtype=object)
                yield Block(cells.set_axis(range(number, number + len(cells))))
                number += len(cells)
