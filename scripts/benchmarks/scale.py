"""How time and memory grow with the problem, on generated data."""

import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch

from scripts.helpers.common import print_table, run_parts
from scripts.helpers.workloads import clusters, evaluator_of, make_trainer, offspring
from softmmp_torch import SoftMMPClassifier


def default_fit(samples: int) -> str:
    x, y = clusters(samples, features=50, spread=0.35)
    SoftMMPClassifier(random_state=0, device="cpu").fit(x, y)
    return f"the default fit of 10 classes, 50 columns and {samples:,} samples"


def one_evaluation(population: int) -> str:
    trainer = make_trainer(*clusters(40_000), data_selection=False)
    evaluator_of(trainer)(offspring(trainer, population))
    return f"one evaluation of {population:,} offspring on 40,000 samples"


def wide_model() -> str:
    x, y = clusters(8000, classes=2, features=200)
    settings = {"n_components": 256, "n_features": 200, "validation_fraction": 0, "max_iter": 20}
    SoftMMPClassifier(optimizer_options={"covariance": "auto"}, **settings, device="cpu").fit(x, y)
    return f"20 generations with {256 * 401 + 4:,} parameters a class"


def many_classes() -> str:
    x, y = clusters(110_000, classes=1000, features=512, each=1, spread=0.45)
    model = SoftMMPClassifier(random_state=0, device="cpu").fit(x[:100_000], y[:100_000])
    error = 100 * (1 - model.score(x[100_000:], y[100_000:]))
    outcome = f"{model.n_iter_} generations, test error {error:.2f}%"
    return f"the default fit of 1,000 classes, 512 columns and 100,000 samples ({outcome})"


def measured(work: Callable[..., str], *arguments: Any) -> list[str]:
    started = time.perf_counter()
    title = work(*arguments)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return [title.capitalize(), f"{time.perf_counter() - started:.0f}", f"{peak:.1f}"]


def memory(root: Path) -> None:
    jobs: list[tuple[Any, ...]] = [
        (one_evaluation, 23),
        (one_evaluation, 2300),
        (wide_model,),
        (default_fit, 6000),
        (default_fit, 60_000),
        (many_classes,),
    ]
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        rows = [pool.submit(measured, *job).result() for job in jobs]
    print_table(
        f"Each in a process of its own, {torch.get_num_threads()} threads",
        ["Work", "Seconds", "Peak (GB)"],
        rows,
    )


if __name__ == "__main__":
    run_parts(__doc__, [memory])
