"""Find where a table starts, what its columns are called, and which of them to use."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from softmmp_torch.data.cells import Row
from softmmp_torch.data.labels import listed
from softmmp_torch.data.numbers import looks_numeric
from softmmp_torch.data.samples import Layout, Query

LABEL_NAMES = {"label", "class", "target", "labels"}
MISSING = {"", "na", "n/a", "nan", "null", "none", "?", "-"}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Head:
    """What the first rows of a table show."""

    names: list[str] | None
    body: list[Row]
    width: int

    def column(self, position: int) -> list[Any]:
        return [cells[position] if position < len(cells) else "" for _, cells in self.body]

    def describe(self, position: int) -> str:
        return (
            f"column {self.names[position]!r}"
            if self.names and self.names[position]
            else f"column {position}"
        )


def find_head(rows: list[Row], query: Query) -> Head:
    """Split the first rows into titles, which are skipped, a header if there is one, and the body."""
    sample = rows[len(rows) // 2 :]
    width = Counter(len(cells) for _, cells in reversed(sample)).most_common(1)[0][0]
    known = {query.label} if query.label and not _is_position(query.label) else set()
    if query.layout and query.layout.names:
        known = set(query.layout.names)

    for index, (number, cells) in enumerate(rows[:50]):
        # Parquet's names are row 0. Elsewhere, a header may give itself away by what it names.
        if number == 0 or (known and known <= set(_names(cells)) and len(cells) > width / 2):
            return _with_header(rows, index, width)
    numeric = [p for p in range(width) if _is_numeric([c[p] for _, c in sample if p < len(c)])]
    if not numeric:
        raise ValueError("no column holds numbers. Check the separator, and that there is more than a header")

    whole = (i for i, (_, cells) in enumerate(rows) if len(cells) >= width and _is_data(cells, numeric))
    first = next(whole, len(rows) // 2)
    if query.layout is None and _counts_columns(rows[first][1]):
        log.warning("Row %d just numbers the columns, so it is taken for the header.", rows[first][0])
        return _with_header(rows, first, width)
    above = [(i, cells) for i, (_, cells) in enumerate(rows[:first]) if not _is_data(cells, numeric)]
    wide = [i for i, cells in above if sum(c != "" for c in cells) > max(1, width / 2) or width == 1]
    if len(wide) > 1 and len(rows[wide[-2]][1]) == width > 1:
        numbers = rows[wide[-2]][0], rows[wide[-1]][0]
        raise ValueError("rows {} and {} both look like headers. Keep one".format(*numbers))
    if wide:
        return _with_header(rows, wide[-1], width)
    if any(looks_numeric(cell) for _, cells in rows[:first] for cell in cells[:2]):
        first = 0  # A broken first sample, not a title: let it be reported.
    return Head(None, rows[first:], width)


def find_layout(head: Head, query: Query) -> Layout:
    """Choose the label and the features of a training table."""
    unused = {_find_column(head, name) for name in query.ignore}
    unused |= {
        p
        for p in range(head.width)
        if not (head.names and head.names[p]) and not any(c != "" for c in head.column(p))
    }
    if head.names and head.names[0] in ("", "Unnamed: 0") and len(set(head.column(0))) == len(head.body):
        unused.add(0)  # The row numbers that pandas and R write.
    columns = [p for p in range(head.width) if p not in unused]
    label = _find_column(head, query.label) if query.label else _guess_label(head, columns)
    positions = [p for p in columns if p != label]
    if not positions:
        raise ValueError("there is no column besides the label. Check the separator")
    log.info("The label is %s, and %d columns are features.", head.describe(label), len(positions))
    if head.names is None:
        return Layout(positions, None, head.width, label)
    names = [head.names[p] for p in positions]
    _refuse_twins(head.names, [*names, head.names[label]])
    return Layout(positions, names, head.width, label, head.names[label])


def match_layout(head: Head, query: Query, trained: Layout) -> Layout:
    """Find the model's features in another table: by name where both have names, else by position."""
    label = _find_column(head, query.label) if query.label else None
    if head.names and trained.names:
        if missing := [name for name in trained.names if name not in head.names]:
            raise ValueError(
                f"the model needs columns that are missing here: {listed(missing)}. "
                f"The columns are {listed(head.names)}"
            )
        _refuse_twins(head.names, trained.names)
        place = {name: position for position, name in enumerate(head.names)}
        positions = [place[name] for name in trained.names]
        if label is None:
            label = place.get(trained.label_name or "")
    elif head.width == trained.width and label in (None, trained.label_position):
        positions, label = trained.positions, trained.label_position
    elif not (query.labelled or trained.names) and head.width + 1 == trained.width:
        assert trained.label_position is not None
        positions = [p - (p > trained.label_position) for p in trained.positions]
    else:
        if label is None and query.labelled:
            label = _guess_label(head, range(head.width))
        positions = [p for p in range(head.width) if p != label]
        if len(positions) != len(trained.positions):
            raise ValueError(
                f"there are {len(positions)} feature columns, but the model needs {len(trained.positions)}. "
                "Columns match by name only if both this table and the training table have a header"
            )
        if trained.width and trained.width > len(positions) + 1:
            log.warning("The columns are taken, in order, for the features alone, with none to ignore.")
    if query.labelled and label is None:
        if not (others := [p for p in range(head.width) if p not in positions]) or trained.label_name:
            raise ValueError(f"there is no label column {trained.label_name or ''!r}. Name it with --label")
        label = _guess_label(head, others)
    return Layout(positions, trained.names, head.width, label)


