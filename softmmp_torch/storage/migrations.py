"""Model files and checkpoints of earlier format versions, restated as the current one would hold them."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from softmmp_torch.data.folds import hold_out
from softmmp_torch.decisions.decision import Decision
from softmmp_torch.devices import seeded
from softmmp_torch.features.encoder import Encoder
from softmmp_torch.features.images.gradient import GradientFeatures
from softmmp_torch.features.images.pretrained import PretrainedFeatures
from softmmp_torch.features.layout import Layout
from softmmp_torch.features.tables.encoder import TableEncoder
from softmmp_torch.maps.target_encoding import TargetEncoding
from softmmp_torch.states import encode_json
from softmmp_torch.storage.archive import FORMAT_VERSION, read_archive
from softmmp_torch.storage.old_columns import kind_in_version_1, kind_in_version_2

Header = dict[str, Any]
Tensors = dict[str, Tensor]

MAPS_OF_VERSION_2 = "plain", "pooled", "mixed", "evidence"
READING_OF_VERSION_2 = {"diverse_test": False}
READING_OF_VERSION_1 = READING_OF_VERSION_2 | {
    "transpose_emnist": False,
    "typed_labels": False,
    "check_totals": False,
    "drop_index": False,
    "image_suffixes": [".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".gif", ".webp", ".pgm", ".pbm"],
    "split_by_groups": False,
}


def upgrade_model(header: Header, tensors: Tensors, version: int) -> tuple[Header, Tensors]:
    for step in (_model_1_to_2, _model_2_to_3)[version - 1 :]:
        header, tensors = step(header, tensors)
    return header, tensors


def _model_1_to_2(header: Header, tensors: Tensors) -> tuple[Header, Tensors]:
    parameters, source = header["parameters"], header["fitted"].get("source_") or {}
    width, layout = header["fitted"]["n_features_in_"], source.get("layout")
    encoder: Header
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
    return header, tensors | _map_1_to_2(tensors, "map") | {"decision.calibration": calibration}


def _model_2_to_3(header: Header, tensors: Tensors) -> tuple[Header, Tensors]:
    encoder, fitted = header["encoder"], header["fitted"]
    if "treatments" in encoder:
        encoder = encoder | {"columns": list(map(_column_2_to_3, encoder["treatments"]))}
    if encoder["kind"] == "pretrained":
        encoder = encoder | {"square_crop": True}
    reading = {"transpose_emnist": False} if encoder["version"] == 1 else {}
    header = header | {
        "encoder": encoder,
        "map": fitted["structure_"].get("map", "plain"),
        "chain": "familiarity" if "geometry.axes" in tensors else "resemblance",
        "fitted": fitted | {"read_options_": reading, "metric_history_": []},
    }
    tensors = Decision.neutral(len(header["classes"])).state_dict(prefix="decision.") | tensors
    if "geometry.lows" in tensors:
        tensors["geometry.residual_weight"] = torch.tensor(0.0)
        names = "geometry.ignored", "geometry.imputed", "geometry.unmarked"
        tensors |= dict.fromkeys(names, torch.zeros_like(tensors["geometry.lows"], dtype=torch.bool))
    if (wrong := tensors.get("validation.wrong")) is not None:
        tensors["validation.copies"] = torch.ones_like(wrong).double() * tensors.pop("validation.repeats", 1)
        tensors |= {"validation.groups": torch.arange(len(wrong)), "validation.fresh": torch.tensor(False)}
    return header, _maps_2_to_3(tensors)


def _column_2_to_3(treatment: Header) -> Header:
    kind = treatment.get("kind", "number")
    extra = {"by_value": True} if kind == "category" else {"decimal": "."} if treatment.get("grouped") else {}
    return treatment | extra | {"kind": kind}


def first_version(checkpoint: Mapping[str, Tensor] | None) -> int:
    """The format version that a fit began in. Its data must still be read and encoded as it was then."""
    if checkpoint is None or "first_version" in checkpoint:
        return FORMAT_VERSION if checkpoint is None else int(checkpoint["first_version"])
    return 1 if {"projection.matrix", "began_in_version_1"} & checkpoint.keys() else 2


def provenance(checkpoint: Mapping[str, Tensor] | None) -> Tensors:
    """What every checkpoint of a fit must hold for this module, given the one that it resumed from."""
    return {"first_version": torch.tensor(first_version(checkpoint))}


def read_options(checkpoint: Mapping[str, Tensor] | None) -> dict[str, Any]:
    by_version: dict[int, dict[str, Any]] = {1: READING_OF_VERSION_1, 2: READING_OF_VERSION_2}
    return dict(by_version.get(first_version(checkpoint), {}))


def model_read_options(checkpoint: Mapping[str, Tensor] | None) -> dict[str, Any]:
    """Those of `read_options` that also hold for the files that the model predicts."""
    return {name: value for name, value in read_options(checkpoint).items() if name == "transpose_emnist"}


def read_checkpoint(path: Path) -> tuple[Header, Tensors]:
    header, tensors, version = read_archive(path, "checkpoint")
    if version == 2:  # It digested tables in another way. `fit` checks the data by the sketch in the tensors.
        header.pop("data", None)
    return header, tensors


def adapt_encoder(encoder: Encoder, checkpoint: Mapping[str, Tensor] | None) -> Encoder:
    """Set an unfitted encoder up to give the features that the checkpoint's fit began with."""
    if first_version(checkpoint) == 1 and isinstance(encoder, GradientFeatures):
        encoder.set_params(clean_paper=False)
    if first_version(checkpoint) < FORMAT_VERSION and isinstance(encoder, TableEncoder):
        encoder.choose_kind = kind_in_version_1 if first_version(checkpoint) == 1 else kind_in_version_2
    if first_version(checkpoint) < FORMAT_VERSION and isinstance(encoder, PretrainedFeatures):
        encoder.square_crop = True
    return encoder


