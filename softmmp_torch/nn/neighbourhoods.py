"""EM over each class's neighbourhood of codewords (Eqs. 5 to 10).

A class's neighbourhood is its codeword and those of its one-bit neighbours that it owns. Tensors
over it have `1 + bits` columns: the codeword first, then the neighbour that flips each bit.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from softmmp_torch.nn.codes import hamming_distances
from softmmp_torch.nn.precision import widest_float

PRIOR_FLOOR = 1e-3
"""Eq. 9 is multiplicative, so a neighbour whose prior reached zero could never return."""


def owned_neighbours(code: Tensor, mean_outputs: Tensor) -> Tensor:
    """`[classes, 1 + bits]`: true for the vectors of each class's own, disjoint neighbourhood.

    Another class's codeword is nobody's neighbour. A vector next to several codewords goes to the
    class whose mean output lies nearest it. Dropping such vectors instead would freeze a
    one-per-class code, in which all neighbours are shared.
    """
    offsets = (mean_outputs - code).square().sum(1, keepdim=True)
    remoteness = offsets + 4 * mean_outputs * code  # ‖mean - neighbour‖², for each flipped bit
    distances = hamming_distances(code)
    ours, theirs = ((distances == 1) | (distances == 2)).nonzero().T
    # The one or two bits in which each close pair differs, found through sums of their indices.
    place = torch.arange(code.shape[1], device=code.device, dtype=widest_float(code))
    sums, squares = (
        ((power.sum() - (code * power) @ code.T.to(place.dtype)) / 2)[ours, theirs]
        for power in (place, place**2)
    )
    apart = distances[ours, theirs] == 2
    spread = (2 * squares - sums**2).clamp(min=0).sqrt()
    bit, other_bit = torch.where(apart, (sums + spread) / 2, sums), (sums - spread) / 2
    bit, other_bit = bit.round().long(), torch.where(apart, other_bit, sums).round().long()

    lost = torch.zeros_like(code, dtype=torch.bool)
    for flipped, their_flip in (bit, other_bit), (other_bit, bit):
        mine, rival = remoteness[ours, flipped], remoteness[theirs, their_flip]
        beaten = ~apart | (rival < mine) | ((rival == mine) & (theirs < ours))
        lost[ours[beaten], flipped[beaten]] = True
    return functional.pad(~lost, (1, 0), value=True)


def log_joint(outputs: Tensor, codewords: Tensor, priors: Tensor, variance: float) -> Tensor:
    """log p(d | t) + log P[t], `[samples, 1 + bits]`, given each sample's own codeword and priors."""
    at_codeword = (outputs - codewords).square().sum(1, keepdim=True)
    distances = at_codeword + functional.pad(4 * outputs * codewords, (1, 0))
    normaliser = outputs.shape[1] / 2 * math.log(2 * math.pi * variance)
    return priors.log() - distances / (2 * variance) - normaliser


def expectation(joint: Tensor, posterior: Tensor) -> Tensor:
    """Each sample's share of E (Eq. 5)."""
    return torch.where(posterior > 0, posterior * joint, 0).sum(1)


def posterior_means(codewords: Tensor, posterior: Tensor) -> Tensor:
    """The M-step's regression targets (Eq. 7): the mean vector under Eq. 10's posterior."""
    return codewords * (1 - 2 * posterior[:, 1:])


def restrict(priors: Tensor, owned: Tensor) -> Tensor:
    """Floor the priors, and spread them over the owned vectors alone."""
    priors = priors.clamp(min=PRIOR_FLOOR) * owned
    return priors / priors.sum(1, keepdim=True)


def hits(outputs: Tensor, codewords: Tensor) -> Tensor:
    """Eq. 18's stand-in for the posterior: 1 for the vector that the outputs' signs spell, if any."""
    wrong = outputs * codewords < 0
    count = wrong.sum(1, keepdim=True)
    return torch.cat([count == 0, wrong & (count == 1)], dim=1).to(outputs)
