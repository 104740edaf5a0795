"""Model files and checkpoints of earlier format versions, restated as the current one would hold
them."""

import re
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from softmmp_torch.decisions.decision import Decision
from softmmp_torch.features.encoder import Role
from softmmp_torch.features.layout import Layout
from softmmp_torch.maps.target_encoding import TargetEncoding
from softmmp_torch.states import Tensors, decode_json, encode_json, flatten, group
from softmmp_torch.storage.old_columns import (
    CategoryOfVersion2,
    DateOfVersion3,
    NumberOfVersion3,
    TextOfVersion3,
    TextOfVersion4,
    TextOfVersion5,
)
from softmmp_torch.storage.old_encoders import SquareCropFeatures, encoder_5_to_6

Header = dict[str, Any]

MAPS_OF_VERSION_2 = "plain", "pooled", "mixed", "evidence"
OPTIMIZER_REPR = re.compile(r"(GradientDescent|Adam|CMAES|Hybrid|ReferenceCMAES)\((.+)\)")
RENAMED = {
    ".views.gains": ".views.feature_weights",
    ".views.kinds": ".views.kernels",
    ".views.": ".ensemble.",
    ".mean_slope": ".mean_gradient",
    ".last_slope": ".last_gradient",
    "geometry.gapless": "geometry.never_missing",
}
"""Parts of tensors' names, as they were and as they are."""


def upgrade_model(header: Header, tensors: Tensors, version: int) -> tuple[Header, Tensors]:
    steps = _model_1_to_2, _model_2_to_3, _model_3_to_4, _model_4_to_5, _model_5_to_6
    for step in steps[version - 1 :]:
        header, tensors = step(header, tensors)
    return header, tensors


def _model_1_to_2(header: Header, tensors: Tensors) -> tuple[Header, Tensors]:
    parameters = header["parameters"]
    source = header["fitted"].get("source_") or {}
    width = header["fitted"]["n_features_in_"]
    layout = source.get("layout")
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
    encoder = header["encoder"]
    fitted = header["fitted"]
    if "treatments" in encoder:
        encoder = encoder | {"columns": list(map(_column_2_to_3, encoder["treatments"]))}
    if encoder["kind"] == "pretrained":
        encoder = encoder | {"square_crop": True}
    header = header | {
        "encoder": encoder,
        "map": fitted["structure_"].get("map", "plain"),
        "chain": "familiarity" if "geometry.axes" in tensors else "resemblance",
        "fitted": fitted | {"metric_history_": []},
    }
    tensors = Decision.neutral(len(header["classes"])).state_dict(prefix="decision.") | tensors
    if "geometry.lows" in tensors:
        tensors["geometry.residual_weight"] = torch.tensor(0.0)
        names = "geometry.ignored", "geometry.imputed", "geometry.unmarked"
        tensors |= dict.fromkeys(
            names, torch.zeros_like(tensors["geometry.lows"], dtype=torch.bool)
        )
    if (wrong := tensors.get("validation.wrong")) is not None:
        tensors["validation.copies"] = torch.ones_like(wrong).double() * tensors.pop(
            "validation.repeats", 1
        )
        tensors |= {
            "validation.groups": torch.arange(len(wrong)),
            "validation.fresh": torch.tensor(False),
        }
    return header, _with_target_encodings(tensors)


def _column_2_to_3(treatment: Header) -> Header:
    kind = treatment.get("kind", "number")
    extra = (
        {"by_value": True}
        if kind == "category"
        else {"decimal": "."}
        if treatment.get("grouped")
        else {}
    )
    return treatment | extra | {"kind": kind}


def _model_3_to_4(header: Header, tensors: Tensors) -> tuple[Header, Tensors]:
    if "columns" in (encoder := header["encoder"]):
        encoder = encoder | {"columns": list(map(_column_3_to_4, encoder["columns"]))}
    if header["chain"] == "familiarity":  # Its geometry had the map's scaling.
        tensors = tensors | flatten(group(tensors, "map.scaling"), "geometry.scaling")
        tensors["familiarity.centre_onset"] = torch.tensor(2.5)
    return header | {"encoder": encoder}, _renamed(tensors)


def _column_3_to_4(column: Header) -> Header:
    if column["kind"] in ("number", "date"):
        column = {
            "marks_missing" if name == "gaps" else name: value for name, value in column.items()
        }
    old_kinds: Header = {"number": NumberOfVersion3, "date": DateOfVersion3, "text": TextOfVersion3}
    kind = old_kinds.get(column["kind"])
    is_as_today = column["kind"] == "number" and column.get("decimal") != ","
    return column if kind is None or is_as_today else column | {"kind": kind.NAME}