def upgrade_checkpoint(checkpoint: Mapping[str, Tensor], labels: Tensor, fraction: float) -> Tensors:
    tensors = dict(checkpoint)
    if "held_out_by" not in tensors:  # Version 1 did not keep its folds, and they shared one projection.
        wanted = int(fraction > 0) and min(int(1 / fraction), int(-(-2000 // (fraction * len(labels)))))
        held_out_by = hold_out(labels, fraction, wanted, seeded(int(tensors["seed"]), "folds"))
        tensors |= {"held_out_by": held_out_by, "map_kind": torch.tensor(0)}
        for fold in range(1 + max(0, int(held_out_by.max()))):
            tensors |= _map_1_to_2(checkpoint, f"maps.{fold}")
    if "map_kind" in tensors:
        tensors["map"] = encode_json(MAPS_OF_VERSION_2[int(tensors.pop("map_kind"))])
        if "evidence" in tensors:
            tensors["cross_fitted"] = tensors.pop("evidence")
    return _maps_2_to_3(tensors)


def _map_1_to_2(tensors: Mapping[str, Tensor], prefix: str) -> Tensors:
    return {
        f"{prefix}.scaling.middles": tensors["projection.middles"],
        f"{prefix}.scaling.widths": tensors["projection.widths"],
        f"{prefix}.scaling.fills": torch.zeros_like(tensors["projection.middles"]).float(),
        f"{prefix}.projection.matrix": tensors["projection.matrix"],
        f"{prefix}.projection.shift": tensors["projection.shift"],
    }


def _maps_2_to_3(tensors: Tensors) -> Tensors:
    def renamed(name: str) -> str:
        name = name.replace(".views.gains", ".views.feature_weights").replace(
            ".views.kinds", ".views.kernels"
        )
        return name.replace(".views.", ".ensemble.")

    upgraded = {renamed(name): tensor for name, tensor in tensors.items()}
    for name in filter(lambda name: name.endswith("scaling.middles"), tensors):
        upgraded = TargetEncoding.none().state_dict(prefix=name.replace("middles", "targets.")) | upgraded
    return upgraded
