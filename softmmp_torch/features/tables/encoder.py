"""`TableEncoder`: numbers, categories, dates and text in, one row of features out."""

import itertools
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, replace
from typing import Any, Self, cast

import numpy as np
import pandas as pd
import torch
from pandas.api import types
from scipy import sparse
from sklearn.utils import _safe_indexing
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from softmmp_torch.checks import MAX_COLUMNS, MAX_VALUES, check_choice, check_limit, listed, warn
from softmmp_torch.features.encoder import Encoder, Graph, Role, as_tensor, hash_rows, warn_of
from softmmp_torch.features.layout import Layout, find_column
from softmmp_torch.features.sparse import SparseFeatures, to_sparse
from softmmp_torch.features.tables import choose_kind, column_kind_named
from softmmp_torch.features.tables.category import Category, hash_cells
from softmmp_torch.features.tables.cells import MISSING
from softmmp_torch.features.tables.column import Column, ColumnKind, Table
from softmmp_torch.features.tables.date import Date, is_in_order
from softmmp_torch.features.tables.frames import as_table, is_texts, number_groups
from softmmp_torch.features.tables.number import Number
from softmmp_torch.features.tables.text import Text
from softmmp_torch.features.tables.unused import Unused
from softmmp_torch.features.tables.vector import Vector
from softmmp_torch.nn.tiling import slices

MAX_VALUE = 1e300
BLOCK_VALUES = 2**22
DECIMAL_MARKS = {"point": ".", "comma": ","}


