"""The callback of a run: the progress bar, the log, TensorBoard and the checkpoints."""

import logging
from functools import cached_property
from typing import Self

import rich.progress
from rich.console import Console

from softmmp_torch.runs import figures
from softmmp_torch.runs.checkpoints import Checkpoints
from softmmp_torch.runs.tensorboard import TensorBoardLogger
from softmmp_torch.runs.terminal import percent
from softmmp_torch.training.estimator import Classifier
from softmmp_torch.training.rounds import Progress

log = logging.getLogger(__name__)


class Monitor:
    def __init__(self, model: Classifier, checkpoints: Checkpoints) -> None:
        self.model, self.checkpoints = model, checkpoints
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
    def board(self) -> TensorBoardLogger:
        """Opened by the first round, so that a fit which is refused leaves no curves."""
        return TensorBoardLogger(self.checkpoints.path.parent, self.checkpoints.iteration)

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

        if self.checkpoints.due:
            self.board.writer.flush()  # The curves must reach at least as far as the checkpoint.
            self.checkpoints.write(progress.checkpoint)
