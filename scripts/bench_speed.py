"""Speed on the CPU, each figure beside its peer in the same run. Two of the parts read MNIST."""

import resource
import time
import warnings
from pathlib import Path

import cma
import numpy as np
import torch
from common import FIGURES, load, load_features, print_table, run_parts
from matplotlib.figure import Figure
from peer_stack import peer_time
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC
from softmmp_torch.features.projection import fit_projection
from workloads import (
    OFFSPRING,
    PAPER_LOSS,
    REFERENCE,
    clusters,
    fitness_times,
    generation_time,
    make_trainer,
    milliseconds,
)

from softmmp_torch import GradientFeatures, SoftMMPClassifier
from softmmp_torch.optim import minimize
from softmmp_torch.softmmp.em import fit_mixtures, seed_responsibilities


def prediction(root: Path) -> None:
    data, started = load("mnist", root), time.perf_counter()
    ours = SoftMMPClassifier(random_state=0, device="cpu").fit(data.x, data.y)
    seconds, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    svc = make_pipeline(PCA(100), SVC(C=10)).fit(GradientFeatures().transform(data.x), data.y)
    adds = (
        ours.multiply_adds(),
        svc[0].components_.size + svc[1].support_vectors_.size + svc[1].dual_coef_.size,
    )
    times = [milliseconds(lambda model=model: model.predict(data.test_x)) for model in (ours, svc)]
    rows = [
        [name, f"{ms:.0f}", f"{times[1] / ms:.1f}×", f"{count:,}"]
        for name, ms, count in zip(("Soft-MMP", "SVC"), times, adds, strict=True)
    ]
    print_table(
        "10,000 MNIST samples, from features", ["Model", "ms", "Speed", "Multiply-adds a sample"], rows
    )
    print(f"\nThe default fit took {seconds:.0f} s and {peak:.1f} GB.")


def features(root: Path) -> None:
    images, transformer = torch.rand(20_000, 28, 28), GradientFeatures(device="cpu")
    rate = 1000 * len(images) / milliseconds(lambda: transformer.transform(images), 5)
    print(f"\ne-grg: {rate:,.0f} images of 28 × 28 a second")


def em_row(samples: int, components: int, iterations: int = 20) -> list[str]:
    x, labels = clusters(samples)
    by_class = torch.stack([x[labels == k] for k in range(10)])

    def ours() -> None:
        z, weights = by_class.mT.contiguous(), torch.ones(by_class.shape[:2])
        counts = torch.full((10,), components)
        start = seed_responsibilities(z, weights, counts, 1, components, torch.Generator())
        fit_mixtures(z, start, floor=0.1, full=False, iterations=iterations)

    def theirs() -> None:
        settings = {"max_iter": iterations, "tol": 0, "reg_covar": 0.1, "init_params": "random_from_data"}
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
    print_table("20 EM iterations, 10 classes, 100 features", header, [em_row(4000, 3), em_row(60_000, 8)])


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
    rows = [minimize_row(100, 220), minimize_row(1000, 83)]  # Whole intervals between decompositions.
    print_table("A generation of 10 problems, full covariance, float64", header, rows)


def generation(root: Path) -> None:
    """On mnist4k: generated clusters are so easy that data selection would drop nearly all of them."""
    data = load_features("mnist4k", root)
    x, labels = torch.from_numpy(data.x), torch.from_numpy(data.y.astype(int))
    x = fit_projection(x, labels, 100, shared_units=True)(x)
    eager, compiled = (make_trainer(x, labels, **REFERENCE, compile=flag) for flag in (False, True))
    fitness = fitness_times(eager, compiled, OFFSPRING)
    rows = [
        [name, f"{ms:.1f}", f"{ms / fitness['Bare matrix product']:.2f}×"] for name, ms in fitness.items()
    ]
    print_table("The reference generation's fitness", ["Work", "ms", "Times the product"], rows)

    default_loss = {name: getattr(SoftMMPClassifier(), name) for name in PAPER_LOSS}
    times = {
        "Reference generation": generation_time(eager, 1, 50),
        "Reference generation, compiled": generation_time(compiled, 1, 50),
        "Default hybrid with data selection": generation_time(
            make_trainer(x, labels, **default_loss), 10, 20
        ),
    }
    times = {"Peer stack": peer_time(eager)} | times
    rows = [[name, f"{ms:.1f}", f"{times['Peer stack'] / ms:.0f}×"] for name, ms in times.items()]
    print_table(f"A generation, {torch.get_num_threads()} threads", ["Work", "ms", "Speed"], rows)

    axes = Figure(figsize=(7, 2.2), layout="constrained").subplots()
    bars = axes.barh(list(times), list(times.values()), color=["grey", *["tab:blue"] * 3])
    axes.bar_label(bars, [f"{ms} ms" for _, ms, _ in rows], padding=3)
    axes.set(xlabel="milliseconds a generation", xlim=(0, 1.2 * times["Peer stack"]))
    axes.invert_yaxis()
    axes.figure.savefig(FIGURES / "generation.png", dpi=90)


if __name__ == "__main__":
    run_parts(__doc__, [prediction, features, em, optimizer, generation])
