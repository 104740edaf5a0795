"""The whole fitness as one Triton kernel, so that no `[offspring, components, samples]` tile
reaches memory.

As in `in_bfloat16`, the tensor cores see only the offspring's moves from their centre, here
in TF32. Each program takes a block of one problem's offspring through a block of its samples, one
component after the other, with a running log-sum-exp.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from softmmp_torch.optim.cmaes import both_signs
from softmmp_torch.optim.compiled import as_operator
from softmmp_torch.softmmp.evaluator.kernels import CandidateBatch, SampleBatch, product
from softmmp_torch.softmmp.loss import RIVAL_MARGIN

BLOCKS = {"OFFSPRING": 32, "SAMPLES": 128, "STATISTICS": 32}


@triton.jit
def fitness(  # type: ignore[no-untyped-def]
    moves,  # [problems, components, population, statistics]
    centre_terms,  # [problems, components, samples]
    lifted,  # [problems, sets, statistics, samples]
    offsets,  # These two as in CandidateBatch
    scalars,
    pairs,  # As in SampleBatch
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
    MARGIN: tl.constexpr,
):
    blocks = tl.cdiv(samples, SAMPLES)
    problem = (tl.program_id(0) // blocks).to(tl.int64)
    block = tl.program_id(0) % blocks
    offspring = tl.program_id(1) * OFFSPRING + tl.arange(0, OFFSPRING)
    sample = block * SAMPLES + tl.arange(0, SAMPLES)
    born = offspring < population
    drawn = sample < samples
    row = problem * population + offspring

    largest = tl.full((OFFSPRING, SAMPLES), -3e38, tl.float32)
    total = tl.zeros((OFFSPRING, SAMPLES), tl.float32)
    for k in range(components):
        terms = tl.zeros((OFFSPRING, SAMPLES), tl.float32)
        move = (problem * components + k) * population + offspring
        for first in range(0, statistics, STATISTICS):
            s = first + tl.arange(0, STATISTICS)
            of_moves = (move * statistics)[:, None] + s[None, :]
            of_lifted = (((problem * sets + k % sets) * statistics + s) * samples)[
                :, None
            ] + sample[None, :]
            left = tl.load(moves + of_moves, born[:, None] & (s < statistics)[None, :], 0.0)
            right = tl.load(lifted + of_lifted, (s < statistics)[:, None] & drawn[None, :], 0.0)
            terms = tl.dot(left, right, terms, input_precision=PRECISION)
        terms += tl.load(centre_terms + (problem * components + k) * samples + sample, drawn, 0.0)[
            None, :
        ]
        terms += tl.load(offsets + move, born, 0.0)[:, None]
        higher = tl.maximum(largest, terms)
        total = total * tl.exp(largest - higher) + tl.exp(terms - higher)
        largest = higher

    log_kappa = tl.load(scalars + 4 * row, born, 0.0)
    beta = tl.load(scalars + 4 * row + 1, born, 0.0)
    high = tl.load(scalars + 4 * row + 2, born, 0.0)
    low = tl.load(scalars + 4 * row + 3, born, 0.0)
    pair = 4 * problem * samples + sample
    sign = tl.load(pairs + pair, drawn, 0.0)
    rivals = tl.load(pairs + pair + samples, drawn, 0.0)
    score = log_kappa[:, None] + beta[:, None] * (largest + tl.log(total))
    f = 1 - tl.exp(-tl.exp(tl.minimum(score, 4.0)))  # Eq. 1
    of_target = tl.where(sign[None, :] > 0, high[:, None] - f, f - low[:, None])
    of_lead = MARGIN - sign[None, :] * (score - rivals[None, :])
    # Unlike `maximum`, this keeps NaN, by which a broken offspring comes last.
    of_target = tl.where(of_target < 0, 0.0, of_target)
    of_lead = tl.where(of_lead < 0, 0.0, of_lead)
    losses = of_target * of_target * tl.load(pairs + pair + 2 * samples, drawn, 0.0)[None, :]
    losses += of_lead * of_lead * tl.load(pairs + pair + 3 * samples, drawn, 0.0)[None, :]
    tl.store(sums + row * blocks + block, tl.sum(losses, 1), born)


def precision_for(backend: str) -> str:
    """The precision of the kernel's products on this GPU. Most of AMD's have no TF32."""
    return "tf32" if backend == "cuda" else "ieee"


@as_operator(lambda rows, offsets, scalars, *_: scalars.new_empty(scalars.shape[:2]))
def triton_losses(
    rows: Tensor, offsets: Tensor, scalars: Tensor, lifted: Tensor, pairs: Tensor
) -> Tensor:
    problems, components, population = offsets.shape
    _, sets, statistics, samples = lifted.shape
    moves = both_signs(rows[:, :, 1:], population, dim=2)
    centre_terms = product(rows[:, :, :1], lifted)
    inputs = moves, centre_terms, lifted, offsets, scalars, pairs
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
            MARGIN=RIVAL_MARGIN,
        )
    return sums.sum(2)


def fused(candidates: CandidateBatch, batch: SampleBatch) -> Tensor:
    return triton_losses(*candidates, batch.lifted, batch.pairs)
