"""Tables of features and labels, in any format: from a grid of cells to blocks of samples."""

import logging
import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pandas as pd

from softmmp_torch.checks import MAX_COLUMNS, MAX_VALUES, check_limit, listed
from softmmp_torch.features.layout import Layout, folded
from softmmp_torch.features.tables.cells import as_text, looks_numeric
from softmmp_torch.features.tables.column import Column
from softmmp_torch.readers.delimited import Delimited
from softmmp_torch.readers.files import format_suffix, open_text
from softmmp_torch.readers.grid import Block, Grid
from softmmp_torch.readers.headers import find_head, find_layout, match_layout
from softmmp_torch.readers.samples import BLOCK_ROWS, BLOCK_VALUES, Query, Samples
from softmmp_torch.readers.typed import (
    JSON_SUFFIXES,
    Arff,
    JsonLines,
    Parquet,
    asked_for,
    is_parquet,
)
from softmmp_torch.readers.workbooks import Workbook

HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
TOTALS_TITLE = re.compile(r"(?i)(grand |sub)?(totals?|sum|mean|average|avg):?")
TOTALS_TOLERANCE = 1e-4
TITLED_TOLERANCE = 5e-3
"""A row that calls itself a total or a mean may be rounded further."""

log = logging.getLogger(__name__)


