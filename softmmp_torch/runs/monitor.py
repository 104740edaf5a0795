"""The callback of a run: the progress bar, the log, TensorBoard and the checkpoints."""

import logging
import time
from pathlib import Path
from typing import Self

import rich.progress
from rich.console import Console
from torch import Tensor

from softmmp_torch.progress import Progress
from softmmp_torch.reports import figures
from softmmp_torch.reports.terminal import percent
from softmmp_torch.runs.board import TensorBoardLogger
from softmmp_torch.storage.checkpoint import write_checkpoint
from softmmp_torch.storage.folders import CHECKPOINT_NAME

STAGE_TITLES = {
    "map": "Training the network map",
    "teacher": "Training the teacher",
    "student": "Teaching",
}

log = logging.getLogger(__name__)


class Monitor:
    """A fit's callback in a run. It shows the progress, and writes a checkpoint every `interval`
    seconds. A resumed fit has already taken `seconds`."""

    def __init__(self, classes: list[str], folder: Path, seconds: float, interval: float) -> None:
        self.classes = classes
        self.folder = folder
        self.interval = interval
        self.started = time.perf_counter() - seconds
        self.saved = -float("inf")
        self.boards: dict[str, TensorBoardLogger] = {}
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

    @property
    def seconds(self) -> float:
        """The time spent on the fit, before an interruption included."""
        return time.perf_counter() - self.started

    @property
    def is_checkpoint_due(self) -> bool:
        return time.perf_counter() - self.saved >= self.interval

    @property
    def board(self) -> TensorBoardLogger:
        return self.boards[""]

    def before_rounds(self, progress: Progress) -> None:
        """The `map_callback`: for the network map, a teacher and a student."""
        stage = progress.stage
        step = progress.iteration
        values = (f"{name} {value:.4f}" for name, value in list(progress.scalars.items())[:4])
        log.debug("%s step %d: %s", stage.capitalize(), step, ", ".join(values))
        description = "Preparing the start" if progress.last else STAGE_TITLES[stage]
        total = None if progress.last else progress.max_iter
        self.bar.update(self.task, description=description, completed=step, total=total)
        self._board(stage, step).log_scalars(progress.scalars, step)
        self._checkpoint(progress.checkpoint, always=progress.last)

    def __call__(self, progress: Progress) -> None:
        scalars = progress.scalars
        status = f"objective {scalars['objective/mean']:.4g}"
        if "error/val" in scalars:
            status += f", validation error {percent(scalars['error/val'])}"
        log.debug("Iteration %d: %s", progress.iteration, status)
        self.bar.update(
            self.task, description=status, completed=progress.iteration, total=progress.max_iter
        )
        if progress.generations:
            folder = "" if progress.steps.stop == progress.iteration else "batches"
            self._board(folder, progress.steps.start).log_curves(
                progress.generations, progress.steps.start
            )
        self._board("", progress.iteration).log_scalars(scalars, progress.iteration)
        self.board.log_probabilities(progress.histograms, progress.iteration)
        self.matrices = progress.matrices
        # The last go with the run's other pictures.
        if self.matrices and progress.iteration == 0 and not progress.last:
            first = self.matrices["code"].cpu().numpy()
            for name, figure in figures.of_code(self.matrices, first, self.classes).items():
                self.board.log_picture(name, figures.render(figure), 0)
        self._checkpoint(progress.checkpoint)

    def _board(self, folder: str, first_step: int) -> TensorBoardLogger:
        """Opened when first used, so that a fit which is refused leaves no curves.

        Steps that are not the rounds' iterations need a folder of their own, as a resumed run
        purges by step.
        """
        if folder not in self.boards:
            self.boards[folder] = TensorBoardLogger(self.folder / folder, first_step)
        return self.boards[folder]

    def _checkpoint(self, tensors: dict[str, Tensor], always: bool = False) -> None:
        if tensors and (always or self.is_checkpoint_due):
            write_checkpoint(self.folder / CHECKPOINT_NAME, tensors, self.seconds)
            self.saved = time.perf_counter()
