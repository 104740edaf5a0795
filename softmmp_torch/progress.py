"""The one training loop, and the record that it gives to a callback.

The classifier's networks, the network map and a student all train in rounds: a few steps, and then
a validation step. A checkpoint is taken at a validation step, and a resumed fit begins by repeating
that validation step.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True)
class Progress:
    """What the `callback` and the `map_callback` of `fit` are given after each round."""

    iteration: int
    max_iter: int
    """The iterations in all. With a budget in evaluations or seconds, this is an estimate."""
    last: bool
    scalars: dict[str, float]
    """Named as in TensorBoard, such as "objective/mean", "error/train" and "error/val"."""
    matrices: dict[str, Tensor] = field(default_factory=dict)
    """For pictures. In the last round they show the iterate that is kept."""
    checkpoint: dict[str, Tensor] = field(default_factory=dict)
    """Give this to `fit(resume=...)` to go on from here. Save or clone it during the call."""
    steps: range = range(0)
    """The numbers of the optimizer's steps in the round before."""
    generations: dict[str, list[float]] = field(default_factory=dict)
    """A value for each of those steps, named as in TensorBoard."""
    stage: str = "classifier"
    """What is training: the network "map", the "teacher", the "student" or the "classifier"."""
    histograms: dict[str, Tensor] = field(default_factory=dict)
    """Pseudo-probabilities of some samples, named as in TensorBoard."""


Callback = Callable[[Progress], None]


class Training(Protocol):
    """Something that trains in rounds, and holds its own state."""

    def validate(self, done: int) -> Progress:
        """Measure the state after `done` iterations, and say whether this round is the last."""

    def advance(self, iterations: range) -> None:
        """Take these iterations, counted from 0."""


def train_in_rounds(
    training: Training, check_every: int, callback: Callback | None, done: int = 0
) -> Progress:
    """Alternate validation steps and iterations, from `done` iterations on. Returns the last
    validation step."""
    while True:
        progress = training.validate(done)
        if callback:
            callback(progress)
        if progress.last:
            return progress
        next_check = check_every * (1 + done // check_every)
        until = min(next_check, progress.max_iter)
        training.advance(range(done, until))
        done = until
