"""Fitting the kernel ridge ensemble: its feature weights, its ridge penalties and its members'
shares."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import nnls
from scipy.special import fdtrc
from scipy.stats import false_discovery_control
from torch import Tensor
from torch.nn import functional

from softmmp_torch import distributed
from softmmp_torch.data.folds import flattened
from softmmp_torch.data.microaggregation import is_first
from softmmp_torch.devices import secret_generator
from softmmp_torch.linalg import matmul, within_class
from softmmp_torch.maps.base import MapData
from softmmp_torch.maps.kernel_ridge import (
    KernelRidgeEnsemble,
    Solution,
    Warp,
    evidence_of,
    fit_warp,
    group_rows,
    kernel,
    solve,
    squared_distances,
)
from softmmp_torch.maps.pseudo_inputs import draw_pseudo_inputs
from softmmp_torch.maps.recipes import KernelRecipe
from softmmp_torch.nn.tiling import in_tiles

MAX_CLASSES, MAX_LANDMARK_VALUES = 256, 2**22
"""With more classes, or more values in its landmarks, the kernel costs more than all the rest."""
FALSE_DISCOVERIES = 0.05
WIDE_COLUMNS = 100
"""A table of more columns than this gets one member only, unless they differ in relevance."""
MAX_WEIGHT_SIMILARITY = 0.8
"""Feature weights that are this like the first member's would only repeat it."""
GRADIENT_SAMPLES, GRADIENT_OUTPUTS = 400, 6
EQUAL_SHARES_PRIOR = 120.0
"""The pull towards equal shares for the members, in typical squared errors."""
MIN_RELATIVE_SHARE = 0.1
"""A member with less than this of the largest share is not worth its cost in a prediction."""


@dataclass(frozen=True)
class FoldEnsemble:
    warp: Warp
    ensemble: KernelRidgeEnsemble
    evidence: Tensor
    """`[augmentations, samples, classes]` in float16: leave-one-out predictions."""


def kernel_is_affordable(data: MapData) -> bool:
    _, samples, columns = data.features.shape
    values = min(samples, data.kernel.max_landmarks) * columns
    return data.folds.n_classes <= MAX_CLASSES and values <= MAX_LANDMARK_VALUES


def screen(x: Tensor, labels: Tensor) -> Tensor:
    """First feature weights for more columns than samples, where an even kernel would see only
    noise.

    A column's squared weight is its F statistic's excess over chance, if Benjamini and Hochberg's
    test finds it. The others share their mean excess, so that many weak columns still count.
    """
    samples, columns = x.shape
    classes = len(labels.unique())
    within = within_class(x, labels).square().sum(0)
    total = (x - x.mean(0)).square().sum(0)
    freedom = max(1, classes - 1), max(1, samples - classes)
    ratios = (
        (total - within) / within.maximum(1e-3 * total).clamp(min=1e-30) * freedom[1] / freedom[0]
    )
    ratios = ratios.cpu()
    varies = (total > 0).cpu()
    p_values = false_discovery_control(fdtrc(*freedom, ratios.relu().numpy()))
    found = torch.from_numpy(p_values < FALSE_DISCOVERIES)
    if not found.any():
        return torch.ones(columns, device=x.device)
    rest = (ratios[varies & ~found].mean().nan_to_num() - 1).clamp(min=1 / columns)
    squares = (ratios - 1).where(found, rest)
    return (squares / squares.max()).sqrt().to(x.device)


@dataclass(frozen=True)
class Member:
    """One fitted regression of the ensemble."""

    scales: Tensor
    landmarks: Tensor
    solution: Solution


