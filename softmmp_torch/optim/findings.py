"""What is known of each problem, over all its searches, and the reason for ending that follows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from softmmp_torch.optim.result import Stop

MIN_CONTRAST = 1e4
"""Losses that have never differed by so many roundings cannot place a minimum."""


@dataclass
class Findings:
    """Each tensor has a row for each problem. Points are in the user's variables."""

    x: Tensor
    fun: Tensor
    """The best point, and its loss."""
    worst: Tensor
    """The highest loss."""
    mean: Tensor
    level: Tensor
    """The last iterate of the search whose last losses were lowest, and their median."""
    scale: Tensor
    """The first spread of the losses, at most 1."""
    ends: Tensor
    """`[problems, 2]`: the two lowest losses at which searches from fresh starts have settled."""
    units: Tensor
    """`[problems, parameters]`: the variables' scales, as the last probe found them."""
    has_stopped: Tensor
    """Whether the stop rule has been met."""
    has_failed: Tensor
    has_stalled: Tensor
    lacks_gradient: Tensor
    is_in_doubt: Tensor
    """Whether a probe is under way, or has found a lower point."""
    is_verified: Tensor
    """Whether the search has converged for good, as when a probe found nothing lower."""

    @classmethod
    def of(cls, x0: Tensor) -> "Findings":
        unknown = torch.full_like(x0[:, 0], torch.inf)
        no = torch.zeros_like(unknown, dtype=torch.bool)
        return cls(
            x=x0,
            fun=unknown,
            worst=-unknown,
            mean=x0,
            level=unknown,
            scale=torch.zeros_like(unknown),
            ends=unknown[:, None].repeat(1, 2),
            units=torch.ones_like(x0),
            has_stopped=no,
            has_failed=no,
            has_stalled=no,
            lacks_gradient=no,
            is_in_doubt=no,
            is_verified=no,
        )

    def __getitem__(self, problems: Tensor) -> "Findings":
        return Findings(**{name: each[problems] for name, each in vars(self).items()})

    def note(self, points: Tensor, losses: Tensor) -> None:
        """Keep the best of these points, `[problems, population, parameters]`, if it is better."""
        fun, place = losses.min(1)
        found = points.take_along_dim(place[:, None, None], dim=1)[:, 0]
        self.x = found.where((fun < self.fun)[:, None], self.x)
        self.fun = fun.minimum(self.fun)

    def note_iterates(self, iterates: Tensor, levels: Tensor) -> None:
        """Keep the iterate `[problems, searches, parameters]` of the lowest level as the mean."""
        level, place = levels.min(1)
        leader = iterates.take_along_dim(place[:, None, None], dim=1)[:, 0]
        self.mean = leader.where((level <= self.level)[:, None], self.mean)
        self.level = level.minimum(self.level)

    def note_ends(self, losses: Tensor) -> None:
        """Keep the two lowest final losses. `losses` has inf where no search has ended."""
        lower, higher = self.ends.unbind(1)
        self.ends = torch.stack([lower.minimum(losses), losses.clamp(lower, higher)], dim=1)

    def reasons(self, rounding: float) -> tuple[Stop, ...]:
        has_converged = self.is_verified | self.has_stopped & ~self.is_in_doubt
        contrast = self.worst - self.fun
        is_coarse = contrast < MIN_CONTRAST * rounding * self.fun.abs()
        outcomes = {  # The first that holds is the reason.
            Stop.NOT_FINITE: self.has_failed | ~self.fun.isfinite(),
            Stop.NO_GRADIENT: self.lacks_gradient,
            Stop.FLAT: has_converged & (contrast == 0),
            Stop.ROUNDING: has_converged & is_coarse,
            Stop.STALLED: has_converged & self.has_stalled,
            Stop.CONVERGED: has_converged,
            Stop.UNFINISHED: torch.ones_like(has_converged),
        }
        names = list(outcomes)
        rows = torch.stack(list(outcomes.values()), dim=1).tolist()
        return tuple(names[row.index(True)] for row in rows)
