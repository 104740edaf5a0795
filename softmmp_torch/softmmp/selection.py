"""Data selection: until the next review, each class trains only on the samples that matter to it.

A sample well past its soft target adds nothing to the objective or its gradient, so it is dropped.
Where more are left than a class has capacity for, they are drawn by priority sampling (Duffield, Lund
and Thorup, 2007): the worst for certain, and a reweighted share of the mild ones.
"""

import torch
from torch import Tensor

from softmmp_torch.softmmp.loss import Pairs

SELECTION_MARGIN = 0.15
"""A sample stays selected if moving its score this far the wrong way would give it a loss."""


def select(
    scores: Tensor,
    pairs: Pairs,
    high: Tensor,
    low: Tensor,
    capacity: int,
    generator: torch.Generator,
) -> tuple[Tensor, Pairs]:
    """At most `capacity` sample indices for each problem, and their pairs, with weight 0 for padding."""
    importance = pairs.losses(scores - SELECTION_MARGIN * pairs.sign, high, low).sqrt_().nan_to_num_()
    draws = torch.rand(scores.shape, generator=generator, device=scores.device).clamp_(min=1e-12)
    priorities, chosen = (importance / draws).topk(min(capacity + 1, scores.shape[2]))
    cutoff = priorities[..., capacity:].sum(2, keepdim=True)  # Of the first left out, if there is one.
    chosen, importance = chosen[..., :capacity], importance.gather(2, chosen[..., :capacity])
    boost = torch.where(importance > 0, (cutoff / importance).clamp(min=1), 0)
    return chosen[:, 0], Pairs(
        sign=pairs.sign.gather(2, chosen),
        weights=pairs.weights.gather(2, chosen) * boost,
        rivals=pairs.rivals.gather(2, chosen),
        rival_weights=pairs.rival_weights.gather(2, chosen) * boost,
    )
