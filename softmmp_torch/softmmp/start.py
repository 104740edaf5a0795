"""The EM start: each class's frames and maximum-likelihood mixture, in every fold.

From here on a *problem* is one class in one fold, numbered fold after fold.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from softmmp_torch import distributed
from softmmp_torch.checks import MIN_SUBJECTS
from softmmp_torch.data.folds import Folds
from softmmp_torch.data.microaggregation import count_subjects, pair_numbers
from softmmp_torch.linalg import eigh, k_means, sum_by, within_class
from softmmp_torch.maps.base import FoldMaps, MapData
from softmmp_torch.nn.mixture import Frames, count_statistics
from softmmp_torch.nn.tiling import slices
from softmmp_torch.softmmp.em import choose_counts, fit_mixtures

EM_FLOOR = 0.1
"""The floor that EM itself runs with. A much higher one would blur the components into one."""
EM_ITERATIONS = 5
"""After the k-means steps. Twice as many gain about 1% of the validation score, for half again the
time."""
BATCH_FLOATS = 2**25


@dataclass(frozen=True)
class Mixtures:
    """Each tensor is `[problems, components, ...]`, in the coordinates of `frames`."""

    frames: Frames
    logits: Tensor
    means: Tensor
    variances: Tensor
    """The variances before the floor is added."""

    @classmethod
    def joined(cls, parts: Sequence["Mixtures"]) -> "Mixtures":
        if len(parts) == 1:
            return parts[0]
        tensors = ((p.frames.centres, p.frames.axes, p.logits, p.means, p.variances) for p in parts)
        centres, axes, *rest = map(torch.cat, zip(*tensors, strict=True))
        return cls(Frames(centres, axes), *rest)


class ClassSamples:
    """Each problem's own samples, padded to one length and handed out in batches of bounded
    size."""

    def __init__(self, mapped: FoldMaps, generator: torch.Generator, rotate: bool = True) -> None:
        folds = mapped.folds
        data = mapped.data
        _, augmentations, samples, _ = folds.x.shape
        self.x = folds.x.flatten(0, 2)
        labels = folds.labels.repeat(augmentations)
        order = torch.randperm(len(labels), generator=generator, device=labels.device)
        order = order[labels[order].argsort(stable=True)]
        sizes = labels.bincount()[:, None]
        # One giant class must not pad all the others to its size: a random part of it will do.
        length = min(int(sizes.max()), max(1024, 4 * len(labels) // folds.n_classes))
        place = torch.arange(length, device=labels.device)
        indices = order[sizes.cumsum(0) - sizes + place.minimum(sizes - 1)]
        rows = indices % samples
        weights = folds.steady_weights * (folds.weights > 0)
        self.weights = (weights[:, rows] * (place < sizes)).flatten(0, 1)
        self.weights /= self.weights.mean(1, keepdim=True)
        subjects = data.subjects[rows].repeat(folds.n_folds, 1)
        self.subject_weights = _subject_totals(self.weights, subjects)
        firsts = len(labels) * torch.arange(folds.n_folds, device=labels.device)
        self.indices = (firsts[:, None, None] + indices).flatten(0, 1)
        self.n_classes = folds.n_classes
        # Kish's size of each class, in subjects. A small one's own spread would give them away.
        squares = (self.weights * self.subject_weights)[: self.n_classes].sum(1)
        self.is_small = (length**2 / squares < MIN_SUBJECTS - 0.01).repeat(folds.n_folds)
        self.has_small = bool(self.is_small.any())
        self.folds = folds
        self.frames = self._principal_frames() if rotate else Frames.none(len(self.indices), self.x)

    def _principal_frames(self) -> Frames:
        centres = []
        axes = []
        for batch in self._batches(range(len(self.indices)), self.x.shape[1]):
            x = self.x[self.indices[batch]]
            weights = self.weights[batch, :, None]
            centre = (x * weights).mean(1)
            centred = x - centre[:, None]
            centres.append(centre)
            covariances = (centred * weights).mT @ centred
            if self.has_small:
                covariances = self._pooled(batch).where(
                    self.is_small[batch, None, None], covariances
                )
            axes.append(eigh(covariances)[1])
        return Frames(torch.cat(centres), distributed.broadcast(torch.cat(axes))[:, None])

    def fit(
        self, folds: range, counts: Tensor, restarts: int, full: bool, generator: torch.Generator
    ) -> Mixtures:
        """Run EM with `counts` components for each class. The restarts are averaged into one
        mixture."""
        width = int(counts.max())
        size = self.x.shape[1]
        counts = counts.repeat(len(self.indices) // self.n_classes)
        problems = range(folds.start * self.n_classes, folds.stop * self.n_classes)
        parts = []
        for batch in self._batches(problems, count_statistics(size, full=full) + restarts * width):
            z = self._rotated(batch)
            axes = self.frames.axes[batch]
            start = k_means(z, self.weights[batch], counts[batch], restarts, width, generator)
            iterations = EM_ITERATIONS if width > 1 else 0
            subject_weights = self.subject_weights[batch]
            estimate = fit_mixtures(
                z,
                start,
                floor=EM_FLOOR,
                full=full,
                iterations=iterations,
                subject_weights=subject_weights,
            )
            means = estimate.means.flatten(1, 2)
            variances = self._pooled_if_small(estimate.covariances.flatten(1, 2), batch)
            if full:
                variances, turns = eigh(variances)
                means = (means[:, :, None] @ turns)[:, :, 0]
                axes = axes @ turns
            frames = Frames(self.frames.centres[batch], axes)
            parts.append(
                Mixtures(frames, estimate.logits.flatten(1), means, variances.clamp(min=0))
            )
        return Mixtures.joined(parts)

    def _pooled_if_small(self, covariances: Tensor, batch: slice) -> Tensor:
        """Give each small class the pooled covariance, whole or diagonal, in its own frame."""
        if not self.has_small:
            return covariances
        pooled = self._pooled(batch)[:, None]
        if self.frames.rotates:
            axes = self.frames.axes[batch]
            pooled = axes.mT @ pooled @ axes
        is_small = self.is_small[batch, None, None]
        if covariances.ndim == 3:
            return pooled.diagonal(dim1=2, dim2=3).where(is_small, covariances)
        return pooled.where(is_small[..., None], covariances)

    def _pooled(self, batch: slice) -> Tensor:
        problems = torch.arange(batch.start, batch.stop, device=self.x.device)
        return self._pooled_by_fold[problems // self.n_classes]

    @cached_property
    def _pooled_by_fold(self) -> Tensor:
        return _pooled_covariances(self.folds)

    def autoclass_counts(self, most: int, generator: torch.Generator) -> Tensor:
        """Each class's component count by AutoClass's rule, up to `most`."""
        batches = self._batches(range(self.n_classes), 4 * self.x.shape[1])
        found = [
            choose_counts(self._rotated(b), self.weights[b], EM_FLOOR, most, generator)
            for b in batches
        ]
        return torch.cat(found)

    def _rotated(self, batch: slice) -> Tensor:
        frames = self.frames[batch]
        x = self.x[self.indices[batch]]
        if not frames.rotates:
            return x.mT.contiguous()
        return frames.axes[:, 0].mT @ (x - frames.centres[:, None]).mT

    def _batches(self, problems: range, floats_per_sample: int) -> list[slice]:
        step = max(1, BATCH_FLOATS // (floats_per_sample * self.indices.shape[1]))
        return slices(problems.stop, step, problems.start)


def most_components(data: MapData) -> Tensor:
    """`[classes]`: the components that each class has enough subjects for."""
    return (count_subjects(data.folds.labels, data.subjects) // MIN_SUBJECTS).clamp(min=1)


def _pooled_covariances(folds: Folds) -> Tensor:
    """`[folds, features, features]`: the covariance within the classes that each fold trains on."""
    covariances = []
    for x, weights in zip(folds.x[:, 0], folds.weights, strict=True):
        residuals = within_class(x[weights > 0], folds.labels[weights > 0])
        covariances.append(residuals.T @ residuals / len(residuals))
    return torch.stack(covariances)


def _subject_totals(weights: Tensor, subjects: Tensor) -> Tensor:
    """`[problems, samples]`: the weight that each sample's subject has in its problem."""
    problems = torch.arange(len(subjects), device=subjects.device)[:, None].expand_as(subjects)
    pairs = pair_numbers(problems, subjects)
    totals = sum_by(weights.flatten(), pairs.flatten(), pairs.numel())
    return totals[pairs]
