"""Turn what users pass to `fit` into checked tensors, within stated limits."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.utils import _safe_indexing, check_array, column_or_1d, indexable
from sklearn.utils.multiclass import check_classification_targets
from torch import Tensor

from softmmp_torch.checks import (
    MAX_CLASSES,
    MAX_COLUMNS,
    MAX_PAIRS,
    MAX_VALUES,
    MIN_SUBJECTS,
    check_limit,
    check_number,
    listed,
    warn,
)
from softmmp_torch.data import leaks
from softmmp_torch.data.duplicates import find_twins
from softmmp_torch.data.folds import stratified_order
from softmmp_torch.data.interpolation import INTERPOLATED, find_interpolated, with_weight_of
from softmmp_torch.data.microaggregation import is_first, pair_numbers
from softmmp_torch.data.series import cut_into_blocks, find_series
from softmmp_torch.devices import make_generator
from softmmp_torch.features.encoder import Encoder, Role, as_numpy
from softmmp_torch.features.sparse import SparseFeatures, select
from softmmp_torch.features.tables.cells import value_key
from softmmp_torch.features.tables.encoder import TableEncoder
from softmmp_torch.features.tables.frames import number_groups
from softmmp_torch.nn.tiling import BLOCK_ROWS, part_size
from softmmp_torch.readers.labels import class_number, warn_of_missing_marks, with_one_accent_form

MIN_LEAK_ROWS, MAX_LEAK_ROWS, MAX_LEAK_VALUES = 100, 20_000, 2**20
"""The search for a column that gives the label away looks at this much of a table."""


@dataclass(frozen=True)
class TrainingData:
    """The samples that count: those of a weight above zero."""

    features: Any
    """`[augmentations, samples, columns]`: the samples, then their distorted copies. It may be
    `SparseFeatures`, so read it a bounded part at a time."""
    classes: np.ndarray
    labels: Tensor
    weights: Tensor
    duplicates: Tensor
    """A number that the copies of one observation share."""
    recurrence: float
    """The share of fresh samples that would equal one of these."""
    units: Tensor
    """A number shared by samples that stay on one side of every split: duplicates, and a
    group's."""
    groups: Tensor | None
    """The user's own, as numbers."""
    rows: Tensor
    """Each sample's position in the user's `X`, on the CPU."""
    fresh_features: Any = None
    """`[samples, columns]`: each sample's features without noise, and had the encoder not learned
    from it. None if those are its `features`."""
    sources: list[str] | None = None
    """In a table, the user's column that each feature comes from."""
    roles: Tensor = field(default_factory=Tensor)
    """`[columns]`: each feature's `Role`."""
    keys: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))
    """`[samples]`: their `Encoder.row_keys`."""
    series: str | None = None
    """What shows that the samples may depend on their neighbours, if they have no `groups`."""

    @cached_property
    def blocks(self) -> Tensor | None:
        """In a series, each sample's block of neighbours."""
        if self.series is None:
            return None
        blocks = cut_into_blocks(self.labels.cpu().numpy(), self.duplicates.cpu().numpy())
        return torch.from_numpy(blocks).to(self.labels.device)

    @property
    def as_fresh(self) -> Any:
        """The samples as fresh ones like them would look. Every promise rests on this."""
        return self.features[0] if self.fresh_features is None else self.fresh_features

    def fresh_blocks(self, is_chosen: Tensor) -> Iterator[Tensor]:
        """The chosen samples `as_fresh`, `BLOCK_ROWS` at a time."""
        return (self.as_fresh[rows] for rows in is_chosen.nonzero()[:, 0].split(BLOCK_ROWS))

    @cached_property
    def subjects(self) -> Tensor:
        """A number shared by the samples of one person or thing: a group's, or a row's copies.

        Fewer than `MIN_SUBJECTS` groups in all are sites or sources, which cannot be hidden.
        """
        if self.groups is not None:
            names, numbers = self.groups.unique(return_inverse=True)
            if len(names) >= MIN_SUBJECTS:
                return numbers
        return self.duplicates

    @cached_property
    def class_sizes(self) -> Tensor:
        """`[classes]` on the CPU: each class's weight, in units of the average sample."""
        weights = self.weights.cpu().double()
        return self.labels.cpu().bincount(weights / weights.mean(), minlength=len(self.classes))

    def sketches(self) -> dict[str, Tensor]:
        """What a resumed fit must find unchanged, besides the features."""
        unit_sizes = self.units.bincount()[self.units]
        return {"labels": self.labels, "weights": self.weights.log(), "units": unit_sizes}


