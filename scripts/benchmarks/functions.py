"""`minimize` on standard functions in equal seconds: the hybrid beside its parents and L-BFGS."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import optimize
from torch import Tensor

from scripts.helpers.common import on_each_core, print_table, run_parts
from softmmp_torch.optim import minimize

SECONDS = {20: 0.5, 300: 1.0}
"""The budget for each count of parameters."""
STARTS = 5
SIGMA = 2.0
ADAM_RATES = 0.01, 0.1, 1.0
SOLVED = 1e-8
AS_GOOD = 1.1
"""A loss within this factor of another is as good."""


def ramp(z: Tensor) -> Tensor:
    return torch.linspace(0, 1, z.shape[-1], dtype=z.dtype)


def rosenbrock(z: Tensor) -> Tensor:
    z = z + 1
    return (100 * (z[..., 1:] - z[..., :-1] ** 2) ** 2 + (1 - z[..., :-1]) ** 2).sum(-1)


def rastrigin(z: Tensor) -> Tensor:
    return (z**2 + 10 * (1 - (2 * math.pi * z).cos())).sum(-1)


def ackley(z: Tensor) -> Tensor:
    bowl = 20 * (-0.2 * z.square().mean(-1).sqrt()).exp()
    return 20 + math.e - bowl - (2 * math.pi * z).cos().mean(-1).exp()


def griewank(z: Tensor) -> Tensor:
    roots = torch.arange(1, z.shape[-1] + 1, dtype=z.dtype).sqrt()
    return 1 + (10 * z).square().sum(-1) / 4000 - (10 * z / roots).cos().prod(-1)


def levy(z: Tensor) -> Tensor:
    w = 1 + z / 4
    waves = 1 + 10 * (math.pi * w + 1).sin() ** 2
    return (math.pi * w[..., 0]).sin() ** 2 + ((w - 1) ** 2 * waves).sum(-1)


def schaffer(z: Tensor) -> Tensor:
    radii = (z[..., 1:] ** 2 + z[..., :-1] ** 2).sqrt()
    return (radii.sqrt() * (1 + (50 * radii**0.2).sin() ** 2)).mean(-1) ** 2


def salomon(z: Tensor) -> Tensor:
    return 1 - (2 * math.pi * z.norm(dim=-1)).cos() + 0.1 * z.norm(dim=-1)


def ellipsoid(z: Tensor) -> Tensor:
    return (1e6 ** ramp(z) * z**2).sum(-1)


FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "Ellipsoid": ellipsoid,
    "Ellipsoid, rotated": ellipsoid,
    "Cigar, rotated": lambda z: z[..., 0] ** 2 + 1e6 * z[..., 1:].square().sum(-1),
    "Different powers, rotated": lambda z: (z.abs() ** (2 + 4 * ramp(z))).sum(-1),
    "Schwefel 1.2": lambda z: z.cumsum(-1).square().sum(-1),
    "Rosenbrock": rosenbrock,
    "Sharp ridge, rotated": lambda z: z[..., 0] ** 2 + 100 * z[..., 1:].norm(dim=-1),
    "Rastrigin": rastrigin,
    "Rastrigin, rotated": rastrigin,
    "Ackley": ackley,
    "Griewank": griewank,
    "Levy": levy,
    "Schaffer F7": schaffer,
    "Salomon": salomon,
}


def problem(name: str, size: int) -> tuple[Callable[[Tensor], Tensor], Tensor]:
    """The function with its minimum of 0 at a random place, and the starts."""
    draw = {"generator": torch.Generator().manual_seed(0), "dtype": torch.float64}
    centre = torch.randn(size, **draw)
    rotation = torch.linalg.qr(torch.randn(size, size, **draw)).Q

    def function(x: Tensor) -> Tensor:
        z = x - centre
        return FUNCTIONS[name](z @ rotation if "rotated" in name else z)

    return function, 10 * torch.rand(STARTS, size, **draw) - 5


def ours(name: str, size: int, method: str, options: dict[str, Any]) -> float:
    function, x0 = problem(name, size)
    minimize(function, x0, method, max_iter=2, **options)  # The first call's imports are not timed.
    end = time.perf_counter() + SECONDS[size]

    def is_late(*_: Any) -> bool:
        return time.perf_counter() > end

    result = minimize(function, x0, method, max_iter=10**9, callback=is_late, **options)
    return float(result.fun.median())


def scipys_lbfgs(name: str, size: int) -> float:
    """L-BFGS-B, restarted from new points. Each start gets the seconds that our five share."""
    function, x0 = problem(name, size)
    rng = np.random.default_rng(0)
    lowest = []

    def loss_and_gradient(x: np.ndarray) -> tuple[float, np.ndarray]:
        if time.perf_counter() > end:
            raise TimeoutError
        point = torch.tensor(x, requires_grad=True)
        loss = function(point)
        lowest[-1] = min(lowest[-1], loss.item())
        return loss.item(), torch.autograd.grad(loss, point)[0].numpy()

    for start in x0.numpy():
        lowest.append(math.inf)
        end = time.perf_counter() + SECONDS[size]
        with suppress(TimeoutError):
            while lowest[-1] > SOLVED:
                exact = {"ftol": 0, "gtol": 1e-12}
                optimize.minimize(
                    loss_and_gradient, start, method="L-BFGS-B", jac=True, options=exact
                )
                start = rng.uniform(-5, 5, size)
    return float(np.median(lowest))


def row(name: str, size: int) -> list[float]:
    adam = min(ours(name, size, "adam", {"lr": rate}) for rate in ADAM_RATES)
    searches = [ours(name, size, method, {"sigma": SIGMA}) for method in ("cmaes", "hybrid")]
    return [max(SOLVED, loss) for loss in (adam, *searches, scipys_lbfgs(name, size))]


def functions(root: Path) -> None:
    cases = [(name, size) for size in SECONDS for name in FUNCTIONS]
    losses = np.array(list(on_each_core(row, cases).values()))
    rows = [
        [*case, *(f"{loss:.2g}" for loss in own)] for case, own in zip(cases, losses, strict=True)
    ]
    header = "Function", "Parameters", "Adam", "CMA-ES", "Hybrid", "L-BFGS"
    print_table(f"The median loss of {STARTS} starts, down to {SOLVED:g}", header, rows)
    adam, cmaes, hybrid, lbfgs = losses.T
    for rival, theirs in ("the better parent", np.minimum(adam, cmaes)), ("L-BFGS", lbfgs):
        count = (hybrid <= AS_GOOD * theirs).sum()
        print(f"The hybrid is as good as {rival} on {count} of {len(rows)}.")


if __name__ == "__main__":
    run_parts(__doc__, [functions])