def _model_4_to_5(header: Header, tensors: Tensors) -> tuple[Header, Tensors]:
    fitted = {"distillation_": None} | header["fitted"]
    fitted["training_rows_"] = 0 if fitted["distillation_"] else _count_training_rows(tensors)
    # Every row passes a full filter, so it takes no batch for one that was trained on.
    tensors = tensors | {
        "seen.bits": torch.tensor([255], dtype=torch.uint8),
        "seen.recurrence": torch.zeros(()),
    }
    if "geometry.exemplars" in tensors:
        tensors["geometry.prototypes"] = tensors.pop("geometry.exemplars")
        tensors["geometry.roles"] = _roles_of_masks(group(tensors, "geometry"))
        tensors["familiarity.novelty_scales"] = torch.zeros(3, 0)
    if (landmarks := tensors.get("map.ensemble.landmarks")) is not None:  # All members shared them.
        tensors["map.ensemble.landmarks"] = landmarks.expand(
            len(tensors["map.ensemble.kernels"]), -1, -1
        )
    return header | {"fitted": fitted, "encoder": _encoder_4_to_5(header["encoder"])}, tensors


def _roles_of_masks(geometry: Tensors) -> Tensor:
    roles = torch.full_like(geometry["ignored"], Role.EMBEDDING, dtype=torch.uint8)
    masks = {"ignored": Role.AUXILIARY, "imputed": Role.MARKED, "unmarked": Role.VALUE}
    for name, role in masks.items():
        roles[geometry[name]] = role
    return roles


def _encoder_4_to_5(encoder: Header) -> Header:
    """Version 4 marked the ways of version 2 by flags. They are kinds of their own now."""
    if encoder.get("square_crop"):
        return encoder | {"kind": SquareCropFeatures.KIND}
    if "columns" not in encoder:
        return encoder
    columns = list(map(dict, encoder["columns"]))
    for column in columns:
        if column["kind"] == "category" and column.pop("by_value", False):
            column["kind"] = CategoryOfVersion2.NAME
        if column["kind"] == "text":
            column["kind"] = TextOfVersion4.NAME
    return encoder | {"columns": columns}


def _count_training_rows(tensors: Tensors) -> int:
    """The more numerous of the rows among familiarity's exemplars and among the kernel's landmarks.

    A small set of images has distorted copies among its landmarks. The file does not say how many
    samples there were, but there were no fewer than it has held out, or than its drift reference is
    worth.
    """
    exemplars = (
        len(tensors["geometry.exemplars"].unique(dim=0)) if "geometry.exemplars" in tensors else 0
    )
    samples = max(
        len(tensors.get("validation.wrong", ())), round(float(tensors.get("drift.size", 0)))
    )
    return max(exemplars, min(samples, len(tensors.get("map.ensemble.landmarks", ()))))


def _model_5_to_6(header: Header, tensors: Tensors) -> tuple[Header, Tensors]:
    fitted = header["fitted"] | {"recoverable_rows_": header["fitted"]["training_rows_"]}
    tensors = tensors | {"familiarity.span_onset": torch.tensor(3.0)}
    encoder = encoder_5_to_6(_columns_5_to_6(header["encoder"]))
    return header | {"fitted": fitted, "encoder": encoder}, tensors


def _columns_5_to_6(encoder: Header) -> Header:
    if "columns" not in encoder:
        return encoder
    old_text = {"kind": TextOfVersion5.NAME}
    columns = [each | old_text if each["kind"] == "text" else each for each in encoder["columns"]]
    return encoder | {"columns": columns}


