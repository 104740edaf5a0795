"""The small model of `max_parameters`, beside its teacher, and beside an MLP and LightGBM of its
size."""

import itertools
import tempfile
import timeit
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import pandas as pd
from lightgbm import LGBMClassifier, early_stopping
from matplotlib.figure import Figure
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler

from scripts.benchmarks import guarantees
from scripts.benchmarks.rejection import auroc, outlier_features
from scripts.helpers.common import (
    MODELS,
    TABLES,
    Split,
    load,
    load_table,
    on_each_core,
    print_table,
    run_parts,
    timed,
)
from scripts.helpers.peers import scaled
from softmmp_torch import SoftMMPClassifier
from softmmp_torch.maps import MAPS
from softmmp_torch.states import count_numbers

SEEDS = 0, 1, 2
TABLE_BUDGET, BUDGET = 10_000, 20_000
LARGER = {"letter": BUDGET, "mnist4k": BUDGET, "clinc150": 30_000}
SIZES = 1000, 3000, 10_000, 30_000, 100_000


def fitted(who: str, data: Split, seed: int, budget: int | None) -> tuple[Any, float]:
    """The model and its processor seconds. A first small fit takes the imports off the clock."""
    with warnings.catch_warnings(action="ignore"):
        MODELS[who](map="plain", max_iter=1, validation_fraction=0).fit(np.eye(4), [0, 0, 1, 1])
        model = MODELS[who](max_parameters=budget, random_state=seed, device="cpu")
        return model, timed(model.fit, data.x, data.y)


def beside_the_teacher(root: Path, name: str, who: str, seed: int) -> list[float]:
    """The default's and the student's errors, then their seconds."""
    data = load_table(name, root, seed) if name in TABLES else load(name, root)
    budgets = None, LARGER.get(name, TABLE_BUDGET)
    models, seconds = zip(*(fitted(who, data, seed, budget) for budget in budgets), strict=True)
    with warnings.catch_warnings(action="ignore"):
        return [*map(data.error, models), *seconds]


def errors(root: Path) -> None:
    jobs = [(root, name, who, 0) for name in LARGER for who in MODELS]
    jobs += [(root, name, who, seed) for name in TABLES for who in MODELS for seed in SEEDS]
    results = pd.DataFrame(on_each_core(beside_the_teacher, jobs)).T.groupby(level=[2, 1]).mean()
    rows = []
    for who in MODELS:
        own = results.loc[who]
        ratios = (own[1] + 0.5) / (own[0] + 0.5)
        for title, names in ({"14 tables": TABLES} | {name: [name] for name in LARGER}).items():
            default, small, before, after = own.loc[names].mean()
            ratio, worst = np.exp(np.log(ratios[names]).mean()), ratios[names].idxmax()
            rows.append(
                [
                    title,
                    who,
                    f"{default:.2f}",
                    f"{small:.2f}",
                    f"{ratio:.2f}",
                    f"{after / before:.1f}",
                ]
            )
            if len(names) > 1:
                rows.append(
                    [
                        f"The worst of them, {worst}",
                        who,
                        *(f"{v:.2f}" for v in (*own.loc[worst][:2], ratios[worst])),
                        "-",
                    ]
                )
    header = "Default's error (%)", "Student's error (%)", "Error ratio", "Ratio of the fits' times"
    print_table("The student beside the default model", ["Data", "Model", *header], rows)


def outlier_aurocs(root: Path, name: str, budget: int | None) -> dict[str, float]:
    """A third of the classes are left out of training. Outliers have shuffled columns, or no
    digit."""
    whole, rng = (
        load_table(name, root, 0) if name in TABLES else load(name, root),
        np.random.default_rng(0),
    )
    unknown = np.unique(whole.y)[1::3]
    kept, known = ~np.isin(whole.y, unknown), ~np.isin(whole.test_y, unknown)
    model, _ = fitted("Soft-MMP", Split(whole.x[kept], whole.y[kept], None, None), 0, budget)
    ordinary = whole.test_x[known]
    shuffled = pd.DataFrame(ordinary).apply(
        lambda column: column.iloc[rng.permutation(len(column))].array
    )
    outliers = np.vstack(list(outlier_features(root).values())) if whole.has_images else shuffled
    usual = model.confidence(ordinary)
    return {
        "classes": auroc(usual, model.confidence(whole.test_x[~known])),
        "outliers": auroc(usual, model.confidence(outliers)),
    }


