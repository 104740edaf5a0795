"""The one loop that drives every optimizer, and `minimize` on top of it."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from softmmp_torch.checks import check_choice, check_number
from softmmp_torch.optim.base import Objective, Optimizer, State
from softmmp_torch.optim.cmaes import CMAES
from softmmp_torch.optim.descent import Adam, GradientDescent
from softmmp_torch.optim.hybrid import Hybrid
from softmmp_torch.optim.reference import ReferenceCMAES

OPTIMIZERS: dict[str, Any] = {
    "gd": GradientDescent,
    "adam": Adam,
    "cmaes": CMAES,
    "hybrid": Hybrid,
    "cmaes_reference": ReferenceCMAES,
}


class Stop(enum.Enum):
    """Why a problem's search ended."""

    CONVERGED = "The offspring's losses lie within tol of each other."
    UNFINISHED = "max_iter or the callback ended the search. Allow more steps to go further."
    NOT_FINITE = "The objective was never finite. Check it at x0."


@dataclass(frozen=True)
class Result:
    """What `minimize` found: the best iterate `x` of each problem, its loss `fun`, and why it ended."""

    x: Tensor
    fun: Tensor
    iterations: int
    reasons: tuple[Stop, ...]


def make_optimizer(method: str, **options: Any) -> Optimizer:
    """Build the optimizer named `method`, refusing options that it would ignore."""
    check_choice("optimizer", method, OPTIMIZERS)
    for name in options:
        check_choice(f"An option of {method}", name, [f.name for f in fields(OPTIMIZERS[method])])
    return OPTIMIZERS[method](**options)


def advance(
    optimizer: Optimizer,
    objective: Objective,
    state: State,
    generator: torch.Generator,
    done: int,
    until: int,
) -> State:
    """Take the steps after number `done`, up to number `until`, without waiting for the device."""
    for iteration in range(done + 1, until + 1):
        state = optimizer.step(objective, state, generator, iteration)
    return state


def minimize(
    fn: Objective,
    x0: Tensor,
    method: str = "cmaes",
    *,
    max_iter: int = 1000,
    seed: int = 0,
    restarts: int = 1,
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
        method: "gd", "adam", "cmaes", "hybrid" or "cmaes_reference".
        max_iter: The most steps or generations.
        seed: Seeds a generator of the search's own.
        restarts: Independent searches of each problem, of which the best is returned. They run in
            the same batch, and `fn` sees them as a larger population.
        free: A mask like `x0`. Where it is false, a parameter keeps its starting value.
        check_every: Steps between looks at the iterate, the stop flags and `callback`.
        callback: Given the step count and the state at each look. Returning true ends the search.
        options: The optimizer's settings, such as `sigma` or `lr`.
    """
    optimizer = make_optimizer(method, **options)
    check_number("max_iter", max_iter, whole=True, least=0)
    check_number("restarts", restarts, whole=True, least=1)
    if restarts > 1 and method in ("gd", "adam"):
        raise ValueError(f"{method} is not random, so its restarts would be alike. Give x0 several starts.")
    check_number("check_every", check_every, whole=True, least=1)
    x0 = torch.as_tensor(x0).detach()
    if x0.ndim != 2 or not x0.numel() or not x0.is_floating_point() or not x0.isfinite().all():
        raise ValueError("x0 must hold finite floats in the shape [problems, parameters].")
    problems, size = x0.shape
    free = torch.ones_like(x0) if free is None else free.bool().to(x0).expand_as(x0)

    def objective(points: Tensor) -> Tensor:
        points = points.reshape(problems, -1, size)
        losses = fn(points)
        if losses.shape != points.shape[:2]:
            raise ValueError(
                f"fn must map [problems, population, parameters] to [problems, population]; "
                f"it mapped {list(points.shape)} to {list(losses.shape)}."
            )
        return losses.reshape(problems * restarts, -1)

    generator = torch.Generator(x0.device).manual_seed(seed)
    state = optimizer.init(x0.repeat_interleave(restarts, 0), free.repeat_interleave(restarts, 0))
    best_x, best_fun, done = state.x, torch.full_like(state.x[:, 0], torch.inf), 0
    while True:
        with torch.no_grad():
            fun = objective(state.x[:, None])[:, 0]
        best_x = torch.where((fun < best_fun)[:, None], state.x, best_x)
        best_fun = torch.fmin(fun, best_fun)
        if (callback and callback(done, state)) or done == max_iter or state.stopped.all():
            break
        until = min(done + check_every, max_iter)
        state, done = advance(optimizer, objective, state, generator, done, until), until

    first = torch.arange(problems, device=x0.device) * restarts
    winners = first + best_fun.view(problems, restarts).argmin(1)
    outcomes = zip(best_fun[winners].tolist(), state.stopped[winners].tolist(), strict=True)
    reasons = tuple(
        Stop.NOT_FINITE if fun == torch.inf else Stop.CONVERGED if stopped else Stop.UNFINISHED
        for fun, stopped in outcomes
    )
    return Result(best_x[winners], best_fun[winners], done, reasons)
