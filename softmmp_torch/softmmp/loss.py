"""The training objective, term by term.

Besides Eq. 6, it has a term that compares a class with its best rival, and two penalties. The
rivals' scores are held fixed between reviews, so the classes stay independent problems.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from softmmp_torch.nn.soft_mmp import pseudo_probability, soft_target_losses
from softmmp_torch.softmmp.space import SearchSpace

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

    def penalties(self, space: SearchSpace) -> Tensor:
        """The weight of each parameter's squared distance from the start."""
        return space.by_parameter(of_beta=self.beta_penalty, of_mixture=self.start_penalty)

    def of_model(self, x: Tensor, targets: Tensor, penalties: Tensor) -> Tensor:
        """The terms that need no data, `[problems, population]`: the penalties, and Eq. 6's first."""
        gap = targets[..., 0] - targets[..., 1] - 1
        return torch.addcmul(x.square() @ penalties, gap, gap, value=self.omega)
