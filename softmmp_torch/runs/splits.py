"""A run's data, as training and test samples."""

import hashlib
import logging
from collections import deque
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from softmmp_torch.checks import listed
from softmmp_torch.data.images import ImageFiles
from softmmp_torch.data.labels import look_alikes, match_labels, typed
from softmmp_torch.data.named import load_named
from softmmp_torch.data.reading import holds_idx, read_labelled
from softmmp_torch.data.samples import Query, ReadOptions, Samples
from softmmp_torch.data.shards import Shards, count_rows, table_files
from softmmp_torch.devices import seeded
from softmmp_torch.features.images.gradient import are_images
from softmmp_torch.features.tables.cells import GAPS
from softmmp_torch.folds import hold_out
from softmmp_torch.limits import MAX_CLASSES, check_limit
from softmmp_torch.runs.columns import Checkpoint, comparable, survey
from softmmp_torch.runs.sampling import draw_sample
from softmmp_torch.runs.streaming import Remainder
from softmmp_torch.storage import migrations
from softmmp_torch.training.leaks import find_duplicates, join_units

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
    labels = _check_classes(
        train, guessed=bool(train.layout and train.layout.width and data["label"] is None)
    )
    test = None
    if data["test_path"]:
        # For IDX data, --label is the training labels' file, which the test data must not get.
        label = None if holds_idx(Path(data["path"])) else data["label"]
        test = read_labelled(Path(data["test_path"]), replace(query, label=label, layout=train.layout))
        test = _check_alike(train, test)
    fraction, duplicates = data["test_fraction"], find_duplicates(survey(train, test, data, resume))
    if count := len(duplicates) - 1 - duplicates.max():
        log.info(
            "%d samples are duplicates of others. Validation never tests on a copy of what it trained on.",
            count,
        )
    if test is not None:
        return Splits(train, test)
    held = _choose_test(labels, duplicates, train.groups, fraction, query.options)
    if not held.any():
        return Splits(train, None)
    how = "evenly by class" if train.groups is None else "as whole groups"
    log.info("No --test-data: holding out %d of the %d samples for testing, %s.", held.sum(), len(train), how)
    return Splits(train[~held], train[held])


def _choose_test(
    labels: np.ndarray, duplicates: np.ndarray, groups: Any, fraction: float, options: ReadOptions
) -> np.ndarray:
    """Which samples are held out. The same for every seed, so that runs can be compared."""
    numbers, wanted = np.arange(len(labels)), fraction * len(labels)
    units = join_units(duplicates, groups) if options.split_by_groups else numbers
    large = options.diverse_test & (np.bincount(units)[units] > max(1, wanted / 2))
    eligible = np.ones(len(labels), bool)
    if groups is None:  # So common a row is no stray copy. It will recur, so both sides get their share.
        units = np.where(large, len(labels) + numbers, units)
    elif large.any() and (~large).sum() >= 2 * wanted:
        eligible, fraction = ~large, wanted / (~large).sum()
    parts = hold_out(
        torch.from_numpy(labels[eligible]),
        fraction,
        int(fraction > 0),
        seeded(0, "test"),
        torch.from_numpy(np.unique(units[eligible], return_inverse=True)[1]),
    )
    return np.isin(numbers, numbers[eligible][parts.numpy() > 0])


def _check_classes(train: Samples, guessed: bool) -> np.ndarray:
    """Each sample's class number, if the labels look like labels."""
    classes, labels, sizes = np.unique(np.asarray(train.y), return_inverse=True, return_counts=True)
    check_limit("classes (does --label name the right column?)", len(classes), MAX_CLASSES)
    if guessed and len(classes) > max(10, len(train) / 2):
        raise ValueError(
            f"The column taken for the label has {len(classes)} values in {len(train)} rows, so it is "
            "probably a feature. Name the label with --label."
        )
    names = classes.astype(str).tolist()
    if len(lonely := classes[sizes == 1]):
        log.warning("These classes have one sample each: %s", listed(lonely.tolist()))
    if alike := look_alikes(names):
        log.warning(
            "These labels look alike, but count as different classes: %s", ", ".join(map(ascii, alike[:10]))
        )
    if marks := sorted(GAPS.intersection(names)):
        log.warning("These labels count as classes. If they mark gaps, empty those cells: %s", listed(marks))
    return labels


def _check_alike(train: Samples, test: Samples) -> Samples:
    """Find out before the training, not after it, that the test data is of another kind."""
    trained_on, tested_on = (
        "images" if are_images(samples.x) else f"rows of {samples.x.shape[1]} features"
        for samples in (train, test)
    )
    if trained_on != tested_on:
        raise ValueError(f"The training data has {trained_on}, but the test data has {tested_on}.")
    if isinstance(test.x, ImageFiles):
        deque(test.x, maxlen=0)  # Reads every image.
    return replace(test, y=match_labels(np.asarray(test.y), np.unique(np.asarray(train.y))))


def fingerprint(samples: Samples) -> str:
    """Changes when the samples do, so that a run cannot resume on other data."""
    digest, x = hashlib.sha256(np.asarray(samples.y).tobytes()), samples.x
    if isinstance(x, ImageFiles):
        for path in x.paths:
            digest.update(Path(path).read_bytes())
        return digest.hexdigest()
    if isinstance(x, pd.DataFrame):
        x = comparable(x)
    digest.update(np.ascontiguousarray(x).data)
    return digest.hexdigest()
