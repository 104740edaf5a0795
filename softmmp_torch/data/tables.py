"""Tables of features and labels, in any format: from a grid of cells to blocks of samples."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from softmmp_torch.checks import MAX_COLUMNS, MAX_VALUES, check_limit, listed
from softmmp_torch.data.arff import Arff, is_arff
from softmmp_torch.data.delimited import Delimited
from softmmp_torch.data.grid import Block, Grid
from softmmp_torch.data.headers import find_head
from softmmp_torch.data.layouts import find_layout, match_layout
from softmmp_torch.data.samples import BLOCK_VALUES, Query, Samples, numbered
from softmmp_torch.data.streams import open_text
from softmmp_torch.data.totals import Totals
from softmmp_torch.data.typed import Parquet, Workbook
from softmmp_torch.features.layout import Layout
from softmmp_torch.features.tables.cells import looks_numeric

log = logging.getLogger(__name__)


def read_table(path: Path, query: Query) -> Iterator[Samples]:
    with ExitStack() as stack:
        grid = open_grid(path, query, stack)
        if not grid.preview:
            return
        check_limit(f"columns in {path}", max(len(cells) for _, cells in grid.preview), MAX_COLUMNS)
        try:
            head = replace(find_head(grid.preview, query), label_is_last=isinstance(grid, Arff))
            if not head.body and (query.labelled or not query.layout):
                return
            layout = match_layout(head, query, query.layout) if query.layout else find_layout(head, query)
            groups = head.find(query.groups) if query.groups else None
            keep = [head.find(name) for name in query.keep]
        except ValueError as error:
            raise ValueError(f"{path}: {str(error).rstrip('.')}.") from None
        if not head.body:
            yield Samples(pd.DataFrame(), None, numbered(path, []), layout)
            return
        if query.labelled:
            columns = len(layout.positions)
            check_limit(
                f"values or more in {path}",
                columns * grid.count_rows(MAX_VALUES // columns + 1),
                MAX_VALUES,
            )

        blocks = grid.blocks(head.body[0][0], head.width, max(1, BLOCK_VALUES // head.width))
        for block in _without_totals(path, blocks, layout, query):
            samples = samples_of(path, block, layout, groups, keep, query)
            weights = (
                [grid.weights.get(row, 1.0) for row in samples.x.index] if isinstance(grid, Arff) else None
            )
            yield replace(samples, weights=None if weights is None else np.array(weights))


def refuse_header_as_sample(samples: Samples) -> None:
    """Catch a header of numbers, which would pass for a class of one sample."""
    assert samples.y is not None and samples.layout is not None
    labels, counts = np.unique(samples.y, return_counts=True)
    first = str(samples.y[0])
    if samples.layout.names is None and labels[counts == 1].tolist() == [first] and not looks_numeric(first):
        raise ValueError(
            f"{samples.names[0]} is the only row labelled {first!r}, so it may be a header. "
            f"If it is, say --label {first}. If not, add a header."
        )


def open_grid(path: Path, query: Query, stack: ExitStack) -> Grid:
    if path.suffix.lower() == ".parquet":
        stack.enter_context((grid := Parquet(path, query)).file)
        return grid
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        return Workbook(path)
    lines = stack.enter_context(open_text(path))
    return Arff(path, lines) if is_arff(path) else Delimited(path, lines)


def _without_totals(path: Path, blocks: Iterator[Block], layout: Layout, query: Query) -> Iterator[Block]:
    totals, last = Totals(layout.positions), next(blocks, None)
    if last is None:
        return
    for block in blocks:
        if len(block.cells):
            totals.add(last.cells)
            yield last
            last = block
        else:
            yield block
    totals.add(last.cells.iloc[:-1])
    if len(last.cells) and totals.are_in(last.cells.iloc[-1:]):
        place = f"{path}, row {last.cells.index[-1]}"
        if (
            query.labelled
            and query.options.check_totals
            and pd.notna(last.cells.iloc[-1][layout.label_position])
        ):
            raise ValueError(f"{place} seems to hold totals, and to be no sample. Remove it.")
        if not query.labelled or query.options.check_totals:
            log.warning("%s seems to hold totals, and is passed over.", place)
            last = replace(last, cells=last.cells.iloc[:-1])
    yield last


def samples_of(
    path: Path,
    block: Block,
    layout: Layout,
    groups: int | None,
    keep: list[int],
    query: Query,
    named: bool = True,
) -> Samples:
    cells, y = block.cells, None
    if query.labelled:
        labels = _as_text(cells[layout.label_position])
        if (unlabelled := labels == "").any():
            log.warning(
                "%s: these rows have no label, and are left out: %s.",
                path,
                listed(cells.index[unlabelled].tolist()),
            )
            cells = cells[~unlabelled]
        y = labels[~unlabelled]
    x = cells[layout.positions].set_axis(layout.names or layout.positions, axis=1)
    members = None if groups is None else _as_text(cells[groups])
    if members is not None and (members == "").any():
        raise ValueError(f"{path}, row {cells.index[members == ''][0]}: the group is empty.")
    faults = [f"{path}, row {number}: {fault}." for number, fault in sorted(block.faults.items())]
    kept = np.column_stack([_as_text(cells[position]) for position in keep]).astype(object) if keep else None
    names = numbered(path, cells.index.tolist()) if named else cells.index.to_numpy()
    return Samples(x, y, names, layout, members, faults, kept)


def _as_text(column: pd.Series) -> np.ndarray:
    places, cells = pd.factorize(column.map(str, na_action="ignore") if column.dtype == object else column)
    return np.array([*(str(cell).strip() for cell in cells.tolist()), ""])[places]
