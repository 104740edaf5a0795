"""The loss of a batch of candidates on a batch of samples: a matrix product, and the steps after it.

`plain` is the definition of those steps. The Numba and the Triton kernel equal it.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from softmmp_torch.optim.cmaes import both_signs
from softmmp_torch.softmmp.loss import RIVAL_MARGIN, Loss, Pairs


class CandidateBatch(NamedTuple):
    """A few problems' candidates. Each is a centre plus a move.

    With fewer moves than candidates, the later candidates are the centre minus the first moves. Such a
    mirrored pair shares one row of the product.
    """

    rows: Tensor
    """`[problems, components, 1 + moves, statistics]`: the centre's coefficients, then the moves'."""
    offsets: Tensor
    """`[problems, components, candidates]`: what a component's log-density has besides."""
    scalars: Tensor
    """`[problems, candidates, 4]`: log κ, β, and the high and the low soft target."""


@dataclass(frozen=True)
class SampleBatch:
    """Some of those problems' samples, with all that can be worked out once for a whole round."""

    loss: Loss
    pairs: Pairs
    lifted: Tensor
    """`[problems, 1 or components, statistics, samples]`: [z², z, 1] in each set of axes."""
    base: Tensor
    """`[problems, components, 1, statistics]`: the coefficients with which the round began."""

    @functools.cached_property
    def columns(self) -> Tensor:
        """`[problems, 4, samples]`: the sign, the rival's score, and the weights of the two shortfalls."""
        loss, pairs = self.loss, self.pairs
        weights = (1 - loss.omega) * pairs.weights, loss.rival_weight * pairs.rival_weights
        return torch.cat([pairs.sign, pairs.rivals, *weights], dim=1)

    @functools.cached_property
    def targets(self) -> Tensor:
        """`[problems, 2, samples]`: 1 for the soft target that a sample has, high or low."""
        return torch.cat([self.pairs.sign, -self.pairs.sign], dim=1).relu()

    @functools.cached_property
    def coarse(self) -> tuple[Tensor, Tensor]:
        """The samples in bfloat16, and the terms of `base` in float32."""
        return self.lifted.bfloat16(), product(self.base, self.lifted)

    def prepare(self, coarse: bool) -> None:
        """Fill the caches that a kernel will ask for."""
        _ = self.columns, coarse and self.coarse


Kernel = Callable[[CandidateBatch, SampleBatch], Tensor]
"""The loss of each candidate: `[problems, candidates]`."""
Finish = Callable[[Tensor, CandidateBatch, SampleBatch], Tensor]
"""The same, given the product of the candidates' rows."""


def product(rows: Tensor, lifted: Tensor) -> Tensor:
    """`[problems, components, rows, samples]`."""
    if lifted.shape[1] > 1:
        return rows @ lifted
    flat, samples = rows.flatten(1, 2), lifted.shape[3]
    if flat.is_cpu and flat.dtype == torch.float32 and min(flat.shape[1:]) >= 16 and samples >= 1024:
        # The same product, but by oneDNN, which unlike MKL uses the whole width of an AMD processor.
        terms = functional.conv1d(
            lifted.reshape(1, -1, samples), flat.flatten(0, 1)[..., None], groups=len(flat)
        )
    else:
        terms = torch.bmm(flat, lifted[:, 0])
    return terms.view(*rows.shape[:3], samples)


def plain(terms: Tensor, candidates: CandidateBatch, batch: SampleBatch) -> Tensor:
    log_kappa, beta, high, low = candidates.scalars.split(1, dim=2)
    joint = (
        both_signs(terms[:, :, 1:], beta.shape[1], dim=2)
        .add_(terms[:, :, :1])
        .add_(candidates.offsets[..., None])
    )
    scores = torch.addcmul(log_kappa, beta, joint.logsumexp(1))
    return batch.loss.of_pairs(scores, batch.pairs, high, low).sum(2)


@functools.cache
def compiled() -> Finish:
    """`plain`, fused. The first call waits for the compiler."""
    return torch.compile(plain)


def in_float32(candidates: CandidateBatch, batch: SampleBatch, finish: Finish = plain) -> Tensor:
    return finish(product(candidates.rows, batch.lifted), candidates, batch)


def in_bfloat16(candidates: CandidateBatch, batch: SampleBatch, finish: Finish = plain) -> Tensor:
    """Rounding a whole term would swamp the differences between offspring, and reorder them.

    So only the moves are rounded. The way from the base to the centre is too, but alike for all.
    """
    lifted, base_terms = batch.coarse
    rows = candidates.rows.bfloat16()
    rows[:, :, :1] = candidates.rows[:, :, :1] - batch.base
    terms = product(rows, lifted).float()
    terms[:, :, :1] += base_terms
    return finish(terms, candidates, batch)


def slopes(candidates: CandidateBatch, batch: SampleBatch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`plain`'s gradient at the centre, at a third of autograd's operations.

    Each sample has a slope along its score. Returns the sums of that slope times each component's
    share of `lifted`, times 1 and times the score; then the slopes along the two soft targets.
    """
    log_kappa, beta, targets = candidates.scalars.split([1, 1, 2], dim=2)
    sign, rivals, weights, rival_weights = batch.columns.split(1, dim=1)
    terms = product(candidates.rows, batch.lifted)[:, :, 0]
    if terms.shape[1] == 1:
        log_p, shares = terms, None
    else:
        log_p = terms.amax(1, keepdim=True)
        shares = terms.sub_(log_p).clamp_(min=-30).exp_()
        total = shares.sum(1, keepdim=True)
        log_p += total.log()
    scores = torch.addcmul(log_kappa, beta, log_p)
    rate = scores.clamp(-40, 3.5).exp_()
    minus_f = rate.neg().expm1_()

    along_target = minus_f.baddbmm(targets, batch.targets).mul_(sign).relu_().mul_(weights).mul_(2 * sign)
    along_score = (rivals - scores).mul_(sign).add_(RIVAL_MARGIN).relu_().mul_(rival_weights).mul_(-2 * sign)
    along_score.addcmul_(along_target, rate.addcmul_(rate, minus_f), value=-1)
    along_terms = along_score if shares is None else shares.mul_(along_score / total)
    if batch.lifted.shape[1] > 1:
        sums = (along_terms[:, :, None] @ batch.lifted.mT)[:, :, 0]
    else:
        sums = torch.bmm(along_terms, batch.lifted[:, 0].mT)
    return sums, along_score.sum(2), (along_score @ scores.mT)[:, 0], (along_target @ batch.targets.mT)[:, 0]
