"""Devices, precision and random generators."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch


def resolve_device(name: str | torch.device) -> torch.device:
    """The device called `name`; "auto" is the GPU if there is one."""
    name = str(name)
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", name):
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N'; got {name!r}.")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= (gpus := torch.cuda.device_count()):
        raise ValueError(f"device is {name!r}, but torch finds {gpus or 'no'} GPUs. Use device=cpu.")
    return device


@contextmanager
def undisturbed() -> Iterator[None]:
    """Set aside what the calling program has told torch: its default type and device, TF32, autocast
    and inference mode. Any of them would change a fit, or break it."""
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        for backend in torch.backends.cuda.matmul, torch.backends.mkldnn.matmul:  # type: ignore[attr-defined]
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        yield


def seeded(seed: int, purpose: str, device: torch.device | str = "cpu") -> torch.Generator:
    """A generator for one purpose. No purpose's numbers depend on how many another one drew."""
    entropy = np.random.SeedSequence([seed, *purpose.encode()])
    return torch.Generator(device).manual_seed(int(entropy.generate_state(1)[0]))
