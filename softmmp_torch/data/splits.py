"""The test split, and the checks of labelled samples that come before any training."""

import logging
from collections import deque
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy import ndarray

from softmmp_torch.checks import MAX_CLASSES, check_limit, listed
from softmmp_torch.data.duplicates import (
    exceeds_chance,
    find_twins,
    highest_recurrence,
    is_discrete,
    number_rows,
)
from softmmp_torch.data.folds import hold_out
from softmmp_torch.data.leaks import join_units
from softmmp_torch.data.relations import Relations
from softmmp_torch.data.series import cut_into_blocks
from softmmp_torch.devices import seeded
from softmmp_torch.features.images.gradient import are_images
from softmmp_torch.features.tables.cells import MISSING
from softmmp_torch.readers.images import ImageFiles
from softmmp_torch.readers.labels import look_alikes, match_labels
from softmmp_torch.readers.reading import without_missing_labels
from softmmp_torch.readers.samples import Samples

COMMON_SHARE = 0.1
"""A row that is more of the test data than this recurs anywhere, so its twins are no copies."""

log = logging.getLogger(__name__)


class Split(NamedTuple):
    """What a run has decided about the samples of `--data`."""

    left_out: ndarray
    """A mask of those that are not trained on: the test's own, or those that `--test-data` has."""
    is_interpolated: ndarray
    """A mask of the rows from oversampling, which are neither trained nor tested on."""


def choose_test(labels: ndarray, relations: Relations, groups: Any, fraction: float) -> ndarray:
    """Mark the samples to test on. No common row and no large group may be most of them."""
    duplicates = relations.twins.copies
    if relations.series:
        return hold_out_for_testing(labels, cut_into_blocks(labels, duplicates), fraction)
    return hold_out_small_units(labels, duplicates, groups, fraction)


def hold_out_small_units(
    labels: ndarray, duplicates: ndarray, groups: Any, fraction: float
) -> ndarray:
    units = join_units(duplicates, groups)
    wanted = fraction * len(labels)
    large = np.bincount(units)[units] > max(1, wanted / 2)
    held = np.zeros(len(labels), bool)
    # So common a row is no stray copy. It will recur, so both sides get their share.
    if groups is None:
        units = np.where(large, len(labels) + np.arange(len(labels)), units)
    elif large.any() and (~large).sum() >= 2 * wanted:
        held[~large] = hold_out_for_testing(labels[~large], units[~large], wanted / (~large).sum())
        return held
    return hold_out_for_testing(labels, units, fraction)


def find_test_rows(train: ndarray, labels: ndarray, test: ndarray, is_table: bool) -> ndarray:
    """Mark the training rows that are test rows too. Both are `[rows, columns]`.

    Where rows can agree by chance, more of them must match than chance explains.
    """
    of_train, of_test = np.split(number_rows(np.concatenate([train, test])), [len(train)])
    twins = find_twins(train, labels)
    if twins.by_chance or (is_table and is_discrete(train)):
        chance = highest_recurrence(max(twins.recurrence, 1 / len(train)), len(train))
        if not exceeds_chance(np.isin(of_test, of_train), of_test, chance):
            return np.zeros(len(train), bool)
    in_test = np.bincount(of_test, minlength=len(train) + len(test))[of_train]
    one_for_each = pd.Series(of_train).groupby(of_train).cumcount().to_numpy() < in_test
    if twins.by_chance:
        return one_for_each
    return one_for_each | ((in_test > 0) & (in_test <= COMMON_SHARE * len(test)))


def hold_out_for_testing(labels: ndarray, units: ndarray, fraction: float) -> ndarray:
    """A mask that is the same for every seed, so that runs can be compared."""
    numbers = torch.from_numpy(np.unique(units, return_inverse=True)[1])
    parts = hold_out(
        torch.from_numpy(labels), fraction, int(fraction > 0), seeded(0, "test"), numbers
    )
    return parts.numpy() > 0


def check_classes(train: Samples, guessed: bool) -> ndarray:
    """Each sample's class number, if the labels look like labels."""
    classes, labels, sizes = np.unique(np.asarray(train.y), return_inverse=True, return_counts=True)
    check_limit("classes (does --label name the right column?)", len(classes), MAX_CLASSES)
    if guessed and len(classes) > max(10, len(train) / 2):
        raise ValueError(
            f"The column taken for the label has {len(classes)} values in {len(train)} rows, "
            "so it is "
            "probably a feature. Name the label with --label."
        )
    names = classes.astype(str).tolist()
    if len(lonely := classes[sizes == 1]):
        log.warning("These classes have one sample each: %s", listed(lonely.tolist()))
    if alike := look_alikes(names):
        spelled = ", ".join(map(ascii, alike[:10]))
        log.warning("These labels look alike, but count as different classes: %s", spelled)
    if marks := sorted(MISSING.intersection(names)):
        log.warning(
            "These labels count as classes. If they mark missing values, empty those cells: %s",
            listed(marks),
        )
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
    classes = np.unique(np.asarray(train.y))
    test = without_missing_labels(test, classes)
    return replace(test, y=match_labels(np.asarray(test.y), classes))
