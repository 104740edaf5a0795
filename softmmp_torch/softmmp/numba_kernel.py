"""`kernels.in_place` as one compiled loop, for the CPU.

The library's exp2 and log2 would stop LLVM from vectorising it, so both are polynomials here. It runs
on one thread, as Numba's own pool would compete with torch's.
"""

import math
from contextlib import suppress

import numba
import numpy as np
import torch
from numpy import float32, int32
from torch import Tensor

from softmmp_torch.softmmp.kernels import BITS, SHIFT

EXP2_SERIES = tuple(float32(math.log(2) ** n / math.factorial(n)) for n in range(6, -1, -1))
LOG2_SERIES = tuple(float32(2 * BITS / n) for n in (7, 5, 3, 1))
"""Of the inverse hyperbolic tangent. Both reach float32's precision, and start at the highest power."""
MANTISSA_BITS, EXPONENT_BIAS = 23, 127
ROOT_HALF = int(float32(0.5**0.5).view(int32))

# Sums may be reordered, but NaN must survive: it is how a broken offspring comes last.
jit = numba.njit(fastmath={"reassoc", "contract", "nsz", "arcp"}, error_model="numpy", nogil=True)


@jit
def _at_least(x: float32, least: float) -> float32:
    return float32(least) if x < float32(least) else x


@jit
def _horner(series: tuple[float32, ...], x: float32) -> float32:
    value = series[0]
    for place in range(1, len(series)):
        value = value * x + series[place]
    return value


@jit
def _exp2(x: float32) -> float32:
    whole = np.rint(x)
    return _horner(EXP2_SERIES, x - whole) * int32(int32(whole) + EXPONENT_BIAS << MANTISSA_BITS).view(
        float32
    )


@jit
def _log2(x: float32) -> float32:
    whole = int32(float32(x).view(int32) - ROOT_HALF >> MANTISSA_BITS)
    rest = x * int32(EXPONENT_BIAS - whole << MANTISSA_BITS).view(float32)
    z = (rest - float32(1)) / (rest + float32(1))
    return float32(whole) + z * _horner(LOG2_SERIES, z * z)


@jit
def _losses(terms: np.ndarray, rows: np.ndarray, candidates: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """`rows[problem, candidate, component]` says where in `terms[rows, samples]` a component lies."""
    problems, population, _ = rows.shape
    count, losses = terms.shape[1], np.empty((problems, population), float32)
    top, total = np.empty(count, float32), np.empty(count, float32)
    for p, c in np.ndindex(problems, population):
        top.fill(-np.inf)
        total.fill(0)
        for row in rows[p, c]:
            for s in range(count):
                top[s] = top[s] if top[s] > terms[row, s] else terms[row, s]
        for row in rows[p, c]:
            for s in range(count):
                total[s] += _exp2(_at_least(terms[row, s] - top[s], -43))

        log_kappa, beta, high, low = candidates[p, c]
        offset, middle, loss = float32(BITS * log_kappa + SHIFT), float32((high + low) / 2), float32(0)
        signs, goals, weights, rival_weights = samples[0, p], samples[1, p], samples[2, p], samples[3, p]
        for s in range(count):
            u = beta * (top[s] + _log2(total[s])) + offset
            lead = _at_least(goals[s] - signs[s] * u, 0)
            complement = _exp2(-_exp2(-_at_least(-_at_least(u, -60), -6)))
            shortfall = _at_least(signs[s] * (complement + middle - float32(1)) + high - middle, 0)
            loss += weights[s] * shortfall * shortfall + rival_weights[s] * lead * lead
        losses[p, c] = loss
    return losses


with suppress(RuntimeError):  # With no folder that it can write to, each process compiles for itself.
    _losses.enable_caching()


def finish(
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
    problems, population, components, count = terms.shape
    rows: np.ndarray = np.arange(problems * population * components)
    if terms.is_contiguous():
        rows = rows.reshape(problems, population, components)
    else:  # Components with axes of their own come out of the product first.
        terms, rows = (
            terms.transpose(1, 2),
            rows.reshape(problems, components, population).swapaxes(1, 2).copy(),
        )
    candidates = torch.cat(torch.broadcast_tensors(log_kappa, beta, high, low), dim=2)
    samples = torch.stack([sign[:, 0], goals[:, 0], weights[..., 0], rival_weights[..., 0]])
    flat = terms.reshape(rows.size, count)
    return torch.from_numpy(_losses(flat.numpy(), rows, candidates.numpy(), samples.numpy()))
