"""Model files and checkpoints of format version 1, restated as version 2 would hold them."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from softmmp_torch.devices import seeded
from softmmp_torch.features.encoder import Encoder
from softmmp_torch.features.images.gradient import GradientFeatures
from softmmp_torch.features.registry import choose_encoder
from softmmp_torch.features.tables.encoder import TableEncoder
from softmmp_torch.features.tables.layout import Layout
from softmmp_torch.training.folds import assign_folds
from softmmp_torch.training.setup import OTHER_DATA

MARK = {"began_in_version_1": torch.tensor(True, device="cpu")}
"""In the later checkpoints of such a fit, whose data must still be read as it was."""


def upgrade_model(
    header: dict[str, Any], tensors: dict[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Such a model has no geometry, and so keeps its network's confidence."""
    parameters, source = header["parameters"], header["fitted"].get("source_") or {}
    width = header["fitted"]["n_features_in_"]
    layout = source.get("layout")
    encoder: dict[str, Any]
    if header["features"]:
        encoder = {"kind": "gradient", "parameters": header["features"] | {"clean_paper": False}}
    elif source.get("pixels"):
        encoder = {"kind": "raw", "parameters": {}, "shape": source["pixels"]}
    else:
        encoder = {"kind": "table", "parameters": {}, "treatments": [{}] * width}
        layout = layout or asdict(Layout(list(range(width)), header["columns"]))
    features = parameters["features"] and {"kind": "gradient", "parameters": parameters["features"]}
    network = {}
    if header["classifier"] == "ecoc":
        network = {"decoding": parameters["decoding"], "hard": parameters["network"] == "madaline"}
    header = header | {
        "parameters": parameters | {"features": features, "map": "plain"},
        "encoder": encoder | {"layout": layout, "version": 1},
        "network": network,
    }
    calibration = tensors.get("validation.calibration", torch.ones(2))
    return header, tensors | _map(tensors, "map") | {"decision.calibration": calibration}


def is_checkpoint(checkpoint: Mapping[str, Tensor]) -> bool:
    """Whether the fit began in version 1."""
    return "projection.matrix" in checkpoint or MARK.keys() <= checkpoint.keys()


def encoder_for(features: Any, X: Any) -> Encoder:
    """Version 1 took every column for a number, and put no encoder but its own on images."""
    if isinstance(features, GradientFeatures):
        features = GradientFeatures(**features.get_params())
    encoder = choose_encoder(features, X)
    if isinstance(encoder, TableEncoder):
        encoder.set_params(numeric=list(range(np.shape(X)[1])))
    elif isinstance(encoder, GradientFeatures):
        encoder.set_params(clean_paper=False)
    encoder.version_ = 1
    return encoder


def upgrade_checkpoint(
    checkpoint: Mapping[str, Tensor], labels: Tensor, fraction: float
) -> dict[str, Tensor]:
    """Its folds were dealt without regard to duplicates, and shared one projection."""
    if "held_out_by" in checkpoint:
        return dict(checkpoint)
    held_out_by = assign_folds(labels, fraction, seeded(int(checkpoint["seed"]), "folds"))
    upgraded = dict(checkpoint) | {"held_out_by": held_out_by, "map_kind": torch.tensor(0)}
    for fold in range(1 + max(0, int(held_out_by.max()))):
        upgraded |= _map(checkpoint, f"maps.{fold}")
    return upgraded


def check_same_data(checkpoint: Mapping[str, Tensor], scalars: Mapping[str, float]) -> None:
    """It holds no sketch of its data. But on the same data, its iterate must err as it did."""
    if abs(float(checkpoint["history"][-1, 2]) - scalars["error/train"]) > 0.02:
        raise ValueError(OTHER_DATA)


def _map(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {
        f"{prefix}.scaling.middles": tensors["projection.middles"],
        f"{prefix}.scaling.widths": tensors["projection.widths"],
        f"{prefix}.scaling.fills": torch.zeros_like(tensors["projection.middles"]).float(),
        f"{prefix}.projection.matrix": tensors["projection.matrix"],
        f"{prefix}.projection.shift": tensors["projection.shift"],
    }
