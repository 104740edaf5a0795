"""A run's settings, as a plain dict: from them to a classifier, and to and from `config.yaml`."""

import pkgutil
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import yaml

from softmmp_torch.checks import check_choice, check_number
from softmmp_torch.features.registry import ENCODERS
from softmmp_torch.files import replacing
from softmmp_torch.loading import CLASSIFIERS
from softmmp_torch.optim.choice import OPTIMIZERS
from softmmp_torch.runs.folders import CONFIG_NAME, LOCK_NAME
from softmmp_torch.runs.signatures import BUDGETS, defaults_of
from softmmp_torch.training.estimator import Classifier

Config = dict[str, Any]


def build_classifier(config: Config) -> Classifier:
    """The unfitted classifier that `config` describes, with its settings checked."""
    check_number("checkpoint_seconds", config["checkpoint_seconds"], least=0)
    check_number("seed", config["seed"], whole=True, least=0, most=2**32)
    check_number("data.test_fraction", config["data"]["test_fraction"], least=0, most=0.5)
    check_number("data.per_class", config["data"]["per_class"], whole=True, least=1, words=[None])
    check_number("data.max_rows", config["data"].get("max_rows"), whole=True, least=100, words=[None])
    check_choice("features", config["features"]["name"], ("gradient", "raw", "pretrained"))
    check_choice("model", config["model"]["name"], CLASSIFIERS)

    optimizer, options = _optimizer(config)
    model = CLASSIFIERS[config["model"]["name"]](
        optimizer=optimizer,
        optimizer_options=options or None,
        device=config["device"],
        random_state=config["seed"],
    )
    if foreign := sorted(_settings(config["model"]).keys() - model.get_params().keys()):
        raise ValueError(
            f"model={model.KIND} has no setting {foreign[0]!r}. If an experiment set it, that is for the "
            "other model: ECOC's are optimizer_study_ecoc and paper_ecoc."
        )
    model.set_params(**_settings(config["model"]))
    if isinstance(model.metric, str) and ":" in model.metric:  # The user's own, as module:function.
        model.set_params(metric=_imported("model.metric", model.metric))
    model.set_params(**{name: config[name] for name in BUDGETS if config.get(name) is not None})
    model.set_params(
        features=ENCODERS[config["features"]["name"]]().set_params(**_settings(config["features"]))
    )
    model.check_settings()
    return model


def resolve(config: Config) -> Config:
    """`config` with every default filled in, so that it describes the run in any later release."""
    model = build_classifier(config)
    resolved = {name: value for name, value in config.items() if name != "preset"}
    resolved["max_iter"] = model.iterations()
    if not isinstance(model.optimizer, str):
        usual = {
            name: v for name, v in defaults_of(model.optimizer).items() if isinstance(v, int | float | str)
        }
        name = "torch" if issubclass(model.optimizer, torch.optim.Optimizer) else "custom"
        resolved["optimizer"] = {"name": name, "_target_": config["optimizer"]["_target_"]}
        resolved["optimizer"] |= usual | dict(model.optimizer_options or {})
    elif model.has_optimizer:
        resolved["optimizer"] = {"name": model.optimizer} | asdict(model.make_optimizer())  # type: ignore[call-overload]
    return resolved


def write_config(folder: Path, config: Config) -> None:
    with replacing(folder / CONFIG_NAME, "w", encoding="utf-8") as file:
        yaml.safe_dump(config, file, sort_keys=False, allow_unicode=True)


def read_config(folder: Path) -> Config:
    """Read as plain YAML: nothing in it is interpolated or instantiated."""
    path = folder / CONFIG_NAME
    if not path.is_file():
        hint = " Name one of the runs in it." if any(folder.glob(f"*/{CONFIG_NAME}")) else ""
        if (folder / LOCK_NAME).exists() and not hint:
            hint = " Its run ended before it had begun: give the same train command again."
        raise ValueError(f"{folder} is not a run folder: it has no {CONFIG_NAME}.{hint}")
    try:
        config = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError:
        config = None
    if not isinstance(config, dict) or not {"data", "model", "optimizer", "seed"} <= config.keys():
        raise ValueError(f"{path} is not the config of a softmmp run.")
    return config


def dotted(config: Config, prefix: str = "") -> dict[str, Any]:
    """The settings by the names that override them, such as `optimizer` and `optimizer.sigma`."""
    flat: Config = {}
    for name, value in config.items():
        if isinstance(value, dict) and name != "costs":
            flat |= dotted(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}".removesuffix(".name")] = value
    return flat


def _optimizer(config: Config) -> tuple[Any, Config]:
    """Its name or its class, and its options: an experiment's preset, with the user's own on top."""
    name, preset = config["optimizer"]["name"], config.get("preset") or {}
    own = {key: value for key, value in _settings(config["optimizer"]).items() if value is not None}
    known = {key for optimizer in OPTIMIZERS.values() for key in defaults_of(optimizer)}
    for key in preset:
        check_choice("Each key of preset", key, [*sorted(known), *OPTIMIZERS])
    if target := own.pop("_target_", None):
        if not isinstance(found := _imported("optimizer._target_", str(target)), type):
            raise ValueError(f"optimizer._target_ must name a class, and {target} is none.")
        return found, own
    check_choice("optimizer", name, OPTIMIZERS)
    shared = {key: value for key, value in preset.items() if key in defaults_of(OPTIMIZERS[name])}
    return name, shared | preset.get(name, {}) | own


def _imported(setting: str, target: str) -> Any:
    """From an installed module, or from one in the current folder. Nothing is called."""
    sys.path.append(here := str(Path.cwd()))
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"{setting}={target} cannot be imported: {error}.") from None
    finally:
        sys.path.remove(here)


def _settings(group: Config) -> Config:
    return {name: value for name, value in group.items() if name != "name"}
