"""What the held-out samples decide: the calibration, the label's rule, familiarity's scale and the
record."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from softmmp_torch.data.folds import assign_folds, first_part, resample, stratified_order
from softmmp_torch.data.inputs import TrainingData
from softmmp_torch.data.series import design_effect
from softmmp_torch.decisions.chain import Chain, Network
from softmmp_torch.decisions.decision import Decision, log_loss
from softmmp_torch.decisions.familiarity import (
    FAMILIARITY_FRACTION,
    MAX_AXES,
    MAX_PROTOTYPES,
    Geometry,
    GeometrySize,
    fit_familiarity,
    fit_geometry,
)
from softmmp_torch.decisions.held_out import HeldOut
from softmmp_torch.decisions.metrics import METRICS, Metric, tune_offsets
from softmmp_torch.devices import secret_generator
from softmmp_torch.features.sparse import select
from softmmp_torch.linalg import class_means
from softmmp_torch.maps.base import FoldMaps
from softmmp_torch.maps.linear import LinearMap
from softmmp_torch.maps.scaling import fit_scaling
from softmmp_torch.nn.tiling import BLOCK_ROWS

MIN_AXES, SAMPLES_PER_AXIS = 16, 8
"""Familiarity takes so few axes that all folds find about the same ones."""


@dataclass(frozen=True)
class Unseen:
    """The scores and the measures of samples that their model never trained on. All on the CPU."""

    examples: TrainingData
    places: Tensor
    """The samples' positions in `examples`."""
    scores: Tensor
    measures: Tensor

    @property
    def labels(self) -> Tensor:
        return self.examples.labels.cpu()[self.places]

    @property
    def weights(self) -> Tensor:
        return self.examples.weights.cpu()[self.places]

    @property
    def design_effect(self) -> int:
        """How many samples are worth an independent one. In a series, mistakes come in bursts."""
        if self.examples.series is None:
            return 1
        wrong = (self.scores.argmax(1) != self.labels)[self.places.argsort()]
        return design_effect(wrong[:, None].double().numpy())


