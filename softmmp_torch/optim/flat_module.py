"""A module as a function of one vector, for one point or for a whole population."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.utils._pytree import tree_leaves

from softmmp_torch.checks import first_line
from softmmp_torch.devices import at_least_float32

Closure = Callable[[Any], Any]
"""Takes the module, and returns one number. Lower is better."""

CHUNK_BYTES = 2**29
"""The offspring of one batched call take about this much memory at most."""
BATCH_TOLERANCE = 100
"""A batch's values may differ from a loop's by so many roundings."""

log = logging.getLogger(__name__)


class FlatModule(nn.Module):
    """A module as a function of one vector, which holds its trainable parameters, tied ones once.

    A single point is written into the module's own parameters, and stays there.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise ValueError(f"Give the module itself, and not a {type(module).__name__}.")
        self.module = module
        self.trained = {name: each for name, each in self.named_parameters() if each.requires_grad}
        if not self.trained:
            raise ValueError("The module has no parameter that requires a gradient.")
        if any(each.is_complex() for each in self.trained.values()):
            raise ValueError("The parameters must be real. Hold complex ones by view_as_real.")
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

    def call(self, closure: Closure, point: Tensor) -> Tensor:
        """The closure's value with the parameters at `point`."""
        self.write(point[None])
        return _one_number(closure(self.module), point)

    def call_aside(self, closure: Closure, point: Tensor) -> Tensor:
        """`call`, which leaves the buffers and torch's random generator as they were."""
        self.write(point[None])
        copies = {name: buffer.clone() for name, buffer in self.named_buffers()}
        with _same_draws(point.device):
            return _one_number(functional_call(self, copies, (closure,)), point)

    def gradient(self, loss: Tensor) -> Tensor:
        """`[parameters]`: the gradient of what `call` or `call_aside` has just given."""
        parts = torch.autograd.grad(loss, list(self.trained.values()), materialize_grads=True)
        return torch.cat([part.to_dense().flatten() for part in parts])

    def call_each(self, closure: Closure, points: Tensor) -> Tensor:
        """`call_aside` for each of `[population, parameters]`, in one batch if the closure allows.

        The first batch is held to the loop. It differs if the closure reads a parameter by another
        way than through the module.
        """
        if not self.can_batch or len(points) == 1:
            return self._call_in_turn(closure, points)
        is_first = self.chunk_size is None
        self.chunk_size = self.chunk_size or self._affordable_chunk(closure, points[0])
        try:
            chunks = points.split(self.chunk_size)
            values = torch.cat([self.call_batched(closure, chunk) for chunk in chunks]).detach()
            if is_first:
                self._check(values, self._call_in_turn(closure, points))
        except Exception as error:  # A closure's own fault is raised again by the loop.
            log.info("Evaluating the offspring one by one, since: %s", first_line(error))
            self.can_batch = False
            return self._call_in_turn(closure, points)
        return values

    def _call_in_turn(self, closure: Closure, points: Tensor) -> Tensor:
        return torch.stack([self.call_aside(closure, point).detach() for point in points])

    def call_batched(self, closure: Closure, points: Tensor) -> Tensor:
        """`call_each` under `vmap`, which leaves the module alone and passes gradients to the
        points."""

        def call(point: Tensor, buffers: dict[str, Tensor]) -> Tensor:
            tensors = self._parameters_at(point) | buffers
            return _one_number(functional_call(self, tensors, (closure,)), point)

        copies = {name: b.expand(len(points), *b.shape).clone() for name, b in self.named_buffers()}
        with _same_draws(points.device):
            return vmap(call, randomness="same")(points, copies)

    def _check(self, batched: Tensor, in_turn: Tensor) -> None:
        rounding = max(torch.finfo(each.dtype).eps for each in self.trained.values())
        if not torch.allclose(batched, in_turn, BATCH_TOLERANCE * rounding, equal_nan=True):
            raise ValueError("a batch gives other values than the loop")

    def _affordable_chunk(self, closure: Closure, point: Tensor) -> int:
        """How many offspring fit into `CHUNK_BYTES`, going by the layers' outputs for one."""
        sizes = [point.nbytes, *(buffer.nbytes for buffer in self.buffers())]

        def note(layer: nn.Module, inputs: Any, outputs: Any) -> None:
            sizes.extend(each.nbytes for each in tree_leaves(outputs) if isinstance(each, Tensor))

        with nn.modules.module.register_module_forward_hook(note):
            self.call_aside(closure, point)
        return max(1, CHUNK_BYTES // sum(sizes))

    def _parameters_at(self, point: Tensor) -> dict[str, Tensor]:
        parts = point.split([each.numel() for each in self.trained.values()])
        pairs = zip(self.trained.items(), parts, strict=True)
        return {name: part.view(own.shape).to(own.dtype) for (name, own), part in pairs}


def _one_number(value: Any, like: Tensor) -> Tensor:
    value = torch.as_tensor(value)
    if value.numel() != 1:
        raise ValueError(f"A closure must return one number; got the shape {list(value.shape)}.")
    return value.to(like).reshape(())


@contextmanager
def _same_draws(device: torch.device) -> Iterator[None]:
    """Put torch's random generators back afterwards, so that each call gets the same dropout."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        yield
