"""The optimizers on the user's own objective: `minimize`, and its ask and tell form."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from softmmp_torch.checks import check_number
from softmmp_torch.optim.autocasting import autocast_suspended
from softmmp_torch.optim.base import State
from softmmp_torch.optim.cmaes import ranked
from softmmp_torch.optim.domain import Domain
from softmmp_torch.optim.result import Result, Stop
from softmmp_torch.optim.search import Search

DEFAULT_ITERATIONS = 1000
CHECK_EVERY = 10
NOISE_TOLERANCE = 100
"""Losses of one point that differ by more than so many roundings show a noisy objective."""
CHECKS = 8
"""The evaluations of the best point that look for noise. Two counts may well agree by chance."""
REPEATS = 32
"""The evaluations whose average is `fun` on a noisy objective."""
MIN_BUDGET_TO_CHECK = 10
"""The result's check takes about one in so many of `max_evaluations` at most."""

Callback = Callable[[int, State], bool | None]


def minimize(
    fn: Callable[..., Tensor],
    x0: Tensor,
    method: Any = "cmaes",
    *,
    args: Sequence[Tensor] = (),
    max_iter: int | None = None,
    max_evaluations: int | None = None,
    max_seconds: float | None = None,
    seed: int = 0,
    restarts: int | str = 1,
    bounds: Any = None,
    free: Tensor | None = None,
    check_every: int = CHECK_EVERY,
    callback: Callback | None = None,
    **options: Any,
) -> Result:
    """Minimise a batch of independent problems.

    >>> centres = torch.tensor([[1.0, 2.0], [-3.0, 0.5]])
    >>> def bowls(x, centres):
    ...     return (x - centres[:, None]).square().sum(2)
    >>> minimize(bowls, torch.zeros(2, 2), "hybrid", args=(centres,)).x.round(decimals=2).tolist()
    [[1.0, 2.0], [-3.0, 0.5]]

    Args:
        fn: Maps `[problems, population, parameters]`, and `args`, to losses
            `[problems, population]`.
        x0: The start, `[problems, parameters]`. It sets the search's device and precision.
        method: "hybrid", "lbfgs", "cmaes", "adam", "gd" or "cmaes_reference"; a class of
            `torch.optim`; or an `Optimizer` of your own.
        args: Tensors with a row for each problem. With them, problems that have finished leave
            the batch, and `fn` gets the points and the rows of the others alone.
        max_iter: The most steps or generations. None is 1,000, or no limit beside another budget.
        max_evaluations: The most points that `fn` is asked about, for each problem. A point's
            gradient is not counted apart.
        max_seconds: The time after which the search ends. A few calls that check the result follow.
        seed: Seeds a generator of the search's own.
        restarts: "auto" begins each search again elsewhere once it has settled, until the budget
            is spent. A count runs so many searches of each problem at once, the first from `x0`;
            `fn` sees them as a larger population. Fresh starts fill the bounds, or else spread out
            from `x0`. "ipop" searches again from `x0` with twice the population, once all problems
            have settled (Auger and Hansen, 2005).
        bounds: `(low, high)`: numbers, None, or tensors that broadcast to `x0`. `fn` is never
            called outside.
        free: A mask like `x0`. Where it is false, a parameter keeps its starting value.
        check_every: Steps between looks at the iterate, the stop flags and `callback`.
        callback: Given the step count and the state at each look. Returning true ends the search.
        options: The optimizer's settings, such as `sigma` or `lr`. `sigma` may have a value for
            each variable; between finite bounds, its default is a quarter of the range. A `tol`
            that you give is absolute, and the default one shrinks with the spread of the first
            losses.
    """
    budget = Budget(max_iter, max_evaluations, max_seconds)
    check_number("check_every", check_every, integer=True, min=1)
    domain = Domain.of(x0, free, bounds)
    _check_args(args, len(domain.x0))
    search = Search(domain, method, seed, restarts, options, can_leave=bool(args))
    with autocast_suspended(domain.x0.device) as as_called:
        run = Minimization(as_called(fn), args, search, budget)
        with suppress(Spent):
            while run.check(callback):
                run.advance(check_every)
        return run.finish()


