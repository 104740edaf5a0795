"""Gradient steps: optimizers in their own right, and the second half of the hybrid."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from softmmp_torch.checks import check_number
from softmmp_torch.optim.base import Objective, State, gradient


@dataclass(frozen=True)
class GradientDescent:
    """Eq. 8 with a constant step size `lr`, the paper's α."""

    lr: float = 1.0

    def __post_init__(self) -> None:
        check_number("lr", self.lr, above=0)

    def init(self, x0: Tensor, free: Tensor) -> State:
        return State(x0, free, stopped=x0.new_zeros(len(x0), dtype=torch.bool))

    def step(
        self, objective: Objective, state: State, generator: torch.Generator, iteration: int
    ) -> State:
        return replace(state, x=state.x - self.lr * state.free * gradient(objective, state.x))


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
        x = state.x.addcdiv(mean_slope / (1 - beta1**steps), scale, value=-self.lr)
        return replace(state, x=x, mean_slope=mean_slope, mean_square=mean_square, steps=steps)
