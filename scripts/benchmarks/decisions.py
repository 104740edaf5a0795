"""Whether the user's measure is served, and guarantees hold: by class and under drift."""

import warnings
from pathlib import Path

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.metrics import balanced_accuracy_score, f1_score
from sklearn.model_selection import TunedThresholdClassifierCV, train_test_split

from scripts.helpers.common import (
    MODELS,
    load,
    load_table,
    on_each_core,
    print_table,
    run_parts,
    spread,
)
from softmmp_torch import SoftMMPClassifier

UNEQUAL = "anneal car cmc credit.g diabetes glass hypothyroid mammography winequality-white".split()  # noqa: SIM905
TWO_CLASSES = "credit.g", "diabetes", "mammography"
SCORERS = {
    "balanced_accuracy": balanced_accuracy_score,
    "f1_macro": lambda y, predicted: f1_score(y, predicted, average="macro"),
}
SEEDS = range(3)
warnings.simplefilter("ignore")


class Probabilities(ClassifierMixin, BaseEstimator):
    """Our default model, for scikit-learn to tune a threshold on."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def fit(self, x: np.ndarray, y: np.ndarray) -> "Probabilities":
        self.model_ = SoftMMPClassifier(random_state=self.seed).fit(x, y)
        self.classes_ = self.model_.classes_
        return self

    def predict_proba(self, x: np.ndarray) -> np.ndarray:
        return self.model_.predict_proba(x)


def scores(root: Path, name: str, seed: int) -> list[float]:
    """For each metric: by default, with `metric`, and with scikit-learn's tuned threshold."""
    data, model, row = load_table(name, root, seed), SoftMMPClassifier(random_state=seed), []
    default = model.fit(data.x, data.y).predict(data.test_x)
    for metric, scorer in SCORERS.items():
        racers = [clone(model).set_params(metric=metric)]
        racers += [TunedThresholdClassifierCV(Probabilities(seed), scoring=metric)] * (
            name in TWO_CLASSES
        )
        labels = [default, *(racer.fit(data.x, data.y).predict(data.test_x) for racer in racers)]
        row += [*(100 * scorer(data.test_y, each) for each in labels), np.nan][:3]
    return row


def metrics(root: Path) -> None:
    results = on_each_core(scores, [(root, name, seed) for name in UNEQUAL for seed in SEEDS])
    means = np.reshape(list(results.values()), (len(UNEQUAL), len(SEEDS), -1)).mean(1)
    rows = [*zip(UNEQUAL, means, strict=True), ("Mean", means.mean(0))]
    for first, metric in zip((0, 3), SCORERS, strict=True):
        cells = [
            [n, *(f"{v:.1f}".replace("nan", "-") for v in row[first : first + 3])]
            for n, row in rows
        ]
        print_table(
            metric, ["Table", "Default", "With `metric`", "`TunedThresholdClassifierCV`"], cells
        )


def german_costs(root: Path, who: str, seed: int) -> list[float]:
    data, costs = load_table("german", root, seed, share=0.8), []
    for setting in None, {"2": {"1": 5}}:
        labels = (
            MODELS[who](costs=setting, random_state=seed).fit(data.x, data.y).predict(data.test_x)
        )
        costs.append(np.mean((labels != data.test_y) * np.where(data.test_y == "2", 5, 1)))
    return costs


def costs(root: Path) -> None:
    results = on_each_core(
        german_costs, [(root, who, seed) for who in MODELS for seed in range(10)]
    )
    rows = [
        [who, *(spread(results[root, who, s][i] for s in range(10)) for i in (0, 1))]
        for who in MODELS
    ]
    print_table("german.csv: cost of a row", ["Model", "Default", "With `costs`"], rows)


