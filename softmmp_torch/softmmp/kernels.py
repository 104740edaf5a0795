"""Three ways to sum the loss over a tile of samples. `plain` is the definition; the others equal it."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from softmmp_torch.nn.mixture import evaluate
from softmmp_torch.softmmp.loss import RIVAL_MARGIN, Loss, Pairs

BITS = 1 / math.log(2)
"""In one nat."""


class Tile(NamedTuple):
    """A few problems' candidates. Each tensor is `[problems, population, ...]`."""

    coefficients: Tensor
    log_kappa: Tensor
    beta: Tensor
    high: Tensor
    low: Tensor


Kernel = Callable[[Loss, Tile, Tensor, Pairs], Tensor]
"""Given the lifted samples and their pairs, the loss of each candidate: `[problems, population]`."""


def plain(loss: Loss, tile: Tile, lifted: Tensor, pairs: Pairs) -> Tensor:
    """The one with a gradient."""
    scores = torch.addcmul(tile.log_kappa, tile.beta, evaluate(tile.coefficients, lifted))
    return loss.of_pairs(scores, pairs, tile.high, tile.low).sum(2)


@functools.cache
def compiled() -> Kernel:
    """`in_place`, with the steps after the product fused. The first call waits for the compiler."""
    return torch.compile(in_place)


def in_place(loss: Loss, tile: Tile, lifted: Tensor, pairs: Pairs) -> Tensor:
    """Overwrites each intermediate, so that it stays in the cache, and uses base 2, whose exp is faster."""
    terms = ((BITS * tile.coefficients).flatten(1, 2) @ lifted).unflatten(1, tile.coefficients.shape[1:3])
    log_p = terms.amax(2)
    if terms.shape[2] > 1:
        log_p += terms.sub_(log_p[:, :, None]).clamp_(min=-43).exp2_().sum(2).log2_()

    # Eq. 1 is 1 - f = 2^(-2^u), with this u.
    u = log_p.mul_(tile.beta).add_(BITS * tile.log_kappa + math.log2(BITS))
    total: Tensor | float = 0.0
    if loss.rival_weight:
        lead = (u - (BITS * pairs.rivals + math.log2(BITS))).mul_(pairs.sign)
        shortfall = lead.sub_(BITS * RIVAL_MARGIN).clamp_(max=0)
        total = loss.rival_weight / BITS**2 * (pairs.rival_weights @ shortfall.square_().mT)
    complement = u.clamp_(-60, 6).exp2_().neg_().exp2_()
    shortfall = (
        complement.add_((tile.high + tile.low) / 2 - 1).mul_(pairs.sign).add_((tile.high - tile.low) / 2)
    )
    return (total + (1 - loss.omega) * (pairs.weights @ shortfall.relu_().square_().mT))[:, 0]
