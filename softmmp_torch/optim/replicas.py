"""Keeping the ranks of a `DistributedDataParallel` module alike.

Its own averaging hangs on `backward`, which sees neither `autograd.grad` nor the offspring. So its
forward is passed by during a step, and the gradient and the losses are averaged here.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only


class Replicas:
    """The ranks that train one module. Without a wrapper in it, each method changes nothing."""

    def __init__(self, module: nn.Module) -> None:
        self.wrappers = [m for m in module.modules() if isinstance(m, DistributedDataParallel)]

    def mean(self, values: Tensor) -> Tensor:
        """Return the mean of every rank's `values`."""
        if not self.wrappers:
            return values
        group = self.wrappers[0].process_group
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total / dist.get_world_size(group)

    def of_first(self, values: Tensor) -> Tensor:
        """Overwrite `values` with those of the first rank, and return them."""
        if self.wrappers:
            group = self.wrappers[0].process_group
            dist.broadcast(values, dist.get_global_rank(group, 0), group)
        return values

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Pass the wrappers by, and then share the buffers as they would have."""
        for wrapper in self.wrappers:
            vars(wrapper)["forward"] = partial(_forward, wrapper)
        try:
            yield
        finally:
            for wrapper in self.wrappers:
                del vars(wrapper)["forward"]
        for wrapper in self.wrappers:
            for buffer in wrapper.buffers() if wrapper.broadcast_buffers else ():
                self.of_first(buffer)


def _forward(wrapper: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
    if wrapper.device_ids:
        args, kwargs = tree_map_only(Tensor, lambda each: each.to(wrapper.device), (args, kwargs))
    return wrapper.module(*args, **kwargs)
