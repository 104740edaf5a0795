"""What the held-out samples decide: the calibration, the label's rule, familiarity's scale and the
record."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from softmmp_torch.data.folds import resample
from softmmp_torch.data.inputs import TrainingData
from softmmp_torch.data.series import design_effect
from softmmp_torch.decisions.chain import Chain, Network
from softmmp_torch.decisions.decision import Decision, log_loss
from softmmp_torch.decisions.held_out import HeldOut
from softmmp_torch.decisions.metrics import METRICS, Metric, tune_offsets
from softmmp_torch.maps.base import FoldMaps
from softmmp_torch.maps.linear import LinearMap
from softmmp_torch.training.geometries import FoldGeometries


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

    def calibrated(self, decision: Decision) -> Decision:
        """Return the decision, calibrated on these scores."""
        sizes = self.examples.class_sizes
        return decision.calibrated(
            self.scores, self.labels, self.weights, sizes, self.design_effect
        )


def assemble(
    examples: TrainingData,
    fitted: FoldMaps,
    networks: Sequence[Network],
    roles: Tensor | None,
    generator: torch.Generator,
    room: int | None = None,
) -> tuple[Chain, Unseen | None]:
    """Join fold 0's map and network into a chain, not yet calibrated, and try the other folds.

    With `room`, its geometry has at most so many numbers.
    """
    folds = fitted.folds
    geometries = FoldGeometries(examples, fitted, roles, generator, room)
    scores = held_out_scores(examples, fitted, networks) if folds.n_folds > 1 else None
    # This moves what the folds' maps share too, so it must follow their scores.
    chain = Chain(fitted.maps[0], networks[0], Decision.neutral(folds.n_classes)).cpu()
    chain.geometry = geometries.of_model
    if isinstance(chain.map, LinearMap):  # A small model holds one scaling.
        chain.map = chain.map.on_scaling(chain.geometry.scaling)
        chain.geometry.borrow_scaling(chain.map.scaling)
    if scores is None:
        chain.familiarity = geometries.familiarity_without_validation()
        return chain, None
    measures = geometries.held_out_measures(scores.argmax(1))
    return chain, Unseen(examples, folds.held_out.cpu(), scores, measures)


def held_out_scores(
    examples: TrainingData, fitted: FoldMaps, networks: Sequence[Network]
) -> Tensor:
    """On the CPU, fold after fold: each held-out sample's scores by the model that never saw it."""
    scores = []
    for fold, each in list(enumerate(fitted.maps))[1:]:
        rows = fitted.folds.rows_of[fold]
        z = fitted.folds.x[fold, 0, rows]
        if examples.fresh_features is not None:
            z = torch.cat(
                [each.transform(each.scaling.in_blocks(x)) for x in examples.fresh_blocks(rows)]
            )
        scores.append(networks[fold](z))
    return torch.cat(scores).cpu()


def calibrate_chain(chain: Chain, unseen: Unseen, metric: str | Metric, seed: int) -> list[float]:
    """Fit the chain's calibration, its familiarity's scale and the offsets that serve `metric`, in
    place.

    Returns the metric after each generation of the offsets' search.
    """
    labels = unseen.labels
    weights = unseen.weights
    chain.decision = unseen.calibrated(chain.decision)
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


def record_held_out(chain: Chain, unseen: Unseen, fresh: bool) -> HeldOut:
    """The calibrated chain's answers to the unseen samples. `fresh` is as in `HeldOut`."""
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
