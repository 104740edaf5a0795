"""Training in rounds: a few optimizer steps, then a review on all the data.

Each round draws from a generator seeded by its own number. So a checkpoint taken at a review
holds all there is to know, and a resumed run repeats an unbroken one bit for bit.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from softmmp_torch.devices import seeded
from softmmp_torch.folds import Folds
from softmmp_torch.nn.brier import brier_score
from softmmp_torch.optim.base import Objective
from softmmp_torch.states import flatten, unflatten

OTHER_DATA = "The data changed after the checkpoint was written, so the fit cannot go on."
RESUME_TOLERANCE = 0.02
"""On the same data, a resumed iterate has its old training error within this."""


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
    last: bool
    scalars: dict[str, float]
    """Named as in TensorBoard: "objective/mean", "error/train", "error/val" and the model's own."""
    matrices: dict[str, Tensor]
    """For pictures. In the last round they show the iterate that is kept."""
    checkpoint: dict[str, Tensor]
    """Give this to `fit(resume=...)` to go on from here. Save or clone it during the call."""


class Trainer(Protocol):
    """One model's training on one `Folds`. Its state is a dataclass of tensors."""

    def init(self) -> Any:
        """The state at step 0."""

    def review(self, state: Any, generator: torch.Generator) -> Review:
        """Look at all the data, and prepare the next round."""

    def advance(self, state: Any, review: Review, generator: torch.Generator, done: int, until: int) -> Any:
        """Take the iterations after number `done`, up to number `until`, on what `review` prepared."""

    def model(self, state: Any) -> Any:
        """The small part of the state that predicts: a tensor or a dataclass of tensors."""

    def network(self, model: Any, fold: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The state dict and the settings of one fold's network."""


@dataclass(frozen=True)
class Schedule:
    max_iter: int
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
    resume: Mapping[str, Tensor] | None,
) -> tuple[KeptIterate, list[dict[str, float]]]:
    """Run the rounds. Returns the kept iterate, and a row of `SUMMARY` figures for each review."""
    state, done, history = trainer.init(), 0, torch.empty(0, len(SUMMARY), dtype=torch.float64)
    kept = KeptIterate(trainer.model(state), torch.tensor(0), torch.tensor(torch.inf).double(), {})
    if resume is not None:
        rates = {name: t for name, t in flatten(state, "state").items() if ".rates." in name}
        resume = rates | dict(resume)  # They are constants, which a checkpoint need not hold.
        state, kept = unflatten(state, resume, "state", folds.x.device), unflatten(kept, resume, "kept")
        done, history = int(resume["iteration"]), resume["history"][:-1]

    while True:
        generator = seeded(schedule.seed, f"round {done}", folds.x.device)
        review = trainer.review(state, generator)
        scalars = _measure(review, folds, class_names)
        if resume is not None and done == resume["iteration"]:
            then = float(resume["history"][-1, SUMMARY.index("error/train")])
            if abs(then - scalars["error/train"]) > RESUME_TOLERANCE:
                raise ValueError(OTHER_DATA)
        row = [{"iteration": done, **scalars}.get(name, torch.nan) for name in SUMMARY]
        history = torch.cat([history, history.new_tensor([row])])

        brier = torch.tensor(scalars.get("brier/val", torch.nan), dtype=torch.float64)
        validated = schedule.keep_best and folds.n_folds > 1
        if (brier < kept.brier) if validated else review.scores.isfinite().all():
            kept = KeptIterate(trainer.model(state), torch.tensor(done), brier, review.matrices)
        out_of_patience = schedule.patience and done - int(kept.iteration) >= schedule.patience
        last = bool(done >= schedule.max_iter or review.stopped or out_of_patience)

        checkpoint = flatten(state, "state") | flatten(kept, "kept")
        checkpoint |= {"iteration": torch.tensor(done), "history": history}
        matrices = kept.matrices if last else review.matrices
        callback(Progress(done, schedule.max_iter, last, scalars, matrices, checkpoint))
        if last:
            return kept, [dict(zip(SUMMARY, row, strict=True)) for row in history.tolist()]
        until = min(done + schedule.check_every, schedule.max_iter)
        state, done = trainer.advance(state, review, generator, done, until), until


def trial(trainer: Trainer, folds: Folds, iterations: int, seed: int) -> float:
    """The validation score after one round, or before it if that is better."""
    state, generator = trainer.init(), seeded(seed, "trial", folds.x.device)
    before = trainer.review(state, generator)
    after = trainer.review(trainer.advance(state, before, generator, 0, iterations), generator)
    return min(brier_score(*_held_out(review, folds)) for review in (before, after))


def _held_out(review: Review, folds: Folds) -> tuple[Tensor, Tensor, Tensor]:
    return (
        folds.out_of_fold(review.scores),
        folds.labels[folds.held_out],
        folds.sample_weights[folds.held_out],
    )


SUMMARY = "iteration", "objective/mean", "error/train", "error/val", "brier/val"


def _measure(review: Review, folds: Folds, class_names: list[str]) -> dict[str, float]:
    def error(scores: Tensor, labels: Tensor, weights: Tensor) -> float:
        return float((weights * (scores.argmax(1) != labels)).sum() / weights.sum())

    scalars = {
        "objective/mean": review.objective_value,
        "error/train": error(review.scores[0], folds.labels, folds.sample_weights),
    }
    if folds.n_folds > 1:
        held_out = _held_out(review, folds)
        scalars |= {"error/val": error(*held_out), "brier/val": brier_score(*held_out)}
    for tag, values in review.per_class.items():
        scalars |= {f"{tag}/{name}": v for name, v in zip(class_names, values.tolist(), strict=True)}
    return scalars | review.scalars
