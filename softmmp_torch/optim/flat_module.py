"""A module as a function of one vector, for one point or for a whole population."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import vmap
from torch.utils._pytree import tree_leaves

from softmmp_torch.checks import first_line
from softmmp_torch.devices import at_least_float32

Closure = Callable[[Any], Any]
"""Takes the module, and returns one number. Lower is better."""

CHUNK_BYTES = 2**29
"""The offspring of one batched call take about this much memory at most."""
BATCH_TOLERANCE = 100
"""A batch's values may differ from a loop's by so many roundings."""


class FlatModule:
    """A module as a function of one vector, which holds its trainable parameters, tied ones once.

    A single point is written into the module's own parameters, and stays there.
    """

    def __init__(self, module: nn.Module) -> None:
        if not isinstance(module, nn.Module):
            raise ValueError(f"Give the module itself, and not a {type(module).__name__}.")
        self.module = module
        self.trained = [each for each in module.parameters() if each.requires_grad]
        if not self.trained:
            raise ValueError("The module has no parameter that requires a gradient.")
        if any(each.is_complex() for each in self.trained):
            raise ValueError("The parameters must be real. Hold complex ones by view_as_real.")
        self.sizes = [each.numel() for each in self.trained]
        self.can_batch = True
        self.chunk_size: int | None = None

    def read(self, finer: Tensor | None = None) -> Tensor:
        """Return the parameters as `[1, parameters]`, in float32 or wider.

        Where they are only `finer` rounded, as in a bfloat16 module, that is kept.
        """
        x = at_least_float32(torch.cat([each.detach().flatten() for each in self.trained]))
        if finer is None or all(each.dtype == x.dtype for each in self.trained):
            return x[None]
        rounded = torch.cat([each.flatten() for each in self._parameters_at(finer[0])])
        return finer.where(rounded == x, x)

    @torch.no_grad()
    def write(self, x: Tensor) -> None:
        for own, values in zip(self.trained, x[0].split(self.sizes), strict=True):
            own.copy_(values.view(own.shape))
        torch.clear_autocast_cache()  # It would go on giving the casts of the old values.

    def movable(self) -> Tensor:
        """Return a mask `[parameters]` without the frozen ones and the embeddings' padding."""
        masks = {id(each): each.new_full(each.shape, each.requires_grad) for each in self.trained}
        for layer in self.module.modules():
            if not isinstance(layer, nn.Embedding | nn.EmbeddingBag) or layer.padding_idx is None:
                continue
            # A table that is also an output layer's weight gets a gradient for that row there.
            if self._is_only_in(layer):
                masks[id(layer.weight)][layer.padding_idx] = 0
        return torch.cat([mask.flatten() for mask in masks.values()]) > 0

    def call(self, closure: Closure, point: Tensor) -> Tensor:
        """Return the closure's value with the parameters at `point`."""
        self.write(point[None])
        return _one_number(closure(self.module), point)

    def call_aside(self, closure: Closure, point: Tensor) -> Tensor:
        """Do as `call`, but leave the buffers and torch's random generator as they were."""
        buffers = list(self.module.buffers())
        copies = [buffer.clone() for buffer in buffers]
        with _same_draws(point.device), _swapped(self.module, buffers, copies):
            return self.call(closure, point)

    def gradient(self, loss: Tensor) -> Tensor:
        """Return `[parameters]`: the gradient of what `call` or `call_aside` has just given."""
        wanted = [each for each in self.trained if each.requires_grad]
        found = iter(torch.autograd.grad(loss, wanted, materialize_grads=True))
        parts = [next(found) if p.requires_grad else torch.zeros_like(p) for p in self.trained]
        return torch.cat([part.to_dense().flatten() for part in parts])

    def call_each(self, closure: Closure, points: Tensor) -> Tensor:
        """Do `call_aside` for each of `[population, parameters]`, in one batch if that can be."""
        if not self.can_batch or len(points) == 1:
            return self._call_in_turn(closure, points)
        try:
            with _unfused_transformers():
                if self.chunk_size is None:
                    return self._call_first_batch(closure, points)
                return self._call_in_chunks(closure, points)
        except Exception as error:  # A closure's own fault is raised again by the loop.
            reason = first_line(error)
        values = self._call_in_turn(closure, points)
        self.can_batch = False
        message = "The offspring are evaluated one by one, as torch.vmap cannot batch this closure"
        warnings.warn(f"{message}: {reason}", stacklevel=2)
        return values

    def call_batched(self, closure: Closure, points: Tensor) -> Tensor:
        """Do `call_each` under `vmap`, which leaves the module alone and passes gradients to the
        points."""
        buffers = list(self.module.buffers())

        def call(*tensors: Tensor) -> Tensor:
            with _swapped(self.module, self.trained + buffers, tensors):
                return _one_number(closure(self.module), points)

        copies = [buffer.expand(len(points), *buffer.shape).clone() for buffer in buffers]
        with _same_draws(points.device):
            return vmap(call, randomness="same")(*self._parameters_at(points), *copies)

    def _call_in_turn(self, closure: Closure, points: Tensor) -> Tensor:
        return torch.stack([self.call_aside(closure, point).detach() for point in points])

    def _call_in_chunks(self, closure: Closure, points: Tensor) -> Tensor:
        chunks = points.split(self.chunk_size)
        return torch.cat([self.call_batched(closure, chunk) for chunk in chunks]).detach()

    def _call_first_batch(self, closure: Closure, points: Tensor) -> Tensor:
        """Choose the size of a chunk by the layers' outputs, and hold the batch to the loop.

        They differ if the closure reads a parameter by another way than through the module.
        """
        tensors = [*self.trained, *self.module.buffers()]
        sizes = [each.nbytes for each in tensors]
        kinds = {each.dtype for each in self.trained}

        def note(layer: nn.Module, inputs: Any, outputs: Any) -> None:
            found = [each for each in tree_leaves(outputs) if isinstance(each, Tensor)]
            sizes.extend(each.nbytes for each in found)
            kinds.update(each.dtype for each in found if each.is_floating_point())

        with nn.modules.module.register_module_forward_hook(note):
            self.call_aside(closure, points[0])
        in_turn = self._call_in_turn(closure, points)
        self.chunk_size = max(1, CHUNK_BYTES // sum(sizes))
        self.write(torch.full_like(points[:1], torch.nan))  # It shows through any rounding.
        values = self._call_in_chunks(closure, points)
        self.write(points[:1])
        rounding = max(torch.finfo(kind).eps for kind in kinds)
        if not torch.allclose(values, in_turn, BATCH_TOLERANCE * rounding, equal_nan=True):
            raise ValueError("a batch gives other values than the loop")
        return values

    def _parameters_at(self, points: Tensor) -> list[Tensor]:
        pairs = zip(self.trained, points.split(self.sizes, dim=-1), strict=True)
        return [part.view(points.shape[:-1] + own.shape).to(own.dtype) for own, part in pairs]

    def _is_only_in(self, table: nn.Module) -> bool:
        """Say whether an embedding's weight is trained, and belongs to embeddings alone."""
        layers = self.module.modules()
        owners = [m for m in layers if any(p is table.weight for p in m.parameters(recurse=False))]
        is_trained = any(each is table.weight for each in self.trained)
        return is_trained and all(type(owner) is type(table) for owner in owners)


def _one_number(value: Any, like: Tensor) -> Tensor:
    value = torch.as_tensor(value)
    if value.numel() != 1:
        raise ValueError(f"A closure must return one number; got the shape {list(value.shape)}.")
    return value.to(like).reshape(())


@contextmanager
def _swapped(module: nn.Module, own: Sequence[Tensor], others: Sequence[Tensor]) -> Iterator[None]:
    """Put `others` in the place of the module's `own` parameters and buffers for a while.

    `functional_call` would swap a layer that has two names twice, and leave it with the wrong one.
    """
    stand_ins = dict(zip(map(id, own), others, strict=True))
    tables: list[Any] = [t for each in module.modules() for t in (each._parameters, each._buffers)]
    slots = [
        (table, *item) for table in tables for item in table.items() if id(item[1]) in stand_ins
    ]
    try:
        for table, name, tensor in slots:
            table[name] = stand_ins[id(tensor)]
        yield
    finally:
        for table, name, tensor in slots:
            table[name] = tensor


@contextmanager
def _same_draws(device: torch.device) -> Iterator[None]:
    """Put torch's random generators back afterwards, so that each call gets the same dropout."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        yield


@contextmanager
def _unfused_transformers() -> Iterator[None]:
    """Turn off the fused kernel of a transformer in evaluation mode, which `vmap` cannot batch."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)
