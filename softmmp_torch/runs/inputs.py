"""A run's data: its training and test samples, and the encoder that its flags on columns ask for."""

import hashlib
import logging
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from softmmp_torch.checks import MAX_VALUES, DataWarning, check_limit
from softmmp_torch.data.images import ImageFiles
from softmmp_torch.data.labels import typed
from softmmp_torch.data.leaks import find_duplicates
from softmmp_torch.data.named import load_named
from softmmp_torch.data.reading import holds_idx
from softmmp_torch.data.samples import Query, Samples
from softmmp_torch.data.splits import RunReader, check_alike, check_classes
from softmmp_torch.data.streaming import Stream, draw_sample
from softmmp_torch.features.encoder import as_tensor
from softmmp_torch.features.images.gradient import are_images
from softmmp_torch.features.layout import Layout, find_column, folded, is_position
from softmmp_torch.features.tables.encoder import BadCells, TableEncoder
from softmmp_torch.storage.checkpoint import Checkpoint
from softmmp_torch.storage.folders import Config
from softmmp_torch.training.estimator import Classifier

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Splits:
    train: Samples
    test: Samples | None
    digest: str
    """Changes when the training data does, so that a run cannot resume on other data."""
    stream: Stream | None = None
    """All the rows, where `train` is only a sample of them."""


def load_splits(config: Config, reader: RunReader) -> Splits:
    """The samples that a config names, read as `reader` does."""
    data = config["data"]
    if data.get("path"):
        query = Query(in_colour=config["features"]["name"] == "pretrained", **reader.read_options)
        return _read_splits(data, query, reader)
    train, test = load_named(data["name"], Path(data["root"]), data["download"])
    train = _first_of_each_class(train, data["per_class"])
    return Splits(train, test, _digest(train, train.x))


def fit_on(model: Classifier, splits: Splits, data: Config, checkpoint: Checkpoint, **callbacks: Any) -> None:
    """Fit, and tell the encoder where the file kept its columns, for later files without a header."""
    train = splits.train
    if not (are_images(train.x) or getattr(model.features, "image_shape", None) or model.features.in_colour):
        model.set_params(features=_table_encoder(train, data))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Left out", DataWarning)  # `_survey` has told.
        options = {"groups": train.groups, "resume": checkpoint, "stream": splits.stream, **callbacks}
        model.fit(train.x, train.y, train.weights, **options)
    model.read_options_ = dict(checkpoint.reader.read_options)
    if train.layout and model.encoder_.layout_:
        model.encoder_.layout_ = replace(train.layout, unused=model.encoder_.layout_.unused)


