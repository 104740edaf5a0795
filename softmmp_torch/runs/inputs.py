"""A run's data: its training and test samples, and the encoder that its flags on columns ask for."""

import hashlib
import logging
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from softmmp_torch.checks import DataWarning
from softmmp_torch.data.images import ImageFiles
from softmmp_torch.data.labels import typed
from softmmp_torch.data.leaks import find_duplicates
from softmmp_torch.data.named import load_named
from softmmp_torch.data.reading import holds_idx, read_labelled
from softmmp_torch.data.samples import Query, ReadOptions, Samples
from softmmp_torch.data.sampling import draw_sample
from softmmp_torch.data.shards import Shards, count_rows, table_files
from softmmp_torch.data.splits import check_alike, check_classes, choose_test
from softmmp_torch.data.streaming import Remainder
from softmmp_torch.features.images.gradient import are_images
from softmmp_torch.features.layout import Layout, find_column, folded, is_position
from softmmp_torch.features.tables.encoder import BadCells, TableEncoder
from softmmp_torch.reports.evaluation import name_cell
from softmmp_torch.storage import migrations
from softmmp_torch.training.estimator import Classifier

Checkpoint = dict[str, Tensor] | None

log = logging.getLogger(__name__)


class Splits(NamedTuple):
    train: Samples
    test: Samples | None
    remainder: Remainder | None = None
    """Where the training samples are only a sample."""


def load_splits(config: dict[str, Any], resume: Checkpoint = None) -> Splits:
    """The samples that a config names, read as they were when the run began."""
    data, options = config["data"], ReadOptions(**migrations.read_options(resume))
    query = Query(in_colour=config["features"]["name"] == "pretrained", options=options)
    if data.get("path"):
        splits = _read_splits(data, query, resume)
    else:
        splits = Splits(*load_named(data["name"], Path(data["root"]), data["download"]))
    if most := data["per_class"]:
        y = np.asarray(splits.train.y)
        firsts = np.concatenate([np.flatnonzero(y == label)[:most] for label in np.unique(y)])
        return Splits(splits.train[np.sort(firsts)], splits.test)
    return splits


def _read_splits(data: dict[str, Any], query: Query, resume: Checkpoint) -> Splits:
    path, most = Path(data["path"]), data.get("max_rows")
    labelled = replace(query, label=data["label"], ignore=data["ignore"], groups=data.get("groups"))
    files = table_files(path) if most else []
    if not (most and count_rows(files, most) > most):
        return _split(read_labelled(path, labelled), data, query, resume)

    sample = draw_sample(shards := Shards(files, labelled), most // 2)
    rows = int(sample.counts.sum())
    log.info(
        "%s has %s rows. Only the network map sees them all; all else works on a sample of %s.",
        path,
        f"{rows:,}",
        f"{len(sample.samples):,}",
    )
    train, held, _ = _split(sample.samples, data, query, resume)
    own = None if data["test_path"] else held
    # The test must have the classes at their real shares.
    test = own[pd.Index(own.names).isin(sample.samples.names[sample.is_uniform])] if own else held
    return Splits(train, test, Remainder(shards, rows, train, own, Path(data["root"])))


def _split(train: Samples, data: dict[str, Any], query: Query, resume: Checkpoint) -> Splits:
    if train.layout and query.options.typed_labels:
        train = replace(train, y=typed(np.asarray(train.y)))
    labels = check_classes(train, guessed=bool(train.layout and train.layout.width and data["label"] is None))
    test = None
    if data["test_path"]:
        # For IDX data, --label is the training labels' file, which the test data must not get.
        label = None if holds_idx(Path(data["path"])) else data["label"]
        test = read_labelled(Path(data["test_path"]), replace(query, label=label, layout=train.layout))
        test = check_alike(train, test)
    fraction, duplicates = data["test_fraction"], find_duplicates(survey(train, test, data, resume))
    if count := len(duplicates) - 1 - duplicates.max():
        log.info(
            "%d samples are duplicates of others. Validation never tests on a copy of what it trained on.",
            count,
        )
    if test is not None:
        return Splits(train, test)
    held = choose_test(labels, duplicates, train.groups, fraction, query.options)
    if not held.any():
        return Splits(train, None)
    how = "evenly by class" if train.groups is None else "as whole groups"
    log.info("No --test-data: holding out %d of the %d samples for testing, %s.", held.sum(), len(train), how)
    return Splits(train[~held], train[held])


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
