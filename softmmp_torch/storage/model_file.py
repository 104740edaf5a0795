"""The model file. docs/files.md has the format. Nothing in a file is ever run, imported or
interpolated."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch.utils._pytree import tree_map

from softmmp_torch.data.seen_rows import SeenRows
from softmmp_torch.decisions.chain import Chain, Network
from softmmp_torch.decisions.decision import Decision
from softmmp_torch.decisions.drift import DriftReference
from softmmp_torch.decisions.familiarity import Geometry
from softmmp_torch.features import ENCODERS, restore_encoder
from softmmp_torch.features.images.pretrained import PretrainedFeatures
from softmmp_torch.maps.base import Map
from softmmp_torch.optim.choice import describe
from softmmp_torch.states import Tensors, flatten, group
from softmmp_torch.storage import migrations
from softmmp_torch.storage.archive import read_archive, with_tensors, without_tensors, write_archive
from softmmp_torch.storage.folders import HISTORY_NAME
from softmmp_torch.storage.migrations import Header
from softmmp_torch.storage.old_chains import ResemblanceChain, restore_familiarity, restore_held_out
from softmmp_torch.storage.old_encoders import OLD_ENCODERS
from softmmp_torch.storage.old_maps import restore_map

MODEL_NAME = "model.safetensors"
PLAIN_ATTRIBUTES = (
    "n_features_in_",
    "structure_",
    "n_iter_",
    "best_iteration_",
    "history_",
    "metric_history_",
    "distillation_",
)


def save_model(model: Any, path: Path) -> None:
    parameters = model.get_params(deep=False) | {"device": "auto"}
    parameters["features"] = _plain_features(model.features)
    parameters.pop("module", None)  # It is code.
    parameters["optimizer"] = describe(model.optimizer)  # One of the user's own becomes mere text.
    parameters["optimizer_options"] = tree_map(_plain_option, model.optimizer_options)
    if callable(model.metric):
        parameters["metric"] = (
            f"function {getattr(model.metric, '__name__', type(model.metric).__name__)}"
        )
    for name in "class_weight", "costs":
        parameters[name] = _with_text_keys(parameters[name])
    if isinstance(parameters["random_state"], np.random.RandomState):
        parameters["random_state"] = None
    tensors = model.chain_.state_dict() | flatten(model.validation_, "validation")
    tensors |= flatten(model.seen_rows_, "seen")
    header = {
        "classifier": model.KIND,
        "parameters": parameters,
        "encoder": without_tensors(model.encoder_.to_plain(), tensors),
        "chain": model.chain_.NAME,
        "map": model.chain_.map.NAME,
        "network": model.chain_.network.settings(),
        "classes": _plain_classes(model.classes_),
        "classes_dtype": model.classes_.dtype.str,
        "fitted": {name: getattr(model, name) for name in PLAIN_ATTRIBUTES},
    }
    if model.recoverable_rows_:
        header["fitted"]["recoverable_rows_"] = model.recoverable_rows_
    if model.drift_reference_:
        tensors |= model.drift_reference_.state_dict(prefix="drift.")
    write_archive(path, "model", header, tensors)


def model_file(path: Path) -> Path:
    """`path`; or if it is a run folder, the model file in it."""
    if not path.is_dir():
        return path
    if not (path / MODEL_NAME).exists():
        raise FileNotFoundError(
            f"{path} has no {MODEL_NAME}. Name one run's folder; "
            "`softmmp train --resume` finishes a run that was interrupted."
        )
    return path / MODEL_NAME


def read_history(folder: Path) -> pd.DataFrame:
    """Read a run's curves, from its history.csv or else from its model, with nothing spent."""
    if (folder / HISTORY_NAME).exists():
        return pd.read_csv(folder / HISTORY_NAME)
    rows = read_archive(folder / MODEL_NAME, "model").header["fitted"]["history_"]
    return pd.DataFrame(rows).assign(evaluations=np.nan, seconds=np.nan)


