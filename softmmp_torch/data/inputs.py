"""Turn what users pass to `fit` into checked tensors, within stated limits."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self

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
from softmmp_torch.data.folds import stratified_order
from softmmp_torch.data.interpolation import with_weight_of
from softmmp_torch.data.microaggregation import is_first, pair_numbers
from softmmp_torch.data.relations import Relations, find_relations
from softmmp_torch.data.series import cut_into_blocks, find_series
from softmmp_torch.devices import make_generator
from softmmp_torch.features.encoder import Encoder, Role, as_numpy
from softmmp_torch.features.sparse import SparseFeatures, select
from softmmp_torch.features.tables.cells import value_key
from softmmp_torch.features.tables.encoder import TableEncoder
from softmmp_torch.features.tables.frames import number_groups
from softmmp_torch.nn.tiling import BLOCK_ROWS, part_size
from softmmp_torch.readers.datasets import with_labels
from softmmp_torch.readers.labels import class_number, warn_of_missing_marks, with_one_accent_form

MIN_LEAK_ROWS, MAX_LEAK_ROWS, MAX_LEAK_VALUES = 100, 20_000, 2**20
"""The search for a column that gives the label away looks at this much of a table."""


@dataclass(frozen=True)
class Inputs:
    """What the user gave to `fit`, checked. Only the samples of a weight above zero count."""

    X: Any
    y: np.ndarray
    weights: np.ndarray
    groups: np.ndarray | None
    """A number for each sample's group."""

    @classmethod
    def read(cls, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None) -> Self:
        X, y = with_labels(X, y)
        y = read_labels(y)
        check_size(X)
        return cls(X, y, _read_weights(sample_weight, len(y)), number_groups(groups, len(y)))

    @cached_property
    def rows(self) -> np.ndarray:
        """The positions of the samples that count."""
        return np.flatnonzero(self.weights)

    @cached_property
    def labels(self) -> np.ndarray:
        """The class number of each of `rows`."""
        return np.unique(self.y[self.rows], return_inverse=True)[1]

    def fingerprints(self) -> dict[str, Tensor]:
        """Return what a resumed fit must find unchanged, besides the features."""
        groups = self.rows if self.groups is None else self.groups[self.rows]
        arrays = {
            "labels": self.labels,
            "weights": np.log(_relative(self.weights[self.rows])),
            "groups": np.bincount(groups)[groups],
        }
        return {name: torch.from_numpy(array) for name, array in arrays.items()}


@dataclass(frozen=True)
class Decided:
    """What is settled before a fit looks at its data: by its run, or by the fit that it resumes."""

    seed: int
    encoder: Encoder | None = None
    relations: Relations | None = None
    """Of the samples that count."""
    held_out_by: Tensor | None = None
    secret: int = 0
    """The seed of the noise that hides the training rows, or 0 if there is none yet."""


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
    units: Tensor
    """A number shared by samples that stay on one side of every split: duplicates, and a
    group's."""
    groups: Tensor | None
    """The user's own, as numbers."""
    rows: Tensor
    """Each sample's position in the user's `X`, on the CPU."""
    relations: Relations
    """Of these samples, and of the interpolated ones that have left them their weight."""
    fresh_features: Any = None
    """`[samples, columns]`: each sample's features without noise, and had the encoder not learned
    from it. None if those are its `features`."""
    sources: list[str] | None = None
    """In a table, the user's column that each feature comes from."""
    roles: Tensor = field(default_factory=Tensor)
    """`[columns]`: each feature's `Role`."""
    keys: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))
    """`[samples]`: their `Encoder.row_keys`."""

    @property
    def series(self) -> str | None:
        return self.relations.series

    @cached_property
    def blocks(self) -> Tensor | None:
        """In a series, each sample's block of neighbours."""
        if self.series is None:
            return None
        blocks = cut_into_blocks(self.labels.cpu().numpy(), self.duplicates.cpu().numpy())
        return torch.from_numpy(blocks).to(self.labels.device)

    @property
    def as_fresh(self) -> Any:
        """The samples as fresh ones like them would look. Every guarantee rests on this."""
        return self.features[0] if self.fresh_features is None else self.fresh_features

    def on_cpu(self) -> Self:
        """Return these samples on the CPU, without their distorted copies."""
        is_dense = isinstance(self.features, Tensor)
        parts = {field.name: getattr(self, field.name) for field in fields(self)}
        parts["features"] = self.features[:1] if is_dense else self.features
        movable = Tensor | SparseFeatures
        moved: dict[str, Any] = {
            name: part.cpu() for name, part in parts.items() if isinstance(part, movable)
        }
        return replace(self, **moved)

    def fresh_blocks(self, rows: Tensor) -> Iterator[Tensor]:
        """Yield these samples `as_fresh`, `BLOCK_ROWS` at a time."""
        return (self.as_fresh[block] for block in rows.split(BLOCK_ROWS))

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


