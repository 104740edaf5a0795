"""What each guard costs where it fires wrongly, and fits of ten times the usual size."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from scripts.helpers.common import Split, as_typed, on_each_core, print_table, run_parts, timed
from softmmp_torch import SoftMMPClassifier
from softmmp_torch.readers.reading import read_labelled
from softmmp_torch.readers.samples import Query

SEEDS = 0, 1
Generator = np.random.Generator


def halves(x: Any, y: np.ndarray, count: int) -> Split:
    return Split(x[:count], y[:count], x[count:], y[count:])


def sorted_file(rng: Generator, root: Path) -> Split:
    table = read_labelled([root / "tables" / "kr.vs.kp.arff"], Query(label="-1"))
    x = as_typed(table.x)
    is_trained = rng.random(len(x)) < 0.5
    return Split(x[is_trained], table.y[is_trained], x[~is_trained], table.y[~is_trained])


def recurring_measures(rng: Generator, root: Path) -> Split:
    products = rng.integers(100, size=2000)
    return halves(rng.normal(size=(100, 5))[products], (rng.random(100) < 0.5)[products], 1000)


def relabelled_copies(rng: Generator, root: Path) -> Split:
    x = rng.normal(size=(2200, 8)).round()
    y = x[:, 0] + rng.normal(size=2200) > 0
    rows = np.r_[np.tile(np.arange(200), 3), 200:2200]
    labels = y[rows]
    labels[:600] ^= rng.random(600) < 0.04
    return halves(x[rows], labels, 600)


def class_on_a_path(rng: Generator, root: Path) -> Split:
    corners = rng.normal(size=(9, 4))
    y = rng.random(2600) < 0.4
    legs = rng.integers(8, size=2600)
    along = corners[legs] + rng.random((2600, 1)) * np.diff(corners, axis=0)[legs]
    return halves(np.where(y[:, None], along, rng.normal(size=(2600, 4))), y, 600)


def categories_of_one_row(rng: Generator, root: Path) -> Split:
    shops = rng.zipf(1.4, 2600) % 400
    x = pd.DataFrame({"shop": [f"s{n}" for n in shops], "amount": rng.random(2600)})
    return halves(x, (rng.random(400) < 0.5)[shops], 600)


def texts_from_a_template(rng: Generator, root: Path) -> Split:
    words = ["".join(word) for word in rng.choice(list("abcdefghik"), (30, 7))]
    kinds = np.arange(390) % 30
    ends = np.array(["today", "again", "already"])[np.arange(390) // 30 % 3]
    texts = [
        f"part {words[k]} is out of stock at the depot {end}"
        for k, end in zip(kinds, ends, strict=True)
    ]
    return halves(texts, kinds % 2, 90)


def classes_of_one_row(rng: Generator, root: Path) -> Split:
    y = np.r_[np.arange(300) % 2, 2:7, np.arange(1400) % 7]
    return halves(2 * rng.normal(size=(7, 10))[y] + rng.normal(size=(len(y), 10)), y, 305)


def small_classes_of_unlike_spreads(rng: Generator, root: Path) -> Split:
    y = np.arange(2048) % 6
    spreads = np.geomspace(0.3, 2, 6)[y, None]
    return halves(rng.normal(size=(6, 4))[y] + spreads * rng.normal(size=(2048, 4)), y, 48)


CASES: dict[str, tuple[Callable[[Generator, Path], Split], dict[str, Any]]] = {
    "A sorted file, taken for a series": (
        sorted_file,
        {"data.inputs.find_series": lambda *_: None},
    ),
    "Recurring measurements, taken for copies": (
        recurring_measures,
        {"data.duplicates.MIN_MIXED_SHARE": -1},
    ),
    "Copied answers with some labels changed, taken for chance": (
        relabelled_copies,
        {"data.duplicates.MIN_MIXED_SHARE": 1},
    ),
    "A class on a path, taken for SMOTE's": (class_on_a_path, {"data.interpolation.MIN_SHARE": 1}),
    "Categories of one row, dropped": (
        categories_of_one_row,
        {"features.tables.category.MIN_SHARED": 1},
    ),
    "Texts from a template, taken for versions of one": (
        texts_from_a_template,
        {"features.tables.vocabulary.MIN_RESEMBLANCE": 2},
    ),
    "Classes of one row, given noise": (
        classes_of_one_row,
        {"data.perturbation.SHARE_TOLERANCE": 2},
    ),
    "Classes of eight rows, given the pooled spread": (
        small_classes_of_unlike_spreads,
        {"softmmp.start.MIN_SUBJECTS": 5},
    ),
}
"""By title: the data, and the values with which the guard would have judged it rightly."""


def errors(root: Path, title: str, is_guarded: bool, seed: int) -> tuple[float, float]:
    make, corrections = CASES[title]
    data = make(np.random.default_rng(seed), root)
    with ExitStack() as stack, warnings.catch_warnings(action="ignore"):
        for name, value in {} if is_guarded else corrections.items():
            stack.enter_context(patch(f"softmmp_torch.{name}", value))
        model = SoftMMPClassifier(random_state=seed, device="cpu").fit(data.x, data.y)
        assert model.validation_ is not None
        return data.error(model), 100 * model.validation_.error


def false_alarms(root: Path) -> None:
    jobs = [(root, title, on, seed) for title in CASES for on in (True, False) for seed in SEEDS]
    results = np.reshape(list(on_each_core(errors, jobs).values()), (len(CASES), 2, len(SEEDS), 2))
    means = results.mean(2).transpose(0, 2, 1).reshape(len(CASES), 4)
    header = "Case", "Test error", "Without the guard", "Validation error", "Without the guard"
    rows = [[title, *(f"{v:.1f}" for v in row)] for title, row in zip(CASES, means, strict=True)]
    print_table("Errors (%) where a guard fires wrongly", header, rows)


def large_fit(rows: int, columns: int, classes: int) -> list[Any]:
    rng = np.random.default_rng(0)
    y = np.arange(rows + 5000) % classes
    separation = 2 * np.log(classes) ** 0.5 / columns**0.5
    x = separation * rng.normal(size=(classes, columns))[y] + rng.normal(size=(len(y), columns))
    data = halves(x.astype(np.float32), y, rows)
    model = SoftMMPClassifier(random_state=0, device="cpu")
    seconds = timed(model.fit, data.x, data.y)
    peer = (
        LinearDiscriminantAnalysis("lsqr", "auto")
        if columns > rows
        else LinearDiscriminantAnalysis()
    )
    errors = [f"{data.error(each):.1f}" for each in (model, peer.fit(data.x, data.y))]
    return [
        f"{rows:,}",
        f"{columns:,}",
        classes,
        model.structure_["map"],
        *errors,
        f"{seconds:.0f}",
    ]


def large(root: Path) -> None:
    shapes = [(300_000, 20, 10), (1500, 2000, 10), (15_000, 50, 500)]
    header = "Rows", "Columns", "Classes", "Map", "Error (%)", "LDA's (%)", "CPU seconds"
    print_table("Gaussian classes", header, on_each_core(large_fit, shapes).values())


if __name__ == "__main__":
    run_parts(__doc__, [false_alarms, large])
