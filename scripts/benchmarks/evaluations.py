"""Evaluations that `minimize` and pycma need to reach 1e-8, with the same population and σ₀."""

from collections.abc import Callable
from pathlib import Path

import cma
import numpy as np
import torch
from scipy.stats import ortho_group

from scripts.helpers.common import on_each_core, print_table, run_parts
from softmmp_torch.optim import minimize

TARGET, SIGMA = 1e-8, 0.5
SEEDS = {10: 9, 30: 5}
"""For each number of parameters."""
FUNCTIONS = "sphere", "rotated ellipsoid", "Rosenbrock"


def function(name: str, size: int) -> Callable[[np.ndarray], np.ndarray]:
    stretch = ortho_group.rvs(size, random_state=0) * np.logspace(0, 3, size)
    return {
        "sphere": lambda x: np.square(x - 1).sum(-1),
        "rotated ellipsoid": lambda x: np.square((x - 1) @ stretch).sum(-1),
        "Rosenbrock": lambda x: (
            100 * (x[..., 1:] - x[..., :-1] ** 2) ** 2 + (1 - x[..., :-1]) ** 2
        ).sum(-1),
    }[name]


def evaluations(name: str, size: int, seed: int, who: str) -> float:
    """Infinite for a run that ends in a local minimum."""
    fn, used, reached = function(name, size), 0, np.inf

    def counted(points: np.ndarray) -> np.ndarray:
        nonlocal used, reached
        losses = fn(points)
        if losses.size > 1:  # Offspring, not `minimize`'s look at the mean.
            used += losses.size
            reached = min(reached, used if losses.min() < TARGET else np.inf)
        return losses

    if who == "pycma":
        strategy = cma.CMAEvolutionStrategy(
            np.zeros(size), SIGMA, {"seed": seed + 1, "verbose": -9, "tolstagnation": 10**6}
        )
        while reached == np.inf and not strategy.stop():
            points = strategy.ask()
            strategy.tell(points, counted(np.array(points)).tolist())
    else:
        minimize(
            lambda x: torch.from_numpy(counted(x.numpy())),
            torch.zeros(1, size, dtype=torch.float64),
            sigma=SIGMA,
            max_iter=100_000,
            seed=seed,
            callback=lambda *_: reached < np.inf,
        )
    return reached


def to_target(root: Path) -> None:
    cases, racers = [(name, size) for size in SEEDS for name in FUNCTIONS], ("minimize", "pycma")
    jobs = [
        (name, size, seed, who)
        for name, size in cases
        for seed in range(SEEDS[size])
        for who in racers
    ]
    results, rows = on_each_core(evaluations, jobs), []
    for name, size in cases:
        ours, theirs = (
            np.median([results[name, size, s, who] for s in range(SEEDS[size])]) for who in racers
        )
        rows.append(
            [name, size, SEEDS[size], f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.2f}"]
        )
    print_table("Median evaluations", ["Function", "Parameters", "Seeds", *racers, "Ratio"], rows)


if __name__ == "__main__":
    run_parts(__doc__, [to_target])
