"""Columns of numbers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from pandas.api import types
from torch import Tensor, nn

from softmmp_torch.features.tables import cells
from softmmp_torch.features.tables.column import Column, ColumnKind
from softmmp_torch.fitted import FittedModule

MAX_CODES = 10
"""So few distinct values may be codes, even if most of them are numbers: 2, 3, 4 and "5 or more"."""


@dataclass(frozen=True)
class Number(ColumnKind):
    NAME = "number"

    unit: str = ""
    grouped: bool = False
    """Whether commas stand between thousands."""
    gaps: bool = False
    """Whether training saw gaps. If so, a second feature marks them."""

    @classmethod
    def detect(cls, column: Column) -> Self | None:
        if isinstance(column.cells.dtype, pd.CategoricalDtype):
            return None
        return (
            cls.fit(column) if types.is_numeric_dtype(column.cells) or _holds_numbers(column.counts) else None
        )

    @classmethod
    def fit(cls, column: Column) -> Self:
        if types.is_numeric_dtype(column.cells):
            return cls(gaps=bool(column.cells.hasnans))
        filled = column.counts
        units = {text: unit for text in filled if (unit := cells.unit_of(text)) is not None}
        by_unit = Counter(unit for text, unit in units.items() for _ in range(min(filled[text], 100)))
        unit = by_unit.most_common(1)[0][0] if units else ""
        return cls(unit, any(map(cells.groups_thousands, units)), filled.total() < len(column.cells))

    @property
    def width(self) -> int:
        return 1 + self.gaps

    def parse(self, column: pd.Series) -> tuple[np.ndarray, dict[int, str]]:
        if types.is_numeric_dtype(column):
            return column.to_numpy(np.float64, na_value=np.nan), {}
        return cells.parse_each(column, lambda text: cells.as_number(text, self.unit, self.grouped))

    @classmethod
    def module(cls, columns: Sequence[Self]) -> nn.Module:
        pairs = [(place, second) for place, each in enumerate(columns) for second in range(each.width)]
        places, seconds = torch.tensor(pairs).T
        return WithGapMarks(places=places, is_mark=seconds.bool())

    def invert(self, features: Tensor) -> Any:
        return features[:, 0].masked_fill((features[:, -1] > 0.5) & self.gaps, torch.nan).numpy()

    def summary(self) -> str:
        return "Numbers" + f" in {self.unit}" * bool(self.unit) + " with gaps" * self.gaps


class WithGapMarks(FittedModule):
    places: Tensor
    """`[features]`: the column of each."""
    is_mark: Tensor

    def forward(self, numbers: Tensor) -> Tensor:
        x = numbers[:, self.places]
        return torch.where(self.is_mark, x.isnan().to(x.dtype), x)


def _holds_numbers(filled: Counter[str]) -> bool:
    """Whether the cells that are no numbers, or have another unit, must be mistakes."""
    units = {text: unit for text in filled if (unit := cells.unit_of(text)) is not None}
    total, words = filled.total(), filled.keys() - units.keys()
    strays, kinds = sum(filled[word] for word in words), len(set(units.values()))
    if 2 * strays >= total:
        return False
    if len(units) > MAX_CODES:  # Many kinds of words or of units make codes, such as tickets or seats.
        return (len(words) <= MAX_CODES or strays <= total / 20) and kinds <= MAX_CODES // 2
    usual = Counter(units.values()).most_common(1)[0][0]
    strays += sum(filled[text] for text, unit in units.items() if unit != usual)
    return strays <= max(1, total / 100)
