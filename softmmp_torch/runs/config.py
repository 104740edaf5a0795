"""A run's settings, as a plain dict: from them to a classifier, and to and from `config.yaml`."""

import inspect
import re
from collections.abc import Collection
from dataclasses import asdict
from typing import Any

import torch
from hydra.core.config_store import ConfigStore

from softmmp_torch.checks import check_choice, check_number
from softmmp_torch.custom.classifier import CustomClassifier
from softmmp_torch.estimator.classifier import Classifier
from softmmp_torch.features import ENCODERS
from softmmp_torch.loading import CLASSIFIERS
from softmmp_torch.optim.choice import OPTIMIZERS
from softmmp_torch.own_code import imported
from softmmp_torch.runs.targets import built_options, custom_features, custom_module, is_custom
from softmmp_torch.storage.folders import BUDGETS, Config, is_minimization

RUN_ARGUMENTS = (
    "optimizer",
    "optimizer_options",
    *BUDGETS,
    "features",
    "device",
    "random_state",
    "module",
)
"""Arguments that a config sets outside the model's and the features' groups."""
GROUPS = "data", "features", "model", "optimizer", "preset", "intervals", "rejection"
KEYS = *GROUPS, *BUDGETS, "seed", "device", "checkpoint_seconds"
MINIMIZE_KEYS = (
    "objective",
    "optimizer",
    "preset",
    *BUDGETS,
    "restarts",
    "seed",
    "checkpoint_seconds",
)
OF_COLUMNS = "groups", "ignore", "categorical", "numeric", "text", "text_model", "decimal"
OF_FILES = "path", "test_path", "label"
DATA_KEYS = (
    "name",
    "root",
    "download",
    "test_fraction",
    "max_rows",
    "per_class",
    *OF_FILES,
    *OF_COLUMNS,
)


def build_classifier(config: Config) -> Classifier:
    """The unfitted classifier that `config` describes, without its features."""
    _check_run(config)
    check_number("data.test_fraction", config["data"]["test_fraction"], min=0, max=0.5)
    check_number("data.per_class", config["data"]["per_class"], integer=True, min=1, allow=[None])
    check_number(
        "data.max_rows", config["data"].get("max_rows"), integer=True, min=100, allow=[None]
    )
    if not is_custom(config["features"]):
        check_choice("features", config["features"]["name"], ("gradient", "raw", "pretrained"))
    check_choice("model", config["model"]["name"], CLASSIFIERS)

    optimizer, options = build_optimizer(config)
    model = CLASSIFIERS[config["model"]["name"]](
        optimizer=optimizer, optimizer_options=options or None
    )
    settings = _settings(config["model"])
    if is_custom(config["model"]):
        _refuse_features(config["features"])
        settings = {k: v for k, v in settings.items() if k not in module_keywords(config)}
    if foreign := sorted(settings.keys() - model.get_params().keys()):
        raise ValueError(f"model={model.KIND} has no setting {foreign[0]!r}. {_hint(foreign[0])}")
    model.set_params(device=config["device"], random_state=config["seed"]).set_params(**settings)
    if isinstance(model.metric, str) and ":" in model.metric:  # The user's own, as module:function.
        model.set_params(metric=imported("model.metric", model.metric))
    model.set_params(**{name: config[name] for name in BUDGETS if config.get(name) is not None})
    model.check_settings()
    return model


def _check_run(config: Config) -> None:
    check_number("checkpoint_seconds", config["checkpoint_seconds"], min=0)
    check_number("seed", config["seed"], integer=True, min=0, max=2**32 - 1)


def _refuse_features(features: Config) -> None:
    if features["name"] != "raw":
        raise ValueError(
            f"model=custom gives your network the input itself, so features={features['name']} "
            "would have no effect. Make them a part of the network."
        )


def module_keywords(config: Config) -> Config:
    """Return the target of `model=custom` and its keywords: all that is no setting of ours."""
    if not is_custom(config["model"]):
        return {}
    ours = defaults_of(CustomClassifier).keys() - set(RUN_ARGUMENTS)
    return {k: v for k, v in _settings(config["model"]).items() if k not in ours}


def build_model(config: Config) -> Classifier:
    """Build the classifier with its features or its network, which may run the user's code."""
    model = build_classifier(config).set_params(features=build_features(config))
    if is_custom(config["model"]):
        model.set_params(module=custom_module(module_keywords(config), config["seed"]))
    return model


def build_optimizer(config: Config) -> tuple[Any, Config]:
    """Return the optimizer's name or class, and its options with each `_target_` built."""
    optimizer, options = _optimizer(config)
    return optimizer, built_options("optimizer", options)


def _hint(setting: str) -> str:
    """Say where a setting that the model lacks may come from."""
    for name, classifier in CLASSIFIERS.items():
        if setting in defaults_of(classifier):
            return (
                f"It belongs to model={name}, as does any experiment that sets it. "
                "ECOC's experiments are optimizer_study_ecoc, paper_ecoc and short_code."
            )
    return "--show lists those it has."