def _read_splits(data: Config, query: Query, reader: RunReader) -> Splits:
    path, most = Path(data["path"]), data.get("max_rows")
    labelled = replace(query, label=data["label"], ignore=data["ignore"], groups=data.get("groups"))
    shards = reader.shards(path, labelled)
    if not (shards and most and shards.count_rows(most) > most):
        return _split(reader.read(path, labelled, shards), data, query, reader)

    sample = draw_sample(shards, most // 2)
    message = "%s has %s rows. Only the network map sees them all; all else works on a sample of %s."
    log.info(message, path, f"{sample.rows:,}", f"{len(sample.samples):,}")
    splits = _split(sample.samples, data, query, reader)
    own = None if data["test_path"] else splits.test
    # The test must have the classes at their real shares.
    test = own[pd.Index(own.names).isin(sample.samples.names[sample.is_uniform])] if own else splits.test
    test = replace(test, weights=None) if own and test else test
    stream = None if data["per_class"] else Stream(shards, sample.rows, splits.train, own, Path(data["root"]))
    return Splits(splits.train, test, splits.digest + shards.digest(), stream)


def _split(train: Samples, data: Config, query: Query, reader: RunReader) -> Splits:
    test = None
    if train.layout and reader.typed_labels:
        train = replace(train, y=typed(np.asarray(train.y)))
    labels = check_classes(train, guessed=bool(train.layout and train.layout.width and data["label"] is None))
    if data["test_path"]:
        # For IDX data, --label is the training labels' file, which the test data must not get.
        label = None if holds_idx(Path(data["path"])) else data["label"]
        path, query = Path(data["test_path"]), replace(query, label=label, layout=train.layout)
        test = check_alike(train, reader.read(path, query, reader.shards(path, query)))
    numbers, features = _survey(train, test, data, reader)
    duplicates, rows = find_duplicates(features), replace(train, x=numbers)
    if count := len(duplicates) - 1 - duplicates.max():
        assurance = "Validation never tests on a copy of what it trained on."
        log.info("%d samples are duplicates of others. %s", count, assurance)
    fraction = data["test_fraction"]
    if test is None and (held := reader.choose_test(labels, duplicates, train.groups, fraction)).any():
        how = "evenly by class" if train.groups is None else "as whole groups"
        message = "No --test-data: holding out %d of the %d samples for testing, %s."
        log.info(message, held.sum(), len(train), how)
        train, test, rows = train[~held], train[held], rows[~held]
    train, rows = (_first_of_each_class(each, data["per_class"]) for each in (train, rows))
    return Splits(train, test, _digest(train, rows.x))


def _first_of_each_class(samples: Samples, count: int | None) -> Samples:
    y = pd.Series(samples.y)
    return samples[np.flatnonzero(y.groupby(y).cumcount() < count)] if count else samples


def _digest(samples: Samples, numbers: Any) -> str:
    digest = hashlib.sha256(np.asarray(samples.y).tobytes())
    for part in (
        map(Path.read_bytes, map(Path, numbers.paths)) if isinstance(numbers, ImageFiles) else [numbers]
    ):
        digest.update(part if isinstance(part, bytes) else np.ascontiguousarray(part).data)
    return digest.hexdigest()


def _survey(samples: Samples, test: Samples | None, data: Config, reader: RunReader) -> tuple[Any, Any]:
    """Say what a table's columns are taken for, and refuse bad cells before any training.

    Returns the samples with a table's cells parsed; and rows that are equal where a model would see the same
    input, whatever the IDs.
    """
    x = samples.x
    if isinstance(x, ImageFiles):
        digests = b"".join(hashlib.sha256(Path(path).read_bytes()).digest() for path in x.paths)
        return x, np.frombuffer(digests, np.uint64).reshape(len(x), -1)
    if not isinstance(x, pd.DataFrame):
        return x, x.reshape(len(x), -1)
    with warnings.catch_warnings(action="ignore", category=DataWarning):  # The summary tells.
        encoder = reader.detect_columns(_table_encoder(samples, data), x, samples.groups)
    if samples.layout:
        encoder.layout_ = replace(samples.layout, unused=encoder.layout_.unused)
    for line in encoder.summary():
        log.info("%s", line)

    def parse(part: Samples) -> np.ndarray:
        try:
            return encoder.parse(part.x)
        except BadCells as error:
            raise ValueError(
                f"{part.describe_fault(*min(error.faults.items()))} Mend it, or give the column to --numeric "
                "(such cells become gaps), --categorical or --ignore."
            ) from None

    numbers = parse(samples)
    if test is not None:
        parse(test)
    check_limit("values, each category's included", len(numbers) * encoder.width, MAX_VALUES)
    return numbers, encoder.module_(as_tensor(numbers)).numpy()


def _table_encoder(samples: Samples, data: Config) -> TableEncoder:
    """The encoder that the flags on columns ask for. Their positions count the file's columns."""
    layout = samples.layout or Layout.of(samples.x)

    def find(column: str) -> str | int:
        if not is_position(column) or folded(column) in map(folded, layout.names or ()):
            return column
        position = find_column(column, None, layout.width or len(layout.positions))
        if position not in layout.positions:
            raise ValueError(f"Column {column} is not among the features.")
        return layout.positions.index(position)

    columns = {kind: list(map(find, data.get(kind, ()))) for kind in ("categorical", "numeric", "text")}
    cache = str(Path(data["root"], "embeddings")) if (model := data.get("text_model")) else None
    return TableEncoder(**columns, text_model=model, decimal=data.get("decimal"), cache=cache)