def outsiders(root: Path) -> None:
    budgets = dict(LARGER)
    budgets |= dict.fromkeys(
        ["pendigits", "optdigits", "satimage", "soybean", "vehicle"], TABLE_BUDGET
    )
    results = on_each_core(
        outlier_aurocs, [(root, n, b) for n, most in budgets.items() for b in (None, most)]
    )
    rows = [
        [
            name,
            f"{most:,}",
            *(
                f"{results[root, name, b][kind]:.3f}"
                for kind in ("classes", "outliers")
                for b in (None, most)
            ),
        ]
        for name, most in budgets.items()
    ]
    header = (
        f"{kind}: {who}"
        for kind in ("Unknown classes", "Outliers")
        for who in ("default", "student")
    )
    print_table("AUROC of the confidence", ["Data", "Parameters", *header], rows)


def graph_row(root: Path, name: str, budget: int | None) -> list[str]:
    data = load_table(name, root, 0)
    model, _ = fitted("Soft-MMP", data, 0, budget)
    with tempfile.TemporaryDirectory() as folder:
        report, options = (
            model.export(file := Path(folder, "model.onnx")),
            onnxruntime.SessionOptions(),
        )
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(file, options)
    x = model.encoder_.parse(data.x).astype(report.input_type)
    booster = LGBMClassifier(n_jobs=1, verbose=-1).fit(x, data.y).booster_
    works = (
        lambda: session.run(None, {"input": x[:1]}),
        lambda: booster.predict(x[:1], num_threads=1),
    )
    times = (1e4 * min(timeit.repeat(work, number=100, repeat=20)) for work in works)
    return [
        name,
        f"{budget:,}" if budget else "default",
        f"{report.size / 1000:.0f}",
        *(f"{t:.0f}" for t in times),
    ]


def graphs(root: Path) -> None:
    rows = [
        graph_row(root, n, b)
        for n in ("vehicle", "credit.g", "soybean")
        for b in (None, TABLE_BUDGET)
    ]
    print_table(
        "One row", ["Table", "Parameters", "Graph (kB)", "onnxruntime (µs)", "LightGBM (µs)"], rows
    )


