"""The optimizers on the user's own objective: `minimize`, its ask and tell form, and their
search."""

import enum
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from softmmp_torch.checks import check_number
from softmmp_torch.devices import make_generator
from softmmp_torch.optim.base import Objective, State
from softmmp_torch.optim.choice import make_optimizer
from softmmp_torch.optim.cmaes import CMAES, ranked
from softmmp_torch.optim.descent import Adam, FromTorch, GradientDescent
from softmmp_torch.optim.domain import Domain
from softmmp_torch.optim.rates import population_size

MAX_SIGMA_EXPANSIONS = 12
"""How often σ grows tenfold on a flat landscape before the search gives up."""
MAX_FAILURES = 200
"""So many generations in a row without a finite loss end a search."""
MIN_SIGMA_SHARE = 1e-12
"""Failures shrink σ no further than this."""
MAX_POPULATION = 2**14
STAGNATION_SHARE = 0.03
"""IPOP gives up a run whose losses vary by less than this share of their lag behind an earlier
run's best."""


class Stop(enum.Enum):
    """Why a problem's search ended."""

    CONVERGED = "The offspring's losses lie within tol of each other."
    UNFINISHED = (
        "max_iter, max_evaluations or the callback ended the search. Allow more to go further."
    )
    NOT_FINITE = "The objective was never finite, or has long ceased to be. Check it at x."
    FLAT = (
        "The objective had one value wherever it was tried. Use "
        "float64, or start nearer the minimum."
    )


@dataclass(frozen=True)
class Result:
    """What a search found: the best point `x` of each problem, its loss `fun`, and why it ended."""

    x: Tensor
    fun: Tensor
    iterations: int
    reasons: tuple[Stop, ...]
    evaluations: int = 0
    """The count of points that the objective was asked about, for each problem."""
    mean: Tensor | None = None
    """Where the search itself ended. On a noisy objective use this: `x` is only the luckiest
    draw."""


class Safeguard:
    """Mends σ after a generation with nothing to learn from, and applies `tol` in the objective's
    scale."""

    def __init__(self, state: State, tol: float) -> None:
        self.tol = tol
        self.failures = torch.zeros_like(state.stopped, dtype=torch.long)
        # The first spread of a problem's losses, at most 1. It is 0 until its offspring have
        # differed.
        self.scale = torch.zeros_like(state.x[:, 0])
        self.shrinkage = torch.ones_like(self.scale)  # The share of σ that failures have left.

    def __call__(self, before: State, state: Any, losses: Tensor, generations: int) -> State:
        least, most = losses.aminmax(dim=1)
        spread = most - least
        lost = least == torch.inf
        finite = losses.where(losses.isfinite(), least[:, None]).amax(1) - least
        self.scale = self.scale.where(self.scale > 0, finite.nan_to_num(0, 0).clamp(max=1))
        self.failures = (self.failures + 1) * lost
        close = state.stopped | (spread <= self.tol * self.scale)
        flat = (spread == 0) & (self.scale == 0) & (generations <= MAX_SIGMA_EXPANSIONS)
        # The mean was fine, so the steps were too long. But steps made short prove no convergence.
        shrink = lost & (self.shrinkage > MIN_SIGMA_SHARE)
        regrow = close & ~lost & (self.shrinkage < 1)
        factor = torch.where(flat | regrow, 10.0, torch.where(shrink, 0.5, 1.0)).to(self.scale)
        self.shrinkage = (self.shrinkage * factor).clamp(max=1)
        return replace(
            state,
            x=before.x.where((flat | lost)[:, None], state.x),
            sigma=state.sigma * factor[:, None].to(state.sigma),
            stopped=(close & ~flat & ~regrow) | (self.failures >= MAX_FAILURES),
        )


