"""Every guarantee on every kind of data: fresh rows from the source that each model was trained
on."""

import tempfile
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout, suppress
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter
from scipy.signal import lfilter

from scripts.helpers.common import MODELS, on_each_core, print_table, run_parts
from softmmp_torch import load
from softmmp_torch.cli import main

DRAWS, TRAINING, FRESH, BATCHES = 2, 900, 3000, 6
STAGES = "As trained", "On new rows", "On old and new rows"
MAX_MISS, MAX_ERROR, CERTAINTY = 0.1, 0.15, 0.95
Source = Callable[[np.random.Generator, np.ndarray], Any]
"""Draws samples of the given classes, of which there are three."""
RACERS = {who: (model, False) for who, model in MODELS.items()} | {
    "Small": (MODELS["Soft-MMP"], True)
}
"""Each model, and whether it is a student."""
BUDGETS = {
    "categories": 15_000,
    "many categories": 6000,
    "text": 100_000,
    "images": 10_000,
    "wide": 30_000,
}
"""A student's `max_parameters`, where 3,000 would be too few."""


def numbers(rng: np.random.Generator, y: np.ndarray, columns: int = 10) -> pd.DataFrame:
    return pd.DataFrame(rng.normal(size=(len(y), columns)) + 2.2 * np.eye(columns)[y]).add_prefix(
        "x"
    )


def categories(
    rng: np.random.Generator, y: np.ndarray, count: int = 50, columns: int = 10
) -> pd.DataFrame:
    """Most cells of the first four columns are of the class's own third of the categories."""
    codes = rng.integers(count, size=(len(y), columns))
    codes[:, :4] = np.where(
        rng.random((len(y), 4)) < 0.6, codes[:, :4] // 3 * 3 + y[:, None], codes[:, :4]
    )
    return "c" + pd.DataFrame(codes).add_prefix("k").astype(str)


def with_missing(rng: np.random.Generator, y: np.ndarray) -> pd.DataFrame:
    return numbers(rng, y).mask(rng.random((len(y), 10)) < np.geomspace(0.003, 0.2, 10))


def dates(rng: np.random.Generator, y: np.ndarray) -> pd.DataFrame:
    hours = 24 * rng.integers(700, size=len(y)) + rng.normal(4 + 8 * y, 3)
    return numbers(rng, y, 4).assign(when=pd.Timestamp("2023-01-01") + pd.to_timedelta(hours, "h"))


WORDS = [
    "".join(word)
    for word in np.random.default_rng(0).choice(list("abcdefghiklmnoprstu"), (3000, 5))
]


def text(rng: np.random.Generator, y: np.ndarray) -> pd.DataFrame:
    """Eight words by Zipf's law, some of them from the class's own vocabulary."""
    ranks = (1000 ** rng.random((len(y), 8))).astype(int) - 1
    own = np.where(rng.random(ranks.shape) < 0.4, y[:, None], rng.integers(3, size=ranks.shape))
    return pd.DataFrame({"text": [" ".join(row) for row in np.array(WORDS)[3 * ranks + own]]})


def images(rng: np.random.Generator, y: np.ndarray) -> np.ndarray:
    """Strokes that bend one way, not at all, or the other way."""
    along, bends = np.linspace(-1, 1, 30), rng.normal(y - 1, 0.3)[:, None]
    rows = 8 + 6 * along + rng.normal(0, 0.4, (len(y), 30))
    columns = 8 + 3 * bends * (along**2 - 0.5) + rng.normal(0, 0.4, rows.shape)
    ink = np.zeros((len(y), 16, 16))
    ink[np.arange(len(y))[:, None], *(each.clip(0, 15).astype(int) for each in (rows, columns))] = 1
    return gaussian_filter(ink, (0, 0.6, 0.6))


