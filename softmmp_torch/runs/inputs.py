"""A run's data: its training and test samples, and the encoder that its flags on columns ask
for."""

import logging
import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from softmmp_torch.checks import DataWarning
from softmmp_torch.data.interpolation import with_weight_of
from softmmp_torch.data.relations import Relations
from softmmp_torch.data.splits import Split, check_alike, check_classes, choose_test, find_test_rows
from softmmp_torch.data.streaming import Stream, draw_sample
from softmmp_torch.data.survey import Survey, take_survey
from softmmp_torch.estimator.classifier import Classifier
from softmmp_torch.features import is_backbone
from softmmp_torch.features.encoder import Encoder
from softmmp_torch.features.images.gradient import GradientFeatures, are_images
from softmmp_torch.features.images.pretrained import PretrainedFeatures
from softmmp_torch.features.layout import Layout, find_column, folded, is_position
from softmmp_torch.features.own import FrozenModule, WrappedTransformer
from softmmp_torch.features.tables.cells import value_keys
from softmmp_torch.features.tables.encoder import TableEncoder
from softmmp_torch.own_code import repeatably
from softmmp_torch.readers.named import load_named
from softmmp_torch.readers.reading import holds_idx
from softmmp_torch.readers.samples import Query, Samples
from softmmp_torch.runs.targets import OF_THE_RUN, custom_samples, is_custom
from softmmp_torch.storage.checkpoint import Checkpoint
from softmmp_torch.storage.folders import Config
from softmmp_torch.storage.reading import Reader

TEST_FRACTION, STREAMED_ROWS = 0.2, 100_000
"""The defaults of `data.test_fraction` and `data.max_rows`."""
STREAMING = "%s has %s rows. Only the network map sees them all; all else works on a sample of %s."

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Splits:
    train: Samples
    test: Samples | None
    stream: Stream | None = None
    """All the rows, where `train` is only a sample of them."""
    columns: TableEncoder | None = None
    """A table's columns, if this run has decided their kinds and not an earlier one."""


def load_splits(config: Config, features: Any, checkpoint: Checkpoint) -> Splits:
    """The samples that a config names, split as the checkpoint has them or else anew."""
    data = config["data"]
    if is_custom(data):
        return _custom_splits(data, checkpoint)
    _tell_of_idle_settings(data)
    if is_custom(config["features"]):
        _refuse_idle_flags(data, features)
    has_network = is_custom(config["model"])
    if has_network or is_custom(config["features"]):
        if data.get("path") and data.get("max_rows") not in (None, STREAMED_ROWS):
            log.warning("data.max_rows has no effect: a table is not streamed to your own code.")
        data = data | {"max_rows": None}
    if data.get("path"):
        in_colour = has_network or is_backbone(features) or getattr(features, "in_colour", False)
        return _read_splits(data, Query(in_colour=in_colour), checkpoint)
    train, test = load_named(data["name"], Path(data["root"]), data["download"])
    if data["per_class"]:
        train = train[_first_of_each_class(train.y, data["per_class"])]
    return Splits(train, test)


def _refuse_idle_flags(data: Config, features: Any) -> None:
    """Refuse the flags on columns that the user's own features would not heed."""
    of_encoder = "categorical", "numeric", "text", "decimal"
    for key in ("text_model", *(of_encoder if isinstance(features, TableEncoder) else ())):
        if data.get(key):
            raise ValueError(f"--{key.replace('_', '-')} cannot apply to these custom features.")


def _custom_splits(data: Config, checkpoint: Checkpoint) -> Splits:
    samples, test = custom_samples(data)
    labels = check_classes(samples, guessed=False)
    test = test and check_alike(samples, test)
    data = _of_the_run(data)
    _tell_of_idle_settings(data | {"test_path": test is not None})
    return _split_train_test(samples, labels, test, data, checkpoint)


def _of_the_run(data: Config) -> Config:
    """`data` without a target's keywords, which may have the names of ours."""
    return {key: data.get(key) for key in OF_THE_RUN} if is_custom(data) else data


def fit_on(
    model: Classifier, splits: Splits, config: Config, checkpoint: Checkpoint, **callbacks: Any
) -> None:
    """Fit, and tell the encoder where the file kept its columns, for later files without a
    header."""
    train = splits.train
    model.set_params(features=_features_for(train, model.features, config))
    with warnings.catch_warnings(), repeatably():  # A transformer of the user's may draw.
        warnings.filterwarnings("ignore", "Left out", DataWarning)  # The summary has told.
        if splits.columns is not None and _are_alike(model.features, splits.columns):
            checkpoint.record_encoder(splits.columns.narrow(train.x, train.groups))
        options = {
            "groups": train.groups,
            "resume": checkpoint,
            "stream": splits.stream,
            **callbacks,
        }
        model.fit(train.x, train.y, train.weights, **options)
    if train.layout and model.encoder_.layout_:
        model.encoder_.layout_ = replace(train.layout, unused=model.encoder_.layout_.unused)


