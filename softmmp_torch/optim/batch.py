"""One optimizer's searches, each of which can settle, begin again or leave on its own."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from softmmp_torch.optim.backtracking import Backtracking, BacktrackingState
from softmmp_torch.optim.base import Optimizer, State
from softmmp_torch.optim.ledger import Evaluate, Ledger
from softmmp_torch.optim.rates import population_size
from softmmp_torch.optim.rows import put_rows, take_rows
from softmmp_torch.optim.safeguard import Safeguard
from softmmp_torch.optim.starts import Starts

MAX_WINDOW = 1000
STILLNESS = 1e-11
"""Losses that vary by less than this share of their size stand still."""


class Patience(NamedTuple):
    """When a search is given up."""

    short: int
    share: float
    """Over `short` steps, its losses must vary by this share of their lag behind the record."""
    long: int
    """And over so many steps they must fall below those of as many before. This is 0 for L-BFGS,
    whose loss stands still during a line search, and which knows by itself when to stop."""

    @classmethod
    def of(cls, optimizer: Optimizer, size: int) -> "Patience":
        if isinstance(optimizer, Backtracking):  # It learns the curvature in a step a parameter.
            return cls(short=min(max(5, size), MAX_WINDOW), share=0.1, long=0)
        population = population_size(getattr(optimizer, "population", "auto"), size)
        long = min(MAX_WINDOW, 100 + int(50 * size**1.5 / population))
        return cls(short=10 + 30 * size // population, share=0.03, long=long)


@dataclass
class Course:
    """How each search has gone since its start. The first axis is the searches'."""

    units: Tensor
    """`[searches, 1, parameters]`: the scales that a probe found for its variables, or 1."""
    lowest: Tensor
    """The lowest of its losses."""
    latest: Tensor
    """`[searches, offspring]`: the losses of its last step."""
    recent: Tensor
    """`[searches, steps]`: a ring of each step's lowest loss, with NaN before the start."""
    safeguard: Safeguard


