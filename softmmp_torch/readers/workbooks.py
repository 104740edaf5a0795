"""xlsx workbooks, read as a spreadsheet shows them."""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from softmmp_torch.features.tables.cells import Percent, looks_numeric
from softmmp_torch.readers.grid import PREVIEW, Grid, Row, filled, tidy

Place = tuple[int, int]
"""A cell's row and column, both from 1."""


class Workbook(Grid):
    """The one visible sheet that has numbers."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        reader = _open(path, stack)
        self.sheet = _choose_sheet(path, reader.wb)
        self.formulas, self.merged = _formulas_and_merges(self.sheet)
        # Libraries compute nothing. They store no value or a 0, and ask for a calculation on
        # opening.
        settings = reader.archive.read(reader.parser.workbook_part_name)
        self.zeros_are_stand_ins = b'fullCalcOnLoad="1"' in settings
        self.uncomputed: dict[Place, str] = {}
        """The formulas without a stored value among the rows read so far, with their addresses."""
        self.values_of_merges: dict[Place, Any] = {}
        super().__init__(path, self._rows())

    def count_rows(self, most: int) -> int:
        return 0  # Its file has no lines, and a sheet's rows are limited anyway.

    def body(self, first: int, width: int) -> Iterator[Row]:
        following = first
        for number, cells in super().body(first, width):
            if self.keeps_empty_rows:
                yield from ((empty, []) for empty in range(following, number))
            following = number + 1
            for column in self.needed_columns:
                if address := self.uncomputed.get((number, column + 1)):
                    raise ValueError(
                        f"cell {address} has a formula, but no stored value. "
                        "Open the workbook in a spreadsheet program, and save it from there"
                    )
            yield number, self._spread_sideways(number, cells, width)

    def _rows(self) -> Iterator[Row]:
        for number, row in enumerate(self.sheet.iter_rows(), start=1):
            cells = [
                self._value((number, column), cell) for column, cell in enumerate(row, start=1)
            ]
            if filled(tidy(cells)):
                yield number, self._spread_down(number, cells)

    def _value(self, place: Place, cell: Any) -> Any:
        if place in self.formulas:
            # A formula may give an empty text.
            is_absent = cell.value is None and cell.data_type != "str"
            if is_absent or (cell.value == 0 and self.zeros_are_stand_ins):
                self.uncomputed[place] = cell.coordinate
                return 0  # Keeps its row and its column in the table, until `body` refuses it.
        return _as_shown(cell)

    def _spread_down(self, number: int, cells: list[Any]) -> list[Any]:
        """Give each row of a merged cell its value."""
        for area in self.merged.get(number, ()):
            cells += [None] * (area.min_col - len(cells))
            corner = (area.min_row, area.min_col)
            own = cells[area.min_col - 1]
            cells[area.min_col - 1] = self.values_of_merges.setdefault(corner, own)
        return cells

    def _spread_sideways(self, number: int, cells: list[Any], width: int) -> list[Any]:
        """Give each column of a merged cell its value, unless it is alone in its row, as a heading
        is."""
        if sum(cell != "" for cell in tidy(cells)) > 1:
            cells = cells + [None] * (width - len(cells))
            for area in self.merged.get(number, ()):
                for column in range(area.min_col, min(area.max_col, width)):
                    cells[column] = cells[area.min_col - 1]
        return cells


def _open(path: Path, stack: ExitStack) -> Any:
    from openpyxl.reader.excel import ExcelReader
    from openpyxl.xml.constants import ARC_STYLE, STYLES_TYPE

    reader = ExcelReader(path, read_only=True, data_only=True)
    archive = stack.enter_context(reader.archive)
    reader.read_manifest()
    # The styles tell dates from numbers. openpyxl looks for them only under their usual name.
    if styles := reader.package.find(STYLES_TYPE):
        archive.NameToInfo[ARC_STYLE] = archive.getinfo(styles.PartName.lstrip("/"))
    reader.read()
    return reader


def _choose_sheet(path: Path, book: Any) -> Any:
    sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    for sheet in sheets:
        # Some writers state a wrong size, which would cut the table short.
        sheet.reset_dimensions()
    sheet, *others = list(filter(_has_numbers, sheets)) or sheets[:1]
    if others:
        titles = ", ".join(repr(each.title) for each in (sheet, *others))
        raise ValueError(
            f"{path} has numbers on several sheets: {titles}. Hide or delete all but one."
        )
    return sheet


def _has_numbers(sheet: Any) -> bool:
    """Whether several of the first rows have any, unlike those of a cover or a page of notes."""
    rows = sheet.iter_rows(max_row=PREVIEW, values_only=True)
    return sum(any(map(looks_numeric, row)) for row in rows) > 1


def _formulas_and_merges(sheet: Any) -> tuple[set[Place], dict[int, list[Any]]]:
    """Where a sheet has formulas, and its merged areas by row.

    A read-only sheet shows neither, and any other would hold an object for each cell in memory.
    """
    from openpyxl.worksheet._reader import WorkSheetParser

    formulas = set[Place]()
    last_row = 0
    with sheet._get_source() as source:
        parser = WorkSheetParser(source, sheet._shared_strings)
        for last_row, cells in parser.parse():
            formulas.update(
                (last_row, cell["column"]) for cell in cells if cell["data_type"] == "f"
            )
    merged: dict[int, list[Any]] = {}
    for area in parser.merged_cells.mergeCell if parser.merged_cells else ():
        for row in range(area.min_row, min(area.max_row, last_row) + 1):
            merged.setdefault(row, []).append(area)
    return formulas, merged


def _as_shown(cell: Any) -> Any:
    """A spreadsheet stores 90% as 0.9, and the label 007 as 7, each with its format.

    In a format, a percent sign counts unless it is quoted, escaped, or only gives the width of a
    space.
    """
    if type(cell.value) in (int, float) and "%" in re.sub(
        r'"[^"]*"|[\\_*].', "", cell.number_format
    ):
        return Percent(cell.value)
    if (
        isinstance(cell.value, int)
        and len(cell.number_format) > 1
        and set(cell.number_format) == {"0"}
    ):
        return str(cell.value).zfill(len(cell.number_format))
    return cell.value
