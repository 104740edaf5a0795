"""The whole fitness as one Triton kernel, so that no `[offspring, components, samples]` tile reaches memory.

As in `in_bfloat16`, the tensor cores see only the offspring's differences from their mean, here
in TF32. Each program takes a block of one problem's offspring through a block of its samples, one
component after the other, with a running log-sum-exp.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from softmmp_torch.softmmp.kernels import BITS, SHIFT, CandidateBatch, SampleBatch, product

BLOCKS = {"OFFSPRING": 32, "SAMPLES": 128, "STATISTICS": 32}


@triton.jit
def fitness(  # type: ignore[no-untyped-def]
    moves,  # [problems, population, components, statistics]
    mean_terms,  # [problems, components, samples]
    lifted,  # [problems, sets, statistics, samples]
    scalars,  # [problems, population, 4]: u at a log-density of 0, β, and the two soft targets
    sign,  # [problems, samples], as are the next three
    goals,
    weights,
    rival_weights,
    sums,  # [problems, population, blocks of samples]
    population,
    samples,
    components: tl.constexpr,
    statistics: tl.constexpr,
    sets: tl.constexpr,
    OFFSPRING: tl.constexpr,
    SAMPLES: tl.constexpr,
    STATISTICS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    blocks = tl.cdiv(samples, SAMPLES)
    problem, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    offspring = tl.program_id(1) * OFFSPRING + tl.arange(0, OFFSPRING)
    sample = block * SAMPLES + tl.arange(0, SAMPLES)
    born, drawn, row = offspring < population, sample < samples, problem * population + offspring

    largest = tl.full((OFFSPRING, SAMPLES), -3e38, tl.float32)
    total = tl.zeros((OFFSPRING, SAMPLES), tl.float32)
    for k in range(components):
        terms = tl.zeros((OFFSPRING, SAMPLES), tl.float32)
        for first in range(0, statistics, STATISTICS):
            s = first + tl.arange(0, STATISTICS)
            of_moves = ((row * components + k) * statistics)[:, None] + s[None, :]
            of_lifted = (((problem * sets + k % sets) * statistics + s) * samples)[:, None] + sample[None, :]
            left = tl.load(moves + of_moves, born[:, None] & (s < statistics)[None, :], 0.0)
            right = tl.load(lifted + of_lifted, (s < statistics)[:, None] & drawn[None, :], 0.0)
            terms = tl.dot(left, right, terms, input_precision=PRECISION)
        terms += tl.load(mean_terms + (problem * components + k) * samples + sample, drawn, 0.0)[None, :]
        higher = tl.maximum(largest, terms)
        total = total * tl.exp2(largest - higher) + tl.exp2(terms - higher)
        largest = higher

    level, beta = tl.load(scalars + 4 * row, born, 0.0), tl.load(scalars + 4 * row + 1, born, 0.0)
    high, low = tl.load(scalars + 4 * row + 2, born, 0.0), tl.load(scalars + 4 * row + 3, born, 0.0)
    pair = problem * samples + sample
    side = tl.load(sign + pair, drawn, 0.0)[None, :]
    u = level[:, None] + beta[:, None] * (largest + tl.log2(total))
    of_lead = tl.maximum(tl.load(goals + pair, drawn, 0.0)[None, :] - side * u, 0.0)
    f = 1 - tl.exp2(-tl.exp2(tl.minimum(u, 6.0)))  # Eq. 1
    of_target = tl.maximum(tl.where(side > 0, high[:, None] - f, f - low[:, None]), 0.0)
    losses = of_target * of_target * tl.load(weights + pair, drawn, 0.0)[None, :]
    losses += of_lead * of_lead * tl.load(rival_weights + pair, drawn, 0.0)[None, :]
    tl.store(sums + row * blocks + block, tl.sum(losses, 1), born)


def precision_for(backend: str) -> str:
    """Most of AMD's cards have no TF32."""
    return "tf32" if backend == "cuda" else "ieee"


def fused(candidates: CandidateBatch, batch: SampleBatch) -> Tensor:
    problems, population, components, statistics = candidates.coefficients.shape
    _, sets, _, samples = batch.lifted.shape
    mean = candidates.coefficients.mean(1, keepdim=True)
    scalars = torch.cat(
        [BITS * candidates.log_kappa + SHIFT, candidates.beta, candidates.high, candidates.low], dim=2
    )
    inputs = (
        candidates.coefficients - mean,
        product(mean, batch.lifted),
        batch.lifted,
        scalars,
        batch.pairs.sign,
        batch.goals,
        *batch.weights,
    )
    sums = scalars.new_empty(problems, population, triton.cdiv(samples, BLOCKS["SAMPLES"]))
    grid = problems * sums.shape[2], triton.cdiv(population, BLOCKS["OFFSPRING"])
    with torch.cuda.device_of(sums):
        fitness[grid](
            *(each.contiguous() for each in inputs),
            sums,
            population,
            samples,
            components,
            statistics,
            sets,
            **BLOCKS,
            PRECISION=precision_for("hip" if torch.version.hip else "cuda"),
        )
    return sums.sum(2)
