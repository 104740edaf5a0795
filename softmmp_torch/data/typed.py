"""Tables whose cells have types of their own: xlsx workbooks and Parquet."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from softmmp_torch.data.grid import PREVIEW, Block, Grid, Row, filled, tidy
from softmmp_torch.data.headers import LABEL_NAMES
from softmmp_torch.data.samples import Query
from softmmp_torch.features.layout import folded
from softmmp_torch.features.tables.cells import Percent, looks_numeric


class Workbook(Grid):
    def __init__(self, path: Path) -> None:
        super().__init__(_sheet_rows(path))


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
    """A spreadsheet stores 90% as 0.9, and the label 007 as 7, each with its format."""
    if type(cell.value) in (int, float) and "%" in re.sub(r'"[^"]*"|\\.', "", cell.number_format):
        return Percent(cell.value)
    if isinstance(cell.value, int) and len(cell.number_format) > 1 and set(cell.number_format) == {"0"}:
        return str(cell.value).zfill(len(cell.number_format))
    return cell.value


class Parquet(Grid):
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
        super().__init__(enumerate(map(list, [self.names, *rows])))

    def count_rows(self, most: int) -> int:
        return self.file.metadata.num_rows

    def blocks(self, first: int, width: int, size: int) -> Iterator[Block]:
        number = 1
        with self.file:
            for batch in self.file.iter_batches(size, columns=self.names):
                yield Block(as_frame(batch).set_axis(range(number, number + len(batch))))
                number += len(batch)


def as_frame(batch: Any) -> pd.DataFrame:
    """With its columns numbered. Whole numbers with a gap stay whole, or long codes would lose digits."""
    frame = batch.replace_schema_metadata().to_pandas(integer_object_nulls=True)
    return frame.set_axis(range(batch.num_columns), axis=1)
