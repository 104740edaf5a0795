"""Soft-MMP's rounds: score all the data, select from it, and let the optimizer work on that."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from softmmp_torch import distributed
from softmmp_torch.data.folds import Folds
from softmmp_torch.nn.mixture import diagonal_coefficients
from softmmp_torch.nn.tiling import slices
from softmmp_torch.optim.base import Optimizer, State, advance
from softmmp_torch.optim.compiled import CompiledSteps
from softmmp_torch.optim.trace import Trace
from softmmp_torch.softmmp.evaluator import Evaluator, make_evaluator
from softmmp_torch.softmmp.kernels import LOSS_COST
from softmmp_torch.softmmp.loss import Loss, Pairs, select
from softmmp_torch.softmmp.shortlists import AllPairs, Shortlists, fold_densities, shortlist_length, top_two
from softmmp_torch.softmmp.space import Candidates, SearchSpace
from softmmp_torch.softmmp.start import Mixtures
from softmmp_torch.training.rounds import Review

TARGET_MULTIPLY_ADDS = 12_000_000
"""The multiply-adds for each offspring that data selection aims at, unless the classes are large."""
MIN_SELECTED = 384
MAX_LIFTED_FLOATS = 2**29
"""The most statistics kept for the evaluator: 2 GiB."""
BLOCK_PAIRS = 2**20


def make_start(
    fits: Mixtures,
    floor: float,
    counts: Tensor,
    biases: Tensor,
    folds: Folds,
    kappa: float | str,
    beta: float | str,
) -> dict[str, Tensor]:
    """All that the rounds start from. `biases` are added to the problems' log-densities, as priors are."""
    log_beta, pivot = initial_scale(fits, floor, folds)
    if not isinstance(beta, str):
        log_beta = torch.full_like(log_beta, math.log(beta))
    log_kappa = math.log(math.log(2)) - log_beta.exp() * pivot  # f = ½ at the pivot
    if not isinstance(kappa, str):
        log_kappa = torch.full_like(log_kappa, math.log(kappa))
    start = {
        **vars(fits.frames),
        "logits": fits.logits,
        "means": fits.means,
        "variances": fits.variances,
        "floor": torch.tensor(floor, dtype=torch.float64),
        "counts": counts,
        "log_kappa": log_kappa + log_beta.exp() * biases,
        "log_beta": log_beta,
        "pivot": pivot,
    }
    return {name: tensor.contiguous() for name, tensor in start.items()}


def initial_scale(start: Mixtures, floor: float, folds: Folds) -> tuple[Tensor, Tensor]:
    """Every problem's first log β, and its pivot: the log-density at which f should be ½.

    The pivot lies midway between the median own-class and the median best-rival log-density, and the
    score differs by 2 between those. A fold's classes share both, so step 0 is the EM classifier.
    """
    some = torch.randperm(len(folds.labels), generator=torch.Generator().manual_seed(0))[:10_000]
    some = some.to(folds.labels.device)
    x, labels = folds.x[:, -1, some], folds.labels[some]
    coefficients = diagonal_coefficients(start.logits, start.means, start.variances + floor)
    densities = fold_densities(start.frames, coefficients[:, None], x).view(folds.n_folds, -1, len(some))
    index = labels.expand(folds.n_folds, 1, -1)
    own = densities.gather(1, index)[:, 0].quantile(0.5, dim=1)
    rival = densities.scatter(1, index, -torch.inf).amax(1).quantile(0.5, dim=1)
    beta, pivot = 2 / (own - rival).clamp(min=1), (own + rival) / 2
    return beta.log().repeat_interleave(folds.n_classes), pivot.repeat_interleave(folds.n_classes)


