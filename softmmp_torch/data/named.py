"""The data sets that `data=NAME` selects. They are read where they lie, and downloaded if absent."""

import contextlib
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from softmmp_torch.checks import check_choice
from softmmp_torch.data.reading import read_labelled
from softmmp_torch.data.samples import Query, Samples, numbered

Pair = tuple[np.ndarray, np.ndarray]


def load_named(name: str, root: Path, download: bool = True) -> tuple[Samples, Samples]:
    """The training and the test samples."""
    check_choice("data", name, LOADERS)
    train, test = LOADERS[name](root.expanduser(), download)
    return (
        Samples(*train, numbered(f"{name}/train", range(len(train[1])))),
        Samples(*test, numbered(f"{name}/test", range(len(test[1])))),
    )


def _digits(root: Path, download: bool) -> tuple[Pair, Pair]:
    """The 1,797 digits that ship with scikit-learn, with the same third held out every time."""
    digits = load_digits()
    split = train_test_split(
        digits.images, digits.target, test_size=1 / 3, stratify=digits.target, random_state=0
    )
    return (split[0], split[2]), (split[1], split[3])


def _mnist_like(dataset: str, train_size: int | None = None) -> Callable[[Path, bool], tuple[Pair, Pair]]:
    def load(root: Path, download: bool) -> tuple[Pair, Pair]:
        places = [[f"raw/{part}-images-idx3-ubyte{end}" for end in ("", ".gz")] for part in ("train", "t10k")]
        train, test = _fetch(dataset, root, places, download, into=root)
        return (train[0][:train_size], train[1][:train_size]), test

    return load


def _usps(root: Path, download: bool) -> tuple[Pair, Pair]:
    places = [[name, f"../{name}"] for name in ("usps.bz2", "usps.t.bz2")]
    pairs = _fetch("USPS", root, places, download, into=root / "USPS")
    train, test = ((x.reshape(-1, 16, 16), y.astype(float).astype(int) - 1) for x, y in pairs)
    return train, test


def _fetch(dataset: str, root: Path, places: list[list[str]], download: bool, into: Path) -> list[Pair]:
    """Read each file from the first of its places under `root / dataset` that exists."""

    def find() -> list[Path]:
        options = ([(root / dataset / name).resolve() for name in names] for names in places)
        return [next((path for path in paths if path.is_file()), paths[0]) for paths in options]

    missing = f"{dataset} is not in {root} (there is no {root / dataset / places[0][0]})"
    if not all(path.is_file() for path in find()):
        if not download:
            raise ValueError(f"{missing}. Point data.root at it, or set data.download=true.")
        from torchvision import datasets

        try:
            with contextlib.redirect_stdout(sys.stderr):
                for train in True, False:
                    getattr(datasets, dataset)(into, train=train, download=True)
        except (OSError, RuntimeError) as error:
            cause = str(error).strip().splitlines()[-1]
            raise ValueError(
                f"{missing}, and the download failed ({cause}). Point data.root at it."
            ) from None
    parts = (read_labelled(path, Query()) for path in find())
    return [(part.x, np.asarray(part.y)) for part in parts]


LOADERS = {
    "digits": _digits,
    "mnist": _mnist_like("MNIST"),
    "mnist4k": _mnist_like("MNIST", train_size=4000),
    "usps": _usps,
    "fashion_mnist": _mnist_like("FashionMNIST"),
}
