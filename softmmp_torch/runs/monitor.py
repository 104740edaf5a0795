"""The callback of a run: the progress bar, the log, TensorBoard and the checkpoints."""

import logging
import time
from functools import cached_property
from pathlib import Path
from typing import Self

import rich.progress
from rich.console import Console
from torch import Tensor

from softmmp_torch.learning.estimator import Classifier
from softmmp_torch.learning.model_file import read_archive, write_archive
from softmmp_torch.learning.rounds import Progress
from softmmp_torch.runs import figures
from softmmp_torch.runs.board import Board
from softmmp_torch.runs.folders import CHECKPOINT_NAME
from softmmp_torch.runs.terminal import percent

log = logging.getLogger(__name__)


class Monitor:
    """Picks up the folder's checkpoint, if it has one, and offers it as `resume`."""

    def __init__(self, folder: Path, model: Classifier, data_digest: str, checkpoint_seconds: float) -> None:
        self.path, self.model, self.interval = folder / CHECKPOINT_NAME, model, checkpoint_seconds
        self.identity = {"data": data_digest, "settings": _describe(model)}
        self.resume: dict[str, Tensor] | None = None
        self.started, self.saved, self.first_step = time.perf_counter(), -float("inf"), 0
        if self.path.exists():
            header, self.resume = read_archive(self.path, "checkpoint")
            for part, value in self.identity.items():
                if header[part] != value:
                    raise ValueError(
                        f"The {part} changed after {self.path} was written, so the run cannot go on."
                    )
            self.started -= header["seconds"]
            self.first_step = int(self.resume["iteration"])
            log.info("Resuming at iteration %d.", self.first_step)
        console = Console(stderr=True)
        self.bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(24),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TimeElapsedColumn(),
            console=console,
            transient=True,
            disable=not console.is_terminal,
        )
        self.task = self.bar.add_task("Preparing the start", total=None)

    def __enter__(self) -> Self:
        self.bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.bar.stop()
        if "board" in vars(self):
            self.board.writer.close()

    @cached_property
    def board(self) -> Board:
        """Opened by the first round, so that a fit which is refused leaves no curves."""
        return Board(self.path.parent, self.first_step)

    @property
    def seconds(self) -> float:
        """The time spent on the fit, before an interruption included."""
        return time.perf_counter() - self.started

    def __call__(self, progress: Progress) -> None:
        scalars = progress.scalars
        status = (
            f"objective {scalars['objective/mean']:.4f}, validation error {percent(scalars.get('error/val'))}"
        )
        log.debug("Iteration %d: %s", progress.iteration, status)
        self.bar.update(self.task, description=status, completed=progress.iteration, total=progress.max_iter)
        self.board.log(progress)
        if progress.iteration == 0 or progress.last:
            self.code_pictures = figures.of_code(progress.matrices, list(map(str, self.model.classes_)))
            for name, figure in self.code_pictures.items():
                self.board.log_figure(name, figure, progress.iteration)

        if time.perf_counter() - self.saved >= self.interval:
            self.board.writer.flush()  # The curves must reach at least as far as the checkpoint.
            write_archive(
                self.path, "checkpoint", self.identity | {"seconds": self.seconds}, progress.checkpoint
            )
            self.saved = time.perf_counter()


def _describe(model: Classifier) -> dict[str, str]:
    """The settings that a run must keep. It may move to another device."""
    settings = model.get_params() | {
        "optimizer_options": model.make_optimizer(),
        "max_iter": model.iterations(),
    }
    free = "device", "compile", "cuda_graph", "features"
    return {name: str(value) for name, value in settings.items() if name not in free}
