"""The rounds of a classifier's networks: their budget, their validation steps and early stopping.

Each round draws from a generator seeded by its own number. So a checkpoint taken at a validation
step holds all there is to know, and a resumed run repeats an unbroken one bit for bit.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Generator, Tensor

from softmmp_torch import distributed
from softmmp_torch.data.folds import Folds, error_rate
from softmmp_torch.devices import seeded
from softmmp_torch.optim.base import Objective
from softmmp_torch.optim.trace import Trace
from softmmp_torch.progress import Progress
from softmmp_torch.states import Tensors, flatten, unflatten

MIN_GAIN = 0.01
"""Training goes on while the validation score falls by this share within `patience` iterations."""
SUMMARY = "iteration", "objective/mean", "error/train", "error/val", "brier/val"
SPENT = "evaluations", "seconds"

Resume = Callable[[Tensors], Tensors]
"""Returns the tensors of the last `Progress.checkpoint`, given those of a fresh state."""


@dataclass(frozen=True)
class Budget:
    """The first limit to be reached ends the training. At least one is set."""

    iterations: int | None
    evaluations: int | None = None
    seconds: float | None = None

    def total(self, done: int, evaluations: float, seconds: float) -> int:
        """The iterations that the budget allows, at the rate at which the first `done` spent it.

        Before anything is spent it allows one more, to measure that rate.
        """
        limits = [] if self.iterations is None else [self.iterations]
        for allowed, spent in (self.evaluations, evaluations), (self.seconds, seconds):
            if allowed is not None:
                limits.append(int(done * allowed / spent) if spent else done + 1)
        return min(limits)


@dataclass(frozen=True)
class ValidationStep:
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
    histograms: dict[str, Tensor] = field(default_factory=dict)


class Trainer(Protocol):
    """One model's training on one `Folds`. Its state is a dataclass of tensors."""

    trace: Trace
    """The record of the steps that the last `advance` took."""

    def init(self) -> Any:
        """The state at step 0."""

    def validate(self, state: Any, generator: Generator) -> ValidationStep:
        """Look at all the data, and prepare the next round."""

    def advance(
        self, state: Any, validation: ValidationStep, generator: Generator, steps: range, total: int
    ) -> Any:
        """Take these iterations, counted from 0, of `total` in all, as `validate` has prepared
        them."""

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


@dataclass(frozen=True)
class KeptIterate:
    """The iterate that will become the model."""

    model: Any
    iteration: Tensor
    brier: Tensor
    matrices: dict[str, Tensor]


