"""Which of a table's columns are the label, the groups and the features."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from softmmp_torch.checks import listed
from softmmp_torch.data.headers import LABEL_NAMES, TableStart, is_numeric
from softmmp_torch.data.samples import Query
from softmmp_torch.features.layout import Layout, find_names, folded

log = logging.getLogger(__name__)


def find_layout(head: TableStart, query: Query) -> Layout:
    """Choose the label and the features of a training table."""
    unused = {head.find(name) for name in [*query.ignore, query.groups] if name}
    unused |= {
        p
        for p in range(head.width)
        if not (head.names and head.names[p]) and not any(c != "" for c in head.column(p))
    }
    if head.names and head.names[0] in ("", "Unnamed: 0") and len(set(head.column(0))) == len(head.body):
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
    _refuse_twins(head.names, [*names, head.names[label]])
    return Layout(positions, names, head.width, label, head.names[label])


def match_layout(head: TableStart, query: Query, trained: Layout) -> Layout:
    """Find the model's columns in another table: by name where both have names, else by position."""
    label, used = head.find(query.label) if query.label else None, trained.used
    names = trained.names and [trained.names[column] for column in used]
    places = [trained.positions[column] for column in used]
    if head.names and names:
        positions = find_names(names, head.names)
        if label is None and trained.label_name and folded(trained.label_name) in map(folded, head.names):
            label = head.find(trained.label_name)
    elif head.width == trained.width and label in (None, trained.label_position):
        positions, label = places, trained.label_position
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
                f"there are {len(positions)} feature columns, but the model needs {len(trained.positions)}. "
                "Columns match by name only if both this table and the training table have a header"
            )
        if trained.width and trained.width > len(positions) + 1:
            log.warning("The columns are taken, in order, for the features alone, with none to ignore.")
    if query.labelled and label is None:
        if not (others := [p for p in range(head.width) if p not in positions]) or trained.label_name:
            raise ValueError(f"there is no label column {trained.label_name or ''!r}. Name it with --label")
        label = _guess_label(head, others)
    return replace(
        trained, positions=positions, names=names, width=head.width, label_position=label, unused=()
    )


def _guess_label(head: TableStart, columns: Sequence[int]) -> int:
    """The column named like a label; or the only one of text, if it repeats itself; or the last."""
    named = [p for p in columns if head.names and head.names[p].lower() in LABEL_NAMES]
    text = [p for p in columns if not is_numeric(head.column(p)) and any(c != "" for c in head.column(p))]
    text = [p for p in text if len(set(map(str, head.column(p))) - {""}) < len(head.body)]
    if len(named) > 1:
        raise ValueError("several columns are named like a label. Choose one with --label")
    if head.label_is_last:
        return named[0] if named else columns[-1]
    if not named and len(text) > 1:
        raise ValueError(
            f"{' and '.join(map(head.describe, text[:3]))} hold text. Name the label with --label"
        )
    return named[0] if named else text[0] if len(text) == 1 else columns[-1]


def _refuse_twins(names: list[str], used: list[str]) -> None:
    counts = Counter(names)
    if twins := sorted({name for name in used if counts[name] > 1}):
        raise ValueError(f"several columns share a name: {listed(twins)}. Rename them")
