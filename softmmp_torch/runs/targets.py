"""From a `_target_` and its keywords to samples, features, a network, an objective or an option."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import pandas as pd
import torch
from hydra.utils import instantiate
from torch import nn
from torch.utils.data import DataLoader, Dataset

from softmmp_torch.data.inputs import read_labels
from softmmp_torch.features.images.gradient import are_images
from softmmp_torch.features.own import densified
from softmmp_torch.features.tables.frames import as_table
from softmmp_torch.own_code import blaming, imported, importing_from_here, repeatably
from softmmp_torch.readers.datasets import is_dataset, read_dataset
from softmmp_torch.readers.reading import without_missing_labels
from softmmp_torch.readers.samples import Samples, numbered
from softmmp_torch.storage.folders import Config

TARGET = "_target_"
OF_THE_RUN = "name", "root", "download", "test_fraction", "max_rows", "per_class", "test"
"""The keys of `data` that are no keywords of its target."""
SHARED = "root", "download"
"""A target that has these keywords gets the run's, as torchvision's data sets need."""
AN_OBJECTIVE = (
    "a callable from [problems, population, parameters] to losses [problems, population], "
    "whose attribute x0 is the start [problems, parameters]"
)


def is_custom(group: Config) -> bool:
    return TARGET in group


def custom_samples(data: Config) -> tuple[Samples, Samples | None]:
    """The training samples, and the test samples if `data.test` names any."""
    own = {key: value for key, value in data.items() if key not in OF_THE_RUN}
    train = without_missing_labels(_samples("data", own, data))
    test = data.get("test") or {}
    if not any(value is not None for value in test.values()):
        return train, None
    return train, _samples("data.test", test, data)


def custom_features(features: Config) -> Any:
    """The unfitted transformer or the module."""
    own = {key: value for key, value in features.items() if key != "name"}
    _find("features", own)
    made = _built("features", own)
    if not (isinstance(made, nn.Module) or hasattr(made, "transform") or hasattr(made, "expand")):
        raise ValueError(
            f"features.{TARGET}={own[TARGET]} must give a transformer or an nn.Module, "
            f"but gives a {type(made).__name__}."
        )
    return made


def custom_module(own: Config, seed: int) -> nn.Module:
    """Build the user's network. The run's seed decides its first weights."""
    _find("model", own)
    made = _built("model", own, seed)
    if not isinstance(made, nn.Module):
        raise ValueError(
            f"model.{TARGET}={own[TARGET]} must give an nn.Module, "
            f"but gives a {type(made).__name__}."
        )
    return made


def custom_objective(own: Config) -> Any:
    """Build the user's objective, which is the same for every seed."""
    _find("objective", own)
    made = _built("objective", own, advice=f"It must give {AN_OBJECTIVE}.")
    if not (callable(made) and hasattr(made, "x0")):
        lack = "has no x0" if callable(made) else "cannot be called"
        raise ValueError(
            f"objective.{TARGET}={own[TARGET]} must give {AN_OBJECTIVE}; "
            f"but its {type(made).__name__} {lack}."
        )
    return made


def built_options(group: str, options: Any) -> Any:
    """Return an optimizer's options, with each `_target_` among them built."""
    if isinstance(options, list):
        return [built_options(f"{group}.{place}", each) for place, each in enumerate(options)]
    if not isinstance(options, dict):
        return options
    if is_custom(options):
        return _built(group, options)
    return {key: built_options(f"{group}.{key}", each) for key, each in options.items()}


def _built(group: str, own: Config, seed: int = 0, advice: str = "") -> Any:
    """Call the target with its keywords."""
    prepared = _with_tuples(group, own)
    with _running(group, own, seed, advice):
        return instantiate(prepared, _convert_="all")


def _with_tuples(group: str, node: Any) -> Any:
    """Let Hydra, which knows only lists, build a tuple for each keyword that must be one."""
    if isinstance(node, list):
        return [_with_tuples(f"{group}.{place}", each) for place, each in enumerate(node)]
    if not isinstance(node, dict):
        return node
    tuples = _tuple_keywords(_find(group, node)) if is_custom(node) else set()
    prepared = {key: _with_tuples(f"{group}.{key}", each) for key, each in node.items()}
    for key in tuples & prepared.keys():
        if isinstance(prepared[key], list):
            prepared[key] = {TARGET: "builtins.tuple", "_args_": [prepared[key]]}
    return prepared


