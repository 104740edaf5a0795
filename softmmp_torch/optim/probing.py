"""Checking that a search which has stopped is at a minimum, by moving one variable at a time.

CMA-ES shrinks all its steps to suit the most sensitive variable. Where another's scale is a million
times larger, its steps then change the loss by less than rounding does, and look like convergence.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from softmmp_torch.optim.base import Objective

STEPS = 1e2, 1.0, 1e-2, 1e-4, 1e-6, 1e-8, 1e-10, 1e-12
"""The moves that each variable tries in both directions, in first step sizes."""
MIN_GAIN = 1e-3
"""A probe counts as lower if it gains this share of the loss, besides the caller's tolerance."""
MAX_VARIABLES = 100
"""Beyond so many, a probe would cost more than a whole descent of L-BFGS."""


class Probe(NamedTuple):
    found_lower: Tensor
    """`[problems]`: whether a move of one variable lowered the loss."""
    steps: Tensor
    """`[problems, parameters]`: for each variable, the longest of `STEPS` that raised the loss by
    no more than the best move lowered it. These are its own scale."""
    highest: Tensor
    """`[problems]`: the highest loss that a move of one first step size gave."""


def probe_cost(variables: int) -> int:
    """Return the evaluations that a probe takes."""
    return 1 + 2 * len(STEPS) * variables


@torch.no_grad()
def probe(objective: Objective, x: Tensor, sigma: float, tolerance: Tensor) -> Probe:
    """Try `STEPS` along each axis from `x`, `[problems, parameters]`."""
    steps = x.new_tensor(STEPS)
    moves = sigma * torch.cat([steps, -steps])
    here = objective(x[:, None]).to(x)
    changes = []
    for variable in range(x.shape[1]):
        points = x[:, None].repeat(1, len(moves), 1)
        points[..., variable] += moves
        changes.append(objective(points).to(x) - here)
    by_step = torch.stack(changes, dim=1).nan_to_num(torch.inf, torch.inf).unflatten(2, (2, -1))
    gains = -by_step.amin((1, 2, 3))
    is_mild = by_step.amin(2) <= gains.clamp(min=0)[:, None, None]
    longest = steps.where(is_mild, steps[-1]).amax(2)
    highest = here[:, 0] + by_step[..., STEPS.index(1.0)].amax((1, 2))
    return Probe(gains > MIN_GAIN * here[:, 0].abs() + tolerance, longest, highest)