def build_features(config: Config) -> Any:
    """The classifier's `features`. For `features=custom`, this runs the user's code."""
    group = config["features"]
    if is_custom(group):
        return custom_features(group)
    return ENCODERS[group["name"]]().set_params(**_settings(group))


def refuse_unknown_keys(config: Config, known: Collection[str], unresolved: str) -> None:
    """Refuse a key that nothing reads. One of the user's own may feed an interpolation in
    `unresolved`."""
    unknown = [key for key in config if key not in known]
    if "data" in known and not is_custom(
        config["data"]
    ):  # Otherwise they are its target's keywords.
        unknown += [f"data.{key}" for key in config["data"] if key not in DATA_KEYS]
    for key in unknown:
        if not re.search(rf"\$\{{(.*\W)?{re.escape(key)}\b", unresolved):
            raise ValueError(f"There is no setting {key!r}. --show lists those there are.")


def resolve(config: Config) -> Config:
    """`config` with every default filled in, so that it describes the run in any later release."""
    if is_minimization(config):  # Its optimizer's defaults adapt to the objective.
        _check_run(config)
        return config
    model = build_classifier(config)
    if not is_custom(config["features"]):
        build_features(config)  # It refuses a setting that they lack.
    resolved = {
        name: value for name, value in config.items() if name not in ("preset", "intervals")
    }
    pace = model.pace()
    resolved["max_iter"] = pace.max_iter
    resolved["model"] = config["model"] | {
        "check_every": pace.check_every,
        "patience": pace.patience,
    }
    if not isinstance(model.optimizer, str):
        usual = {
            k: v
            for k, v in defaults_of(model.optimizer).items()
            if isinstance(v, int | float | str)
        }
        name = "torch" if issubclass(model.optimizer, torch.optim.Optimizer) else "custom"
        resolved["optimizer"] = {"name": name, "_target_": config["optimizer"]["_target_"]}
        resolved["optimizer"] |= usual | _optimizer(config)[1]  # Its targets stay unbuilt.
    elif model.has_optimizer:
        resolved["optimizer"] = {"name": model.optimizer} | asdict(model.make_optimizer())  # type: ignore[call-overload]
        if isinstance(model, CustomClassifier) and "sigma" in resolved["optimizer"]:
            # Its default follows from the module's size.
            resolved["optimizer"]["sigma"] = model.options_of_optimizer().get("sigma")
    return resolved


def _optimizer(config: Config) -> tuple[Any, Config]:
    """The optimizer's name or class, and its options: an experiment's preset, with the user's own
    on top."""
    name = config["optimizer"]["name"]
    preset = config.get("preset") or {}
    own = {key: value for key, value in _settings(config["optimizer"]).items() if value is not None}
    known = {key for optimizer in OPTIMIZERS.values() for key in defaults_of(optimizer)}
    for key in preset:
        check_choice("Each key of preset", key, [*sorted(known), *OPTIMIZERS])
    if target := own.pop("_target_", None):
        if not isinstance(found := imported("optimizer._target_", str(target)), type):
            raise ValueError(f"optimizer._target_ must name a class, and {target} is none.")
        return found, own
    check_choice("optimizer", name, OPTIMIZERS)
    shared = {key: value for key, value in preset.items() if key in defaults_of(OPTIMIZERS[name])}
    return name, shared | preset.get(name, {}) | own


def _settings(group: Config) -> Config:
    return {name: value for name, value in group.items() if name != "name"}


def defaults_of(constructor: Any) -> dict[str, Any]:
    parameters = inspect.signature(constructor).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def register() -> None:
    """Store `signatures/NAME` for the files in configs/ to build on."""
    for name, constructor in (CLASSIFIERS | ENCODERS | OPTIMIZERS).items():
        settings = {
            key: value
            for key, value in defaults_of(constructor).items()
            if key not in RUN_ARGUMENTS
        }
        if name in OPTIMIZERS:  # Their values depend on the model. `resolve` fills them in.
            settings = dict.fromkeys(settings)
        ConfigStore.instance().store(name, {"name": name} | settings, group="signatures")


def run_facts(model: Classifier, config: Config) -> dict[str, str]:
    """What a resumed run must keep beyond what `fit` asks: its encoder, its test split, the
    seed and the budget."""
    settings = model.get_params(deep=False) | {"max_iter": model.iterations()}
    facts = {name: str(settings[name]) for name in (*BUDGETS, "patience", "random_state")}
    facts["data.test_fraction"] = str(config["data"]["test_fraction"])
    group = config["features"]
    of_features = _settings(group) if is_custom(group) else model.features.get_params()
    for name, value in of_features.items():
        if name not in ("cache", "batch_size"):
            facts[f"features__{name}"] = str(value)
    if keywords := module_keywords(config):
        facts["the module"] = str(keywords)
    return facts
