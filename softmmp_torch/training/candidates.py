"""Fitting the maps of all folds, in the few kinds among which validation then chooses."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from softmmp_torch import distributed
from softmmp_torch.maps.base import Map
from softmmp_torch.maps.feature_weights import learn
from softmmp_torch.maps.projection import (
    Projection,
    fit_projection,
    fit_scaling,
    normalised,
    principal_axes,
    within_class,
)
from softmmp_torch.training.folds import Folds, stratified_order
from softmmp_torch.training.inputs import TrainingData

KINDS = "plain", "pooled", "mixed", "evidence"
HANDICAPS = {"plain": 1.05, "pooled": 1.05, "mixed": 1.02, "evidence": 1.0}
"""The more there is to choose within a map, the more its best score flatters it."""
MAX_KERNEL_CLASSES = 256
MAX_KERNEL_COLUMNS = 4096
"""With more classes or columns than these, the evidence would cost more than the rest of the model."""


@dataclass(frozen=True)
class MapRequest:
    kind: str
    """One of `KINDS`, or "auto" for all that the data allows."""
    n_features: int
    shared_units: bool


@dataclass(frozen=True)
class Candidate:
    """One kind of map, for every fold."""

    kind: str
    maps: list[Map]
    evidence: Tensor | None
    """`[folds, versions, samples, classes]`, from views that did not train on the sample, in float16."""
    features: Tensor
    split: Folds

    @cached_property
    def folds(self) -> Folds:
        """With the samples as each fold's map shows them."""
        evidence = [None] * len(self.maps) if self.evidence is None else self.evidence
        pairs = zip(self.maps, evidence, strict=True)
        return replace(
            self.split, x=torch.stack([each.for_training(self.features, own) for each, own in pairs])
        )


def fit_candidates(
    examples: TrainingData, folds: Folds, request: MapRequest, generator: torch.Generator
) -> list[Candidate]:
    features, kinds = examples.features, [request.kind]
    if request.kind == "auto":
        affordable = folds.n_classes <= MAX_KERNEL_CLASSES and features.shape[2] <= MAX_KERNEL_COLUMNS
        kinds = list(KINDS[: 1 if folds.n_folds == 1 else 4 if affordable else 2])
    order = torch.randperm(len(folds.labels), generator=generator).to(features.device)
    rows = [order[kept[order]] for kept in folds.weights > 0]
    rows = [own[stratified_order(folds.labels[own])] for own in rows]
    scalings = [fit_scaling(features[0, own], folds.labels[own], request.shared_units) for own in rows]
    learned = (
        learn(examples, folds, rows, scalings, request.shared_units)
        if {"mixed", "evidence"} & set(kinds)
        else None
    )

    maps: dict[str, list[Map]] = {kind: [] for kind in kinds}
    for fold, (own, scaling) in enumerate(zip(rows, scalings, strict=True)):
        scaled, labels = scaling.in_blocks(features[0, own]), folds.labels[own]
        plain = fit_projection(scaled, labels, request.n_features)
        for kind, fitted in maps.items():
            if learned and kind in ("mixed", "evidence"):
                evidence = learned.evidence[fold, 0, own].float()
                new = Map(
                    scaling,
                    _with_evidence(plain, scaled, evidence, labels, kind, request.n_features),
                    *learned.parts[fold],
                )
            else:
                new = Map(scaling, plain if kind == "plain" else _pooled(plain, scaled, labels))
            new.projection = new.projection.resized(len((fitted[0] if fitted else new).projection.shift))
            fitted.append(distributed.broadcast(new))
    return [
        Candidate(kind, fitted, learned.evidence if learned and fitted[0].views else None, features, folds)
        for kind, fitted in maps.items()
    ]


def _pooled(plain: Projection, scaled: Tensor, labels: Tensor) -> Projection:
    """Makes the pooled covariance nearly round. A variance floor then shrinks each class's towards it."""
    return normalised(plain.matrix @ _whitening(plain(scaled), labels), scaled, labels)


def _whitening(z: Tensor, labels: Tensor) -> Tensor:
    residuals = within_class(z, labels).double()
    variances, axes = torch.linalg.eigh(residuals.T @ residuals / len(z))
    ridge = variances.mean() * (0.01 + z.shape[1] / len(z)) + 1e-6 * z.var(0, correction=0).mean() + 1e-12
    return (axes / (variances.relu() + ridge).sqrt()).float()


def _with_evidence(
    plain: Projection, scaled: Tensor, evidence: Tensor, labels: Tensor, kind: str, most: int
) -> Projection:
    """From the scaled features and the evidence side by side."""
    n_axes = evidence.shape[1] - 1 if kind == "mixed" else min(most, evidence.shape[1] - 1)
    axes = normalised(principal_axes(evidence - evidence.mean(0), n_axes), evidence, labels).matrix
    both = torch.cat([scaled, evidence], dim=1)
    if kind == "evidence":
        return normalised(functional.pad(axes, (0, 0, scaled.shape[1], 0)), both, labels)
    axes = torch.block_diag(plain.matrix, axes)
    if axes.shape[1] > most:
        axes = axes @ principal_axes((both - both.mean(0)) @ axes, most)
    return normalised(axes, both, labels)
