"""The example of Utschick and Nossek, and learned codes beside fixed ones and scikit-learn's."""

import itertools
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.multiclass import OutputCodeClassifier
from sklearn.neural_network import MLPClassifier

from scripts.helpers.common import (
    FIGURES,
    Split,
    load,
    load_features,
    on_each_core,
    print_table,
    run_parts,
    spread,
)
from softmmp_torch import ECOCClassifier
from softmmp_torch.nn.codes import check_code, pair_distances
from softmmp_torch.runs.config import build_classifier
from softmmp_torch.runs.launch import compose

SEEDS = range(5)
LAMBDAS = 0.0, 0.1, 0.2, 0.4, 0.8, 1.6


def paper_run(root: Path, weight: float | None, seed: int) -> list[float]:
    config = compose(
        [
            "experiment=paper_ecoc",
            f"seed={seed}",
            "device=cpu",
            "model.scaling=shared",
            "model.check_every=18",
        ]
    )
    change = {"code": "one_per_class"} if weight is None else {"regularization": weight}
    data = load_features("mnist", root, config["data"]["per_class"])
    model = build_classifier(config).set_params(**change).fit(data.x, data.y)
    distances = pair_distances(check_code(model.code_))
    return [data.error(model), float(distances.min()), float(distances.mean())]


def paper(root: Path) -> None:
    weights = None, *LAMBDAS
    results = on_each_core(
        paper_run, [(root, weight, seed) for weight in weights for seed in SEEDS]
    )
    runs = {weight: np.array([results[root, weight, seed] for seed in SEEDS]) for weight in weights}
    rows = [
        ["one per class" if w is None else f"learned, λ = {w:g}", *map(spread, runs[w].T)]
        for w in weights
    ]
    print_table(
        f"The paper's setting, {len(SEEDS)} seeds",
        ["Code", "Test error (%)", "Least distance", "Mean distance"],
        rows,
    )

    means, deviations = np.array(
        [(runs[w][:, 0].mean(), runs[w][:, 0].std(ddof=1)) for w in weights]
    ).T
    axes = Figure(figsize=(6, 3.6), layout="constrained").subplots()
    axes.axhspan(means[0] - deviations[0], means[0] + deviations[0], color="grey", alpha=0.2)
    axes.axhline(means[0], color="grey", label="one per class")
    axes.errorbar(LAMBDAS, means[1:], deviations[1:], marker="o", capsize=3, label="learned")
    axes.set(xlabel="λ", ylabel="test error (%)")
    axes.legend()
    axes.figure.savefig(FIGURES / "regularization.png", dpi=90)


def code_run(root: Path, name: str, code: str, small: bool, seed: int) -> float:
    data = load_features(name, root)
    settings: dict[str, Any] = {
        "validation_fraction": 0,
        "check_every": 30,
        "map": "plain",
        "device": "cpu",
    }
    if small:
        settings |= {"n_bits": len(set(data.y)), "hidden": 5}
    scaling = "shared" if load(name, root).has_images else "columns"
    model = ECOCClassifier(code, **settings, scaling=scaling, random_state=seed).fit(data.x, data.y)
    return data.error(model)


def compare_codes(root: Path, small: bool, title: str) -> None:
    names, seeds = ("mnist4k", "usps", "pendigits", "letter"), range(3 if small else 2)
    designs = "learned", "random", "class_means", "one_per_class"
    results = on_each_core(code_run, itertools.product([root], names, designs, [small], seeds))
    rows = [
        [
            name,
            *(spread(results[root, name, code, small, seed] for seed in seeds) for code in designs),
        ]
        for name in names
    ]
    print_table(f"Test error (%), {title}, {len(seeds)} seeds", ["Data", *designs], rows)


def small_codes(root: Path) -> None:
    compare_codes(root, True, "a bit for each class, 5 hidden units a bit")


def default_codes(root: Path) -> None:
    compare_codes(root, False, "each design's default length, 32 hidden units a bit")


def race_run(root: Path, seed: int) -> list[list[float]]:
    given = load_features("usps", root)
    pca = PCA(100).fit(given.x)
    data = Split(pca.transform(given.x), given.y, pca.transform(given.test_x), given.test_y)
    ours = ECOCClassifier(
        n_bits=30,
        hidden=32,
        max_iter=30,
        validation_fraction=0,
        check_every=30,
        scaling="shared",
        random_state=seed,
        device="cpu",
    )
    network = MLPClassifier(
        32,
        max_iter=30,
        n_iter_no_change=30,
        batch_size=ours.batch_size,
        learning_rate_init=0.01,
        random_state=seed,
    )
    theirs = (
        OutputCodeClassifier(network, code_size=3, random_state=seed, n_jobs=n) for n in (None, -1)
    )
    results = []
    for model in ours, *theirs:
        started = time.perf_counter()
        model.fit(data.x, data.y)
        results.append([time.perf_counter() - started, data.error(model)])
    return results


def race(root: Path) -> None:
    """By the clock, with all cores open to each model."""
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        runs = np.array([race_run(root, seed) for seed in range(3)])  # [seeds, models, figures]
    names = "ECOCClassifier", "OutputCodeClassifier(MLPClassifier)", "The same with n_jobs=-1"
    rows = [[name, *map(spread, runs[:, model].T)] for model, name in enumerate(names)]
    print_table(
        "usps, 30 bits of 32 hidden units, 30 epochs, 3 seeds",
        ["Model", "Fit (s)", "Test error (%)"],
        rows,
    )


if __name__ == "__main__":
    run_parts(__doc__, [paper, small_codes, default_codes, race])
