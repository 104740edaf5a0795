"""A module's closures on one mini-batch, as the objective that an optimizer sees."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from softmmp_torch.optim.flat_module import Closure, FlatModule
from softmmp_torch.optim.replicas import Replicas


class LazyAutograd:
    """Runs closures without autograd until one needs it, as a loss that takes a derivative does.

    It cannot simply be on, as a closure could then not hand its outputs to NumPy.
    """

    def __init__(self) -> None:
        self.is_needed = False

    def __call__(self, closure: Closure) -> Closure:
        def call(module: Any) -> Any:
            try:
                with torch.set_grad_enabled(self.is_needed):
                    return closure(module)
            except RuntimeError as error:
                if self.is_needed or "grad" not in str(error):
                    raise
            torch.clear_autocast_cache()  # Its casts were made without autograd.
            with torch.enable_grad():
                value = closure(module)
            self.is_needed = True
            return value

        return call


@dataclass
class ModuleObjective:
    """One step's objective: the fitness of a population, and the gradient of the loss."""

    flat: FlatModule
    replicas: Replicas
    loss: Closure
    value: Closure
    """The loss, for when its gradient is not wanted."""
    fitness: Closure
    start: Tensor
    """`[1, parameters]`: the point before the step."""
    movable: Tensor | None
    """A mask like `start`, if some parameters must stay there."""
    first_loss: Tensor | None = None
    has_gradient: Tensor = field(init=False)
    """`[parameters]`: where the last gradient was not 0."""

    def __call__(self, x: Tensor) -> Tensor:
        return self.replicas.mean(self.flat.call_each(self.fitness, self.held(x[0])))[None]

    def gradient(self, x: Tensor) -> Tensor:
        # Only the first call of a step may update BatchNorm's statistics.
        call = self.flat.call if self.first_loss is None else self.flat.call_aside
        with torch.enable_grad():
            loss = call(self.loss, self.held(x)[0])
        if not loss.requires_grad:
            raise ValueError("The loss has no gradient. Give it as fitness, or use 'cmaes'.")
        grad = self.replicas.mean(self.flat.gradient(loss).to(x))
        self.has_gradient = grad != 0
        if self.first_loss is None:
            self.first_loss = loss.detach()
        return grad[None]

    def held(self, points: Tensor) -> Tensor:
        """Return `[points, parameters]` with those that must stay at their start."""
        return points if self.movable is None else points.where(self.movable, self.start)

    def loss_at(self, point: Tensor) -> Tensor:
        """Return the loss of the first gradient. If none was asked for, measure it at `point`, so
        that BatchNorm sees the batch."""
        if self.first_loss is None:
            self.first_loss = self.flat.call(self.value, point).detach()
        return self.replicas.mean(self.first_loss)

    def loss_aside(self, x: Tensor) -> Tensor:
        """Return the loss at `[1, parameters]`, and leave the module's buffers as they were."""
        return self.replicas.mean(self.flat.call_aside(self.value, self.held(x)[0]).detach())