@dataclass
class SoftMMPTrainer:
    folds: Folds
    space: SearchSpace
    loss: Loss
    optimizer: Optimizer
    data_selection: bool
    damping: float
    kernel: str
    compiled: CompiledSteps | None = None

    def __post_init__(self) -> None:
        self.x, self.labels = self.folds.x.flatten(1, 2), self.folds.labels.repeat(self.folds.x.shape[1])
        self.capacity = length = shortlist_length(self.labels) if self.data_selection else len(self.labels)
        (components, features), problems = self.space.shape, len(self.space.origin)
        self.lifted_shape = problems, self.space.frames.axes.shape[1], 2 * features + 1
        per_sample = math.prod(self.lifted_shape)
        if self.data_selection:
            affordable = TARGET_MULTIPLY_ADDS // (problems * components * (2 * features + LOSS_COST))
            share_of_class = min(
                len(self.labels) // (8 * self.folds.n_classes), MAX_LIFTED_FLOATS // per_sample
            )
            self.capacity = min(self.capacity, max(MIN_SELECTED, affordable, share_of_class))
        if per_sample * self.capacity > MAX_LIFTED_FLOATS:
            advice = "Lower n_features" if self.data_selection else "Turn on data_selection"
            raise ValueError(
                f"The evaluator would need {per_sample * self.capacity / 2**28:.1f} GiB, "
                f"over the limit of {MAX_LIFTED_FLOATS // 2**28} GiB. {advice}."
            )
        self.watched: AllPairs | Shortlists = AllPairs(self.space.frames, self.x)
        if length < len(self.labels):
            start = self.space.decode(torch.zeros_like(self.space.origin)[:, None])
            self.watched = Shortlists(self.space.frames, self.x, self.labels, start, length)

    def init(self) -> State:
        return self.optimizer.init(torch.zeros_like(self.space.origin), self.space.free)

    def review(self, state: State, generator: torch.Generator) -> Review:
        folds, x = self.folds, state.x[:, None]
        model = self.space.decode(x)
        scores = self.watched.scores(model)

        objectives, chosen, selected = [], [], []
        for rows, samples, pairs in self._all_pairs(scores):
            high, low = model.targets[rows].split(1, dim=2)
            tile = scores[rows].gather(2, samples)
            objectives.append(pairs.losses(tile, high, low).sum((1, 2)))
            if self.data_selection:
                places, pairs = select(tile, pairs, high, low, self.capacity, generator)
                samples = samples.gather(2, places[:, None])
            chosen.append(samples[:, 0])
            selected.append(torch.cat(pairs, dim=1))
        all_pairs = torch.cat(selected)
        counts = all_pairs[:, 2:].any(1).sum(1)  # Selection puts the padding, of weight 0, last.
        evaluator = self._evaluator(torch.cat(chosen), all_pairs, int(counts.max()))

        objective = torch.cat(objectives) + self.loss.of_model(x, model.targets, evaluator.penalties)[:, 0]
        by_fold = scores.view(folds.n_folds, folds.n_classes, -1)[..., : len(folds.labels)].mT
        return self._report(state, model, evaluator, by_fold, objective, counts)

    def advance(
        self,
        state: State,
        review: Review,
        generator: torch.Generator,
        done: int,
        until: int,
        total: int | None = None,
    ) -> State:
        assert review.objective is not None
        self.trace = Trace(self.optimizer, range(done, until), self.folds.n_classes)
        if self.compiled:
            moved = self.compiled.advance(self.trace, review.objective, state, generator)
        else:
            moved = advance(self.trace, distributed.averaged(review.objective), state, generator, done, until)
        return replace(moved, x=moved.x.lerp(state.x, self.damping))

    def model(self, state: State) -> Tensor:
        return state.x

    def network(self, model: Tensor, fold: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
        classes = slice(fold * self.folds.n_classes, (fold + 1) * self.folds.n_classes)
        decoded, frames = self.space.decode(model[:, None]), self.space.frames[classes]
        return {
            "mixture.logits": decoded.logits[classes, 0],
            "mixture.means": decoded.means[classes, 0],
            "mixture.log_variances": decoded.log_variances[classes, 0],
            "mixture.centres": frames.centres,
            "mixture.axes": frames.axes,
            "mixture.variance_floor": model.new_tensor(decoded.floor),
            "pseudo.log_kappa": decoded.scalars[classes, 0, 0],
            "pseudo.log_beta": decoded.theta[classes, 0, 1],
        }, {}

    def _all_pairs(self, scores: Tensor) -> Iterator[tuple[slice, Tensor, Pairs]]:
        """A few problems at a time: the indices of the samples that they watch, and their pairs."""
        n_classes, labels = self.folds.n_classes, self.labels
        for fold, weights in enumerate(self.folds.weights.repeat(1, self.folds.x.shape[1])):
            problems = range(fold * n_classes, (fold + 1) * n_classes)
            first, second, winner = top_two(scores[problems.start : problems.stop, 0])
            sizes = self.folds.x.shape[1] * self.folds.class_weights[fold, :, None, None]
            m, n = (size.float().clamp(min=1e-30) for size in (sizes, sizes.sum() - sizes))
            rival_weights = weights * (self.loss.rival_weight * n_classes / weights.sum())
            for block in slices(n_classes, max(1, BLOCK_PAIRS // self.watched.length)):
                classes = torch.arange(n_classes, device=labels.device)[block, None, None]
                samples = self.watched.samples(block)
                own = labels[samples] == classes
                pairs = Pairs(
                    sign=2.0 * own - 1,
                    rivals=torch.where(winner[samples] == classes, second[samples], first[samples]),
                    weights=(1 - self.loss.omega) * weights[samples] / torch.where(own, m[block], n[block]),
                    rival_weights=rival_weights[samples].expand_as(own),
                )
                yield slice(problems[block].start, problems[block].stop), samples.expand_as(own), pairs

    def _evaluator(self, chosen: Tensor, pairs: Tensor, used: int) -> Evaluator:
        """The objective on this process's share of the chosen samples, of which only `used` may count."""
        if self.data_selection and not self.compiled:  # A compiled step needs one shape in every round.
            chosen, pairs = chosen[:, : max(1, used)], pairs[..., : max(1, used)]
        chosen, pairs = distributed.shard(chosen), distributed.shard(pairs).contiguous()
        pairs[:, 2:] *= distributed.world_size()  # The processes' objectives are averaged.
        folds = torch.arange(len(chosen), device=chosen.device)[:, None] // self.folds.n_classes
        height = max(1, BLOCK_PAIRS // max(1, math.prod(self.lifted_shape[1:]) * chosen.shape[1]))
        blocks = (
            self.space.frames[rows].in_each_set(self.x[folds[rows], chosen[rows]].mT)
            for rows in slices(len(chosen), height)
        )
        return make_evaluator(self.kernel, self.space, self.loss, pairs, blocks)

    def _report(
        self,
        state: State,
        model: Candidates,
        evaluator: Evaluator,
        scores: Tensor,
        objective: Tensor,
        counts: Tensor,
    ) -> Review:
        classes = slice(self.folds.n_classes)
        objective, selected = objective[classes], counts[classes].sum() / self.folds.n_classes
        scalars = {
            "soft_target/high": float(model.targets[classes, 0, 0].mean()),
            "soft_target/low": float(model.targets[classes, 0, 1].mean()),
            "selected_share": float(selected) / len(self.labels),
        }
        if (sigma := getattr(state, "sigma", None)) is not None:
            scalars["sigma"] = float(sigma[classes].mean())
        stopped = bool(state.stopped.all())
        per_class = {"objective_per_class": objective}
        return Review(scores, float(objective.mean()), stopped, evaluator, scalars, per_class)
