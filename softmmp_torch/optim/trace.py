"""A record of an optimizer's steps. It watches from outside, so it serves any optimizer."""

from collections.abc import Callable

import torch
from torch import Tensor

from softmmp_torch.optim.base import Objective, Optimizer, State, gradient

COLUMNS = "evaluations", "best", "median", "sigma", "spread", "selected_step", "shift"


class Trace:
    """Stands in for `optimizer` during `steps`, and keeps a row for each on the device.

    A row holds the means over the first `problems`. Its place is a tensor, so a CUDA graph can replay this.
    """

    def __init__(self, optimizer: Optimizer, steps: range, problems: int, like: Tensor) -> None:
        self.optimizer, self.steps, self.problems = optimizer, steps, problems
        self.rows = like.new_full((len(steps), len(COLUMNS), problems), torch.nan)
        self.place, self.blank = like.new_zeros(1, dtype=torch.long), like.new_full((problems,), torch.nan)

    def init(self, x0: Tensor, free: Tensor) -> State:
        return self.optimizer.init(x0, free)

    def step(self, objective: Objective, state: State, generator: torch.Generator, iteration: int) -> State:
        first = slice(self.problems)
        before, watched = state.x[first].clone(), WatchedObjective(objective)
        state = self.optimizer.step(watched, state, generator, iteration)

        figures = {"evaluations": torch.full_like(self.blank, watched.evaluations)}
        selected = after = state.x[first]
        if watched.descended_from is not None:
            selected = watched.descended_from[first]
            figures["shift"] = (after - selected).norm(dim=1)
        if watched.losses is not None:
            losses = watched.losses[first].nan_to_num(torch.inf)
            figures |= {"best": losses.amin(1), "median": losses.sort().values[:, losses.shape[1] // 2]}
            figures["selected_step"] = (selected - before).norm(dim=1)
        figures |= state.describe(first)
        row = torch.stack([figures.get(name, self.blank) for name in COLUMNS])
        self.rows.index_copy_(0, self.place, row[None].to(self.rows))
        self.place.add_(1)
        return state

    def read(self) -> tuple[int, dict[str, list[float]]]:
        """The evaluations of each problem, at least one a step; and the columns that this optimizer has."""
        evaluations, *columns = self.rows.mean(2).T.cpu()
        named = zip(COLUMNS[1:], columns, strict=True)
        return (
            int(evaluations.nan_to_num(1).clamp(min=1).round().long().sum()),
            {name: column.tolist() for name, column in named if not column.isnan().all()},
        )


class WatchedObjective:
    """Counts the points whose loss or gradient is asked for, and keeps the last of each."""

    def __init__(self, objective: Objective) -> None:
        self.objective, self.evaluations = objective, 0
        self.losses: Tensor | None = None
        self.descended_from: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return self._note(self.objective(x))

    @property
    def mirrored(self) -> Callable[..., Tensor]:
        """Missing, if the objective's is."""
        mirrored = self.objective.mirrored  # type: ignore[attr-defined]
        return lambda *arguments: self._note(mirrored(*arguments))

    def gradient(self, x: Tensor) -> Tensor:
        self.evaluations, self.descended_from = self.evaluations + 1, x.detach()
        return gradient(self.objective, x)

    def _note(self, losses: Tensor) -> Tensor:
        self.evaluations, self.losses = self.evaluations + losses.shape[1], losses.detach()
        return losses
