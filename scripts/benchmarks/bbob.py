"""`minimize` beside pycma on COCO's BBOB suite, both with IPOP restarts. It needs the extra
`bench`."""

from pathlib import Path

import cma
import cocoex
import numpy as np
import torch

from scripts.helpers.common import on_each_core, print_table, run_parts
from softmmp_torch.optim import minimize

EVALUATIONS, SIGMA = 30_000, 2.0
FUNCTIONS, INSTANCES = range(1, 25), (1, 2)


def solved(solver: str, size: int, function: int, instance: int) -> bool:
    """Whether it comes within 10⁻⁸ of the optimum, from the origin of the box ±5."""
    suite = cocoex.Suite(
        "bbob", f"instances: {instance}", f"dimensions: {size} function_indices: {function}"
    )
    problem, seed = suite[0], 100 * function + instance
    if solver == "pycma":
        options = {
            "bounds": [-5, 5],
            "maxfevals": EVALUATIONS,
            "seed": seed,
            "verbose": -9,
            "verb_log": 0,
        }
        options["termination_callback"] = lambda strategy: problem.final_target_hit
        cma.fmin2(problem, np.zeros(size), SIGMA, options, restarts=9)
    else:
        minimize(
            lambda x: torch.tensor(
                [[problem(point) for point in x[0].numpy()]], dtype=torch.float64
            ),
            torch.zeros(1, size, dtype=torch.float64),
            sigma=SIGMA,
            bounds=(-5, 5),
            restarts="ipop",
            max_evaluations=EVALUATIONS,
            seed=seed,
            callback=lambda *_: problem.final_target_hit,
        )
    return bool(problem.final_target_hit)


def bbob(root: Path) -> None:
    solvers, sizes, problems = (
        ("minimize", "pycma"),
        (5, 20),
        [(f, i) for f in FUNCTIONS for i in INSTANCES],
    )
    results = on_each_core(
        solved,
        [(solver, size, *problem) for solver in solvers for size in sizes for problem in problems],
    )
    rows = [
        [
            size,
            *(sum(results[solver, size, *problem] for problem in problems) for solver in solvers),
        ]
        for size in sizes
    ]
    print_table(
        f"Problems solved, of {len(problems)}, in {EVALUATIONS:,} evaluations",
        ["Dimensions", *solvers],
        rows,
    )


if __name__ == "__main__":
    run_parts(__doc__, [bbob])
