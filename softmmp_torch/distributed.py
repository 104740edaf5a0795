"""Sharing the samples of one fit among the processes (ranks) that `torchrun` starts.

Every rank runs the same program with the same seed. Where that works through samples, a rank takes
its `shard` and the results are added up, so all ranks go on from the same numbers. Outside
`process_group` there is one rank, and each function here is the identity.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch import distributed as dist

from softmmp_torch.states import FittedModule

T = TypeVar("T")
_rank, _ranks = 0, 1
"""Not read from `torch.distributed`, whose group may be that of a user's own, unrelated
training."""


class LostContact(ConnectionError):
    """Another rank has ended, or cannot be reached."""


@contextmanager
def process_group() -> Iterator[None]:
    """Join the other ranks, through NCCL on GPUs and gloo on CPUs."""
    global _rank, _ranks
    if (gpu := int(os.environ["LOCAL_RANK"])) < torch.cuda.device_count():
        torch.cuda.set_device(gpu)
    has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
    dist.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo")
    _rank = dist.get_rank()
    _ranks = dist.get_world_size()
    try:
        yield
    finally:
        _rank = 0
        _ranks = 1
        dist.destroy_process_group()


def world_size() -> int:
    return _ranks


def rank() -> int:
    return _rank


def gather(value: T) -> list[T]:
    """Every rank's `value`, on every rank."""
    values: list[Any] = [value] * _ranks
    if _ranks > 1:
        with connected():
            dist.all_gather_object(values, value)
    return values


def shard(tensor: Tensor) -> Tensor:
    """This rank's part of the last axis."""
    return tensor.tensor_split(_ranks, dim=-1)[_rank]


def all_reduce(tensor: Tensor) -> Tensor:
    """The sum of every rank's `tensor`."""
    if _ranks == 1:
        return tensor
    tensor = tensor.clone(memory_format=torch.contiguous_format)
    with connected():
        dist.all_reduce(tensor)
    return tensor


def all_reduce_many(tensors: Sequence[Tensor]) -> list[Tensor]:
    """`all_reduce` of each, in one message."""
    if _ranks == 1:
        return list(tensors)
    sums = all_reduce(torch.cat([each.flatten() for each in tensors])).split(
        [t.numel() for t in tensors]
    )
    return [total.view_as(like) for total, like in zip(sums, tensors, strict=True)]


def averaged(objective: Any) -> Any:
    """The mean of the ranks' objectives, with the short cuts that this rank's has."""
    return objective if _ranks == 1 else _Averaged(objective)


class _Averaged:
    def __init__(self, objective: Any) -> None:
        self.objective = objective

    def __call__(self, x: Tensor) -> Tensor:
        if not x.requires_grad:
            return all_reduce(self.objective(x)) / _ranks
        x = x.view_as(x)
        x.register_hook(all_reduce)  # Every rank gets the gradient of the whole sum.
        own = self.objective(x)
        return (all_reduce(own.detach()) + (own - own.detach())) / _ranks

    def __getattr__(self, name: str) -> Callable[..., Tensor]:
        method = getattr(self.objective, name)
        return lambda *arguments: all_reduce(method(*arguments)) / _ranks


def map_samples(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`function(x)`, where that maps `[samples, ...]` to `[..., samples]` sample by sample."""
    return unshard(function(x.tensor_split(_ranks)[_rank]), len(x))


def unshard(part: Tensor, length: int) -> Tensor:
    """Undo `shard`, for a last axis of this length."""
    if _ranks == 1:
        return part
    whole = part.new_zeros(*part.shape[:-1], length)
    shard(whole).copy_(part)
    return all_reduce(whole)


def broadcast(value: T) -> T:
    """Rank 0's `value`: for what only it knows, or what rounding could turn, such as an
    eigenvector."""
    if _ranks == 1:
        return value
    # As a state dict: `cpu` would move the children that others share.
    if isinstance(value, FittedModule):
        state = value.state_dict()
        device = next(value.buffers()).device
        state = _broadcast_object({name: tensor.cpu() for name, tensor in state.items()})
        return cast(
            T, value.from_state_dict({name: tensor.to(device) for name, tensor in state.items()})
        )
    if isinstance(value, nn.Module):  # Pickled whole, it would arrive on rank 0's GPU.
        value.load_state_dict(
            _broadcast_object({name: t.cpu() for name, t in value.state_dict().items()})
        )
        return cast(T, value)
    if isinstance(value, Tensor):
        return _broadcast_object(value.cpu()).to(value.device)
    return _broadcast_object(value)


def _broadcast_object(value: Any) -> Any:
    parcel = [value]
    with connected():
        dist.broadcast_object_list(parcel)
    return parcel[0]


@contextmanager
def connected() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        if _ranks == 1:
            raise
        raise LostContact("Lost contact with another process of this run.") from error
