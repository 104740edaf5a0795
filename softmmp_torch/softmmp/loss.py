"""The training objective term by term, and data selection, which drops the samples that add nothing
to it.

Besides Eq. 6, the objective has a term that compares a class with its best rival, and two
penalties. The rivals' scores are held fixed between validation steps, so the classes stay
independent problems.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from softmmp_torch.nn.soft_mmp import pseudo_probability, soft_target_losses
from softmmp_torch.softmmp.space import SearchSpace

RIVAL_MARGIN = 1.0
"""The lead in score that a class should have. At the start the median lead is 2."""
SELECTION_MARGIN = 0.15
"""A sample stays selected if moving its score this far the wrong way would give it a loss."""


class Pairs(NamedTuple):
    """(class, sample) pairs. Each tensor is `[problems, 1, samples]`."""

    sign: Tensor
    """+1 for a class's own sample, -1 for another's."""
    rivals: Tensor
    """The best score among the other classes."""
    weights: Tensor
    """The weight of missing the soft target: Eq. 5's 1/m or 1/n, times Eq. 6's 1 - ω."""
    rival_weights: Tensor
    """The weight of leading the best rival by less than the margin."""

    def losses(self, scores: Tensor, high: Tensor, low: Tensor) -> Tensor:
        """Each pair's share of the objective, shaped like the scores
        `[problems, population, samples]`."""
        of_target = soft_target_losses(pseudo_probability(scores), self.sign, high, low)
        of_lead = (RIVAL_MARGIN - self.sign * (scores - self.rivals)).relu_().square()
        return (of_target * self.weights).addcmul_(of_lead, self.rival_weights)


@dataclass(frozen=True)
class Loss:
    """The weights of the objective's terms."""

    omega: float
    rival_weight: float
    beta_penalty: float
    start_penalty: float

    def penalties(self, space: SearchSpace) -> Tensor:
        """The weight of each parameter's squared distance from the start."""
        return space.by_parameter(of_beta=self.beta_penalty, of_mixture=self.start_penalty)

    def of_model(self, x: Tensor, targets: Tensor, penalties: Tensor) -> Tensor:
        """The terms that need no data, `[problems, population]`: the penalties, and Eq. 6's
        first."""
        shortfall = 1 - (targets[..., 0] - targets[..., 1])
        return torch.addcmul(x.square() @ penalties, shortfall, shortfall, value=self.omega)


def select(
    scores: Tensor,
    pairs: Pairs,
    high: Tensor,
    low: Tensor,
    capacity: int,
    generator: torch.Generator,
) -> tuple[Tensor, Pairs]:
    """At most `capacity` sample indices for each problem, and their pairs, with weight 0 for
    padding.

    A sample well past its soft target adds nothing to the objective or its gradient, so it is
    dropped until the next validation step. Where too many are left, they are drawn by priority
    sampling (Duffield, Lund and Thorup, 2007): the worst for certain, and a reweighted share of the
    mild ones.
    """
    importance = (
        pairs.losses(scores - SELECTION_MARGIN * pairs.sign, high, low).sqrt_().nan_to_num_()
    )
    draws = torch.rand(scores.shape, generator=generator, device=scores.device).clamp_(min=1e-12)
    priorities, chosen = (importance / draws).topk(min(capacity + 1, scores.shape[2]))
    # Of the first left out, if there is one.
    cutoff = priorities[..., capacity:].sum(2, keepdim=True)
    importance = importance.gather(2, chosen[..., :capacity])
    chosen = chosen[..., :capacity]
    boost = torch.where(importance > 0, (cutoff / importance).clamp(min=1), 0)
    sign, rivals, weights, rival_weights = (field.gather(2, chosen) for field in pairs)
    return chosen[:, 0], Pairs(sign, rivals, weights * boost, rival_weights * boost)
