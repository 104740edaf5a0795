"""The test split, and the checks of labelled samples that come before any training."""

import logging
from collections import deque
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray

from softmmp_torch.checks import MAX_CLASSES, check_limit, listed
from softmmp_torch.data.folds import hold_out
from softmmp_torch.devices import seeded
from softmmp_torch.features.images.gradient import are_images
from softmmp_torch.features.tables.cells import MISSING
from softmmp_torch.readers.images import ImageFiles
from softmmp_torch.readers.labels import look_alikes, match_labels
from softmmp_torch.readers.reading import without_missing_labels
from softmmp_torch.readers.samples import Samples

log = logging.getLogger(__name__)


class Split(NamedTuple):
    """What a run has decided about the samples of `--data`."""

    left_out: ndarray
    """A mask of those that are not trained on: the test's own, or those that `--test-data` has."""
    is_series: bool
    is_interpolated: ndarray
    """A mask of the rows from oversampling, which are neither trained nor tested on."""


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
            "These labels count as classes. If they mark gaps, empty those cells: %s", listed(marks)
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