class SearchBatch:
    """The searches of one optimizer, as the rows of its state. A problem's copies lie together.

    Attributes:
        tol: The stop rule's tolerance, as a share of the spread of a search's first losses.
        restarts: Whether the searches will be restarted, and so must keep their recent losses.
        record: `[problems]`: the lowest loss of the earlier searches.
        age: The steps since all the searches began anew.
    """

    state: State
    course: Course
    age: int

    def __init__(self, optimizer: Optimizer, starts: Starts, tol: float, restarts: bool) -> None:
        self.optimizer = optimizer
        self.starts = starts
        self.tol = tol
        self.restarts = restarts
        self.record = torch.full_like(starts.domain.x0[:, 0], torch.inf)
        self.steps = 0
        self.evaluations = 0

    @property
    def is_evolution(self) -> bool:
        return hasattr(self.state, "sigma")

    @property
    def is_lbfgs(self) -> bool:
        return isinstance(self.optimizer, Backtracking)

    def begin(self, x: Tensor, free: Tensor, units: Tensor | None = None) -> None:
        """Replace all the searches by new ones from `x`, `[searches, parameters]`."""
        self.state, self.course = self._fresh(x, free, units)
        self.age = 0

    def restart(self, rows: Tensor, x: Tensor, units: Tensor | None = None) -> None:
        """Begin these searches again from `x`, which has a row for each."""
        free = self.state.free[rows]
        if len(rows) == len(self.state.x):
            self.begin(x, free, units)
            return
        state, course = self._fresh(x, free, units)
        course.latest = course.latest.expand(-1, self.course.latest.shape[1])
        self.state = put_rows(self.state, rows, state)
        self.course = put_rows(self.course, rows, course)

    def stop(self, is_done: Tensor) -> None:
        """Mark these searches as stopped."""
        self.state = replace(self.state, stopped=self.state.stopped | is_done)

    def keep(self, problems: Tensor) -> None:
        """Drop the searches of all the problems but these, which must not be all of them."""
        rows = torch.arange(len(self.state.x), device=problems.device)
        rows = self.by_problem(rows)[problems].flatten()
        state, course = self._fresh(self.state.x[rows], self.state.free[rows], None)
        self.state = take_rows(self.state, rows, state)
        self.course = take_rows(self.course, rows, course)
        self.record = self.record[problems]

    def step(
        self, ledger: Ledger, evaluate: Evaluate, generator: Generator, needs_gradient: bool
    ) -> None:
        """Take one step. If the search `needs_gradient`, note where that is not finite."""
        seen = list[Tensor]()

        def objective(x: Tensor) -> Tensor:
            points = ledger.domain.inside(x * self.course.units)
            losses = evaluate(points)
            values = ledger.note(points, losses)
            seen.append(values.reshape(len(x), -1))
            if needs_gradient and points.requires_grad:
                points.register_hook(lambda gradient: ledger.note_gradient(gradient, values))
            return losses.reshape(len(x), -1)

        state = self.optimizer.step(objective, self.state, generator, self.age + 1)
        # The first population is the offspring. Later ones are a line search's.
        populations = [each for each in seen if each.shape[1] > 1]
        self.stepped(state, next(iter(populations + seen), None), ledger.rounding)

    def stepped(self, state: State, losses: Tensor | None, rounding: float) -> None:
        """Take the optimizer's new state, and the losses `[searches, offspring]` that it saw."""
        course = self.course
        if isinstance(state, BacktrackingState):
            losses = state.loss
        if losses is not None:
            if self.is_evolution and losses.shape[1] > 1:
                state = course.safeguard(self.state, state, losses, self.tol, rounding)
            least = losses.amin(1)
            course.latest = losses
            course.lowest = course.lowest.minimum(least)
            if self.restarts:
                course.recent[:, self.age % course.recent.shape[1]] = least
        self.state = state
        self.age += 1
        self.steps += 1

    def by_problem(self, values: Tensor) -> Tensor:
        """Turn a row for each search into `[problems, copies, ...]`."""
        return values.unflatten(0, (len(self.record), -1))

    def iterates(self) -> Tensor:
        """Return where the searches are, in the domain's units."""
        return self.state.x * self.course.units[:, 0]

    def levels(self) -> Tensor:
        """Return each search's median loss in its last step, which noise sways little."""
        latest = self.course.latest
        return latest.sort().values[:, latest.shape[1] // 2]

    def stalled(self) -> Tensor:
        """Say which searches have stopped because their gradient misled the line search."""
        if isinstance(self.state, BacktrackingState):
            return self.state.stopped & self.state.is_misled[:, 0]
        return torch.zeros_like(self.state.stopped)

    def settled(self) -> Tensor:
        """Say which searches may be given up.

        Those have stopped; or their losses have stood still, beside their lag behind the record; or
        those losses have stopped falling, or are not finite.
        """
        if not self.restarts:
            return self.state.stopped
        short, share, long = Patience.of(self.optimizer, self.state.x.shape[1])
        recent = self.course.recent.roll(-self.age, dims=1)
        least, most = recent[:, -short:].aminmax(dim=1)
        is_behind = most - least < share * (least - self.record)
        is_settled = self.state.stopped | is_behind | (least == torch.inf)
        if not long:
            return is_settled
        is_still = most - least <= STILLNESS * least.abs().maximum(self.course.safeguard.scale)
        earlier = recent[:, -2 * long : -long]
        later = recent[:, -long:]
        is_no_lower = (later.amin(1) >= earlier.amin(1)) & (later.mean(1) >= earlier.mean(1))
        return is_settled | is_still | is_no_lower

    def _fresh(self, x: Tensor, free: Tensor, units: Tensor | None) -> tuple[State, Course]:
        units = torch.ones_like(x) if units is None else units
        state = self.optimizer.init(x / units, free)
        short, _, long = Patience.of(self.optimizer, x.shape[1])
        unknown = torch.full_like(x[:, 0], torch.inf)
        recent = x.new_full((len(x), max(short, 2 * long) * self.restarts), torch.nan)
        return state, Course(units[:, None], unknown, unknown[:, None], recent, Safeguard.of(state))