def _check_args(args: Any, problems: int) -> None:
    if not isinstance(args, tuple | list):
        raise ValueError("args must be a tuple of tensors. For one, write args=(data,).")
    for place, each in enumerate(args):
        if not isinstance(each, Tensor) or each.shape[:1] != (problems,):
            got = f"the shape {list(each.shape)}" if isinstance(each, Tensor) else type(each)
            raise ValueError(
                f"args[{place}] must be a tensor with a row for each of the {problems:,} problems; "
                f"got {got}. What all problems share belongs in fn itself."
            )


@dataclass(frozen=True)
class Budget:
    """The limits of `minimize`. The first that is reached ends the search."""

    max_iter: int | None = None
    max_evaluations: int | None = None
    max_seconds: float | None = None

    def __post_init__(self) -> None:
        check_number("max_iter", self.max_iter, integer=True, min=0, allow=[None])
        check_number("max_evaluations", self.max_evaluations, integer=True, min=1, allow=[None])
        check_number("max_seconds", self.max_seconds, above=0, allow=[None])

    @property
    def iterations(self) -> float:
        if self.max_iter is not None:
            return self.max_iter
        return math.inf if self.max_evaluations or self.max_seconds else DEFAULT_ITERATIONS


class Spent(Exception):
    """The next call of the objective would pass `max_evaluations` or `max_seconds`."""


