"""The optimizers on the user's own objective: `minimize`, and its ask and tell form."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from softmmp_torch.checks import check_number
from softmmp_torch.optim.base import Objective, State
from softmmp_torch.optim.cmaes import ranked
from softmmp_torch.optim.domain import Domain
from softmmp_torch.optim.search import Result, Search, Stop

DEFAULT_ITERATIONS = 1000
NOISE_TOLERANCE = 100
"""Losses of one point that differ by more than so many roundings show a noisy objective."""
CHECKS = 8
"""The evaluations of the best point that look for noise. Two counts may well agree by chance."""
REPEATS = 32
"""The evaluations whose average is `fun` on a noisy objective."""
MIN_BUDGET_TO_CHECK = 10
"""The result's check takes about one in so many of `max_evaluations` at most."""

Callback = Callable[[int, State], bool | None]


class _Spent(Exception):
    """The next call of the objective would pass `max_evaluations`."""


def minimize(
    fn: Objective,
    x0: Tensor,
    method: Any = "cmaes",
    *,
    max_iter: int | None = None,
    max_evaluations: int | None = None,
    seed: int = 0,
    restarts: int | str = 1,
    bounds: Any = None,
    free: Tensor | None = None,
    check_every: int = 10,
    callback: Callback | None = None,
    **options: Any,
) -> Result:
    """Minimise a batch of independent problems.

    >>> centres = torch.tensor([[1.0, 2.0], [-3.0, 0.5]])
    >>> def bowls(x):
    ...     return (x - centres[:, None]).square().sum(2)
    >>> minimize(bowls, torch.zeros(2, 2), sigma=0.5).x.round(decimals=2).tolist()
    [[1.0, 2.0], [-3.0, 0.5]]

    Args:
        fn: Maps `[problems, population, parameters]` to losses `[problems, population]`.
        x0: The start, `[problems, parameters]`. It sets the search's device and precision.
        method: "gd", "adam", "cmaes", "hybrid" or "cmaes_reference"; a class of `torch.optim`; or
            an `Optimizer` of your own.
        max_iter: The most steps or generations. None is 1,000, or no limit with `max_evaluations`.
        max_evaluations: The most points that `fn` is asked about, for each problem.
        seed: Seeds a generator of the search's own.
        restarts: A count of independent searches of each problem. They run in the same batch, and
            `fn` sees them as a larger population. Or "ipop": once all problems have settled, search
            again with twice the population, until the budget is spent (Auger and Hansen, 2005).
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
    check_number("max_iter", max_iter, integer=True, min=0, allow=[None])
    check_number("max_evaluations", max_evaluations, integer=True, min=1, allow=[None])
    check_number("check_every", check_every, integer=True, min=1)
    search = Search(Domain(x0, free, bounds), method, seed, restarts, options)
    if max_iter is None and max_evaluations is None:
        max_iter = DEFAULT_ITERATIONS
    run = _Run(fn, search, max_evaluations)
    with suppress(_Spent):
        run.iterate(math.inf if max_iter is None else max_iter, check_every, callback)
    return run.finish()


class _Run:
    """A `Search` on the user's function, within a budget of evaluations."""

    def __init__(self, fn: Objective, search: Search, budget: int | None) -> None:
        self.fn = fn
        self.search = search
        self.budget = math.inf if budget is None else budget
        self.reserved = 0
        """The evaluations that are kept for `finish`: at least two checks and one more."""
        if self.budget >= MIN_BUDGET_TO_CHECK:
            self.reserved = int(min(CHECKS + REPEATS, max(3, self.budget / MIN_BUDGET_TO_CHECK)))
        self.offspring_losses: Tensor | None = None

    def iterate(self, max_iter: float, check_every: int, callback: Callback | None) -> None:
        search = self.search
        while True:
            with torch.no_grad():
                self._objective(search.state.x[:, None])
            if callback and callback(search.iterations, self._shown_state()):
                return
            is_spent = search.iterations == max_iter
            if not is_spent:
                search.renew_if_settled()
            if is_spent or search.state.stopped.all() or search.lacks_gradient.all():
                if search.check_convergence(self._probed) or is_spent:
                    return
                search.begin_rescaled()
            for _ in range(int(min(check_every, max_iter - search.iterations))):
                self._step()

    def finish(self) -> Result:
        """The search's result, with a `fun` that is measured at its `x` anew."""
        result = self.search.result()
        if not self.reserved or result.mean is None:
            return result
        checks = max(2, self.reserved * CHECKS // (CHECKS + REPEATS))
        repeats = self.reserved - checks
        self.reserved = 0

        x = result.x
        draws = self._draws(x, checks)
        rounding = NOISE_TOLERANCE * torch.finfo(draws.dtype).eps
        agrees = torch.isclose(draws, draws[:, :1], rtol=rounding, atol=0)
        is_noisy = ~agrees.all(1)
        reasons = result.reasons
        if is_noisy.any():
            x = result.mean.where(is_noisy[:, None], x)
            draws = self._draws(x, repeats)
            reasons = self._without_chance_ties(reasons, draws)
        average = draws.masked_fill(draws == torch.inf, torch.nan).nanmean(1)
        measured = average.where(is_noisy, draws[:, 0])
        fun = result.fun.where(average.isnan(), measured)
        return replace(result, x=x, fun=fun, reasons=reasons, evaluations=self.search.evaluations)

    @torch.no_grad()
    def _draws(self, x: Tensor, count: int) -> Tensor:
        """`[problems, count]`: the losses at `x`, each from a call of its own."""
        return torch.cat([self._evaluate(x[:, None])[1] for _ in range(count)], dim=1)

    def _without_chance_ties(self, reasons: tuple[Stop, ...], draws: Tensor) -> tuple[Stop, ...]:
        """The reasons, with `NOISY` where losses tied although one point's differ by far more."""
        spreads = draws.amax(1) - draws.amin(1)
        is_chance = (spreads > self.search.least_gain()).tolist()
        return tuple(
            Stop.NOISY if by_chance and reason in (Stop.CONVERGED, Stop.FLAT) else reason
            for reason, by_chance in zip(reasons, is_chance, strict=True)
        )

    def _step(self) -> None:
        search = self.search
        self.offspring_losses = None
        state = search.optimizer.step(
            self._objective, search.state, search.generator, search.age + 1
        )
        search.stepped(state, self.offspring_losses)

    def _shown_state(self) -> State:
        """The optimizer's state, with its iterate in the user's variables."""
        state = self.search.state
        return replace(state, x=self.search.domain.inside(state.x).view_as(state.x))

    def _objective(self, points: Tensor) -> Tensor:
        """The objective as the optimizer sees it, with a row for each copy of each problem."""
        inside = self.search.domain.inside(points)
        if inside.requires_grad and not hasattr(self.search.state, "sigma"):
            inside.register_hook(self._note_gradient)
        losses, values = self._evaluate(inside)
        if points.shape[1] > 1 and self.offspring_losses is None:  # Later ones are a line search's.
            self.offspring_losses = values
        return losses.reshape(len(points), -1)

    def _probed(self, points: Tensor) -> Tensor:
        return self._evaluate(self.search.domain.inside(points))[1]

    def _note_gradient(self, gradient: Tensor) -> None:
        is_bad = ~gradient.isfinite() & (self.search.domain.free[:, None] > 0)
        self.search.lacks_gradient = is_bad.flatten(1).any(1)

    def _evaluate(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The losses at the user's points: as `fn` gives them, and detached with inf for NaN."""
        if self.search.evaluations + points.shape[1] + self.reserved > self.budget:
            raise _Spent
        losses = self.fn(points.clone())  # It may change its argument.
        return losses, self.search.note(points, losses)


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
        self._search = Search(Domain(x0, free, bounds), "cmaes", seed, restarts, options)
        self._asked: tuple[Tensor, Tensor, Tensor] | None = None

    def ask(self) -> Tensor:
        """The next generation. Until it is told, asking again gives the same one."""
        search: Any = self._search
        self._asked = self._asked or search.optimizer.draw(search.state, search.generator)
        return search.domain.inside(self._asked[0]).clone()

    def tell(self, losses: Any) -> None:
        """The losses `[problems, population]` of the points last asked for. NaN marks a failure."""
        if self._asked is None:
            raise ValueError("Call ask before each tell.")
        search: Any = self._search
        points, noise, steps = self._asked
        losses = torch.as_tensor(losses, dtype=points.dtype, device=points.device)
        values = search.note(search.domain.inside(points), losses)
        losses = losses.reshape(len(points), -1)
        offspring = ranked(search.state.rates, noise, steps, losses)
        search.stepped(search.optimizer.follow(search.state, offspring, search.age + 1), values)
        self._asked = None
        search.renew_if_settled()

    @property
    def done(self) -> bool:
        """Whether every problem has converged. With IPOP it never is: that goes on as long as you
        ask."""
        return bool(self._search.state.stopped.all())

    def result(self) -> Result:
        return self._search.result()
