"""The optimizers on any `nn.Module`: its parameters are the point, and a closure the objective."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.utils._pytree import tree_leaves

from softmmp_torch.checks import first_line
from softmmp_torch.devices import at_least_float32, make_generator
from softmmp_torch.optim.choice import make_optimizer
from softmmp_torch.optim.trace import Trace
from softmmp_torch.states import flatten, unflatten

Closure = Callable[[Any], Any]
"""Takes the module, and returns one number. Lower is better."""

DEFAULTS: dict[str, dict[str, Any]] = {
    "adam": {"lr": 0.001},
    "hybrid": {"lr": 0.001, "shift": "adam", "population": 8},
}
"""The settings that suit a network on mini-batches, where they differ from a method's own."""
MUTATION_LENGTH = 0.1
"""The default σ makes an offspring lie this far from the mean, whatever the count of parameters."""
CHUNK_BYTES = 2**29
"""The offspring of one batched call take about this much memory at most."""

log = logging.getLogger(__name__)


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
        self._row: dict[str, Tensor] = {}

    def step(self, loss: Closure, fitness: Closure | None = None) -> Tensor:
        """Take one step, and return the loss before its gradient step.

        The gradient is that of `loss`. The offspring are ranked by `fitness`, which needs none, or
        else by `loss`. Neither closure calls `backward`.
        """
        # On a new batch the offspring differ again, so the stop rule does not apply.
        running = torch.zeros_like(self.state.stopped)
        state = replace(self.state, x=self.flat.read(self.state.x), stopped=running)
        objective = _BatchObjective(self.flat, loss, fitness or loss)
        trace = Trace(self.optimizer, range(0), problems=1)
        self.state, row = trace.observe(objective, state, self.generator, self.steps + 1)
        self.steps += 1
        if objective.loss is None:  # No gradient was asked for, but BatchNorm must see the batch.
            with torch.no_grad():
                objective.loss = self.flat.call(loss, self.state.x[0])
        self.flat.write(self.state.x)
        self._row = row | {"loss": objective.loss}
        return objective.loss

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

    def __init__(self, flat: "FlatModule", loss: Closure, fitness: Closure) -> None:
        self.flat = flat
        self.loss_closure = loss
        self.fitness = fitness
        self.loss: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return self.flat.call_each(self.fitness, x[0])[None]

    def gradient(self, x: Tensor) -> Tensor:
        point = x[0].detach().requires_grad_()
        with torch.enable_grad():
            # Only the first call of a step may update BatchNorm's statistics.
            call = self.flat.call if self.loss is None else self.flat.call_aside
            loss = call(self.loss_closure, point)
            if not loss.requires_grad:
                raise ValueError("The loss has no gradient. Give it as fitness, or use 'cmaes'.")
            (grad,) = torch.autograd.grad(loss, point)
        if self.loss is None:
            self.loss = loss.detach()
        return grad[None]


class FlatModule(nn.Module):
    """A module as a function of one vector, which holds its trainable parameters, tied ones
    once."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise ValueError(f"Give the module itself, and not a {type(module).__name__}.")
        self.module = module
        self.trained = {name: each for name, each in self.named_parameters() if each.requires_grad}
        if not self.trained:
            raise ValueError("The module has no parameter that requires a gradient.")
        self.can_batch = True
        self.chunk_size: int | None = None

    def forward(self, closure: Closure) -> Any:
        return closure(self.module)

    def read(self, finer: Tensor | None = None) -> Tensor:
        """The parameters as `[1, parameters]`, in float32 or wider.

        Where they are only `finer` rounded, as in a bfloat16 module, that is kept.
        """
        x = at_least_float32(torch.cat([each.detach().flatten() for each in self.trained.values()]))
        if finer is None:
            return x[None]
        rounded = torch.cat([each.flatten() for each in self._parameters_at(finer[0]).values()])
        return finer.where(rounded == x, x)

    @torch.no_grad()
    def write(self, x: Tensor) -> None:
        for name, values in self._parameters_at(x[0]).items():
            self.trained[name].copy_(values)

    def call(self, closure: Closure, point: Tensor, buffers: Any = None) -> Tensor:
        """The closure's value with the parameters at `point`, and with these or the own buffers."""
        tensors = self._parameters_at(point) | (buffers or {})
        value = torch.as_tensor(functional_call(self, tensors, (closure,)))
        if value.numel() != 1:
            raise ValueError(
                f"A closure must return one number; got the shape {list(value.shape)}."
            )
        return value.to(point).reshape(())

    def call_aside(self, closure: Closure, point: Tensor) -> Tensor:
        """`call`, which leaves the buffers and torch's random generator as they were."""
        with _same_draws(point.device):
            return self.call(closure, point, {name: b.clone() for name, b in self.named_buffers()})

    def call_each(self, closure: Closure, points: Tensor) -> Tensor:
        """`call_aside` for each of `[population, parameters]`, in one batch if the closure
        allows."""
        if self.can_batch and len(points) > 1:
            self.chunk_size = self.chunk_size or self._affordable_chunk(closure, points[0])
            try:
                chunks = points.split(self.chunk_size)
                return torch.cat([self._call_batched(closure, chunk) for chunk in chunks])
            except Exception as error:  # A closure's own fault is raised again by the loop.
                log.info("Evaluating the offspring one by one, since: %s", first_line(error))
                self.can_batch = False
        return torch.stack([self.call_aside(closure, point) for point in points])

    def _call_batched(self, closure: Closure, points: Tensor) -> Tensor:
        copies = {name: b.expand(len(points), *b.shape).clone() for name, b in self.named_buffers()}
        with _same_draws(points.device):
            return vmap(self.call, (None, 0, 0), randomness="same")(closure, points, copies)

    def _affordable_chunk(self, closure: Closure, point: Tensor) -> int:
        """How many offspring fit into `CHUNK_BYTES`, going by the layers' outputs for one."""
        sizes = [point.nbytes, *(buffer.nbytes for buffer in self.buffers())]

        def note(layer: nn.Module, inputs: Any, outputs: Any) -> None:
            sizes.extend(each.nbytes for each in tree_leaves(outputs) if isinstance(each, Tensor))

        with ExitStack() as hooks, torch.no_grad():
            hooks.enter_context(nn.modules.module.register_module_forward_hook(note))
            self.call_aside(closure, point)
        return max(1, CHUNK_BYTES // sum(sizes))

    def _parameters_at(self, point: Tensor) -> dict[str, Tensor]:
        parts = point.split([each.numel() for each in self.trained.values()])
        pairs = zip(self.trained.items(), parts, strict=True)
        return {name: part.view(own.shape).to(own.dtype) for (name, own), part in pairs}


@contextmanager
def _same_draws(device: torch.device) -> Iterator[None]:
    """Put torch's random generators back afterwards, so that each call gets the same dropout."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        yield
