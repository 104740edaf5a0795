"""Table 3 and Figure 1 of Chen, Liu and Jia (2009), with statistics, and an ablation of our
departures.

CENPARMI is not available, so mnist4k and usps stand in. To compare optimizers alone, all runs of
the table start from three components a class, see no distorted copies and keep their last iterate.
"""

import itertools
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.stats import ttest_rel

from scripts.helpers.common import FIGURES, load, on_each_core, print_table, run_parts, spread
from softmmp_torch.data.folds import brier_score
from softmmp_torch.runs.config import build_classifier
from softmmp_torch.runs.launch import compose
from softmmp_torch.training.rounds import Progress

SEEDS = range(5)
ITERATIONS = 150
COMMON = (
    "device=cpu",
    "model.map=plain",
    "model.n_components=3",
    "model.variance_floor=0.25",
    "model.keep=last",
    "model.validation_fraction=0",
)
SETTINGS = {
    "paper": ("experiment=paper_softmmp_literal",),
    "ours": ("model.n_distortions=0", "+preset.shift=adam"),
}
STEP_SIZES = {
    ("paper", "gd"): ("lr", 0.01, 0.1, 1, 10),
    ("paper", "adam"): ("lr", 0.0003, 0.003, 0.03, 0.3),
    ("paper", "cmaes"): ("sigma", 0.0005, 0.005, 0.05, 0.5),
    ("paper", "hybrid"): ("lr", 0.01, 0.1, 1, 10),
    ("ours", "gd"): ("lr", 0.3, 3, 30, 300),
    ("ours", "adam"): ("lr", 0.0003, 0.003, 0.03, 0.3),
    ("ours", "cmaes"): ("sigma", 0.0005, 0.005, 0.05, 0.5),
    ("ours", "hybrid"): ("lr", 0.0003, 0.003, 0.03, 0.3),
}
DEPARTURES = {
    "Nothing: our setting": (),
    "No training: the EM start": ("max_iter=0",),
    "No rival term": ("model.rival_weight=0",),
    "No penalties": ("model.beta_penalty=0", "model.start_penalty=0"),
    "Neither rival term nor penalties": (
        "model.rival_weight=0",
        "model.beta_penalty=0",
        "model.start_penalty=0",
    ),
    "No damping": ("model.damping=0",),
    "No distorted copies": ("model.n_distortions=0",),
    "κ = 10 and β = 0.01": ("model.kappa=10", "model.beta=0.01"),
    "Table 2's unscaled coordinates": ("model.scaled_search=false",),
    "No class priors": ("model.priors=uniform",),
    "AutoClass's component counts": ("model.n_components=autoclass",),
    "σ₀ = 0.5": ("optimizer.sigma=0.5",),
    "A constant gradient step, α = 1": ("optimizer.shift=gd", "optimizer.lr=1"),
    "The shift in the paths": ("optimizer.shift_in_paths=true",),
    "Table 4's λ and rates, full C": (
        "optimizer.population=auto",
        "optimizer.constants=paper",
        "optimizer.covariance=full",
        "optimizer.decompose_every=50",
    ),
}


