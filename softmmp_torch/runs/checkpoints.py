"""A run's checkpoint file."""

import logging
import time
from pathlib import Path
from typing import Any

from torch import Tensor

from softmmp_torch.storage.archive import write_archive
from softmmp_torch.storage.folders import CHECKPOINT_NAME
from softmmp_torch.storage.migrations import read_checkpoint
from softmmp_torch.training.estimator import Classifier

log = logging.getLogger(__name__)


class Checkpoints:
    """Picks up the folder's checkpoint, if it has one, and offers it as `resume`."""

    def __init__(self, folder: Path, interval: float) -> None:
        self.path, self.interval, self.saved = folder / CHECKPOINT_NAME, interval, -float("inf")
        self.resume: dict[str, Tensor] | None = None
        self.header: dict[str, Any] = {"seconds": 0.0}
        if self.path.exists():
            self.header, self.resume = read_checkpoint(self.path)

    def resumed_at(self, counter: str, ahead: int = 0) -> int:
        return int(self.resume[counter]) + ahead if self.resume and counter in self.resume else 0

    def begin(self, model: Classifier, data_digest: str) -> None:
        """Start the clock. Beyond what `fit` checks, a run must keep its files, its seed and its length."""
        settings = {
            name: str(value)
            for name, value in model.get_params().items()
            if name.startswith("features__") and not name.endswith(("cache", "batch_size"))
        }
        settings |= {
            "max_iter": str(model.iterations()),
            "max_evaluations": str(model.max_evaluations),
            "max_seconds": str(model.max_seconds),
            "patience": str(model.patience),
            "random_state": str(model.random_state),
        }
        settings = model.fixed_settings() | settings
        then = self.header
        changed = "data" if then.get("data", data_digest) != data_digest else ""
        if any(settings.get(name, value) != value for name, value in then.get("settings", {}).items()):
            changed = "settings"
        if changed:
            raise ValueError(f"The {changed} changed after {self.path} was written, so the run cannot go on.")
        if self.resume and "map_step" in self.resume:
            log.info("Resuming the network map at step %d.", self.resume["map_step"])
        elif self.resume:
            log.info("Resuming at iteration %d.", self.resume["iteration"])
        self.identity = {"data": data_digest, "settings": settings}
        self.started = time.perf_counter() - self.header["seconds"]

    @property
    def seconds(self) -> float:
        """The time spent on the fit, before an interruption included."""
        return time.perf_counter() - self.started

    @property
    def due(self) -> bool:
        return time.perf_counter() - self.saved >= self.interval

    def write(self, tensors: dict[str, Tensor]) -> None:
        write_archive(self.path, "checkpoint", self.identity | {"seconds": self.seconds}, tensors)
        self.saved = time.perf_counter()
