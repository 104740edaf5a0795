"""Hydra's part: compose the overrides into one config or a sweep of them, and start each run."""

import logging
import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from softmmp_torch.runs import folders

CONFIGS = "softmmp_torch.configs"

log = logging.getLogger(__name__)


def launch(overrides: Sequence[str], files: dict[str, Any], out: Path | None, multirun: bool) -> None:
    """Train with `overrides`. `files` holds the path flags, which bypass Hydra's grammar."""
    data = dict(files)
    for override in overrides:
        if override.startswith("data.root="):
            data["root"] = override.partition("=")[2]
        elif files and override.startswith("data="):
            raise ValueError(f"--data and {override} both name the data. Give one of them.")
    overrides = [override for override in overrides if not override.startswith("data.root=")]
    if multirun:
        _sweep(overrides, data, out)
    else:
        _start(compose(overrides), data, out, in_sweep=False)


def compose(overrides: Sequence[str]) -> dict[str, Any]:
    """The settings that `overrides` give."""
    with _explained(), hydra.initialize_config_module(CONFIGS, version_base="1.3"):
        return _plain(hydra.compose("train", list(overrides)))


def _sweep(overrides: Sequence[str], data: dict[str, Any], out: Path | None) -> None:
    """Hand the jobs to Hydra's sweeper and launcher."""
    folder = folders.claim(out, "sweep")

    def job(composed: DictConfig) -> None:
        _start(_plain(composed), data, folder / _job_name(overrides), in_sweep=True)

    # Hydra reads sys.argv, and passes errors on only when told to by its variable.
    variables = {"HYDRA_FULL_ERROR": "1", "SOFTMMP_SWEEP_DIR": str(folder)}
    arguments = ["softmmp", "--multirun", *overrides]
    try:
        with _explained(), mock.patch.object(sys, "argv", arguments), mock.patch.dict(os.environ, variables):
            hydra.main(f"pkg://{CONFIGS}", "train", version_base="1.3")(job)()
    except KeyboardInterrupt:
        log.warning("--resume finishes one run. Runs that the sweep had not begun need a new sweep.")
        raise
    finally:
        if not any(folder.iterdir()):
            folder.rmdir()
    print(f"The sweep is done. To see its runs side by side: softmmp compare {shlex.quote(str(folder))}")


def _start(config: dict[str, Any], data: dict[str, Any], out: Path | None, in_sweep: bool) -> None:
    # Imported only now, so that a mistyped override need not wait for torch.
    from softmmp_torch.runs.training import start_run

    config["data"] |= data
    config["data"]["root"] = str(Path(config["data"]["root"]).expanduser().absolute())
    start_run(config, out, in_sweep)


def _plain(composed: DictConfig) -> Any:
    return OmegaConf.to_container(composed, resolve=True)


def _job_name(asked: Sequence[str]) -> str:
    """The job's number and the values that the sweep varies, such as `1_optimizer=cmaes`."""
    current = HydraConfig.get()
    varied = [override for override in current.overrides.task if override not in asked]
    return re.sub(r"[^\w=.-]+", "-", "_".join([str(current.job.num), *varied]))[:100]


def _explain(error: Exception) -> str:
    """Hydra's message on one line, without its search path and its advice to add unknown keys."""
    text = str(error).partition("Config search path")[0].partition("See https")[0]
    if unknown := re.search(r"Could not override '(.+?)'", text):
        return f"This model and optimizer have no setting {unknown[1]!r}. --show lists those they have."
    if "missing EQUAL" in text:
        return f"{text.splitlines()[0]}: an override is NAME=VALUE, and a file goes after --data."
    if "Ambiguous value" in text:
        return f"{text.splitlines()[0]}. To sweep over the values, add -m."
    return re.sub(r"\s*\n\s*", " ", text.strip())


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise ValueError(_explain(error)) from None
