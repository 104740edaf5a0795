"""The population evaluator: all classes × all offspring × all selected samples in one call."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from softmmp_torch.optim.cmaes import both_signs
from softmmp_torch.softmmp.evaluator import kernels
from softmmp_torch.softmmp.evaluator.kernels import CandidateBatch, Kernel, SampleBatch
from softmmp_torch.softmmp.loss import Loss
from softmmp_torch.softmmp.space import SearchSpace


@dataclass(frozen=True)
class Evaluator:
    """The objective that the optimizers see: `[problems, population, parameters]` to losses."""

    space: SearchSpace
    loss: Loss
    samples: SampleBatch
    kernel: Kernel = kernels.plain

    def __call__(self, x: Tensor) -> Tensor:
        model = self.space.decode(x)
        coefficients = model.coefficients.transpose(1, 2)
        centre = coefficients.detach().nanmean(2, keepdim=True)
        rows = torch.cat([centre, coefficients - centre], dim=2)
        candidates = CandidateBatch(rows, torch.zeros_like(model.logits.mT), model.scalars)
        of_samples = (
            kernels.plain(candidates, self.samples) if x.requires_grad else self.losses(candidates)
        )
        return of_samples + self.loss.of_model(x, model.targets, self.penalties)

    def mirrored(self, x: Tensor, steps: Tensor, population: int) -> Tensor:
        """The losses at `x` + `steps` and then at `x` - `steps`, for half the product."""
        candidates = CandidateBatch(*self.space.mirror(x, steps, population))
        points = both_signs(steps, population).add_(x[:, None])
        of_model = self.loss.of_model(points, candidates.scalars[..., 2:], self.penalties)
        return self.losses(candidates) + of_model

    def gradient(self, x: Tensor) -> Tensor:
        """The objective's gradient `[problems, parameters]`, as autograd would give it."""
        model = self.space.decode(x[:, None])
        centre = CandidateBatch(
            model.coefficients.transpose(1, 2), model.logits.mT[..., :0], model.scalars
        )
        sums = self.gradient_sums(centre)
        sums[:, 2:4].addmm_(model.targets[:, 0], self._target_curvature).sub_(
            self._target_curvature[0]
        )
        return self.space.pull_back(model, sums).addcmul_(x, self.penalties, value=2)

    def losses(self, candidates: CandidateBatch) -> Tensor:
        return self.kernel(candidates, self.samples)

    def gradient_sums(self, centre: CandidateBatch) -> Tensor:
        return kernels.gradient_sums(centre, self.samples)

    @cached_property
    def penalties(self) -> Tensor:
        return self.loss.penalties(self.space)

    @cached_property
    def _target_curvature(self) -> Tensor:
        """Half the Hessian of Eq. 6's first term, ω·(high - low - 1)², in the two soft targets."""
        return self.loss.omega * (2 * torch.eye(2, device=self.penalties.device) - 1)
