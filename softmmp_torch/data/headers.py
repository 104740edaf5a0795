"""Find where a table's body starts, and what its columns are called."""

import logging
from collections import Counter
from dataclasses import dataclass
from typing import Any

from softmmp_torch.data.grid import Row, filled
from softmmp_torch.data.samples import Query
from softmmp_torch.features.layout import find_column, folded, is_position
from softmmp_torch.features.tables.cells import GAPS_AMONG_NUMBERS, looks_numeric

LABEL_NAMES = {"label", "class", "target", "labels"}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TableStart:
    """What the first rows of a table show."""

    names: list[str] | None
    body: list[Row]
    width: int
    label_is_last: bool = False
    """By the format's own custom."""

    def find(self, wanted: str) -> int:
        return find_column(wanted, self.names, self.width)

    def column(self, position: int) -> list[Any]:
        return [cells[position] if position < len(cells) else "" for _, cells in self.body]

    def describe(self, position: int) -> str:
        return (
            f"column {self.names[position]!r}"
            if self.names and self.names[position]
            else f"column {position}"
        )


def find_head(preview: list[Row], query: Query) -> TableStart:
    """Split the first rows into titles, which are skipped, a header if there is one, and the body."""
    rows = [(number, filled(cells)) for number, cells in preview]
    sample = rows[len(rows) // 2 :]
    width = Counter(len(cells) for _, cells in reversed(sample)).most_common(1)[0][0]
    known = {folded(query.label)} if query.label and not is_position(query.label) else set()
    if query.layout and query.layout.names:
        known = {folded(query.layout.names[column]) for column in query.layout.used}

    for index, (number, cells) in enumerate(rows[:50]):
        # A header may give itself away by what it names.
        if number == 0 or (known and known <= set(map(folded, _names(cells))) and len(cells) > width / 2):
            return _with_header(rows, index, width)
    numeric = [p for p in range(width) if is_numeric([c[p] for _, c in sample if p < len(c)])]
    if not numeric:
        first = next(i for i, (_, cells) in enumerate(rows) if len(cells) > width / 2)
        if _names_words(rows[first:], known, query):
            return _with_header(rows, first, width)
        return _without_header(preview[first:], width, query)

    whole = (i for i, (_, cells) in enumerate(rows) if len(cells) >= width and _is_data(cells, numeric))
    first = next(whole, len(rows) // 2)
    if query.layout is None and _counts_columns(rows[first][1]):
        log.warning("Row %d just numbers the columns, so it is taken for the header.", rows[first][0])
        return _with_header(rows, first, width)
    wide = [
        i
        for i, (_, cells) in enumerate(rows[:first])
        if sum(c != "" for c in cells) > max(1, width / 2) or width == 1
    ]
    headers = [i for i in wide if len(rows[i][1]) > numeric[0] and not _is_data(rows[i][1], numeric)]
    if len(headers) > 1 and len(rows[headers[-2]][1]) >= width > 1:
        numbers = rows[headers[-2]][0], rows[headers[-1]][0]
        raise ValueError("rows {} and {} both look like headers. Keep one".format(*numbers))
    if headers:
        return _with_header(rows, headers[-1], width)
    if wide or any(looks_numeric(cell) for _, cells in rows[:first] for cell in cells[:2]):
        first = 0  # A sample with gaps, not a title.
    return _without_header(preview[first:], width, query)


def _names_words(rows: list[Row], known: set[str], query: Query) -> bool:
    """Whether a table without numbers starts with a header: a row whose words do not come again."""
    top, body = rows[0][1], [cells for _, cells in rows[1:]]
    if query.layout:
        return bool(known & set(map(folded, _names(top))))
    repeated = sum(any(p < len(cells) and cells[p] == word for cells in body) for p, word in enumerate(top))
    return 4 * repeated <= len(top)


def _without_header(rows: list[Row], width: int, query: Query) -> TableStart:
    """`width` counts up to the last filled cell, and so falls short where the last is often empty."""
    cut = Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
    width = max(width, *(len(filled(cells)) for _, cells in rows if len(cells) == cut))
    if query.layout and query.layout.width and width + 1 < query.layout.width <= cut + 1:
        width = min(cut, query.layout.width)
    return TableStart(None, rows, width)


def _with_header(rows: list[Row], index: int, width: int) -> TableStart:
    names = _names(rows[index][1])
    if index:
        log.info("The header is row %d. The rows above it are skipped.", rows[index][0])
    width = max(width, len(names)) if rows[index + 1 :] else len(names)
    if len(names) < width:
        raise ValueError(
            f"the header in row {rows[index][0]} has {len(names)} cells, but most rows have {width}"
        )
    return TableStart(names, rows[index + 1 :], width)


def _names(cells: list[Any]) -> list[str]:
    first, *others = (str(cell) for cell in cells)
    return [first.removeprefix("# "), *others]  # numpy.savetxt writes its header as a comment.


def _is_gap(cell: Any) -> bool:
    return str(cell).lower() in GAPS_AMONG_NUMBERS


def is_numeric(cells: list[Any]) -> bool:
    return 2 * sum(map(looks_numeric, cells)) > sum(not _is_gap(cell) for cell in cells)


def _is_data(cells: list[Any], numeric: list[int]) -> bool:
    values = [cells[p] for p in numeric if p < len(cells) and not _is_gap(cells[p])]
    if not values:
        return len(cells) > max(1, numeric[-1])
    return 2 * sum(map(looks_numeric, values)) >= len(values)


def _counts_columns(cells: list[Any]) -> bool:
    """Whether a row is 0, 1, 2, … or 1, 2, 3, …: the header of a frame whose columns have no names."""
    numbers = [str(cell) for cell in cells if looks_numeric(cell)]
    return len(numbers) > 3 and any(
        numbers == [str(first + i) for i in range(len(numbers))] for first in (0, 1)
    )
