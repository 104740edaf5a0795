"""Columns that are left out."""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from pandas.api import types

from softmmp_torch.features.tables import cells
from softmmp_torch.features.tables.column import Column, ColumnKind
from softmmp_torch.features.tables.number import MAX_CODES, Number

MIN_ROWS = 20
"""In fewer rows, values may all differ by chance."""

ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|uid|index|idx|row|no|nr|key)\.?|unnamed: 0|id[\W_].*)|.*[a-z]I[dD]")
TIME_NAME = re.compile(r"(?i).*(time|date|epoch|_at$).*")
MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
TIMESTAMP = re.compile(
    rf"(?i)(\w{{3,9}},? )?(\d{{1,4}}[-/.]\d\d?[-/.]\d{{2,4}}|\d{{4}}[-/]\d\d?[-/]\d|\d\d?:\d\d"
    rf"|\d\d?[- ]{MONTH}[- ]\d\d|{MONTH} \d\d?,? \d{{4}}).*"
)


@dataclass(frozen=True)
class Unused(ColumnKind):
    NAME = "unused"

    reason: str

    @classmethod
    def detect(cls, column: Column) -> Self | None:
        reason = None if isinstance(column.cells.dtype, pd.CategoricalDtype) else _reason(column)
        return cls(reason) if reason else None

    @property
    def width(self) -> int:
        return 0

    def summary(self) -> str:
        return f"Left out ({self.reason})"


def _reason(column: Column) -> str | None:
    if types.is_numeric_dtype(column.cells):
        return _why_not_a_measure(column.cells.dropna().to_numpy(float), column.name)
    filled, total = column.counts, column.counts.total()
    if 10 * sum(n for text, n in filled.items() if TIMESTAMP.fullmatch(text)) > 9 * total:
        return "dates or times"
    if Number.detect(column):
        bare = [number for text in filled if (number := cells.plain_number(text)) is not None]
        return _why_not_a_measure(np.array(bare), column.name) if len(bare) == total else None
    if len(filled) > max(MIN_ROWS, total / 2) or len(filled) == total >= MAX_CODES:
        return "IDs or free text, as most of its values differ"
    return None if total else "empty"


def _why_not_a_measure(values: np.ndarray, name: str) -> str | None:
    if not len(values):
        return "empty"
    if len(values) < MIN_ROWS or not np.isfinite(values).all() or (values != values.round()).any():
        return None
    distinct = len(pd.unique(values))
    if TIME_NAME.fullmatch(name) and values.min() > 1e8:
        return "dates or times"
    if ID_NAME.fullmatch(name) and distinct > 0.8 * len(values):
        return "IDs, by its name"
    if distinct == len(values) and np.mean(np.diff(np.sort(values)) == 1) > 0.5:
        return "IDs, as it numbers the rows"
    return None
