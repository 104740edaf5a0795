"""What a map is: the link from an encoder's features to the few, well-scaled ones that a network
sees.

Each fold has its own, fitted on the samples that it trains on. So a held-out sample looks to its
fold's model as a fresh one looks to the final model.
"""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from softmmp_torch.checks import MIN_SUBJECTS
from softmmp_torch.data.folds import Folds, first_part, stratified_order
from softmmp_torch.data.microaggregation import count_subjects
from softmmp_torch.data.streaming import Stream
from softmmp_torch.devices import make_generator
from softmmp_torch.features.encoder import Role
from softmmp_torch.features.sparse import SparseFeatures, column_variances, select
from softmmp_torch.maps.recipes import KernelRecipe, NetworkRecipe
from softmmp_torch.maps.scaling import Scaling, fit_scaling
from softmmp_torch.maps.target_encoding import cross_fit, fit_target_encoding
from softmmp_torch.nn.tiling import CPU_TILE, part_size, slices
from softmmp_torch.progress import Callback
from softmmp_torch.states import FittedModule

T = TypeVar("T")
MIN_DEVIATION = 0.1
"""The least deviation by which a column is standardised, in column widths."""


@dataclass(frozen=True)
class MapData:
    """What maps are fitted on."""

    features: Any
    """`[augmentations, samples, columns]`, as in `TrainingData`."""
    folds: Folds
    duplicates: Tensor
    """A number that equal samples share."""
    units: Tensor
    """A number shared by samples that stay on one side of every split: the sampling units."""
    roles: Tensor
    """`[columns]`: each feature's `Role`."""
    n_features: int
    """The most features that a map may give."""
    shared_units: bool
    """Whether all the features are in one unit of measure."""
    generator: torch.Generator
    subjects: Tensor
    """A number shared by the samples of one person or thing."""
    secret: int
    """The seed of all noise that hides the training rows. No model file holds it."""
    n_class_features: int = 256
    """A map of probabilities wants a feature for each class, and may have more by default."""
    networks: NetworkRecipe = field(default_factory=NetworkRecipe)
    kernel: KernelRecipe = field(default_factory=KernelRecipe)
    head_grows: bool = True
    """Whether the head gets larger with more samples, as mixtures do."""
    max_target_values: int = sys.maxsize
    """The most numbers in a target encoding's table."""
    stream: Stream | None = None
    callback: Callback | None = None
    resume: Mapping[str, Tensor] | None = None
    _results: dict[Any, Any] = field(default_factory=dict)

    @cached_property
    def rows(self) -> list[Tensor]:
        """Each fold's training samples, shuffled so that any first part is a stratified sample."""
        labels = self.folds.labels
        generator = make_generator(self.generator.initial_seed())  # One order, whoever asks first.
        order = torch.randperm(len(labels), generator=generator).to(labels.device)
        rows = (order[kept[order]] for kept in self.folds.weights > 0)
        return [own[stratified_order(labels[own])] for own in rows]

    @cached_property
    def rows_of_small_classes(self) -> Tensor:
        """The samples whose class is too small to be known by the rest of it.

        The head trains on a map's own outputs for them, as cross-fitted ones would be noise.
        """
        labels = self.folds.labels
        return (count_subjects(labels, self.subjects)[labels] < MIN_SUBJECTS).nonzero()[:, 0]

    def some_rows(self, fold: int) -> Tensor:
        """A fold's training samples, or as many of them as a statistic needs."""
        return first_part(self.rows[fold], self.features.shape[2], self.folds.n_classes)

    def held_out_rows(self, most: int) -> Tensor:
        """A stratified sample of those that the first validation fold holds out."""
        return self.rows[0][self.folds.held_out_by[self.rows[0]] == 1][:most]

    @property
    def kernel_samples(self) -> int:
        """The most samples that the kernel learns from."""
        return (
            self.kernel.max_rows_with_copies if len(self.features) > 1 else self.kernel.max_samples
        )

    @property
    def scalings(self) -> list[Scaling]:
        """Each fold's scaling. They share the columns' ranges, but not what the labels tell."""
        return self.cached(MapData._fit_scalings)

    def _fit_scalings(self) -> list[Scaling]:
        x = self.features[0]
        labels = self.folds.labels
        rows = self.rows[0] if isinstance(x, Tensor) else self.some_rows(0)
        ranges = fit_scaling(select(x, rows), labels[rows], self.shared_units, self.roles)
        if not len(self._codes):
            return [ranges] * self.folds.n_folds
        tables = (
            fit_target_encoding(x, labels, weights, self._codes, self.max_target_values)
            for weights in self.folds.weights
        )
        return [ranges.replace(targets=table) for table in tables]

    @cached_property
    def _codes(self) -> Tensor:
        return (self.roles == Role.CODE).nonzero()[:, 0]

    def scaled(
        self, fold: int, rows: Any, augmentations: int, scaling: Scaling | None = None
    ) -> Tensor:
        """`[augmentations, samples, columns]`, as a fold trains on them."""
        if isinstance(self.features, SparseFeatures):
            return self.scaled_rows(fold, rows, scaling)[:][None]
        x = self.features[:augmentations, rows]
        scaled = (
            (scaling or self.scalings[fold]).in_blocks(x.flatten(0, 1)).unflatten(0, x.shape[:2])
        )
        if len(self._codes):
            scaled[..., x.shape[2] :] = self.cached(MapData._cross_fitted_targets, fold)[rows]
        return scaled

    def scaled_rows(self, fold: int, rows: Any, scaling: Scaling | None = None) -> Any:
        """`[samples, columns]`: `scaled` without the copies. `SparseFeatures` stay sparse."""
        if not isinstance(self.features, SparseFeatures):
            return self.scaled(fold, rows, 1, scaling)[0]
        x = select(self.features[0], rows)
        others = (scaling or self.scalings[fold]).of_columns(x.other_columns).in_blocks(x.others())
        if len(self._codes):
            targets = self.cached(MapData._cross_fitted_targets, fold)[rows]
            others[:, len(x.other_columns) :] = targets
        return x.with_others(others)

    def _cross_fitted_targets(self, fold: int) -> Tensor:
        labels = self.folds.labels
        weights = self.folds.weights[fold]
        return cross_fit(
            self.features[0], labels, weights, self._codes, self.max_target_values, self.units
        )

    def training_set(self, fold: int) -> tuple[Tensor, Tensor]:
        """`some_rows` of a fold, scaled, as `[samples, columns]`; and their labels."""
        rows = self.some_rows(fold)
        return self.scaled(fold, rows, 1)[0], self.folds.labels[rows]

    @property
    def block_size(self) -> int:
        """So many samples, with their copies, are quick to work on."""
        augmentations, _, columns = self.features.shape
        return part_size(augmentations * columns, CPU_TILE)

    def blocks(self) -> list[slice]:
        """Cut all the samples into slices of `block_size`."""
        return slices(self.features.shape[1], self.block_size)

    @property
    def embedded(self) -> Tensor:
        """`[columns]`: the features of texts and embeddings, which share their units."""
        return (self.roles == Role.EMBEDDING) | (self.roles == Role.N_GRAM)

    def own_units(self, columns: int) -> Tensor:
        """For each of the scaled columns, whether a map may standardise it by itself."""
        own = functional.pad(~self.embedded, (0, columns - len(self.roles)), value=False)
        return own & (not self.shared_units)

    def standardising_scales(self, scaled: Any) -> Tensor:
        """One over each column's deviation. Features that share their units are scaled together."""
        own = self.own_units(scaled.shape[1])
        variances = column_variances(scaled)
        spreads = variances.where(own, variances[~own].mean()).sqrt()
        # A rare category must not be blown up.
        return 1 / spreads.clamp(min=MIN_DEVIATION * own + 1e-6)

    def cached(self, function: Callable[..., T], *arguments: Any) -> T:
        """`function(self, *arguments)`, computed once for all the maps that need it."""
        if (key := (function, *arguments)) not in self._results:
            self._results[key] = function(self, *arguments)
        return self._results[key]