def run(root: Path, name: str, seed: int, *overrides: str) -> dict[str, Any]:
    data, curve = load(name, root), []
    model = build_classifier(
        compose([*COMMON, f"max_iter={ITERATIONS}", f"seed={seed}", *overrides])
    )

    def note(progress: Progress) -> None:
        curve.append([progress.iteration, time.process_time(), progress.scalars["objective/mean"]])

    model.set_params(check_every=10).fit(data.x, data.y, callback=note)
    # If the stop rule ended it early.
    curve += curve[-1:] * (model.max_iter // 10 + 1 - len(curve))
    scores, labels = (
        model.chain_.scores(torch.from_numpy(data.test_x)),
        torch.from_numpy(data.test_y.astype(int)),
    )
    return {
        "curve": np.array(curve) - [0, curve[0][1], 0],
        "train": 100 * model.history_[-1]["error/train"],
        "mistakes": data.mistakes(model),
        "brier": brier_score(scores, labels, torch.ones(len(labels))),
    }


def tune(root: Path) -> dict[tuple[str, str], tuple[str, ...]]:
    """Each optimizer gets four step sizes, a decade apart. The hybrid takes CMA-ES's σ₀."""
    chosen: dict[tuple[str, str], tuple[str, ...]] = {}
    rows = []
    for (setting, optimizer), (option, *values) in STEP_SIZES.items():
        base = (
            *SETTINGS[setting],
            f"optimizer={optimizer}",
            *(chosen[setting, "cmaes"][-1:] if optimizer == "hybrid" else ()),
        )
        jobs = [(root, "mnist4k-val", 0, *base, f"optimizer.{option}={value}") for value in values]
        results = on_each_core(run, jobs)
        best = min(jobs, key=lambda job: results[job]["brier"])
        chosen[setting, optimizer] = best[3:]
        errors = (f"{100 * results[job]['mistakes'].mean():.2f}" for job in jobs)
        rows.append(
            [setting, optimizer, f"`{option}`", values[0], *errors, values[jobs.index(best)]]
        )
    print_table(
        "Validation error (%) by step size. The best Brier score is chosen",
        [
            "Setting",
            "Optimizer",
            "Option",
            "Least",
            "At the least",
            "At 10×",
            "At 100×",
            "At 1,000×",
            "Chosen",
        ],
        rows,
    )
    return chosen


def table_3(root: Path) -> None:
    chosen = tune(root)
    figure = Figure(figsize=(9, 6), layout="constrained")
    panels = dict(zip(SETTINGS, figure.subplots(2, 2, sharey="row"), strict=True))
    rows = []
    for name, setting in itertools.product(("mnist4k", "usps"), SETTINGS):
        optimizers = {
            optimizer: overrides for (s, optimizer), overrides in chosen.items() if s == setting
        }
        results = on_each_core(
            run,
            [(root, name, seed, *overrides) for overrides in optimizers.values() for seed in SEEDS],
        )
        runs = {
            o: [results[root, name, seed, *overrides] for seed in SEEDS]
            for o, overrides in optimizers.items()
        }
        # [seeds, samples]
        mistakes = {o: np.array([r["mistakes"] for r in runs[o]]) for o in optimizers}
        for optimizer in optimizers:
            curve = np.mean([r["curve"] for r in runs[optimizer]], axis=0)
            test = ttest_rel(mistakes[optimizer].mean(0), mistakes["hybrid"].mean(0))
            p = "-" if optimizer == "hybrid" else f"{test.pvalue:.2f}"
            errors = (
                spread(r["train"] for r in runs[optimizer]),
                spread(100 * mistakes[optimizer].mean(1)),
            )
            rows.append(
                [name, setting, optimizer, *errors, f"{curve[-1, 2]:.4f}", f"{curve[-1, 1]:.1f}", p]
            )
            if name == "mnist4k":
                for column, (axes, unit) in enumerate(
                    zip(panels[setting], ("generations", "seconds"), strict=True)
                ):
                    axes.semilogy(curve[:, column], curve[:, 2], label=optimizer)
                    axes.set(
                        xlabel=unit,
                        ylabel="objective",
                        title={"paper": "The paper's setting", "ours": "Our setting"}[setting],
                    )
                    axes.legend()
    figure.savefig(FIGURES / "convergence.png", dpi=90)
    header = [
        "Data",
        "Setting",
        "Optimizer",
        "Train error (%)",
        "Test error (%)",
        "Objective",
        "Time (s)",
        "p against the hybrid",
    ]
    print_table(f"Table 3, {len(SEEDS)} seeds of {ITERATIONS} iterations", header, rows)


def preset_error(root: Path, *overrides: str) -> float:
    data = load("mnist4k", root)
    return data.error(build_classifier(compose(["device=cpu", *overrides])).fit(data.x, data.y))


def presets(root: Path) -> None:
    choices = {"The EM start": "max_iter=0"} | {
        f"`{o}`": f"optimizer={o}" for o in ("gd", "adam", "cmaes", "hybrid")
    }
    seeds = {"paper_softmmp": range(3), "paper_softmmp_literal": range(1)}
    jobs = {
        (label, name): [
            (root, f"experiment={name}", choice, f"seed={seed}") for seed in seeds[name]
        ]
        for label, choice in choices.items()
        for name in seeds
    }
    results = on_each_core(preset_error, itertools.chain(*jobs.values()))
    rows = [
        [label, *(spread(map(results.__getitem__, jobs[label, name])) for name in seeds)]
        for label in choices
    ]
    print_table("Test error (%) on mnist4k", ["Optimizer", *seeds], rows)


def ablation(root: Path) -> None:
    seeds = SEEDS[:2]
    jobs = {
        label: [(root, "mnist4k-val", seed, "max_iter=100", *o) for seed in seeds]
        for label, o in DEPARTURES.items()
    }
    results = on_each_core(run, itertools.chain(*jobs.values()))
    rows = []
    for label, own in jobs.items():
        error, brier, seconds = np.mean(
            [[r["mistakes"].mean(), r["brier"], r["curve"][-1, 1]] for r in map(results.get, own)],
            axis=0,
        )
        rows.append([label, f"{100 * error:.2f}", f"{brier:.4f}", f"{seconds:.0f}"])
    print_table(
        f"One departure undone at a time, mean of {len(seeds)} seeds",
        ["Undone", "Validation error (%)", "Brier score", "Time (s)"],
        rows,
    )


if __name__ == "__main__":
    run_parts(__doc__, [presets, table_3, ablation])