def fit_encoder(encoder: Encoder, inputs: Inputs) -> Encoder:
    """Fit the encoder on the samples that count. It never sees their labels."""
    X = inputs.X
    groups = inputs.groups
    if len(inputs.rows) < len(inputs.y):
        X = _safe_indexing(indexable(X, inputs.y)[0], inputs.rows)
        groups = None if groups is None else groups[inputs.rows]
    if isinstance(encoder, TableEncoder) and type(encoder).fit is TableEncoder.fit:
        return encoder.detect(X, groups).learn(X, groups)
    encoder.fit(X)  # A subclass's `fit` may return nothing.
    return encoder


def read_examples(
    encoder: Encoder,
    inputs: Inputs,
    copies: int,
    generator: torch.Generator,
    device: torch.device,
    relations: Relations | None = None,
) -> TrainingData:
    """Put the samples through the fitted `encoder`, and find their `relations` unless given."""
    X = inputs.X
    with_copies = " with the distorted copies" if encoder.distorts and copies else ""
    check_limit(f"values{with_copies}", encoder.values_needed(X, copies), MAX_VALUES)
    pairs = (1 + copies * encoder.distorts) * len(inputs.y) * len(pd.unique(inputs.y))
    check_limit(f"pairs of a sample and a class{with_copies}", pairs, MAX_PAIRS)

    features, left_out = encoder.encode_training(X, copies, generator, device)
    data = _training_data(encoder, features, inputs, relations)
    roles = data.labels.new_tensor(encoder.roles() or [Role.VALUE] * features.shape[2])
    keys = encoder.row_keys(X)[data.rows.numpy()]
    data = replace(data, sources=encoder.sources(), roles=roles, keys=keys)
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
    return data


def read_fresh(
    encoder: Encoder, features: Tensor, inputs: Inputs, classes: np.ndarray
) -> TrainingData:
    """Read labelled samples for a fitted model, which has its own classes and their numbers."""
    data = _training_data(encoder, features[None], inputs, relations=None)
    numbers = data.labels.new_tensor(
        [class_number(label, classes, "y") for label in data.classes.tolist()]
    )
    return replace(data, classes=classes, labels=numbers[data.labels])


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


def _training_data(
    encoder: Encoder, features: Any, inputs: Inputs, relations: Relations | None
) -> TrainingData:
    if features.shape[1] != len(inputs.y):
        raise ValueError(
            f"X has {features.shape[1]:,} samples, but y has {len(inputs.y):,} labels."
        )
    if len(inputs.rows) < len(inputs.y):
        features = select(features, torch.from_numpy(inputs.rows))
    relations = relations or _find_relations(encoder, features[0], inputs)
    weights = inputs.weights[inputs.rows]
    real = np.flatnonzero(~relations.is_interpolated)
    if len(real) < len(weights):
        weights = with_weight_of(relations.is_interpolated, inputs.labels, weights)
        features = select(features, torch.from_numpy(real))
    rows = inputs.rows[real]
    groups = None if inputs.groups is None else inputs.groups[rows]
    duplicates = relations[real].twins.copies

    def on_device(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(features.device)

    return TrainingData(
        features,
        np.unique(inputs.y[rows]),
        labels=on_device(inputs.labels[real]),
        weights=on_device(_relative(weights[real])),
        duplicates=on_device(duplicates),
        units=on_device(leaks.join_units(duplicates, groups)),
        groups=None if groups is None else on_device(groups),
        rows=torch.from_numpy(rows),
        relations=relations,
    )


def _find_relations(encoder: Encoder, x: Any, inputs: Inputs) -> Relations:
    """Look at the features of the samples that count. The user's groups overrule a series."""
    is_sparse = isinstance(x, SparseFeatures)
    x = x if is_sparse else x.cpu().numpy()
    series = None
    if inputs.groups is None:
        series = find_series(x, inputs.labels, encoder.in_date_order(inputs.X), encoder.roles())
    return find_relations(x.fingerprints() if is_sparse else x, inputs.labels, series)


def _relative(weights: np.ndarray) -> np.ndarray:
    return (weights / weights.max()).astype(np.float32).clip(1e-12)


def read_labels(y: Any) -> np.ndarray:
    """The labels as an array, if they are those of a classification."""
    if y is None:
        raise ValueError("fit requires y to be passed, but the target y is None.")
    if isinstance(y, pd.Series) and not y.hasnans:
        y = y.to_numpy()  # scikit-learn would turn nullable integers and booleans into floats.
    labels = column_or_1d(as_numpy(y), warn=True)
    if (missing := pd.isna(labels)).any():
        raise ValueError(
            f"y has {missing.sum():,} missing values (NaN). Leave out the samples without a label."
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
