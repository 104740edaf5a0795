"""Columns that are left out: empty or nearly empty ones, binary ones, and IDs."""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from softmmp_torch.features.encoder import Role
from softmmp_torch.features.tables.category import MIN_NAMED, subjects_of
from softmmp_torch.features.tables.cells import MISSING
from softmmp_torch.features.tables.column import Column, ColumnKind
from softmmp_torch.features.tables.number import MAX_CODES, holds_numbers

MIN_ROWS = 20
"""In fewer rows, numbers may all differ by chance."""
MIN_DISTINCT_SHARE, MIN_DISTINCT_IF_NAMED = 0.95, 0.8
EMPTY = "empty"
SCARCE = "too few rows have a value"
YEARS = 1500, 2200
ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|uid|no|nr|key)\.?|index|idx|row|unnamed: 0|id[\W_].*)|.*[a-z]I[dD]"
)


@dataclass(frozen=True)
class Unused(ColumnKind):
    NAME = "unused"

    reason: str

    @classmethod
    def detect(cls, column: Column) -> Self | None:
        if column.is_declared_category:
            return None
        if column.plain is not None:
            reason = _why_not_a_measure(column.plain[~np.isnan(column.plain)], column.name)
            return cls(reason) if reason else None
        if column.is_binary:
            return cls("binary data; --categorical brings it back")
        distinct = len(column.counts)
        total = column.counts.total()
        if distinct >= max(MAX_CODES, MIN_DISTINCT_SHARE * total) and not holds_numbers(column):
            return cls(
                "IDs, as nearly all its values differ; --text or --categorical brings it back"
            )
        return None if total else cls(EMPTY)

    @property
    def roles(self) -> list[Role]:
        return []

    @property
    def hides_name(self) -> bool:
        """Whether a model file omits the column's name, which may be a key of one person's."""
        return self.reason in (EMPTY, SCARCE)

    def summary(self) -> str:
        return f"Left out ({self.reason})"


def is_scarce(column: Column) -> bool:
    """Whether some rows or groups have a value, but fewer than `MIN_NAMED` and than half of all.

    Every statistic of such a column would be their cells.
    """
    if column.is_declared_category:
        return False
    is_filled = column.cells.notna().to_numpy()
    if column.is_text:
        is_filled = is_filled & ~column.cells.isin(MISSING).to_numpy()
    subjects = subjects_of(column)
    return 0 < len(pd.unique(subjects[is_filled])) < min(MIN_NAMED, len(pd.unique(subjects)) / 2)


def _why_not_a_measure(values: np.ndarray, name: str) -> str | None:
    if len(values) < MIN_ROWS or not np.isfinite(values).all() or (values != values.round()).any():
        return None if len(values) else EMPTY
    distinct = len(pd.unique(values))
    if ID_NAME.fullmatch(name) and distinct > MIN_DISTINCT_IF_NAMED * len(values):
        return "IDs, by its name; --numeric brings it back"
    are_years = YEARS[0] < values.min() and values.max() < YEARS[1]
    if distinct == len(values) and np.mean(np.diff(np.sort(values)) == 1) > 0.5 and not are_years:
        return "IDs, as it numbers the rows; --numeric brings it back"
    return None
