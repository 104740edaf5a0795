"""The optimizers on any `nn.Module`: its parameters are the point, and a closure the objective."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from softmmp_torch.devices import make_generator
from softmmp_torch.optim.autocasting import autocast_suspended
from softmmp_torch.optim.base import Optimizer
from softmmp_torch.optim.blind_spots import BlindSpots
from softmmp_torch.optim.choice import make_optimizer
from softmmp_torch.optim.flat_module import Closure, FlatModule
from softmmp_torch.optim.hybrid import Hybrid, HybridState
from softmmp_torch.optim.module_objective import LazyAutograd, ModuleObjective
from softmmp_torch.optim.replicas import Replicas
from softmmp_torch.optim.scheduling import group_defaults, scheduled
from softmmp_torch.optim.trace import WatchedObjective
from softmmp_torch.states import flatten, group, unflatten

DEFAULTS: dict[str, dict[str, Any]] = {
    "adam": {"lr": 0.001},
    "hybrid": {"lr": 0.001, "shift": "adam", "population": 8},
}
"""The settings that suit a network on mini-batches, where they differ from a method's own."""
MUTATION_LENGTH = 0.1
"""The default σ makes an offspring lie this far from the mean, whatever the count of parameters."""
TEST_EVERY = 10
"""The hybrid's steps between tests of whether the loss reads what has no gradient."""
BLIND_SIGMA = 0.5
"""The default σ for layers without a gradient, in their typical weight. Less flips few signs."""


