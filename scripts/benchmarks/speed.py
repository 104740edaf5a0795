"""Speed on the CPU, each figure beside its peer in the same run. evosax comes with the extra
`bench`."""

import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import cma
import numpy as np
import pandas as pd
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture

from scripts.helpers.common import (
    LARGE_TABLES,
    load,
    load_features,
    load_table,
    print_table,
    run_parts,
)
from scripts.helpers.workloads import (
    OFFSPRING,
    REFERENCE,
    clusters,
    evaluator_of,
    generations_of,
    make_trainer,
    milliseconds,
    side_by_side,
)
from softmmp_torch import GradientFeatures, SoftMMPClassifier
from softmmp_torch.linalg import k_means
from softmmp_torch.optim import minimize
from softmmp_torch.readers.reading import read_labelled
from softmmp_torch.readers.samples import Query
from softmmp_torch.softmmp.em import fit_mixtures

PEER_COLUMNS = "evosax (ms)", "Ours (ms)", "Speed"


def generation(root: Path) -> None:
    data, rows = load_features("mnist4k", root), []
    for covariance, peer_count in ("diagonal", 50), ("full", 5):
        options = REFERENCE["optimizer_options"] | {"covariance": covariance}
        rows.append(
            [
                covariance,
                *_beside_peer(data.x, data.y, {"optimizer_options": options}, 50, peer_count),
            ]
        )
    title = f"A generation of 10 × {OFFSPRING} offspring, {torch.get_num_threads()} threads"
    print_table(title, ["Covariance", *PEER_COLUMNS], rows)


def to_objective(root: Path) -> None:
    """The time that the hybrid takes to the objective of evosax's 500th generation."""
    from scripts.helpers import peer_evosax

    data = load_features("mnist4k", root)
    hybrid = {"optimizer": "hybrid", "optimizer_options": None}
    trainer = make_trainer(data.x, data.y, **REFERENCE | hybrid)
    objective = evaluator_of(trainer)
    peer = peer_evosax.generations_of(trainer, False, 500)
    target = objective(torch.tensor(np.array(peer()))[:, None]).mean()
    theirs = milliseconds(peer, 1)

    def ours() -> int:
        state = trainer.init()
        generator = torch.Generator().manual_seed(0)
        for generation in range(1, 501):
            state = trainer.optimizer.step(objective, state, generator, generation)
            if objective(state.x[:, None]).mean() <= target:
                break
        return generation

    row = [f"{target:.3g}", f"{theirs:.0f}", f"{milliseconds(ours):.0f}", ours()]
    header = "Objective", "evosax (ms)", "Hybrid (ms)", "Its generations"
    print_table("To the objective of evosax's 500th generation", header, [row])


def growth(root: Path) -> None:
    rows, options = [], REFERENCE["optimizer_options"] | {"covariance": "diagonal"}
    for classes, components, samples in (
        (10, 3, 4000),
        (100, 3, 4000),
        (10, 16, 4000),
        (10, 3, 40_000),
    ):
        settings = {"optimizer_options": options, "n_components": components}
        times = _beside_peer(*clusters(samples, classes), settings, 10, 10)
        rows.append([classes, components, f"{samples:,}", *times])
    print_table(
        "A diagonal generation on generated data",
        ["Classes", "Components", "Samples", *PEER_COLUMNS],
        rows,
    )


def _beside_peer(
    x: Any, y: Any, settings: dict[str, Any], count: int, peer_count: int
) -> list[str]:
    """Medians of five runs, each of `count` generations."""
    from scripts.helpers import peer_evosax

    trainer, full = (
        make_trainer(x, y, **REFERENCE | settings),
        settings["optimizer_options"]["covariance"] == "full",
    )
    works = {
        "peer": peer_evosax.generations_of(trainer, full, peer_count),
        "ours": generations_of(trainer, count),
    }
    theirs, ours = np.array(list(side_by_side(works, 5).values())) / [peer_count, count]
    return [f"{theirs:.1f}", f"{ours:.1f}", f"{theirs / ours:.1f}×"]


def compiled(root: Path) -> None:
    """A small table: 15 classes, 8 features and 600 samples."""
    settings, rows = {"n_components": 2, "rival_weight": 1.0}, []
    for optimizer in "hybrid", "adam":
        settings["optimizer_options"] = {"shift": "adam"} if optimizer == "hybrid" else None
        trainers = (
            make_trainer(*clusters(600, 15, 8), optimizer=optimizer, compile=c, **settings)
            for c in (False, True)
        )
        usual, fused = (generations_of(trainer, 20) for trainer in trainers)
        started = time.perf_counter()
        torch.testing.assert_close(fused().x, usual().x, rtol=0, atol=1e-3)
        waited = time.perf_counter() - started
        before, after = (
            ms / 20 for ms in side_by_side({"usual": usual, "fused": fused}, 25).values()
        )
        rows.append(
            [optimizer, f"{before:.2f}", f"{after:.2f}", f"{before / after:.1f}×", f"{waited:.0f}"]
        )
    print_table(
        "A step on a small table",
        ["Optimizer", "Default (ms)", "Compiled (ms)", "Speed", "Compiling (s)"],
        rows,
    )


def timed_fit(data: Any, seed: int) -> tuple[float, float]:
    """Seconds on one core, and the test error in percent."""
    warm_up = SoftMMPClassifier(map="plain", max_iter=1, device="cpu")
    warm_up.fit(np.eye(8), np.arange(8) % 2)  # So that the imports are not timed.
    started = time.perf_counter()
    model = SoftMMPClassifier(device="cpu", random_state=seed).fit(data.x, data.y)
    seconds = time.perf_counter() - started
    return seconds, 100 * (1 - model.score(data.test_x, data.test_y))


