"""Between a run's files and its model's encoder: the user's say on columns, and where to find them again."""

import hashlib
import logging
import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from softmmp_torch.checks import DataWarning
from softmmp_torch.data.images import ImageFiles
from softmmp_torch.data.samples import Query, ReadOptions, Samples
from softmmp_torch.features.images.gradient import are_images
from softmmp_torch.features.tables.column import Table
from softmmp_torch.features.tables.encoder import BadCells, TableEncoder
from softmmp_torch.features.tables.layout import Layout, find_column, folded, is_position
from softmmp_torch.features.tables.number import Number, holds_numbers
from softmmp_torch.storage import migrations
from softmmp_torch.training.estimator import Classifier

Checkpoint = dict[str, Tensor] | None

log = logging.getLogger(__name__)


def table_encoder(samples: Samples, data: dict[str, Any]) -> TableEncoder:
    """With the flags that name columns, whose positions count the file's columns."""
    layout = samples.layout or Layout.of(samples.x)

    def find(column: str) -> str | int:
        if not is_position(column) or folded(column) in map(folded, layout.names or ()):
            return column
        if (
            position := find_column(column, None, layout.width or len(layout.positions))
        ) not in layout.positions:
            raise ValueError(f"Column {column} is not among the features.")
        return layout.positions.index(position)

    columns = {
        kind: [find(column) for column in data.get(kind, ())] for kind in ("categorical", "numeric", "text")
    }
    cache = str(Path(data["root"], "embeddings")) if data.get("text_model") else None
    return TableEncoder(
        **columns, text_model=data.get("text_model"), decimal=data.get("decimal"), cache=cache
    )


def survey(samples: Samples, test: Samples | None, data: dict[str, Any], resume: Checkpoint) -> np.ndarray:
    """Say what a table's columns are taken for, and refuse bad cells before any training.

    Returns a row for each sample. Those are equal where a model would see the same input, whatever the IDs.
    """
    x = samples.x
    if isinstance(x, ImageFiles):
        digests = b"".join(hashlib.sha256(Path(path).read_bytes()).digest() for path in x.paths)
        return np.frombuffer(digests, np.uint64).reshape(len(x), -1)
    if not isinstance(x, pd.DataFrame):
        return x.reshape(len(x), -1)
    with warnings.catch_warnings(action="ignore", category=DataWarning):  # The summary tells.
        encoder = table_encoder(samples, data)
        migrations.adapt_encoder(encoder, resume)
        encoder.detect(x)
    if samples.layout:
        encoder.layout_ = replace(samples.layout, unused=encoder.layout_.unused)
    for line in encoder.summary():
        log.info("%s", line)
    features = _features(encoder, samples)
    if test is not None:
        _features(encoder, test)
    return features


def _features(encoder: TableEncoder, samples: Samples) -> np.ndarray:
    """Or an error that names the file and the row."""
    try:
        return encoder.transform(samples.x)
    except BadCells as error:
        row = min(error.faults)
        raise ValueError(
            f"{name_cell(samples, row, error.faults[row])} Mend it, or give the column to --numeric "
            "(such cells become gaps), --categorical or --ignore."
        ) from None


def name_cell(samples: Samples, row: int, fault: str) -> str:
    file, _, number = samples.names[row].rpartition(":")
    return f"{file}, row {number}, {fault}."


def comparable(table: pd.DataFrame) -> np.ndarray:
    """A table of numbers as those numbers, and any other as a hash of each row."""
    whole = Table()
    columns = [whole.add("", cells) for _, cells in table.items()]
    with suppress(ValueError):
        if all(column.plain is not None or holds_numbers(column) for column in columns):
            return np.column_stack([Number.fit(column).parse(column)[0] for column in columns])
    return pd.util.hash_pandas_object(table.astype(str), index=False).to_numpy()


def fit_on(
    model: Classifier, train: Samples, data: dict[str, Any], resume: Checkpoint, **options: Any
) -> None:
    """Fit, and tell the encoder where the file kept its columns, for later files without a header."""
    if (
        not are_images(train.x)
        and not getattr(model.features, "image_shape", None)
        and not model.features.in_colour
    ):
        model.set_params(features=table_encoder(train, data))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Left out", DataWarning)  # `survey` has told.
        model.fit(train.x, train.y, train.weights, groups=train.groups, resume=resume, **options)
    model.read_options_ = migrations.model_read_options(resume)
    if train.layout and model.encoder_.layout_:
        model.encoder_.layout_ = replace(train.layout, unused=model.encoder_.layout_.unused)


def query_for(model: Classifier, labelled: bool = True, label: str | None = None) -> Query:
    """How to read a file for this model."""
    encoder = model.encoder_
    layout, shape = encoder.layout_, getattr(encoder, "image_shape", None) or getattr(encoder, "shape_", None)
    if layout is None and shape:
        layout = Layout(list(range(int(np.prod(shape)))))
    return Query(
        labelled,
        label,
        layout=layout,
        images_only=layout is None,
        in_colour=encoder.in_colour,
        options=ReadOptions(**model.read_options_),
    )