def _are_alike(features: Any, columns: TableEncoder) -> bool:
    """Tell whether the model's features are the very encoder that the run has surveyed with."""
    return type(features) is TableEncoder and features.get_params() == columns.get_params()


def _features_for(train: Samples, features: Any, config: Config) -> Any:
    """The config's `features`, unless the data is a table that needs its columns decided."""
    if are_images(train.x) or getattr(features, "image_shape", None):
        return features
    if isinstance(features, PretrainedFeatures | TableEncoder):
        return features
    columns = _table_encoder(train, _of_the_run(config["data"]))
    if not is_custom(config["features"]):
        _tell_of_image_settings(features)
        return columns
    if is_custom(config["data"]) and not isinstance(train.x, pd.DataFrame):  # It holds numbers.
        return features
    return (FrozenModule if is_backbone(features) else WrappedTransformer)(features, columns)


def _tell_of_image_settings(encoder: Encoder) -> None:
    usual = GradientFeatures().get_params()
    changed = [
        f"features.{name}"
        for name, value in encoder.get_params().items()
        if value != usual.get(name)
    ]
    for setting in changed if isinstance(encoder, GradientFeatures) else []:
        log.warning("%s has no effect: it is for images, and this data is a table.", setting)


def _tell_of_idle_settings(data: Config) -> None:
    """Warn of a setting that was changed for data which it cannot apply to."""
    is_from_files = bool(data.get("path"))
    if data["test_fraction"] != TEST_FRACTION and data.get("test_path", True):
        log.warning("data.test_fraction has no effect: this data has test samples of its own.")
    if data.get("max_rows") not in (None, STREAMED_ROWS) and not is_from_files:
        log.warning(
            "data.max_rows has no effect: only a table of your own is streamed. See data.per_class."
        )


def _paths(named: str | list[str]) -> list[Path]:
    """The paths of a config, which names one as it is and several as a list."""
    return [Path(named)] if isinstance(named, str) else list(map(Path, named))


