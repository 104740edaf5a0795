"""Whether "I don't know" holds: for mistakes, for outliers and for unknown classes."""

import contextlib
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import FunctionTransformer

from scripts.helpers.common import (
    MODELS,
    TABLES,
    Split,
    blobs,
    load,
    load_photos,
    load_table,
    on_each_core,
    print_table,
    run_parts,
)
from scripts.helpers.peers import Detectors, encoded, scaled
from softmmp_torch import GradientFeatures

SEEDS = 0, 1, 2
Scores = dict[str, float]


def fitted(who: str, data: Split, seed: int) -> Any:
    return MODELS[who](random_state=seed, device="cpu").fit(data.x, data.y)


def for_peers(data: Split) -> Split:
    return encoded(data) if hasattr(data.x, "columns") else scaled(data, FunctionTransformer())[0]


def auroc(positive: np.ndarray, negative: np.ndarray) -> float:
    if not len(negative):
        return np.nan
    return roc_auc_score(
        np.arange(len(positive) + len(negative)) < len(positive),
        np.concatenate([positive, negative]),
    )


def tell_mistakes(right: np.ndarray, scores: dict[str, np.ndarray]) -> Scores:
    return {name: auroc(score[right], score[~right]) for name, score in scores.items()}


def outlier_features(root: Path) -> dict[str, np.ndarray]:
    rng, digits = np.random.default_rng(0), load("mnist4k-val", root).x
    images = {
        "Noise": rng.random((1000, 28, 28)),
        "Photographs": load_photos(root).test_x.mean(3),
        "Two digits side by side": np.concatenate([digits[:1000], digits[1000:2000]], axis=2),
    }
    return {name: GradientFeatures().transform(each) for name, each in images.items()}


def one_model(root: Path, name: str, who: str, seed: int) -> dict[str, Scores]:
    """By measure, then by the score that is measured."""
    data = load_table(name, root, seed) if name in TABLES else load(name, root)
    if who in MODELS:
        model = fitted(who, data, seed)
        right, (probabilities, confidence) = ~data.mistakes(model), model.assess(data.test_x)
        ordinary = {who: confidence}
        results = {
            "mistakes": tell_mistakes(
                right, ordinary | {f"{who}'s probability": probabilities.max(1)}
            )
        }
    else:
        data = for_peers(data)
        model = Detectors(data)
        ordinary = model.confidences(data.test_x)
        results = {"mistakes": tell_mistakes(~data.mistakes(model.classifier), ordinary)}

    def confidences(x: np.ndarray) -> dict[str, np.ndarray]:
        return {who: model.confidence(x)} if who in MODELS else model.confidences(x)

    # The peers have no threshold, and are told the one that accepts 98% of the test digits.
    if name == "mnist4k":
        bars = {
            n: model.reject_threshold(0.01) if who in MODELS else np.quantile(s, 0.02)
            for n, s in ordinary.items()
        }
        for kind, x in {"Digits": data.test_x, **outlier_features(root)}.items():
            results[kind] = {
                n: 100 * np.mean(score >= bars[n]) for n, score in confidences(x).items()
            }
    if name == "clinc150":
        outsiders = np.load(root / "embeddings" / "clinc150-out-of-scope.npz")["x"].astype(
            np.float32
        )
        results["CLINC150's out-of-scope rows, by `confidence`"] = {
            n: auroc(ordinary[n], s) for n, s in confidences(outsiders).items()
        }
        if who in MODELS:
            results["The same, by `familiarity`"] = {
                who: auroc(model.familiarity(data.test_x), model.familiarity(outsiders))
            }
    return results


def without_two_digits(root: Path, who: str, first: int) -> Scores:
    whole, unseen = load("mnist4k", root), (first, first + 5)
    kept, known = ~np.isin(whole.y, unseen), ~np.isin(whole.test_y, unseen)
    data = Split(whole.x[kept], whole.y[kept], whole.test_x, whole.test_y)
    if who in MODELS:
        return tell_mistakes(known, {who: fitted(who, data, first).confidence(data.test_x)})
    return tell_mistakes(known, Detectors(for_peers(data)).confidences(data.test_x))


def row_of(title: str, runs: list[Scores], columns: list[str], digits: int) -> list[str]:
    values = ([run[column] for run in runs if column in run] for column in columns)
    return [title, *(f"{np.nanmean(each):.{digits}f}" if each else "-" for each in values)]


