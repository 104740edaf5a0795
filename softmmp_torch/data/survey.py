"""A run's first look at its samples, before it splits them: their columns and their relations."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from softmmp_torch.checks import MAX_VALUES, check_limit
from softmmp_torch.data.relations import Relations, find_relations
from softmmp_torch.data.series import find_series
from softmmp_torch.features.encoder import as_numpy, as_tensor
from softmmp_torch.features.tables.encoder import BadCells, TableEncoder
from softmmp_torch.readers.images import ImageFiles, thumbnails
from softmmp_torch.readers.samples import Samples

MAX_THUMBNAILS = 1000
"""So many image files show whether they are the frames of a video."""


@dataclass(frozen=True)
class Survey:
    rows: np.ndarray
    """`[samples, columns]`: equal where a model would see the same input, whatever the IDs."""
    test_rows: np.ndarray | None
    relations: Relations


def take_survey(
    samples: Samples, labels: np.ndarray, test: Samples | None, columns: TableEncoder | None
) -> Survey:
    """Look at the samples. A table needs its detected `columns`, and has its bad cells refused."""
    rows = comparable_rows(samples, columns)
    test_rows = None if test is None else comparable_rows(test, columns)
    series = None
    if samples.groups is None:
        series = _find_series(samples.x, rows, labels, columns)
    return Survey(rows, test_rows, find_relations(rows, labels, series))


def comparable_rows(samples: Samples, columns: TableEncoder | None) -> np.ndarray:
    """Return a row of numbers for each sample, which is the same for equal samples."""
    if columns is None:
        return as_rows(samples.x)
    try:
        numbers = columns.parse(samples.x)
    except BadCells as error:
        raise ValueError(
            f"{samples.describe_fault(*min(error.faults.items()))} Mend it, or give the column to "
            "--numeric (such cells become missing values), --categorical or --ignore."
        ) from None
    check_limit("values, each category's included", len(numbers) * columns.width, MAX_VALUES)
    return columns.module_(as_tensor(numbers)).numpy()


def as_rows(x: Any) -> np.ndarray:
    """Flatten an array's samples into rows. Image files and images of mixed sizes give digests."""
    if isinstance(x, ImageFiles):
        contents = (Path(path).read_bytes() for path in x.paths)
    elif (array := as_numpy(x)).dtype == object:
        contents = (as_numpy(image).tobytes() for image in array)
    else:
        return array.reshape(len(x), -1)
    digests = b"".join(hashlib.sha256(content).digest() for content in contents)
    return np.frombuffer(digests, np.uint64).reshape(len(x), -1)


def _find_series(
    x: Any, rows: np.ndarray, labels: np.ndarray, columns: TableEncoder | None
) -> str | None:
    if columns is not None:
        return find_series(rows, labels, columns.in_date_order(x), columns.roles())
    if isinstance(x, ImageFiles) or x.dtype == object:
        rows = thumbnails(x[:MAX_THUMBNAILS])
    return find_series(rows, labels, in_date_order=False)
