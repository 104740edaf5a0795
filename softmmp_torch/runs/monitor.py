"""The callback of a run: the progress bar, the log, TensorBoard and the checkpoints."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Self

import rich.progress
from rich.console import Console
from torch import Tensor

from softmmp_torch.maps.base import MapProgress
from softmmp_torch.runs import figures
from softmmp_torch.runs.checkpoints import Checkpoints
from softmmp_torch.runs.tensorboard import TensorBoardLogger
from softmmp_torch.runs.terminal import percent
from softmmp_torch.training.estimator import Classifier
from softmmp_torch.training.rounds import Progress

log = logging.getLogger(__name__)


@contextmanager
def signals_deferred() -> Iterator[None]:
    """An interrupt inside TensorBoard's queue can leave its lock held, and closing would then hang."""
    caught: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda number, _: caught.append(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if caught:
            signal.raise_signal(caught[0])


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
        for board in self._open_boards():
            board.writer.close()

    @cached_property
    def board(self) -> TensorBoardLogger:
        """Opened by the first round, so that a fit which is refused leaves no curves."""
        return TensorBoardLogger(self.checkpoints.path.parent, self.checkpoints.resumed_at("iteration"))

    @cached_property
    def map_board(self) -> TensorBoardLogger:
        """In a folder of its own, as a resumed run purges by step, and its steps are not the rounds'."""
        return TensorBoardLogger(
            self.checkpoints.path.parent / "map", self.checkpoints.resumed_at("map_step", 1)
        )

    @signals_deferred()
    def map_step(self, progress: MapProgress) -> None:
        log.debug("Map step %d: loss %.4f", progress.step, progress.scalars["map/loss"])
        done = progress.step == progress.steps
        description, total = (
            ("Preparing the start", None) if done else ("Training the network map", progress.steps)
        )
        self.bar.update(self.task, description=description, completed=progress.step, total=total)
        self.map_board.log_scalars(progress.scalars, progress.step)
        self._checkpoint(progress.checkpoint, always=done)

    @signals_deferred()
    def __call__(self, progress: Progress) -> None:
        scalars = progress.scalars
        status = (
            f"objective {scalars['objective/mean']:.4f}, validation error {percent(scalars.get('error/val'))}"
        )
        log.debug("Iteration %d: %s", progress.iteration, status)
        self.bar.update(self.task, description=status, completed=progress.iteration, total=progress.max_iter)
        self.board.log_scalars(scalars, progress.iteration)
        if progress.iteration == 0 or progress.last:
            self.code_pictures = figures.of_code(progress.matrices, list(map(str, self.model.classes_)))
            for name, figure in self.code_pictures.items():
                self.board.log_figure(name, figure, progress.iteration)

        self._checkpoint(progress.checkpoint)

    def _open_boards(self) -> list[TensorBoardLogger]:
        return [each for each in vars(self).values() if isinstance(each, TensorBoardLogger)]

    def _checkpoint(self, tensors: dict[str, Tensor], always: bool = False) -> None:
        if always or self.checkpoints.due:
            for board in self._open_boards():  # The curves must reach at least as far as the checkpoint.
                board.writer.flush()
            self.checkpoints.write(tensors)