def detection(root: Path) -> None:
    names, racers = ["clinc150", "mnist4k", *TABLES], [*MODELS, "peers"]
    jobs = [
        (root, name, who, seed)
        for name in names
        for who in racers
        for seed in SEEDS[: 3 if name in TABLES else 2 if who in MODELS else 1]
    ]
    runs: dict[tuple[str, str], list[Scores]] = {}
    for (_, name, *_), results in on_each_core(one_model, jobs).items():
        for measure, scores in results.items():
            runs.setdefault((name, measure), []).append(scores)

    columns = [
        *(each for who in MODELS for each in (who, f"{who}'s probability")),
        *Detectors.NAMES,
    ]
    print_table(
        "AUROC for a model's own mistakes",
        ["Data", *columns],
        [row_of(n, runs.pop((n, "mistakes")), columns, 3) for n in names],
    )
    columns = [*MODELS, *Detectors.NAMES]
    rows = {
        name: [
            row_of(measure, each, columns, digits)
            for (n, measure), each in runs.items()
            if n == name
        ]
        for name, digits in (("mnist4k", 1), ("clinc150", 3))
    }
    print_table(
        "Accepted (%) by a model of mnist4k at max_error=0.01",
        ["Images", *columns],
        rows["mnist4k"],
    )
    left_out = on_each_core(
        without_two_digits, [(root, who, first) for who in racers for first in range(5)]
    )
    last = row_of("Two digits left out of mnist4k, five pairs", list(left_out.values()), columns, 3)
    print_table(
        "AUROC for inputs of no known class", ["Inputs", *columns], [*rows["clinc150"], last]
    )


def case(root: Path, name: str, seed: int) -> Split:
    """With many fresh rows to test on."""
    if name == "adult":
        return load_table("adult", root, seed, size=2400)
    if name == "wide":
        y = np.arange(5300) % 3
        x = np.random.default_rng(seed).normal(size=(len(y), 500)) + 0.2 * (
            np.arange(500) % 3 == y[:, None]
        )
        return Split(x[:300], y[:300], x[300:], y[300:])
    size, copies = {"blobs": (2000, 1), "tripled": (300, 3)}[name]
    x, y = blobs(size + 20_000, 2, seed)
    return Split(np.tile(x[:size], (copies, 1)), np.tile(y[:size], copies), x[size:], y[size:])


def accepted(
    root: Path, name: str, who: str, seed: int, wishes: tuple[tuple[float, ...], ...]
) -> np.ndarray:
    """By wish: the shares of fresh rows accepted, and accepted but wrong; and 1 if it gave a
    threshold."""
    data, shares = case(root, name, seed), np.zeros((len(wishes), 3))
    with warnings.catch_warnings(action="ignore"):
        model = fitted(who, data, seed)
        wrong, confidence = data.mistakes(model), model.confidence(data.test_x)
        for place, wish in enumerate(wishes):
            with contextlib.suppress(ValueError):  # Out of reach, it says.
                sure = confidence >= model.reject_threshold(*wish)
                shares[place] = sure.mean(), (sure & wrong).mean(), 1
    return shares


def estimates(root: Path) -> None:
    # More where rows are few.
    cases = {
        "blobs": range(6),
        "tripled": range(24),
        "wide": range(12),
        "adult": range(6),
    }
    rates = (0.02,), (0.03,), (0.05,)
    results = on_each_core(
        accepted,
        [
            (root, name, who, seed, rates)
            for name in cases
            for who in MODELS
            for seed in cases[name]
        ],
    )
    rows = []
    for name, seeds in cases.items():
        by_model = [
            np.mean([results[root, name, who, seed, rates] for seed in seeds], 0) for who in MODELS
        ]
        for (rate,), *shares in zip(rates, *by_model, strict=True):
            cells = (
                (f"{100 * sure:.1f}", f"{100 * wrong / sure:.2f}" if sure else "-")
                for sure, wrong, _ in shares
            )
            rows.append([name, f"{100 * rate:g}", *(cell for pair in cells for cell in pair)])
    header = [f"{who}: {what} (%)" for who in MODELS for what in ("accepted", "their error")]
    print_table("Fresh rows, pooled over the seeds", ["Data", "`max_error` (%)", *header], rows)


if __name__ == "__main__":
    run_parts(__doc__, [detection, estimates])
