"""Both models, untuned, on raw tables, beside a tuned RBF SVC, LightGBM, CatBoost and a random
forest."""

import time
from pathlib import Path

import numpy as np
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from scripts.helpers.common import (
    LARGE_TABLES,
    MODELS,
    TABLES,
    Split,
    blobs,
    load_table,
    on_each_core,
    print_table,
    run_parts,
)
from scripts.helpers.peers import encoded, scaled, searched, tuned_svc

SEEDS = 0, 1, 2
PEERS = {
    "SVC": tuned_svc,
    "LightGBM": lambda data: LGBMClassifier(random_state=0, n_jobs=1, verbose=-1).fit(
        data.x, data.y
    ),
    "CatBoost": lambda data: CatBoostClassifier(
        thread_count=1, verbose=0, allow_writing_files=False
    ).fit(data.x, data.y),
    "Forest": lambda data: RandomForestClassifier(300, random_state=0).fit(data.x, data.y),
}
NOISES = {
    "0 or 1": lambda rng, shape: rng.integers(2, size=shape),
    "normal": lambda rng, shape: rng.normal(size=shape),
    "log-normal": lambda rng, shape: rng.lognormal(0, 2, shape),
    "mostly 0": lambda rng, shape: rng.random(shape) < 0.02,
}


def error_and_seconds(root: Path, name: str, who: str, seed: int) -> tuple[float, float]:
    data = (
        load_table(name, root, seed, LARGE_TABLES[name], 0.8)
        if name in LARGE_TABLES
        else load_table(name, root, seed)
    )
    data, started = data if who in MODELS else encoded(data), time.process_time()
    model = (
        MODELS[who](random_state=seed, device="cpu").fit(data.x, data.y)
        if who in MODELS
        else PEERS[who](data)
    )
    seconds = time.process_time() - started
    return data.error(model), seconds


def tables(root: Path) -> None:
    racers = [*MODELS, *PEERS]
    jobs = [(root, name, who, seed) for name in TABLES for who in racers for seed in SEEDS]
    results = np.reshape(
        list(on_each_core(error_and_seconds, jobs).values()), (len(TABLES), len(racers), -1, 2)
    )
    errors, seconds = results.mean(2).transpose(2, 0, 1)
    ratios = (errors + 0.5) / (errors[:, [racers.index("SVC")]] + 0.5)
    summary = {
        "Error ratio": np.exp(np.log(ratios).mean(0)),
        "Worst set's ratio": ratios.max(0),
        "CPU seconds, all 14 fits": seconds.sum(0),
    }
    rows = [
        [name, *(f"{v:.2f}" for v in row)]
        for name, row in [*zip(TABLES, errors, strict=True), *summary.items()]
    ]
    print_table(f"Test error (%), mean of {len(SEEDS)} splits", ["Table", *racers], rows)


def large_tables(root: Path) -> None:
    racers = [*MODELS, "LightGBM", "CatBoost"]
    results = on_each_core(
        error_and_seconds,
        [(root, n, who, s) for n in LARGE_TABLES for who in racers for s in SEEDS[:2]],
    )
    means = np.reshape(list(results.values()), (len(LARGE_TABLES), len(racers), -1, 2)).mean(2)
    for place, title in enumerate(["Test error (%)", "CPU seconds"]):
        rows = [
            [name, *(f"{v:.1f}" for v in row)]
            for name, row in zip(LARGE_TABLES, means[..., place], strict=True)
        ]
        print_table(title, ["Table", *racers], rows)


def wide_errors(seed: int) -> list[float]:
    y = np.arange(2200) % 2
    x = np.random.default_rng(seed).normal(size=(len(y), 5000)) + 2 * y[:, None] * (
        np.arange(5000) < 5
    )
    data, lasso = (
        Split(x[:200], y[:200], x[200:], y[200:]),
        LogisticRegression(l1_ratio=1, solver="liblinear"),
    )
    ours = [data.error(model(random_state=seed).fit(data.x, data.y)) for model in MODELS.values()]
    return [*ours, data.error(searched(lasso, {"C": [0.03, 0.1, 1]}, data))]


def wide_table(root: Path) -> None:
    errors = np.mean(list(on_each_core(wide_errors, [(seed,) for seed in SEEDS]).values()), 0)
    title = "Test error (%): 200 rows of 5,000 columns, five of them strong"
    print_table(title, [*MODELS, "L1 logistic regression"], [[f"{error:.1f}" for error in errors]])


def diluted_errors(noise: str, columns: int, seed: int) -> list[float]:
    rng, (x, y) = np.random.default_rng(seed), blobs(4000, 3, seed)
    x = np.hstack([x, NOISES[noise](rng, (len(x), columns))])
    data = Split(x[:1000], y[:1000], x[1000:], y[1000:])
    ours = [
        data.error(model(random_state=seed, device="cpu").fit(data.x, data.y))
        for model in MODELS.values()
    ]
    standard, _ = scaled(data, StandardScaler())
    peer = searched(LogisticRegression(max_iter=300), {"C": np.logspace(-3, 1, 5)}, standard)
    return [*ours, standard.error(peer)]


def irrelevant_columns(root: Path) -> None:
    cases = [("normal", 0), ("0 or 1", 120), *((noise, 500) for noise in NOISES)]
    results = on_each_core(diluted_errors, [(*case, seed) for case in cases for seed in SEEDS])
    rows = [
        [
            columns,
            noise if columns else "-",
            *(f"{e:.1f}" for e in np.mean([results[noise, columns, s] for s in SEEDS], 0)),
        ]
        for noise, columns in cases
    ]
    print_table(
        "Test error (%) with irrelevant columns",
        ["Columns added", "Their values", *MODELS, "Logistic regression"],
        rows,
    )


if __name__ == "__main__":
    run_parts(__doc__, [tables, large_tables, wide_table, irrelevant_columns])
