"""The optimizers on the user's own objective: `minimize`, and its ask and tell form."""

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
from softmmp_torch.optim.search import Result, Search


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
    callback: Callable[[int, State], bool | None] | None = None,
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
        method: "gd", "adam", "cmaes", "hybrid" or "cmaes_reference"; a class of `torch.optim`; or an
            `Optimizer` of your own.
        max_iter: The most steps or generations. None is 1,000, or no limit with `max_evaluations`.
        max_evaluations: The most points that `fn` is asked about, for each problem.
        seed: Seeds a generator of the search's own.
        restarts: A count of independent searches of each problem. They run in the same batch, and
            `fn` sees them as a larger population. Or "ipop": once all problems have settled, search
            again with twice the population, until the budget is spent (Auger and Hansen, 2005).
        bounds: `(low, high)`: numbers, None, or tensors that broadcast to `x0`. `fn` is never called outside.
        free: A mask like `x0`. Where it is false, a parameter keeps its starting value.
        check_every: Steps between looks at the iterate, the stop flags and `callback`.
        callback: Given the step count and the state at each look. Returning true ends the search.
        options: The optimizer's settings, such as `sigma` or `lr`. `sigma` may have a value for each
            variable; between finite bounds, its default is a quarter of the range. A `tol` that you
            give is absolute, and the default one shrinks with the spread of the first losses.
    """
    check_number("max_iter", max_iter, integer=True, min=0, allow=[None])
    check_number("max_evaluations", max_evaluations, integer=True, min=1, allow=[None])
    check_number("check_every", check_every, integer=True, min=1)
    search = Search(Domain(x0, free, bounds), method, seed, restarts, options)
    last = max_iter if max_iter is not None else 1000 if max_evaluations is None else torch.inf

    def objective(points: Tensor) -> Tensor:
        points = search.domain.inside(points)
        if max_evaluations and search.evaluations + points.shape[1] > max_evaluations:
            raise _Spent
        return search.note(points, fn(points))

    with suppress(_Spent):
        while True:
            with torch.no_grad():
                objective(search.state.x[:, None])
            shown = replace(search.state, x=search.domain.inside(search.state.x).view_as(search.state.x))
            if (callback and callback(search.iterations, shown)) or search.iterations == last:
                break
            if not search.renewed() and search.state.stopped.all():
                break
            for _ in range(int(min(check_every, last - search.iterations))):
                state = search.optimizer.step(objective, search.state, search.generator, search.age + 1)
                search.stepped(state)
    return search.result()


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
        losses = search.note(search.domain.inside(points), losses)
        offspring = ranked(search.state.rates, noise, steps, losses)
        search.stepped(search.optimizer.follow(search.state, offspring, search.age + 1))
        self._asked = None
        search.renewed()

    @property
    def done(self) -> bool:
        """Whether every problem has converged. With IPOP it never is: that goes on as long as you ask."""
        return bool(self._search.state.stopped.all())

    def result(self) -> Result:
        return self._search.result()
