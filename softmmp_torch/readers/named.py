"""The data sets that `data=NAME` selects. They are read where they lie, and downloaded if
absent."""

import contextlib
import sys
from collections.abc import Callable
from functools import partial
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from softmmp_torch.checks import check_choice
from softmmp_torch.readers.reading import read_labelled
from softmmp_torch.readers.samples import Query, Samples, numbered

Pair = tuple[np.ndarray, np.ndarray]


def load_named(name: str, root: Path, download: bool = True) -> tuple[Samples, Samples]:
    """The training and the test samples."""
    check_choice("data", name, LOADERS)
    pairs = zip(("train", "test"), LOADERS[name](root.expanduser(), download), strict=True)
    train, test = (
        Samples(x, y, numbered(f"{name}/{part}", range(len(y)))) for part, (x, y) in pairs
    )
    return train, test


def _digits(root: Path, download: bool) -> tuple[Pair, Pair]:
    """The 1,797 digits that ship with scikit-learn, with the same third held out every time."""
    digits = load_digits()
    x = digits.images
    y = digits.target
    x, test_x, y, test_y = train_test_split(x, y, test_size=1 / 3, stratify=y, random_state=0)
    return (x, y), (test_x, test_y)


def _mnist_like(
    dataset: str, train_size: int | None, root: Path, download: bool
) -> tuple[Pair, Pair]:
    places = [
        [f"raw/{part}-images-idx3-ubyte{end}" for end in ("", ".gz")] for part in ("train", "t10k")
    ]
    (x, y), test = _fetch(dataset, root, places, download, into=root)
    return (x[:train_size], y[:train_size]), test


def _usps(root: Path, download: bool) -> tuple[Pair, Pair]:
    places = [[name, f"../{name}"] for name in ("usps.bz2", "usps.t.bz2")]
    pairs = _fetch("USPS", root, places, download, into=root / "USPS")
    train, test = ((x.reshape(-1, 16, 16), y.astype(float).astype(int) - 1) for x, y in pairs)
    return train, test


def _fetch(
    dataset: str, root: Path, places: list[list[str]], download: bool, into: Path
) -> list[Pair]:
    """Read each file from the first of its places under `root / dataset` that exists."""

    def find() -> list[Path]:
        options = ([(root / dataset / name).resolve() for name in names] for names in places)
        return [next((path for path in paths if path.is_file()), paths[0]) for paths in options]

    missing = f"{dataset} is not in {root} (there is no {root / dataset / places[0][0]})"
    if not all(path.is_file() for path in find()):
        if not download:
            raise ValueError(f"{missing}. Point data.root at it, or set data.download=true.")
        try:
            _download(dataset, into)
        except (OSError, RuntimeError, EOFError, HTTPException) as error:
            cause = (str(error).strip() or repr(error)).splitlines()[-1]
            raise ValueError(
                f"{missing}, and the download failed ({cause}). Try again, "
                "or point data.root at it."
            ) from None
    try:
        parts = [read_labelled([path], Query()) for path in find()]
    except ValueError as error:
        remedy = f"If a download was cut short, delete {root / dataset} and run again."
        raise ValueError(f"{error} {remedy}") from None
    return [(part.x, np.asarray(part.y)) for part in parts]


def _download(dataset: str, into: Path) -> None:
    """torchvision writes straight to a file's final name. So it works aside, and whole files are
    moved."""
    from torchvision import datasets

    into.mkdir(parents=True, exist_ok=True)
    with (
        TemporaryDirectory(prefix=".download-", dir=into) as aside,
        contextlib.redirect_stdout(sys.stderr),
    ):
        for train in True, False:
            getattr(datasets, dataset)(Path(aside), train=train, download=True)
        # The labels go first, as the images are taken for the sign that a set is there.
        files = sorted(
            filter(Path.is_file, Path(aside).glob("**/*")), key=lambda file: "images" in file.name
        )
        for file in files:
            target = into / file.relative_to(aside)
            target.parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)


LOADERS: dict[str, Callable[[Path, bool], tuple[Pair, Pair]]] = {
    "digits": _digits,
    "mnist": partial(_mnist_like, "MNIST", None),
    "mnist4k": partial(_mnist_like, "MNIST", 4000),
    "usps": _usps,
    "fashion_mnist": partial(_mnist_like, "FashionMNIST", None),
}