def _read_splits(data: Config, query: Query, checkpoint: Checkpoint) -> Splits:
    """Read the table or the images, or a sample of a table that has more than `max_rows`."""
    paths = _paths(data["path"])
    max_rows = data.get("max_rows")
    labelled = replace(query, label=data["label"], ignore=data["ignore"], groups=data.get("groups"))
    shards = checkpoint.reader.shards(paths, labelled)
    n_files = len(shards.stamps) if shards else 1
    if not (shards and max_rows and shards.count_rows(max_rows) > max_rows):
        samples = checkpoint.reader.read(paths, labelled, shards)
        return _split(samples, n_files, data, query, checkpoint)

    checkpoint.check_facts({"stream": shards.digest()})
    sample = draw_sample(shards, max_rows // 2)
    name = " and ".join(map(str, paths))
    log.info(STREAMING, name, f"{sample.rows:,}", f"{len(sample.samples):,}")
    splits = _split(sample.samples, n_files, data, query, checkpoint)
    test = splits.test
    if test and not data["test_path"]:  # The test must have the classes at their real shares.
        test = test[pd.Index(test.names).isin(sample.samples.names[sample.is_uniform])]
        test = replace(test, weights=None)
    stream = None
    if not data["per_class"]:
        stream = Stream(
            shards,
            sample.rows,
            splits.train,
            splits.test,
            scratch=Path(data["root"]),
            tests_elsewhere=bool(data["test_path"]),
        )
    return replace(splits, test=test, stream=stream)


def _split(
    samples: Samples, n_files: int, data: Config, query: Query, checkpoint: Checkpoint
) -> Splits:
    if samples.layout:
        samples = checkpoint.reader.respell(samples, n_files)
    is_guessed = bool(samples.layout and samples.layout.width and data["label"] is None)
    labels = check_classes(samples, is_guessed)
    test = _read_test(samples, data, query, checkpoint.reader) if data["test_path"] else None
    return _split_train_test(samples, labels, test, data, checkpoint)


def _split_train_test(
    samples: Samples, labels: np.ndarray, test: Samples | None, data: Config, checkpoint: Checkpoint
) -> Splits:
    """Part the training samples from the test's, which are some of them if `test` is None."""
    checkpoint.check_facts({"the count of separate test samples": str(len(test or ()))})
    columns = _table_encoder(samples, data) if isinstance(samples.x, pd.DataFrame) else None
    fraction = data["test_fraction"] if test is None else 0
    if split := checkpoint.restore_split(samples, labels, columns, fraction):
        return _apply(split, samples, labels, test, data["per_class"])

    if columns is not None:
        _detect_columns(columns, samples)
    survey = take_survey(samples, labels, test, columns)
    _tell_of_copies(survey.relations)
    if test is None:
        left_out = _choose_test(samples, labels, survey.relations, fraction)
    else:
        left_out = _in_test_data(samples, labels, test, survey)
    split = Split(left_out, survey.relations.is_interpolated)
    checkpoint.record_split(split)
    checkpoint.record_relations(survey.relations[_trained_rows(split, labels, data["per_class"])])
    return replace(_apply(split, samples, labels, test, data["per_class"]), columns=columns)


def _apply(
    split: Split, samples: Samples, labels: np.ndarray, test: Samples | None, per_class: int | None
) -> Splits:
    if test is None and split.left_out.any():
        test = samples[split.left_out]
    if split.is_interpolated.any():
        weights = np.ones(len(samples)) if samples.weights is None else samples.weights
        is_dropped = split.left_out | split.is_interpolated
        samples = replace(samples, weights=with_weight_of(is_dropped, labels, weights))
    rows = _trained_rows(split, labels, per_class)
    return Splits(samples[rows] if len(rows) < len(samples) else samples, test)


def _trained_rows(split: Split, labels: np.ndarray, per_class: int | None) -> np.ndarray:
    rows = np.flatnonzero(~(split.left_out | split.is_interpolated))
    return rows[_first_of_each_class(labels[rows], per_class)]


def _first_of_each_class(y: Any, count: int | None) -> np.ndarray:
    labels = pd.Series(y)
    return np.flatnonzero(labels.groupby(labels).cumcount() < (count or len(labels)))


def _detect_columns(columns: TableEncoder, samples: Samples) -> None:
    """Decide what a table's columns are, and say so."""
    with warnings.catch_warnings(action="ignore", category=DataWarning):  # The summary tells.
        columns.detect(samples.x, samples.groups)
    if samples.layout:
        columns.layout_ = replace(samples.layout, unused=columns.layout_.unused)
    for line in columns.summary():
        log.info("%s", line)


def _tell_of_copies(relations: Relations) -> None:
    copies = relations.twins.copies
    if count := len(copies) - 1 - copies.max():
        assurance = "Validation never tests on a copy of what it trained on."
        log.info("%d samples are duplicates of others. %s", count, assurance)


def _read_test(train: Samples, data: Config, query: Query, reader: Reader) -> Samples:
    # For IDX data, --label is the training labels' file, which the test data must not get.
    label = None if holds_idx(_paths(data["path"])[0]) else data["label"]
    paths = _paths(data["test_path"])
    query = replace(query, label=label, layout=train.layout)

    def read(query: Query) -> Samples:
        return check_alike(train, reader.read(paths, query, reader.shards(paths, query)))

    if train.groups is not None:
        with suppress(ValueError):  # The test data need not name its groups.
            test = read(replace(query, groups=data["groups"]))
            _tell_of_shared_groups(train, test)
            return test
    return read(query)


def _tell_of_shared_groups(train: Samples, test: Samples) -> None:
    is_known = pd.Index(value_keys(test.groups)).isin(value_keys(train.groups))
    if is_known.any():
        log.warning(
            "%d of the %d test samples are of groups that are trained on too. So the test error "
            "is of known groups, and only the validation error is of new ones.",
            is_known.sum(),
            len(test),
        )


def _in_test_data(train: Samples, labels: np.ndarray, test: Samples, survey: Survey) -> np.ndarray:
    """Mark the training samples that the test data has too, by their file's line or as equals."""
    assert survey.test_rows is not None
    overlap = pd.Index(train.names).isin(test.names)
    rest = np.flatnonzero(~overlap)
    if survey.rows.shape[1] == survey.test_rows.shape[1] and len(rest):
        is_table = not are_images(train.x)
        overlap[rest] = find_test_rows(survey.rows[rest], labels[rest], survey.test_rows, is_table)
    if overlap.all():
        raise ValueError(
            "Every training sample is in the test data too, so none is left to train on."
        )
    if overlap.any():
        log.warning(
            "%d of the %d samples are in --test-data too, and are not trained on.",
            overlap.sum(),
            len(train),
        )
    return overlap


def _choose_test(
    samples: Samples, labels: np.ndarray, relations: Relations, fraction: float
) -> np.ndarray:
    """Mark the samples to test on, and say how they were chosen."""
    real = np.flatnonzero(~relations.is_interpolated)
    groups = None if samples.groups is None else samples.groups[real]
    held = np.zeros(len(samples), bool)
    held[real] = choose_test(labels[real], relations[real], groups, fraction)
    how = "evenly by class" if groups is None else "as whole groups"
    if relations.series:
        how = "in blocks of neighbours"
    if held.any():
        message = "No --test-data: holding out %d of the %d samples for testing, %s."
        log.info(message, held.sum(), len(real), how)
    return held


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

    columns = {
        kind: list(map(find, data.get(kind, ()))) for kind in ("categorical", "numeric", "text")
    }
    cache = str(Path(data["root"], "embeddings")) if (model := data.get("text_model")) else None
    return TableEncoder(**columns, text_model=model, decimal=data.get("decimal"), cache=cache)
