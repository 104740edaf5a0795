"""From the arguments of `minimize` to the optimizers that it runs, and the units they work in.

Its objective stays the same from step to step, which a training loop's does not. So L-BFGS can
backtrack. And the hybrid need not move one iterate: it runs CMA-ES and L-BFGS side by side, with
equal evaluations, so that neither can lead the other astray.
"""

from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any

from torch import Tensor

from softmmp_torch.checks import check_number
from softmmp_torch.optim.backtracking import Backtracking
from softmmp_torch.optim.base import Optimizer
from softmmp_torch.optim.choice import OPTIMIZERS, make_optimizer
from softmmp_torch.optim.cmaes import CMAES
from softmmp_torch.optim.domain import Domain
from softmmp_torch.optim.hybrid import Hybrid
from softmmp_torch.optim.quasi_newton import QuasiNewton


@dataclass(frozen=True)
class Plan:
    """The settings of a search, checked and completed."""

    optimizer: Optimizer
    descent: Backtracking | None
    """The hybrid's L-BFGS, which runs beside `optimizer`."""
    descent_share: int
    """Its evaluations for each of those of `optimizer`."""
    domain: Domain
    sigma: float
    """The first step size, in the domain's units."""
    spread: Tensor
    """`[problems, parameters]`: how far the nearest fresh starts lie from `x0`."""
    relative_tol: float
    """The default `tol`, which the search applies in the objective's scale; or else 0."""


def make_plan(domain: Domain, method: Any, restarts: int | str, options: dict[str, Any]) -> Plan:
    check_number("restarts", restarts, integer=True, min=1, allow=["auto", "ipop"])
    given = options.keys()
    first_steps = None if isinstance(options.get("sigma"), Real | str) else options.get("sigma")
    options = options.copy() if first_steps is None else options | {"sigma": 1.0}

    # A method that draws no offspring takes `sigma` for the spread of its starts.
    kind = OPTIMIZERS.get(method) if isinstance(method, str) else None
    sigma = options.get("sigma", CMAES.sigma)
    if kind is QuasiNewton or (kind and restarts != 1 and not hasattr(kind, "sigma")):
        check_number("sigma", options.pop("sigma", sigma), above=0)
    tol = options.pop("tol", None) if kind is QuasiNewton else options.get("tol")
    optimizer: Any = make_optimizer(method, **options)
    sigma = getattr(optimizer, "sigma", sigma)
    if restarts == "ipop" and not isinstance(optimizer, CMAES):
        raise ValueError("restarts='ipop' needs the method 'cmaes' or 'hybrid'.")

    # The defaults of a method that is given by name adapt to the box and to the objective's scale.
    by_box = kind in (CMAES, Hybrid, QuasiNewton) and not given & {"sigma", "lr"}
    domain = domain.scaled(sigma, first_steps, by_box)
    relative_tol = 0.0
    if kind in (CMAES, Hybrid, QuasiNewton) and "tol" not in given:
        relative_tol = CMAES.tol
        optimizer = replace(optimizer, tol=0.0) if isinstance(optimizer, CMAES) else optimizer
    spread = sigma * domain.units[:, 0]
    if "sigma" not in given:  # Then the start is the only hint of each variable's size.
        spread = spread.maximum(sigma * domain.x0.abs())

    if isinstance(optimizer, CMAES):  # The choice must hold as problems leave the batch.
        copies = 1 if isinstance(restarts, str) else restarts
        is_diagonal = optimizer.is_diagonal(domain.x0.repeat(copies, 1))
        optimizer = replace(optimizer, covariance="diagonal" if is_diagonal else "full")
    return Plan(*_for_fixed_objective(optimizer, tol), domain, sigma, spread, relative_tol)


def _for_fixed_objective(
    optimizer: Any, tol: float | None
) -> tuple[Optimizer, Backtracking | None, int]:
    """Return the first three fields of the plan. A hybrid with another shift stays the paper's."""
    if type(optimizer) is QuasiNewton:
        return Backtracking(optimizer.lr, optimizer.memory, tol), None, 0
    if type(optimizer) is Hybrid and optimizer.shift == "lbfgs" and not optimizer.shift_in_paths:
        evolution = CMAES(**{each.name: getattr(optimizer, each.name) for each in fields(CMAES)})
        return evolution, Backtracking(optimizer.lr, optimizer.memory, tol), optimizer.lbfgs_steps
    return optimizer, None, 0
