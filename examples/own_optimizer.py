"""An optimizer of your own: a simple evolution strategy with momentum. From this folder:

softmmp train optimizer=custom optimizer._target_=own_optimizer.Antithetic +optimizer.sigma=0.01
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from softmmp_torch.optim import State


@dataclass(frozen=True)
class Moving(State):
    """All that changes from step to step, as tensors. A checkpoint is just this."""

    velocity: Tensor


@dataclass(frozen=True)
class Antithetic:
    sigma: float = 0.02
    pairs: int = 8

    def init(self, x0: Tensor, free: Tensor) -> Moving:
        return Moving(x0, free, x0.new_zeros(len(x0), dtype=torch.bool), torch.zeros_like(x0))

    def step(
        self,
        objective: Callable[[Tensor], Tensor],
        state: Moving,
        generator: torch.Generator,
        iteration: int,
    ) -> Moving:
        x = state.x[:, None]  # [problems, 1, parameters]
        noise = torch.randn(len(x), self.pairs, x.shape[2], generator=generator, device=x.device)
        steps = self.sigma * noise * state.free[:, None]
        ahead, behind = objective(torch.cat([x + steps, x - steps], dim=1)).chunk(2, dim=1)
        velocity = state.velocity.lerp(((behind - ahead).sign()[..., None] * steps).mean(1), 0.5)
        return replace(state, x=state.x + velocity, velocity=velocity)
