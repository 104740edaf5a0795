"""`minimize` with fresh starts: its methods side by side, and on curve fits beside SciPy and
optimistix. optimistix comes with the extra `bench`."""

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
from scripts.helpers.curves import FAMILIES, POINTS, Family
from scripts.helpers.problems import PROBLEMS, Problem
from softmmp_torch.optim import minimize

RUNS = 20
SECONDS = 0.5
CURVES = 2000
PEER_CURVES = 100
"""The peers fit only so many of the curves, as their time is in proportion."""
BUDGETS = {"Two tones": 1400, "Three peaks": 500, "Damped chirp": 450}
"""About the evaluations with which L-BFGS solves 95%. The hybrid gets twice as many."""
LEVENBERG_STARTS = 24


class _Over(Exception):
    """SciPy's run has reached the target or its budget."""


def solved_runs(name: str, method: str, factor: int) -> int:
    problem = PROBLEMS[name]
    if method == "scipy":
        return sum(_scipy_solves(problem, x0) for x0 in problem.starts(RUNS))
    return _solved(problem, method, max_evaluations=factor * problem.evaluations)


def solved_in_time(name: str, method: str) -> int:
    _solved(PROBLEMS[name], method, max_iter=2)  # The first call's imports are not timed.
    return _solved(PROBLEMS[name], method, max_seconds=SECONDS)


def _solved(problem: Problem, method: str, **budget: Any) -> int:
    x0 = problem.starts(RUNS)
    result = minimize(
        problem.function, x0, method, bounds=problem.bounds, restarts="auto", **budget
    )
    return int((result.fun <= problem.target).sum())


def _scipy_solves(problem: Problem, x0: Tensor) -> bool:
    """Restart SciPy's L-BFGS-B from uniform points until it succeeds or has spent the budget."""
    losses = list[float]()

    def loss_and_gradient(x: np.ndarray) -> tuple[float, np.ndarray]:
        point = torch.tensor(x, requires_grad=True)
        loss = problem.function(point)
        losses.append(loss.item())
        if len(losses) == problem.evaluations or losses[-1] <= problem.target:
            raise _Over
        return losses[-1], torch.autograd.grad(loss, point)[0].numpy()

    bounds = problem.bounds and [problem.bounds] * problem.size
    options = {"ftol": 1e-12, "gtol": 1e-9, "maxcor": 32}
    settings = {"method": "L-BFGS-B", "jac": True, "bounds": bounds, "options": options}
    rng = np.random.default_rng(x0.numpy().view("u8"))
    start = x0.numpy()
    with suppress(_Over):
        while True:
            optimize.minimize(loss_and_gradient, start, **settings)
            start = rng.uniform(*problem.bounds or (-1, 1), problem.size)
    return losses[-1] <= problem.target


def methods(root: Path) -> None:
    racers = {
        "CMA-ES": ("cmaes", 1),
        "L-BFGS": ("lbfgs", 1),
        "SciPy's L-BFGS-B": ("scipy", 1),
        "Hybrid": ("hybrid", 1),
        "Hybrid, twice the evaluations": ("hybrid", 2),
    }
    jobs = [(name, *racer) for name in PROBLEMS for racer in racers.values()]
    counts = np.reshape(list(on_each_core(solved_runs, jobs).values()), (len(PROBLEMS), -1))
    rows = [
        [problem.kind, name, problem.size, f"{problem.evaluations:,}", *own]
        for (name, problem), own in zip(PROBLEMS.items(), counts, strict=True)
    ]
    rows.append(["All", "", "", "", *counts.sum(0)])
    header = "Kind", "Problem", "Parameters", "Evaluations", *racers
    print_table(f"Runs solved, of {RUNS}", header, rows)


