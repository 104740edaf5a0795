"""Telling a table's last row from a row of totals."""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from softmmp_torch.data.grid import Block
from softmmp_torch.features.layout import Layout
from softmmp_torch.features.tables.cells import as_text
from softmmp_torch.features.tables.column import Column

TITLE = re.compile(r"(?i)(grand |sub)?(totals?|sum|mean|average|avg):?")
TOLERANCE = 1e-4
TITLED_TOLERANCE = 5e-3
"""A row that calls itself a total or a mean may be rounded further."""

log = logging.getLogger(__name__)


class Totals:
    """Watches the blocks of a table go by."""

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
        """Whether the numbers in `row`, which follows all that were added, are their sums or their means."""
        values = np.hstack([_numbers(row[p]) for p in self.features])
        titled = any(TITLE.fullmatch(as_text(cell)) for cell in row.iloc[0])
        numbers = np.isfinite(values).any(0)
        wanted = [self.sums, self.sums / self.filled.clip(1)][: 1 + titled]
        close = np.isclose(values, wanted, TITLED_TOLERANCE if titled else TOLERANCE, 0)
        matches = (close & (self.addends > 2 - titled)).any((0, 1)).sum()
        return bool(matches > numbers.sum() / 2 if titled else matches >= max(2, numbers.sum() / 2))


def _numbers(cells: pd.Series) -> np.ndarray:
    """`[2, rows]`: with a decimal point and with a decimal comma, as the reader does not decide that."""
    column = Column("", cells)
    if column.plain is not None:
        return np.broadcast_to(column.plain, (2, len(cells)))
    if not Column("", cells[:20]).readings:
        return np.full((2, len(cells)), np.nan)
    places, distinct = column.distinct
    return np.array([column.readings.get(cell, (None, None))[:2] for cell in distinct], dtype=float)[places].T


def without_totals(path: Path, blocks: Iterator[Block], layout: Layout, labelled: bool) -> Iterator[Block]:
    """The blocks, less a last row of totals. If such a row has a label, it stays, and is a fault."""
    totals, last = Totals(layout.positions), next(blocks, None)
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