class Map(FittedModule):
    """A kind of map declares its tensors, and writes `fit_fold` and `transform`.

    The networks' settings assume that the variance within a class averages 1 in the output.
    """

    NAME: ClassVar[str]
    """The map's name, as the setting `map` and in files."""
    GIVES_PROBABILITIES: ClassVar[bool] = False
    """Whether each class is one lump on an axis of its own, so that one Gaussian serves it."""
    TAKES_SPARSE: ClassVar[bool] = False
    """Whether `transform` takes `SparseFeatures` too."""

    scaling: Scaling

    @classmethod
    def suits(cls, data: MapData) -> bool:
        """Whether `auto` tries this map."""
        return True

    @classmethod
    def fit(cls, data: MapData) -> "FoldMaps":
        """One map for each fold. All must give equally many features."""
        return FoldMaps([cls.fit_fold(data, fold) for fold in range(data.folds.n_folds)], data)

    @classmethod
    def fit_fold(cls, data: MapData, fold: int) -> Self:
        raise NotImplementedError

    def transform(self, scaled: Tensor) -> Tensor:
        """From `[samples, columns]` to `[samples, features]`."""
        raise NotImplementedError

    def training_features(self, data: MapData, fold: int, cross_fitted: Tensor | None) -> Tensor:
        """`[augmentations, samples, features]`: the samples, as this fold's head trains on them.

        `cross_fitted` is this fold's part of `FoldMaps.cross_fitted`.
        """
        copies = len(data.features)
        blocks = (data.scaled(fold, rows, copies, self.scaling) for rows in data.blocks())
        mapped = [self.transform(x.flatten(0, 1)).unflatten(0, (copies, -1)) for x in blocks]
        return torch.cat(mapped, dim=1)

    def forward(self, features: Tensor) -> Tensor:
        return self.transform(self.scaling(features))

    def multiply_adds(self) -> int:
        """The work of one prediction: by default, one for each entry of its matrices."""
        return sum(buffer.numel() for buffer in self.buffers() if buffer.ndim > 1)


@dataclass(frozen=True)
class FoldMaps:
    """One kind of map, fitted in every fold."""

    maps: list[Map]
    data: MapData
    cross_fitted: Tensor | None = None
    """`[folds, augmentations, samples, ...]`: what a map that learns from the labels would give
    each sample, had it not trained on that one."""
    synthetic: Tensor | None = None
    """`[folds, copies, samples, features]`: for a student, rows that the teacher labels as each
    sample."""

    @cached_property
    def folds(self) -> Folds:
        """The folds, with the samples as each fold's map shows them."""
        parts = [
            own.training_features(
                self.data, fold, None if self.cross_fitted is None else self.cross_fitted[fold]
            )
            for fold, own in enumerate(self.maps)
        ]
        x = torch.stack(parts)
        if self.synthetic is not None:
            x = torch.cat([x, self.synthetic], dim=1)
        return self.data.folds.with_features(x)
