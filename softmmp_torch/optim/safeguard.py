"""Mending CMA-ES's step size after a generation that had nothing to learn from."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from softmmp_torch.optim.base import State

MAX_SIGMA_EXPANSIONS = 12
"""How often σ grows tenfold on a flat landscape before the search gives up."""
TIE_ROUNDINGS = 10
"""First losses that lie within so many roundings of each other show no more than a flat one."""
MAX_FAILURES = 200
"""So many generations in a row without a finite loss end a search."""
MIN_SIGMA_SHARE = 1e-12
"""Failures shrink σ no further than this."""


@dataclass
class Safeguard:
    """Widens σ on ties and narrows it on failures, and applies `tol` in the objective's scale.

    Each tensor is `[searches]`.
    """

    scale: Tensor
    """The first spread of a search's losses, at most 1. It is 0 until they have differed."""
    expansions: Tensor
    failures: Tensor
    shrinkage: Tensor
    """The share of σ that failures have left."""

    @classmethod
    def of(cls, state: State) -> "Safeguard":
        zeros = torch.zeros_like(state.x[:, 0])
        return cls(zeros, zeros, zeros, zeros + 1)

    @property
    def has_failed(self) -> Tensor:
        return self.failures >= MAX_FAILURES

    def __call__(
        self, before: State, state: Any, losses: Tensor, tol: float, rounding: float
    ) -> State:
        least, most = losses.aminmax(dim=1)
        spread = most - least
        is_lost = least == torch.inf
        tie = TIE_ROUNDINGS * rounding * least.abs()
        finite = losses.where(losses.isfinite(), least[:, None]).amax(1) - least
        first_scale = finite.where(finite > tie, 0).clamp(max=1)
        self.scale = self.scale.where(self.scale > 0, first_scale)
        self.failures = (self.failures + 1) * is_lost
        is_tied = (spread <= tie) & (self.scale == 0)
        is_close = state.stopped | is_tied | (spread <= tol * self.scale)
        is_flat = is_tied & (self.expansions < MAX_SIGMA_EXPANSIONS)
        self.expansions = self.expansions + is_flat
        # The mean was fine, so the steps were too long. But steps made short prove no convergence.
        shrinks = is_lost & (self.shrinkage > MIN_SIGMA_SHARE)
        grows = is_flat | is_close & ~is_lost & (self.shrinkage < 1)
        factor = torch.where(grows, 10.0, torch.where(shrinks, 0.5, 1.0)).to(self.scale)
        self.shrinkage = (self.shrinkage * factor).clamp(max=1)
        return replace(
            state,
            x=before.x.where((is_flat | is_lost)[:, None], state.x),
            sigma=state.sigma * factor[:, None].to(state.sigma),
            stopped=(is_close & ~grows) | self.has_failed,
        )
