"""What all optimizers share.

An optimizer works on a batch of independent problems. It sees an objective that maps points
`[problems, population, parameters]` to losses `[problems, population]`, and knows nothing else.
Its settings are one frozen dataclass and its state another, made of tensors alone, so a checkpoint
is just that state. No routine step reads a value back from the device.

An objective may offer two short cuts as methods: `gradient(x)` in the place of autograd's, and
`mirrored(x, steps, population)` for the losses at `x` + `steps` and then at `x` - `steps`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self, runtime_checkable

import torch
from torch import Tensor

Objective = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class State:
    """The part of an optimizer's state that its callers read."""

    x: Tensor
    """`[problems, parameters]`: the current iterate; for the CMA family, the mean."""
    free: Tensor
    """`[problems, parameters]`: 1 where a parameter is searched, 0 where it is padding."""
    stopped: Tensor
    """`[problems]`: true once a problem has met the stop rule. It then stays where it is."""

    def is_routine(self, iteration: int) -> bool:
        """Whether step number `iteration` runs the same operations as most others, so can be
        compiled."""
        return True

    def on_new_objective(self) -> Self:
        """The state to go on from when the objective has changed, as after a validation step."""
        return self

    def shortened(self, before: Tensor, share: float) -> Self:
        """Return the state with only this share of its last step, which began at `before`."""
        return replace(self, x=before.lerp(self.x, share))

    def describe(self, problems: slice) -> dict[str, Tensor]:
        """The `sigma` and the `spread` of these problems' search distributions, if they have
        any."""
        return {}


@runtime_checkable
class Optimizer(Protocol):
    """The interface that `minimize` and the classifiers drive. examples/own_optimizer.py follows
    it.

    Whatever changes from step to step belongs in the state: a `State`, or a dataclass of tensors
    that extends it. Random numbers come from the generator. Then checkpoints work by themselves.
    """

    def init(self, x0: Tensor, free: Tensor) -> State:
        """The state before the first step."""

    def step(
        self, objective: Objective, state: Any, generator: torch.Generator, iteration: int
    ) -> State:
        """The state after step number `iteration`, counted from 1. The old state is used up."""


def gradient(objective: Objective, x: Tensor) -> Tensor:
    """Each problem's gradient at `x`, or zero where it is not finite."""
    if hasattr(objective, "gradient"):
        return objective.gradient(x).nan_to_num(0.0, 0.0, 0.0)
    return loss_and_gradient(objective, x)[1]


def loss_and_gradient(objective: Objective, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return each problem's loss at `x`, `[problems, 1]`, and its `gradient`, from one call."""
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        losses = objective(x[:, None])
        if not losses.requires_grad:
            raise ValueError("The objective has no gradient. Use 'cmaes', which needs none.")
        (grad,) = torch.autograd.grad(losses.sum(), x)
    return losses.detach(), grad.nan_to_num(0.0, 0.0, 0.0)


def rounding_of(losses: Tensor, x: Tensor) -> float:
    """Return the relative rounding error of the losses at `x`, taken as float32's at the most."""
    is_double = losses.dtype == x.dtype == torch.float64
    return torch.finfo(torch.float64 if is_double else torch.float32).eps
