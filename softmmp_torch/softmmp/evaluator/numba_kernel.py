"""The evaluator on the CPU: it lays the samples out for the compiled loops, and runs those in
threads."""

import ctypes
from collections import deque
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import pairwise, starmap
from typing import Any

import torch
from numpy import float32
from torch import Tensor
from torch.nn import functional

from softmmp_torch.optim.compiled import as_operator
from softmmp_torch.softmmp.evaluator import numba_loops
from softmmp_torch.softmmp.evaluator.base import Evaluator
from softmmp_torch.softmmp.evaluator.kernels import LOSS_COST, CandidateBatch, SampleBatch
from softmmp_torch.softmmp.evaluator.numba_loops import CHUNK
from softmmp_torch.softmmp.loss import RIVAL_MARGIN

MIN_PARTS = 64
"""The problems' samples are cut into at least this many parts in all, whatever the number of
threads."""
MIN_TASK = 2**24
"""Fewer multiply-adds than this are done before another thread would wake."""
_OPENMP_PARALLEL = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
"""Runs a function on torch's own threads, on Linux. Those spin while they wait, and would slow any
others."""


@dataclass(frozen=True)
class Chunks:
    """A `SampleBatch` in chunks of samples. It holds z alone, which the loops square as they load
    it."""

    pairs: Tensor
    """`[problems, chunks, 4, CHUNK]`."""
    z: Tensor
    """`[problems, chunks, 1 or components, features, CHUNK]`."""

    @classmethod
    def of(cls, pairs: Tensor, blocks: Iterable[Tensor]) -> "Chunks":
        def chunked(tensor: Tensor) -> Tensor:
            padded = functional.pad(tensor, (0, -tensor.shape[-1] % CHUNK))
            return (
                padded.unflatten(-1, (padded.shape[-1] // CHUNK, CHUNK)).movedim(-2, 1).contiguous()
            )

        return cls(chunked(pairs), torch.cat(list(map(chunked, blocks))))

    def joined(self) -> SampleBatch:
        pairs, z = (tensor.movedim(1, -2).flatten(-2) for tensor in (self.pairs, self.z))
        return SampleBatch.of(pairs, [z])


@dataclass(frozen=True)
class NumbaEvaluator(Evaluator):
    samples: Any
    rounds_moves: bool = False
    """Whether mirrored offspring's differences from their mean are multiplied in bfloat16."""

    def __call__(self, x: Tensor) -> Tensor:
        if x.requires_grad:
            return Evaluator(self.space, self.loss, self.samples.joined())(x)
        *candidates, of_model = numba_decode(x, *self._space_arguments(x.shape[1]))
        return self.losses(CandidateBatch(*candidates)).add_(of_model)

    def mirrored(self, x: Tensor, steps: Tensor, population: int) -> Tensor:
        *candidates, of_model = numba_mirror(x, steps, *self._space_arguments(population))
        return self.losses(CandidateBatch(*candidates), self.rounds_moves).add_(of_model)

    def _space_arguments(self, population: int) -> tuple[list[Tensor], list[int], float, float]:
        """What the loops that make a `CandidateBatch` must know of the search space and the
        loss."""
        space = self.space
        bounds = space.lower, space.upper
        constants = [space.origin, space.units, *bounds, space.pivot.flatten(), self.penalties]
        return constants, [population, *space.shape], space.floor, self.loss.omega

    def losses(self, candidates: CandidateBatch, rounds: bool = False) -> Tensor:
        return numba_losses(*candidates, rounds, self.samples.z, self.samples.pairs)

    def gradient_sums(self, centre: CandidateBatch) -> Tensor:
        return numba_gradient_sums(centre.rows, centre.scalars, self.samples.z, self.samples.pairs)


def _empty_candidates(
    x: Tensor, steps: Tensor, space: list[Tensor], shape: list[int], *_: float
) -> list[Tensor]:
    population, components, features = shape
    rows = components, 1 + steps.shape[1], 2 * features + 1
    shapes = rows, (components, population), (population, 4), (population,)
    return [x.new_empty(len(x), *each) for each in shapes]


@as_operator(_empty_candidates)
def numba_mirror(
    x: Tensor, steps: Tensor, space: list[Tensor], shape: list[int], floor: float, omega: float
) -> list[Tensor]:
    outputs = _empty_candidates(x, steps, space, shape)
    arguments = x, steps, *space, float32(floor), float32(omega), *outputs
    _in_threads(numba_loops.mirror, arguments, len(x), LOSS_COST * steps.numel())
    return outputs


@as_operator(lambda x, *rest: _empty_candidates(x, x, *rest))
def numba_decode(
    x: Tensor, space: list[Tensor], shape: list[int], floor: float, omega: float
) -> list[Tensor]:
    outputs = _empty_candidates(x, x, space, shape)
    arguments = x, *space, float32(floor), float32(omega), *outputs
    _in_threads(numba_loops.decode, arguments, len(x), LOSS_COST * x.numel() // 10)
    return outputs


@as_operator(lambda rows, offsets, scalars, *_: scalars.new_empty(scalars.shape[:2]))
def numba_losses(
    rows: Tensor, offsets: Tensor, scalars: Tensor, rounds: bool, z: Tensor, pairs: Tensor
) -> Tensor:
    inputs = rows, offsets, scalars, int(rounds and numba_loops.HAS_BFLOAT16), z, pairs
    return _summed(numba_loops.losses, inputs, scalars.shape[1])


@as_operator(lambda rows, *_: rows.new_empty(len(rows), 4 + rows[0].numel()))
def numba_gradient_sums(rows: Tensor, scalars: Tensor, z: Tensor, pairs: Tensor) -> Tensor:
    return _summed(numba_loops.gradient_sums, (rows, scalars, z, pairs), 4 + rows[0].numel())


def numba_log_densities(rows: Tensor, z: Tensor) -> Tensor:
    """`[problems, candidates, samples]`, from `[problems, components, candidates, statistics]` and
    `[problems, sets, features, samples]`."""
    problems, _, candidates, _ = rows.shape
    samples = z.shape[3]
    out = rows.new_empty(problems, candidates, samples)
    chunks = problems * -(-samples // CHUNK)
    _in_threads(numba_loops.log_densities, (rows, z, out), chunks, rows.numel() * samples)
    return out


def _summed(loop: Any, inputs: tuple[Any, ...], width: int) -> Tensor:
    """`[problems, width]`: what a loop adds up over the samples."""
    rows = inputs[0]
    chunks = inputs[-1].shape[1]
    parts = rows.new_zeros(len(rows), max(1, min(chunks, -(-MIN_PARTS // len(rows)))), width)
    work = rows.shape[:3].numel() * (rows.shape[3] + LOSS_COST) * chunks * CHUNK
    _in_threads(loop, (*inputs, float32(RIVAL_MARGIN), parts), parts.shape[:2].numel(), work)
    return parts.sum(1)


def _in_threads(loop: Any, arguments: tuple[Any, ...], count: int, work: int) -> None:
    """Share `range(count)` among as many threads as torch has. Each takes the next task when it is
    free."""
    arrays = [each.contiguous().numpy() if isinstance(each, Tensor) else each for each in arguments]
    threads = torch.get_num_threads()
    done = deque[None]()
    tasks = min(count, 32 * threads, 1 + work // MIN_TASK) if threads > 1 else 1
    bounds = pairwise([count * task // tasks for task in range(tasks + 1)])
    # No Python code runs in this, so no interrupt can be raised where OpenMP would swallow it.
    take_tasks = partial(done.extend, starmap(partial(loop, *arrays), bounds))
    if tasks == 1:
        take_tasks()
    elif _OPENMP_PARALLEL:
        _OPENMP_PARALLEL(ctypes.CFUNCTYPE(None)(take_tasks), None, threads, 0)
    else:
        with ThreadPoolExecutor(threads) as pool:
            for _ in range(threads):
                pool.submit(take_tasks)
    if len(done) < tasks:  # Only an allocation can fail in the loops.
        raise MemoryError("Out of memory. Lower the optimizer's population.")
