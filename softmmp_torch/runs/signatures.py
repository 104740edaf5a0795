"""The constructors' arguments as Hydra configs, so that no YAML file repeats a default."""

import inspect
from typing import Any

from hydra.core.config_store import ConfigStore

from softmmp_torch.features.registry import ENCODERS
from softmmp_torch.loading import CLASSIFIERS
from softmmp_torch.optim.choice import OPTIMIZERS

BUDGETS = "max_iter", "max_evaluations", "max_seconds"
RUN_ARGUMENTS = "optimizer", "optimizer_options", *BUDGETS, "features", "device", "random_state"
"""Arguments that a config sets outside the model's and the features' groups."""


def defaults_of(constructor: Any) -> dict[str, Any]:
    parameters = inspect.signature(constructor).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def register() -> None:
    """Store `signatures/NAME` for the files in configs/ to build on."""
    for name, constructor in (CLASSIFIERS | ENCODERS | OPTIMIZERS).items():
        settings = {key: value for key, value in defaults_of(constructor).items() if key not in RUN_ARGUMENTS}
        if name in OPTIMIZERS:  # Their values depend on the model. `resolve` fills them in.
            settings = dict.fromkeys(settings)
        ConfigStore.instance().store(name, {"name": name} | settings, group="signatures")
