"""`TableEncoder`: numbers, categories and gaps in, one row of features out."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from pandas.api import types
from scipy import sparse
from sklearn.utils import check_array
from torch import Tensor, nn

from softmmp_torch.checks import listed, warn
from softmmp_torch.features.encoder import Encoder, Graph, as_numpy, as_tensor
from softmmp_torch.features.tables.category import Category
from softmmp_torch.features.tables.column import Column, ColumnKind
from softmmp_torch.features.tables.layout import Layout, find_column
from softmmp_torch.features.tables.number import Number
from softmmp_torch.features.tables.registry import choose_kind, column_kind_named
from softmmp_torch.features.tables.unused import Unused
from softmmp_torch.limits import MAX_COLUMNS, MAX_VALUES, check_limit

MAX_VALUE = 1e300


class BadCells(ValueError):
    """Cells that are no numbers in a column of numbers. `faults` says what is wrong, by row position."""

    def __init__(self, faults: dict[int, str], rows: Sequence[Any]) -> None:
        self.faults, self.rows = faults, rows
        first = min(faults)
        others = f" {len(faults) - 1:,} more rows have such cells." * (len(faults) > 1)
        super().__init__(f"In row {rows[first]}, {faults[first]}.{others}")

    def __reduce__(self) -> tuple[Any, ...]:
        return BadCells, (self.faults, self.rows)


class TableEncoder(Encoder):
    """Decides what each column is, keeps that decision, and shows it in `summary`.

    >>> table = pd.DataFrame({"size": [1.5, None, 3], "colour": ["red", "blue", "red"]})
    >>> TableEncoder().fit_transform(table).tolist()
    [[1.5, 0.0, 0.0, 1.0, 0.0], [nan, 1.0, 1.0, 0.0, 0.0], [3.0, 0.0, 0.0, 1.0, 0.0]]

    A number stays as it is, with a second feature that marks its gaps if training saw any. A
    category gets a feature for each value, and one for all others. IDs, free text and timestamps
    are left out. An array of numbers is taken whole.

    Args:
        categorical: Columns to take for categories, by name or position.
        numeric: Columns to take for numbers. A word in one of them counts as a gap.
    """

    KIND = "table"

    layout_: Layout
    columns_: list[ColumnKind]
    choose_kind = staticmethod(choose_kind)

    def __init__(self, categorical: Sequence[str | int] = (), numeric: Sequence[str | int] = ()) -> None:
        self.categorical = categorical
        self.numeric = numeric

    def fit(self, X: Any, y: Any = None) -> Self:
        table = as_table(X)
        self.layout_ = layout = Layout.of(table)
        wanted = self._wanted()
        if isinstance(table, pd.DataFrame) or wanted:
            columns = (Column(layout.name(i), cells) for i, (_, cells) in enumerate(_as_frame(table).items()))
            self.columns_ = [self.choose_kind(column, wanted.get(i)) for i, column in enumerate(columns)]
        else:
            has_gaps = np.isnan(np.asarray(table.sum(0), dtype=float)).ravel().tolist()
            self.columns_ = [Number(gaps=gaps) for gaps in has_gaps]

        unused = {i: kind.reason for i, kind in enumerate(self.columns_) if isinstance(kind, Unused)}
        reasons = "; ".join(f"{layout.describe(i)} ({reason})" for i, reason in list(unused.items())[:12])
        if len(unused) == len(self.columns_):
            raise ValueError(f"No column is left to learn from: {reasons}.")
        if unused:
            warn(f"Left out: {reasons}{f' and {len(unused) - 12} more' * (len(unused) > 12)}.")
        self.layout_ = replace(layout, unused=list(unused))
        check_limit("features, each category's included", self.width, MAX_COLUMNS)
        self.module_ = TableModule(self._used)
        return self

    def parse(self, X: Any) -> np.ndarray:
        """`[rows, columns in use]`: one number for each cell, which is what the ONNX graph takes."""
        table = self.layout_.select(as_table(X))
        is_numeric = not isinstance(table, pd.DataFrame) or all(
            map(types.is_numeric_dtype, set(table.dtypes))
        )
        faults = dict[int, str]()
        if is_numeric and all(type(kind) is Number for kind in self._used):
            numbers = _as_floats(table)
        else:
            numbers, forgiven = np.empty(table.shape, order="F"), self._wanted()
            columns = zip(self.layout_.used, _as_frame(table).items(), strict=True)
            for place, (column, (_, cells)) in enumerate(columns):
                numbers[:, place], wrong = self.columns_[column].parse(cells)
                if column not in forgiven:
                    faults = {
                        r: f"{self.layout_.describe(column)}: {why}" for r, why in wrong.items()
                    } | faults
        for row, place in np.argwhere(np.abs(numbers) > np.float64(MAX_VALUE)).tolist():
            name = self.layout_.describe(self.layout_.used[place])
            faults.setdefault(row, f"{name}: {numbers[row, place]} is beyond ±{MAX_VALUE:g}")
        if faults:
            raise BadCells(faults, getattr(table, "index", range(len(numbers))))
        return numbers

    def expand(self, X: Any, copies: int, generator: torch.Generator, device: torch.device) -> Tensor:
        numbers = as_tensor(self.parse(X))
        check_limit("values, each category's included", len(numbers) * self.width, MAX_VALUES)
        return self.module_(numbers).to(device)[None]

    @property
    def width(self) -> int:
        return sum(kind.width for kind in self.columns_)

    @property
    def is_users_own(self) -> bool:
        return type(self) is not TableEncoder

    def values_needed(self, X: Any, copies: int) -> int:
        return (X.shape[0] if hasattr(X, "shape") else 0) * self.width

    def sources(self) -> list[str]:
        return [self.layout_.name(i) for i, kind in enumerate(self.columns_) for _ in range(kind.width)]

    def summary(self) -> list[str]:
        """What was made of the columns, a line for each kind."""
        lines: dict[str, list[str]] = {}
        for column, kind in enumerate(self.columns_):
            lines.setdefault(kind.summary(), []).append(self.layout_.name(column))
        return [f"{kind}: {listed(names)}" for kind, names in lines.items()]

    def graph(self) -> Graph:
        def sample(features: Tensor) -> tuple[Tensor, Any]:
            parts = zip(self._used, features.split([kind.width for kind in self._used], 1), strict=True)
            table = pd.DataFrame(dict(enumerate(kind.invert(part) for kind, part in parts)))
            return as_tensor(self.parse(table)).float(), table

        names = [self.layout_.name(column) for column in self.layout_.used]
        description: dict[str, Any] = {"columns": names, "categories": {}}
        for name, kind in zip(names, self._used, strict=True):
            for key, value in kind.metadata().items():
                description.setdefault(key, {})[name] = value
        return Graph(self.module_, description, sample)

    def to_plain(self) -> dict[str, Any]:
        return super().to_plain() | {
            "columns": [{"kind": kind.NAME, **asdict(kind)} for kind in self.columns_]
        }

    def restore(self, plain: dict[str, Any], own: Any = None) -> Self:
        self.columns_ = [column_kind_named(each.pop("kind"))(**each) for each in map(dict, plain["columns"])]
        self.module_ = TableModule(self._used)
        return super().restore(plain)

    @property
    def _used(self) -> list[ColumnKind]:
        return [kind for kind in self.columns_ if not isinstance(kind, Unused)]

    def _wanted(self) -> dict[int, type[ColumnKind]]:
        wanted, count = dict[int, type[ColumnKind]](), len(self.layout_.positions)
        for kind, columns in (Category, self.categorical), (Number, self.numeric):
            for column in [columns] if isinstance(columns, str) else columns:
                place = find_column(column, self.layout_.names, count)
                if wanted.setdefault(place, kind) != kind:
                    raise ValueError(f"Column {column!r} is given two kinds.")
        return wanted


class TableModule(nn.Module):
    """Hands each kind its columns, and puts the features back in the order of the columns."""

    order: Tensor

    def __init__(self, columns: list[ColumnKind]) -> None:
        super().__init__()
        by_kind: dict[type[ColumnKind], list[int]] = {}
        for place, column in enumerate(columns):
            by_kind.setdefault(type(column), []).append(place)
        self.places = list(by_kind.values())
        self.kinds = nn.ModuleList(kind.module([columns[p] for p in own]) for kind, own in by_kind.items())
        sources = [place for own in self.places for place in own for _ in range(columns[place].width)]
        self.register_buffer("order", torch.tensor(sources, device="cpu").argsort(stable=True))
        self.is_identity = all(type(column) is Number and not column.gaps for column in columns)

    def forward(self, input: Tensor) -> Tensor:
        if self.is_identity:
            return input
        parts = [module(input[:, own]) for module, own in zip(self.kinds, self.places, strict=True)]
        return torch.cat(parts, dim=1)[:, self.order]


def as_table(X: Any) -> Any:
    """A DataFrame, a sparse matrix, or an array of numbers."""
    if not isinstance(X, pd.DataFrame) and hasattr(X, "to_pandas"):  # Arrow and Polars
        X = X.to_pandas()
    if isinstance(X, pd.DataFrame) and X.size:
        return X
    X = as_numpy(X)
    if isinstance(X, Sequence) and (array := np.asarray(X)).dtype.kind in "US":
        X = array.astype(object)
    table = check_array(X, accept_sparse="csr", dtype=None, ensure_all_finite=False)
    return table if table.dtype.kind in "biuf" else pd.DataFrame(table).infer_objects()


def _as_frame(table: Any) -> pd.DataFrame:
    return table if isinstance(table, pd.DataFrame) else pd.DataFrame(_as_floats(table))


def _as_floats(table: Any) -> np.ndarray:
    if isinstance(table, pd.DataFrame):
        single = set(table.dtypes) == {np.dtype("float32")}
        return table.to_numpy(np.float32 if single else np.float64, na_value=np.nan)
    table = table.astype(np.float32 if table.dtype == np.float32 else np.float64, copy=False)
    return table.toarray() if sparse.issparse(table) else table
