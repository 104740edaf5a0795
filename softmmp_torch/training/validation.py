"""What the held-out samples decide: the calibration, the label's rule, familiarity's scale and the record."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from softmmp_torch.data.folds import assign_folds
from softmmp_torch.data.inputs import TrainingData
from softmmp_torch.decisions.chain import Chain, Network
from softmmp_torch.decisions.decision import Decision, fit_calibration, log_loss
from softmmp_torch.decisions.familiarity import (
    EXEMPLARS,
    FAMILIARITY_FRACTION,
    MAX_AXES,
    Geometry,
    fit_familiarity,
    fit_geometry,
)
from softmmp_torch.decisions.held_out import HeldOut
from softmmp_torch.decisions.metrics import METRICS, Metric, tune_offsets
from softmmp_torch.maps.base import FoldMaps
from softmmp_torch.maps.scaling import Scaling, fit_scaling

MIN_AXES, SAMPLES_PER_AXIS = 16, 8
"""Familiarity takes so few axes that a fold's distances are like the final model's."""


@dataclass(frozen=True)
class Unseen:
    """The scores and the measures of samples that their model never trained on. All on the CPU."""

    data: TrainingData
    places: Tensor
    """In `data`."""
    scores: Tensor
    measures: Tensor

    @property
    def labels(self) -> Tensor:
        return self.data.labels.cpu()[self.places]

    @property
    def weights(self) -> Tensor:
        return self.data.weights.cpu()[self.places]


def assemble(
    data: TrainingData,
    fitted: FoldMaps,
    networks: Sequence[Network],
    roles: Tensor | None,
    generator: torch.Generator,
) -> tuple[Chain, Unseen | None]:
    """Join fold 0's map and network into a chain, not yet calibrated, and try the other folds."""
    x, folds, maps, labels = data.features[0], fitted.folds, fitted.maps, data.labels
    order = torch.randperm(len(x), generator=generator).to(x.device)
    validated = folds.n_folds > 1
    parts = (
        folds.held_out_by if validated else assign_folds(labels, FAMILIARITY_FRACTION, generator, data.units)
    )
    sizes = min(MAX_AXES, max(MIN_AXES, len(x) // SAMPLES_PER_AXIS)), min(EXEMPLARS, int((parts != 1).sum()))

    def geometry(rows: Tensor, scaling: Scaling) -> Geometry:
        chosen = order[rows[order]]
        return fit_geometry(x[chosen], labels[chosen], scaling, roles, folds.n_classes, *sizes)

    final = geometry(folds.weights[0] > 0, maps[0].scaling)
    chain = Chain(maps[0], networks[0], Decision.neutral(folds.n_classes), geometry=final)
    if not validated:  # Familiarity needs unseen samples all the same, but no network for them.
        seen = parts != 1
        unseen = seen if seen.all() else ~seen
        scaling = fit_scaling(x[seen], labels[seen], fitted.data.shared_units, roles)
        chain.familiarity = fit_familiarity(
            _measure(geometry(seen, scaling), scaling, x[unseen], labels[unseen])
        )
        return chain.cpu(), None

    results = []
    for fold in range(1, folds.n_folds):
        rows, scaling = parts == fold, maps[fold].scaling
        scores = networks[fold](folds.x[fold, 0, rows])
        results.append((scores, _measure(geometry(~rows, scaling), scaling, x[rows], scores.argmax(1))))
    scores, measures = (torch.cat(each).cpu() for each in zip(*results, strict=True))
    return chain.cpu(), Unseen(data, folds.held_out.cpu(), scores, measures)


def _measure(geometry: Geometry, scaling: Scaling, x: Tensor, classes: Tensor) -> Tensor:
    placed = geometry.double() if x.dtype == torch.float64 else geometry
    parts = zip(x.split(2048), classes.split(2048), strict=True)
    return torch.cat([placed(rows, scaling, predicted) for rows, predicted in parts]).float()


def calibrate(chain: Chain, unseen: Unseen, metric: str | Metric, seed: int) -> list[float]:
    """Fit the chain's calibration, its familiarity's scale and the offsets that serve `metric`, in place.

    Returns the metric after each generation of the offsets' search.
    """
    decision, labels, weights = chain.decision, unseen.labels, unseen.weights
    shares = torch.zeros_like(decision.biases).index_add_(0, labels, weights / weights.mean()).log1p()
    covariates = torch.stack([shares, decision.log_class_weights, decision.biases], dim=1)
    calibration, biases = fit_calibration(unseen.scores, labels, weights, covariates)
    chain.decision = decision.replace(calibration=calibration, biases=biases)
    chain.fit_scale(unseen.measures, log_proba := chain.decision(unseen.scores), labels)
    if metric == "error":
        return []
    log_proba, labels, weights = (part.to(unseen.data.labels.device) for part in (log_proba, labels, weights))
    offsets, history = tune_offsets(
        metric if callable(metric) else METRICS[metric], log_proba, labels, weights, seed
    )
    chain.decision = chain.decision.replace(offsets=offsets.cpu())
    return history


def record(chain: Chain, unseen: Unseen, fresh: bool) -> HeldOut:
    data, labels, weights = unseen.data, unseen.labels, unseen.weights
    answer, duplicates = (
        chain.answer(chain.decision(unseen.scores), unseen.measures),
        data.duplicates.cpu()[unseen.places],
    )
    log_probas = unseen.scores.log_softmax(1), chain.decision(unseen.scores)
    return HeldOut(
        chain.decision.calibration,
        log_losses=torch.tensor([log_loss(each, labels, weights) for each in log_probas]),
        confidence=answer.confidence,
        wrong=answer.label != labels,
        weights=weights,
        groups=duplicates if data.groups is None else data.groups.cpu()[unseen.places],
        copies=duplicates.bincount()[duplicates].double(),
        fresh=torch.tensor(fresh),
        rows=data.rows[unseen.places],
        labels=labels,
        predicted=answer.label,
        probabilities=answer.probabilities.gather(1, torch.stack([labels, answer.label], dim=1)),
        label_confidence=chain.confidences(answer).gather(1, labels[:, None])[:, 0],
        familiarity=answer.familiarity,
    )
