"""The loss of a batch of candidates on a batch of samples. `plain` is the definition; the others equal it."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from softmmp_torch.softmmp.loss import RIVAL_MARGIN, Loss, Pairs

BITS = 1 / math.log(2)
"""In one nat. Terms are in bits, since `exp2` is the faster exponential."""
SHIFT = math.log2(BITS)
"""Eq. 1 is 1 - f = 2^(-2^u), with u = BITS·score + SHIFT."""


class CandidateBatch(NamedTuple):
    """A few problems' candidates. Each tensor is `[problems, population, ...]`."""

    coefficients: Tensor
    log_kappa: Tensor
    beta: Tensor
    high: Tensor
    low: Tensor


@dataclass(frozen=True)
class SampleBatch:
    """Some of those problems' samples, with all that can be worked out once for a whole round."""

    loss: Loss
    pairs: Pairs
    lifted: Tensor
    """`[problems, 1 or components, statistics, samples]`: BITS·[z², z, 1] in each set of axes."""
    base: Tensor
    """`[problems, 1, components, statistics]`: the coefficients with which the round began."""
    spare: dict[torch.Size, Tensor] = field(default_factory=dict)
    """A buffer that all batches share. Fresh memory would cost more page faults than arithmetic."""

    @functools.cached_property
    def goals(self) -> Tensor:
        """A sample falls short of its lead over the rival by goal - sign·u."""
        return BITS * RIVAL_MARGIN + self.pairs.sign * (BITS * self.pairs.rivals + SHIFT)

    @functools.cached_property
    def score_goals(self) -> Tensor:
        """The same, by goal - sign·BITS·score."""
        return self.goals - self.pairs.sign * SHIFT

    @functools.cached_property
    def weights(self) -> tuple[Tensor, Tensor]:
        """`[problems, samples, 1]`: of the squared shortfalls from the soft target, and from the lead."""
        of_leads = self.loss.rival_weight / BITS**2 * self.pairs.rival_weights
        return ((1 - self.loss.omega) * self.pairs.weights).mT, of_leads.mT

    @functools.cached_property
    def own(self) -> Tensor:
        return self.pairs.sign > 0

    @functools.cached_property
    def slopes(self) -> tuple[Tensor, Tensor, Tensor]:
        """For `slopes`: both kinds of weight with their signs, and which soft target each sample has."""
        of_targets, of_leads = (2 * weights.mT * self.pairs.sign for weights in self.weights)
        return of_targets, -BITS * of_leads, torch.cat([self.own, ~self.own], dim=1).mT.to(of_targets)

    @functools.cached_property
    def coarse(self) -> tuple[Tensor, Tensor]:
        """The samples in bfloat16, and the terms of `base` in float32."""
        return self.lifted.bfloat16(), product(self.base, self.lifted)


Kernel = Callable[[CandidateBatch, SampleBatch], Tensor]
"""The loss of each candidate: `[problems, population]`."""


def product(coefficients: Tensor, lifted: Tensor) -> Tensor:
    """Each component's log-density in bits, `[problems, population, components, samples]`."""
    if lifted.shape[1] > 1:
        return (coefficients.transpose(1, 2) @ lifted).transpose(1, 2)
    rows, samples = coefficients.flatten(1, 2), lifted.shape[3]
    if rows.is_cpu and rows.dtype == torch.float32 and min(rows.shape[1:]) >= 32 and samples >= 1024:
        # The same product, but by oneDNN, which unlike MKL uses the whole width of an AMD processor.
        terms = functional.conv1d(
            lifted.reshape(1, -1, samples), rows.flatten(0, 1)[..., None], groups=len(rows)
        )
    else:
        terms = torch.bmm(rows, lifted[:, 0])
    return terms.view(*coefficients.shape[:3], samples)


def plain(candidates: CandidateBatch, batch: SampleBatch) -> Tensor:
    """The one that autograd can follow."""
    log_p = (product(candidates.coefficients, batch.lifted) / BITS).logsumexp(2)
    return batch.loss.of_pairs(
        candidates.log_kappa + candidates.beta * log_p, batch.pairs, candidates.high, candidates.low
    ).sum(2)


