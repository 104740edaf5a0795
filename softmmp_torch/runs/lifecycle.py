"""The life of a run folder, for `train` and `minimize` alike: it is claimed, locked and resumed."""

import logging
import shlex
from pathlib import Path

from softmmp_torch.runs import minimizing, training
from softmmp_torch.runs.logs import log_file, logging_to
from softmmp_torch.storage import folders
from softmmp_torch.storage.folders import METRICS_NAME, Config, FolderTaken, is_minimization

SWEEP_VALUES = "val_loss", "val_error", "objective"
"""A sweeper gets the first of these that a run's metrics have."""

log = logging.getLogger(__name__)


def start_run(config: Config, out: Path | None, job: str | None = None) -> float | None:
    """Run in a new folder, and return the validation loss or the objective, for a sweeper.

    In a sweep it prints one line, titled `job`.
    """
    existed = out is not None and out.exists()
    title = _title(config)
    folder = folders.claim(out, title)
    try:
        with folders.locked(folder):
            folders.claim(folder, title)  # Another run may have come and gone since.
            _run_logged(config, folder, job)
    except FolderTaken:
        raise
    except (ValueError, OSError):
        if not job:
            folders.free_if_unused(folder, keep_folder=existed)
        raise
    return _sweep_value(folder)


def resume_run(folder: Path, job: str | None = None) -> float | None:
    """Finish the run in `folder` from its checkpoint, or anew without one. As `start_run`."""
    config = folders.read_config(folder)
    with folders.locked(folder):
        if (folder / METRICS_NAME).exists():
            print(f"The run in {folder} is already finished.")
        else:
            for leftover in folder.glob(".*.partial"):
                leftover.unlink()
            _run_logged(config, folder, job)
    return _sweep_value(folder)


def _title(config: Config) -> str:
    if is_minimization(config):
        return f"minimize_{config['optimizer']['name']}"
    return "_".join(str(config[group]["name"]) for group in ("data", "model", "optimizer"))


def _sweep_value(folder: Path) -> float | None:
    metrics = folders.read_metrics(folder)
    return next(metrics[name] for name in SWEEP_VALUES if name in metrics)


def _run_logged(config: Config, folder: Path, job: str | None) -> None:
    command, home = ("minimize", minimizing) if is_minimization(config) else ("train", training)
    with logging_to(log_file(folder / folders.LOG_NAME), logging.DEBUG):
        try:
            home.run(config, folder, job)
        except (KeyboardInterrupt, ConnectionError):  # The second is with another rank.
            log.warning(
                "Interrupted. To go on: softmmp %s --resume %s", command, shlex.quote(str(folder))
            )
            raise
        except Exception as error:
            log.debug("Failed: %s", error, exc_info=not isinstance(error, ValueError | OSError))
            raise
