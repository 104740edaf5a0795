"""The default Soft-MMP classifier beside a tuned RBF SVC, an MLP and gradient boosting."""

import pickle
import resource
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import Split, load, on_each_core, print_table, run_parts, spread, timed
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.decomposition import PCA
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.svm import SVC

from softmmp_torch import GradientFeatures, SoftMMPClassifier
from softmmp_torch.learning.rounds import Progress

DATA = "mnist", "mnist4k", "usps", "letter", "pendigits", "optdigits", "satimage"
SEEDS = 0, 1, 2
SEARCH_SAMPLES = 4000
"""The SVC's grid search sees this many training samples."""
Row = dict[str, Any]


def measure(model: Any, data: Split, fit_seconds: float) -> Row:
    predict_seconds = min(timed(model.predict, data.test_x[:2000]) for _ in range(3))
    return {
        "error": data.error(model),
        "fit": fit_seconds,
        "predict": 1e6 * predict_seconds / len(data.test_x[:2000]),
        "size": len(pickle.dumps(model)) / 1e6,
    }


def ours(data: Split, seed: int) -> Row:
    first: dict[str, torch.Tensor] = {}

    def note_start(progress: Progress) -> None:
        if not first:
            first.update({name: tensor.clone() for name, tensor in progress.checkpoint.items()})

    model = SoftMMPClassifier(random_state=seed, device="cpu")
    row = measure(model, data, timed(model.fit, data.x, data.y, callback=note_start))
    with tempfile.TemporaryDirectory() as folder:
        model.save(file := Path(folder, "model"))
        row["size"] = file.stat().st_size / 1e6
    scores, _ = model._forward(data.test_x)
    return row | {
        "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6,
        "start": data.error(clone(model).set_params(max_iter=0).fit(data.x, data.y, resume=first)),
        "multiply-adds": model.multiply_adds(),
        "uncalibrated": log_loss(data.test_y, scores.double().softmax(1)),
        "log-loss": log_loss(data.test_y, model.predict_proba(data.test_x.astype(float))),
        "structure": model.structure_ | {"kept": model.best_iteration_},
    }


def peer_inputs(data: Split, scaler: Any) -> tuple[Split, np.ndarray]:
    """The columns or the e-grg features through `scaler`. Also the distorted copies, if there are any."""
    versions = data.x[None]
    if data.has_images:
        versions = GradientFeatures().expand(data.x, 4, torch.Generator(), torch.device("cpu")).numpy()
    transform = scaler.fit(versions[0]).transform
    versions = np.stack([transform(version) for version in versions])
    return Split(versions[0], data.y, transform(data.test_x), data.test_y), versions[1:]


def search_svc(data: Split) -> GridSearchCV:
    rows = np.random.default_rng(0).permutation(len(data.y))[:SEARCH_SAMPLES]
    grid = {"C": [1, 10, 100], "gamma": np.array([0.5, 1, 2, 4]) / data.x.var(0).sum()}
    return GridSearchCV(SVC(cache_size=1000), grid, cv=3, refit=False).fit(data.x[rows], data.y[rows])


def peers(given: Split) -> dict[str, Row]:
    """A table is scaled by deviation or by range, whichever the SVC's search prefers."""
    scalers = [PCA(100)] if given.has_images else [StandardScaler(), MinMaxScaler((-1, 1))]
    trials = [(search_svc(data), data, copies) for data, copies in (peer_inputs(given, s) for s in scalers)]
    search, data, copies = max(trials, key=lambda trial: trial[0].best_score_)
    svc = SVC(cache_size=1000, **search.best_params_)
    models = {
        "SVC": svc,
        "MLP": MLPClassifier(256, early_stopping=True, random_state=0),
        "boosting": HistGradientBoostingClassifier(l2_regularization=1, random_state=0),
    }
    rows = {name: measure(model, data, timed(model.fit, data.x, data.y)) for name, model in models.items()}
    # The decision values of a multi-class SVC are mostly votes, and calibrate far worse than these.
    calibrated = CalibratedClassifierCV(OneVsRestClassifier(svc), method="temperature", cv=3, ensemble=False)
    calibrated.fit(data.x, data.y)
    rows["SVC"]["log-loss"] = log_loss(data.test_y, calibrated.predict_proba(data.test_x))
    rows["SVC"]["multiply-adds"] = (
        svc.support_vectors_.size + svc.dual_coef_.size + given.has_images * 200 * 100
    )

    if given.has_images:
        # On a large set only the support vectors' copies are added: the rest would hardly matter.
        copied = svc.support_ if len(data.y) > 10_000 else np.arange(len(data.y))
        x = np.concatenate([data.x, *copies[:, copied]])
        y = np.concatenate([data.y, *[data.y[copied]] * len(copies)])
        rows["SVC + copies"] = measure(augmented := clone(svc), data, timed(augmented.fit, x, y))
    return rows


