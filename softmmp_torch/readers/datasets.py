"""A torch `Dataset`, as the table, the texts or the images that it holds.

It is read once and kept, so that random transforms cannot make one sample look like several.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from softmmp_torch.checks import MAX_VALUES, check_limit
from softmmp_torch.features.encoder import as_numpy
from softmmp_torch.readers.images import pixels_of


def inputs_of(X: Any) -> Any:
    """`X`; or if it is a `Dataset`, its inputs."""
    return read_dataset(X)[0] if isinstance(X, Dataset) else X


def with_labels(X: Any, y: Any) -> tuple[Any, Any]:
    """`X` and `y`; or a `Dataset`'s inputs, with its own labels unless `y` is given."""
    if not isinstance(X, Dataset):
        return X, y
    inputs, labels = read_dataset(X)
    return inputs, labels if y is None else y


def read_dataset(dataset: Dataset[Any]) -> tuple[Any, np.ndarray | None]:
    """The inputs and the labels of items `(input, label)`. Items that are inputs have no labels."""
    inputs = []
    labels = list[Any]()
    values = 0
    for item in _items(dataset):
        given, *rest = item if isinstance(item, tuple | list) else [item]
        if len(rest) > 1:
            raise ValueError(
                f"A Dataset's item must be an input or (input, label); one has {len(item)} parts."
            )
        inputs.append(_as_input(given))
        labels += map(_as_label, rest)
        values += int(np.prod(np.shape(inputs[-1])))
        check_limit("values or more in the Dataset", values, MAX_VALUES)
    if not inputs:
        raise ValueError("The Dataset has no items.")
    return _joined(inputs), np.array(labels) if labels else None


def _items(dataset: Any) -> Iterator[Any]:
    if isinstance(dataset, IterableDataset):
        return iter(dataset)
    return (dataset[index] for index in range(len(dataset)))


def _as_input(given: Any) -> Any:
    if isinstance(given, Image.Image):
        return pixels_of(given, in_colour=Image.getmodebase(given.mode) != "L" or given.mode == "P")
    if isinstance(given, Mapping):
        return {name: np.asarray(as_numpy(cell)).tolist() for name, cell in given.items()}
    if isinstance(given, Tensor):
        return given.detach().to("cpu", copy=True)
    return given if isinstance(given, str) else np.array(given)


def _as_label(label: Any) -> Any:
    array = np.asarray(as_numpy(label))
    if array.size != 1:
        raise ValueError(f"A Dataset's label must be one value; one has {array.size}.")
    return array.item()


def _joined(inputs: list[Any]) -> Any:
    """A frame of records or texts; one tensor or array; or a list of images of several sizes."""
    first = inputs[0]
    if isinstance(first, Mapping):
        return pd.DataFrame(inputs)
    if isinstance(first, str):
        return pd.DataFrame({"text": inputs})
    if all(each.shape == first.shape for each in inputs):
        return torch.stack(inputs) if isinstance(first, Tensor) else np.stack(inputs)
    if first.ndim < 2:
        raise ValueError("The Dataset's rows differ in their lengths.")
    images = np.empty(len(inputs), object)
    for place, image in enumerate(inputs):
        images[place] = image
    return images
