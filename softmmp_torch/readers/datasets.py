"""A torch `Dataset` or `DataLoader`, as the table, the texts or the images that it holds.

It is read once and kept, so that random transforms cannot make one sample look like several.
"""

from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from scipy import sparse
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from softmmp_torch.checks import MAX_VALUES, check_limit
from softmmp_torch.features.encoder import as_numpy
from softmmp_torch.features.images.levels import Levels, has_levels
from softmmp_torch.readers.images import pixels_of
from softmmp_torch.readers.loaders import loader_items


def is_dataset(X: Any) -> bool:
    """Tell whether `X` is a `DataLoader`, or what one reads, and no array, table or list."""
    if isinstance(X, Dataset | DataLoader):
        return True
    is_indexed = hasattr(X, "__len__") and hasattr(X, "__getitem__")
    is_array = hasattr(X, "__array__") or hasattr(X, "to_pandas") or sparse.issparse(X)
    return is_indexed and not (is_array or isinstance(X, Sequence | Mapping))


def inputs_of(X: Any) -> Any:
    """`X`; or if it is a `Dataset`, its inputs."""
    return read_dataset(X)[0] if is_dataset(X) else X


def with_labels(X: Any, y: Any) -> tuple[Any, Any]:
    """`X` and `y`; or a `Dataset`'s inputs, with its own labels unless `y` is given."""
    if not is_dataset(X):
        return X, y
    inputs, labels = read_dataset(X)
    return inputs, labels if y is None else y


def read_dataset(dataset: Any) -> tuple[Any, np.ndarray | None]:
    """The inputs and the labels of items `(input, label)`. Items that are inputs have no labels."""
    inputs = []
    labels = list[Any]()
    values = 0
    for item in _items(dataset):
        given, *rest = _parts(item)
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
    if isinstance(dataset, DataLoader):
        return loader_items(dataset)
    if isinstance(dataset, IterableDataset):
        return iter(dataset)
    return (dataset[index] for index in range(len(dataset)))


def _parts(item: Any) -> Sequence[Any]:
    """Return an item's input, and its label if it has one. A list of numbers is one row."""
    is_row = isinstance(item, list) and all(isinstance(part, Real) for part in item)
    return item if isinstance(item, tuple | list) and not is_row else [item]


def _as_input(given: Any) -> Any:
    if isinstance(given, Image.Image):
        return pixels_of(given, in_colour=Image.getmodebase(given.mode) != "L" or given.mode == "P")
    if isinstance(given, Mapping):
        return {name: np.asarray(as_numpy(cell)).tolist() for name, cell in given.items()}
    if isinstance(given, Tensor):
        return given.detach().to("cpu", copy=True)
    return given if isinstance(given, str) else np.array(given, subok=has_levels(given))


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
    is_uniform = len({(each.shape, has_levels(each)) for each in inputs}) == 1
    if is_uniform and has_levels(first):
        return np.stack(inputs).view(Levels)
    if is_uniform:
        return torch.stack(inputs) if isinstance(first, Tensor) else np.stack(inputs)
    if first.ndim < 2:
        raise ValueError("The Dataset's rows differ in their lengths.")
    images = np.empty(len(inputs), object)
    for place, image in enumerate(inputs):
        images[place] = image
    return images