def _with_header(rows: list[Row], index: int, width: int) -> Head:
    names = _names(rows[index][1])
    if index:
        log.info("The header is row %d. The rows above it are skipped.", rows[index][0])
    width = max(width, len(names)) if rows[index + 1 :] else len(names)
    if len(names) < width:
        raise ValueError(
            f"the header in row {rows[index][0]} has {len(names)} cells, but most rows have {width}"
        )
    return Head(names, rows[index + 1 :], width)


def _names(cells: list[Any]) -> list[str]:
    first, *others = (str(cell) for cell in cells)
    return [first.removeprefix("# "), *others]  # numpy.savetxt writes its header as a comment.


def _is_numeric(cells: list[Any]) -> bool:
    return 2 * sum(map(looks_numeric, cells)) > len(cells)


def _is_data(cells: list[Any], numeric: list[int]) -> bool:
    values = [cells[p] if p < len(cells) else "" for p in numeric]
    if len(cells) > 1 and len(cells) > numeric[-1] and all(str(v).lower() in MISSING for v in values):
        return True
    return 2 * sum(map(looks_numeric, values)) >= len(values)


def _counts_columns(cells: list[Any]) -> bool:
    """Whether a row is 0, 1, 2, … or 1, 2, 3, …: the header of a frame whose columns have no names."""
    numbers = [str(cell) for cell in cells if looks_numeric(cell)]
    return len(numbers) > 3 and any(
        numbers == [str(first + i) for i in range(len(numbers))] for first in (0, 1)
    )


def _is_position(text: str) -> bool:
    return bool(re.fullmatch(r"-?\d+", text))


def _find_column(head: Head, wanted: str) -> int:
    names = head.names or []
    if wanted in names:
        return names.index(wanted)
    if _is_position(wanted) and -head.width <= int(wanted) < head.width:
        return int(wanted) % head.width
    known = (
        f"The columns are {listed(names)}"
        if names
        else f"There is no header, so give a position below {head.width}"
    )
    raise ValueError(f"there is no column {wanted!r}. {known}")


def _guess_label(head: Head, columns: Sequence[int]) -> int:
    """The column named like a label; or the only one of text, if it repeats itself; or the last."""
    named = [p for p in columns if head.names and head.names[p].lower() in LABEL_NAMES]
    text = [p for p in columns if not _is_numeric(head.column(p))]
    text = [p for p in text if len(set(head.column(p)) - {""}) < len(head.body)]
    if len(named) > 1:
        raise ValueError("several columns are named like a label. Choose one with --label")
    if not named and len(text) > 1:
        raise ValueError(
            f"{' and '.join(map(head.describe, text[:3]))} hold text. "
            "Name the label with --label, and leave the others out with --ignore"
        )
    return named[0] if named else text[0] if len(text) == 1 else columns[-1]


def _refuse_twins(names: list[str], used: list[str]) -> None:
    counts = Counter(names)
    if twins := sorted({name for name in used if counts[name] > 1}):
        raise ValueError(f"several columns share a name: {listed(twins)}. Rename them")
