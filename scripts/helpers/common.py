"""What the benchmarks share: their data, their way of running many fits, and their tables."""

import argparse
import functools
import time
import zipfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from joblib import Parallel, delayed, parallel_config
from PIL import Image
from sklearn.model_selection import train_test_split

from softmmp_torch import ECOCClassifier, GradientFeatures, SoftMMPClassifier
from softmmp_torch.readers.named import load_named
from softmmp_torch.readers.reading import read_labelled
from softmmp_torch.readers.samples import Query

FIGURES = Path(__file__).parents[2] / "docs" / "figures"
MODELS = {"Soft-MMP": SoftMMPClassifier, "ECOC": ECOCClassifier}
TABLES = [
    "anneal",
    "car",
    "cmc",
    "colic",
    "credit.g",
    "diabetes",
    "glass",
    "hypothyroid",
    "ionosphere",
    "kr.vs.kp",
    "sonar",
    "soybean",
    "spambase",
    "vehicle",
]
LARGE_TABLES = {"adult": 26_000, "diamonds": 40_000}
UCI = {
    "letter": ["letter-recognition.data"],
    "pendigits": ["pendigits.tra", "pendigits.tes"],
    "optdigits": ["optdigits.tra", "optdigits.tes"],
    "satimage": ["sat.trn", "sat.tst"],
}


@dataclass(frozen=True)
class Split:
    """Training samples as a user would give them, and test samples as features."""

    x: np.ndarray
    y: np.ndarray
    test_x: np.ndarray
    test_y: np.ndarray

    @property
    def has_images(self) -> bool:
        return self.x.ndim == 3

    def mistakes(self, model: Any) -> np.ndarray:
        return np.ravel(model.predict(self.test_x)) != self.test_y

    def error(self, model: Any) -> float:
        """In percent."""
        return 100 * float(self.mistakes(model).mean())


@functools.cache
def load(name: str, root: Path) -> Split:
    """A named or a UCI set. "mnist4k-val" is mnist4k with further training images for its test
    set."""
    if name == "clinc150":
        train, test = (
            np.load(root / "embeddings" / f"clinc150-{part}.npz") for part in ("train", "test")
        )
        return Split(
            train["x"].astype(np.float32), train["y"], test["x"].astype(np.float32), test["y"]
        )
    if name == "cifar-grey":
        photos, grey = load_photos(root), np.array([0.299, 0.587, 0.114], dtype=np.float32)
        return Split(
            photos.x @ grey,
            photos.y,
            GradientFeatures().transform(photos.test_x @ grey),
            photos.test_y,
        )
    if name == "mnist4k-usps":
        return replace(load("usps", root), x=load("mnist4k", root).x, y=load("mnist4k", root).y)
    if name in UCI:
        parts = [read_labelled([root / "uci" / file], Query()) for file in UCI[name]]
        train, test = parts if len(parts) == 2 else (parts[0][:16_000], parts[0][16_000:])
        return Split(train.x.to_numpy(float), train.y, test.x.to_numpy(float), test.y)
    train, test = load_named("mnist" if name == "mnist4k-val" else name, root)
    if name == "mnist4k-val":
        train, test = train[:4000], train[4000:24_000]
    return Split(train.x, train.y, GradientFeatures().transform(test.x), test.y)


@functools.cache
def load_photos(root: Path) -> Split:
    """The colour images of photos/cifar10.zip, `[images, 32, 32, 3]`, with numbered classes."""
    parts = []
    with zipfile.ZipFile(root / "photos" / "cifar10.zip") as archive:
        for part in "train", "test":
            names = [
                name
                for name in archive.namelist()
                if part in name.split("/") and name.endswith(".jpg")
            ]
            parts.append(
                np.stack([Image.open(archive.open(name)).convert("RGB") for name in names])
            )
            parts.append(np.unique([name.split("/")[-2] for name in names], return_inverse=True)[1])
    return Split(*parts)


def load_table(name: str, root: Path, seed: int, size: int = 1500, share: float = 0.5) -> Split:
    """A table as it comes, less classes of under six rows. `share` of it trains, `size` rows at
    most."""
    (file,) = (root / "tables").glob("adult-train.*" if name == "adult" else f"{name}.[ac]*")
    table = read_labelled([file], Query(label="cut" if name == "diamonds" else "-1"))
    table = replace(table, x=as_typed(table.x))
    classes, sizes = np.unique(table.y, return_counts=True)
    table = table[np.isin(table.y, classes[sizes >= 6])]
    size = min(size, int(share * len(table)))
    x, test_x, y, test_y = train_test_split(
        table.x, table.y, train_size=size, stratify=table.y, random_state=seed
    )
    return Split(x, y, test_x, test_y)


def as_typed(table: pd.DataFrame) -> pd.DataFrame:
    """With the columns of numbers as numbers, as pandas would give them to any model."""
    numbers = table.apply(lambda cells: pd.to_numeric(cells.astype(object), errors="coerce"))
    text = [
        c
        for c in table
        if table[c].dtype == "category" or numbers[c].count() < table[c].dropna().ne("?").sum()
    ]
    return pd.concat([table[c] if c in text else numbers[c].astype(float) for c in table], axis=1)


def blobs(samples: int, separation: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Three classes in ten standard normal columns. Each class is shifted along a column of its
    own."""
    x, y = np.random.default_rng(seed).normal(size=(samples, 10)), np.arange(samples) % 3
    x[np.arange(samples), y] += separation
    return x, y


@functools.cache
def load_features(name: str, root: Path, per_class: int | None = None) -> Split:
    """The data with its images already turned into features, for the fits that use no copies."""
    data = load(name, root)
    rows = np.sort(
        np.concatenate([np.flatnonzero(data.y == label)[:per_class] for label in np.unique(data.y)])
    )
    x = GradientFeatures().transform(data.x[rows]) if data.has_images else data.x[rows]
    return Split(x, data.y[rows], data.test_x, data.test_y)


def run_parts(description: str | None, parts: Sequence[Callable[[Path], None]]) -> None:
    """The command line of a benchmark: a data folder, and which of its parts to run."""
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(by_name)} (default: all)")
    parser.add_argument(
        "--data-root",
        type=Path,
        default=Path("~/.cache/softmmp"),
        help="as data.root; docs/data.md says what goes where",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - by_name.keys():
        parser.error(f"no such part: {', '.join(unknown)}")
    for name in arguments.parts or by_name:
        by_name[name](arguments.data_root.expanduser().resolve())


def on_each_core(function: Callable[..., Any], jobs: Iterable[tuple[Any, ...]]) -> dict[Any, Any]:
    """`function(*job)` by job. Each job gets one core, so its times are one core's."""
    jobs = list(jobs)
    with parallel_config("loky", inner_max_num_threads=1):
        results = Parallel(n_jobs=-1, batch_size=1)(delayed(function)(*job) for job in jobs)
    return dict(zip(jobs, results, strict=True))


def timed(work: Callable[..., Any], *arguments: Any, **options: Any) -> float:
    """Processor seconds."""
    started = time.process_time()
    work(*arguments, **options)
    return time.process_time() - started


def spread(values: Iterable[float], digits: int = 2) -> str:
    values = list(values)
    deviation = f" ± {np.std(values, ddof=1):.{digits}f}" if len(values) > 1 else ""
    return f"{np.mean(values):.{digits}f}{deviation}"


def print_table(title: str, header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> None:
    lines = (f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))
    print(f"\n{title}\n", *lines, sep="\n", flush=True)