def assemble(
    examples: TrainingData,
    fitted: FoldMaps,
    networks: Sequence[Network],
    roles: Tensor | None,
    generator: torch.Generator,
    room: int | None = None,
) -> tuple[Chain, Unseen | None]:
    """Join fold 0's map and network into a chain, not yet calibrated, and try the other folds.

    The chain gets the geometry of the fold with the most independent held-out samples. One of all
    the samples would be a little tighter than any fold's, and where distances hardly vary, that
    would make every fresh sample look strange on the folds' scale. With `room`, a geometry has at
    most so many numbers.
    """
    x = examples.features[0]
    folds = fitted.folds
    maps = fitted.maps
    labels = examples.labels
    order = torch.randperm(len(x), generator=generator).to(x.device)
    parts = folds.held_out_by
    # Familiarity needs unseen samples all the same, but no network for them.
    if folds.n_folds == 1:
        parts = assign_folds(
            labels, FAMILIARITY_FRACTION, generator, examples.units, examples.series
        )
    axes = min(MAX_AXES, max(MIN_AXES, len(x) // SAMPLES_PER_AXIS))
    size = GeometrySize(axes, MAX_PROTOTYPES)
    if room is not None:
        size = size.within(room, x.shape[1], folds.n_classes)

    firsts = torch.from_numpy(np.unique(examples.units.cpu(), return_index=True)[1])
    shipped = int(parts.cpu()[firsts].relu().bincount(minlength=2)[1:].argmax()) + 1

    def geometry(fold: int) -> Geometry:
        trains = parts != fold if folds.n_folds == 1 else folds.weights[fold] > 0
        own = order[trains[order]]
        own = first_part(own[stratified_order(labels[own])], x.shape[1], folds.n_classes)
        some = select(x, own)
        scaling = fit_scaling(some, labels[own], fitted.data.shared_units, roles)
        noise = secret_generator(fitted.data.secret, f"geometry {fold}")
        return fit_geometry(some, labels[own], examples.subjects[own], scaling, roles, size, noise)

    chain = Chain(maps[0], networks[0], Decision.neutral(folds.n_classes))
    chain.geometry = geometry(shipped)
    if isinstance(chain.map, LinearMap):  # A small model holds one scaling.
        chain.map = chain.map.on_scaling(chain.geometry.scaling)
        chain.geometry.borrow_scaling(chain.map.scaling)
    if folds.n_folds == 1:
        unseen = (parts == shipped) | (parts != shipped).all()
        measures = _measure(chain.geometry, examples, unseen, labels[unseen])
        typical = measures[resample(examples.weights[unseen])]
        chain.familiarity = fit_familiarity(typical, chain.geometry.only_text)
        return chain.cpu(), None

    scores = held_out_scores(examples, fitted, networks)
    measured = []
    by_fold = scores.argmax(1).split(parts[folds.held_out].bincount()[1:].tolist())
    for fold, classes in enumerate(by_fold, start=1):
        own = chain.geometry if fold == shipped else geometry(fold)
        measured.append(_measure(own, examples, parts == fold, classes.to(x.device)))
    measures = torch.cat(measured).cpu()
    held_by = parts[folds.held_out].cpu() - 1
    places = folds.held_out.cpu()
    once = torch.isin(places, firsts)  # A group, or a row with many copies, is one draw.
    measures[:, :4] = _as_in_fold(shipped - 1, measures[:, :4], held_by, once)
    return chain.cpu(), Unseen(examples, places, scores, measures)


def held_out_scores(
    examples: TrainingData, fitted: FoldMaps, networks: Sequence[Network]
) -> Tensor:
    """On the CPU, fold after fold: each held-out sample's scores by the model that never saw it."""
    scores = []
    for fold, each in list(enumerate(fitted.maps))[1:]:
        rows = fitted.folds.held_out_by == fold
        z = fitted.folds.x[fold, 0, rows]
        if examples.left_out is not None:
            z = torch.cat(
                [each.transform(each.scaling.in_blocks(x)) for x in _fresh_blocks(examples, rows)]
            )
        scores.append(networks[fold](z))
    return torch.cat(scores).cpu()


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


def _fresh_blocks(examples: TrainingData, chosen: Tensor) -> Iterator[Tensor]:
    return (examples.as_fresh[rows] for rows in chosen.nonzero()[:, 0].split(BLOCK_ROWS))


def _measure(geometry: Geometry, examples: TrainingData, chosen: Tensor, classes: Tensor) -> Tensor:
    placed = (
        copy.deepcopy(geometry).double()
        if examples.as_fresh[:1].dtype == torch.float64
        else geometry
    )
    return torch.cat(
        list(map(placed, _fresh_blocks(examples, chosen), classes.split(BLOCK_ROWS)))
    ).float()


def calibrate(chain: Chain, unseen: Unseen, metric: str | Metric, seed: int) -> list[float]:
    """Fit the chain's calibration, its familiarity's scale and the offsets that serve `metric`, in
    place.

    Returns the metric after each generation of the offsets' search.
    """
    labels = unseen.labels
    weights = unseen.weights
    chain.decision = chain.decision.calibrated(unseen.scores, labels, weights, unseen.design_effect)
    log_proba = chain.decision(unseen.scores)
    typical = resample(weights)
    chain.fit_scale(unseen.measures[typical], log_proba[typical], labels[typical])
    if metric == "error":
        return []
    device = unseen.examples.labels.device
    log_proba, labels, weights = (part.to(device) for part in (log_proba, labels, weights))
    function = metric if callable(metric) else METRICS[metric]
    offsets, history = tune_offsets(function, log_proba, labels, weights, seed)
    chain.decision = chain.decision.replace(offsets=offsets.cpu())
    return history


def record(chain: Chain, unseen: Unseen, fresh: bool) -> HeldOut:
    examples = unseen.examples
    labels = unseen.labels
    weights = unseen.weights
    log_proba = chain.decision(unseen.scores)
    answer = chain.answer(log_proba, unseen.measures)
    duplicates = examples.duplicates.cpu()[unseen.places]
    log_probas = unseen.scores.log_softmax(1), log_proba
    return HeldOut(
        chain.decision.calibration,
        log_losses=torch.tensor([log_loss(each, labels, weights) for each in log_probas]),
        confidence=answer.confidence,
        wrong=answer.label != labels,
        weights=weights,
        groups=duplicates if examples.groups is None else examples.groups.cpu()[unseen.places],
        copies=duplicates.bincount()[duplicates].double() * unseen.design_effect,
        fresh=torch.tensor(fresh),
        rows=examples.rows[unseen.places],
        labels=labels,
        predicted=answer.label,
        probabilities=answer.probabilities.gather(1, torch.stack([labels, answer.label], dim=1)),
        label_confidence=chain.confidences(answer).gather(1, labels[:, None])[:, 0],
        familiarity=answer.familiarity,
    )
