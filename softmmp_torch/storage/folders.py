"""Run folders. A run takes a new or empty one, so no earlier run is ever overwritten."""

import itertools
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import yaml

from softmmp_torch.storage.archive import replacing

CONFIG_NAME = "config.yaml"
HISTORY_NAME = "history.csv"
LOCK_NAME = ".lock"
LOG_NAME = "train.log"
METRICS_NAME = "metrics.json"
MISTAKES_NAME = "mistakes.csv"
CHECKPOINT_NAME = "checkpoint.safetensors"
SWEEP_NAME = "sweep.yaml"
HYDRA_FILES = ".hydra", "softmmp.log"
"""What Hydra may have put in a job's folder before the run begins."""
Config = dict[str, Any]
BUDGETS = "max_iter", "max_evaluations", "max_seconds"


class FolderTaken(ValueError):
    """The folder belongs to another run."""


def is_minimization(config: Config) -> bool:
    """Tell whether a config is of `softmmp minimize`, which has no model."""
    return "objective" in config and "model" not in config


def claim(out: Path | None, title: str) -> Path:
    """Make `out`, or else a folder under `runs/` that is named by the time and `title`."""
    if out is not None:
        out.mkdir(parents=True, exist_ok=True)
        names = {file.name for file in out.iterdir() if file.suffix != ".partial"}
        # A run that was killed before it had a config has left nothing worth keeping. But a log
        # without a lock is some other program's.
        leftovers = {LOCK_NAME, LOG_NAME} if LOCK_NAME in names else set()
        if names - leftovers - set(HYDRA_FILES):
            raise FolderTaken(
                f"{out} is not empty. Choose another --out, or go on with a run there by --resume."
            )
        return out
    stem = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{title}"
    for number in itertools.count(1):
        folder = Path("runs", stem if number == 1 else f"{stem}_{number}")
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            if not folder.exists():
                raise
        else:
            break
    return folder


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs out. The system drops the lock when a process dies, so it is never stale."""
    try:
        lock = filelock.FileLock(folder / LOCK_NAME).acquire(blocking=False)
    except filelock.Timeout:
        raise FolderTaken(
            f"The run in {folder} is still going. Stop it before you resume it."
        ) from None
    with lock:
        yield


def free_if_unused(folder: Path, keep_folder: bool) -> None:
    """Make way for a corrected command, if the folder holds nothing but the failed one's
    settings."""
    files = list(folder.iterdir())
    if all(
        file.name in (CONFIG_NAME, LOCK_NAME, LOG_NAME, SWEEP_NAME, "multirun.yaml")
        for file in files
    ):
        for file in files:
            file.unlink()
        if not keep_folder:
            folder.rmdir()


def read_metrics(folder: Path) -> dict[str, Any]:
    return json.loads((folder / METRICS_NAME).read_bytes())


def finish(folder: Path, metrics: dict[str, Any]) -> None:
    """Write the metrics, which mark the run as finished, and drop its checkpoint."""
    with replacing(folder / METRICS_NAME, "w") as file:
        json.dump(metrics, file, indent=2)
    (folder / CHECKPOINT_NAME).unlink()


def write_config(folder: Path, config: Config) -> None:
    with replacing(folder / CONFIG_NAME, "w") as file:
        yaml.safe_dump(config, file, sort_keys=False, allow_unicode=True)


def read_config(folder: Path) -> Config:
    """Read as plain YAML: nothing in it is interpolated or instantiated."""
    path = folder / CONFIG_NAME
    if not path.is_file():
        hint = " Name one of the runs in it." if any(folder.glob(f"*/{CONFIG_NAME}")) else ""
        if (folder / LOCK_NAME).exists() and not hint:
            hint = " Its run ended before it had begun: give the same command again."
        raise ValueError(f"{folder} is not a run folder: it has no {CONFIG_NAME}.{hint}")
    try:
        config = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError:
        config = None
    keys = config.keys() if isinstance(config, dict) else set()
    if not ({"optimizer", "seed"} <= keys and ({"data", "model"} <= keys or "objective" in keys)):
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
