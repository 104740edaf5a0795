"""The optimizers on any `nn.Module`: its parameters are the point, and a closure the objective."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from softmmp_torch.devices import make_generator
from softmmp_torch.optim.base import State
from softmmp_torch.optim.choice import make_optimizer
from softmmp_torch.optim.flat_module import Closure, FlatModule
from softmmp_torch.optim.hybrid import Hybrid
from softmmp_torch.optim.trace import Row, Trace
from softmmp_torch.states import flatten, unflatten

DEFAULTS: dict[str, dict[str, Any]] = {
    "adam": {"lr": 0.001},
    "hybrid": {"lr": 0.001, "shift": "adam", "population": 8},
}
"""The settings that suit a network on mini-batches, where they differ from a method's own."""
MUTATION_LENGTH = 0.1
"""The default σ makes an offspring lie this far from the mean, whatever the count of parameters."""


class ModuleOptimizer:
    """Trains a module by any method of `minimize`, one mini-batch at a time.

    >>> model = nn.Linear(2, 1)
    >>> x = torch.randn(64, 2)
    >>> optimizer = ModuleOptimizer(model, lr=0.05)
    >>> for _ in range(100):
    ...     loss = optimizer.step(lambda model: (model(x) - x[:, :1]).square().mean())
    >>> bool(loss < 0.01)
    True

    Args:
        module: Those of its parameters that require a gradient are trained. Move it to its device
            first. After each step they are the search's mean.
        method: "hybrid", "cmaes", "adam", "gd" or "cmaes_reference"; a class of `torch.optim`; or
            an `Optimizer` of your own.
        seed: Seeds a generator of the search's own.
        options: The method's settings, such as `lr`, `sigma` or `population`.
    """

    def __init__(
        self, module: nn.Module, method: Any = "hybrid", *, seed: int = 0, **options: Any
    ) -> None:
        self.flat = FlatModule(module)
        x0 = self.flat.read()
        usual = DEFAULTS.get(method, {}) if isinstance(method, str) else {}
        if method in ("hybrid", "cmaes", "cmaes_reference"):
            usual = usual | {"sigma": MUTATION_LENGTH / x0.shape[1] ** 0.5}
        self.optimizer = make_optimizer(method, **usual | options)
        self.state = self.optimizer.init(x0, torch.ones_like(x0))
        self.generator = make_generator(seed, x0.device)
        self.steps = 0
        self._row: Row = {}

    def step(self, loss: Closure, fitness: Closure | None = None) -> Tensor:
        """Take one step, and return the loss before its gradient step.

        The gradient is that of `loss`. The offspring are ranked by `fitness`, which needs none, or
        else by `loss`. Neither closure calls `backward`.
        """
        # On a new batch the offspring differ again, so the stop rule does not apply.
        running = torch.zeros_like(self.state.stopped)
        self.state = replace(self.state, x=self.flat.read(self.state.x), stopped=running)
        try:
            self.state, self._row = self._advance(loss, fitness)
        finally:  # The module may hold an offspring's parameters.
            self.flat.write(self.state.x)
        self.steps += 1
        return self._row["loss"]

    def _advance(self, loss: Closure, fitness: Closure | None) -> tuple[State, Row]:
        """The next state, and the step's figures."""
        is_hybrid = isinstance(self.optimizer, Hybrid)
        # A loss may take gradients itself, as a gradient penalty does.
        ranking = fitness or (torch.enable_grad()(loss) if is_hybrid else loss)
        objective = _BatchObjective(self.flat, loss, ranking)
        before = self.state.x.clone()
        trace = Trace(self.optimizer, range(0), problems=1)
        state, row = trace.observe(objective, self.state, self.generator, self.steps + 1)
        if objective.loss is None:  # No gradient was asked for, but BatchNorm must see the batch.
            with torch.no_grad():
                objective.loss = self.flat.call(loss, state.x[0])
        if is_hybrid and fitness is None:  # Selection moves what the loss never reads at random.
            state = replace(state, x=state.x.where(objective.has_gradient, before))
        return state, row | {"loss": objective.loss}

    def figures(self) -> dict[str, float]:
        """The last step's figures for TensorBoard, by tag. Reading them waits for the device."""
        return {f"generation/{name}": float(value) for name, value in self._row.items()}

    def state_dict(self) -> dict[str, Tensor]:
        """A copy of all that the next step depends on, besides the module."""
        tensors = {name: each.clone() for name, each in flatten(self.state, "state").items()}
        return tensors | {
            "generator": self.generator.get_state(),
            "steps": torch.tensor(self.steps),
        }

    def load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        """Go on from `state_dict`. Load the module's own state too, before or after."""
        for name, own in flatten(self.state, "state").items():
            if name not in saved or saved[name].shape != own.shape:
                raise ValueError(
                    f"This state is of another module, method or population: {name} does not fit."
                )
        self.state = unflatten(self.state, saved, "state", self.state.x.device)
        self.steps = int(saved["steps"])
        generator = saved["generator"].cpu()
        if generator.shape == self.generator.get_state().shape:
            self.generator.set_state(generator)
        else:  # It is of another kind of device.
            self.generator.manual_seed(self.generator.initial_seed() + self.steps)


class _BatchObjective:
    """One step's objective: the fitness of a population, and the gradient of the loss."""

    has_gradient: Tensor
    """`[parameters]`: where the last gradient was not 0."""

    def __init__(self, flat: FlatModule, loss: Closure, fitness: Closure) -> None:
        self.flat = flat
        self.loss_closure = loss
        self.fitness = fitness
        self.loss: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return self.flat.call_each(self.fitness, x[0])[None]

    def gradient(self, x: Tensor) -> Tensor:
        # Only the first call of a step may update BatchNorm's statistics.
        call = self.flat.call if self.loss is None else self.flat.call_aside
        with torch.enable_grad():
            loss = call(self.loss_closure, x[0])
        if not loss.requires_grad:
            raise ValueError("The loss has no gradient. Give it as fitness, or use 'cmaes'.")
        grad = self.flat.gradient(loss).to(x)
        self.has_gradient = grad != 0
        if self.loss is None:
            self.loss = loss.detach()
        return grad[None]
