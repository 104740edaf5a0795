"""The modules choose their own precision. Under autocast, squared distances would cancel or overflow."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def full_precision(x: Tensor) -> AbstractContextManager[Any]:
    """Turns autocast off, where it is on."""
    kind = x.device.type
    return (
        torch.autocast(kind, enabled=False)
        if kind != "meta" and torch.is_autocast_enabled(kind)
        else nullcontext()
    )


def widened(x: Tensor, like: Tensor) -> Tensor:
    """An autocast backbone's output, in the type of a module's parameter."""
    return x.to(torch.promote_types(x.dtype, like.dtype))


def widest_float(like: Tensor) -> torch.dtype:
    """Apple's MPS has no float64."""
    return torch.float32 if like.device.type == "mps" else torch.float64