class Rounds:
    """The `Training` of all folds' networks. It keeps the best iterate, and knows when to stop.

    Attributes:
        kept: The iterate that will become the model.
        history: `[validation steps, SUMMARY]`.
        spent: `[validation steps, SPENT]`: the totals up to each validation step.
    """

    def __init__(
        self, trainer: Trainer, folds: Folds, schedule: Schedule, seed: int, class_names: list[str]
    ) -> None:
        self.trainer = trainer
        self.folds = folds
        self.schedule = schedule
        self.seed = seed
        self.class_names = class_names
        self.state = trainer.init()
        no_score = torch.tensor(torch.inf, dtype=torch.float64)
        self.kept = KeptIterate(trainer.model(self.state), torch.tensor(0), no_score, {})
        self.history = torch.empty(0, len(SUMMARY), dtype=torch.float64)
        self.spent = self.history.new_zeros(1, len(SPENT))
        self.started: float | None = None

    def restore(self, resume: Resume) -> int:
        """Go on from an earlier validation step, and return the iterations done."""
        saved = resume(flatten(self.state, "state"))
        self.state = unflatten(self.state, saved, "state", self.folds.x.device)
        self.kept = unflatten(self.kept, saved, "kept")
        self.history = saved["history"][:-1]  # That step is repeated.
        self.spent = saved["spent"].cpu()
        return int(saved["iteration"])

    def validate(self, done: int) -> Progress:
        self.generator = seeded(self.seed, f"round {done}", self.folds.x.device)
        self.validated = self.trainer.validate(self.state, self.generator)
        scalars = _measure(self.validated, self.folds, self.class_names)
        steps, generations = self._account_for_last_round()
        totals = zip(SPENT, self.spent[-1].tolist(), strict=True)
        scalars |= {f"spent/{name}": total for name, total in totals}
        self.total = max(done, self.schedule.budget.total(done, *self.spent[-1].tolist()))

        summary = {"iteration": done, **scalars}
        row = [summary.get(name, torch.nan) for name in SUMMARY]
        self.history = torch.cat([self.history, self.history.new_tensor([row])])
        self._keep_if_better(done, scalars)

        last = done == self.total or self.validated.stopped or self._is_out_of_patience()
        matrices = self.kept.matrices if last else self.validated.matrices
        checkpoint = self._checkpoint(done)
        return Progress(
            done,
            self.total,
            last,
            scalars,
            matrices,
            checkpoint,
            steps,
            generations,
            histograms=self.validated.histograms,
        )

    def advance(self, iterations: range) -> None:
        self.started = time.perf_counter()
        self.state = self.trainer.advance(
            self.state, self.validated, self.generator, iterations, self.total
        )

    def records(self) -> tuple[list[dict[str, float]], list[dict[str, float]]]:
        """`history` and `spent`, with a dict for each validation step."""
        return _named(self.history, SUMMARY), _named(self.spent, SPENT)

    @property
    def _validation_chooses(self) -> bool:
        return self.schedule.keep_best and self.folds.n_folds > 1

    def _account_for_last_round(self) -> tuple[range, dict[str, list[float]]]:
        """Add the round's evaluations and seconds to `spent`. Returns its steps and their
        curves."""
        if self.started is None:
            return range(0), {}
        evaluations, curves = self.trainer.trace.read()
        seconds = distributed.broadcast(time.perf_counter() - self.started)
        totals = self.spent[-1:] + self.spent.new_tensor([evaluations, seconds])
        self.spent = torch.cat([self.spent, totals])
        named = {f"generation/{name}": curve for name, curve in curves.items()}
        return self.trainer.trace.steps, named

    def _keep_if_better(self, done: int, scalars: dict[str, float]) -> None:
        brier = torch.tensor(scalars.get("brier/val", torch.nan), dtype=torch.float64)
        if self._validation_chooses:
            is_better = brier < self.kept.brier
        else:
            is_better = self.validated.scores.isfinite().all()
        if is_better:
            model = self.trainer.model(self.state)
            self.kept = KeptIterate(model, torch.tensor(done), brier, self.validated.matrices)

    def _is_out_of_patience(self) -> bool:
        if self.schedule.patience is None or not self._validation_chooses:
            return False
        return _has_stalled(self.history, self.schedule.patience)

    def _checkpoint(self, done: int) -> dict[str, Tensor]:
        tensors = {"iteration": torch.tensor(done), "history": self.history, "spent": self.spent}
        return flatten(self.state, "state") | flatten(self.kept, "kept") | tensors


def _named(rows: Tensor, names: tuple[str, ...]) -> list[dict[str, float]]:
    return [dict(zip(names, row, strict=True)) for row in rows.tolist()]


def _has_stalled(history: Tensor, patience: int) -> bool:
    iterations = history[:, 0]
    scores = history[:, SUMMARY.index("brier/val")].nan_to_num(torch.inf)
    earlier = scores[iterations <= iterations[-1] - patience]
    return len(earlier) > 0 and bool(scores.min() >= (1 - MIN_GAIN) * earlier.min())


def _measure(validation: ValidationStep, folds: Folds, class_names: list[str]) -> dict[str, float]:
    scalars = {
        "objective/mean": validation.objective_value,
        "error/train": float(error_rate(validation.scores[0], folds.labels, folds.sample_weights)),
    }
    if folds.n_folds > 1:
        scalars |= folds.validate(folds.out_of_fold(validation.scores))
    for tag, values in validation.per_class.items():
        scalars |= {
            f"{tag}/{name}": v for name, v in zip(class_names, values.tolist(), strict=True)
        }
    return scalars | validation.scalars
