"""The model file: tensors and one JSON header in a safetensors container. docs/files.md has the format.

Nothing in a file is ever run, imported or interpolated.
"""

import hashlib
import json
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from softmmp_torch.features.gradient import GradientFeatures
from softmmp_torch.features.projection import Projection
from softmmp_torch.files import replacing
from softmmp_torch.learning.validation import Validation
from softmmp_torch.optim.base import flatten, group

FORMAT_VERSION = 1
MODEL_NAME = "model.safetensors"
PLAIN_ATTRIBUTES = ("n_features_in_", "structure_", "n_iter_", "best_iteration_", "history_", "source_")


def write_archive(path: Path, kind: str, header: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """Write a model or a checkpoint, atomically and with every tensor on the CPU."""
    owned = {name: t.to("cpu", copy=True).contiguous() for name, t in tensors.items()}
    content = json.dumps(header, default=_to_plain)
    envelope = {"kind": kind, "version": FORMAT_VERSION, "sha256": _digest(content, owned)}
    metadata = {"softmmp": json.dumps(envelope | {"content": content})}
    with replacing(path) as file:
        file.write(safetensors.torch.save(owned, metadata))


def read_archive(path: Path, kind: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Undo `write_archive`, or say what is wrong with the file."""
    path.open("rb").close()  # The system's own message for a missing or forbidden file.
    try:
        with safetensors.safe_open(path, "pt") as file:
            envelope = json.loads((file.metadata() or {})["softmmp"])
            if envelope["kind"] != kind:
                raise KeyError(kind)
            if envelope["version"] > FORMAT_VERSION:
                raise ValueError(
                    f"{path} has format version {envelope['version']}, and this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade softmmp-torch."
                )
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        intact = envelope["sha256"] == _digest(envelope["content"], tensors)
    except safetensors.SafetensorError:
        raise ValueError(f"{path} is cut short, or is not a softmmp {kind} file.") from None
    except (KeyError, TypeError, json.JSONDecodeError):
        raise ValueError(f"{path} is a safetensors file, but not a softmmp {kind}.") from None
    if not intact:
        raise ValueError(f"{path} is damaged: its contents do not match its checksum.")
    return json.loads(envelope["content"]), tensors


def save_model(model: Any, path: str | PathLike[str]) -> None:
    parameters = model.get_params(deep=False) | {"device": "auto"}
    if isinstance(parameters["random_state"], np.random.RandomState):
        parameters["random_state"] = None
    header = {
        "classifier": model.KIND,
        "parameters": parameters,
        "features": model.features_,
        "classes": model.classes_,
        "classes_dtype": model.classes_.dtype.str,
        "columns": getattr(model, "feature_names_in_", None),
        "fitted": {name: getattr(model, name) for name in PLAIN_ATTRIBUTES if hasattr(model, name)},
    }
    tensors = model.network_.state_dict(prefix="network.")
    tensors |= flatten(model.projection_, "projection") | flatten(model.validation_, "validation")
    write_archive(Path(path), "model", header, tensors)


def load_model(path: Path, classifiers: Mapping[str, Any]) -> Any:
    """Read a model file, or the one in a run folder, as one of `classifiers`."""
    if path.is_dir():
        if not (path / MODEL_NAME).exists():
            raise FileNotFoundError(
                f"{path} has no {MODEL_NAME}. Name one run's folder; `softmmp train --resume` finishes "
                "a run that was interrupted."
            )
        path /= MODEL_NAME
    header, tensors = read_archive(path, "model")

    try:
        parameters = header["parameters"] | {"features": _features(header["parameters"]["features"])}
        model = classifiers[header["classifier"]](**parameters)
        vars(model).update({k: v for k, v in header["fitted"].items() if k in PLAIN_ATTRIBUTES})
        model.features_ = _features(header["features"])
        model.classes_ = np.array(header["classes"], dtype=header["classes_dtype"])
        if header["columns"] is not None:
            model.feature_names_in_ = np.array(header["columns"], dtype=object)
        model.projection_ = Projection(**group(tensors, "projection"))
        model.validation_ = (
            Validation(**group(tensors, "validation")) if group(tensors, "validation") else None
        )
        model.network_ = model._make_network(group(tensors, "network"))
    except (KeyError, TypeError, RuntimeError) as error:
        raise ValueError(f"{path} does not hold a whole softmmp model ({error}).") from None
    return model


def _features(parameters: dict[str, Any] | None) -> GradientFeatures | None:
    return None if parameters is None else GradientFeatures(**parameters)


def _to_plain(value: Any) -> Any:
    if isinstance(value, GradientFeatures):
        return value.get_params() | {"device": "auto"}
    return dict(value) if isinstance(value, Mapping) else value.tolist()


def _digest(content: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(content.encode())
    for name in sorted(tensors):
        digest.update(tensors[name].flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
