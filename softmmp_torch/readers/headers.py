"""What a table's first rows show: where its body starts, its columns' names, and which is the
label."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from softmmp_torch.features.layout import (
    Layout,
    find_column,
    find_names,
    folded,
    is_position,
    refuse_twins,
)
from softmmp_torch.features.tables.cells import MISSING_AMONG_NUMBERS, looks_censored, looks_numeric
from softmmp_torch.readers.dialects import find_survey_header, has_row_names
from softmmp_torch.readers.grid import Row, filled
from softmmp_torch.readers.samples import Query

LABEL_NAMES = {"label", "class", "target", "labels"}
MAX_TITLE_ROWS = 50

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TableStart:
    """What the first rows of a table show."""

    names: list[str] | None
    body: list[Row]
    width: int
    first_row: int
    """The number of the first row that may be a sample. It is not in `body` if all its cells are
    empty."""
    label_is_last: bool = False
    """Whether the format's custom is to put the label last, as ARFF's is."""
    partitions: int = 0
    """How many of the last columns are the names of folders. Positions count only the file's
    own."""

    def find(self, wanted: str) -> int:
        is_from_end = is_position(wanted) and wanted.startswith("-")
        return find_column(wanted, self.names, self.width - (self.partitions if is_from_end else 0))

    def name(self, position: int) -> str:
        return self.names[position] if self.names else ""

    def is_filled(self, position: int) -> bool:
        return any(cell != "" for cell in self.column(position))

    def column(self, position: int) -> list[Any]:
        return [cells[position] if position < len(cells) else "" for _, cells in self.body]

    def with_columns(self, constants: dict[str, str]) -> "TableStart":
        """This start with further columns, each of one value."""
        blank = [""] * self.width
        body = [
            (row, [*(cells + blank)[: self.width], *constants.values()]) for row, cells in self.body
        ]
        names = self.names and [*self.names, *constants]
        return replace(
            self,
            names=names,
            body=body,
            width=self.width + len(constants),
            partitions=len(constants),
        )

    def describe(self, position: int) -> str:
        return f"column {self.name(position) or position!r}"


def find_head(preview: list[Row], query: Query) -> TableStart:
    """Split the first rows into titles, which are skipped, a header if there is one, and the
    body."""
    rows = [(number, filled(cells)) for number, cells in preview]
    later = [cells for _, cells in rows[len(rows) // 2 :]]
    width = Counter(map(len, reversed(later))).most_common(1)[0][0]
    known = _known_names(query)
    numeric = _numeric_columns(later, width)

    if survey := find_survey_header(rows):
        return _with_survey_header(preview, survey, width)
    header = _header_by_names(preview, known, width)
    if header is not None:
        return _with_header(preview, header, width)
    if not numeric:
        first = next(index for index, (_, cells) in enumerate(rows) if len(cells) > width / 2)
        if _names_words(rows[first:], known, query):
            return _with_header(preview, first, width)
        return _without_header(preview, first, width, query)

    rows = _uncensored(rows)
    first = _first_row_of_numbers(rows, numeric, width)
    if query.layout is None and _counts_columns(rows[first][1]):
        log.warning(
            "Row %d just numbers the columns, so it is taken for the header.", rows[first][0]
        )
        return _with_header(preview, first, width)
    header = _header_above_numbers(rows[:first], numeric, width)
    if header is not None:
        return _with_header(preview, header, width)
    if first == 1 and _is_wide(rows[0][1], width) and has_row_names(preview):
        return _with_header(preview, 0, width)
    are_titles = all(_is_title(cells, width) for _, cells in rows[:first])
    return _without_header(preview, first if are_titles else 0, width, query)


def _known_names(query: Query) -> set[str]:
    """The folded names that a header must have: the model's columns, or else the label's."""
    if query.layout and query.layout.names:
        return {folded(query.layout.names[column]) for column in query.layout.used}
    if query.label and not is_position(query.label):
        return {folded(query.label)}
    return set()


def _numeric_columns(rows: list[list[Any]], width: int) -> list[int]:
    columns = ([cells[place] for cells in rows if place < len(cells)] for place in range(width))
    return [place for place, column in enumerate(columns) if is_numeric(column)]


def _uncensored(rows: list[Row]) -> list[Row]:
    """Put a number in the place of each cell such as `<0.5`.

    In the first row it may be a column's name, unless that column has more of them.
    """
    places = {p for _, cells in rows[1:] for p, cell in enumerate(cells) if looks_censored(cell)}

    def uncensored(cells: list[Any]) -> list[Any]:
        return [0.5 if p in places and looks_censored(c) else c for p, c in enumerate(cells)]

    return [(number, uncensored(cells)) for number, cells in rows]


def _header_by_names(preview: list[Row], known: set[str], width: int) -> int | None:
    """The index of a row that the format declares a header, or that has all the `known` names."""
    for index, (number, cells) in enumerate(preview[:MAX_TITLE_ROWS]):
        if number == 0:
            return index
        has_names = known and cells and known <= set(map(folded, _names(cells)))
        is_no_title = len(filled(cells)) > width / 2 or len(cells) == len(known)
        if has_names and (is_no_title or has_row_names(preview[index:])):
            return index
    return None


def _first_row_of_numbers(rows: list[Row], numeric: list[int], width: int) -> int:
    """The index of the first whole row with numbers in the `numeric` columns."""
    for index, (_, cells) in enumerate(rows):
        if len(cells) >= width and _is_data(cells, numeric):
            return index
    return len(rows) // 2


def _header_above_numbers(above: list[Row], numeric: list[int], width: int) -> int | None:
    """The index of the last wide row that has words over the `numeric` columns."""
    headers = [
        index
        for index, (_, cells) in enumerate(above)
        if _is_wide(cells, width) and len(cells) > numeric[0] and not _is_data(cells, numeric)
    ]
    if len(headers) > 1 and len(above[headers[-2]][1]) >= width > 1:
        upper, lower = (above[index][0] for index in headers[-2:])
        raise ValueError(f"rows {upper} and {lower} both look like headers. Keep one")
    return headers[-1] if headers else None


def _is_wide(cells: list[Any], width: int) -> bool:
    """Whether a row fills more than half of the columns."""
    return width == 1 or sum(cell != "" for cell in cells) > max(1, width / 2)


def _is_title(cells: list[Any], width: int) -> bool:
    """Whether a row above the table is a title, and not a sample with empty cells."""
    return not _is_wide(cells, width) and not any(map(looks_numeric, cells[:2]))


def _names_words(rows: list[Row], known: set[str], query: Query) -> bool:
    """Whether a table without numbers starts with a header: a row whose words do not come again."""
    top = rows[0][1]
    body = [cells for _, cells in rows[1:]]
    if query.layout:
        return bool(known & set(map(folded, _names(top))))
    repeated = sum(
        any(p < len(cells) and cells[p] == word for cells in body) for p, word in enumerate(top)
    )
    return 4 * repeated <= len(top)


def _without_header(preview: list[Row], first: int, width: int, query: Query) -> TableStart:
    """`width` counts up to the last filled cell, and so falls short where the last is often
    empty."""
    rows = preview[first:]
    cut = Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
    width = max(width, *(len(filled(cells)) for _, cells in rows if len(cells) == cut))
    if query.layout and query.layout.width and width + 1 < query.layout.width <= cut + 1:
        width = min(cut, query.layout.width)
    return TableStart(None, rows, width, rows[0][0] if first else 1)


def _with_survey_header(preview: list[Row], header: range, width: int) -> TableStart:
    """Take the names from the first of the `header` rows, and skip the others."""
    rows = preview[: header.start + 1] + preview[header.stop :]
    head = _with_header(rows, header.start, width)
    return replace(head, first_row=preview[header.stop - 1][0] + 1)


def _with_header(preview: list[Row], index: int, width: int) -> TableStart:
    rows = [(number, filled(cells)) for number, cells in preview]
    names = _names(rows[index][1])
    if has_row_names(preview[index:]):
        names = ["", *names]  # As R's write.csv and pandas have it.
    if index:
        log.info("The header is row %d. The rows above it are skipped.", rows[index][0])
    width = max(width, len(names)) if rows[index + 1 :] else len(names)
    if len(names) < width:
        raise ValueError(
            f"the header in row {rows[index][0]} has {len(names)} cells, but most rows have {width}"
        )
    return TableStart(names, rows[index + 1 :], width, rows[index][0] + 1)


def _names(cells: list[Any]) -> list[str]:
    first, *others = (str(cell) for cell in cells)
    return [first.removeprefix("# "), *others]  # numpy.savetxt writes its header as a comment.


def _is_missing(cell: Any) -> bool:
    return str(cell).lower() in MISSING_AMONG_NUMBERS


def is_numeric(cells: list[Any]) -> bool:
    """Tell whether most cells are numbers. Such as `<18` do not count, as they may be bands."""
    telling = [cell for cell in cells if not (_is_missing(cell) or looks_censored(cell))]
    return 2 * sum(map(looks_numeric, telling)) > len(telling)


def _holds_text(cells: list[Any]) -> bool:
    """Tell words from numbers, also from numbers that are all missing or all below one limit."""
    values = set(map(str, cells)) - {"", "."}
    is_never_measured = len(values) <= 1 and all(map(looks_censored, values))
    return not (is_numeric(cells) or is_never_measured)


def _is_data(cells: list[Any], numeric: list[int]) -> bool:
    values = [cells[p] for p in numeric if p < len(cells) and not _is_missing(cells[p])]
    if not values:
        return len(cells) > max(1, numeric[-1])
    return 2 * sum(map(looks_numeric, values)) >= len(values)


def _counts_columns(cells: list[Any]) -> bool:
    """Whether a row is 0, 1, 2, … or 1, 2, 3, …: the header of a frame whose columns have no
    names."""
    numbers = [str(cell) for cell in cells if looks_numeric(cell)]
    counted = list(map(str, range(len(numbers) + 1)))
    return len(numbers) > 3 and numbers in (counted[:-1], counted[1:])


def find_layout(head: TableStart, query: Query) -> Layout:
    """Choose the label and the features of a training table."""
    unused = {head.find(name) for name in [*query.ignore, query.groups] if name}
    unused |= {p for p in range(head.width) if not (head.name(p) or head.is_filled(p))}
    if (
        head.names
        and head.names[0] in ("", "Unnamed: 0")
        and len(set(head.column(0))) == len(head.body)
    ):
        unused.add(0)  # The row numbers that pandas and R write.
    columns = [p for p in range(head.width) if p not in unused]
    label = head.find(query.label) if query.label else _guess_label(head, columns)
    positions = [p for p in columns if p != label]
    if not positions:
        raise ValueError("there is no column besides the label. Check the separator")
    log.info("The label is %s.", head.describe(label))
    if head.names is None:
        return Layout(positions, None, head.width, label)
    names = [head.names[p] for p in positions]
    refuse_twins(head.names, [*names, head.names[label]])
    return Layout(positions, names, head.width, label, head.names[label])


def match_layout(head: TableStart, query: Query, trained: Layout) -> Layout:
    """Find the model's columns in another table: by name where both have names, else by
    position."""
    label = head.find(query.label) if query.label else None
    used = trained.used
    names = trained.names and [trained.names[column] for column in used]
    places = [trained.positions[column] for column in used]
    if head.names and names:
        positions = find_names(names, head.names)
        if (
            label is None
            and trained.label_name
            and folded(trained.label_name) in map(folded, head.names)
        ):
            label = head.find(trained.label_name)
    elif head.width == trained.width and label in (None, trained.label_position):
        positions = places
        label = trained.label_position
    elif not (query.labelled or trained.names) and head.width + 1 == trained.width:
        assert trained.label_position is not None
        positions = [p - (p > trained.label_position) for p in places]
    else:
        if label is None and query.labelled:
            label = _guess_label(head, range(head.width))
        positions = [p for p in range(head.width) if p != label]
        if len(positions) == len(trained.positions):
            positions = [positions[column] for column in used]
        elif len(positions) != len(used):
            raise ValueError(
                f"there are {len(positions)} feature columns, "
                f"but the model needs {len(trained.positions)}. "
                "Columns match by name only if both this table and the training table have a header"
            )
        if trained.width and trained.width > len(positions) + 1:
            log.warning(
                "The columns are taken, in order, for the features alone, with none to ignore."
            )
    if query.labelled and label is None:
        if (
            not (others := [p for p in range(head.width) if p not in positions])
            or trained.label_name
        ):
            raise ValueError(
                f"there is no label column {trained.label_name or ''!r}. Name it with --label"
            )
        label = _guess_label(head, others)
    return replace(
        trained, positions=positions, names=names, width=head.width, label_position=label, unused=()
    )


def _guess_label(head: TableStart, columns: Sequence[int]) -> int:
    """The column named like a label; or the only one of text, if it repeats itself; or the last."""
    named = [p for p in columns if head.name(p).lower() in LABEL_NAMES]
    columns = [p for p in columns if p < head.width - head.partitions] or columns
    text = [p for p in columns if _holds_text(head.column(p))]
    text = [p for p in text if len(set(map(str, head.column(p))) - {""}) < len(head.body)]
    if len(named) > 1:
        raise ValueError("several columns are named like a label. Choose one with --label")
    if head.label_is_last:
        return named[0] if named else columns[-1]
    if not named and len(text) > 1:
        candidates = " and ".join(map(head.describe, text[:3]))
        raise ValueError(f"{candidates} hold text. Name the label with --label")
    return named[0] if named else text[0] if len(text) == 1 else columns[-1]
