"""Gradient steps: our own, which are also the second half of the hybrid, and those of
`torch.optim`."""

import inspect
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from softmmp_torch.checks import check_choice, check_number
from softmmp_torch.optim.base import Objective, State, gradient


@dataclass(frozen=True)
class DescentState(State):
    last_x: Tensor
    last_gradient: Tensor
    rate: Tensor
    """`[problems, 1]`: the last step size."""


@dataclass(frozen=True)
class GradientDescent:
    """Gradient descent (Eq. 8).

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
        grad = state.free * gradient(objective, state.x)
        rate = state.rate
        if self.adaptive:
            moved = (state.x - state.last_x).norm(dim=1, keepdim=True)
            turned = (grad - state.last_gradient).norm(dim=1, keepdim=True)
            rate = (1.5 * rate).clamp(max=self.lr)
            rate = torch.where(moved > 0, rate.minimum(moved / turned), rate)
        x = state.x - rate * grad
        return replace(state, x=x, last_x=state.x, last_gradient=grad, rate=rate)


@dataclass(frozen=True)
class AdamState(State):
    mean_gradient: Tensor
    mean_square: Tensor
    steps: Tensor


@dataclass(frozen=True)
class Adam:
    """Adam (Kingma and Ba, 2015): each parameter moves by about `lr`, whatever its gradient's
    scale."""

    lr: float = 0.01
    betas: ClassVar[tuple[float, float]] = 0.9, 0.999

    def __post_init__(self) -> None:
        check_number("lr", self.lr, above=0)

    def init(self, x0: Tensor, free: Tensor) -> AdamState:
        stopped = x0.new_zeros(len(x0), dtype=torch.bool)
        moments = torch.zeros_like(x0), torch.zeros_like(x0)
        return AdamState(x0, free, stopped, *moments, steps=x0.new_zeros(()))

    def step(
        self, objective: Objective, state: AdamState, generator: torch.Generator, iteration: int
    ) -> AdamState:
        beta1, beta2 = self.betas
        grad = state.free * gradient(objective, state.x)
        steps = state.steps + 1
        mean_gradient = state.mean_gradient.lerp(grad, 1 - beta1)
        mean_square = state.mean_square.lerp(grad * grad, 1 - beta2)
        scale = (mean_square / (1 - beta2**steps)).sqrt_().add_(1e-8)
        x = state.x.addcdiv(
            mean_gradient, scale.addcmul_(scale, beta1**steps, value=-1), value=-self.lr
        )
        return replace(
            state, x=x, mean_gradient=mean_gradient, mean_square=mean_square, steps=steps
        )


@dataclass(frozen=True)
class TorchState(State):
    memory: dict[str, Tensor]
    """The torch optimizer's own state for the one parameter."""

    def is_routine(self, iteration: int) -> bool:
        return False


@dataclass(frozen=True)
class FromTorch:
    """All the problems are one parameter. The optimizer is rebuilt in each step, so that runs can
    resume.

    Attributes:
        factory: The class, such as `torch.optim.RMSprop`.
        options: Its keywords.
    """

    factory: Any
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        name = self.factory.__name__
        try:
            x = torch.zeros(2, 2, requires_grad=True)
            optimizer = self.factory([x], **self.options)
            x.grad = torch.ones_like(x)
            if inspect.signature(optimizer.step).parameters["closure"].default is not None:
                raise TypeError(
                    "it searches along lines, and so would tie the independent problems together"
                )
            optimizer.step()
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"{name} cannot be used so: {error}.") from None

    def init(self, x0: Tensor, free: Tensor) -> TorchState:
        return TorchState(x0, free, x0.new_zeros(len(x0), dtype=torch.bool), {})

    def step(
        self, objective: Objective, state: TorchState, generator: torch.Generator, iteration: int
    ) -> TorchState:
        x = state.x.clone().requires_grad_()
        x.grad = state.free * gradient(objective, state.x)
        optimizer = self.factory([x], **self.options)
        saved = optimizer.state_dict()
        if state.memory:  # Loading puts each tensor on the device where this class wants it.
            optimizer.load_state_dict(saved | {"state": {0: state.memory}})
        optimizer.step()
        memory = {
            key: torch.as_tensor(own) for key, own in optimizer.state[x].items() if own is not None
        }
        return replace(state, x=torch.where(state.free > 0, x.detach(), state.x), memory=memory)
