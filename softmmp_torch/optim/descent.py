"""Gradient steps: optimizers in their own right, and the second half of the hybrid."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from softmmp_torch.checks import check_choice, check_number
from softmmp_torch.optim.base import Objective, State, gradient


@dataclass(frozen=True)
class DescentState(State):
    last_x: Tensor
    last_slope: Tensor
    rate: Tensor
    """`[problems, 1]`: the last step size."""


@dataclass(frozen=True)
class GradientDescent:
    """Eq. 8.

    Attributes:
        lr: The step size, the paper's α.
        adaptive: Whether `lr` is only a ceiling. The step size then starts low, grows by half in
            each step, and stays below the inverse of the curvature along the last step (after
            Malitsky and Mishchenko, 2020), so that one `lr` serves problems of any steepness.
    """

    lr: float = 0.1
    adaptive: bool = False

    def __post_init__(self) -> None:
        check_number("lr", self.lr, above=0)
        check_choice("adaptive", self.adaptive, (False, True))

    def init(self, x0: Tensor, free: Tensor) -> DescentState:
        stopped = x0.new_zeros(len(x0), dtype=torch.bool)
        rate = x0.new_full((len(x0), 1), self.lr / (100 if self.adaptive else 1))
        return DescentState(x0, free, stopped, x0, torch.zeros_like(x0), rate)

    def step(
        self, objective: Objective, state: DescentState, generator: torch.Generator, iteration: int
    ) -> DescentState:
        slope, rate = state.free * gradient(objective, state.x), state.rate
        if self.adaptive:
            moved = (state.x - state.last_x).norm(dim=1, keepdim=True)
            turned = (slope - state.last_slope).norm(dim=1, keepdim=True)
            rate = (1.5 * rate).clamp(max=self.lr)
            rate = torch.where(moved > 0, rate.minimum(moved / turned), rate)
        x = state.x - rate * slope
        return replace(state, x=x, last_x=state.x, last_slope=slope, rate=rate)


@dataclass(frozen=True)
class AdamState(State):
    mean_slope: Tensor
    mean_square: Tensor
    steps: Tensor


@dataclass(frozen=True)
class Adam:
    """Adam (Kingma and Ba, 2015): each parameter moves by about `lr`, whatever its gradient's scale."""

    lr: float = 0.01

    def __post_init__(self) -> None:
        check_number("lr", self.lr, above=0)

    def init(self, x0: Tensor, free: Tensor) -> AdamState:
        stopped = x0.new_zeros(len(x0), dtype=torch.bool)
        moments = torch.zeros_like(x0), torch.zeros_like(x0)
        return AdamState(x0, free, stopped, *moments, steps=x0.new_zeros(()))

    def step(
        self, objective: Objective, state: AdamState, generator: torch.Generator, iteration: int
    ) -> AdamState:
        beta1, beta2 = 0.9, 0.999
        slope = state.free * gradient(objective, state.x)
        steps = state.steps + 1
        mean_slope = state.mean_slope.lerp(slope, 1 - beta1)
        mean_square = state.mean_square.lerp(slope * slope, 1 - beta2)
        scale = (mean_square / (1 - beta2**steps)).sqrt_().add_(1e-8)
        x = state.x.addcdiv(mean_slope, scale.addcmul_(scale, beta1**steps, value=-1), value=-self.lr)
        return replace(state, x=x, mean_slope=mean_slope, mean_square=mean_square, steps=steps)