class TableFile(ExitStack):
    """One open file of a table. Hive's `key=value` folders between `root` and it are its last
    columns."""

    def __init__(self, path: Path, query: Query, root: Path | None) -> None:
        super().__init__()
        self.path = path
        self.query = query
        self.head = None
        self.keys = dict[str, str]()
        self.grid = grid = self._open()
        if grid.preview:
            check_limit(
                f"columns in {path}", max(len(cells) for _, cells in grid.preview), MAX_COLUMNS
            )
            head = find_head(grid.preview, query)
            self.keys = _partition_keys(path, root, head.names, query) if root else {}
            self.head = replace(head.with_columns(self.keys), label_is_last=isinstance(grid, Arff))

    def layout(self) -> Layout:
        assert self.head is not None
        if self.query.layout:
            return match_layout(self.head, self.query, self.query.layout)
        return replace(find_layout(self.head, self.query), partitions=len(self.keys))

    def blocks(self, row_groups: list[int] | None = None) -> Iterator[Samples]:
        """The samples, named by their row numbers.

        `row_groups` are a rank's share of a stream, which has no limit on its size. None is the
        whole file.
        """
        head = self.head
        query = self.query
        grid = self.grid
        if head is None or (not head.body and (query.labelled or not query.layout)):
            return
        layout = self.layout()
        groups = head.find(query.groups) if query.groups else None
        keep = [head.find(name) for name in query.keep]
        width = head.width - len(self.keys)
        if not head.body:  # A header alone is a table of no rows, and no error.
            yield Samples(pd.DataFrame(), None, np.empty(0, int), layout)
        if query.labelled and not row_groups:
            rows = grid.count_rows(MAX_VALUES // len(layout.positions) + 1)
            check_limit(f"values or more in {self.path}", len(layout.positions) * rows, MAX_VALUES)
        grid.row_groups = row_groups
        grid.keeps_empty_rows = not query.labelled
        label = layout.label_position if query.labelled else None
        grid.needed_columns = [
            place for place in (*layout.positions, *keep, label, groups) if place is not None
        ]
        rows = max(1, BLOCK_VALUES // head.width)
        own = grid.blocks(head.first_row, width, rows if query.labelled else min(rows, BLOCK_ROWS))
        blocks = (block.with_columns(self.keys.values()) for block in own)
        is_part = row_groups and isinstance(grid, Parquet)
        for block in (
            blocks if is_part else without_totals(self.path, blocks, layout, query.labelled)
        ):
            yield self._samples(block, layout, groups, keep)

    def _open(self) -> Grid:
        path = self.path
        suffix = format_suffix(self.path)
        if is_parquet(path):
            return Parquet(path, self.query, self)
        if suffix in (".xlsx", ".xlsm"):
            return Workbook(path, self)
        lines = self.enter_context(open_text(path))
        if suffix in JSON_SUFFIXES:
            return JsonLines(path, lines, self.query)
        return Arff(path, lines) if suffix == ".arff" else Delimited(path, lines)

    def _samples(
        self, block: Block, layout: Layout, groups: int | None, keep: list[int]
    ) -> Samples:
        cells = block.cells
        y = None
        path = self.path
        if self.query.labelled:
            labels = _as_text(cells[layout.label_position])
            if (unlabelled := labels == "").any():
                rows = listed(cells.index[unlabelled].tolist())
                log.warning("%s: these rows have no label, and are left out: %s.", path, rows)
                cells = cells[~unlabelled]
            y = labels[~unlabelled]
        x = cells[layout.positions].set_axis(layout.names or layout.positions, axis=1)
        members = None if groups is None else _as_text(cells[groups])
        if members is not None and (members == "").any():
            raise ValueError(f"{path}, row {cells.index[members == ''][0]}: the group is empty.")
        faults = [
            f"{path}, row {number}: {fault}." for number, fault in sorted(block.faults.items())
        ]
        kept = [
            block.written[place][cells.index].astype(object).map(str, "ignore") for place in keep
        ]
        texts = pd.concat(kept, axis=1).to_numpy(object, na_value="") if keep else None
        rows = cells.index.to_numpy()
        weights = None
        if isinstance(self.grid, Arff):
            weights = np.array([self.grid.weights.get(row, 1.0) for row in rows])
        return Samples(x, y, rows, layout, members, faults, texts, weights)


def _partition_keys(
    path: Path, root: Path, names: list[str] | None, query: Query
) -> dict[str, str]:
    """A model finds its columns in any of the file's folders. A column in the file itself goes
    first."""
    trained = query.layout
    folders = path.absolute().parts if trained else path.relative_to(root).parts
    pairs = [
        tuple(map(unquote, folder.split("=", 1))) for folder in folders[:-1] if "=" in folder[1:]
    ]
    if trained and not (names and trained.names):
        pairs = pairs[len(pairs) - trained.partitions :]
    elif trained:
        pairs = [pair for pair in pairs if folded(pair[0]) in asked_for(query)]
    return {
        key: "" if value == HIVE_NULL else value for key, value in pairs if key not in (names or ())
    }


def refuse_header_as_sample(samples: Samples) -> None:
    """Catch a header of numbers, which would pass for a class of one sample."""
    assert samples.y is not None and samples.layout is not None
    labels, counts = np.unique(samples.y, return_counts=True)
    first = str(samples.y[0])
    if (
        samples.layout.names is None
        and labels[counts == 1].tolist() == [first]
        and not looks_numeric(first)
    ):
        raise ValueError(
            f"{samples.names[0]} is the only row labelled {first!r}, so it may be a header. "
            f"If it is, say --label {first}. If not, add a header."
        )


def _as_text(column: pd.Series) -> np.ndarray:
    places, cells = pd.factorize(
        column.map(str, na_action="ignore") if column.dtype == object else column
    )
    return np.array([*(str(cell).strip() for cell in cells.tolist()), ""])[places]


class Totals:
    """Adds up the blocks of a table as they go by, to tell its last row from a row of totals."""

    def __init__(self, features: list[int]) -> None:
        self.features = features
        self.sums, self.filled, self.addends = np.zeros((3, 2, len(features)))

    def add(self, cells: pd.DataFrame) -> None:
        for place, values in enumerate(map(_numbers, (cells[p] for p in self.features))):
            known = np.isfinite(values)
            self.sums[:, place] += values.sum(1, where=known)
            self.filled[:, place] += known.sum(1)
            self.addends[:, place] += (known & (values != 0)).sum(1)

    def are_in(self, row: pd.DataFrame) -> bool:
        """Whether the numbers in `row`, which follows all that were added, are their sums or their
        means."""
        values = np.hstack([_numbers(row[p]) for p in self.features])
        titled = any(TOTALS_TITLE.fullmatch(as_text(cell)) for cell in row.iloc[0])
        numbers = np.isfinite(values).any(0)
        wanted = [self.sums, self.sums / self.filled.clip(1)][: 1 + titled]
        close = np.isclose(values, wanted, TITLED_TOLERANCE if titled else TOTALS_TOLERANCE, 0)
        matches = (close & (self.addends > 2 - titled)).any((0, 1)).sum()
        return bool(matches > numbers.sum() / 2 if titled else matches >= max(2, numbers.sum() / 2))


def _numbers(cells: pd.Series) -> np.ndarray:
    """`[2, rows]`: with a decimal point and with a decimal comma, as the reader does not decide
    that."""
    column = Column("", cells)
    if column.plain is not None:
        return np.broadcast_to(column.plain, (2, len(cells)))
    if not Column("", cells[:20]).readings:
        return np.full((2, len(cells)), np.nan)
    places, distinct = column.distinct
    return np.array(
        [column.readings.get(cell, (None, None))[:2] for cell in distinct], dtype=float
    )[places].T


def without_totals(
    path: Path, blocks: Iterator[Block], layout: Layout, labelled: bool
) -> Iterator[Block]:
    """The blocks, less a last row of totals. If such a row has a label, it stays, and is a
    fault."""
    totals = Totals(layout.positions)
    last = next(blocks, None)
    if last is None:
        return
    for block in blocks:
        if len(block.cells):
            totals.add(last.cells)
            block, last = last, block
        yield block
    totals.add(last.cells.iloc[:-1])
    if len(last.cells) and totals.are_in(row := last.cells.iloc[-1:]):
        if labelled and row[layout.label_position].notna().all():
            fault = "it seems to hold totals, and to be no sample. Remove it"
            last = replace(last, faults={**last.faults, row.index[0]: fault})
        else:
            log.warning("%s, row %d seems to hold totals, and is passed over.", path, row.index[0])
            last = replace(last, cells=last.cells.iloc[:-1])
    yield last