class EnsembleBuilder:
    """One fold's members, fitted in turn. Each weighs the features as the last one used them."""

    def __init__(
        self,
        scaled: Tensor,
        targets: Tensor,
        weights: Tensor,
        subjects: Tensor,
        duplicates: Tensor,
        units: Tensor,
        own_units: Tensor,
        recipe: KernelRecipe,
        noise: np.random.Generator,
    ) -> None:
        """`scaled` is `[augmentations, samples, columns]`, in a random order, with their
        `subjects`."""
        augmentations, samples, columns = scaled.shape
        self.targets = targets
        self.labels = targets.argmax(1)
        self.weights = weights / weights.mean()
        self.steady_weights = flattened(self.weights, self.labels, targets.shape[1])
        self.subjects = subjects
        self.noise = noise
        self.recipe = recipe
        self.groups = group_rows(units)
        # Copies count once, or the mean of ten neighbouring values could be one row's.
        self.warp = fit_warp(scaled[0, is_first(duplicates)], own_units)
        self.x = in_tiles(self.warp, scaled.flatten(0, 1), 16 * columns).unflatten(
            0, scaled.shape[:2]
        )
        self.variances = self.x[0].var(0, correction=0)
        self.sources = torch.cat([torch.arange(columns, device=scaled.device), self.warp.ranked])
        self.feature_weights = (
            torch.arange(len(self.sources), device=scaled.device) < columns
        ).float()
        if columns > samples:
            self.feature_weights[:columns] = screen(scaled[0], self.labels).where(own_units, 1)
        self.members: list[Member] = []
        by_size = int(recipe.landmarks_per_root * (augmentations * samples) ** 0.5)
        by_classes = recipe.landmarks_per_class * targets.shape[1]
        self.n_landmarks = min(
            recipe.max_landmarks, max(min(recipe.usual_landmarks, by_size), by_classes)
        )

    def fit_next(self, penalties: tuple[float, ...]) -> float:
        """Add a member with the penalty of least leave-one-out error, and return that penalty."""
        total_variance = self.feature_weights.square() @ self.variances
        scales = self.feature_weights / total_variance.sqrt().clamp(min=1e-12)
        drawn = draw_pseudo_inputs(
            self.x[0], scales, self.labels, self.subjects, self.n_landmarks, self.noise
        )
        landmarks = self.warp.reconciled(drawn)
        kind = len(self.members)
        solution = solve(
            kind,
            self.x * scales,
            landmarks * scales,
            self.targets,
            self.weights,
            self.groups,
            penalties,
            self.steady_weights,
        )
        self.members.append(Member(scales, landmarks, solution))
        return solution.penalty

    def update_feature_weights(self) -> float:
        """Take them from the last member's mean squared gradient. Returns their similarity to its
        own."""
        last = self.members[-1]
        scales = last.scales
        x = self.x[0, :GRADIENT_SAMPLES] * scales
        landmarks = last.landmarks * scales
        coefficients = last.solution.coefficients
        # A projection keeps the mean square.
        if (classes := coefficients.shape[1]) > GRADIENT_OUTPUTS:
            mixtures = torch.randn(
                classes, GRADIENT_OUTPUTS, generator=torch.Generator().manual_seed(0)
            )
            coefficients = coefficients @ mixtures.to(x)
        if len(self.members) < 3:
            derivative = kernel(0, x, landmarks)
        else:
            derivative = (-squared_distances(x, landmarks).relu().sqrt()).exp()
        pulls = (coefficients[..., None] * landmarks[:, None]).flatten(1)
        sums = matmul(derivative, pulls).view(len(x), -1, x.shape[1])
        squares = (sums - (derivative @ coefficients)[..., None] * x[:, None]).square().mean((0, 1))
        squares /= squares.max().clamp(min=1e-30)
        gradients = squares.sqrt() * scales
        # The first member has no ranks, which then start out as their columns do.
        self.feature_weights = gradients[self.sources] if len(self.members) == 1 else gradients
        before = scales.square() * self.variances
        return float((before @ squares).square() / (before @ squares.square()).clamp(min=1e-30))

    def fit_as_leader(self, most: int, wide: bool) -> tuple[float, ...]:
        """Fit up to `most` members. Choose their penalties, and whether each is worth its cost."""
        penalties: tuple[float, ...] = self.recipe.penalties
        chosen = []
        for member in range(most):
            similarity = distributed.broadcast(self.update_feature_weights()) if member else 0
            if wide and member == 1 and similarity > MAX_WEIGHT_SIMILARITY:
                break
            penalty = distributed.broadcast(self.fit_next(penalties))
            chosen.append(penalty)
            penalties = self.recipe.penalties[max(0, self.recipe.penalties.index(penalty) - 1) :]
        return tuple(chosen)

    def follow(self, penalties: tuple[float, ...]) -> None:
        """Fit the members that another fold has chosen."""
        for penalty in penalties:
            if self.members:
                self.update_feature_weights()
            self.fit_next((penalty,))


@dataclass(frozen=True)
class FoldMembers:
    """One fold's members, before they have their shares."""

    warp: Warp
    members: list[Member]
    penalties: tuple[float, ...]
    """One for each member. The first validation fold chooses them for all folds."""
    evidence: Tensor
    """`[members, augmentations, samples, classes]` in float16: leave-one-out predictions."""


