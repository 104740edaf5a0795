"""Telling a table's last row from a row of totals."""

import numpy as np
import pandas as pd
from pandas.api import types

SUMS = {"total", "totals", "grand total", "subtotal", "sum"}
MEANS = {"mean", "average", "avg"}
"""These could also be a category, so they count only outside the features."""


class Totals:
    """Watches the blocks of a table go by."""

    def __init__(self, features: list[int]) -> None:
        self.features = features
        self.sums, self.addends = np.zeros(len(features)), np.zeros(len(features))
        self.rows, self.words = 0, set[tuple[int, str]]()

    def add(self, cells: pd.DataFrame) -> None:
        values = self._numbers(cells)
        counts = np.isfinite(values) & (values != 0)
        self.sums += values.sum(0, where=counts)
        self.addends += np.count_nonzero(counts, axis=0)
        self.rows += len(cells)
        self.words |= self._words(cells)

    def are_in(self, row: pd.DataFrame) -> bool:
        """Whether `row`, which follows all that were added, names itself a total or adds them up."""
        if self.rows < 2:
            return False
        if self._words(row) - self.words:
            return True
        values = self._numbers(row)[0]
        summed = np.isclose(values, self.sums, rtol=1e-4, atol=0) & (self.addends > 2)
        return bool(summed.sum() >= max(2, np.isfinite(values).sum() / 2))

    def _numbers(self, cells: pd.DataFrame) -> np.ndarray:
        table = cells[self.features]
        if not all(map(types.is_numeric_dtype, set(table.dtypes))):
            table = table.apply(lambda column: pd.to_numeric(column.astype(object), errors="coerce"))
        return table.to_numpy(float, na_value=np.nan)

    def _words(self, cells: pd.DataFrame) -> set[tuple[int, str]]:
        texts = (p for p, dtype in enumerate(cells.dtypes) if not types.is_numeric_dtype(dtype))
        found = {
            (p, word.strip(" :").lower()) for p in texts for word in cells[p].dropna().astype(str).unique()
        }
        return {(p, word) for p, word in found if word in SUMS or (word in MEANS and p not in self.features)}
