"""What a search answers: its best points, why it ended, and how it got there."""

import enum
from dataclasses import dataclass

from torch import Tensor


class Stop(enum.Enum):
    """Why a problem's search ended."""

    CONVERGED = "The search reached a minimum, to within tol."
    UNFINISHED = "The budget or the callback ended the search. Allow more to go further."
    NOT_FINITE = "The objective was never finite, or has ceased to be. Check it at x."
    NOISY = "The objective is noisy, and its losses tied by chance. Average more draws in it."
    NO_GRADIENT = "The gradient at x is not finite. Start elsewhere, or use 'cmaes'."
    FLAT = (
        "The objective had one value wherever the search went. Use float64, start nearer the "
        "minimum, or use 'hybrid' if it changes in steps."
    )
    ROUNDING = (
        "The losses tied by rounding, as they vary so little beside their size. Subtract the "
        "objective's constant part, or use float64."
    )
    STALLED = (
        "The gradient at x points to lower losses, but no step found any. The objective may be "
        "noisy or not smooth. Use 'hybrid'."
    )


@dataclass(frozen=True)
class History:
    """The best loss so far, at each check of a search and at its end. The tensors are on the
    CPU."""

    evaluations: Tensor
    """`[checks]`: the points that each problem which was still running had cost."""
    seconds: Tensor
    """`[checks]`: the time that the whole batch had taken."""
    fun: Tensor
    """`[checks, problems]`: the lowest loss that had been seen."""


@dataclass(frozen=True)
class Result:
    """What a search found: a point `x` for each problem, its loss `fun`, and why it ended.

    `x` is the best point that was tried. On a noisy objective, that would be only the luckiest.
    There `minimize` gives the search's `mean`, and the average of fresh evaluations of it.
    """

    x: Tensor
    fun: Tensor
    iterations: int
    reasons: tuple[Stop, ...]
    evaluations: int = 0
    """The most points that the objective was asked about for one problem."""
    mean: Tensor | None = None
    """Where the search itself ended."""
    history: History | None = None
