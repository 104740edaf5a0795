"""The loss of a batch of candidates on a batch of samples: a matrix product, and the steps after
it.

`plain` is the definition. The bfloat16, the Numba and the Triton kernel equal it.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce, wraps
from typing import NamedTuple

import torch
from torch import Tensor

from softmmp_torch.nn.mixture import statistics
from softmmp_torch.nn.tiling import slices, tile_shape
from softmmp_torch.optim.cmaes import both_signs
from softmmp_torch.softmmp.loss import RIVAL_MARGIN, Pairs

LOSS_COST = 100
"""The steps after the product cost about as much as this many statistics in it."""


class CandidateBatch(NamedTuple):
    """A few problems' candidates. Each is a centre plus a move.

    With fewer moves than candidates, the later candidates are the centre minus the first moves.
    Such a mirrored pair shares one row of the product.
    """

    rows: Tensor
    """`[problems, components, 1 + moves, statistics]`: the centre's coefficients, then the
    moves'."""
    offsets: Tensor
    """`[problems, components, candidates]`: a constant that is added to each component's
    log-density."""
    scalars: Tensor
    """`[problems, candidates, 4]`: log κ, β, and the high and the low soft target."""


@dataclass(frozen=True)
class SampleBatch:
    """The samples that those problems train on. They change only from round to round."""

    pairs: Tensor
    """`[problems, 4, samples]`: the fields of `Pairs`."""
    lifted: Tensor
    """`[problems, 1 or components, statistics, samples]`: [z², z, 1] in each set of axes."""
    rounded: Tensor | None = None
    """`lifted` in bfloat16, for the kernel that needs it."""

    @classmethod
    def of(cls, pairs: Tensor, blocks: Iterable[Tensor]) -> "SampleBatch":
        """Lift z, `[problems, 1 or components, features, samples]`, given a few problems at a
        time."""
        z = torch.cat(list(blocks))
        return cls(pairs, statistics(z.flatten(0, 1), full=False).unflatten(0, z.shape[:2]))

    def __getitem__(self, tile: tuple[slice, slice]) -> "SampleBatch":
        problems, samples = tile
        return SampleBatch(
            *(t[problems, ..., samples] for t in vars(self).values() if t is not None)
        )


Kernel = Callable[[CandidateBatch, SampleBatch], Tensor]
"""Gives `[problems, ...]`: a sum over the samples, such as each candidate's loss."""


def tiled(kernel: Kernel) -> Kernel:
    """Run a kernel on a few problems and samples at a time, so that its product has a bounded
    size."""

    @wraps(kernel)
    def in_tiles(candidates: CandidateBatch, batch: SampleBatch) -> Tensor:
        problems, components, rows, _ = candidates.rows.shape
        samples = batch.pairs.shape[2]
        height, width = tile_shape(samples, components * rows, batch.pairs.device)
        if height >= problems and width >= samples:
            return kernel(candidates, batch)
        sums = []
        for some in slices(problems, height):
            own = CandidateBatch(*(part[some] for part in candidates))
            parts = (kernel(own, batch[some, part]) for part in slices(max(1, samples), width))
            sums.append(reduce(torch.add, parts))
        return torch.cat(sums)

    return in_tiles


def product(rows: Tensor, lifted: Tensor) -> Tensor:
    """The log-densities' terms, `[problems, components, rows, samples]`."""
    if lifted.shape[1] > 1:
        return rows @ lifted
    return torch.bmm(rows.flatten(1, 2), lifted[:, 0]).unflatten(1, rows.shape[1:3])


@tiled
def plain(candidates: CandidateBatch, batch: SampleBatch) -> Tensor:
    """Each candidate's loss, `[problems, candidates]`."""
    terms = product(candidates.rows, batch.lifted)
    return _losses(terms[:, :, :1], terms[:, :, 1:], candidates, batch)


@tiled
def in_bfloat16(candidates: CandidateBatch, batch: SampleBatch) -> Tensor:
    """`plain`, with the moves' product in bfloat16.

    Rounding the centre's too would swamp the differences between offspring.
    """
    assert batch.rounded is not None
    of_moves = product(candidates.rows[:, :, 1:].bfloat16(), batch.rounded).float()
    return _losses(product(candidates.rows[:, :, :1], batch.lifted), of_moves, candidates, batch)


def _losses(
    of_centre: Tensor, of_moves: Tensor, candidates: CandidateBatch, batch: SampleBatch
) -> Tensor:
    log_kappa, beta, high, low = candidates.scalars.split(1, dim=2)
    joint = (
        both_signs(of_moves, beta.shape[1], dim=2)
        .add_(of_centre)
        .add_(candidates.offsets[..., None])
    )
    scores = torch.addcmul(log_kappa, beta, joint.logsumexp(1))
    return Pairs(*batch.pairs.split(1, dim=1)).losses(scores, high, low).sum(2)


@tiled
def gradient_sums(candidates: CandidateBatch, batch: SampleBatch) -> Tensor:
    """Half of `plain`'s gradient at the centre, at a third of autograd's operations.

    Returns `[problems, 4 + components · statistics]`. With g the derivative of a sample's loss by
    its score, these are the sums of g and of g times the score; the derivatives by the two soft
    targets; and the sums of g times each component's share of `lifted`.
    """
    log_kappa, beta, targets = candidates.scalars.split([1, 1, 2], dim=2)
    sign, rivals, weights, rival_weights = batch.pairs.split(1, dim=1)
    terms = product(candidates.rows, batch.lifted)[:, :, 0]
    if terms.shape[1] == 1:
        log_p = terms
        shares = None
    else:
        log_p = terms.amax(1, keepdim=True)
        shares = terms.sub_(log_p).clamp_(min=-30).exp_()
        total = shares.sum(1, keepdim=True)
        log_p += total.log()
    scores = torch.addcmul(log_kappa, beta, log_p)
    rate = scores.clamp(-40, 3.5).exp_()
    minus_f = rate.neg().expm1_()
    has_target = torch.cat([sign, -sign], dim=1).relu_()

    by_target = minus_f.baddbmm(targets, has_target).mul_(sign).relu_().mul_(weights).mul_(sign)
    by_score = (
        (scores - rivals).mul_(sign).sub_(RIVAL_MARGIN).clamp_(max=0).mul_(rival_weights).mul_(sign)
    )
    by_score.addcmul_(by_target, rate.addcmul_(rate, minus_f), value=-1)
    by_terms = by_score if shares is None else shares.mul_(by_score / total)
    if batch.lifted.shape[1] > 1:
        sums = by_terms[:, :, None] @ batch.lifted.mT
    else:
        sums = torch.bmm(by_terms, batch.lifted[:, 0].mT)
    parts = (
        by_score.sum(2),
        (by_score @ scores.mT)[:, 0],
        (by_target @ has_target.mT)[:, 0],
        sums.flatten(1),
    )
    return torch.cat(parts, dim=1)
