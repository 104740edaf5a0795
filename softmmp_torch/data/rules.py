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

from softmmp_torch.data.duplicates import (
    exceeds_chance,
    find_twins,
    highest_recurrence,
    is_discrete,
    number_rows,
)
from softmmp_torch.data.folds import assign_folds
from softmmp_torch.data.inputs import TrainingData
from softmmp_torch.data.leaks import join_units
from softmmp_torch.data.perturbation import hide_lone_subjects
from softmmp_torch.data.series import find_series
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
        self, train: ndarray, labels: ndarray, test: ndarray, is_table: bool
    ) -> ndarray:
        """Mark the training rows that are test rows too. Both are `[rows, columns]`."""
        of_train, of_test = np.split(number_rows(np.concatenate([train, test])), [len(train)])
        twins = find_twins(train, labels)
        in_test = np.bincount(of_test, minlength=len(train) + len(test))[of_train]
        one_for_each = pd.Series(of_train).groupby(of_train).cumcount().to_numpy() < in_test
        if twins.by_chance or (is_table and is_discrete(train)):
            chance = highest_recurrence(max(twins.recurrence, 1 / len(train)), len(train))
            if not exceeds_chance(np.isin(of_test, of_train), of_test, chance):
                return np.zeros(len(train), bool)
        # A row that is a large part of the test recurs anywhere, so it is no copy.
        is_copy = (in_test > 0) & (in_test <= COMMON_SHARE * len(test)) & (not twins.by_chance)
        return one_for_each | is_copy

    def find_series(self, x: Any, labels: ndarray, in_date_order: bool) -> str | None:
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
        return hide_lone_subjects(examples, secret)

    def assign_folds(
        self, examples: TrainingData, fraction: float, generator: torch.Generator
    ) -> torch.Tensor:
        """The validation fold that holds each sample out, or -1."""
        return assign_folds(examples.labels, fraction, generator, examples.units, examples.blocks)