def draw_seed(random_state: Any) -> int:
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31))
    check_number("random_state", random_state, integer=True, min=0, max=2**32 - 1, allow=[None])
    # Fresh entropy for None, rather than NumPy's global state.
    return int(np.random.default_rng().integers(2**31) if random_state is None else random_state)


def check_size(X: Any) -> None:
    """Refuse what is too large before anything is allocated for it."""
    if len(shape := list(getattr(X, "shape", ()))) == 2:
        check_limit("columns", shape[1], MAX_COLUMNS)
        check_limit("values", shape[0] * shape[1], MAX_VALUES)


def without_weightless(X: Any, groups: Any, sample_weight: Any, samples: int) -> tuple[Any, Any]:
    """`X` and `groups` without the samples of weight 0, from which no encoder may learn."""
    rows = np.flatnonzero(_read_weights(sample_weight, samples))
    if len(rows) == samples:
        return X, groups
    X, _ = indexable(X, np.arange(samples))
    numbers = number_groups(groups, samples)
    return _safe_indexing(X, rows), None if numbers is None else numbers[rows]


def read_examples(
    encoder: Encoder,
    X: Any,
    y: Any,
    sample_weight: Any,
    groups: Any,
    copies: int,
    generator: torch.Generator,
    device: torch.device,
) -> TrainingData:
    """Put the samples through the fitted `encoder`."""
    with_copies = " with the distorted copies" if encoder.distorts and copies else ""
    check_limit(f"values{with_copies}", encoder.values_needed(X, copies), MAX_VALUES)
    pairs = (1 + copies * encoder.distorts) * len(y) * len(pd.unique(y))
    check_limit(f"pairs of a sample and a class{with_copies}", pairs, MAX_PAIRS)

    features, left_out = encoder.encode_training(X, copies, generator, device)
    data = _training_data(features, y, sample_weight, groups)
    roles = data.labels.new_tensor(encoder.roles() or [Role.VALUE] * features.shape[2])
    data = replace(data, sources=encoder.sources(), roles=roles)
    data = replace(data, keys=encoder.row_keys(X)[data.rows.numpy()])
    if len(data.classes) < 2:
        raise ValueError(
            f"The data has only one class ({data.classes[0]}); training needs at least two."
        )
    if left_out is not None:
        data = replace(data, fresh_features=select(left_out, data.rows))
    _warn_of_unlabelled(data)
    if isinstance(encoder, TableEncoder):
        warn_of_missing_marks(data.classes)
        _warn_of_leaks(encoder, X, data)
    return with_series(data, encoder, X)


def read_fresh(
    features: Tensor, y: Any, weights: Any, groups: Any, classes: np.ndarray
) -> TrainingData:
    """Labelled samples for a fitted model, with its own classes and their numbers."""
    data = _training_data(features[None], read_labels(y), weights, groups)
    numbers = data.labels.new_tensor(
        [class_number(label, classes, "y") for label in data.classes.tolist()]
    )
    return replace(data, classes=classes, labels=numbers[data.labels])


def with_series(data: TrainingData, encoder: Encoder, X: Any) -> TrainingData:
    """The samples with their `series`, if they are one. The user's groups overrule it."""
    if data.groups is not None:
        return data
    labels = data.labels.cpu().numpy()
    series = find_series(data.features[0], labels, encoder.in_date_order(X), encoder.roles())
    return replace(data, series=series)


def _warn_of_unlabelled(data: TrainingData) -> None:
    """Warn of the label -1, unless it is one of two, or the classes are grades on both sides of
    0."""
    sizes = dict(
        zip(map(value_key, data.classes.tolist()), data.labels.bincount().tolist(), strict=True)
    )
    unlabelled = sizes.pop("-1", 0)
    are_signs = sizes.keys() == {"0", "1"} and unlabelled <= max(sizes.values())
    if unlabelled and len(sizes) > 1 and not are_signs and "-2" not in sizes:
        warn(
            f"{unlabelled:,} samples have the label -1, "
            "which is learned as a class like any other. "
            "If it marks unlabelled samples, leave those out."
        )


