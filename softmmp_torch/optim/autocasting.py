"""The caller's autocast is for the objective alone. In it, an optimizer's products would round."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]


@contextmanager
def autocast_suspended(device: torch.device) -> Iterator[Wrapper]:
    """Turn autocast off, and yield a decorator under which a function has it on again."""
    kind = device.type
    if not (torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)):
        yield lambda function: function
        return
    as_called = torch.autocast(kind, torch.get_autocast_dtype(kind))
    with torch.autocast(kind, enabled=False):
        yield as_called