class ModuleOptimizer(torch.optim.Optimizer):
    """Trains a module by any method of `minimize`, one mini-batch at a time.

    >>> model = nn.Linear(2, 1)
    >>> x = torch.randn(64, 2)
    >>> optimizer = ModuleOptimizer(model, lr=0.05)
    >>> for _ in range(100):
    ...     loss = optimizer.step(lambda model: (model(x) - x[:, :1]).square().mean())
    >>> bool(loss < 0.01)
    True

    It has one parameter group, whose `lr` a scheduler may change.

    Args:
        module: Those of its parameters that require a gradient are trained, for as long as they
            do. Move it to its device first. After each step they are the search's mean. Under
            `DistributedDataParallel`, give the wrapper.
        method: "hybrid", "cmaes", "lbfgs", "adam", "gd" or "cmaes_reference"; a class of
            `torch.optim`; or an `Optimizer` of your own.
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
        self.method = make_optimizer(method, **usual | options)
        self.settings = group_defaults(self.method)
        super().__init__(self.flat.trained, dict(self.settings))

        self.search = self.method.init(x0, torch.ones_like(x0))
        """The method's state."""
        self.replicas = Replicas(module)
        self.generator = make_generator(seed, x0.device)
        shared = self.replicas.of_first(self.generator.get_state().to(x0.device))
        self.generator.set_state(shared.cpu())
        self.steps = 0
        self.blind_spots = BlindSpots.of(x0)
        self.chooses_sigma = method == "hybrid" and "sigma" not in options
        self._masked_for: Any = None
        self._movable: Tensor | None = None
        self._loss_mode = LazyAutograd()
        self._fitness_mode = LazyAutograd()
        self._last: tuple[WatchedObjective, Tensor, Tensor] | None = None

    def step(self, loss: Closure, fitness: Closure | None = None) -> Tensor:  # type: ignore[override]
        """Take one step, and return the loss before its gradient step.

        The gradient is that of `loss`. The offspring are ranked by `fitness`, which needs none, or
        else by `loss`. Neither closure calls `backward`.
        """
        method, share = scheduled(self.method, self.settings, self.param_groups[0])
        # On a new batch the offspring differ again, so the stop rule does not apply.
        running = torch.zeros_like(self.search.stopped)
        self.search = replace(self.search, x=self.flat.read(self.search.x), stopped=running)
        seeks_blind_spots = isinstance(method, Hybrid) and fitness is None
        self._update_masks(seeks_blind_spots)
        x = self.search.x.clone()
        try:
            with self.replicas.stepping(), autocast_suspended(x.device) as as_called:
                value = self._loss_mode(as_called(loss))
                ranking = self._fitness_mode(as_called(fitness)) if fitness else value
                objective = ModuleObjective(
                    self.flat, self.replicas, as_called(loss), value, ranking, x, self._movable
                )
                found = self._advance(method, share, objective, seeks_blind_spots)
            x = self.search.x
        finally:  # The module may hold an offspring's parameters.
            self.flat.write(x)
        self.steps += 1
        return found

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise ValueError(
                "A ModuleOptimizer has one parameter group. To train a layer only later, freeze it "
                "after the optimizer is made, and then unfreeze it."
            )
        super().add_param_group(param_group)

    def figures(self) -> dict[str, float]:
        """Return the last step's figures for TensorBoard, by tag. This waits for the device."""
        if self._last is None:
            return {}
        watched, before, loss = self._last
        row = watched.row(before, self.search) | {"loss": loss}
        return {f"generation/{name}": float(value) for name, value in row.items()}

    def state_dict(self) -> dict[str, Tensor]:
        """Return a copy of all that the next step depends on, besides the module."""
        own = flatten(self.search, "state") | flatten(self.blind_spots, "blind_spots")
        tensors = {name: each.clone() for name, each in own.items()}
        for name, value in self.param_groups[0].items():
            if isinstance(value, Real | tuple) and value != self.settings.get(name):
                tensors[f"group.{name}"] = torch.tensor(value, dtype=torch.float64)
        return tensors | {
            "generator": self.generator.get_state(),
            "steps": torch.tensor(self.steps),
        }

    def load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        """Go on from `state_dict`. Load the module's own state too, before or after."""
        for name, own in flatten(self.search, "state").items():
            if name not in saved or saved[name].shape != own.shape:
                raise ValueError(
                    f"This state is of another module, method or population: {name} does not fit."
                )
        self.search = unflatten(self.search, saved, "state", self.search.x.device)
        self.steps = int(saved["steps"])
        known = group(saved, "blind_spots", self.search.x.device)
        self.blind_spots = replace(BlindSpots.of(self.search.x), **known)
        self._masked_for = None
        self._last = None
        self.param_groups[0] |= self.settings
        for name, value in group(saved, "group").items():
            self.param_groups[0][name] = tuple(value.tolist()) if value.ndim else value.item()
        generator = saved["generator"].cpu()
        if generator.shape == self.generator.get_state().shape:
            self.generator.set_state(generator)
        else:  # It is of another kind of device.
            self.generator.manual_seed(self.generator.initial_seed() + self.steps)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle all but the last step's closures, and the wrapper that a scheduler puts on it."""
        return {name: each for name, each in vars(self).items() if name != "step"} | {"_last": None}

    def _advance(
        self, method: Optimizer, share: float, objective: ModuleObjective, seeks_blind_spots: bool
    ) -> Tensor:
        """Replace the state by the next one, and return the loss."""
        before = objective.start
        watched = WatchedObjective(objective)
        state = method.step(watched, self.search, self.generator, self.steps + 1)
        if share != 1:
            state = state.shortened(before, share)
        x = objective.held(state.x)
        if seeks_blind_spots:  # Selection would move what the loss does not read at random.
            spots = self.blind_spots.after(objective.has_gradient)
            if self.steps % TEST_EVERY == 0:
                spots = spots.refreshed(self.flat.sizes)
                spots = spots.tested(objective.loss_aside, before, self.flat.sizes)
            self.blind_spots = spots
            x = x.where(objective.has_gradient | spots.entries, before)
        loss = objective.loss_at(x[0])
        self.search = replace(state, x=x)
        self._last = watched, before, loss
        return loss

    def _update_masks(self, seeks_blind_spots: bool) -> None:
        """Tell the method which parameters it may move, if that can have changed."""
        masked_for = [each.requires_grad for each in self.flat.trained], seeks_blind_spots
        was_tested = seeks_blind_spots and self.steps % TEST_EVERY == 1
        if masked_for == self._masked_for and not was_tested:
            return
        movable = self.flat.movable()[None]
        if not movable.any():
            raise ValueError("The module has no parameter that requires a gradient.")
        self._masked_for = masked_for
        self._movable = None if movable.all() else movable
        state: Any = self.search
        if isinstance(state, HybridState):
            state = replace(state, shift=replace(state.shift, free=movable.to(state.x)))
        # The gradient trains the other layers, whose mutations would only drown out these.
        blind = self.blind_spots.layers(self.flat.sizes) & movable & seeks_blind_spots
        is_focused = bool(blind.any())
        free = (self.blind_spots.entries & movable if is_focused else movable).to(state.x)
        if hasattr(state, "rates") and not torch.equal(free, state.free):
            fresh: Any = self.method.init(state.x, free)
            sigma = state.sigma
            if self.chooses_sigma and seeks_blind_spots:
                typical = state.x[blind].square().mean().sqrt().nan_to_num(0)
                sigma = fresh.sigma.maximum(BLIND_SIGMA * typical)
            state = replace(state, rates=fresh.rates, sigma=sigma)
        self.search = replace(state, free=free)
