"""A record of an optimizer's steps. It watches from outside, so it serves any optimizer."""

from collections.abc import Callable

import torch
from torch import Tensor

from softmmp_torch.optim.base import Objective, Optimizer, State, gradient

Row = dict[str, Tensor]
"""One step's count of evaluations, and its figures for each problem."""


class Trace:
    """Stands in for `optimizer` during `steps`, and keeps a row for each on the device.

    The rows describe the first `problems`, which are those of the model rather than of its
    validation folds.
    """

    def __init__(self, optimizer: Optimizer, steps: range, problems: int) -> None:
        self.optimizer = optimizer
        self.steps = steps
        self.problems = problems
        self.rows = list[Row]()

    def init(self, x0: Tensor, free: Tensor) -> State:
        return self.optimizer.init(x0, free)

    def advance(self, objective: Objective, state: State, generator: torch.Generator) -> State:
        """Take all the steps, without waiting for the device."""
        for done in self.steps:
            state = self.step(objective, state, generator, done + 1)
        return state

    def step(
        self, objective: Objective, state: State, generator: torch.Generator, iteration: int
    ) -> State:
        state, row = self.observe(objective, state, generator, iteration)
        self.rows.append(row)
        return state

    def observe(
        self, objective: Objective, state: State, generator: torch.Generator, iteration: int
    ) -> tuple[State, Row]:
        """Take a step, and return its row rather than keep it."""
        before = state.x[: self.problems].clone()
        watched = WatchedObjective(objective)
        state = self.optimizer.step(watched, state, generator, iteration)
        return state, watched.row(before, state)

    def read(self) -> tuple[int, dict[str, list[float]]]:
        """The evaluations of each problem, at least one a step; and each figure's mean over the
        problems."""
        if not self.rows:  # A rule that needs no optimizer took the steps.
            return len(self.steps), {}
        blank = self.rows[0]["evaluations"].new_full((self.problems,), torch.nan)
        names = {name: None for row in self.rows for name in row if name != "evaluations"}
        columns = [
            torch.stack([row.get(name, blank) for row in self.rows]).mean(1) for name in names
        ]
        curves = torch.stack(columns).tolist() if names else []  # One wait for the device.
        evaluations = torch.stack([row["evaluations"] for row in self.rows]).long().sum()
        return int(evaluations), dict(zip(names, curves, strict=True))


class WatchedObjective:
    """Counts the points whose loss or gradient is asked for, and keeps the offspring's losses, and
    where the descent began, with the gradient there."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        self.evaluations = 0
        self.losses: Tensor | None = None
        self.descended_from: Tensor | None = None
        self.first_gradient: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return self._note(self.objective(x))

    @property
    def mirrored(self) -> Callable[..., Tensor]:
        """The objective's own `mirrored`, watched. It raises `AttributeError` if there is none."""
        mirrored = self.objective.mirrored  # type: ignore[attr-defined]
        return lambda *arguments: self._note(mirrored(*arguments))

    def gradient(self, x: Tensor) -> Tensor:
        self.evaluations = self.evaluations + 1
        found = gradient(self.objective, x)
        if self.descended_from is None:
            self.descended_from = x.detach()
            self.first_gradient = found.clone()  # An optimizer may work in place.
        return found

    def row(self, before: Tensor, state: State) -> Row:
        """Return the figures of the step from `before` to `state`, for the problems of `before`."""
        first = slice(len(before))
        row = {"evaluations": before.new_full((), max(1, self.evaluations))}
        selected = after = state.x[first]
        if self.descended_from is not None:
            selected = self.descended_from[first]
            row["shift"] = torch.linalg.vector_norm(after - selected, dim=1)
        if self.first_gradient is not None:
            row["gradient_norm"] = torch.linalg.vector_norm(self.first_gradient[first], dim=1)
        if self.losses is not None:
            losses = self.losses[first].nan_to_num(torch.inf).sort().values
            row |= {"best": losses[:, 0], "median": losses[:, losses.shape[1] // 2]}
            row["selected_step"] = torch.linalg.vector_norm(selected - before, dim=1)
        return row | state.describe(first)

    def _note(self, losses: Tensor) -> Tensor:
        self.evaluations = self.evaluations + losses.shape[1]
        if self.losses is None and self.descended_from is None:  # Later ones are a line search's.
            self.losses = losses.detach()
        return losses
