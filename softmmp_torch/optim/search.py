"""A search of the user's own objective: its bounds, its restarts, its budget and its best points."""

import enum
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from softmmp_torch.checks import check_number
from softmmp_torch.devices import make_generator
from softmmp_torch.optim.base import State
from softmmp_torch.optim.box import Box
from softmmp_torch.optim.choice import make_optimizer
from softmmp_torch.optim.cmaes import CMAES
from softmmp_torch.optim.descent import Adam, GradientDescent
from softmmp_torch.optim.from_torch import FromTorch
from softmmp_torch.optim.rates import population_size

MAX_SIGMA_EXPANSIONS = 12
"""How often σ grows tenfold on a flat landscape before the search gives up."""
MAX_FAILURES = 200
"""So many generations in a row without a finite loss end a search."""
MIN_SIGMA_SHARE = 1e-12
"""Failures shrink σ no further than this."""
MAX_POPULATION = 2**14
STAGNATION_SHARE = 0.03
"""IPOP gives up a run whose losses vary by less than this share of their lag behind an earlier run's best."""


class Stop(enum.Enum):
    """Why a problem's search ended."""

    CONVERGED = "The offspring's losses lie within tol of each other."
    UNFINISHED = "max_iter, max_evaluations or the callback ended the search. Allow more to go further."
    NOT_FINITE = "The objective was never finite, or has long ceased to be. Check it at x."
    FLAT = "The objective had one value wherever it was tried. Use float64, or start nearer the minimum."


@dataclass(frozen=True)
class Result:
    """What a search found: the best point `x` of each problem, its loss `fun`, and why it ended."""

    x: Tensor
    fun: Tensor
    iterations: int
    reasons: tuple[Stop, ...]
    evaluations: int = 0
    """Of each problem."""