def fit_ensemble(data: MapData, fold: int) -> FoldEnsemble:
    fitted = data.cached(fit_members, fold)
    shares = data.cached(_member_shares)
    parts = (share * own.float() for share, own in zip(shares, fitted.evidence, strict=True))
    evidence = distributed.broadcast(torch.as_tensor(sum(parts)).half())
    return FoldEnsemble(fitted.warp, _weighted_mean(fitted.members, shares), evidence)


def fit_members(data: MapData, fold: int) -> FoldMembers:
    """Fit one fold's members. The first validation fold leads, and the others follow it."""
    folds = data.folds
    targets = _centred_indicators(folds.labels)
    own = data.rows[fold][: data.kernel_samples]
    most_rows = min(data.kernel_samples, len(folds.labels))
    augmentations = min(len(data.features), data.kernel_samples // most_rows)

    leader = min(1, folds.n_folds - 1)
    penalties = None if fold == leader else data.cached(fit_members, leader).penalties
    scaled = data.scaled(fold, slice(None), len(data.features))
    builder = EnsembleBuilder(
        scaled[:augmentations, own],
        targets[own],
        folds.sample_weights[own],
        data.subjects[own],
        data.duplicates[own],
        data.units[own],
        data.own_units(scaled.shape[2]),
        data.kernel,
        secret_generator(data.secret, f"landmarks {fold}"),
    )
    if penalties:
        builder.follow(penalties)
    else:
        most = 1 if data.shared_units else data.kernel.members
        penalties = builder.fit_as_leader(most, wide=data.features.shape[2] > WIDE_COLUMNS)

    members = builder.members
    residuals = torch.stack([member.solution.residuals for member in members])
    left_out = torch.stack([member.solution.left_out for member in members])
    evidence = scaled.new_empty(len(members), len(scaled), *targets.shape)
    unknown = torch.ones_like(scaled[..., 0], dtype=torch.bool)
    if augmentations == 1:  # The solver has already predicted what it was fitted on.
        evidence[:, 0, own] = targets[own] - residuals
        unknown[0, own] = False
    others = scaled[unknown]
    for place, alone in enumerate(torch.eye(len(members)).tolist()):
        evidence[place, unknown] = evidence_of(others, builder.warp, _weighted_mean(members, alone))
    corrections = torch.zeros_like(evidence[:, 0])
    corrections[:, own] = residuals - left_out
    corrections[:, data.rows_of_small_classes] = 0
    evidence += corrections[:, None]
    return FoldMembers(
        builder.warp, members, penalties, evidence.nan_to_num_().clamp_(-4, 4).half()
    )


def _centred_indicators(labels: Tensor) -> Tensor:
    indicators = functional.one_hot(labels).float()
    return indicators - indicators.mean(0)


def _weighted_mean(members: list[Member], shares: list[float]) -> KernelRidgeEnsemble:
    """The ensemble of the members, without those of no share."""
    kept = [place for place, share in enumerate(shares) if share > 0]
    return KernelRidgeEnsemble(
        landmarks=torch.stack([members[i].landmarks for i in kept]),
        feature_weights=torch.stack([members[i].scales for i in kept]),
        kernels=torch.tensor(kept, device=members[0].scales.device),
        coefficients=torch.stack([shares[i] * members[i].solution.coefficients for i in kept]),
        offset=torch.stack([shares[i] * members[i].solution.offset for i in kept]).sum(0),
    )


def _member_shares(data: MapData) -> list[float]:
    """Stacking by non-negative least squares, on the held-out samples."""
    folds = data.folds
    members = len(data.cached(fit_members, folds.n_folds - 1).members)
    if folds.n_folds == 1 or members == 1:
        return [1 / members] * members
    by_fold = [
        data.cached(fit_members, fold).evidence[:, 0, folds.held_out_by == fold]
        for fold in range(1, folds.n_folds)
    ]
    held_out = torch.cat(by_fold, dim=1).transpose(0, 1).float()
    targets = _centred_indicators(folds.labels)
    weights = folds.steady_weights[folds.held_out]
    roots = (weights / weights.mean()).sqrt()[:, None]
    design = (held_out.mT * roots[..., None]).flatten(0, 1).cpu().double().numpy()
    wanted = (targets[folds.held_out] * roots).flatten().cpu().double().numpy()
    prior = np.sqrt(EQUAL_SHARES_PRIOR * np.mean((design.mean(1) - wanted) ** 2)) + 1e-6
    equal = np.full(members, prior / members)
    shares, _ = nnls(np.vstack([design, prior * np.eye(members)]), np.append(wanted, equal))
    shares = np.where(shares >= MIN_RELATIVE_SHARE * shares.max(), shares + 1e-9, 0)
    return distributed.broadcast((shares / shares.sum()).tolist())
