"""The callback of a run: the progress bar, the log, TensorBoard and the checkpoints."""

import logging
from typing import Self

import rich.progress
from rich.console import Console
from torch import Tensor

from softmmp_torch.maps.base import MapProgress
from softmmp_torch.reports import figures
from softmmp_torch.reports.terminal import percent
from softmmp_torch.runs.checkpoints import Checkpoints
from softmmp_torch.runs.tensorboard import TensorBoardLogger
from softmmp_torch.training.estimator import Classifier
from softmmp_torch.training.rounds import Progress

log = logging.getLogger(__name__)


class Monitor:
    def __init__(self, model: Classifier, checkpoints: Checkpoints) -> None:
        self.model, self.checkpoints = model, checkpoints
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
        for board in self.boards.values():
            board.writer.close()

    @property
    def board(self) -> TensorBoardLogger:
        return self._board("", self.checkpoints.resumed_at("iteration"))

    def map_step(self, progress: MapProgress) -> None:
        log.debug("Map step %d: loss %.4f", progress.step, progress.scalars["map/loss"])
        done = progress.step == progress.steps
        description, total = (
            ("Preparing the start", None) if done else ("Training the network map", progress.steps)
        )
        self.bar.update(self.task, description=description, completed=progress.step, total=total)
        self._board("map", self.checkpoints.resumed_at("map_step", 1)).log_scalars(
            progress.scalars, progress.step
        )
        self._checkpoint(progress.checkpoint, always=done)

    def __call__(self, progress: Progress) -> None:
        scalars = progress.scalars
        status = (
            f"objective {scalars['objective/mean']:.4f}, validation error {percent(scalars.get('error/val'))}"
        )
        log.debug("Iteration %d: %s", progress.iteration, status)
        self.bar.update(self.task, description=status, completed=progress.iteration, total=progress.max_iter)
        if progress.generations:
            folder = "" if progress.steps.stop == progress.iteration else "batches"
            self._board(folder, progress.steps.start).log_curves(progress.generations, progress.steps.start)
        self.board.log_scalars(scalars, progress.iteration)
        if progress.iteration == 0 or progress.last:
            self.code_pictures = figures.of_code(progress.matrices, list(map(str, self.model.classes_)))
        if progress.iteration == 0 and not progress.last:  # The last go with the run's other pictures.
            for name, figure in self.code_pictures.items():
                self.board.log_picture(name, figures.render(figure), 0)
        self._checkpoint(progress.checkpoint)

    def _board(self, folder: str, first_step: int) -> TensorBoardLogger:
        """Opened when first used, so that a fit which is refused leaves no curves.

        Steps that are not the rounds' iterations need a folder of their own, as a resumed run purges by step.
        """
        if folder not in self.boards:
            self.boards[folder] = TensorBoardLogger(self.checkpoints.path.parent / folder, first_step)
        return self.boards[folder]

    def _checkpoint(self, tensors: dict[str, Tensor], always: bool = False) -> None:
        if always or self.checkpoints.due:
            for board in self.boards.values():  # The curves must reach at least as far as the checkpoint.
                board.flush()
            self.checkpoints.write(tensors)
