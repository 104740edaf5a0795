"""The population evaluator: all classes × all offspring × all selected samples, tile by tile."""

from dataclasses import dataclass

import torch
from torch import Tensor

from softmmp_torch import ranks
from softmmp_torch.nn.tiling import slices, tile_shape
from softmmp_torch.softmmp import kernels
from softmmp_torch.softmmp.loss import Loss, Pairs
from softmmp_torch.softmmp.space import Candidates, SearchSpace


@dataclass(frozen=True)
class Evaluator:
    """The objective that the optimizers see: `[problems, population, parameters]` to losses."""

    space: SearchSpace
    loss: Loss
    pairs: Pairs
    lifted: Tensor
    """`[problems, statistics, samples]`: the samples of `pairs`, ready for the product."""
    compile: bool = False

    def __call__(self, x: Tensor) -> Tensor:
        return ranks.summed(self._share_of_objective, x)

    def _share_of_objective(self, x: Tensor) -> Tensor:
        candidates = self.space.decode(x)
        fast = kernels.compiled() if self.compile else kernels.in_place
        of_data = self._sum_tiles(kernels.plain if x.requires_grad else fast, candidates)
        return of_data + self.loss.of_model(self.space, x, candidates) / ranks.count()

    def _sum_tiles(self, kernel: kernels.Kernel, candidates: Candidates) -> Tensor:
        coefficients, beta = candidates.coefficients(), candidates.log_beta.exp()
        problems, population, components, _ = coefficients.shape
        samples = max(1, self.lifted.shape[2])  # A process may have been dealt none.
        height, width = tile_shape(samples, population * components, beta.device)

        columns = (
            c.split(height)
            for c in (coefficients, candidates.log_kappa, beta, candidates.high, candidates.low)
        )
        totals = []
        for rows, diagonal, *scalars in zip(slices(problems, height), *columns, strict=True):
            tile = kernels.Tile(self.space.frames[rows].express(diagonal).contiguous(), *scalars)
            parts = slices(samples, width)
            sums = [kernel(self.loss, tile, self.lifted[rows, :, p], self.pairs[rows, p]) for p in parts]
            totals.append(torch.stack(sums).sum(0))
        return torch.cat(totals)
