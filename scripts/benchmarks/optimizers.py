"""The optimizer study at equal seconds, on one core. Validation chooses each optimizer's step
size."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from scripts.helpers.common import TABLES, load, load_table, on_each_core, print_table, run_parts
from softmmp_torch.estimator.classifier import Classifier
from softmmp_torch.reports.comparison import over_seeds
from softmmp_torch.runs.config import build_classifier
from softmmp_torch.runs.launch import compose

OPTIMIZERS = "adam", "hybrid", "cmaes", "gd"
FACTORS = 0.1, 0.3, 1, 3
"""Times the default `lr` and `sigma`."""
EARLY = 20
"""An iteration that every run reaches."""


@functools.cache
def study(*overrides: str, experiment: str = "optimizer_study") -> Classifier:
    return build_classifier(compose([f"experiment={experiment}", "device=cpu", *overrides]))


def run(root: Path, name: str, seed: int, factor: float, template: Classifier) -> dict[str, Any]:
    data = load_table(name, root, seed) if name in TABLES else load(name, root)
    model = clone(template).set_params(random_state=seed)
    if model.has_optimizer:
        usual = model.OPTIMIZER_DEFAULTS[model.optimizer]
        model.set_params(
            optimizer_options={key: factor * usual[key] for key in ("lr", "sigma") if key in usual}
        )
    history = pd.DataFrame(model.fit(data.x, data.y).history_).set_index("iteration")
    objective = history["objective/mean"]
    return {
        "data": name,
        "seed": seed,
        "optimizer": model.optimizer if model.has_optimizer else "rule",
        "factor": factor,
        "brier": history["brier/val"].iloc[-1],
        "error": data.error(model),
        "objective": objective.iloc[-1] / objective[0],
        "early": objective.get(EARLY, np.nan) / objective[0],
        "iterations": model.n_iter_,
    }


def chosen(runs: pd.DataFrame, figure: str) -> pd.DataFrame:
    """By data set and optimizer: the mean over the seeds, each at the step size that validated
    best."""
    best = runs.loc[runs.groupby(["data", "seed", "optimizer"])["brier"].idxmin()]
    return best.pivot_table(figure, "data", "optimizer")


def soft_mmp(root: Path) -> None:
    cases = [(name, seed, 1) for name in TABLES for seed in (0, 1)]
    cases += [(name, 0, 6) for name in ("satimage", "letter", "usps", "mnist4k")]
    jobs = [
        (root, name, seed, factor, study(f"optimizer={optimizer}", f"max_seconds={seconds}"))
        for name, seed, seconds in cases
        for optimizer in OPTIMIZERS
        for factor in FACTORS
    ]
    runs = pd.DataFrame(on_each_core(run, jobs).values())
    starts = pd.DataFrame(
        on_each_core(
            run, [(root, name, seed, 1, study("max_iter=0")) for name, seed, _ in cases]
        ).values()
    )
    errors = chosen(runs, "error").assign(start=starts.groupby("data")["error"].mean())

    def show(title: str, table: pd.DataFrame, columns: tuple[str, ...], digits: int) -> None:
        rows = {"14 tables": table.loc[TABLES].mean()} | dict(table.drop(TABLES).iterrows())
        print_table(
            title,
            ["Data", *columns],
            [[n, *(f"{row[c]:.{digits}f}" for c in columns)] for n, row in rows.items()],
        )

    def lowest(figure: str) -> pd.DataFrame:
        least = runs.groupby(["data", "seed", "optimizer"], as_index=False)[figure].min()
        return 100 * least.pivot_table(figure, "data", "optimizer")

    show("Test error (%)", errors, ("start", *OPTIMIZERS), 2)
    show("Iterations in the budget", chosen(runs, "iterations"), OPTIMIZERS, 0)
    show(
        "The lowest objective of any step size, in % of the start's",
        lowest("objective"),
        OPTIMIZERS,
        1,
    )
    show(f"The same after {EARLY} iterations", lowest("early"), OPTIMIZERS, 1)
    compared = {
        "Test error (points)": errors,
        "Objective": lowest("objective"),
        f"Objective after {EARLY}": lowest("early"),
    }
    rows = []
    for title, table in compared.items():
        gaps = (table["hybrid"] - table["adam"])[TABLES]
        rows.append(
            [
                title,
                "{:+.2f} ± {:.2f}".format(*over_seeds(gaps)),
                (gaps < 0).sum(),
                (gaps > 0).sum(),
            ]
        )
    print_table(
        "The hybrid less Adam, over the tables",
        ["Figure", "Difference", "Hybrid lower", "Adam lower"],
        rows,
    )


def hard_thresholds(root: Path) -> None:
    """Madalines have no gradient."""
    settings = "model.network=madaline", "model.hidden=5", "max_seconds=4"
    rule, cmaes = (
        study(*settings, *own, experiment="optimizer_study_ecoc")
        for own in ([], ["optimizer=cmaes"])
    )
    racers = [(1, rule), *((factor, cmaes) for factor in FACTORS)]
    names = "diabetes", "vehicle", "spambase", "satimage", "pendigits"
    jobs = [(root, name, seed, *racer) for name in names for seed in (0, 1) for racer in racers]
    errors = chosen(pd.DataFrame(on_each_core(run, jobs).values()), "error")
    rows = [
        [name, *(f"{errors.loc[name, who]:.1f}" for who in ("rule", "cmaes"))] for name in names
    ]
    print_table("Test error (%)", ["Data", "Madaline rule", "cmaes"], rows)


if __name__ == "__main__":
    run_parts(__doc__, [soft_mmp, hard_thresholds])