class BadCells(ValueError):
    """Cells that are no numbers in a column of numbers. `faults` says what is wrong, by row
    position."""

    def __init__(self, faults: dict[int, str], rows: Sequence[Any]) -> None:
        self.faults = faults
        self.rows = rows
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

    docs/data.md says what each kind of column becomes. An array of numbers is taken whole, a list
    of dicts is a table of records, and a list of strings is a column of text.

    Args:
        categorical: Columns to take for categories, by name or position.
        numeric: Columns to take for numbers. A word in one of them counts as missing.
        text: Columns to take for text.
        text_model: A sentence-transformers model, by name or folder, to embed text in the place of
            n-grams.
        decimal: "point" or "comma", for a table whose cells leave its decimal mark open.
        cache: A folder that keeps the text model's embeddings.
    """

    KIND = "table"

    layout_: Layout
    columns_: list[ColumnKind]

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
        return self.detect(X).learn(X)

    def learn(self, X: Any, groups: Any = None) -> Self:
        """The slow part of `fit`: each text column's n-grams, or its model."""
        for place, column in self._columns_of(Text, X, groups):
            self.columns_[place] = cast(Text, self.columns_[place]).learn(column, self.text_model)
        if self.text_model and not any(isinstance(kind, Text) for kind in self.columns_):
            raise ValueError(
                "There is a text model, but no column was taken for text. Name one with --text."
            )
        self.module_ = TableModule(self._used)
        warn_of(self.remarks(X, Text))
        return self

    def narrow(self, X: Any, groups: Any = None) -> Self:
        """Keep each column's kind, but learn its values from these rows alone."""
        for place, column in self._columns_of(Category, X, groups):
            self.columns_[place] = self.columns_[place].fit(column)
        return self.learn(X, groups)

    def detect(
        self, X: Any, groups: Any = None, choose: Callable[[Column, Any], ColumnKind] = choose_kind
    ) -> Self:
        """The quick part of `fit`: decide each column's kind. A value that few `groups` have is
        rare."""
        check_choice("decimal", self.decimal, (None, *DECIMAL_MARKS))
        table = as_table(X)
        self.layout_ = layout = Layout.of(table)
        wanted = {0: Text} | self._wanted() if is_texts(X) else self._wanted()
        if isinstance(table, pd.DataFrame) or wanted:
            columns = self._columns(table, range(table.shape[1]), groups)
            self.columns_ = [choose(column, wanted.get(i)) for i, column in enumerate(columns)]
        else:
            # An array's columns are all numbers, which differ only in how many are missing.
            missing = (
                [0] * table.shape[1] if sparse.issparse(table) else np.isnan(table).sum(0).tolist()
            )
            rows = np.arange(table.shape[0])
            stand_ins = {
                count: pd.Series(np.where(rows < count, np.nan, 0.5)) for count in set(missing)
            }
            kinds = {count: choose(Column("", cells), Number) for count, cells in stand_ins.items()}
            self.columns_ = [kinds[count] for count in missing]

        unused = {
            i: kind.reason for i, kind in enumerate(self.columns_) if isinstance(kind, Unused)
        }
        reasons = "; ".join(
            f"{layout.describe(i)} ({reason})" for i, reason in list(unused.items())[:12]
        )
        if len(unused) == len(self.columns_):
            raise ValueError(f"No column is left to learn from: {reasons}.")
        if unused:
            warn(f"Left out: {reasons}{f' and {len(unused) - 12} more' * (len(unused) > 12)}.")
        self.layout_ = replace(layout, unused=list(unused))
        check_limit("features, each category's included", self.width, MAX_COLUMNS)
        self.module_ = TableModule(self._used)
        return self

    def parse(self, X: Any) -> np.ndarray:
        """`[rows, inputs]`: each cell's number, or an embedding's numbers, as the ONNX graph takes
        them."""
        check_is_fitted(self, "columns_")
        table = self._table(X)
        faults = dict[int, str]()
        used = self.layout_.used
        if all(type(kind) is Number and kind.bare for kind in self._used) and _is_numeric(table):
            numbers = _as_floats(table)
        else:
            parts = []
            forgiven = self._wanted()
            for place, column in zip(used, self._columns(table, used), strict=True):
                values, wrong = self.columns_[place].parse(column)
                parts.append(np.transpose(values))
                if forgiven.get(place) is not Number:
                    name = self.layout_.describe(place)
                    faults = {row: f"{name}: {why}" for row, why in wrong.items()} | faults
            numbers = np.vstack(parts, dtype=float).T
        for row, place in np.argwhere(np.abs(numbers) > np.float64(MAX_VALUE)).tolist():
            name = self.layout_.describe(
                np.repeat(used, [kind.inputs for kind in self._used])[place]
            )
            faults.setdefault(row, f"{name}: {numbers[row, place]} is beyond ±{MAX_VALUE:g}")
        if faults:
            raise BadCells(faults, getattr(table, "index", range(len(numbers))))
        return numbers

    def expand(
        self, X: Any, copies: int, generator: torch.Generator, device: torch.device
    ) -> Tensor:
        return next(self._slices(X, sys.maxsize, device))[0].to(device)[None]

    def encode_slices(self, X: Any, step: int, device: torch.device) -> Iterator[Tensor]:
        if self.is_users_own:
            return super().encode_slices(X, step, device)
        return (features.to(device) for (features,) in self._slices(X, step, device))

    def encode_training(
        self, X: Any, copies: int, generator: torch.Generator, device: torch.device
    ) -> Any:
        if self.is_users_own:
            return super().encode_training(X, copies, generator, device)
        is_n_gram = np.equal(self.roles(), Role.N_GRAM)
        if is_n_gram.any():
            step = max(1, BLOCK_VALUES // self.width)
            blocks = [
                list(map(to_sparse, pair)) for pair in self._slices(X, step, device, (False, True))
            ]
            others = np.flatnonzero(~is_n_gram)
            features, left_out = (
                SparseFeatures.of(own, device, others) for own in zip(*blocks, strict=True)
            )
            return features[None], left_out
        if any(isinstance(kind, Category) and kind.min_rows > 1 for kind in self.columns_):
            dense, dense_left_out = next(self._slices(X, sys.maxsize, device, (False, True)))
            return dense.to(device)[None], dense_left_out.to(device)
        return self.expand(X, copies, generator, device), None

    def _slices(
        self, X: Any, step: int, device: torch.device, left_out: Sequence[bool] = (False,)
    ) -> Iterator[list[Tensor]]:
        """The features of `step` rows at a time, on the CPU, once for each of `left_out`.

        A row that is left out is encoded as if `fit` had not seen it. Whole columns are parsed, as
        they tell their spelling. A text model runs on `device`.
        """
        numbers = self.parse(X)
        texts = dict(self._columns_of(Text, X))
        at_a_time = min(step, len(numbers)) * self.width
        check_limit("values, each category's included", at_a_time, MAX_VALUES)
        widths = [kind.width for kind in self.columns_]
        inputs = np.cumsum(
            [0, *(kind.inputs * (not isinstance(kind, Unused)) for kind in self.columns_)]
        )
        for rows in slices(len(numbers), step):
            given = as_tensor(numbers[rows])
            features = self.module_(given.float() if self.shared_units else given)
            versions = [features, *(features.clone() for _ in left_out[1:])]
            for place, column in texts.items():
                some = Column(column.name, column.cells.iloc[rows])
                kind = cast(Text, self.columns_[place])
                embedded = kind.embed(some, self.cache, device, left_out)
                for version, vectors in zip(versions, embedded, strict=False):
                    version.split(widths, 1)[place].copy_(vectors)
            for version in itertools.compress(versions, left_out):
                for place, own in enumerate(version.split(widths, 1)):
                    if isinstance(category := self.columns_[place], Category):
                        category.leave_out(own, numbers[:, inputs[place]])
            yield versions

    def remarks(self, X: Any, kind: Any = Category | Text) -> Counter[tuple[str, str]]:
        columns = self._columns_of(kind, X)
        counts = {
            (text, c.name): n for i, c in columns for text, n in self.columns_[i].remarks(c).items()
        }
        return +Counter(counts)

    def row_keys(self, X: Any) -> np.ndarray:
        table = as_table(X, self.layout_.names or ())
        if not sparse.issparse(table):
            return hash_rows(self.parse(table))
        blocks = slices(table.shape[0], max(1, BLOCK_VALUES // table.shape[1]))
        return np.concatenate([hash_rows(self.parse(table[rows])) for rows in blocks])

    def in_date_order(self, X: Any) -> bool:
        return any(is_in_order(self.columns_[i].parse(c)[0]) for i, c in self._columns_of(Date, X))

    def unknown_words(self, X: Any, columns: np.ndarray) -> list[list[str]]:
        words = super().unknown_words(X, columns)
        for place, column in self._columns_of(Text, X) if columns.any() else ():
            rows = np.flatnonzero(columns == column.name)
            found = cast(Text, self.columns_[place]).unknown_words(column.cells.iloc[rows])
            for row, own in zip(rows, found, strict=True):
                words[row] = own
        return words

    def column_values(self, X: Any, rows: np.ndarray) -> pd.DataFrame:
        """One number for each cell of these rows, with NaN for a missing value. A category or a
        text gives its hash.

        Embeddings are left out.
        """
        table = _safe_indexing(self._table(X), rows)
        names = list(map(self.layout_.name, self.layout_.used))
        if self.module_.is_identity and _is_numeric(table):
            return pd.DataFrame(_as_floats(table), columns=names)
        values = {}
        for name, kind, column in zip(
            names, self._used, self._columns(table, self.layout_.used), strict=True
        ):
            if isinstance(kind, Category | Text):
                values[name] = hash_cells(column)
            elif kind.inputs == 1:
                values[name] = np.ravel(kind.parse(column)[0])
        return pd.DataFrame(values)

    def cells(self, X: Any) -> pd.DataFrame:
        """The columns in use as they were given, by their names in `sources`. Embeddings are left
        out."""
        table = _as_frame(self._table(X)).set_axis(
            list(map(self.layout_.name, self.layout_.used)), axis=1
        )
        return table.loc[:, [not isinstance(kind, Vector) for kind in self._used]]

    def typed(self, X: Any) -> pd.DataFrame | pd.Series:
        """The columns in use for a transformer: numbers as floats, and NaN for every missing value.

        A lone column of text is a Series, as text vectorizers want it.
        """
        numbers = self.parse(X)
        table = _as_frame(self._table(X))
        starts = np.cumsum([0, *(kind.inputs for kind in self._used)])
        columns = {}
        for place, (column, kind) in enumerate(zip(self.layout_.used, self._used, strict=True)):
            cells = table.iloc[:, place].astype(object)
            if isinstance(kind, Number):
                cells = pd.Series(numbers[:, starts[place]], cells.index)
            elif not isinstance(kind, Vector):
                cells = cells.mask(cells.isin(MISSING) | cells.isna(), np.nan)
            columns[self.layout_.name(column)] = (
                cells.fillna("") if isinstance(kind, Text) else cells
            )
        frame = pd.DataFrame(columns)
        return frame.iloc[:, 0] if list(map(type, self._used)) == [Text] else frame

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """A name for each feature, as in `size`, `size_missing`, `colour_red` and
        `when_hour_sin`."""
        check_is_fitted(self, "columns_")
        given = (
            [f"x{i}" for i in range(len(self.columns_))]
            if input_features is None
            else input_features
        )
        columns = zip(self.layout_.names or given, self.columns_, strict=True)
        return np.array(
            [f"{name}{suffix}" for name, kind in columns for suffix in kind.suffixes], object
        )

    def roles(self) -> list[Role]:
        return [role for kind in self.columns_ for role in kind.roles]

    @property
    def shared_units(self) -> bool:
        return all(isinstance(kind, Text | Vector | Unused) for kind in self.columns_)

    def plain_parameters(self) -> dict[str, Any]:
        return super().plain_parameters() | {"cache": None}

    @property
    def width(self) -> int:
        return sum(kind.width for kind in self.columns_)

    @property
    def is_users_own(self) -> bool:
        return type(self) is not TableEncoder

    def values_needed(self, X: Any, copies: int) -> int:
        # They are held sparse.
        n_grams = 0 if self.is_users_own else self.roles().count(Role.N_GRAM)
        return (X.shape[0] if hasattr(X, "shape") else 0) * (self.width - n_grams)

    def sources(self) -> list[str]:
        return [
            self.layout_.name(i) for i, kind in enumerate(self.columns_) for _ in range(kind.width)
        ]

    def summary(self) -> list[str]:
        """What was made of the columns, a line for each kind."""
        check_is_fitted(self, "columns_")
        lines: dict[str, list[str]] = {}
        for column, kind in enumerate(self.columns_):
            lines.setdefault(kind.summary(), []).append(self.layout_.name(column))
        return [f"{kind}: {listed(names)}" for kind, names in lines.items()]

    def graph(self) -> Graph:
        def sample(features: Tensor) -> tuple[Tensor, Tensor]:
            parts = zip(
                self._used, features.split([kind.width for kind in self._used], 1), strict=True
            )
            numbers = torch.column_stack([kind.invert(part).double() for kind, part in parts])
            numbers[-len(numbers) // 8 :].fill_diagonal_(torch.nan)
            return numbers, self.module_(numbers)

        names = [self.layout_.name(column) for column in self.layout_.used]
        description: dict[str, Any] = {"columns": [], "categories": {}}
        for name, kind in zip(names, self._used, strict=True):
            description["columns"] += (
                [name] if kind.inputs == 1 else [name + end for end in kind.suffixes]
            )
            for key, value in kind.metadata().items():
                description.setdefault(key, {})[name] = value
        return Graph(self.module_, description, sample)

    def to_plain(self) -> dict[str, Any]:
        columns = [
            {"kind": c.NAME} | {f.name: getattr(c, f.name) for f in fields(c)}
            for c in self.columns_
        ]
        plain: dict[str, Any] = super().to_plain() | {"columns": columns}
        names = plain["layout"]["names"]
        for place, kind in enumerate(self.columns_):
            if names and isinstance(kind, Unused) and kind.hides_name:
                names[place] = f"unnamed column {place}"
        return plain

    def restore(self, plain: dict[str, Any], own: Any = None) -> Self:
        self.columns_ = [
            column_kind_named(each.pop("kind"))(**each) for each in map(dict, plain["columns"])
        ]
        self.module_ = TableModule(self._used)
        return super().restore(plain)

    @property
    def _used(self) -> list[ColumnKind]:
        return [kind for kind in self.columns_ if not isinstance(kind, Unused)]

    def _table(self, X: Any) -> Any:
        """The columns in use, in the order of training."""
        return self.layout_.select(as_table(X, self.layout_.names or ()))

    def _columns(self, table: Any, places: Sequence[int], groups: Any = None) -> list[Column]:
        """The table's `Column`s, named after these `places` in the training table."""
        numbers = number_groups(groups, table.shape[0])
        whole = Table(stated_decimal=DECIMAL_MARKS.get(self.decimal or ""), groups=numbers)
        cells = _as_frame(table).items()
        return [
            whole.add(self.layout_.name(i), each)
            for i, (_, each) in zip(places, cells, strict=True)
        ]

    def _columns_of(self, kind: Any, X: Any, groups: Any = None) -> list[tuple[int, Column]]:
        if not any(isinstance(each, kind) for each in self.columns_):
            return []
        used = self.layout_.used
        columns = zip(used, self._columns(self._table(X), used, groups), strict=True)
        return [
            (place, column) for place, column in columns if isinstance(self.columns_[place], kind)
        ]

    def _wanted(self) -> dict[int, type[ColumnKind]]:
        wanted = dict[int, type[ColumnKind]]()
        count = len(self.layout_.positions)
        for kind, columns in (
            (Category, self.categorical),
            (Number, self.numeric),
            (Text, self.text),
        ):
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
        ends = list(itertools.accumulate((column.inputs for column in columns), initial=0))
        self.inputs = [
            [i for p in own for i in range(ends[p], ends[p + 1])] for own in by_kind.values()
        ]
        self.kinds = nn.ModuleList(
            kind.module([columns[p] for p in own]) for kind, own in by_kind.items()
        )
        sources = [
            place for own in by_kind.values() for place in own for _ in range(columns[place].width)
        ]
        self.register_buffer("order", torch.tensor(sources, device="cpu").argsort(stable=True))
        self.is_identity = all(
            type(column) is Number and not column.marks_missing for column in columns
        )

    def forward(self, input: Tensor) -> Tensor:
        if self.is_identity:
            return input
        parts = [module(input[:, own]) for module, own in zip(self.kinds, self.inputs, strict=True)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1).index_select(1, self.order)


def _is_numeric(table: Any) -> bool:
    return not isinstance(table, pd.DataFrame) or all(
        map(types.is_numeric_dtype, set(table.dtypes))
    )


def _as_frame(table: Any) -> pd.DataFrame:
    return table if isinstance(table, pd.DataFrame) else pd.DataFrame(_as_floats(table))


def _as_floats(table: Any) -> np.ndarray:
    if isinstance(table, pd.DataFrame):
        single = set(table.dtypes) == {np.dtype("float32")}
        return table.to_numpy(np.float32 if single else np.float64, na_value=np.nan)
    table = table.astype(np.float32 if table.dtype == np.float32 else np.float64, copy=False)
    return table.toarray() if sparse.issparse(table) else table