def _warn_of_leaks(encoder: TableEncoder, X: Any, data: TrainingData) -> None:
    """Each subject counts once, or any column that is constant for it would seem to tell its
    label."""
    labels = data.labels.cpu()
    firsts = is_first(pair_numbers(data.subjects.cpu(), labels)).nonzero()[:, 0]
    firsts = firsts[torch.randperm(len(firsts), generator=make_generator(0))]
    count = max(MIN_LEAK_ROWS, part_size(len(encoder.columns_), MAX_LEAK_VALUES))
    some = firsts[stratified_order(labels[firsts])][: min(count, MAX_LEAK_ROWS)]
    values = encoder.column_values(X, data.rows[some].numpy())
    if telling := leaks.leaking_columns(values, labels[some].numpy()):
        warn(
            f"The label is given away by each of these columns alone: {listed(telling)}. "
            "Leave out any that will not be known when you predict."
        )


def _training_data(features: Any, y: np.ndarray, sample_weight: Any, groups: Any) -> TrainingData:
    if features.shape[1] != len(y):
        raise ValueError(f"X has {features.shape[1]:,} samples, but y has {len(y):,} labels.")
    weights = _read_weights(sample_weight, len(y))
    groups = number_groups(groups, len(y))
    is_sparse = isinstance(features, SparseFeatures)
    values = features.fingerprints() if is_sparse else features[0].cpu().numpy()
    rows = np.flatnonzero(weights)
    classes, labels = np.unique(y[rows], return_inverse=True)
    is_interpolated = find_interpolated(values[rows], labels)
    if is_interpolated.any():
        warn(INTERPOLATED.format(is_interpolated.sum()))
        weights = weights.copy()
        weights[rows] = with_weight_of(is_interpolated, labels, weights[rows])
        rows = rows[~is_interpolated]
        labels = labels[~is_interpolated]
    if len(rows) < len(y):
        features = select(features, torch.from_numpy(rows))
        values = values[rows]
        weights = weights[rows]
        groups = None if groups is None else groups[rows]
    twins = find_twins(values, labels)
    duplicates = twins.copies
    relative = (weights / weights.max()).astype(np.float32).clip(1e-12)

    def on_device(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(features.device)

    return TrainingData(
        features,
        classes,
        labels=on_device(labels),
        weights=on_device(relative),
        duplicates=on_device(duplicates),
        recurrence=twins.recurrence,
        units=on_device(leaks.join_units(duplicates, groups)),
        groups=None if groups is None else on_device(groups),
        rows=torch.from_numpy(rows),
    )


def read_labels(y: Any) -> np.ndarray:
    """The labels as an array, if they are those of a classification."""
    if y is None:
        raise ValueError("fit requires y to be passed, but the target y is None.")
    if isinstance(y, pd.Series) and not y.hasnans:
        y = y.to_numpy()  # scikit-learn would turn nullable integers and booleans into floats.
    labels = column_or_1d(as_numpy(y), warn=True)
    if (missing := pd.isna(labels)).any():
        raise ValueError(
            f"y has {missing.sum():,} gaps (NaN). Leave out the samples without a label."
        )
    if labels.dtype == object and not isinstance(labels[0], str):
        labels = pd.Series(labels).infer_objects().to_numpy()
    check_limit("classes (are these the labels?)", len(pd.unique(labels)), MAX_CLASSES)
    check_classification_targets(labels)
    return with_one_accent_form(labels)


def _read_weights(sample_weight: Any, samples: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(samples)
    weights = check_array(
        as_numpy(sample_weight), ensure_2d=False, dtype=np.float64, input_name="sample_weight"
    )
    if weights.shape != (samples,) or weights.min() < 0:
        raise ValueError(f"sample_weight must be {samples} numbers, none of them negative.")
    if not weights.any():
        raise ValueError("Every sample_weight is zero: at least one weight must be above zero.")
    return weights