def load_model(
    path: Path, classifiers: Mapping[str, Any], own_encoder: Any, encoders: dict[str, Any]
) -> Any:
    """Read a model file, or the one in a run folder, as one of `classifiers`.

    `encoders` are the kinds that those classifiers bring, besides the usual ones.
    """
    path = model_file(path)
    header, tensors, version = read_archive(path, "model")

    try:
        header, tensors = migrations.upgrade_model(header, tensors, version)
        model = _restore_estimator(header, tensors, classifiers, own_encoder, encoders)
        _restore_records(model, header, tensors)
        map = restore_map(header["map"], group(tensors, "map"))
        family = type(model)().family()  # The model's own optimizer may be only a name by now.
        network = family.load_network(group(tensors, "network"), header["network"])
        model.chain_ = _restore_chain(header["chain"], map, network, tensors)
    except (KeyError, TypeError, RuntimeError) as error:
        raise ValueError(f"{path} does not hold a whole softmmp model ({error}).") from error
    return model


def _restore_estimator(
    header: Header,
    tensors: Tensors,
    classifiers: Mapping[str, Any],
    own_encoder: Any,
    encoders: dict[str, Any],
) -> Any:
    """The classifier with its settings and its fitted encoder."""
    features: Any = own_encoder
    if named := header["parameters"]["features"]:
        features = ENCODERS[named["kind"]](**named["parameters"])
    model = classifiers[header["classifier"]](**header["parameters"] | {"features": features})
    fitted = with_tensors(header["encoder"], tensors)
    model.encoder_ = restore_encoder(fitted, own_encoder, ENCODERS | OLD_ENCODERS | encoders)
    if isinstance(features, PretrainedFeatures) and features.backbone is None:
        features.backbone = model.encoder_.backbone  # The user's module, which no file holds.
    return model


def _restore_records(model: Any, header: Header, tensors: Tensors) -> None:
    """Set the fitted attributes besides the encoder and the chain."""
    vars(model).update({name: header["fitted"][name] for name in PLAIN_ATTRIBUTES})
    if rows := header["fitted"].get("recoverable_rows_"):
        model.recoverable_rows_ = rows
    model.classes_ = np.array(header["classes"], dtype=header["classes_dtype"])
    model.seen_rows_ = SeenRows(**group(tensors, "seen"))
    held_out = group(tensors, "validation")
    model.validation_ = restore_held_out(held_out) if held_out else None
    drift = group(tensors, "drift")
    model.drift_reference_ = DriftReference(**drift) if drift else None


def _restore_chain(name: str, map: Map, network: Network, tensors: Tensors) -> Chain:
    decision = Decision.from_state_dict(group(tensors, "decision"))
    if name == ResemblanceChain.NAME:
        return ResemblanceChain(map, network, decision)
    chain = Chain(map, network, decision)
    of_map = map.scaling.state_dict(prefix="scaling.")
    chain.geometry = Geometry.from_state_dict(of_map | group(tensors, "geometry"))
    if "geometry.scaling.middles" not in tensors:  # A small model holds one scaling.
        chain.geometry.borrow_scaling(map.scaling)
    chain.familiarity = restore_familiarity(group(tensors, "familiarity"))
    return chain


def _plain_option(value: Any) -> Any:
    """Return an optimizer's option for JSON. An object of the user's becomes mere text."""
    is_plain = isinstance(value, str | int | float | Mapping | None) or hasattr(value, "tolist")
    return value if is_plain else describe(value)


def _plain_classes(classes: np.ndarray) -> np.ndarray:
    """The labels as JSON takes them: dates and durations become counts of their type's unit."""
    return classes.astype(np.int64) if classes.dtype.kind in "mM" else classes


def _with_text_keys(value: Any) -> Any:
    """The mapping with text for its keys, as JSON takes no NumPy label for one."""
    return (
        {str(k): _with_text_keys(v) for k, v in value.items()}
        if isinstance(value, Mapping)
        else value
    )


def _plain_features(features: Any) -> dict[str, Any] | None:
    """The constructor's argument, where it is one of our encoders."""
    if type(features) not in ENCODERS.values():
        return None
    return {"kind": features.KIND, "parameters": features.plain_parameters()}
