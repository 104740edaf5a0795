"""A run's data: its split into training and test samples, and its form for the classifier."""

import hashlib
import logging
from collections import deque
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from softmmp_torch.data.images import ImageFiles
from softmmp_torch.data.labels import listed, look_alikes, match_labels
from softmmp_torch.data.named import load_named
from softmmp_torch.data.reading import holds_idx, read_labelled
from softmmp_torch.data.samples import Layout, Query, Samples
from softmmp_torch.devices import seeded
from softmmp_torch.features.gradient import are_images
from softmmp_torch.learning.estimator import Classifier
from softmmp_torch.learning.folds import hold_out
from softmmp_torch.limits import MOST_CLASSES, check_limit

log = logging.getLogger(__name__)


def load_splits(data: dict[str, Any]) -> tuple[Samples, Samples | None]:
    """The training and the test samples that the `data` group of a config names."""
    train, test = _read_splits(data)
    if most := data["per_class"]:
        firsts = [np.flatnonzero(train.y == label)[:most] for label in np.unique(np.asarray(train.y))]
        train = train[np.sort(np.concatenate(firsts))]
    return train, test


def _read_splits(data: dict[str, Any]) -> tuple[Samples, Samples | None]:
    if not data.get("path"):
        return load_named(data["name"], Path(data["root"]), data["download"])
    train = read_labelled(Path(data["path"]), Query(label=data["label"], ignore=data["ignore"]))
    classes, labels, sizes = np.unique(np.asarray(train.y), return_inverse=True, return_counts=True)
    check_limit("classes (does --label name the right column?)", len(classes), MOST_CLASSES)
    guessed = train.layout and train.layout.width and data["label"] is None
    if guessed and len(classes) > max(10, len(train) / 2):
        raise ValueError(
            f"The column taken for the label has {len(classes)} values in {len(train)} rows, so it is "
            "probably a feature. Name the label with --label."
        )
    if len(lonely := classes[sizes == 1]):
        log.warning("These classes have one sample each: %s", listed(lonely.tolist()))
    if alike := look_alikes(classes.astype(str).tolist()):
        log.warning(
            "These labels look alike, but count as different classes: %s", ", ".join(map(ascii, alike[:10]))
        )

    if data["test_path"]:
        # For IDX data, --label is the training labels' file, which the test data must not get.
        label = None if holds_idx(Path(data["path"])) else data["label"]
        test = read_labelled(Path(data["test_path"]), Query(label=label, layout=train.layout))
        return train, _check_alike(train, test)
    fraction = data["test_fraction"]
    # The same split for every seed, so that runs can be compared.
    held = hold_out(torch.from_numpy(labels), fraction, int(fraction > 0), seeded(0, "test")).numpy() > 0
    if not held.any():
        return train, None
    log.info(
        "No --test-data: holding out %d of the %d samples for testing, evenly by class.",
        held.sum(),
        len(train),
    )
    return train[~held], train[held]


def _check_alike(train: Samples, test: Samples) -> Samples:
    """Find out before the training, not after it, that the test data is of another kind."""
    trained_on, tested_on = (
        "images" if are_images(samples.x) else f"rows of {samples.x.shape[1]} features"
        for samples in (train, test)
    )
    if trained_on != tested_on:
        raise ValueError(f"The training data has {trained_on}, but the test data has {tested_on}.")
    if isinstance(test.x, ImageFiles):
        deque(test.x, maxlen=0)  # Reads every image.
    known = np.unique(np.asarray(train.y)).astype(str)
    return replace(test, y=match_labels(np.asarray(test.y), known))


def fit_on(model: Classifier, train: Samples, raw: bool, **options: Any) -> None:
    """Fit, and have the model remember its training file, to read later files the same way."""
    pixels = list(train.x[0].shape) if raw and are_images(train.x) else None
    model.fit(_flattened(train, pixels) if pixels else train.x, train.y, **options)
    model.source_ = {"layout": asdict(train.layout) if train.layout else None, "pixels": pixels}


def query_for(model: Classifier, labelled: bool = True, label: str | None = None) -> Query:
    """How to read a file for this model, also if it was trained from Python."""
    if layout := getattr(model, "source_", {}).get("layout"):
        return Query(labelled, label, layout=Layout(**layout))
    shape = model.features_ and model.features_.image_shape
    if model.features_ and not shape:
        return Query(labelled, label, images_only=True)
    names = getattr(model, "feature_names_in_", None)
    columns = int(np.prod(shape)) if shape else model.n_features_in_
    layout = Layout(list(range(columns)), None if names is None else names.tolist())
    return Query(labelled, label, layout=layout)


def as_input(model: Classifier, samples: Samples) -> Any:
    """`samples.x` in the form that `model` takes."""
    if (pixels := getattr(model, "source_", {}).get("pixels")) and are_images(samples.x):
        return _flattened(samples, pixels)
    if hasattr(model, "feature_names_in_") and not are_images(samples.x):
        import pandas as pd

        if samples.x.shape[1] == len(model.feature_names_in_):
            return pd.DataFrame(samples.x, columns=model.feature_names_in_)
    return samples.x


def _flattened(samples: Samples, pixels: list[int]) -> np.ndarray:
    images = list(samples.x)
    for name, image in zip(samples.names, images, strict=True):
        if list(image.shape) != pixels:
            raise ValueError(f"{name} has the size {list(image.shape)}, but features=raw needs {pixels}.")
    return np.reshape(images, (len(images), -1))


def fingerprint(samples: Samples) -> str:
    """Changes when the samples do, so that a run cannot resume on other data."""
    digest = hashlib.sha256(np.asarray(samples.y).tobytes())
    if isinstance(samples.x, ImageFiles):
        for path in samples.x.paths:
            digest.update(Path(path).read_bytes())
    else:
        digest.update(np.ascontiguousarray(samples.x).data)
    return digest.hexdigest()