def seconds(root: Path) -> None:
    racers = {"CMA-ES": "cmaes", "L-BFGS": "lbfgs", "Hybrid": "hybrid"}
    counts = on_each_core(solved_in_time, [(n, m) for n in PROBLEMS for m in racers.values()])
    rows = []
    for kind in dict.fromkeys(problem.kind for problem in PROBLEMS.values()):
        names = [name for name, problem in PROBLEMS.items() if problem.kind == kind]
        sums = [sum(counts[name, method] for name in names) for method in racers.values()]
        rows.append([kind, RUNS * len(names), *sums])
    print_table(f"Runs solved in {SECONDS} s for {RUNS}", ["Kind", "Runs", *racers], rows)


def ours(family: Family, curves: Tensor, method: str, budget: int) -> Callable[[], Any]:
    low, high = family.bounds
    x0 = low.lerp(high, 0.5).expand(len(curves), -1)
    settings: dict[str, Any] = {"bounds": (low, high), "restarts": "auto", "args": (curves,)}
    return lambda: minimize(family.loss, x0, method, max_evaluations=budget, **settings).fun.numpy()


def evolution(family: Family, curves: Tensor) -> Callable[[], Any]:
    t = np.linspace(0, 1, POINTS)
    bounds = list(zip(family.low, family.high, strict=True))

    def loss(parameters: np.ndarray, curve: np.ndarray) -> np.ndarray:
        return np.square(family.model(np, t, *parameters[..., None]) - curve).mean(-1)

    def fit(curve: np.ndarray) -> float:
        settings = {"vectorized": True, "updating": "deferred", "seed": 0}
        return optimize.differential_evolution(loss, bounds, (curve,), **settings).fun

    return lambda: [fit(curve) for curve in curves.numpy()]


def levenberg_marquardt(family: Family, curves: Tensor) -> Callable[[], Any]:
    """optimistix has no bounds, so a sine maps its variables into them. Compiling is not timed."""
    import jax
    import jax.numpy as jnp
    import optimistix

    t = jnp.linspace(0, 1, POINTS)
    low, high = jnp.array([family.low, family.high])

    def residuals(angles: jax.Array, curve: jax.Array) -> jax.Array:
        return family.model(jnp, t, *(low + (high - low) * (1 + jnp.sin(angles)) / 2)) - curve

    def fit(start: jax.Array, curve: jax.Array) -> jax.Array:
        solver = optimistix.LevenbergMarquardt(rtol=1e-4, atol=1e-4)
        found = optimistix.least_squares(residuals, solver, start, curve, max_steps=40, throw=False)
        return jnp.square(residuals(found.value, curve)).mean()

    shape = len(curves), LEVENBERG_STARTS, len(low)
    data = (
        jnp.arcsin(jax.random.uniform(jax.random.key(0), shape, minval=-1)),
        jnp.array(curves.numpy()),
    )
    fits = jax.jit(jax.vmap(jax.vmap(fit, (0, None)))).lower(*data).compile()
    return lambda: np.nanmin(fits(*data), axis=1)


def curves(root: Path) -> None:
    rows = []
    for name, family in FAMILIES.items():
        data, targets = family.draw(CURVES)
        budget = BUDGETS[name]
        works = {
            "differential_evolution": evolution(family, data[:PEER_CURVES]),
            "optimistix": levenberg_marquardt(family, data[:PEER_CURVES]),
            f"lbfgs, {budget:,} evaluations": ours(family, data, "lbfgs", budget),
            f"hybrid, {2 * budget:,} evaluations": ours(family, data, "hybrid", 2 * budget),
        }
        times = []
        for title, work in works.items():
            started = time.perf_counter()
            losses = np.array(work())
            times.append(1000 * (time.perf_counter() - started) / len(losses))
            share = 100 * np.mean(losses <= targets[: len(losses)].numpy())
            speed = times[0] / times[-1]
            rows.append([name, title, f"{share:.1f}", f"{times[-1]:.1f}", f"{speed:.0f}×"])
    header = "Curves", "Method", "Solved (%)", "ms a curve", "Speed"
    print_table(f"{CURVES:,} fits, {torch.get_num_threads()} threads", header, rows)


if __name__ == "__main__":
    run_parts(__doc__, [methods, seconds, curves])
