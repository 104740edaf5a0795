"""Each fold's `Geometry`, and what it measures of the samples that the fold holds out."""

import copy

import torch
from torch import Tensor

from softmmp_torch.checks import MIN_SUBJECTS
from softmmp_torch.data.folds import Folds, assign_folds, first_part, resample, stratified_order
from softmmp_torch.data.inputs import TrainingData
from softmmp_torch.data.microaggregation import count_subjects, is_first
from softmmp_torch.decisions.familiarity import (
    DISTANCES,
    FAMILIARITY_FRACTION,
    MAX_AXES,
    MAX_PROTOTYPES,
    Familiarity,
    Geometry,
    GeometrySize,
    fit_familiarity,
    fit_geometry,
)
from softmmp_torch.devices import secret_generator
from softmmp_torch.features.sparse import select
from softmmp_torch.linalg import class_means
from softmmp_torch.maps.base import FoldMaps
from softmmp_torch.maps.scaling import fit_scaling
from softmmp_torch.nn.tiling import BLOCK_ROWS

MIN_AXES, SAMPLES_PER_AXIS = 16, 8
"""Familiarity takes so few axes that all folds find about the same ones."""


class FoldGeometries:
    """Fits the folds' geometries as they are needed, on the CPU, as their steps are small.

    Attributes:
        of_model: The geometry of the fold with the most independent held-out samples. One of all
            the samples would be a little tighter than any fold's. Where distances hardly vary, that
            would make every fresh sample look strange on the folds' scale.
    """

    def __init__(
        self,
        examples: TrainingData,
        fitted: FoldMaps,
        roles: Tensor | None,
        generator: torch.Generator,
        room: int | None,
    ) -> None:
        self.examples = examples = examples.on_cpu()
        self.data = fitted.data
        self.roles = None if roles is None else roles.cpu()
        _, samples, columns = examples.features.shape
        self.order = torch.randperm(samples, generator=generator)
        held_out_by = fitted.folds.held_out_by.cpu()
        if fitted.folds.n_folds == 1:  # Familiarity needs unseen samples even without validation.
            held_out_by = assign_folds(
                examples.labels, FAMILIARITY_FRACTION, generator, examples.units, examples.blocks
            )
        self.folds = Folds(examples.labels, fitted.folds.sample_weights.cpu(), held_out_by)

        axes = min(MAX_AXES, max(MIN_AXES, samples // SAMPLES_PER_AXIS))
        self.size = GeometrySize(axes, MAX_PROTOTYPES)
        if room is not None:
            self.size = self.size.within(room, columns, self.folds.n_classes)

        # A group, or a row with many copies, is one draw.
        self.is_draw = is_first(examples.units)
        draws = self.folds.held_out_by[self.is_draw].relu().bincount(minlength=2)
        has_held_out = self.folds.n_folds > 1
        self.model_fold = 1 + int(draws[1:].argmax()) if has_held_out else 0
        self.of_model = self._fit(self.model_fold)

    def familiarity_without_validation(self) -> Familiarity:
        """The outlier score's scale, with each sample measured against its true class."""
        is_measured = self.folds.held_out_by == self.model_fold
        if not is_measured.any():  # The samples are too few to hold any out.
            is_measured = ~is_measured
        measures = self._measure(self.of_model, is_measured, self.examples.labels[is_measured])
        typical = measures[resample(self.examples.weights[is_measured])]
        return fit_familiarity(typical, self.of_model.only_text)

    def held_out_measures(self, predicted: Tensor) -> Tensor:
        """Return the measures of `Folds.held_out`, given their `predicted` classes."""
        held_out = self.folds.held_out
        held_out_by = self.folds.held_out_by[held_out]
        parts = []
        for fold in range(1, self.folds.n_folds):
            geometry = self.of_model if fold == self.model_fold else self._fit(fold)
            classes = predicted[held_out_by == fold]
            parts.append(self._measure(geometry, self.folds.held_out_by == fold, classes))
        measures = torch.cat(parts)
        measures[:, DISTANCES] = _as_in_fold(
            self.model_fold - 1,
            measures[:, DISTANCES],
            held_out_by - 1,
            self.is_draw[held_out],
        )
        return measures

    def _fit(self, fold: int) -> Geometry:
        x = self.examples.features[0]
        labels = self.examples.labels
        # Without what a fold holds out, the mean of a small class could be one subject's.
        is_small = count_subjects(labels, self.examples.subjects) < MIN_SUBJECTS
        is_used = (self.folds.weights[fold] > 0) | is_small[labels]
        rows = self.order[is_used[self.order]]
        rows = rows[stratified_order(labels[rows])]
        rows = first_part(rows, x.shape[1], self.folds.n_classes)
        some = select(x, rows)
        scaling = fit_scaling(some, labels[rows], self.data.shared_units, self.roles)
        noise = secret_generator(self.data.secret, f"geometry {fold}")
        subjects = self.examples.subjects[rows]
        return fit_geometry(some, labels[rows], subjects, scaling, self.roles, self.size, noise)

    def _measure(self, geometry: Geometry, is_chosen: Tensor, classes: Tensor) -> Tensor:
        if self.examples.as_fresh[:1].dtype == torch.float64:
            geometry = copy.deepcopy(geometry).double()
        blocks = self.examples.fresh_blocks(is_chosen.nonzero()[:, 0])
        return torch.cat(list(map(geometry, blocks, classes.split(BLOCK_ROWS)))).float()


def _as_in_fold(fold: int, distances: Tensor, folds: Tensor, once: Tensor) -> Tensor:
    """The log distances, shifted and stretched to be as one fold's geometry would have measured
    them."""
    count = int(folds.max()) + 1
    centres = _fold_means(distances[once], folds[once], count)
    residuals = distances - centres[folds]
    spreads = _fold_means(residuals[once].abs(), folds[once], count).clamp(min=1e-6)
    return centres[fold] + residuals * (spreads[fold] / spreads)[folds]


def _fold_means(values: Tensor, folds: Tensor, count: int) -> Tensor:
    """`[folds, columns]`: each fold's means of `[samples, columns]`, shrunk towards those of all
    the samples.

    The folds' means differ by their geometries, and by chance. As in DerSimonian and Laird's
    random-effects model, only the share of their variance that chance does not explain is taken for
    the geometries'.
    """
    sizes = folds.bincount(minlength=count)[:, None]
    means = class_means(values, folds, count) - values.mean(0)
    within = (values - means[folds]).var(0, correction=0)
    excess = (sizes * means.square()).sum(0) - (count - 1) * within
    between = excess.relu() / (len(folds) - sizes.square().sum() / len(folds))
    return values.mean(0) + (between / (between + within / sizes) * means).nan_to_num(0)