def job(root: Path, name: str, seed: int | None) -> Any:
    data = load(name, root)
    return peers(data) if seed is None else ours(data, seed)


def errors(root: Path) -> None:
    results = on_each_core(job, [(root, name, seed) for name in DATA for seed in (*SEEDS, None)])
    accuracy, costs, calibration, structures = [], [], [], []
    for name in DATA:
        runs, others = [results[root, name, seed] for seed in SEEDS], results[root, name, None]
        mean = {key: np.mean([run[key] for run in runs]) for key in runs[0] if key != "structure"}
        svc = others["SVC"]["error"]
        standard_error = np.sqrt(svc * (100 - svc) / len(load(name, root).test_y))
        rest = (
            f"{others[peer]['error']:.2f}" if peer in others else "-"
            for peer in ("SVC + copies", "MLP", "boosting")
        )
        accuracy.append(
            [
                name,
                spread(run["error"] for run in runs),
                f"{mean['start']:.2f}",
                f"{svc:.2f} ({standard_error:.2f})",
                *rest,
            ]
        )
        four = mean, others["SVC"], others["MLP"], others["boosting"]
        columns = ("fit", ".0f"), ("predict", ".1f"), ("size", ".1f")
        adds = " / ".join(f"{row['multiply-adds'] / 1000:.0f}" for row in four[:2])
        costs.append(
            [name, *(" / ".join(f"{row[key]:{style}}" for row in four) for key, style in columns), adds]
        )
        calibration.append(
            [name, *(f"{v:.3f}" for v in (mean["uncalibrated"], mean["log-loss"], others["SVC"]["log-loss"]))]
        )
        for run in runs:
            counts, *chosen = run["structure"].values()
            structures.append([name, max(counts), *chosen, f"{run['fit']:.0f}", f"{run['peak']:.1f}"])

    print_table(
        "Test error (%)",
        ["Data", "Soft-MMP", "EM start", "SVC (standard error)", "SVC + copies", "MLP", "Boosting"],
        accuracy,
    )
    print_table(
        "Soft-MMP / SVC / MLP / boosting",
        ["Data", "Fit (s)", "Prediction (µs a sample)", "Size (MB)", "Multiply-adds (thousands)"],
        costs,
    )
    print_table("Test log-loss", ["Data", "Before calibration", "After", "Calibrated SVC"], calibration)
    print_table(
        "What each seed chose",
        ["Data", "Components", "Restarts", "Covariance", "Floor", "Kept", "Fit (s)", "Worker's peak (GB)"],
        structures,
    )


def auroc(root: Path, unseen: tuple[int, int]) -> tuple[float, float]:
    whole = load("mnist4k", root)
    kept = ~np.isin(whole.y, unseen)
    data, known = (
        Split(whole.x[kept], whole.y[kept], whole.test_x, whole.test_y),
        ~np.isin(whole.test_y, unseen),
    )
    confidence = SoftMMPClassifier(random_state=0, device="cpu").fit(data.x, data.y).confidence(data.test_x)
    data, _ = peer_inputs(data, PCA(100))
    margins = OneVsRestClassifier(SVC(C=10)).fit(data.x, data.y).decision_function(data.test_x)
    return roc_auc_score(known, confidence), roc_auc_score(known, margins.max(1))


def rejection(root: Path) -> None:
    results = on_each_core(auroc, [(root, (digit, digit + 5)) for digit in range(5)])
    columns = (spread(column, 4) for column in zip(*results.values(), strict=True))
    print_table(
        "Two unseen digits rejected, mnist4k, five pairs",
        ["", "Soft-MMP", "One-vs-rest SVC"],
        [["AUROC", *columns]],
    )


if __name__ == "__main__":
    run_parts(__doc__, [errors, rejection])
