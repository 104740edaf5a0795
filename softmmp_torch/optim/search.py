"""A search on the user's problems: its restarts, its safeguards, and the result that it found."""

import enum
from collections import deque
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from softmmp_torch.checks import check_number
from softmmp_torch.devices import make_generator
from softmmp_torch.optim.base import Objective, State
from softmmp_torch.optim.choice import make_optimizer
from softmmp_torch.optim.cmaes import CMAES
from softmmp_torch.optim.descent import Adam, FromTorch, GradientDescent
from softmmp_torch.optim.domain import Domain
from softmmp_torch.optim.probing import probe
from softmmp_torch.optim.rates import population_size

MAX_SIGMA_EXPANSIONS = 12
"""How often σ grows tenfold on a flat landscape before the search gives up."""
MAX_FAILURES = 200
"""So many generations in a row without a finite loss end a search."""
MIN_SIGMA_SHARE = 1e-12
"""Failures shrink σ no further than this."""
PROBE_TOLERANCE = 100
"""A probe overrules the stop rule only if it gains this many times `tol`."""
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
    NOISY = "The objective is noisy, and its losses tied by chance. Average more draws in it."
    NO_GRADIENT = "The gradient at x is not finite. Start elsewhere, or use 'cmaes'."
    FLAT = (
        "The objective had one value wherever it was tried. Use "
        "float64, or start nearer the minimum."
    )


@dataclass(frozen=True)
class Result:
    """What a search found: a point `x` for each problem, its loss `fun`, and why it ended.

    `x` is the best point that was tried. On a noisy objective, that would be only the luckiest.
    There `minimize` gives the search's `mean`, and the average of fresh evaluations of it.
    """

    x: Tensor
    fun: Tensor
    iterations: int
    reasons: tuple[Stop, ...]
    evaluations: int = 0
    """The count of points that the objective was asked about, for each problem."""
    mean: Tensor | None = None
    """Where the search itself ended."""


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
        self.lacks_gradient = torch.zeros_like(self.best_fun, dtype=torch.bool)
        self.iterations = 0
        self.evaluations = 0
        self._begin(self.domain.start())

    def note(self, points: Tensor, losses: Tensor) -> Tensor:
        """Remember the objective's answer for these points. Returns it with inf for NaN."""
        if not isinstance(losses, Tensor):
            raise ValueError(f"fn must return a tensor; it returned a {type(losses).__name__}.")
        if losses.shape != points.shape[:2]:
            raise ValueError(
                f"fn must map [problems, population, parameters] to [problems, population]; "
                f"it mapped {list(points.shape)} to {list(losses.shape)}."
            )
        self.evaluations += losses.shape[1]
        values = losses.detach().to(self.best_fun).nan_to_num(torch.inf, torch.inf, -torch.inf)
        fun, place = values.min(1)
        found = points.detach()[torch.arange(len(points), device=place.device), place]
        self.best_x = found.where((fun < self.best_fun)[:, None], self.best_x)
        self.best_fun = fun.minimum(self.best_fun)
        self.worst_fun = values.amax(1).maximum(self.worst_fun)
        return values

    def stepped(self, state: State, losses: Tensor | None) -> None:
        """Take the optimizer's new state, and its offspring's losses if it had offspring."""
        self.iterations += 1
        self.age += 1
        self.last = None if losses is None else losses.reshape(len(state.x), -1)
        if self.last is not None and hasattr(state, "sigma"):
            state = self.safeguard(self.state, state, self.last, self.age)
            self.history.append(self.last.amin(1))
        self.state = state

    def renew_if_settled(self) -> None:
        """IPOP's restart: once every problem has settled, begin again with twice the population."""
        if not (self.ipop and isinstance(self.optimizer, CMAES) and self._settled().all()):
            return
        doubled = 2 * population_size(self.optimizer.population, self.x0.shape[1])
        self.optimizer = replace(self.optimizer, population=min(doubled, MAX_POPULATION))
        self.converged = True
        self._begin(self.domain.start())

    def check_convergence(self, objective: Objective) -> bool:
        """Probe the problems that have stopped. Returns whether all of them were at a minimum.

        Otherwise the search begins again from where it is, with each variable in its own scale.
        """
        stopped = self._by_problem(self.state.stopped).any(1)
        if self.ipop or not hasattr(self.state, "sigma") or not stopped.any():
            return True
        self.is_in_doubt = stopped  # It stays so if the budget ends the probe.
        x = self._leaders()
        found = probe(objective, x, getattr(self.optimizer, "sigma", 1.0), self.least_gain())
        self.is_in_doubt = stopped & found.found_lower
        if not self.is_in_doubt.any():
            return True
        self.rescaling = x, found.steps
        return False

    def least_gain(self) -> Tensor:
        """`[problems]`: a difference of losses that is well beyond the stop rule's tolerance."""
        scale = self._by_problem(self.safeguard.scale).amax(1)
        return PROBE_TOLERANCE * (self.tol * scale + getattr(self.optimizer, "tol", 0))

    def begin_rescaled(self) -> None:
        """Begin again at the point that `check_convergence` probed, in the scales that it found."""
        x, steps = self.rescaling
        scale = self.safeguard.scale
        self.domain.units = self.domain.units * steps[:, None]
        self._begin(x / steps)
        self.safeguard.scale = scale

    def result(self) -> Result:
        stopped = self._by_problem(self.state.stopped).any(1) & ~self.is_in_doubt
        stopped |= self.converged
        failed = self._by_problem(self.safeguard.failures >= MAX_FAILURES).all(1)
        outcomes = {  # The first that holds is the reason.
            Stop.NOT_FINITE: failed | (self.best_fun == torch.inf),
            Stop.NO_GRADIENT: self.lacks_gradient,
            Stop.FLAT: (self.best_fun == self.worst_fun) & stopped & (self.iterations > 0),
            Stop.CONVERGED: stopped,
            Stop.UNFINISHED: torch.ones_like(stopped),
        }
        rows = torch.stack(list(outcomes.values()), dim=1).tolist()
        reasons = tuple(list(outcomes)[row.index(True)] for row in rows)
        mean = self.domain.inside(self._leaders())[:, 0]
        x = self.best_x.to(self.domain.dtype)
        return Result(x, self.best_fun, self.iterations, reasons, self.evaluations, mean)

    def _by_problem(self, values: Tensor) -> Tensor:
        """From a row for each copy of each problem to `[problems, copies, ...]`."""
        return values.unflatten(0, (len(self.x0), self.copies))

    def _leaders(self) -> Tensor:
        """Each problem's iterate, in the copy whose last generation had the lowest median loss."""
        x = self._by_problem(self.state.x)
        if self.last is None:
            return x[:, 0]
        medians = self.last.sort().values[:, self.last.shape[1] // 2]
        best = self._by_problem(medians).argmin(1)
        return x.take_along_dim(best[:, None, None], 1)[:, 0]

    def _begin(self, start: Tensor) -> None:
        x = start.repeat_interleave(self.copies, 0)
        self.state = self.optimizer.init(x, self.domain.free.repeat_interleave(self.copies, 0))
        self.is_in_doubt = torch.zeros_like(self.best_fun, dtype=torch.bool)
        self.age = 0
        self.safeguard = Safeguard(self.state, self.tol)
        self.last = None
        self.earlier_best = self.best_fun.repeat_interleave(self.copies)
        self.history: deque[Tensor] = deque(maxlen=2000)

    def _settled(self) -> Tensor:
        """Which searches IPOP may give up.

        Those have converged; or their generations' best losses have stood still, beside their lag
        behind an earlier run; or those losses have stopped falling.
        """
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
