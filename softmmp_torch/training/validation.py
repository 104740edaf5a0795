"""What the held-out samples tell: the calibration, the scale of familiarity, and the reject thresholds."""

from collections.abc import Sequence

import torch
from torch import Tensor

from softmmp_torch.chain import Chain, Network
from softmmp_torch.decisions.calibration import fit_calibration, log_loss
from softmmp_torch.decisions.decision import Decision
from softmmp_torch.decisions.familiarity import EXEMPLARS, MAX_AXES, Geometry, fit_familiarity, fit_geometry
from softmmp_torch.decisions.held_out import HeldOut
from softmmp_torch.folds import Folds, assign_folds
from softmmp_torch.maps.base import Map
from softmmp_torch.maps.scaling import Scaling, fit_scaling
from softmmp_torch.training.inputs import TrainingData


def finish(
    examples: TrainingData,
    folds: Folds,
    maps: Sequence[Map],
    networks: Sequence[Network],
    shared_units: bool,
    generator: torch.Generator,
) -> tuple[Chain, HeldOut | None]:
    """Join fold 0's map and network into a chain, with what the other folds show on unseen samples."""
    x, labels = examples.features[0], folds.labels
    order = torch.randperm(len(x), generator=generator).to(x.device)

    # A fold's distances must be like the final model's: so few axes, and no more exemplars than a fold has.
    unseen = (
        folds.held_out_by if folds.n_folds > 1 else assign_folds(labels, 0.2, generator, examples.units)
    ) == 1
    sizes = min(MAX_AXES, max(16, len(x) // 8)), min(EXEMPLARS, int((~unseen).sum()))

    def geometry(rows: Tensor, scaling: Scaling) -> Geometry:
        chosen = order[rows[order]]
        return fit_geometry(x[chosen], labels[chosen], scaling, folds.n_classes, *sizes)

    final = geometry(folds.weights[0] > 0, maps[0].scaling)
    if folds.n_folds == 1:  # Familiarity needs unseen samples all the same, but no network for them.
        seen, unseen = (~unseen, unseen) if unseen.any() else (~unseen, ~unseen)
        scaling = fit_scaling(x[seen], labels[seen], shared_units)
        familiarity = fit_familiarity(_measure(geometry(seen, scaling), scaling, x[unseen], labels[unseen]))
        decision = Decision(calibration=torch.ones(2))
        return Chain(maps[0], networks[0], decision, geometry=final, familiarity=familiarity).cpu(), None

    parts = []
    for fold in range(1, folds.n_folds):
        rows, scaling = folds.held_out_by == fold, maps[fold].scaling
        scores = networks[fold](folds.x[fold, 0, rows])
        parts.append((scores, _measure(geometry(~rows, scaling), scaling, x[rows], scores.argmax(1))))
    scores, measures = (torch.cat(part).cpu() for part in zip(*parts, strict=True))
    truth, weights, duplicates = (
        t[folds.held_out].cpu() for t in (labels, examples.weights, examples.duplicates)
    )

    decision = Decision(
        calibration=fit_calibration(scores, truth, folds.sample_weights[folds.held_out].cpu())
    )
    familiarity, log_proba = fit_familiarity(measures), decision(scores)
    validation = HeldOut(
        decision.calibration,
        log_losses=torch.tensor(
            [log_loss(each, truth, weights) for each in (scores.log_softmax(1), log_proba)]
        ),
        confidence=decision.confidence(log_proba, familiarity(measures).double()),
        wrong=scores.argmax(1) != truth,
        weights=weights,
        repeats=duplicates.bincount()[duplicates].double().mean(),
    )
    return Chain(maps[0], networks[0], decision, geometry=final, familiarity=familiarity).cpu(), validation


def _measure(geometry: Geometry, scaling: Scaling, x: Tensor, classes: Tensor) -> Tensor:
    placed = Geometry(**{name: tensor.to(x.dtype) for name, tensor in geometry.state_dict().items()})
    parts = zip(x.split(2048), classes.split(2048), strict=True)
    return torch.cat([placed(rows, scaling, predicted) for rows, predicted in parts]).float()
