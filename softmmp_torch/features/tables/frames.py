"""From whatever users pass as a table to a DataFrame whose columns keep their types."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import compute
from sklearn.utils import check_array

from softmmp_torch.features.encoder import as_numpy
from softmmp_torch.features.layout import folded
from softmmp_torch.features.tables.cells import value_keys
from softmmp_torch.features.tables.column import Column


def as_table(X: Any, whole: Collection[str] = ()) -> Any:
    """A DataFrame, a sparse matrix, or an array of numbers. Structs not in `whole` become their
    fields."""
    if not isinstance(X, pd.DataFrame) and hasattr(X, "to_pandas"):  # Arrow and Polars
        X = as_frame(pa.table(X)) if hasattr(X, "columns") else X.to_pandas()
    if isinstance(X, Sequence) and X and isinstance(X[0], Mapping):
        X = pd.DataFrame(list(X), dtype=object).infer_objects()
    elif is_texts(X):
        X = pd.DataFrame({getattr(X, "name", None) or "text": list(X)})
    if isinstance(X, pd.DataFrame) and X.size:
        return _with_fields(X, whole)
    X = as_numpy(X)
    if isinstance(X, Sequence) and (array := np.asarray(X)).dtype.kind in "US":
        X = array.astype(object)
    table = check_array(X, accept_sparse="csr", dtype=None, ensure_all_finite=False)
    return table if table.dtype.kind in "biuf" else pd.DataFrame(table).infer_objects()


def is_texts(X: Any) -> bool:
    is_flat = isinstance(X, list | tuple) or getattr(X, "ndim", None) == 1
    return is_flat and isinstance(
        next((cell for cell in X if not isinstance(cell, float | None)), None), str
    )


def number_groups(groups: Any, samples: int) -> np.ndarray | None:
    """A number from 0 up for each sample's group."""
    if groups is None:
        return None
    if np.shape(groups) != (samples,):
        raise ValueError(f"groups must name one group for each of the {samples:,} samples.")
    numbers, names = pd.factorize(np.asarray(as_numpy(groups)))
    if (numbers < 0).any():
        raise ValueError(
            f"groups has {(numbers < 0).sum():,} missing values. Give every sample a group."
        )
    if names.dtype.kind not in "OU":
        return numbers
    return pd.factorize(value_keys(names))[0][numbers]


def as_frame(table: pa.Table) -> pd.DataFrame:
    """Decimals stay Arrow's. Whole numbers with a missing one stay whole, or long codes would lose
    digits."""
    check_calendar(table)
    return table.replace_schema_metadata().to_pandas(
        integer_object_nulls=True,
        types_mapper=lambda kind: pd.ArrowDtype(kind) if pa.types.is_decimal(kind) else None,
    )


def check_calendar(table: pa.Table) -> None:
    """Refuse dates that Python cannot hold. They are times in a wrong unit, or stand for
    infinity."""
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
            try:
                compute.min_max(column).as_py()
            except (OverflowError, ValueError):
                raise ValueError(
                    f"Column {name!r} has a date outside the years 1 to 9999."
                ) from None


def flattened(table: pa.Table, whole: Collection[str]) -> pa.Table:
    """The table with each struct's fields in its place, as `struct.field`.

    A struct whose folded name is in `whole` stays.
    """
    for place, field in enumerate(table.schema):
        if pa.types.is_struct(field.type) and folded(field.name) not in whole:
            fields = table.select([place]).flatten()
            table = table.remove_column(place)
            for offset, name in enumerate(fields.column_names):
                table = table.add_column(place + offset, name, fields[offset])
            return flattened(table, whole)
    return table


def _with_fields(frame: pd.DataFrame, whole: Collection[str]) -> pd.DataFrame:
    for place, (name, kind) in enumerate(frame.dtypes.items()):
        may_nest = pd.api.types.is_object_dtype(kind) or kind.type is dict
        if (
            may_nest
            and name not in whole
            and isinstance(Column("", frame.iloc[:, place]).first, dict)
        ):
            records = [cell if isinstance(cell, dict) else {} for cell in frame.iloc[:, place]]
            fields = pd.DataFrame(records, frame.index).add_prefix(f"{name}.")
            parts = frame.iloc[:, :place], fields, frame.iloc[:, place + 1 :]
            return _with_fields(pd.concat(parts, axis=1), whole)
    return frame
