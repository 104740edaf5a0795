"""Both models on images, large tables and embeddings, beside a tuned RBF SVC, an MLP and
boosting."""

from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import log_loss
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import MinMaxScaler, Normalizer, StandardScaler
from sklearn.svm import SVC

from scripts.helpers.common import (
    MODELS,
    Split,
    load,
    on_each_core,
    print_table,
    run_parts,
    spread,
    timed,
)
from scripts.helpers.peers import scaled, tuned_svc

DATA = (
    "mnist",
    "mnist4k",
    "usps",
    "letter",
    "pendigits",
    "optdigits",
    "satimage",
    "clinc150",
    "mnist4k-usps",
    "cifar-grey",
)
SEEDS = {"Soft-MMP": (0, 1), "ECOC": (0,)}
Row = dict[str, Any]


def measure(model: Any, data: Split, fit_seconds: float) -> Row:
    predict_seconds = min(timed(model.predict, data.test_x[:1000]) for _ in range(3))
    return {"error": data.error(model), "fit": fit_seconds, "predict": 1e3 * predict_seconds}


def ours(data: Split, who: str, seed: int) -> Row:
    model = MODELS[who](random_state=seed, device="cpu")
    row = measure(model, data, timed(model.fit, data.x, data.y))
    return row | {
        "log-loss": log_loss(data.test_y, model.predict_proba(data.test_x.astype(float))),
        "map": model.structure_["map"],
    }


def peers(given: Split, is_embedding: bool) -> dict[str, Row]:
    """A table is scaled by deviation or by range, whichever the SVC's search prefers."""
    scalers = (
        [PCA(100)]
        if given.has_images
        else [Normalizer()]
        if is_embedding
        else [StandardScaler(), MinMaxScaler((-1, 1))]
    )
    inputs = (scaled(given, scaler, copies=4) for scaler in scalers)
    trials = [
        (tuned_svc(data, (0.5, 1, 2, 4), refit=False), data, copies) for data, copies in inputs
    ]
    search, data, copies = max(trials, key=lambda trial: trial[0].best_score_)
    svc = SVC(cache_size=1000, **search.best_params_)
    models = {"SVC": svc, "MLP": MLPClassifier(256, early_stopping=True, random_state=0)}
    if not is_embedding:  # A tree for each of 150 classes would take longer than all the rest.
        models["Boosting"] = HistGradientBoostingClassifier(l2_regularization=1, random_state=0)
    rows = {
        name: measure(model, data, timed(model.fit, data.x, data.y))
        for name, model in models.items()
    }
    rows["MLP"]["log-loss"] = log_loss(data.test_y, models["MLP"].predict_proba(data.test_x))

    if given.has_images:
        # On a large set only the support vectors' copies are added: the rest would hardly matter.
        copied = svc.support_ if len(data.y) > 10_000 else np.arange(len(data.y))
        x = np.concatenate([data.x, *copies[:, copied]])
        y = np.concatenate([data.y, *[data.y[copied]] * len(copies)])
        rows["SVC with copies"] = {"error": data.error(clone(svc).fit(x, y))}
    return rows


def job(root: Path, name: str, who: str, seed: int) -> dict[str, Row]:
    data = load(name, root)
    return {who: ours(data, who, seed)} if who in MODELS else peers(data, name == "clinc150")


def errors(root: Path) -> None:
    racers = [("peers", 0), *((who, seed) for who in MODELS for seed in SEEDS[who])]
    runs: dict[tuple[str, str], list[Row]] = {}
    for (_, name, *_), rows in on_each_core(
        job, [(root, name, *racer) for name in DATA for racer in racers]
    ).items():
        for who, row in rows.items():
            runs.setdefault((name, who), []).append(row)

    def error(name: str, who: str) -> str:
        return spread(run["error"] for run in runs[name, who]) if (name, who) in runs else "-"

    def mean(name: str, who: str, key: str, digits: int) -> str:
        return f"{np.mean([run[key] for run in runs[name, who]]):.{digits}f}"

    columns = [*MODELS, "SVC", "SVC with copies", "MLP", "Boosting"]
    print_table(
        "Test error (%)",
        ["Data", *columns],
        [[name, *(error(name, who) for who in columns)] for name in DATA],
    )
    costs = {"fit": "fit (s)", "predict": "prediction (µs)"}
    print_table(
        "Cost",
        ["Data", *(f"{who} {title}" for title in costs.values() for who in ("Our", "SVC's"))],
        [
            [name, *(mean(name, who, key, 1) for key in costs for who in ("Soft-MMP", "SVC"))]
            for name in DATA
        ],
    )
    print_table(
        "Test log-loss",
        ["Data", *MODELS, "MLP", "Soft-MMP's maps"],
        [
            [
                name,
                *(mean(name, who, "log-loss", 3) for who in (*MODELS, "MLP")),
                ", ".join(sorted({run["map"] for run in runs[name, "Soft-MMP"]})),
            ]
            for name in DATA
        ],
    )


if __name__ == "__main__":
    run_parts(__doc__, [errors])