class Minimization:
    """Drives a `Search` on the user's function, within a budget.

    It keeps no state of its own, so a new one can take over a search after any `advance`. `check`
    and `advance` raise `Spent` at the end of the evaluations or of the time.
    """

    def __init__(
        self, fn: Callable[..., Tensor], args: Sequence[Tensor], search: Search, budget: Budget
    ) -> None:
        self.fn = fn
        self.args = args
        self.search = search
        self.budget = budget
        evaluations = budget.max_evaluations or math.inf
        self.reserved = _reserved(evaluations) if evaluations >= MIN_BUDGET_TO_CHECK else 0
        """The evaluations that are kept for `finish`."""
        self.allowed = evaluations - self.reserved
        self.began = time.perf_counter() - search.ledger.seconds
        self.problems: Tensor | None = None
        self.rows = args
        """The rows of `args` that belong to `problems`."""

    def check(self, callback: Callback | None = None) -> bool:
        """Measure the search, and return whether it goes on."""
        search = self.search
        search.look(self._evaluate)
        search.ledger.note_progress(self._seconds())
        if callback and callback(search.iterations, search.shown_state()):
            return False
        if search.iterations == self.budget.iterations:
            search.verify(self._evaluate)
            return False
        search.double_population()
        search.rescue(self._evaluate)
        if search.is_finished():
            if search.verify(self._evaluate):
                return False
            search.begin_rescaled()
        search.release()
        return True

    def advance(self, steps: int) -> None:
        """Take so many steps, or as many as `max_iter` leaves."""
        for _ in range(int(min(steps, self.budget.iterations - self.search.iterations))):
            self.search.step(self._evaluate)

    def finish(self) -> Result:
        """Return the search's result, with a `fun` that is measured at its `x` anew."""
        search = self.search
        search.ledger.note_progress(self._seconds())
        result = search.result()
        reserved = self.reserved
        if self.budget.max_seconds:
            reserved = min(reserved, _reserved(search.iterations))
        if not reserved or result.mean is None:
            return result
        checks = max(2, reserved * CHECKS // (CHECKS + REPEATS))

        x = result.x
        draws = self._draws(x, checks)
        rounding = NOISE_TOLERANCE * torch.finfo(draws.dtype).eps
        agrees = torch.isclose(draws, draws[:, :1], rtol=rounding, atol=0)
        is_noisy = ~agrees.all(1)
        reasons = result.reasons
        spent = checks
        if is_noisy.any():
            x = result.mean.where(is_noisy[:, None], x)
            draws = self._draws(x, reserved - checks)
            reasons = self._without_chance_ties(reasons, draws)
            spent = reserved
        average = draws.masked_fill(draws == torch.inf, torch.nan).nanmean(1)
        measured = average.where(is_noisy, draws[:, 0])
        fun = result.fun.where(average.isnan(), measured)
        evaluations = result.evaluations + spent
        return replace(result, x=x, fun=fun, reasons=reasons, evaluations=evaluations)

    @torch.no_grad()
    def _draws(self, x: Tensor, count: int) -> Tensor:
        """Return `[problems, count]`: the losses at `x`, each from a call of its own."""
        draws = [self.fn(x[:, None].clone(), *self.args) for _ in range(count)]
        losses = torch.cat(draws, dim=1).to(self.search.ledger.found.fun)
        return losses.nan_to_num(torch.inf, torch.inf, -torch.inf)

    def _without_chance_ties(self, reasons: tuple[Stop, ...], draws: Tensor) -> tuple[Stop, ...]:
        """Put `NOISY` where a search stopped although one point's losses differ by far more."""
        spreads = draws.amax(1) - draws.amin(1)
        scale = self.search.ledger.all_found().scale
        is_chance = (spreads > self.search.least_gain(scale)).tolist()
        by_ties = Stop.CONVERGED, Stop.FLAT, Stop.ROUNDING, Stop.STALLED
        return tuple(
            Stop.NOISY if by_chance and reason in by_ties else reason
            for reason, by_chance in zip(reasons, is_chance, strict=True)
        )

    def _evaluate(self, points: Tensor) -> Tensor:
        """Return the losses of the running problems at the user's points."""
        ledger = self.search.ledger
        is_late = self._seconds() > (self.budget.max_seconds or math.inf)
        if ledger.evaluations + points.shape[1] > self.allowed or (is_late and ledger.evaluations):
            raise Spent
        if self.problems is not ledger.running:
            self.problems = ledger.running
            self.rows = [_rows_of(each, ledger.running) for each in self.args]
        return self.fn(points.clone(), *self.rows)  # It may change its argument.

    def _seconds(self) -> float:
        return time.perf_counter() - self.began


def _rows_of(data: Tensor, problems: Tensor) -> Tensor:
    return data if len(problems) == len(data) else data[problems.to(data.device)]


def _reserved(evaluations: float) -> int:
    """Return the share of these evaluations that checks the result: two checks and one more at the
    least."""
    return int(min(CHECKS + REPEATS, max(3, evaluations / MIN_BUDGET_TO_CHECK)))


class AskTell:
    """CMA-ES for an objective that runs elsewhere. The arguments are those of `minimize`.

    >>> search = AskTell(torch.zeros(1, 2), bounds=(-5, 0.5))
    >>> while not search.done:
    ...     points = search.ask()  # [problems, population, parameters]
    ...     search.tell((points - 1).square().sum(2))
    >>> search.result().x.round(decimals=2).tolist()
    [[0.5, 0.5]]

    It can be pickled between any two calls.
    """

    def __init__(
        self,
        x0: Tensor,
        *,
        seed: int = 0,
        restarts: int | str = 1,
        free: Tensor | None = None,
        bounds: Any = None,
        **options: Any,
    ) -> None:
        if options.pop("method", "cmaes") != "cmaes":
            raise ValueError("AskTell is CMA-ES alone, as it sees no gradient. Use minimize.")
        self._search = Search(Domain.of(x0, free, bounds), "cmaes", seed, restarts, options)
        self._asked: tuple[Tensor, Tensor, Tensor] | None = None
        self._began = time.time()  # A clock that another process can read too.

    def ask(self) -> Tensor:
        """The next generation. Until it is told, asking again gives the same one."""
        search = self._search
        batch: Any = search.main
        self._asked = self._asked or batch.optimizer.draw(batch.state, search.generator)
        return search.ledger.domain.inside(self._asked[0]).clone()

    def tell(self, losses: Any) -> None:
        """The losses `[problems, population]` of the points last asked for. NaN marks a failure."""
        if self._asked is None:
            raise ValueError("Call ask before each tell.")
        search = self._search
        batch: Any = search.main
        points, noise, steps = self._asked
        losses = torch.as_tensor(losses, dtype=points.dtype, device=points.device)
        values = search.ledger.note(search.ledger.domain.inside(points), losses)
        values = values.reshape(len(points), -1)
        offspring = ranked(batch.state.rates, noise, steps, losses.reshape_as(values))
        state = batch.optimizer.follow(batch.state, offspring, batch.age + 1)
        batch.stepped(state, values, search.ledger.rounding)
        self._asked = None
        search.ledger.seconds = time.time() - self._began
        if search.iterations % CHECK_EVERY == 0:
            search.ledger.note_progress(search.ledger.seconds)
        search.renew(batch)
        search.double_population()

    @property
    def done(self) -> bool:
        """Whether every problem has converged. With restarts="auto" or "ipop" it never is: those
        go on as long as you ask."""
        return self._search.is_finished()

    def result(self) -> Result:
        return self._search.result()
