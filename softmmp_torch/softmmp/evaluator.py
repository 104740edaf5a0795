"""The population evaluator: all classes × all offspring × all selected samples, tile by tile."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial, reduce
from itertools import chain
from typing import TypeVar

import torch
from torch import Tensor

from softmmp_torch import distributed
from softmmp_torch.checks import require
from softmmp_torch.devices import has_fast_bfloat16
from softmmp_torch.nn.tiling import slices, tile_shape
from softmmp_torch.optim.cmaes import both_signs
from softmmp_torch.softmmp import kernels
from softmmp_torch.softmmp.kernels import CandidateBatch, Kernel, SampleBatch
from softmmp_torch.softmmp.loss import Loss, Pairs
from softmmp_torch.softmmp.space import SearchSpace

T = TypeVar("T")
KERNELS = "auto", "float32", "bfloat16", "triton"
MIN_BFLOAT16_STATISTICS = 32
"""With fewer statistics the product is cheap, and taking differences would cost more than it saves."""


def choose_kernel(name: str, compile: bool, statistics: int, device: torch.device) -> Kernel:
    if name == "triton":
        require("triton", "kernel='triton'", "pip install triton")
        from softmmp_torch.softmmp.triton_kernel import fused

        return fused
    coarse = name == "bfloat16" or (
        name == "auto" and statistics >= MIN_BFLOAT16_STATISTICS and has_fast_bfloat16(device)
    )
    finish = kernels.compiled() if compile else kernels.plain
    if device.type == "cpu" and not compile:
        from softmmp_torch.softmmp.numba_kernel import finish  # Here, as predicting needs no compiler.
    return partial(kernels.in_bfloat16 if coarse else kernels.in_float32, finish=finish)


@dataclass(frozen=True)
class Evaluator:
    """The objective that the optimizers see: `[problems, population, parameters]` to losses."""

    space: SearchSpace
    loss: Loss
    pairs: Pairs
    lifted: Tensor
    base: Tensor
    """The samples of `pairs`, and the round's first coefficients, as in `SampleBatch`."""
    kernel: Kernel
    batches: dict[tuple[int, int], list[list[SampleBatch]]] = field(default_factory=dict)
    """By the shape of a tile."""

    def __call__(self, x: Tensor) -> Tensor:
        return distributed.sum_over_ranks(self._of_points, x)

    def mirrored(self, x: Tensor, steps: Tensor, population: int) -> Tensor:
        """The losses at `x` + `steps` and then at `x` - `steps`, for half the product."""
        candidates = CandidateBatch(*self.space.mirror(x, steps, population))
        points = both_signs(steps, population).add_(x[:, None])
        return distributed.all_reduce(self._share(self.kernel, candidates, points))

    def gradient(self, x: Tensor) -> Tensor:
        """`[problems, parameters]`, as autograd would give it."""
        model = self.space.decode(x[:, None])
        centre = CandidateBatch(model.coefficients.transpose(1, 2), model.logits.mT[..., :0], model.scalars)
        by_rows = [map(_summed, zip(*parts, strict=True)) for parts in self._tiles(kernels.slopes, centre)]
        sums, along_score, along_product, along_targets = (
            distributed.all_reduce(_joined(part)) for part in zip(*by_rows, strict=True)
        )
        along_targets.addmm_(model.targets[:, 0], self._gap_curvature).sub_(self._gap_curvature[0])
        slope = self.space.pull_back(model, sums, along_score, along_product, along_targets)
        return slope.addcmul_(x, self._penalties, value=2)

    @cached_property
    def _penalties(self) -> Tensor:
        return self.loss.penalties(self.space)

    @cached_property
    def _gap_curvature(self) -> Tensor:
        """The curvature of Eq. 6's first term, ω·(high - low - 1)², in the two soft targets."""
        return (2 * self.loss.omega) * (2 * torch.eye(2, device=self.lifted.device) - 1)

    def _of_points(self, x: Tensor) -> Tensor:
        model = self.space.decode(x)
        coefficients = model.coefficients.transpose(1, 2)
        centre = coefficients.detach().nanmean(2, keepdim=True)
        rows = torch.cat([centre, coefficients - centre], dim=2)
        candidates = CandidateBatch(rows, torch.zeros_like(model.logits.mT), model.scalars)
        return self._share(kernels.in_float32 if x.requires_grad else self.kernel, candidates, x)

    def _share(self, kernel: Kernel, candidates: CandidateBatch, x: Tensor) -> Tensor:
        """This process's part of the objective."""
        of_data = _joined([_summed(parts) for parts in self._tiles(kernel, candidates)])
        of_model = self.loss.of_model(x, candidates.scalars[..., 2:], self._penalties)
        return of_data.add(of_model, alpha=1 / distributed.world_size())

    def _tiles(
        self, kernel: Callable[[CandidateBatch, SampleBatch], T], whole: CandidateBatch
    ) -> Iterator[Iterator[T]]:
        """For a few problems at a time, what `kernel` makes of each batch of their samples.

        Nothing that lasts is allocated between two tiles, or the heap would fragment and grow with each.
        """
        problems, components, rows_each, _ = whole.rows.shape
        samples = max(1, self.lifted.shape[3])  # A process may have been dealt none.
        shape = height, width = tile_shape(samples, components * rows_each, self.lifted.device)
        if shape not in self.batches:
            self.batches[shape] = [
                [
                    SampleBatch(self.loss, self.pairs[rows, p], self.lifted[rows, ..., p], self.base[rows])
                    for p in slices(samples, width)
                ]
                for rows in slices(problems, height)
            ]
            for batch in chain(*self.batches[shape]):
                batch.prepare(coarse=isinstance(kernel, partial) and kernel.func is kernels.in_bfloat16)
        for rows, batches in zip(slices(problems, height), self.batches[shape], strict=True):
            tile = whole if height >= problems else CandidateBatch(*(part[rows] for part in whole))
            yield map(partial(kernel, tile), batches)


def _summed(parts: Iterable[Tensor]) -> Tensor:
    return reduce(torch.add, parts)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))
