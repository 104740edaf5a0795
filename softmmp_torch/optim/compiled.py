"""An optimizer's whole step as one compiled graph, which spares the overhead of its hundreds of
operations.

The step is traced once, objective and all, and handed to `torch.compile`. On a GPU the result can
be replayed as a CUDA graph. That reads and writes fixed addresses, so the state and the samples are
copied into fixed tensors.
"""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from softmmp_torch import distributed
from softmmp_torch.checks import first_line
from softmmp_torch.devices import make_generator
from softmmp_torch.optim.base import State
from softmmp_torch.optim.trace import Row, Trace
from softmmp_torch.states import flatten, unflatten

F = TypeVar("F", bound=Callable[..., Any])

log = logging.getLogger(__name__)


def as_operator(empty_result: Callable[..., Any]) -> Callable[[F], F]:
    """Register a function that is not written in torch as an operator, so that a trace records its
    call."""

    def register(function: Any) -> Any:
        name = f"softmmp::{function.__name__}"
        torch.library.define(name, torch.library.infer_schema(function, mutates_args=()))
        torch.library.impl(name, "default", function)
        torch.library.register_fake(name, empty_result)
        return getattr(torch.ops.softmmp, function.__name__).default

    return register


class CompiledSteps:
    """Takes a run's steps through one graph. The objective may change only in its dataclass
    `samples`.

    Some steps cannot be traced: those that read a value back, as `torch.optim` and NumPy do, and
    those that wait for other processes. Their calls of the objective are compiled instead.
    """

    def __init__(self, fuse: bool, cuda_graph: bool) -> None:
        self.fuse = fuse
        self.cuda_graph = cuda_graph
        self.is_traceable = distributed.world_size() == 1
        self.objective: Any = None
        self.step: Callable[[torch.Generator, int], Row] | None = None
        self.calls: dict[Any, Callable[..., Tensor]] = {}

    def advance(
        self, trace: Trace, objective: Any, state: State, generator: torch.Generator
    ) -> State:
        """Take the steps of `trace`, as its own `advance` would."""
        self.objective = self.objective or objective
        _assign(self.objective.samples, objective.samples)
        for iteration in (done + 1 for done in trace.steps):
            if self.is_traceable and not self.step and state.is_routine(iteration):
                self._compile_step(trace, state, generator.device, iteration)
            if self.step and state.is_routine(iteration):
                state = state if state is self.state else _assign(self.state, state)
                trace.rows.append(self.step(generator, iteration))
            else:
                called = (
                    self.objective if self.step else distributed.averaged(_CompiledObjective(self))
                )
                state = trace.step(called, state, generator, iteration)
        return _copy(state)

    def call(self, method: str, *arguments: Any) -> Tensor:
        """A method of the objective, through a graph for each shape of its arguments."""
        eager = getattr(self.objective, method)
        tensors = [a for a in arguments if isinstance(a, Tensor)]
        if any(tensor.requires_grad for tensor in tensors):
            return eager(*arguments)
        if (
            key := (method, *(getattr(each, "shape", each) for each in arguments))
        ) not in self.calls:
            fixed = list(flatten(self.objective.samples, "").values())
            graph = make_fx(lambda *_: eager(*arguments))(*fixed, *tensors)
            self.calls[key] = self._compile(graph, fixed)
        return self.calls[key](*tensors)

    def _compile_step(
        self, trace: Trace, state: State, device: torch.device, iteration: int
    ) -> None:
        """The graph gets the iteration as a tensor, so that it cannot be frozen into it
        unnoticed."""
        self.state = slots = _copy(state)
        number: Any = torch.tensor(iteration, device=device)
        fixed = [
            *flatten(slots, "").values(),
            *flatten(self.objective.samples, "").values(),
            number,
        ]
        generator = make_generator(0, device)

        def step(*inputs: Tensor) -> Row:
            with _Draws(iter(inputs[len(fixed) :])):
                after, row = trace.observe(self.objective, slots, generator, number)
            _assign(slots, after)
            return row

        try:
            with _Draws() as draws:
                expected, _ = trace.observe(self.objective, _copy(state), generator, iteration)
            graph = make_fx(step)(*fixed, *draws.results)
            if not torch.allclose(slots.x, expected.x, atol=1e-6, equal_nan=True):
                raise ValueError("it depends on more than its state and its generator")
        except Exception as error:  # A step's own fault is raised again when it is taken as it is.
            log.info("Compiling only the objective, as this optimizer's step cannot be traced.")
            log.debug("The reason: %s", first_line(error))
            self.is_traceable = False
            return
        compiled = self._compile(graph, fixed)

        def take_step(generator: torch.Generator, iteration: int) -> Row:
            number.fill_(iteration)
            return compiled(*(draw(generator=generator) for draw in draws.calls))

        self.step = take_step

    def _compile(self, graph: torch.fx.GraphModule, fixed: list[Tensor]) -> Callable[..., Any]:
        """A function of those inputs of `graph` that follow the `fixed` ones."""
        if not self.fuse:
            return Replay(graph, fixed)
        if self.cuda_graph:
            for tensor in fixed:
                torch._dynamo.mark_static_address(tensor)
        # The inputs' shapes cannot change, and checking them would take a tenth of a small step.
        unchecked = {"guard_filter_fn": lambda guards: [False] * len(guards), "size_asserts": False}
        options: Any = unchecked | {"triton.cudagraphs": self.cuda_graph}
        compiled = torch.compile(graph.forward, fullgraph=True, dynamic=False, options=options)

        @torch.no_grad()
        def run(*inputs: Tensor) -> Any:
            try:
                result = compiled(*fixed, *inputs)
            except torch._dynamo.exc.BackendCompilerFailed as error:
                raise ValueError(
                    f"torch.compile failed: {first_line(error)}. Use compile=false."
                ) from error
            # The next replay overwrites a CUDA graph's outputs.
            return tree_map_only(Tensor, torch.clone, result) if self.cuda_graph else result

        return run


