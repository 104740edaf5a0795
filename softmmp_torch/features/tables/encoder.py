"""`TableEncoder`: numbers, categories, dates and text in, one row of features out."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, Self, cast

import numpy as np
import pandas as pd
import torch
from pandas.api import types
from scipy import sparse
from sklearn.utils import check_array
from torch import Tensor, nn

from softmmp_torch.checks import MAX_COLUMNS, MAX_VALUES, check_choice, check_limit, listed, warn
from softmmp_torch.features.encoder import Encoder, Graph, Role, as_numpy, as_tensor
from softmmp_torch.features.layout import Layout, find_column
from softmmp_torch.features.tables.category import UNSEEN, Category
from softmmp_torch.features.tables.column import Column, ColumnKind, Table
from softmmp_torch.features.tables.number import Number
from softmmp_torch.features.tables.registry import choose_kind, column_kind_named
from softmmp_torch.features.tables.text import Text
from softmmp_torch.features.tables.unused import Unused

MAX_VALUE = 1e300
DECIMAL_MARKS = {"point": ".", "comma": ","}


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

    docs/data.md says what each kind of column becomes. An array of numbers is taken whole, a list of
    dicts is a table of records, and a list of strings is a column of text.

    Args:
        categorical: Columns to take for categories, by name or position.
        numeric: Columns to take for numbers. A word in one of them counts as a gap.
        text: Columns to take for text.
        text_model: A sentence-transformers model, by name or folder, to embed text in the place of n-grams.
        decimal: "point" or "comma", for a table whose cells leave its decimal mark open.
        cache: A folder that keeps the text model's embeddings.
    """

    KIND = "table"

    layout_: Layout
    columns_: list[ColumnKind]
    choose_kind = staticmethod(choose_kind)

    def __init__(
        self,
        categorical: Sequence[str | int] = (),
        numeric: Sequence[str | int] = (),
        text: Sequence[str | int] = (),
        text_model: str | None = None,
        decimal: str | None = None,
        cache: str | None = None,
    ) -> None:
        self.categorical = categorical
        self.numeric = numeric
        self.text = text
        self.text_model = text_model
        self.decimal = decimal
        self.cache = cache

    def fit(self, X: Any, y: Any = None) -> Self:
        self.detect(X)
        for place, column in self._columns_of(Text, X):
            self.columns_[place] = cast(Text, self.columns_[place]).learn(column, self.text_model)
        if self.text_model and not any(isinstance(kind, Text) for kind in self.columns_):
            raise ValueError("There is a text model, but no column was taken for text. Name one with --text.")
        self.module_ = TableModule(self._used)
        return self

    def detect(self, X: Any) -> Self:
        """The quick part of `fit`: decide each column's kind."""
        check_choice("decimal", self.decimal, (None, *DECIMAL_MARKS))
        table = as_table(X)
        self.layout_ = layout = Layout.of(table)
        wanted = {0: Text} | self._wanted() if _is_texts(X) else self._wanted()
        if isinstance(table, pd.DataFrame) or wanted:
            columns = self._columns(table, range(table.shape[1]))
            self.columns_ = [self.choose_kind(column, wanted.get(i)) for i, column in enumerate(columns)]
        else:
            gaps = np.zeros(table.shape[1]) if sparse.issparse(table) else np.isnan(table).sum(0)
            by_gaps = {n: self._array_kind(n, table.shape[0]) for n in set(gaps.tolist())}
            self.columns_ = [by_gaps[count] for count in gaps.tolist()]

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
        faults, used = dict[int, str](), self.layout_.used
        if all(type(kind) is Number and kind.bare for kind in self._used) and _is_numeric(table):
            numbers = _as_floats(table)
        else:
            numbers, forgiven = np.empty(table.shape, order="F"), self._wanted()
            for place, (column, cells) in enumerate(zip(used, self._columns(table, used), strict=True)):
                numbers[:, place], wrong = self.columns_[column].parse(cells)
                if forgiven.get(column) is not Number:
                    faults = {
                        r: f"{self.layout_.describe(column)}: {why}" for r, why in wrong.items()
                    } | faults
        for row, place in np.argwhere(np.abs(numbers) > np.float64(MAX_VALUE)).tolist():
            name = self.layout_.describe(used[place])
            faults.setdefault(row, f"{name}: {numbers[row, place]} is beyond ±{MAX_VALUE:g}")
        if faults:
            raise BadCells(faults, getattr(table, "index", range(len(numbers))))
        return numbers

    def expand(self, X: Any, copies: int, generator: torch.Generator, device: torch.device) -> Tensor:
        numbers = as_tensor(self.parse(X))
        check_limit("values, each category's included", len(numbers) * self.width, MAX_VALUES)
        features = self.module_(numbers)
        for place, column in self._columns_of(Text, X):
            if (vectors := cast(Text, self.columns_[place]).embed(column, self.cache, device)) is not None:
                first = sum(kind.width for kind in self.columns_[:place])
                features[:, first : first + vectors.shape[1]] = vectors
        return (features.float() if self.shared_units else features).to(device)[None]

    def unseen(self, X: Any) -> Counter[str]:
        """By column, how many cells hold a category that training never saw."""
        parsed = (
            (column.name, self.columns_[i].parse(column)[0]) for i, column in self._columns_of(Category, X)
        )
        return +Counter({name: int((places == UNSEEN).sum()) for name, places in parsed})

    def roles(self) -> list[Role]:
        return [role for kind in self.columns_ for role in kind.roles]

    @property
    def shared_units(self) -> bool:
        return all(isinstance(kind, Text | Unused) for kind in self.columns_)

    def plain_parameters(self) -> dict[str, Any]:
        return super().plain_parameters() | {"cache": None}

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
        def sample(features: Tensor) -> tuple[Tensor, Tensor]:
            parts = zip(self._used, features.split([kind.width for kind in self._used], 1), strict=True)
            numbers = torch.stack([kind.invert(part).double() for kind, part in parts], dim=1)
            numbers[-len(numbers) // 8 :].fill_diagonal_(torch.nan)
            return numbers, self.module_(numbers)

        names = [self.layout_.name(column) for column in self.layout_.used]
        description: dict[str, Any] = {"columns": names, "categories": {}}
        for name, kind in zip(names, self._used, strict=True):
            for key, value in kind.metadata().items():
                description.setdefault(key, {})[name] = value
        return Graph(self.module_, description, sample)

    def to_plain(self) -> dict[str, Any]:
        return super().to_plain() | {
            "columns": [
                {"kind": kind.NAME, **{f.name: getattr(kind, f.name) for f in fields(kind)}}
                for kind in self.columns_
            ]
        }

    def restore(self, plain: dict[str, Any], own: Any = None) -> Self:
        self.columns_ = [column_kind_named(each.pop("kind"))(**each) for each in map(dict, plain["columns"])]
        self.module_ = TableModule(self._used)
        return super().restore(plain)

    @property
    def _used(self) -> list[ColumnKind]:
        return [kind for kind in self.columns_ if not isinstance(kind, Unused)]

    def _array_kind(self, gaps: int, rows: int) -> ColumnKind:
        """An array's columns are all numbers, which differ only in their count of gaps."""
        return self.choose_kind(Column("", pd.Series(np.where(np.arange(rows) < gaps, np.nan, 0.5))), Number)

    def _columns(self, table: Any, places: Sequence[int]) -> list[Column]:
        """`places` are those in the training table."""
        whole, cells = Table(stated_decimal=DECIMAL_MARKS.get(self.decimal or "")), _as_frame(table).items()
        return [whole.add(self.layout_.name(i), each) for i, (_, each) in zip(places, cells, strict=True)]

    def _columns_of(self, kind: type[ColumnKind], X: Any) -> list[tuple[int, Column]]:
        if not any(isinstance(each, kind) for each in self.columns_):
            return []
        table, used = self.layout_.select(as_table(X)), self.layout_.used
        return [
            (i, c)
            for i, c in zip(used, self._columns(table, used), strict=True)
            if isinstance(self.columns_[i], kind)
        ]

    def _wanted(self) -> dict[int, type[ColumnKind]]:
        wanted, count = dict[int, type[ColumnKind]](), len(self.layout_.positions)
        for kind, columns in (Category, self.categorical), (Number, self.numeric), (Text, self.text):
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
    if isinstance(X, Sequence) and X and isinstance(X[0], Mapping):
        X = pd.DataFrame(list(X), dtype=object).infer_objects()
    elif _is_texts(X):
        X = pd.DataFrame({getattr(X, "name", None) or "text": list(X)})
    if isinstance(X, pd.DataFrame) and X.size:
        return X
    X = as_numpy(X)
    if isinstance(X, Sequence) and (array := np.asarray(X)).dtype.kind in "US":
        X = array.astype(object)
    table = check_array(X, accept_sparse="csr", dtype=None, ensure_all_finite=False)
    return table if table.dtype.kind in "biuf" else pd.DataFrame(table).infer_objects()


def _is_texts(X: Any) -> bool:
    is_flat = isinstance(X, list | tuple) or getattr(X, "ndim", None) == 1
    return is_flat and isinstance(next((cell for cell in X if not isinstance(cell, float | None)), None), str)


def _is_numeric(table: Any) -> bool:
    return not isinstance(table, pd.DataFrame) or all(map(types.is_numeric_dtype, set(table.dtypes)))


def _as_frame(table: Any) -> pd.DataFrame:
    return table if isinstance(table, pd.DataFrame) else pd.DataFrame(_as_floats(table))


def _as_floats(table: Any) -> np.ndarray:
    if isinstance(table, pd.DataFrame):
        single = set(table.dtypes) == {np.dtype("float32")}
        return table.to_numpy(np.float32 if single else np.float64, na_value=np.nan)
    table = table.astype(np.float32 if table.dtype == np.float32 else np.float64, copy=False)
    return table.toarray() if sparse.issparse(table) else table
