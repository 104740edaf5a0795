"""Telling a table's last row from a row of totals."""

import re

import numpy as np
import pandas as pd

from softmmp_torch.features.tables.cells import as_text
from softmmp_torch.features.tables.column import Column

TITLE = re.compile(r"(?i)(grand |sub)?(totals?|sum|mean|average|avg):?")
TOLERANCE = 1e-4
TITLED_TOLERANCE = 5e-3
"""A row that calls itself a total or a mean may be rounded further."""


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
        titled, numbers = (
            any(TITLE.fullmatch(as_text(cell)) for cell in row.iloc[0]),
            np.isfinite(values).any(0),
        )
        wanted = [self.sums, self.sums / self.filled.clip(1)][: 1 + titled]
        close = np.isclose(values, wanted, TITLED_TOLERANCE if titled else TOLERANCE, 0)
        matches = (close & (self.addends > 2 - titled)).any((0, 1)).sum()
        return bool(matches > numbers.sum() / 2 if titled else matches >= max(2, numbers.sum() / 2))


def _numbers(cells: pd.Series) -> np.ndarray:
    """`[2, rows]`: with a decimal point and with a decimal comma, as the reader does not decide that."""
    column = Column("", cells)
    if column.plain is not None:
        return np.broadcast_to(column.plain, (2, len(cells)))
    places, distinct = column.distinct
    known = column.readings if Column("", cells[:20]).readings else {}
    return np.array([known.get(cell, (None, None))[:2] for cell in distinct], dtype=float)[places].T