class Replay:
    """A function as a CUDA graph, captured at its first call. It may write to the `fixed` inputs.

    Torch's `cudagraphs` backend would copy those too at each replay, and they hold all the samples.
    """

    def __init__(self, function: Callable[..., Any], fixed: list[Tensor]) -> None:
        self.function = function
        self.fixed = fixed
        self.graph: Any = None

    @torch.no_grad()
    def __call__(self, *inputs: Tensor) -> Any:
        with torch.cuda.device(self.fixed[0].device):
            if self.graph is None:
                self._capture(inputs)
            for slot, value in zip(self.slots, inputs, strict=True):
                slot.copy_(value)
            self.graph.replay()
        return tree_map_only(Tensor, torch.clone, self.outputs)  # The next replay overwrites them.

    def _capture(self, inputs: tuple[Tensor, ...]) -> None:
        self.slots = [each.clone() for each in inputs]
        before = [each.clone() for each in self.fixed]
        # Libraries set themselves up, which a capture forbids.
        self.function(*self.fixed, *self.slots)
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, stream=torch.cuda.Stream()):
            self.outputs = self.function(*self.fixed, *self.slots)
        for tensor, value in zip(self.fixed, before, strict=True):
            tensor.copy_(value)


class _CompiledObjective:
    def __init__(self, steps: CompiledSteps) -> None:
        self.call = steps.call
        self.mirrored = partial(self.call, "mirrored")
        self.gradient = partial(self.call, "gradient")

    def __call__(self, x: Tensor) -> Tensor:
        return self.call("__call__", x)


class _Draws(TorchFunctionMode):
    """Notes the calls that draw from a generator, which a graph cannot hold; or answers them with
    `given`."""

    def __init__(self, given: Iterator[Tensor] | None = None) -> None:
        super().__init__()
        self.given = given
        self.calls = list[Callable[..., Tensor]]()
        self.results = list[Tensor]()

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not kwargs or kwargs.get("generator") is None:
            return function(*args, **kwargs or {})
        if any(isinstance(each, Tensor) for each in tree_leaves((args, kwargs))):
            raise ValueError("it draws from a distribution that a tensor describes")
        if self.given:
            return next(self.given).clone()
        self.calls.append(partial(function, *args, **kwargs))
        self.results.append(self.calls[-1]())
        return self.results[-1].clone()


def _copy(state: State) -> State:
    """A copy in which no two tensors are one."""
    return unflatten(state, flatten(state, "state"), "state", state.x.device)


def _assign(target: Any, source: Any) -> Any:
    """Copy the tensors of one dataclass into those of another, and return that."""
    slots = flatten(target, "")
    values = flatten(source, "")
    if slots.keys() != values.keys() or any(
        slots[name].shape != values[name].shape for name in slots
    ):
        raise ValueError("A compiled step needs a state whose tensors keep their shapes.")
    # Cloned first, as one slot's new value may be the tensor in another.
    for name, value in [(name, t.clone()) for name, t in values.items() if t is not slots[name]]:
        slots[name].copy_(value)
    return target
