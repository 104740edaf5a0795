"""How the rows of a data set depend on each other. A run or a fit decides this once."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from softmmp_torch.checks import warn
from softmmp_torch.data.duplicates import Twins, find_twins
from softmmp_torch.data.interpolation import find_interpolated


@dataclass(frozen=True)
class Relations:
    twins: Twins
    is_interpolated: np.ndarray
    """`[rows]`: which rows oversampling has put between two others."""
    series: str | None
    """What shows that the rows may depend on their neighbours, if anything does."""

    def __getitem__(self, rows: np.ndarray) -> Self:
        twins = replace(self.twins, numbers=pd.factorize(self.twins.numbers[rows])[0])
        return replace(self, twins=twins, is_interpolated=self.is_interpolated[rows])


def find_relations(rows: np.ndarray, labels: np.ndarray, series: str | None) -> Relations:
    """Find the twins and the interpolated ones among `[rows, columns]`, and warn of the latter."""
    is_interpolated = find_interpolated(rows, labels)
    if is_interpolated.any():
        warn(
            f"{is_interpolated.sum():,} rows lie between two others of their class, as rows from "
            "SMOTE do. They are no samples, and count only as their class's weight."
        )
    return Relations(find_twins(rows, labels), is_interpolated, series)