def grouped(rng: np.random.Generator, y: np.ndarray) -> pd.DataFrame:
    """Each three rows in a row share a shift."""
    return numbers(rng, y) + 0.5 * rng.normal(size=(len(y), 10))[np.arange(len(y)) // 3]


def series(rng: np.random.Generator, y: np.ndarray) -> pd.DataFrame:
    """Most of the noise wanders slowly, as a sensor's does."""
    slow = lfilter([(1 - 0.9**2) ** 0.5], [1, -0.9], rng.normal(size=(len(y), 10)), axis=0)
    return 0.5 * numbers(rng, y) + 0.87 * slow + 1.1 * np.eye(10)[y]


def draw_labels(kind: str, rng: np.random.Generator, rows: int, shares: Any) -> np.ndarray:
    """In a series, a label lasts for ten rows."""
    length = 10 if kind == "series" else 1
    return rng.choice(3, rows // length, p=shares).repeat(length)


SOURCES: dict[str, Source] = {
    "numbers": numbers,
    "categories": categories,
    "many categories": lambda rng, y: categories(rng, y, 150, 4).join(numbers(rng, y, 3)),
    "missing values": with_missing,
    "dates": dates,
    "text": text,
    "images": images,
    "wide": lambda rng, y: numbers(rng, y, 1000),
    "weighted": numbers,
    "grouped": grouped,
    "streamed": numbers,
    "series": series,
}
UNEQUAL = np.array([0.8, 0.17, 0.03])
"""The classes' real shares, where the data is weighted or streamed."""


def labelled(
    kind: str, rng: np.random.Generator, rows: int
) -> tuple[Any, np.ndarray, dict[str, Any]]:
    """Samples, their labels and the other arguments of `fit`. Weighted ones have even classes."""
    y = draw_labels(kind, rng, rows, UNEQUAL if kind == "streamed" else None)
    return SOURCES[kind](rng, y), y, extras_of(kind, y)


def extras_of(kind: str, y: np.ndarray) -> dict[str, Any]:
    extras = {
        "weighted": {"sample_weight": UNEQUAL[y]},
        "grouped": {"groups": np.arange(len(y)) // 3},
    }
    return extras.get(kind, {})


def fit(kind: str, who: str, rng: np.random.Generator, seed: int, **settings: Any) -> Any:
    model, is_small = RACERS[who]
    settings |= {"max_parameters": BUDGETS.get(kind, 3000)} if is_small else {}
    if kind != "streamed":
        x, y, extras = labelled(kind, rng, TRAINING)
        return model(random_state=seed, device="cpu", n_distortions=1, **settings).fit(
            x, y, **extras
        )
    x, y, _ = labelled(kind, rng, 10 * TRAINING)
    with (
        tempfile.TemporaryDirectory() as folder,
        redirect_stdout(StringIO()),
        redirect_stderr(StringIO()),
    ):
        x.assign(label=y).to_parquet(file := f"{folder}/rows.parquet")
        overrides = (
            f"model={model.KIND}",
            f"seed={seed}",
            f"data.max_rows={2 * TRAINING}",
            "device=cpu",
        )
        overrides += tuple(f"model.{name}={value}" for name, value in settings.items())
        main(["train", "--data", file, "--out", f"{folder}/run", f"data.root={folder}", *overrides])
        return load(f"{folder}/run")


def guarantees(
    model: Any, kind: str, rng: np.random.Generator, rows: int = FRESH
) -> dict[str, float]:
    y = draw_labels(kind, rng, rows, UNEQUAL if kind in ("weighted", "streamed") else None)
    x = SOURCES[kind](rng, y)
    answer, exceeded = model.explain(x, max_miss=MAX_MISS), np.nan
    with suppress(ValueError):  # A bound that is refused guarantees nothing.
        sure = model.confidence(x) >= model.reject_threshold(MAX_ERROR, CERTAINTY)
        exceeded = (model.predict(x) != y)[sure].mean() > MAX_ERROR
    size = rows // BATCHES
    return {
        "unfamiliar": (model.familiarity(x) < 0.05).mean(),
        **{f"miss {k}": 1 - answer.sets[y == k, k].mean() for k in range(3)},
        "exceeded": exceeded,
        "alarms": np.mean(
            [model.drift(x[first : first + size]).alarm for first in range(0, rows, size)]
        ),
    }


def mixture(kind: str, rng: np.random.Generator, seed: int) -> dict[str, Any]:
    """The arguments of `recalibrate`: rows that the model of this seed trained on, and as many new
    ones."""
    rows = 10 * TRAINING if kind == "streamed" else TRAINING
    old_x, old_y, _ = labelled(kind, np.random.default_rng(seed), rows)
    new_x, new_y, _ = labelled(kind, rng, TRAINING)
    join = np.concatenate if kind == "images" else pd.concat
    y = np.concatenate([old_y[:TRAINING], new_y])
    return {"X": join([old_x[:TRAINING], new_x]), "y": y, **extras_of(kind, y)}


def one_draw(kind: str, who: str, seed: int) -> list[dict[str, float]]:
    """For the model; and for it recalibrated on a second draw, and on its training rows with a
    third."""
    with warnings.catch_warnings(action="ignore"):
        model = fit(kind, who, rng := np.random.default_rng(seed), seed)
        x, y, extras = labelled(kind, rng, TRAINING)
        models = (
            model,
            model.recalibrate(x, y, **extras),
            model.recalibrate(**mixture(kind, rng, seed)),
        )
        return [guarantees(each, kind, rng) for each in models]


def grid(root: Path) -> None:
    jobs = [
        (kind, who, 100 * place + seed)
        for kind in SOURCES
        for place, who in enumerate(RACERS)
        for seed in range(DRAWS)
    ]
    results = on_each_core(one_draw, jobs)
    draws = pd.DataFrame(
        {"Data": kind, "Model": who, "Calibration": stage} | figures
        for (kind, who, _), stages in results.items()
        for stage, figures in zip(STAGES, stages, strict=True)
    )
    print_pooled("As trained", draws[draws["Calibration"] == STAGES[0]], ["Data"])
    print_pooled("All kinds of data", draws, ["Calibration", "Model"])
    print_pooled("A series", draws[draws["Data"] == "series"], ["Calibration"])


def print_pooled(title: str, draws: pd.DataFrame, by: list[str]) -> None:
    """Print a row for the draws that agree in the columns `by`."""
    rows = []
    for names, own in draws.groupby(by, sort=False):
        bounds = own["exceeded"].dropna()
        misses = own.filter(like="miss").mean().max() / MAX_MISS
        figures = [f"{own['unfamiliar'].mean():.1%}", f"{misses:.2f}"]
        figures += [f"{bounds.sum():.0f} of {len(bounds)}", f"{own['alarms'].mean():.1%}"]
        rows.append([*names, *figures])
    print_table(title, [*by, "Unfamiliar", "Misses", "Bound exceeded", "False alarms"], rows)


if __name__ == "__main__":
    run_parts(__doc__, [grid])
