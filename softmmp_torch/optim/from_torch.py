"""Any class of `torch.optim` behind our interface."""

import inspect
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from softmmp_torch.optim.base import Objective, State, gradient


@dataclass(frozen=True)
class TorchState(State):
    memory: dict[str, Tensor]
    """The torch optimizer's own state for the one parameter."""

    def is_routine(self, iteration: int) -> bool:
        return False


@dataclass(frozen=True)
class FromTorch:
    """All the problems are one parameter. The optimizer is rebuilt in each step, so that runs can resume.

    Attributes:
        factory: The class, such as `torch.optim.RMSprop`.
        options: Its keywords.
    """

    factory: Any
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        name = self.factory.__name__
        try:
            optimizer = self.factory([x := torch.zeros(2, 2, requires_grad=True)], **self.options)
            x.grad = torch.ones_like(x)
            if inspect.signature(optimizer.step).parameters["closure"].default is not None:
                raise TypeError("it searches along lines, and so would tie the independent problems together")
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
            name: torch.as_tensor(value) for name, value in optimizer.state[x].items() if value is not None
        }
        return replace(state, x=torch.where(state.free > 0, x.detach(), state.x), memory=memory)
