"""The optimizer study at equal seconds, on one core."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from scripts.helpers.common import TABLES, load, load_table, on_each_core, print_table, run_parts
from softmmp_torch.estimator.classifier import Classifier
from softmmp_torch.optim.descent import Adam
from softmmp_torch.optim.quasi_newton import QuasiNewton
from softmmp_torch.progress import train_in_rounds
from softmmp_torch.runs.config import build_classifier
from softmmp_torch.runs.launch import compose
from softmmp_torch.training.rounds import Budget, Rounds, Schedule

LARGE = "satimage", "letter", "usps", "mnist4k"
FACTORS = 0.1, 0.3, 1, 3
"""Times the default `sigma`, for the Madalines."""
ADAMS = [(lr, check_every) for lr in (0.02, 0.06, 0.2) for check_every in (10, 40)]
"""Adam's step sizes and intervals between validation steps. On each set, the best of them
counts."""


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
    history = pd.DataFrame(model.fit(data.x, data.y).history_)
    return {
        "data": name,
        "seed": seed,
        "optimizer": model.optimizer if model.has_optimizer else "rule",
        "factor": factor,
        "brier": history["brier/val"].iloc[-1],
        "error": data.error(model),
    }


def chosen(runs: pd.DataFrame, figure: str) -> pd.DataFrame:
    """By data set and optimizer: the mean over the seeds, each at the step size that validated
    best."""
    best = runs.loc[runs.groupby(["data", "seed", "optimizer"])["brier"].idxmin()]
    return best.pivot_table(figure, "data", "optimizer")


def race(root: Path, name: str) -> dict[str, Any]:
    """Each optimizer's rounds from one start: the objective at the end, in % of the start's."""
    data = load_table(name, root, 0) if name in TABLES else load(name, root)
    model = clone(study()).set_params(random_state=0)
    trainer = model.make_trainer(data.x, data.y)
    seconds = 1 if name in TABLES else 6

    def curve(optimizer: Any, check_every: int) -> pd.DataFrame:
        schedule = Schedule(Budget(None, None, seconds), None, False, 0)
        names = list(map(str, model.classes_))
        rounds = Rounds(replace(trainer, optimizer=optimizer), trainer.folds, schedule, names)
        train_in_rounds(rounds, check_every, None)
        history, spent = map(pd.DataFrame, rounds.records())
        objective = history["objective/mean"]
        return history.join(spent).assign(objective=100 * objective / objective[0])

    def usual(optimizer: str) -> pd.DataFrame:
        own = study(f"optimizer={optimizer}")
        return curve(own.make_optimizer(), own.check_every)

    curves = {optimizer: usual(optimizer) for optimizer in ("hybrid", "cmaes", "gd")}
    adams = [curve(Adam(lr), check_every) for lr, check_every in ADAMS]
    curves["adam"] = min(adams, key=lambda each: each["objective"].iloc[-1])
    curves["lbfgs"] = curve(QuasiNewton(0.02), 12)
    result = {optimizer: each["objective"].iloc[-1] for optimizer, each in curves.items()}
    reached = curves["hybrid"]["seconds"][curves["hybrid"]["objective"] <= result["adam"]]
    result["time"] = reached.min() / seconds if len(reached) else np.inf
    for optimizer in "hybrid", "adam":
        own = curves[optimizer]
        result[f"{optimizer} error"] = 100 * own["error/val"][own["brier/val"].idxmin()]
    return result


def soft_mmp(root: Path) -> None:
    names = [*LARGE, *TABLES]
    results = pd.DataFrame(on_each_core(race, [(root, name) for name in names]).values(), names)
    columns = ["adam", "hybrid", "lbfgs", "cmaes", "gd", "time", "adam error", "hybrid error"]
    rows = [
        [name, *(f"{own[column]:.3g}" for column in columns)] for name, own in results.iterrows()
    ]
    print_table("The objective in % of the start's", ["Data", *columns], rows)
    for rival in "adam", "lbfgs":
        print(
            f"The hybrid ends below {rival} on {(results['hybrid'] < results[rival]).sum()} sets."
        )
    print(f"It reaches Adam's end in {results['time'].median():.2f} of the time, in the median.")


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
