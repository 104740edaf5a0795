"""What a kind of column is. It owns its detection, its parsing, its features and its summary."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from torch import Tensor, nn

from softmmp_torch.features.tables import cells


@dataclass(frozen=True)
class Column:
    """A column of the training table."""

    name: str
    cells: pd.Series

    @cached_property
    def counts(self) -> Counter[str]:
        """How often each text occurs, gaps aside."""
        places, texts = cells.distinct_cells(self.cells)
        counts = Counter[str]()
        for text, count in zip(texts, np.bincount(places % len(texts)).tolist(), strict=False):
            counts[text] += count
        return Counter({t: n for t, n in counts.items() if t.lower() not in cells.GAPS_AMONG_NUMBERS})


@dataclass(frozen=True)
class ColumnKind:
    """A frozen dataclass whose fields are plain data, so that a model file can hold it.

    Cells become features in two steps. `parse` makes one number of each cell, which is also what the
    ONNX graph takes. `module` makes the features of those numbers, in Python and in the graph alike.
    """

    NAME: ClassVar[str]
    """In model files."""

    @classmethod
    def detect(cls, column: Column) -> Self | None:
        """The fitted kind, if the column is of this kind."""
        raise NotImplementedError

    @classmethod
    def fit(cls, column: Column) -> Self:
        """The fitted kind, for a column that the user says is of this kind."""
        raise NotImplementedError

    @property
    def width(self) -> int:
        """The count of its features."""
        return 1

    def parse(self, column: pd.Series) -> tuple[np.ndarray, dict[int, str]]:
        """A float for each cell, with NaN for a gap; and what is wrong with the bad cells, by position."""
        raise NotImplementedError

    @classmethod
    def module(cls, columns: Sequence[Self]) -> nn.Module:
        """For all of a table's columns of this kind: from `[rows, columns]` to `[rows, features]`."""
        return nn.Identity()

    def invert(self, features: Tensor) -> Any:
        """Cells that have about these features `[rows, width]`. Export checks its graph on them."""
        return features[:, 0].numpy()

    def metadata(self) -> dict[str, Any]:
        """What a user of the ONNX graph must know to parse a cell."""
        return {}

    def summary(self) -> str:
        return self.NAME.capitalize()