def _tuple_keywords(target: Any) -> set[str]:
    """Find the keywords whose default is a tuple, or for which scikit-learn asks for one."""
    constraints = getattr(target, "_parameter_constraints", {})
    keywords = {name for name, kinds in constraints.items() if any(k is tuple for k in kinds)}
    with suppress(TypeError, ValueError):  # A built-in may have no signature.
        parameters = inspect.signature(target).parameters.values()
        keywords |= {each.name for each in parameters if isinstance(each.default, tuple)}
    return keywords


def _samples(group: str, own: Config, data: Config) -> Samples:
    parameters = _parameters(_find(group, own))
    shared = {key: data[key] for key in SHARED if key in parameters and key not in own}
    prepared = _with_tuples(group, own | shared)
    with _running(group, own):
        made = instantiate(prepared, _convert_="all")
        x, y = read_dataset(made) if is_dataset(made) else _as_pair(made)
        if y is None:
            raise ValueError("Its items have no labels. Each must be (input, label).")
        y = _folder_names(made, read_labels(y))
        x = _indexable(x)
        if len(x) != len(y):
            raise ValueError(f"It gives {len(x):,} samples, but {len(y):,} labels.")
    return Samples(x, y, numbered(group, range(len(y))))


def _folder_names(dataset: Any, y: np.ndarray) -> np.ndarray:
    """The labels; or for torchvision's `ImageFolder`, the names of the folders that they number.

    Another folder of images has other numbers if it lacks a class.
    """
    dataset = dataset.dataset if isinstance(dataset, DataLoader) else dataset
    if hasattr(dataset, "find_classes") and dataset.target_transform is None:
        names = {number: name for name, number in dataset.class_to_idx.items()}
        return np.array([names[number] for number in y.tolist()])
    return y


def _as_pair(made: Any) -> tuple[Any, Any]:
    if not (isinstance(made, tuple | list) and len(made) == 2):
        raise ValueError(f"It must give a Dataset or (X, y), but gives a {type(made).__name__}.")
    return made[0], made[1]


def _indexable(x: Any) -> Any:
    """`x` as a frame, an array or a tensor, whose rows a mask can pick."""
    if isinstance(x, torch.Tensor):
        return x.detach().cpu()
    if are_images(x):
        return x if isinstance(x, np.ndarray) else read_dataset(_Items(x))[0]
    table = as_table(x)
    return table if isinstance(table, pd.DataFrame | np.ndarray) else densified(table, "X")


class _Items(Dataset[Any]):
    def __init__(self, items: Any) -> None:
        self.items = items

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Any:
        return (self.items[index],)


def _find(group: str, own: Config) -> Any:
    if not own.get(TARGET):
        raise ValueError(f"Name your code, as in {group}.{TARGET}=my_package.MyClass.")
    target = str(own[TARGET])
    if ":" in target:
        dotted = target.replace(":", ".")
        raise ValueError(f"A target is written with dots alone: {group}.{TARGET}={dotted}")
    return imported(f"{group}.{TARGET}", target)


def _parameters(target: Any) -> list[str]:
    """The keywords that a target names. A class may pass the rest on to its parents."""
    functions = [base.__init__ for base in getattr(target, "__mro__", ())] or [target]
    names = []
    for function in filter(inspect.isfunction, functions):
        found = inspect.getfullargspec(function)
        names += found.args + found.kwonlyargs
        if not found.varkw:
            break
    return names


@contextmanager
def _running(group: str, own: Config, seed: int = 0, advice: str = "") -> Iterator[None]:
    """Run the user's code. Whatever it raises becomes one line that names it."""
    failure = f"{group}.{TARGET}={own[TARGET]} failed"
    with blaming(failure, advice), importing_from_here(), repeatably(seed):
        yield
