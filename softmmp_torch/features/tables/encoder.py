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
from torch import Tensor

from softmmp_torch.checks import listed, warn
from softmmp_torch.features.encoder import Encoder, Graph, as_numpy, as_tensor
from softmmp_torch.features.tables import cells
from softmmp_torch.features.tables.graph import table_graph
from softmmp_torch.features.tables.kinds import Treatment, judge
from softmmp_torch.features.tables.layout import Layout, find_names
from softmmp_torch.limits import MAX_COLUMNS, MAX_VALUES, check_limit

MAX_VALUE = 1e300
NUMBER = Treatment("number")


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
    treatments_: list[Treatment]

    def __init__(self, categorical: Sequence[str | int] = (), numeric: Sequence[str | int] = ()) -> None:
        self.categorical = categorical
        self.numeric = numeric

    def fit(self, X: Any, y: Any = None) -> Self:
        table = as_table(X)
        self.layout_ = layout = Layout.of(table)
        wanted = self._wanted()
        if isinstance(table, pd.DataFrame) or wanted:
            columns = enumerate(_as_frame(table).items())
            self.treatments_ = [judge(each, layout.name(i), wanted.get(i)) for i, (_, each) in columns]
        else:
            has_gaps = np.isnan(np.asarray(table.sum(0), dtype=float)).ravel().tolist()
            self.treatments_ = [replace(NUMBER, gaps=True) if gaps else NUMBER for gaps in has_gaps]

        unused = [i for i, treatment in enumerate(self.treatments_) if treatment.kind == "unused"]
        reasons = "; ".join(f"{layout.describe(i)} ({self.treatments_[i].reason})" for i in unused[:12])
        if len(unused) == len(self.treatments_):
            raise ValueError(f"No column is left to learn from: {reasons}.")
        if unused:
            warn(f"Left out: {reasons}{f' and {len(unused) - 12} more' * (len(unused) > 12)}.")
        self.layout_ = replace(layout, unused=unused)
        check_limit("features, each category's included", self.width, MAX_COLUMNS)
        return self

    def expand(self, X: Any, copies: int, generator: torch.Generator, device: torch.device) -> Tensor:
        table = self.layout_.select(as_table(X))
        plain = not isinstance(table, pd.DataFrame) or all(map(types.is_numeric_dtype, set(table.dtypes)))
        if plain and self.width == table.shape[1]:
            features = _as_floats(table)
        else:
            features = self._column_by_column(_as_frame(table))
        if (wild := np.fmax.reduce(np.abs(features), axis=1) > np.float64(MAX_VALUE)).any():
            raise BadCells(self._wild_cells(features, wild), getattr(table, "index", range(len(features))))
        return as_tensor(features).to(device)[None]

    @property
    def width(self) -> int:
        return sum(treatment.width for treatment in self.treatments_)

    def values_needed(self, X: Any, copies: int) -> int:
        return (X.shape[0] if hasattr(X, "shape") else 0) * self.width

    def sources(self) -> list[str]:
        return [self.layout_.name(i) for i, each in enumerate(self.treatments_) for _ in range(each.width)]

    def summary(self) -> list[str]:
        """What was made of the columns, a line for each kind."""
        kinds: dict[str, list[str]] = {}
        for column, treatment in enumerate(self.treatments_):
            kind = {
                "number": "Numbers"
                + f" in {treatment.unit}" * bool(treatment.unit)
                + " with gaps" * treatment.gaps,
                "category": "Categories",
                "unused": f"Left out ({treatment.reason})",
            }[treatment.kind]
            kinds.setdefault(kind, []).append(self.layout_.name(column))
        return [f"{kind}: {listed(names)}" for kind, names in kinds.items()]

    def graph(self) -> Graph:
        used = self.layout_.used
        return table_graph([self.layout_.name(i) for i in used], [self.treatments_[i] for i in used])

    def to_plain(self) -> dict[str, Any]:
        usual = asdict(NUMBER)
        unusual = [{k: v for k, v in vars(each).items() if v != usual[k]} for each in self.treatments_]
        return super().to_plain() | {"treatments": unusual}

    def restore(self, plain: dict[str, Any], own: Any = None) -> Self:
        self.treatments_ = [replace(NUMBER, **unusual) for unusual in plain["treatments"]]
        return super().restore(plain)

    def _wanted(self) -> dict[int, str]:
        wanted, count = dict[int, str](), len(self.layout_.positions)
        for kind, columns in ("category", self.categorical), ("number", self.numeric):
            for column in [columns] if isinstance(columns, str) else columns:
                place = (
                    find_names([column], self.layout_.names or [])[0] if isinstance(column, str) else column
                )
                if not -count <= place < count or wanted.setdefault(place % count, kind) != kind:
                    raise ValueError(f"Column {column!r} does not exist, or is both categorical and numeric.")
        return wanted

    def _column_by_column(self, table: pd.DataFrame) -> np.ndarray:
        check_limit("values, each category's included", len(table) * self.width, MAX_VALUES)
        features, first, faults = np.zeros((len(table), self.width), order="F"), 0, dict[int, str]()
        forgiven = self._wanted()
        for column, (_, values) in zip(self.layout_.used, table.items(), strict=True):
            treatment = self.treatments_[column]
            if treatment.kind == "category":
                features[np.arange(len(table)), first + _category_numbers(values, treatment)] = 1
            else:
                features[:, first], wrong = _numbers(values, treatment)
                if treatment.gaps:
                    features[:, first + 1] = np.isnan(features[:, first])
                if column not in forgiven:
                    faults = {
                        row: f"{self.layout_.describe(column)}: {why}" for row, why in wrong.items()
                    } | faults
            first += treatment.width
        if faults:
            raise BadCells(faults, table.index)
        return features

    def _wild_cells(self, features: np.ndarray, wild: np.ndarray) -> dict[int, str]:
        columns = np.repeat(np.arange(len(self.treatments_)), [each.width for each in self.treatments_])
        worst = ((row, np.nanargmax(np.abs(features[row]))) for row in np.flatnonzero(wild).tolist())
        return {
            row: f"{self.layout_.describe(columns[at])}: {features[row, at]} is beyond ±{MAX_VALUE:g}"
            for row, at in worst
        }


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


def _category_numbers(values: pd.Series, treatment: Treatment) -> np.ndarray:
    places, texts = cells.distinct_cells(values)
    number = {category: i for i, category in enumerate(treatment.categories)}
    return np.array([number.get(cells.as_category(text), len(number)) for text in texts])[places]


def _numbers(values: pd.Series, treatment: Treatment) -> tuple[np.ndarray, dict[int, str]]:
    """The column's numbers, with NaN for gaps and for bad cells, and what is wrong with the bad ones."""
    if types.is_numeric_dtype(values):
        return values.to_numpy(np.float64, na_value=np.nan), {}
    places, texts = cells.distinct_cells(values)
    numbers, complaints = np.full(len(texts), np.nan), {}
    for place, text in enumerate(texts):
        try:
            numbers[place] = cells.as_number(text, treatment.unit, treatment.grouped)
        except ValueError as error:
            complaints[place] = str(error)
    wrong = np.flatnonzero(np.isin(places, list(complaints))).tolist()
    return numbers[places], {row: complaints[places[row]] for row in wrong}
