"""The optimizers on mnist4k, with the default model."""

from pathlib import Path
from typing import Any

from common import load, on_each_core, print_table, run_parts, timed

from softmmp_torch import SoftMMPClassifier

OPTIMIZERS = "cmaes", "hybrid", "adam", "gd"


def default_run(root: Path, optimizer: str) -> list[Any]:
    data, model = load("mnist4k", root), SoftMMPClassifier(optimizer, random_state=0, device="cpu")
    seconds = timed(model.fit, data.x, data.y)
    first, last = (model.history_[i]["objective/mean"] for i in (0, -1))
    return [
        optimizer,
        f"{data.error(model):.2f}",
        f"{first:.4f}",
        f"{last:.4f}",
        model.n_iter_,
        model.best_iteration_,
        f"{seconds:.0f}",
    ]


def defaults(root: Path) -> None:
    rows = on_each_core(default_run, [(root, optimizer) for optimizer in OPTIMIZERS])
    header = [
        "Optimizer",
        "Test error (%)",
        "First objective",
        "Last objective",
        "Iterations",
        "KeptIterate",
        "Fit (s)",
    ]
    print_table("Default settings", header, rows.values())


def long_run(root: Path, optimizer: str) -> tuple[dict[int, float], list[float]]:
    """The objective by generation, and the last iterate's error after one and ten times the default."""
    data = load("mnist4k", root)
    settings = {
        "optimizer": optimizer,
        "random_state": 0,
        "device": "cpu",
        "keep": "last",
        "validation_fraction": 0,
    }
    settings |= {"n_components": 4, "variance_floor": 0.25, "map": "plain"}
    short = SoftMMPClassifier(**settings, check_every=10).fit(data.x, data.y)
    long = SoftMMPClassifier(**settings, max_iter=10 * short.iterations()).fit(data.x, data.y)
    curve = {int(row["iteration"]): row["objective/mean"] for row in long.history_[-1:] + short.history_}
    return curve, [data.error(short), data.error(long)]


def long_runs(root: Path) -> None:
    results = on_each_core(long_run, [(root, optimizer) for optimizer in OPTIMIZERS[:2]])
    goal = results[root, "cmaes"][0][200]
    rows = []
    for (_, optimizer), (curve, errors) in results.items():
        reached = min((generation for generation, value in curve.items() if value <= goal), default="never")
        rows.append(
            [
                optimizer,
                reached,
                f"{curve[200]:.4f}",
                f"{curve[max(curve)]:.4f}",
                *(f"{e:.2f}" for e in errors),
            ]
        )
    header = [
        "Optimizer",
        "Generations to cmaes's 200th objective",
        "Objective at 200",
        "Objective at 2,000",
        "Test error (%) at 200",
        "Test error (%) at 2,000",
    ]
    print_table("The same start, and the last iterate", header, rows)


if __name__ == "__main__":
    run_parts(__doc__, [defaults, long_runs])
