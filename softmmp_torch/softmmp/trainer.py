"""Soft-MMP's rounds: score all the data, select from it, and let the optimizer work on that."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Generator, Tensor

from softmmp_torch import distributed
from softmmp_torch.data.folds import Folds
from softmmp_torch.nn.soft_mmp import pseudo_probability
from softmmp_torch.nn.tiling import slices
from softmmp_torch.optim.base import Optimizer, State
from softmmp_torch.optim.compiled import CompiledSteps
from softmmp_torch.optim.trace import Trace
from softmmp_torch.softmmp.evaluator import make_evaluator
from softmmp_torch.softmmp.evaluator.base import Evaluator
from softmmp_torch.softmmp.evaluator.kernels import LOSS_COST
from softmmp_torch.softmmp.loss import Loss, Pairs, select
from softmmp_torch.softmmp.shortlists import AllPairs, Shortlists, shortlist_length, top_two
from softmmp_torch.softmmp.space import Candidates, SearchSpace
from softmmp_torch.training.rounds import ValidationStep

TARGET_MULTIPLY_ADDS = 12_000_000
"""The multiply-adds for each offspring that data selection aims at, unless the classes are
large."""
MIN_SELECTED = 384
MAX_LIFTED_FLOATS = 2**29
"""The most statistics kept for the evaluator: 2 GiB."""
BLOCK_PAIRS = 2**20
HISTOGRAM_SAMPLES = 2000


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
        self.x = self.folds.x.flatten(1, 2)
        self.labels = self.folds.labels.repeat(self.folds.x.shape[1])
        self.capacity = length = (
            shortlist_length(self.labels) if self.data_selection else len(self.labels)
        )
        components, features = self.space.shape
        problems = len(self.space.origin)
        self.lifted_shape = problems, self.space.frames.axes.shape[1], 2 * features + 1
        per_sample = math.prod(self.lifted_shape)
        if self.data_selection:
            affordable = TARGET_MULTIPLY_ADDS // (
                problems * components * (2 * features + LOSS_COST)
            )
            share_of_class = len(self.labels) // (8 * self.folds.n_classes)
            share_of_class = min(share_of_class, MAX_LIFTED_FLOATS // per_sample)
            self.capacity = min(self.capacity, max(MIN_SELECTED, affordable, share_of_class))
        if per_sample * self.capacity > MAX_LIFTED_FLOATS:
            advice = "Lower n_features" if self.data_selection else "Turn on data_selection"
            raise ValueError(
                f"The evaluator would need {per_sample * self.capacity / 2**28:.1f} GiB, "
                f"over the limit of {MAX_LIFTED_FLOATS // 2**28} GiB. {advice}."
            )
        self.validated: AllPairs | Shortlists = AllPairs(self.space.frames, self.x)
        if length < len(self.labels):
            start = self.space.decode(torch.zeros_like(self.space.origin)[:, None])
            self.validated = Shortlists(self.space.frames, self.x, self.labels, start, length)

    def init(self) -> State:
        return self.optimizer.init(torch.zeros_like(self.space.origin), self.space.free)

    def validate(self, state: State, generator: Generator) -> ValidationStep:
        folds = self.folds
        x = state.x[:, None]
        model = self.space.decode(x)
        scores = self.validated.scores(model)

        objectives = []
        chosen = []
        selected = []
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

        objective = (
            torch.cat(objectives) + self.loss.of_model(x, model.targets, evaluator.penalties)[:, 0]
        )
        by_fold = scores.view(folds.n_folds, folds.n_classes, -1)[..., : len(folds.labels)].mT
        objective = objective[: folds.n_classes]
        stopped = bool(state.stopped.all())
        scalars = self._scalars(state, model, counts)
        per_class = {"objective_per_class": objective}
        histograms = _pseudo_probabilities(by_fold[0], folds.labels)
        mean = float(objective.mean())
        return ValidationStep(
            by_fold, mean, stopped, evaluator, scalars, per_class, histograms=histograms
        )

    def advance(
        self,
        state: State,
        validation: ValidationStep,
        generator: Generator,
        steps: range,
        total: int,
    ) -> State:
        assert validation.objective is not None
        self.trace = Trace(self.optimizer, steps, self.folds.n_classes)
        if self.compiled:
            moved = self.compiled.advance(self.trace, validation.objective, state, generator)
        else:
            moved = self.trace.advance(distributed.averaged(validation.objective), state, generator)
        return replace(moved, x=moved.x.lerp(state.x, self.damping)).on_new_objective()

    def model(self, state: State) -> Tensor:
        return state.x

    def network(self, model: Tensor, fold: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
        classes = slice(fold * self.folds.n_classes, (fold + 1) * self.folds.n_classes)
        decoded = self.space.decode(model[:, None])
        frames = self.space.frames[classes]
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
        n_classes = self.folds.n_classes
        labels = self.labels
        for fold, weights in enumerate(self.folds.weights.repeat(1, self.folds.x.shape[1])):
            start = fold * n_classes
            first, second, winner = top_two(scores[start : start + n_classes, 0])
            sizes = self.folds.x.shape[1] * self.folds.class_weights[fold, :, None, None]
            m, n = (size.float().clamp(min=1e-30) for size in (sizes, sizes.sum() - sizes))
            rival_weights = weights * (self.loss.rival_weight * n_classes / weights.sum())
            for block in slices(n_classes, max(1, BLOCK_PAIRS // self.validated.length)):
                classes = torch.arange(n_classes, device=labels.device)[block, None, None]
                samples = self.validated.samples(block)
                own = labels[samples] == classes
                pairs = Pairs(
                    sign=2.0 * own - 1,
                    rivals=torch.where(winner[samples] == classes, second[samples], first[samples]),
                    weights=(1 - self.loss.omega)
                    * weights[samples]
                    / torch.where(own, m[block], n[block]),
                    rival_weights=rival_weights[samples].expand_as(own),
                )
                yield slice(start + block.start, start + block.stop), samples.expand_as(own), pairs

    def _evaluator(self, chosen: Tensor, pairs: Tensor, used: int) -> Evaluator:
        """The objective on this process's share of the chosen samples, of which only `used` may
        count."""
        # A compiled step needs one shape in every round.
        if self.data_selection and not self.compiled:
            chosen = chosen[:, : max(1, used)]
            pairs = pairs[..., : max(1, used)]
        chosen = distributed.shard(chosen)
        pairs = distributed.shard(pairs).contiguous()
        pairs[:, 2:] *= distributed.world_size()  # The processes' objectives are averaged.
        folds = torch.arange(len(chosen), device=chosen.device)[:, None] // self.folds.n_classes
        height = max(1, BLOCK_PAIRS // max(1, math.prod(self.lifted_shape[1:]) * chosen.shape[1]))
        blocks = (
            self.space.frames[rows].turn(self.x[folds[rows], chosen[rows]].mT)
            for rows in slices(len(chosen), height)
        )
        return make_evaluator(self.kernel, self.space, self.loss, pairs, blocks)

    def _scalars(self, state: State, model: Candidates, counts: Tensor) -> dict[str, float]:
        """TensorBoard's curves, which are of fold 0."""
        classes = slice(self.folds.n_classes)
        log_kappa, beta, high, low = model.scalars[classes, 0].mean(0).tolist()
        scalars = {
            "pseudo_probability/log_kappa": log_kappa,
            "pseudo_probability/beta": beta,
            "soft_target/high": high,
            "soft_target/low": low,
            "selected_share": float(counts[classes].sum() / self.folds.n_classes)
            / len(self.labels),
        }
        if (sigma := getattr(state, "sigma", None)) is not None:
            scalars["sigma"] = float(sigma[classes].mean())
        return scalars


def _pseudo_probabilities(scores: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Eq. 1 of some samples, for their own class and for its best rival. The soft targets part the
    two."""
    step = 1 + len(labels) // HISTOGRAM_SAMPLES
    scores = scores[::step]
    labels = labels[::step, None]
    own = scores.gather(1, labels)[:, 0]
    rival = scores.scatter(1, labels, -torch.inf).amax(1)
    by_tag = {"soft_target/own": own, "soft_target/rival": rival}
    return {tag: pseudo_probability(each).nan_to_num() for tag, each in by_tag.items()}
