"""Fitting the maps of all folds, in the few kinds among which validation then chooses."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from softmmp_torch import ranks
from softmmp_torch.learning import evidence as ev
from softmmp_torch.learning.folds import Folds, by_turns
from softmmp_torch.learning.inputs import Examples
from softmmp_torch.learning.maps import Map, evidence_of
from softmmp_torch.learning.projection import (
    Projection,
    Scaling,
    fit_projection,
    fit_scaling,
    normalised,
    principal_axes,
    within_class,
)
from softmmp_torch.nn.tiling import in_tiles

KINDS = "plain", "pooled", "mixed", "evidence"
HANDICAPS = {"plain": 1.05, "pooled": 1.05, "mixed": 1.02, "evidence": 1.0}
"""The more there is to choose within a map, the more its best score flatters it."""
MOST_CLASSES = 256
MOST_COLUMNS = 4096
"""With more classes or columns than these, the evidence would cost more than the rest of the model."""
MIXTURE = 1.0
"""In a mixed map, the evidence's deviation within a class beside that of a principal component."""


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
    examples: Examples, folds: Folds, request: MapRequest, generator: torch.Generator
) -> list[Candidate]:
    features, kinds = examples.features, [request.kind]
    if request.kind == "auto":
        affordable = folds.n_classes <= MOST_CLASSES and features.shape[2] <= MOST_COLUMNS
        kinds = list(KINDS[: 1 if folds.n_folds == 1 else 4 if affordable else 2])
    order = torch.randperm(len(folds.labels), generator=generator).to(features.device)
    rows = [order[kept[order]] for kept in folds.weights > 0]
    rows = [own[by_turns(folds.labels[own])] for own in rows]
    scalings = [fit_scaling(features[0, own], folds.labels[own], request.shared_units) for own in rows]
    learned, evidence = [()] * folds.n_folds, None
    if {"mixed", "evidence"} & set(kinds):
        learned, evidence = _learn(examples, folds, rows, scalings, request.shared_units)

    maps: dict[str, list[Map]] = {kind: [] for kind in kinds}
    for fold, (own, scaling) in enumerate(zip(rows, scalings, strict=True)):
        scaled, labels = scaling.in_blocks(features[0, own]), folds.labels[own]
        plain = fit_projection(scaled, labels, request.n_features)
        for kind, fitted in maps.items():
            if kind in ("plain", "pooled"):
                projection, parts = plain if kind == "plain" else _pooled(plain, scaled, labels), ()
            else:
                assert evidence is not None
                projection = _with_evidence(
                    plain, scaled, evidence[fold, 0, own].float(), labels, kind, request.n_features
                )
                parts = learned[fold]
            size = len((fitted[0].projection if fitted else projection).shift)
            fitted.append(ranks.agreed(Map(scaling, projection.resized(size), *parts)))
    return [
        Candidate(kind, maps[kind], None if maps[kind][0].views is None else evidence, features, folds)
        for kind in kinds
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
    axes = torch.block_diag(plain.matrix, MIXTURE * axes)
    if axes.shape[1] > most:
        axes = axes @ principal_axes((both - both.mean(0)) @ axes, most)
    return normalised(axes, both, labels)


def _learn(
    examples: Examples, folds: Folds, rows: list[Tensor], scalings: list[Scaling], shared_units: bool
) -> tuple[list[Any], Tensor]:
    """Each fold's warp and views, and all the samples' evidence. The first fold chooses the penalties."""
    features = examples.features
    targets = functional.one_hot(folds.labels).float()
    targets -= targets.mean(0)
    # Left out alone, a sample would still be known by its duplicates.
    twins = (examples.duplicates * folds.n_classes + folds.labels).unique(return_inverse=True)[1]
    weights = torch.zeros_like(folds.sample_weights).index_add_(0, twins, folds.sample_weights)
    first = twins.new_zeros(len(twins)).scatter_reduce_(
        0, twins, torch.arange(len(twins), device=twins.device), "amin", include_self=False
    )[twins]

    warps, learners, taught = [], [], []
    for own, scaling in zip(rows, scalings, strict=True):
        own = own[first[own] == own][: ev.MOST_ROWS // len(features)]
        scaled = scaling.in_blocks(features[:, own].flatten(0, 1))
        warps.append(warp := ev.fit_warp(scaled[: len(own)], shared_units))
        x = in_tiles(warp, scaled, 64 * scaled.shape[1]).unflatten(0, (len(features), -1))
        sources = torch.cat([torch.arange(scaled.shape[1], device=x.device), warp.ranked])
        landmarks = ev.LANDMARKS_OF_ONE_VIEW if scaled.shape[1] > ev.WIDE else ev.LANDMARKS
        learners.append(
            ev.Learner(x, targets[own], weights[twins[own]] / weights[twins[own]].mean(), sources, landmarks)
        )
        taught.append(own)

    penalties = ev.PENALTIES if learners[0].exact else ev.PENALTIES[1:2]
    for view in range(ev.VIEWS):
        if view:
            alike = learners[0].steepen()
            if shared_units or (view == 1 and alike > ev.EVEN and features.shape[2] > ev.WIDE):
                break
            for learner in learners[1:]:
                learner.steepen()
        chosen = ranks.agreed(learners[0].fit_next(penalties))
        for learner in learners[1:]:
            learner.fit_next((chosen,))
        penalties = tuple(p for p in penalties if p >= chosen / 11)

    def evidence_in(fold: int, shares: list[float], x: Tensor) -> Tensor:
        return evidence_of(scalings[fold].in_blocks(x), warps[fold], learners[fold].views(shares))

    n_views = len(learners[0].fitted)
    shares = [1 / n_views] * n_views
    if folds.n_folds > 1 and n_views > 1:
        held_out = [features[0, folds.held_out_by == fold] for fold in range(folds.n_folds)]
        by_view = [
            torch.cat([evidence_in(f, alone, held_out[f]) for f in range(1, folds.n_folds)])
            for alone in torch.eye(n_views).tolist()
        ]
        shares = ranks.agreed(
            ev.weigh_views(
                torch.stack(by_view), targets[folds.held_out], folds.sample_weights[folds.held_out]
            )
        )

    evidence = features.new_empty(folds.n_folds, len(features), *targets.shape, dtype=torch.float32)
    for fold, own in enumerate(taught):
        # A class of one or two samples could not be known by the rest of them.
        numerous = folds.labels[own].bincount()[folds.labels[own]] > 2
        rest = (first == torch.arange(len(first), device=first.device)).index_fill_(0, own[numerous], False)
        evidence[fold][:, rest] = evidence_in(fold, shares, features[:, rest].flatten(0, 1)).view(
            len(features), -1, folds.n_classes
        )
        evidence[fold][:, own[numerous]] = learners[fold].left_out(shares)[:, numerous]
    learned = [(warp, learner.views(shares)) for warp, learner in zip(warps, learners, strict=True)]
    return learned, ranks.agreed(evidence[:, :, first].nan_to_num_().clamp_(-4, 4).half())
