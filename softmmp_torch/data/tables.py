"""Tables of features and labels: delimited text, Parquet and xlsx."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from softmmp_torch.data.cells import Row, read_rows
from softmmp_torch.data.headers import Head, find_head, find_layout, match_layout
from softmmp_torch.data.numbers import complaint, looks_numeric, parse, uses_decimal_commas
from softmmp_torch.data.samples import BLOCK_VALUES, Layout, Query, Samples, numbered
from softmmp_torch.limits import MOST_COLUMNS, check_limit

PREVIEW = 200
"""The header, the label and the decimal mark are judged from this many rows."""


def read_table(path: Path, query: Query) -> Iterator[Samples]:
    rows = read_rows(path)
    preview = []
    for row in itertools.islice(rows, PREVIEW):
        check_limit(f"columns in {path}", len(row[1]), MOST_COLUMNS)
        preview.append(row)
    if not preview:
        return
    try:
        head = find_head(preview, query)
        layout = match_layout(head, query, query.layout) if query.layout else find_layout(head, query)
    except ValueError as error:
        raise ValueError(f"{path}: {error}.") from None

    decimal_commas = any(uses_decimal_commas(head.column(position)) for position in layout.positions)
    rows = itertools.chain(head.body, rows)
    while block := list(itertools.islice(rows, max(1, BLOCK_VALUES // head.width))):
        for number, cells in block:
            _square_up(f"{path}, row {number}", cells, head)
        x = _features(path, block, head, layout, decimal_commas)
        y = _labels(path, block, head, layout) if query.labelled else None
        yield Samples(x, y, numbered(path, (number for number, _ in block)), layout)


def refuse_stray_rows(samples: Samples) -> None:
    """Catch a header of numbers, or a row of totals, that would pass for a class of one sample."""
    assert samples.y is not None and samples.layout is not None
    labels, counts = np.unique(samples.y, return_counts=True)
    alone, first, last = labels[counts == 1].tolist(), str(samples.y[0]), str(samples.y[-1])
    if samples.layout.names is None and alone == [first] and not looks_numeric(first):
        raise ValueError(
            f"{samples.names[0]} is the only row labelled {first!r}, so it may be a header. "
            f"If it is, say --label {first}. If not, add a header."
        )
    if last in alone and last.lower() in ("total", "totals", "grand total", "sum", "mean", "average"):
        raise ValueError(f"{samples.names[-1]} is labelled {last!r}, so it seems to be no sample. Remove it.")


def _square_up(place: str, cells: list[Any], head: Head) -> None:
    if len(cells) > head.width:
        raise ValueError(f"{place} has {len(cells)} cells, but the table has {head.width} columns.")
    cells.extend([""] * (head.width - len(cells)))


def _features(path: Path, block: list[Row], head: Head, layout: Layout, decimal_commas: bool) -> np.ndarray:
    cells = [[row[position] for position in layout.positions] for _, row in block]
    if not decimal_commas:
        with suppress(TypeError, ValueError):
            if (x := np.array(cells, dtype=np.float64)).ndim == 2 and np.isfinite(x).all():
                return x
    x = np.array([[parse(cell, decimal_commas) for cell in row] for row in cells], dtype=np.float64)
    if len(refused := np.argwhere(np.isnan(x))):
        row, column = refused[0]
        place = f"{path}, row {block[row][0]}, {head.describe(layout.positions[column])}"
        raise ValueError(f"{place}: {complaint(cells[row][column], decimal_commas)}.")
    return x


def _labels(path: Path, block: list[Row], head: Head, layout: Layout) -> np.ndarray:
    position = layout.label_position
    assert position is not None
    for number, cells in block:
        if cells[position] == "" or cells[position] != cells[position]:  # Blank, or a float's NaN.
            raise ValueError(f"{path}, row {number}, {head.describe(position)}: the label is empty.")
    return np.array([str(cells[position]) for _, cells in block])