class Search:
    """The restarts and the best points of `minimize` and `AskTell`, round an optimizer in a
    `Domain`."""

    state: State
    age: int
    """The steps since the last restart."""
    last: Tensor | None
    """The last generation's losses."""

    def __init__(
        self, domain: Domain, method: Any, seed: int, restarts: int | str, options: dict[str, Any]
    ) -> None:
        first_steps = None if isinstance(options.get("sigma"), Real | str) else options.get("sigma")
        options = options if first_steps is None else options | {"sigma": 1.0}
        self.optimizer = make_optimizer(method, **options)
        check_number("restarts", restarts, integer=True, min=1, allow=["ipop"])
        if restarts != 1 and isinstance(self.optimizer, GradientDescent | Adam | FromTorch):
            raise ValueError(
                f"{method} is not random, so its restarts would be alike. Give x0 several starts."
            )
        if restarts == "ipop" and not isinstance(self.optimizer, CMAES):
            raise ValueError("restarts='ipop' needs the method 'cmaes' or 'hybrid'.")
        self.ipop = restarts == "ipop"
        self.copies = 1 if isinstance(restarts, str) else restarts

        # The defaults of a CMA-ES that is given by name adapt to the box and to the objective's
        # scale.
        self.tol = 0.0
        by_box = False
        if isinstance(method, str) and isinstance(self.optimizer, CMAES):
            by_box = not options.keys() & {"sigma", "lr"}
            if "tol" not in options:
                self.tol = self.optimizer.tol
                self.optimizer = replace(self.optimizer, tol=0.0)
        domain.scale(getattr(self.optimizer, "sigma", 1.0), first_steps, by_box)

        self.domain = domain
        self.x0 = domain.x0
        self.generator = make_generator(seed, domain.x0.device)
        self.best_x = self.x0
        self.best_fun = torch.full_like(self.x0[:, 0], torch.inf)
        self.worst_fun = -self.best_fun
        self.converged = False
        self.iterations = self.evaluations = 0
        self._begin()

    def note(self, points: Tensor, losses: Tensor) -> Tensor:
        """Remember the objective's answer for these points, and shape it as the optimizer needs
        it."""
        if not isinstance(losses, Tensor) or losses.shape != points.shape[:2]:
            raise ValueError(
                f"fn must map [problems, population, parameters] to [problems, population]; "
                f"it mapped {list(points.shape)} to {list(getattr(losses, 'shape', ()))}."
            )
        self.evaluations += losses.shape[1]
        values = losses.detach().to(self.best_fun).nan_to_num(torch.inf, torch.inf, -torch.inf)
        fun, place = values.min(1)
        found = points.detach()[torch.arange(len(points), device=place.device), place]
        self.best_x = found.where((fun < self.best_fun)[:, None], self.best_x)
        self.best_fun = fun.minimum(self.best_fun)
        self.worst_fun = values.amax(1).maximum(self.worst_fun)
        losses = losses.reshape(len(self.state.x), -1)
        if losses.shape[1] > 1:
            self.last = values.view_as(losses)
        return losses

    def stepped(self, state: State) -> None:
        """Take the optimizer's new state."""
        self.iterations = self.iterations + 1
        self.age = self.age + 1
        if self.last is not None and hasattr(state, "sigma"):
            state = self.safeguard(self.state, state, self.last, self.age)
            self.history.append(self.last.amin(1))
        self.state = state

    def renewed(self) -> bool:
        """Whether IPOP has begun again, with twice the population, as every problem had settled."""
        if not (self.ipop and isinstance(self.optimizer, CMAES) and self._settled().all()):
            return False
        population = min(
            2 * population_size(self.optimizer.population, self.x0.shape[1]), MAX_POPULATION
        )
        self.optimizer = replace(self.optimizer, population=population)
        self.converged = True
        self._begin()
        return True

    def result(self) -> Result:
        stopped = self.state.stopped.view(len(self.x0), -1).any(1) | self.converged
        flat = (self.best_fun == self.worst_fun) & stopped & (self.iterations > 0)
        failed = (self.safeguard.failures >= MAX_FAILURES).view(len(self.x0), -1).all(1)
        outcomes = torch.stack(
            [failed | (self.best_fun == torch.inf), flat, stopped, stopped | True], dim=1
        )
        names = Stop.NOT_FINITE, Stop.FLAT, Stop.CONVERGED, Stop.UNFINISHED  # The first that holds.
        reasons = tuple(names[row.index(True)] for row in outcomes.tolist())
        means = self.domain.inside(self.state.x)
        losses = means[..., :1] * 0 if self.last is None else self.last.view(*means.shape[:2], -1)
        medians = losses.nan_to_num(torch.inf, torch.inf).sort().values[..., losses.shape[2] // 2]
        leader = medians.argmin(1)  # By the last generation.
        mean = means.take_along_dim(leader[:, None, None], 1)
        return Result(
            self.best_x, self.best_fun, self.iterations, reasons, self.evaluations, mean[:, 0]
        )

    def _begin(self) -> None:
        x, free = (
            each.repeat_interleave(self.copies, 0)
            for each in (self.domain.start(), self.domain.free)
        )
        self.state = self.optimizer.init(x, free)
        self.age = 0
        self.safeguard = Safeguard(self.state, self.tol)
        self.last = None
        self.earlier_best = self.best_fun.repeat_interleave(self.copies)
        self.history: deque[Tensor] = deque(maxlen=2000)

    def _settled(self) -> Tensor:
        """Converged, or outdone; or its generations' best losses have stood still or stopped
        falling."""
        state: Any = self.state
        _, size = state.x.shape
        population = len(state.rates.weights)
        short = 10 + 30 * size // population
        long = min(1000, 100 + int(50 * size**1.5 / population))
        settled = state.stopped
        if len(self.history) >= short:
            history = torch.stack(list(self.history), dim=1)
            least, most = history[:, -short:].aminmax(dim=1)
            rounding = 1e-11 * least.abs().maximum(self.safeguard.scale)
            still = rounding.maximum(STAGNATION_SHARE * (least - self.earlier_best))
            settled = settled | (most - least <= still)
            if history.shape[1] >= 2 * long:
                earlier = history[:, -2 * long : -long]
                later = history[:, -long:]
                settled = settled | (later.amin(1) >= earlier.amin(1)) & (
                    later.mean(1) >= earlier.mean(1)
                )
        return settled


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
            shown = replace(
                search.state, x=search.domain.inside(search.state.x).view_as(search.state.x)
            )
            if (callback and callback(search.iterations, shown)) or search.iterations == last:
                break
            if not search.renewed() and search.state.stopped.all():
                break
            for _ in range(int(min(check_every, last - search.iterations))):
                state = search.optimizer.step(
                    objective, search.state, search.generator, search.age + 1
                )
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
        """Whether every problem has converged. With IPOP it never is: that goes on as long as you
        ask."""
        return bool(self._search.state.stopped.all())

    def result(self) -> Result:
        return self._search.result()
