"""The headers of R's `write.table` and of Qualtrics, which are not one name above each column."""

import re

from softmmp_torch.readers.grid import Row

FRACTION = re.compile(r"[-+]?\d*[.,]\d+([eE][-+]?\d+)?")
MIN_FULL_SHARE = 0.1
"""With fewer rows that fill their last cell, each row may merely end in a separator."""
IMPORT_ID = re.compile(r"""\{["']ImportId["']:""")
MAX_HEADER_ROW = 10
SURVEY_TITLES = {("StartDate", "Start Date"), ("ResponseId", "Response ID")}
"""Columns that Qualtrics adds to every survey: each one's name, and the title below it."""


def has_row_names(rows: list[Row]) -> bool:
    """Tell whether the rows below a header start with a name for which the header has no cell.

    Row names all differ, and are no measurements. So a header that has lost a cell is told apart.
    """
    header, *body = (cells for _, cells in rows)
    width = len(header) + 1
    longer = [cells for cells in body if len(cells) == width]
    full = sum(cells[-1] != "" for cells in longer)
    if 2 * len(longer) <= len(body) or full < MIN_FULL_SHARE * len(body):
        return False
    names = [str(cells[0]) for cells in longer]
    # A lone column whose cells have commas would pass too, so there only R's own numbers count.
    if len(header) == 1:
        return names == [str(number + 1) for number in range(len(names))]
    fractions = list(filter(FRACTION.fullmatch, names))
    return len(set(names)) == len(names) and 2 * len(fractions) <= len(names)


def find_survey_header(rows: list[Row]) -> range | None:
    """Find the header rows of a Qualtrics export: the names, the questions and the import IDs.

    Its workbooks lack the IDs, and users may have deleted the questions.
    """
    for index in range(1, min(len(rows), MAX_HEADER_ROW)):
        above, cells = (row for _, row in rows[index - 1 : index + 1])
        if _are_import_ids(cells):
            has_questions = index > 1 and len(rows[index - 2][1]) >= len(cells)
            return range(index - 1 - has_questions, index + 1)
        if SURVEY_TITLES.intersection(zip(map(str, above), map(str, cells), strict=False)):
            has_ids = any(_are_import_ids(below) for _, below in rows[index + 1 : index + 2])
            return range(index - 1, index + 1 + has_ids)
    return None


def _are_import_ids(cells: list[object]) -> bool:
    ids = [cell for cell in cells if isinstance(cell, str) and IMPORT_ID.match(cell)]
    return 2 * len(ids) > len(cells)