def fits(root: Path) -> None:
    sets = {name: load(name, root) for name in ("mnist4k", "satimage")}
    sets |= {name: load_table(name, root, 0, rows, 0.8) for name, rows in LARGE_TABLES.items()}
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    rows = []
    for name, data in sets.items():
        seconds, error = np.mean([timed_fit(data, seed) for seed in (0, 1)], axis=0)
        rows.append([name, f"{seconds:.1f}", f"{error:.2f}"])
    torch.set_num_threads(threads)
    print_table(
        "Default fits on one core, mean of two seeds", ["Data", "Seconds", "Error (%)"], rows
    )


def reading(root: Path) -> None:
    x, labels = clusters(200_000, 10, 60)
    table = pd.DataFrame(x.double().numpy().round(5)).add_prefix("c").assign(label=labels.numpy())
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for kind, write, read in (
            ("csv", table.to_csv, pd.read_csv),
            ("parquet", table.to_parquet, pd.read_parquet),
        ):
            write(file := Path(folder, f"table.{kind}"), index=False)
            works = {
                "ours": lambda f=file: read_labelled([f], Query(label="label")),
                "pandas": lambda f=file, read=read: read(f),
            }
            ours, theirs = side_by_side(works, 5).values()
            rows.append([kind, f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.1f}"])
    print_table("Reading 200,000 × 60", ["Format", "Ours (ms)", "pandas (ms)", "Ratio"], rows)


def reasons(root: Path) -> None:
    rows = []
    for name in "optdigits", "mnist4k":
        data = load(name, root)
        model, x = SoftMMPClassifier(random_state=0, device="cpu").fit(data.x, data.y), data.x
        threshold = model.reject_threshold(0.01)
        works = {
            "labels": lambda m=model, x=x: m.predict(x),
            "reasons": lambda m=model, x=x, t=threshold: m.explain(x, t),
        }
        labels, explained = (1000 * ms / len(x) for ms in side_by_side(works, 9).values())
        rows.append([name, f"{labels:.1f}", f"{explained:.1f}", f"{explained / labels:.2f}"])
    print_table(
        "A sample, from its raw form", ["Data", "`predict` (µs)", "`explain` (µs)", "Ratio"], rows
    )


def one_row(root: Path) -> None:
    table = pd.read_csv(root / "tables" / "penguins.csv")
    model = SoftMMPClassifier(random_state=0).fit(table.iloc[:, 1:], table.iloc[:, 0])
    row = table.iloc[:1, 1:]
    print(
        "`assess` of one penguin in a DataFrame: "
        f"{milliseconds(lambda: model.assess(row), 300):.1f} ms"
    )


def features(root: Path) -> None:
    images = torch.rand(20_000, 28, 28)
    encoder = GradientFeatures(device="cpu")
    rate = 1000 * len(images) / milliseconds(lambda: encoder.transform(images), 4)
    print(f"Gradient features of 28 × 28 images: {rate:,.0f} a second")


def em_row(samples: int, components: int, iterations: int = 20) -> list[str]:
    x, labels = clusters(samples)
    by_class = torch.stack([x[labels == k] for k in range(10)])

    def ours() -> None:
        z, weights = by_class.mT.contiguous(), torch.ones(by_class.shape[:2])
        counts = torch.full((10,), components)
        start = k_means(z, weights, counts, 1, components, torch.Generator())
        fit_mixtures(z, start, floor=0.1, full=False, iterations=iterations)

    def theirs() -> None:
        settings = {
            "max_iter": iterations,
            "tol": 0,
            "reg_covar": 0.1,
            "init_params": "random_from_data",
        }
        for own in by_class.numpy():
            GaussianMixture(components, covariance_type="diag", **settings).fit(own)

    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        batched, one_by_one = milliseconds(ours, 15), milliseconds(theirs, 15)
    return [
        f"{samples:,}",
        str(components),
        f"{batched:.0f}",
        f"{one_by_one:.0f}",
        f"{one_by_one / batched:.1f}×",
    ]


def em(root: Path) -> None:
    header = ["Samples", "Components", "Batched (ms)", "GaussianMixture (ms)", "Speed"]
    print_table(
        "20 EM iterations, 10 classes, 100 features", header, [em_row(4000, 3), em_row(60_000, 8)]
    )


def minimize_row(size: int, generations: int) -> list[str]:
    def ours() -> None:
        x0 = torch.ones(10, size, dtype=torch.float64)
        minimize(lambda x: x.square().sum(2), x0, max_iter=generations, covariance="full", tol=0)

    def theirs() -> None:
        for seed in range(1, 11):
            strategy = cma.CMAEvolutionStrategy(np.ones(size), 0.5, {"seed": seed, "verbose": -9})
            for _ in range(generations):
                points = strategy.ask()
                strategy.tell(points, np.square(points).sum(1).tolist())

    batched, pycma = milliseconds(ours) / generations, milliseconds(theirs, 1) / generations
    return [f"{size:,}", f"{batched:.1f}", f"{pycma:.1f}", f"{pycma / batched:.1f}×"]


def optimizer(root: Path) -> None:
    header = ["Parameters", "minimize (ms)", "pycma (ms)", "Speed"]
    # Whole intervals between decompositions.
    rows = [
        minimize_row(100, 220),
        minimize_row(1000, 83),
    ]
    print_table("A generation of 10 problems, full covariance, float64", header, rows)


if __name__ == "__main__":
    run_parts(
        __doc__,
        [
            generation,
            to_objective,
            growth,
            compiled,
            fits,
            reading,
            reasons,
            one_row,
            features,
            em,
            optimizer,
        ],
    )