class Search:
    """The bookkeeping round an optimizer, for `minimize` and `AskTell`."""

    state: State
    units: Tensor
    """`[problems, 1, parameters]`: the optimizer's points times these are the user's."""
    age: int
    """The steps since the last restart."""
    scale: Tensor
    """The first spread of a problem's losses, at most 1. It is 0 until its offspring have differed."""
    shrinkage: Tensor
    """The share of σ that failures have left."""
    failures: Tensor
    last: Tensor | None
    """The last generation's losses."""

    def __init__(
        self,
        x0: Any,
        method: Any,
        seed: int,
        restarts: int | str,
        free: Tensor | None,
        bounds: Any,
        options: dict[str, Any],
    ) -> None:
        sigma = options.get("sigma")
        per_variable = sigma is not None and not isinstance(sigma, Real | str)
        self.optimizer = make_optimizer(method, **(options | {"sigma": 1.0} if per_variable else options))
        check_number("restarts", restarts, whole=True, least=1, words=["ipop"])
        if restarts != 1 and isinstance(self.optimizer, GradientDescent | Adam | FromTorch):
            raise ValueError(
                f"{method} is not random, so its restarts would be alike. Give x0 several starts."
            )
        if restarts == "ipop" and not isinstance(self.optimizer, CMAES):
            raise ValueError("restarts='ipop' needs the method 'cmaes' or 'hybrid'.")
        self.x0 = x0 = torch.as_tensor(x0).detach()
        if x0.ndim != 2 or not x0.numel() or not x0.is_floating_point() or not x0.isfinite().all():
            raise ValueError("x0 must hold finite floats in the shape [problems, parameters].")
        if x0.device.type == "mps":
            raise ValueError("The optimizers need float64, which Apple's MPS lacks. Move x0 to the CPU.")
        self.ipop, self.copies = restarts == "ipop", 1 if isinstance(restarts, str) else restarts
        self.free = torch.ones_like(x0) if free is None else free.bool().to(x0).expand_as(x0)
        self.box = None if bounds is None else Box.of(bounds, x0)
        self.generator = make_generator(seed, x0.device)
        self.units = _sigmas(sigma, x0) if per_variable else torch.ones_like(x0[:, None])
        self.tol = 0.0
        if isinstance(method, str) and isinstance(self.optimizer, CMAES):
            if self.box and not options.keys() & {"sigma", "lr"}:
                width = self.box.high - self.box.low
                self.units = (width / 4 / self.optimizer.sigma).where(width.isfinite() & (width > 0), 1)
            if "tol" not in options:  # `stepped` applies it, in the objective's own scale.
                self.tol, self.optimizer = self.optimizer.tol, replace(self.optimizer, tol=0.0)
        if self.box:
            self.box = replace(self.box, step=self.units * getattr(self.optimizer, "sigma", 1.0))

        self.best_x, self.best_fun = x0, torch.full_like(x0[:, 0], torch.inf)
        self.worst_fun = -self.best_fun
        self.iterations = self.evaluations = 0
        self.converged = False
        self._begin()

    def inside(self, points: Tensor) -> Tensor:
        """The optimizer's points as the user's objective gets them, `[problems, population, parameters]`."""
        points = points.reshape(len(self.x0), -1, points.shape[-1]) * self.units
        if self.box is None:
            return points.where(self.free[:, None] > 0, self.x0[:, None])
        return self.box.inside(points).where(
            self.free[:, None] > 0, self.x0[:, None].clamp(self.box.low, self.box.high)
        )

    def note(self, points: Tensor, losses: Tensor) -> Tensor:
        """Remember the objective's answer for `inside(...)`, and shape it as the optimizer needs it."""
        if not isinstance(losses, Tensor) or losses.shape != points.shape[:2]:
            raise ValueError(
                f"fn must map [problems, population, parameters] to [problems, population]; "
                f"it mapped {list(points.shape)} to {list(getattr(losses, 'shape', ()))}."
            )
        self.evaluations += losses.shape[1]
        values = losses.detach().to(self.best_fun).nan_to_num(torch.inf, torch.inf, -torch.inf)
        fun, place = values.min(1)
        found = points.detach()[torch.arange(len(points), device=place.device), place]
        self.best_x, self.best_fun = (
            found.where((fun < self.best_fun)[:, None], self.best_x),
            fun.minimum(self.best_fun),
        )
        self.worst_fun = values.amax(1).maximum(self.worst_fun)
        losses = losses.reshape(len(self.state.x), -1)
        if losses.shape[1] > 1:
            self.last = values.view_as(losses)
        return losses

    def stepped(self, state: State) -> None:
        """Take the optimizer's new state, and mend a generation that had nothing to learn from."""
        self.iterations, self.age = self.iterations + 1, self.age + 1
        if self.last is not None and hasattr(state, "sigma"):
            least, most = self.last.aminmax(dim=1)
            spread, lost = most - least, least == torch.inf
            finite = self.last.where(self.last.isfinite(), least[:, None]).amax(1) - least
            self.scale = self.scale.where(self.scale > 0, finite.nan_to_num(0, 0).clamp(max=1))
            self.failures = (self.failures + 1) * lost
            close = state.stopped | (spread <= self.tol * self.scale)
            flat = (spread == 0) & (self.scale == 0) & (self.age <= MAX_SIGMA_EXPANSIONS)
            # The mean was fine, so the steps were too long. But steps made short prove no convergence.
            shrink, regrow = lost & (self.shrinkage > MIN_SIGMA_SHARE), close & ~lost & (self.shrinkage < 1)
            factor = torch.where(flat | regrow, 10.0, torch.where(shrink, 0.5, 1.0)).to(self.scale)
            self.shrinkage = (self.shrinkage * factor).clamp(max=1)
            changes: dict[str, Any] = {
                "sigma": state.sigma * factor[:, None].to(state.sigma),
                "x": self.state.x.where((flat | lost)[:, None], state.x),
            }
            stopped = (close & ~flat & ~regrow) | (self.failures >= MAX_FAILURES)
            state = replace(state, stopped=stopped, **changes)
            self.history.append(least)
        self.state = state

    def renewed(self) -> bool:
        """Whether IPOP has begun again, with twice the population, as every problem had settled."""
        if not (self.ipop and isinstance(self.optimizer, CMAES) and self._settled().all()):
            return False
        population = min(2 * population_size(self.optimizer.population, self.x0.shape[1]), MAX_POPULATION)
        self.optimizer, self.converged = replace(self.optimizer, population=population), True
        self._begin()
        return True

    def result(self) -> Result:
        stopped = self.state.stopped.view(len(self.x0), -1).any(1) | self.converged
        flat = (self.best_fun == self.worst_fun) & stopped & (self.iterations > 0)
        failed = (self.failures >= MAX_FAILURES).view(len(self.x0), -1).all(1) | (self.best_fun == torch.inf)
        outcomes = zip(failed.tolist(), flat.tolist(), stopped.tolist(), strict=True)
        reasons = tuple(
            Stop.NOT_FINITE
            if has_failed
            else Stop.FLAT
            if is_flat
            else Stop.CONVERGED
            if ended
            else Stop.UNFINISHED
            for has_failed, is_flat, ended in outcomes
        )
        return Result(self.best_x, self.best_fun, self.iterations, reasons, self.evaluations)

    def _begin(self) -> None:
        start = self.x0[:, None] if self.box is None else self.box.outside(self.x0[:, None])
        start = (start / self.units)[:, 0]
        self.state = self.optimizer.init(
            *(each.repeat_interleave(self.copies, 0) for each in (start, self.free))
        )
        self.age, self.failures = 0, torch.zeros_like(self.state.stopped, dtype=torch.long)
        self.scale, self.shrinkage = torch.zeros_like(self.state.x[:, 0]), torch.ones_like(self.state.x[:, 0])
        self.last, self.earlier_best = None, self.best_fun.repeat_interleave(self.copies)
        self.history: deque[Tensor] = deque(maxlen=2000)

    def _settled(self) -> Tensor:
        """Converged, or outdone; or its generations' best losses have stood still or stopped falling."""
        state: Any = self.state
        (_, size), population = state.x.shape, len(state.rates.weights)
        short, long = 10 + 30 * size // population, min(1000, 100 + int(50 * size**1.5 / population))
        settled = state.stopped
        if len(self.history) >= short:
            history = torch.stack(list(self.history), dim=1)
            least, most = history[:, -short:].aminmax(dim=1)
            still = (1e-11 * least.abs().maximum(self.scale)).maximum(
                STAGNATION_SHARE * (least - self.earlier_best)
            )
            settled = settled | (most - least <= still)
            if history.shape[1] >= 2 * long:
                earlier, later = history[:, -2 * long : -long], history[:, -long:]
                settled = settled | (later.amin(1) >= earlier.amin(1)) & (later.mean(1) >= earlier.mean(1))
        return settled


def _sigmas(sigma: Any, x0: Tensor) -> Tensor:
    with suppress(TypeError, ValueError, RuntimeError):
        sigmas = torch.as_tensor(sigma, dtype=x0.dtype, device=x0.device).expand_as(x0)
        if ((sigmas > 0) & sigmas.isfinite()).all():
            return sigmas[:, None]
    raise ValueError("sigma must be a number above 0, or such numbers that broadcast to x0.")
