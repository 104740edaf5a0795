"""The test split, and the checks of labelled samples that come before any training."""

import logging
from collections import deque
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy import ndarray

from softmmp_torch.checks import MAX_CLASSES, check_limit, listed
from softmmp_torch.data.folds import MAX_BALANCED_UNITS, hold_out, keep_every_class
from softmmp_torch.data.inputs import TrainingData
from softmmp_torch.data.leaks import join_units, recur_by_chance
from softmmp_torch.data.perturbation import perturb_dominant_subjects
from softmmp_torch.data.series import Series, find_series
from softmmp_torch.devices import seeded
from softmmp_torch.features.encoder import Encoder
from softmmp_torch.features.images.gradient import are_images
from softmmp_torch.features.tables.cells import MISSING
from softmmp_torch.features.tables.encoder import TableEncoder
from softmmp_torch.readers.images import ImageFiles
from softmmp_torch.readers.labels import look_alikes, match_labels, typed
from softmmp_torch.readers.reading import find_shards, read_as_written, with_unified_labels
from softmmp_torch.readers.samples import Query, Samples
from softmmp_torch.readers.shards import Shards

COMMON_SHARE = 0.1

log = logging.getLogger(__name__)


class Split(NamedTuple):
    """What a run has decided about the samples of `--data`."""

    left_out: ndarray
    """A mask of those that are not trained on: the test's own, or those that `--test-data` has."""
    is_series: bool


class RunReader:
    """How a run reads, splits and encodes its data. `storage` has the ways of earlier versions."""

    balanced_units: int | None = MAX_BALANCED_UNITS
    """How many groups are placed in the validation folds one by one. None is all."""

    def shards(self, paths: list[Path], query: Query) -> Shards | None:
        """The table's files, if `paths` are a table that could be streamed."""
        return find_shards(paths, query)

    def read(self, paths: list[Path], query: Query, shards: Shards | None) -> Samples:
        return read_as_written(paths, query, shards)

    def detect_columns(self, encoder: TableEncoder, X: Any, groups: Any) -> TableEncoder:
        return encoder.detect(X, groups)

    def fit_encoder(self, encoder: Encoder, X: Any, groups: Any) -> Encoder:
        if isinstance(encoder, TableEncoder) and type(encoder).fit is TableEncoder.fit:
            return self.detect_columns(encoder, X, groups).learn(X, groups)
        encoder.fit(X)  # A subclass's `fit` may return nothing.
        return encoder

    def respell(self, samples: Samples, n_files: int) -> Samples:
        """The samples of a table, with one spelling for each label, and numbers as numbers."""
        unified = with_unified_labels(samples)
        return replace(unified, y=typed(np.asarray(unified.y)))

    def find_test_rows(
        self, train: Samples, test: Samples, duplicates: ndarray, numbers: Any
    ) -> ndarray:
        """Which training samples are test samples too: the same line of one file, or an equal row.

        `duplicates` numbers the training samples and then the test's. `numbers` are the training
        samples.
        """
        of_train, of_test = np.split(duplicates, [len(train)])
        same_lines = pd.Index(train.names).isin(test.names)
        if recur_by_chance(of_train, of_test, numbers):
            return same_lines
        # A row that is a large part of the test recurs anywhere, so both sides keep their share of
        # it.
        in_test = np.bincount(of_test, minlength=duplicates.max() + 1)
        is_stray = (in_test > 0) & (in_test <= max(1, COMMON_SHARE * len(test)))
        return same_lines | is_stray[of_train]

    def find_series(self, x: Any, labels: ndarray, in_date_order: bool) -> Series | None:
        return find_series(x, labels, in_date_order)

    def prepare(self, examples: TrainingData, secret: int) -> TrainingData:
        """The samples as a fit may see them."""
        return perturb_dominant_subjects(examples, secret)

    def choose_test(
        self, labels: ndarray, duplicates: ndarray, groups: Any, fraction: float
    ) -> ndarray:
        """Which samples are held out. No common row and no large group may be most of them."""
        units = join_units(duplicates, groups)
        wanted = fraction * len(labels)
        large = np.bincount(units)[units] > max(1, wanted / 2)
        held = np.zeros(len(labels), bool)
        # So common a row is no stray copy. It will recur, so both sides get their share.
        if groups is None:
            units = np.where(large, len(labels) + np.arange(len(labels)), units)
        elif large.any() and (~large).sum() >= 2 * wanted:
            held[~large] = hold_out_for_testing(
                labels[~large], units[~large], wanted / (~large).sum()
            )
            return held
        return hold_out_for_testing(labels, units, fraction)


def end_of_series(series: Series, labels: ndarray, duplicates: ndarray, fraction: float) -> ndarray:
    """A mask of the last rows, which the model meets as it will meet later ones."""
    is_late = series.unit_times(duplicates) >= 1 - fraction
    return keep_every_class(np.where(is_late, 1, -1), labels, duplicates) > 0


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
    return replace(test, y=match_labels(np.asarray(test.y), np.unique(np.asarray(train.y))))
