"""The test split, and the checks of labelled samples that come before any training."""

import hashlib
import logging
from collections import deque
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from softmmp_torch.checks import MAX_CLASSES, check_limit, listed
from softmmp_torch.data.folds import hold_out
from softmmp_torch.data.images import ImageFiles
from softmmp_torch.data.labels import look_alikes, match_labels
from softmmp_torch.data.leaks import join_units
from softmmp_torch.data.samples import ReadOptions, Samples
from softmmp_torch.devices import seeded
from softmmp_torch.features.images.gradient import are_images
from softmmp_torch.features.tables.cells import GAPS
from softmmp_torch.features.tables.column import Table
from softmmp_torch.features.tables.number import Number, holds_numbers

log = logging.getLogger(__name__)


def choose_test(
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


def check_classes(train: Samples, guessed: bool) -> np.ndarray:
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


def check_alike(train: Samples, test: Samples) -> Samples:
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


def comparable(table: pd.DataFrame) -> np.ndarray:
    """A table of numbers as those numbers, and any other as a hash of each row."""
    whole = Table()
    columns = [whole.add("", cells) for _, cells in table.items()]
    with suppress(ValueError):
        if all(column.plain is not None or holds_numbers(column) for column in columns):
            return np.column_stack([Number.fit(column).parse(column)[0] for column in columns])
    return pd.util.hash_pandas_object(table.astype(str), index=False).to_numpy()
