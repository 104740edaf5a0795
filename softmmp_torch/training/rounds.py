"""Training in rounds: a few optimizer steps, then a review on all the data.

Each round draws from a generator seeded by its own number. So a checkpoint taken at a review
holds all there is to know, and a resumed run repeats an unbroken one bit for bit.
"""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Generator, Tensor

from softmmp_torch import distributed
from softmmp_torch.data.folds import Folds, error_rate
from softmmp_torch.devices import seeded
from softmmp_torch.optim.base import Objective
from softmmp_torch.optim.trace import Trace
from softmmp_torch.states import flatten, unflatten

MIN_GAIN = 0.01
"""Training goes on while the validation score falls by this share within `patience` iterations."""
SUMMARY = "iteration", "objective/mean", "error/train", "error/val", "brier/val"
SPENT = "evaluations", "seconds"


@dataclass(frozen=True)
class Budget:
    """The first limit to be reached ends the training. At least one is set."""

    iterations: int | None
    evaluations: int | None = None
    seconds: float | None = None

    def total(self, done: int, evaluations: float, seconds: float) -> int:
        """The iterations that it allows, going by what the first `done` have taken. One tells the rate."""
        rates = (self.evaluations, evaluations), (self.seconds, seconds)
        limits = [
            int(done * most / spent) if spent else done + 1 for most, spent in rates if most is not None
        ]
        return min(limits if self.iterations is None else [*limits, self.iterations])


@dataclass(frozen=True)
class Review:
    """What a trainer sees when it looks at all the data."""

    scores: Tensor
    """`[folds, samples, classes]`: the highest wins."""
    objective_value: float
    stopped: bool
    objective: Objective | None = None
    """What the optimizer minimises in the next round, if the trainer prepares that here."""
    scalars: dict[str, float] = field(default_factory=dict)
    per_class: dict[str, Tensor] = field(default_factory=dict)
    matrices: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Progress:
    """What the `callback` of `fit` is given after each round."""

    iteration: int
    max_iter: int
    """The iterations in all. With a budget in evaluations or seconds, this is an estimate."""
    last: bool
    scalars: dict[str, float]
    """Named as in TensorBoard: "objective/mean", "error/train", "error/val" and the model's own."""
    matrices: dict[str, Tensor]
    """For pictures. In the last round they show the iterate that is kept."""
    checkpoint: dict[str, Tensor]
    """Give this to `fit(resume=...)` to go on from here. Save or clone it during the call."""
    steps: range = range(0)
    """The numbers of the optimizer's steps in the round before."""
    generations: dict[str, list[float]] = field(default_factory=dict)
    """A value for each of those steps, named as in TensorBoard."""


class Trainer(Protocol):
    """One model's training on one `Folds`. Its state is a dataclass of tensors."""

    trace: Trace
    """The record of the steps that the last `advance` took."""

    def init(self) -> Any:
        """The state at step 0."""

    def review(self, state: Any, generator: Generator) -> Review:
        """Look at all the data, and prepare the next round."""

    def advance(self, state: Any, review: Review, generator: Generator, steps: range, total: int) -> Any:
        """Take these iterations, counted from 0, of `total` in all, as `review` has prepared them."""

    def model(self, state: Any) -> Any:
        """The small part of the state that predicts: a tensor or a dataclass of tensors."""

    def network(self, model: Any, fold: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The state dict and the settings of one fold's network."""


@dataclass(frozen=True)
class Schedule:
    budget: Budget
    check_every: int
    patience: int | None
    keep_best: bool
    seed: int


@dataclass(frozen=True)
class KeptIterate:
    """The iterate that will become the model."""

    model: Any
    iteration: Tensor
    brier: Tensor
    matrices: dict[str, Tensor]


def train(
    trainer: Trainer,
    folds: Folds,
    schedule: Schedule,
    class_names: list[str],
    callback: Callable[[Progress], None],
    resume: Mapping[str, Tensor],
) -> tuple[KeptIterate, list[dict[str, float]], list[dict[str, float]]]:
    """Run the rounds. Returns the kept iterate, and for each review its `SUMMARY` and what was `SPENT`."""
    state, done, history = trainer.init(), 0, torch.empty(0, len(SUMMARY), dtype=torch.float64)
    kept = KeptIterate(trainer.model(state), torch.tensor(0), torch.tensor(torch.inf).double(), {})
    spent = history.new_zeros(1, len(SPENT))
    if resume:
        rates = {name: t for name, t in flatten(state, "state").items() if ".rates." in name}
        resume = rates | dict(resume)  # They are constants, and an older checkpoint may lack some.
        state, kept = unflatten(state, resume, "state", folds.x.device), unflatten(kept, resume, "kept")
        done, history = int(resume["iteration"]), resume["history"][:-1]
        spent = resume["spent"].cpu()

    started, steps, generations = None, range(0), dict[str, list[float]]()
    while True:
        generator = seeded(schedule.seed, f"round {done}", folds.x.device)
        review = trainer.review(state, generator)
        scalars = _measure(review, folds, class_names)
        if started is not None:
            (evaluations, columns), steps = trainer.trace.read(), trainer.trace.steps
            generations = {f"generation/{name}": column for name, column in columns.items()}
            seconds = distributed.broadcast(time.perf_counter() - started)
            spent = torch.cat([spent, spent[-1:] + spent.new_tensor([evaluations, seconds])])
        total = max(done, schedule.budget.total(done, *spent[-1].tolist()))
        row = [{"iteration": done, **scalars}.get(name, torch.nan) for name in SUMMARY]
        history = torch.cat([history, history.new_tensor([row])])

        brier = torch.tensor(scalars.get("brier/val", torch.nan), dtype=torch.float64)
        validated = schedule.keep_best and folds.n_folds > 1
        if (brier < kept.brier) if validated else review.scores.isfinite().all():
            kept = KeptIterate(trainer.model(state), torch.tensor(done), brier, review.matrices)
        out_of_patience = validated and schedule.patience and _has_stalled(history, schedule.patience)
        last = bool(done == total or review.stopped or out_of_patience)

        checkpoint = flatten(state, "state") | flatten(kept, "kept")
        checkpoint |= {"iteration": torch.tensor(done), "history": history, "spent": spent}
        matrices = kept.matrices if last else review.matrices
        callback(Progress(done, total, last, scalars, matrices, checkpoint, steps, generations))
        if last:
            return kept, _named(history, SUMMARY), _named(spent, SPENT)
        started, every = time.perf_counter(), schedule.check_every
        until = min(every * (1 + done // every), total)
        state, done = trainer.advance(state, review, generator, range(done, until), total), until


def _named(rows: Tensor, names: tuple[str, ...]) -> list[dict[str, float]]:
    return [dict(zip(names, row, strict=True)) for row in rows.tolist()]


def _has_stalled(history: Tensor, patience: int) -> bool:
    iterations, scores = history[:, 0], history[:, SUMMARY.index("brier/val")].nan_to_num(torch.inf)
    earlier = scores[iterations <= iterations[-1] - patience]
    return len(earlier) > 0 and bool(scores.min() >= (1 - MIN_GAIN) * earlier.min())


def _measure(review: Review, folds: Folds, class_names: list[str]) -> dict[str, float]:
    scalars = {
        "objective/mean": review.objective_value,
        "error/train": error_rate(review.scores[0], folds.labels, folds.sample_weights),
    }
    if folds.n_folds > 1:
        scalars |= folds.validate(folds.out_of_fold(review.scores))
    for tag, values in review.per_class.items():
        scalars |= {f"{tag}/{name}": v for name, v in zip(class_names, values.tolist(), strict=True)}
    return scalars | review.scalars