def untaught(data: Split, size: int) -> Any:
    """The paper's mixtures behind PCA, trained on the real rows. Only the map and the mixtures
    count."""
    classes, columns, models = len(np.unique(data.y)), data.x.shape[1], []
    for features in {min(columns, count) for count in (2, 4, 8, 16, 32)}:
        room = size - (features + 3) * (columns + 1) - classes * (features * (features + 1) + 2)
        if (count := min(16, room // (classes * (2 * features + 1)))) > 0:
            models.append((features, count))
    settings = {"map": "pooled", "covariance": "diagonal", "random_state": 0}
    fits = (
        SoftMMPClassifier(n_features=f, n_components=k, **settings).fit(data.x, data.y)
        for f, k in sorted(models)[-2:]
    )
    return min(fits, key=lambda model: model.validation_.error, default=None)


def mlp(data: Split, size: int) -> Any:
    """Of one hidden layer or two, whichever validates better."""
    columns, classes, models = data.x.shape[1], len(np.unique(data.y)), []
    for depth in 1, 2:
        widths = [
            w
            for w in range(1, 3000)
            if w * (columns + classes + 1 + (depth - 1) * (w + 1)) + classes <= size
        ]
        options = {
            "early_stopping": True,
            "n_iter_no_change": 15,
            "learning_rate_init": 0.005,
            "random_state": 0,
        }
        models += [
            MLPClassifier((width,) * depth, max_iter=300, **options) for width in widths[-1:]
        ]
    return max(
        (model.fit(data.x, data.y) for model in models),
        key=lambda m: m.best_validation_score_,
        default=None,
    )


def lightgbm(data: Split, size: int) -> Any:
    """A split counts as two numbers and a leaf as one. Validation chooses the leaves of a tree."""
    x, held_x, y, held_y = train_test_split(
        data.x, data.y, test_size=0.1, random_state=0, stratify=data.y
    )
    models = []
    for leaves in 2, 4, 16:
        if rounds := min(100, size // (len(np.unique(y)) * (3 * leaves - 2))):
            options = {
                "learning_rate": min(0.2, 5 / rounds),
                "reg_lambda": 1,
                "max_bin": 31,
                "colsample_bytree": min(1, 32 / x.shape[1]),
            }
            model = LGBMClassifier(
                n_estimators=rounds, num_leaves=leaves, n_jobs=1, verbose=-1, **options
            )
            models.append(
                model.fit(
                    x, y, eval_set=[(held_x, held_y)], callbacks=[early_stopping(10, verbose=False)]
                )
            )
    return max(models, key=lambda model: model.score(held_x, held_y), default=None)


PEERS = {"Untaught mixtures": untaught, "MLP": mlp, "LightGBM": lightgbm}


def point(root: Path, name: str, who: str, size: int | None) -> tuple[float, float]:
    """The size and the test error, which is NaN where no model is so small."""
    data = load(name, root)
    with warnings.catch_warnings(action="ignore"):
        if who in PEERS:
            data = Split(
                data.x,
                *(
                    np.searchsorted(np.unique(data.y), data.y),
                    data.test_x,
                    np.searchsorted(np.unique(data.y), data.test_y),
                ),
            )
            data = scaled(data, StandardScaler())[0] if who == "MLP" else data
            return size, data.error(model) if (
                model := PEERS[who](data, size)
            ) is not None else np.nan
        try:
            model, _ = fitted(who, data, 0, size)
        except ValueError:
            return size, np.nan
        return count_numbers(model.chain_), data.error(model)


def curve(root: Path) -> None:
    racers = [*MODELS, *PEERS]
    jobs = [(root, "letter", who, size) for who in racers for size in SIZES]
    *points, (default_size, default_error) = on_each_core(
        point, [*jobs, (root, "letter", "Soft-MMP", None)]
    ).values()
    figure, by_racer = (
        Figure(figsize=(7, 3.9), layout="constrained"),
        np.reshape(points, (len(racers), -1, 2)),
    )
    axes = figure.subplots()
    for who, own in zip(racers, by_racer, strict=True):
        axes.plot(*own.T, "o-" if who in MODELS else ".--", label=who)
    axes.axhline(
        default_error,
        color="grey",
        linestyle=":",
        label=f"Default Soft-MMP, of {default_size:,.0f}",
    )
    axes.set(
        title="Error against size, on letter",
        xlabel="parameters",
        ylabel="test error (%)",
        xscale="log",
        yscale="log",
    )
    axes.set_xticks(SIZES, [f"{size:,}" for size in SIZES])
    axes.set_yticks(ticks := [1, 2, 5, 10, 20, 50], map(str, ticks))
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend(fontsize=9)
    figure.savefig("size.png", dpi=110)
    rows = [
        [who, *(f"{e:.1f}".replace("nan", "-") for e in own[:, 1])]
        for who, own in zip(racers, by_racer, strict=True)
    ]
    print_table(
        f"Test error (%) on letter; the default has {default_error:.1f}",
        ["Model", *(f"{s:,}" for s in SIZES)],
        rows,
    )


COLUMN_KINDS = {
    "number": lambda rng, y: guarantees.numbers(rng, y, 3)["x0"],
    "number with missing values": lambda rng, y: guarantees.with_missing(rng, y)["x9"].round(1) + y,
    "category": lambda rng, y: guarantees.categories(rng, y, 6, 4)["k0"],
    "many categories": lambda rng, y: guarantees.categories(rng, y, 150, 4)["k0"],
    "date": lambda rng, y: guarantees.dates(rng, y)["when"].dt.floor("h"),
    "embedding": lambda rng, y: pd.Series(list(guarantees.numbers(rng, y).to_numpy())),
}


def exported(kinds: tuple[str, str], map: str) -> float:
    """The largest difference between the graph and the model, or infinity if the graph is
    refused."""
    rng = np.random.default_rng(0)
    y, settings = (
        rng.integers(3, size=600),
        {"map": map} if map in MAPS else {"max_parameters": 3000},
    )
    table = pd.DataFrame({kind: COLUMN_KINDS[kind](rng, y) for kind in kinds})
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        model = SoftMMPClassifier(
            max_iter=0, validation_fraction=0.5, random_state=0, **settings
        ).fit(table, y)
        try:
            return model.export(
                Path(folder, "model.onnx"), max_error=0.5, max_miss=0.1
            ).largest_difference
        except ValueError as error:
            print(kinds, map, error)
            return np.inf


def pairs(root: Path) -> None:
    maps, kinds = [*MAPS, "linear"], list(itertools.combinations(COLUMN_KINDS, 2))
    results = on_each_core(exported, itertools.product(kinds, maps))
    by_map = {map: np.array([results[pair, map] for pair in kinds]) for map in maps}
    rows = [
        [map, f"{np.isfinite(each).sum()} of {len(each)}", f"{each.max():.0e}"]
        for map, each in by_map.items()
    ]
    print_table("Every pair of column kinds", ["Map", "Exported", "Largest difference"], rows)


if __name__ == "__main__":
    run_parts(__doc__, [errors, outsiders, graphs, curve, pairs])
