"""The rules by which data is read, split, encoded and hidden.

They are methods of one class, because a fit must keep the rules that it began with. `storage` has
a subclass for each earlier format version, and a checkpoint gives the one that applies.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy import ndarray

from softmmp_torch.data.folds import assign_folds
from softmmp_torch.data.inputs import TrainingData
from softmmp_torch.data.leaks import join_units, recur_by_chance
from softmmp_torch.data.perturbation import perturb_dominant_subjects
from softmmp_torch.data.series import Series, find_series
from softmmp_torch.data.splits import hold_out_for_testing
from softmmp_torch.features.encoder import Encoder
from softmmp_torch.features.tables.encoder import TableEncoder
from softmmp_torch.readers.labels import typed
from softmmp_torch.readers.reading import find_shards, read_as_written, with_unified_labels
from softmmp_torch.readers.samples import Query, Samples
from softmmp_torch.readers.shards import Shards

COMMON_SHARE = 0.1


class DataRules:
    """Today's rules: first those of a run, and then those of a fit."""

    def shards(self, paths: list[Path], query: Query) -> Shards | None:
        """The table's files, if `paths` are a table that could be streamed."""
        return find_shards(paths, query)

    def read(self, paths: list[Path], query: Query, shards: Shards | None) -> Samples:
        return read_as_written(paths, query, shards)

    def detect_columns(self, encoder: TableEncoder, X: Any, groups: Any) -> TableEncoder:
        return encoder.detect(X, groups)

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

    def fit_encoder(self, encoder: Encoder, X: Any, groups: Any) -> Encoder:
        if isinstance(encoder, TableEncoder) and type(encoder).fit is TableEncoder.fit:
            return self.detect_columns(encoder, X, groups).learn(X, groups)
        encoder.fit(X)  # A subclass's `fit` may return nothing.
        return encoder

    def hide_rows(self, examples: TrainingData, secret: int) -> TrainingData:
        """The samples with noise on those that the model would otherwise give away."""
        return perturb_dominant_subjects(examples, secret)

    def assign_folds(
        self, examples: TrainingData, fraction: float, generator: torch.Generator
    ) -> torch.Tensor:
        """The validation fold that holds each sample out, or -1."""
        return assign_folds(examples.labels, fraction, generator, examples.units, examples.series)
