"""Columns of categories, one-hot encoded."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from softmmp_torch.features.tables import cells
from softmmp_torch.features.tables.column import Column, ColumnKind
from softmmp_torch.fitted import FittedModule

MAX_ONE_HOT = 64
"""A column's rarer values share one feature with those that training never saw."""


@dataclass(frozen=True)
class Category(ColumnKind):
    NAME = "category"

    categories: list[str]

    @classmethod
    def detect(cls, column: Column) -> Self:
        return cls.fit(column)

    @classmethod
    def fit(cls, column: Column) -> Self:
        places, texts = cells.distinct_cells(column.cells)
        counts = pd.Series([cells.as_category(text) for text in texts]).iloc[places].value_counts()
        commonest = sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))[:MAX_ONE_HOT]
        return cls(sorted(str(value) for value, _ in commonest))

    @property
    def width(self) -> int:
        return len(self.categories) + 1

    def parse(self, column: pd.Series) -> tuple[np.ndarray, dict[int, str]]:
        places = {category: place for place, category in enumerate(self.categories)}
        return cells.parse_each(column, lambda text: places.get(cells.as_category(text), -1))

    @classmethod
    def module(cls, columns: Sequence[Self]) -> nn.Module:
        pairs = [(column, place) for column, each in enumerate(columns) for place in range(each.width)]
        sources, places = torch.tensor(pairs).T
        gaps = [each.categories.index("") if "" in each.categories else -1 for each in columns]
        counts = [len(each.categories) for each in columns]
        return OneHot(sources=sources, places=places, gaps=torch.tensor(gaps), counts=torch.tensor(counts))

    def invert(self, features: Tensor) -> Any:
        return np.array([*self.categories, "\N{REPLACEMENT CHARACTER}"], dtype=object)[features.argmax(1)]

    def metadata(self) -> dict[str, Any]:
        return {"categories": self.categories}

    def summary(self) -> str:
        return "Categories"


class OneHot(FittedModule):
    """From each category's place in its list. Any other number sets a last feature."""

    sources: Tensor
    """`[features]`: the column of each."""
    places: Tensor
    gaps: Tensor
    """`[columns]`: the place that NaN stands for."""
    counts: Tensor

    def forward(self, numbers: Tensor) -> Tensor:
        x = torch.where(numbers.isnan(), self.gaps.to(numbers.dtype), numbers)
        x = torch.where((x < 0) | (x >= self.counts) | (x != x.round()), self.counts.to(x.dtype), x)
        return (x[:, self.sources] == self.places).to(x.dtype)