def misses(root: Path, name: str, seed: int) -> np.ndarray:
    """For each rate: each class's share of misses, then the share of rows with one label."""
    data = load_table(name, root, seed, size=4000)
    model = SoftMMPClassifier(random_state=seed).fit(data.x, data.y)
    own = data.test_y[:, None] == model.classes_
    both = (model.predict_set(data.test_x, rate) for rate in (0.05, 0.1))
    return np.array(
        [[*((own & ~sets).sum(0) / own.sum(0)), np.mean(sets.sum(1) == 1)] for sets in both]
    )


def sets(root: Path) -> None:
    names, seeds = (
        ("mammography", "credit.g", "cmc", "hypothyroid", "vehicle", "winequality-white"),
        range(6),
    )
    results, rows = (
        on_each_core(misses, [(root, name, seed) for name in names for seed in seeds]),
        [],
    )
    for name in names:
        means = 100 * np.mean([results[root, name, seed] for seed in seeds], axis=0)
        rows.append([name, *(f"{v:.1f}" for row in means for v in (row[:-1].max(), row[-1]))])
    header = [
        f"{rate}: {what} (%)"
        for rate in (0.05, 0.1)
        for what in ("worst class's misses", "one label")
    ]
    print_table("Prediction sets", ["Table", *header], rows)


def alarms(root: Path, name: str, seed: int) -> list[float]:
    """The share of batches that raise one: of 200 rows, of 10,000, and of 200 at a gain of 1.05."""
    rng = np.random.default_rng(seed)
    if name == "satimage":
        data = load(name, root)
        x, fresh, y, _ = train_test_split(data.x, data.y, train_size=2500, random_state=seed)
    else:
        data = load_table(name, root, seed, size=1000 if name == "mammography" else 2000)
        x, y, fresh = data.x, data.y, data.test_x
    model = SoftMMPClassifier(random_state=seed).fit(x, y)

    def share(size: int, batches: int, gain: float = 1) -> float:
        if size > len(fresh) or (gain != 1 and name != "satimage"):
            return np.nan
        drawn = (fresh.take(rng.permutation(len(fresh))[:size], axis=0) for _ in range(batches))
        return float(
            np.mean([model.drift(rows if gain == 1 else rows * gain).alarm for rows in drawn])
        )

    return [share(200, 100), share(10_000, 2), share(200, 100, 1.05)]


def drift(root: Path) -> None:
    names, seeds = ("satimage", "adult", "diamonds", "mammography", "spambase"), range(4)
    results = on_each_core(alarms, [(root, name, seed) for name in names for seed in seeds])
    means = 100 * np.reshape(list(results.values()), (len(names), len(seeds), 3)).mean(1)
    rows = [
        [name, *(f"{v:.1f}".replace("nan", "-") for v in row)]
        for name, row in zip(names, means, strict=True)
    ]
    print_table("Alarms (%)", ["Data", "200 rows", "10,000 rows", "200 rows, gain 1.05"], rows)


def planted_found(root: Path, name: str) -> list[str]:
    """Where 200 labels that were made wrong come in `held_out.csv`, which lists the held-out
    samples only."""
    data, rng = load(name, root), np.random.default_rng(0)
    classes, labels = np.unique(data.y, return_inverse=True)
    planted = rng.choice(len(labels), 200, replace=False)
    labels[planted] = (labels[planted] + rng.integers(1, len(classes), 200)) % len(classes)
    order = (
        SoftMMPClassifier(random_state=0)
        .fit(data.x, labels)
        .held_out_["probability"]
        .sort_values()
        .index
    )
    is_planted = order.isin(planted)
    return [
        name,
        f"{len(order):,} of {len(labels):,}",
        is_planted.sum(),
        is_planted[: is_planted.sum()].sum(),
    ]


def wrong_labels(root: Path) -> None:
    rows = on_each_core(
        planted_found, [(root, name) for name in ("mnist4k", "optdigits", "satimage")]
    )
    header = "Data", "Samples held out", "Wrong labels among them", "Of those, in as many top rows"
    print_table("200 labels made wrong", header, rows.values())


if __name__ == "__main__":
    run_parts(__doc__, [metrics, costs, sets, drift, wrong_labels])
