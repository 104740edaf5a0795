"""Hydra's part: compose the overrides into one config or a sweep of them, and start each run."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from softmmp_torch.runs import folders


def launch(
    overrides: Sequence[str], files: dict[str, Any], out: Path | None, multirun: bool
) -> None:
    """Train with `overrides`. `files` holds the path flags, which bypass Hydra's grammar."""
    data = dict(files)
    for override in overrides:
        if override.startswith("data.root="):
            data["root"] = override.partition("=")[2]
        elif files and override.startswith("data="):
            raise ValueError(f"--data and {override} both name the data. Give one of them.")
    overrides = [override for override in overrides if not override.startswith("data.root=")]
    sweep = folders.claim(out, "sweep").absolute() if multirun else None

    def job(composed: DictConfig) -> None:
        from softmmp_torch.runs.training import start_run

        config: Any = OmegaConf.to_container(composed, resolve=True)
        config["data"] |= data
        config["data"]["root"] = str(Path(config["data"]["root"]).expanduser().absolute())
        folder = sweep / _job_name(overrides) if sweep else out
        start_run(config, folder, in_sweep=multirun)

    # Hydra reads sys.argv, and passes errors on only when told to by its variable.
    arguments = ["softmmp", *["--multirun"] * multirun, *overrides]
    variables = {"HYDRA_FULL_ERROR": "1", "SOFTMMP_SWEEP_DIR": str(sweep or ".")}
    with mock.patch.object(sys, "argv", arguments), mock.patch.dict(os.environ, variables):
        try:
            hydra.main("pkg://softmmp_torch.configs", "train", version_base="1.3")(job)()
        except (HydraException, OmegaConfBaseException) as error:
            if sweep and not any(sweep.iterdir()):
                sweep.rmdir()
            raise ValueError(_explain(error)) from None


def _job_name(asked: Sequence[str]) -> str:
    """The job's number and the values that the sweep varies, such as `1_optimizer=cmaes`."""
    current = HydraConfig.get()
    varied = [override for override in current.overrides.task if override not in asked]
    return re.sub(r"[^\w=.-]+", "-", "_".join([str(current.job.num), *varied]))[:100]


def _explain(error: Exception) -> str:
    """Hydra's message on one line, without its search path and its advice to add unknown keys."""
    text = str(error).partition("Config search path")[0].partition("See https")[0]
    if unknown := re.search(r"Could not override '(.+?)'", text):
        return f"There is no setting {unknown[1]!r} with this model and optimizer. `softmmp train --show OVERRIDES` lists the settings."
    if "Ambiguous value" in text:
        return f"{text.splitlines()[0]}. To sweep over the values, add -m."
    return re.sub(r"\s*\n\s*", " ", text.strip())


def show(overrides: Sequence[str]) -> str:
    """The composed settings, as YAML."""
    try:
        with hydra.initialize_config_module("softmmp_torch.configs", version_base="1.3"):
            return OmegaConf.to_yaml(hydra.compose("train", list(overrides)))
    except (HydraException, OmegaConfBaseException) as error:
        raise ValueError(_explain(error)) from None