def upgrade_checkpoint(checkpoint: Mapping[str, Tensor]) -> Tensors:
    """From version 3 on, a checkpoint holds its `first_version`. An earlier one is told by its
    tensors."""
    began_in_1 = {"projection.matrix", "began_in_version_1"} & checkpoint.keys()
    tensors = {"first_version": torch.tensor(1 if began_in_1 else 2), "settings": encode_json({})}
    tensors |= {"secret": torch.tensor(0)} | dict(checkpoint)
    tensors["settings"] = encode_json(_with_single_options(decode_json(tensors["settings"])))
    if "projection.matrix" in tensors:
        tensors |= _map_1_to_2(checkpoint, "maps.0") | {"map_kind": torch.tensor(0)}
    if "map_kind" in tensors:
        tensors["map"] = encode_json(MAPS_OF_VERSION_2[int(tensors["map_kind"])])
    if "history" in tensors and "spent" not in tensors:
        tensors["spent"] = tensors["history"].new_zeros(len(tensors["history"]), 2)
    for old, new in ("evidence", "cross_fitted"), ("labels", "data.labels"):
        if old in tensors:
            tensors[new] = tensors.pop(old)
    if "version" not in tensors:
        tensors = _checkpoint_5_to_6(tensors)
    tensors = _renamed(_with_target_encodings(tensors))
    if (landmarks := tensors.get("maps.0.ensemble.landmarks")) is not None and landmarks.ndim == 2:
        # The ensembles will be fitted again.
        tensors["history"] = _without_last_errors(tensors["history"])
    return tensors


def _checkpoint_5_to_6(tensors: Tensors) -> Tensors:
    """Version 6 finds other duplicates, adds other noise and widens the columns' ranges.

    The fingerprints that those enter can no longer be compared.
    """
    outdated = "data.units", "data.scaled", "data.features", "split.is_series"
    tensors = {name: tensor for name, tensor in tensors.items() if name not in outdated}
    if "map_step" in tensors:  # Its network gave no probabilities, so the training begins again.
        of_network = "learner.", "moments."
        tensors = {name: t for name, t in tensors.items() if not name.startswith(of_network)}
        tensors["map_step"] = torch.tensor(0)
    if "split.left_out" in tensors:
        tensors["split.is_interpolated"] = torch.zeros_like(tensors["split.left_out"])
    if "encoder" in tensors:
        tensors["encoder"] = encode_json(_columns_5_to_6(decode_json(tensors["encoder"])))
    if "history" in tensors and tensors["first_version"] == 5:
        tensors["history"] = _without_last_errors(tensors["history"])
    return tensors


def _without_last_errors(history: Tensor) -> Tensor:
    """Forget what the last validation step found, where repeating it will find something else."""
    history = history.clone()
    history[-1, 1:] = torch.nan
    return history


def upgrade_facts(facts: dict[str, str], header: Header) -> dict[str, str]:
    """A run's facts, with those that versions 1 to 3 had in the file's header.

    Version 4 had a digest of the data. Its second half, if it has one, is that of a stream's files.
    """
    facts = facts | header.get("settings", {})
    of_stream = facts.pop("data", "")[64:]
    return _with_single_options(facts | {"stream": of_stream} if of_stream else facts)


def _with_single_options(facts: dict[str, str]) -> dict[str, str]:
    """Up to version 4, one fact had all the settings of one of our optimizers, as its `repr`.

    The hybrid's default shift and its pace have changed since, so a fit may go on with the new
    ones.
    """
    whole = OPTIMIZER_REPR.fullmatch(facts.get("optimizer_options", ""))
    if not whole:
        return facts
    options = dict(option.replace("'", "").split("=") for option in whole[2].split(", "))
    facts = {name: value for name, value in facts.items() if name != "optimizer_options"}
    if options.get("shift") == "adam":
        del options["shift"]
        facts.pop("check_every", None)
    return facts | {f"optimizer_options.{name}": value for name, value in options.items()}


def complete_state(saved: Tensors, fresh: Tensors) -> Tensors:
    """An optimizer's saved state, with the constants and the hybrid's parts that it lacks."""
    added = ".rates.", ".shift.", ".detour", ".selected_step"
    return {name: t for name, t in fresh.items() if any(part in name for part in added)} | saved


def _map_1_to_2(tensors: Mapping[str, Tensor], prefix: str) -> Tensors:
    return {
        f"{prefix}.scaling.middles": tensors["projection.middles"],
        f"{prefix}.scaling.widths": tensors["projection.widths"],
        f"{prefix}.scaling.fills": torch.zeros_like(tensors["projection.middles"]).float(),
        f"{prefix}.projection.matrix": tensors["projection.matrix"],
        f"{prefix}.projection.shift": tensors["projection.shift"],
    }


def _with_target_encodings(tensors: Tensors) -> Tensors:
    for name in [name for name in tensors if name.endswith("scaling.middles")]:
        tensors = (
            TargetEncoding.none().state_dict(prefix=name.replace("middles", "targets.")) | tensors
        )
    return tensors


def _renamed(tensors: Tensors) -> Tensors:
    for old, new in RENAMED.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    return tensors
