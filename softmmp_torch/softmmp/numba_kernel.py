"""`kernels.plain` as one compiled loop, for the CPU.

The library's exp and log would stop LLVM from vectorising it, so both are polynomials here.
"""

import functools
import math
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numba
import numpy as np
import torch
from numpy import float32, int32
from torch import Tensor

from softmmp_torch.nn.tiling import slices
from softmmp_torch.softmmp.kernels import CandidateBatch, SampleBatch
from softmmp_torch.softmmp.loss import RIVAL_MARGIN

LOG_2 = math.log(2)
EXP2_SERIES = tuple(float32(LOG_2**n / math.factorial(n)) for n in range(5, -1, -1))
LOG_SERIES = tuple(float32(2 / n) for n in (7, 5, 3, 1))
"""Of the inverse hyperbolic tangent. Both are good to six digits, and start at the highest power."""
MANTISSA_BITS, EXPONENT_BIAS = 23, 127
ROOT_HALF = int(float32(0.5**0.5).view(int32))
MIN_TERMS_PER_THREAD = 2**17
"""Fewer are done before a thread would wake."""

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
def _power_of_two(exponent: int32) -> float32:
    return int32(exponent + EXPONENT_BIAS << MANTISSA_BITS).view(float32)


@jit
def _exp(x: float32) -> float32:
    bits = _at_least(x, -30) * float32(1 / LOG_2)
    whole = np.rint(bits)
    return _horner(EXP2_SERIES, bits - whole) * _power_of_two(int32(whole))


@jit
def _log(x: float32) -> float32:
    whole = int32(float32(x).view(int32) - ROOT_HALF >> MANTISSA_BITS)
    rest = x * _power_of_two(-whole)
    z = (rest - float32(1)) / (rest + float32(1))
    return float32(whole) * float32(LOG_2) + z * _horner(LOG_SERIES, z * z)


@jit
def _losses(terms: np.ndarray, offsets: np.ndarray, scalars: np.ndarray, columns: np.ndarray) -> np.ndarray:
    (problems, components, rows, samples), candidates = terms.shape, scalars.shape[1]
    losses = np.empty((problems, candidates), float32)
    top, total = np.empty(samples, float32), np.empty(samples, float32)
    for p, c in np.ndindex(problems, candidates):
        row, side = 1 + c % (rows - 1), float32(1 if c < rows - 1 else -1)
        for k in range(components):  # A running log-sum-exp: the sum is total·exp(top).
            centre, move, offset = terms[p, k, 0], terms[p, k, row], offsets[p, k, c]
            for s in range(samples):
                term = centre[s] + side * move[s] + offset
                if k == 0:
                    top[s], total[s] = term, 1
                else:
                    ratio, rises = _exp(-abs(term - top[s])), term > top[s]
                    total[s] = total[s] * ratio + float32(1) if rises else total[s] + ratio
                    top[s] = np.fmax(term, top[s])

        log_kappa, beta, high, low = scalars[p, c]
        signs, rivals, weights, rival_weights = columns[p, 0], columns[p, 1], columns[p, 2], columns[p, 3]
        loss = float32(0)
        for s in range(samples):
            score = log_kappa + beta * (top[s] + _log(total[s]))
            f = float32(1) - _exp(-_exp(-_at_least(-score, -4)))  # Eq. 1
            of_target = _at_least(high - f if signs[s] > 0 else f - low, 0)
            of_lead = _at_least(float32(RIVAL_MARGIN) - signs[s] * (score - rivals[s]), 0)
            loss += weights[s] * of_target * of_target + rival_weights[s] * of_lead * of_lead
        losses[p, c] = loss
    return losses


with suppress(RuntimeError):  # With no folder that it can write to, each process compiles for itself.
    _losses.enable_caching()
# Now, or the first generation would be charged for it in a budget of seconds.
_losses.compile(tuple(numba.types.Array(numba.float32, axes, "C") for axes in (4, 3, 3, 3)))


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """A forked process has none of its parent's threads. Numba's own pool would spin beside torch's."""
    return ThreadPoolExecutor(os.cpu_count())


def finish(terms: Tensor, candidates: CandidateBatch, batch: SampleBatch) -> Tensor:
    arrays = [part.contiguous().numpy() for part in (terms, *candidates[1:], batch.columns)]
    threads = min(torch.get_num_threads(), 1 + terms.numel() // MIN_TERMS_PER_THREAD)
    own, *others = slices(len(terms), -(-len(terms) // threads))
    later = [_pool(os.getpid()).submit(_losses, *(each[part] for each in arrays)) for part in others]
    first = _losses(*(each[own] for each in arrays))
    return torch.from_numpy(np.concatenate([first, *(future.result() for future in later)]))