def in_float32(candidates: CandidateBatch, batch: SampleBatch, finish: Callable[..., Tensor]) -> Tensor:
    return finish(
        product(candidates.coefficients, batch.lifted),
        *candidates[1:],
        batch.pairs.sign,
        batch.goals,
        *batch.weights,
    )


def in_bfloat16(candidates: CandidateBatch, batch: SampleBatch, finish: Callable[..., Tensor]) -> Tensor:
    """Rounding a whole term would swamp the differences between offspring, and reorder them.

    So only their differences from their mean are rounded. The way from the base to that mean is
    rounded too, but alike for all of them.
    """
    lifted, base_terms = batch.coarse
    mean = candidates.coefficients.mean(1, keepdim=True)
    moves = product(torch.cat([mean - batch.base, candidates.coefficients - mean], dim=1).bfloat16(), lifted)
    if (shape := moves[:, 1:].shape) not in batch.spare:
        batch.spare[shape] = base_terms.new_empty(shape)
    terms = batch.spare[shape].copy_(moves[:, 1:]).add_(base_terms + moves[:, :1])
    return finish(terms, *candidates[1:], batch.pairs.sign, batch.goals, *batch.weights)


def in_place(
    terms: Tensor,
    log_kappa: Tensor,
    beta: Tensor,
    high: Tensor,
    low: Tensor,
    sign: Tensor,
    goals: Tensor,
    weights: Tensor,
    rival_weights: Tensor,
) -> Tensor:
    """The steps after the product. Each overwrites the last one's result, which stays in the cache."""
    log_p = terms[:, :, 0]
    if terms.shape[2] > 1:
        log_p = terms.amax(2)
        log_p += terms.sub_(log_p[:, :, None]).clamp_(min=-43).exp2_().sum(2).log2_()
    u = log_p.mul_(beta).add_(log_kappa + SHIFT / BITS, alpha=BITS)
    total = torch.addcmul(goals, sign, u, value=-1).relu_().square_() @ rival_weights
    complement = u.clamp_(-60, 6).exp2_().neg_().exp2_()
    middle = high.lerp(low, 0.5)
    shortfall = complement.add_(middle - 1).mul_(sign).add_(high - middle)
    return total.baddbmm_(shortfall.relu_().square_(), weights)[..., 0]


@functools.cache
def compiled() -> Callable[..., Tensor]:
    """`in_place`, fused. The first call waits for the compiler."""
    return torch.compile(in_place)


def slopes(candidates: CandidateBatch, batch: SampleBatch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`plain`'s gradient for one candidate, at a third of autograd's operations.

    Each sample has a slope along its score. Returns the sums of that slope times each component's
    share of `lifted`, times 1 and times the score; then the slopes along the two soft targets.
    """
    terms = product(candidates.coefficients, batch.lifted)[:, 0]
    if terms.shape[1] == 1:
        log_p, shares = terms, None
    else:
        log_p = terms.amax(1, keepdim=True)
        shares = terms.sub_(log_p).clamp_(min=-43).exp2_()
        total = shares.sum(1, keepdim=True)
        log_p += total.log2()
    scores = torch.addcmul(candidates.log_kappa, candidates.beta, log_p, value=1 / BITS)
    rate = scores.clamp(-40, 3.5).exp_()
    minus_f = rate.neg().expm1_()

    sign, (of_targets, of_leads, which) = batch.pairs.sign, batch.slopes
    along_target = (
        torch.where(batch.own, candidates.high, candidates.low)
        .add_(minus_f)
        .mul_(sign)
        .relu_()
        .mul_(of_targets)
    )
    along_score = torch.addcmul(batch.score_goals, sign, scores, value=-BITS).relu_().mul_(of_leads)
    along_score.addcmul_(along_target, rate.addcmul_(rate, minus_f), value=-1)
    along_terms = along_score if shares is None else shares.mul_(along_score / total)
    if batch.lifted.shape[1] > 1:
        sums = (along_terms[:, :, None] @ batch.lifted.mT)[:, :, 0]
    else:
        sums = torch.bmm(along_terms, batch.lifted[:, 0].mT)
    return sums, along_score.sum(2), (along_score @ scores.mT)[:, 0], (along_target @ which)[:, 0]
