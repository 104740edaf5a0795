"""The population evaluator: all classes × all offspring × all selected samples.

Besides Eq. 6, the objective has a term that compares a class with its best rival, and two
penalties. The rivals' scores are held fixed between reviews, so the classes stay independent problems.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from softmmp_torch.nn.mixture import evaluate
from softmmp_torch.nn.soft_mmp import pseudo_probability, soft_mmp_objective, soft_target_losses
from softmmp_torch.nn.tiling import slices, tile_shape
from softmmp_torch.softmmp.space import Candidates, SearchSpace

RIVAL_MARGIN = 1.0
"""The lead in score that a class should have. At the start the median lead is 2."""


@dataclass(frozen=True)
class Pairs:
    """(class, sample) pairs. Each tensor is `[problems, 1, samples]`."""

    sign: Tensor
    """+1 for a class's own sample, -1 for another's."""
    weights: Tensor
    """Eq. 5's 1/m or 1/n."""
    rivals: Tensor
    """The best score among the other classes."""
    rival_weights: Tensor

    def __getitem__(self, index: tuple[slice, slice]) -> "Pairs":
        return Pairs(*(tensor[index[0], :, index[1]] for tensor in vars(self).values()))


@dataclass(frozen=True)
class Loss:
    """The weights of the objective's terms."""

    omega: float
    rival_weight: float
    beta_penalty: float
    start_penalty: float

    def of_pairs(self, scores: Tensor, pairs: Pairs, high: Tensor, low: Tensor) -> Tensor:
        """Each pair's share of the objective, shaped like `[problems, population, samples]`."""
        losses = soft_target_losses(pseudo_probability(scores), pairs.sign, high, low)
        losses = losses * ((1 - self.omega) * pairs.weights)
        if self.rival_weight:
            lead = pairs.sign * (scores - pairs.rivals)
            shortfall = (RIVAL_MARGIN - lead).relu_()
            losses = losses.addcmul_(shortfall.square(), pairs.rival_weights, value=self.rival_weight)
        return losses

    def of_model(self, space: SearchSpace, x: Tensor, candidates: Candidates) -> Tensor:
        """The terms that need no data, `[problems, population]`."""
        high, low = candidates.high[..., 0], candidates.low[..., 0]
        beta_drift, mixture_drift = space.drift(x)
        penalty = self.beta_penalty * beta_drift + self.start_penalty * mixture_drift
        return soft_mmp_objective(torch.zeros_like(high), high, low, self.omega) + penalty


@dataclass(frozen=True)
class Evaluator:
    """The objective that the optimizers see: `[problems, population, parameters]` to losses."""

    space: SearchSpace
    loss: Loss
    pairs: Pairs
    lifted: Tensor
    """`[problems, statistics, samples]`: the samples of `pairs`, ready for the product."""

    def __call__(self, x: Tensor) -> Tensor:
        candidates = self.space.decode(x)
        coefficients = candidates.coefficients()
        problems, population, components, _ = coefficients.shape
        samples = self.lifted.shape[2]
        height, width = tile_shape(samples, population * components, x.device)

        columns = (
            coefficients,
            candidates.log_kappa,
            candidates.log_beta.exp(),
            candidates.high,
            candidates.low,
        )
        totals = []
        for rows, *tile in zip(slices(problems, height), *(c.split(height) for c in columns), strict=True):
            diagonal, log_kappa, beta, high, low = tile
            expressed = self.space.frames[rows].express(diagonal).contiguous()
            parts = []
            for part in slices(samples, width):
                scores = torch.addcmul(log_kappa, beta, evaluate(expressed, self.lifted[rows, :, part]))
                parts.append(self.loss.of_pairs(scores, self.pairs[rows, part], high, low).sum(2))
            totals.append(torch.stack(parts).sum(0))
        return torch.cat(totals) + self.loss.of_model(self.space, x, candidates)
