"""Devices, precision and random generators."""

import functools
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from softmmp_torch.checks import first_line


def resolve_device(name: str | torch.device) -> torch.device:
    """The device called `name`; "auto" is the GPU if there is one."""
    name = str(name)
    if name == "auto":
        name = (
            "cuda"
            if torch.cuda.is_available() and _runs_here(torch.cuda.current_device())
            else "cpu"
        )
    if name.startswith("mps"):
        raise ValueError("A fit needs float64, which Apple's MPS lacks. Use device=cpu.")
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", name):
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N'; got {name!r}.")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= (gpus := torch.cuda.device_count()):
        raise ValueError(
            f"device is {name!r}, but torch finds {gpus or 'no'} GPUs. Use device=cpu."
        )
    return device


@functools.cache
def _runs_here(gpu: int) -> bool:
    """A build of torch has kernels for some generations of GPUs only, and finds the others all the
    same."""
    try:
        torch.ones(1, device=f"cuda:{gpu}").add_(1).cpu()
    except RuntimeError as error:
        cause = first_line(error)
        warnings.warn(f"Using the CPU, as this torch cannot run on the GPU: {cause}", stacklevel=2)
        return False
    return True


class _ProcessState:
    """The default type and TF32 are the whole process's. So the first thread in sets them, and the
    last one out puts them back."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.users = 0
        self.undo = ExitStack()

    def __enter__(self) -> None:
        with self.lock:
            if not self.users:
                self.undo.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(torch.float32)
                backends: Any = torch.backends
                for backend in backends.cuda.matmul, backends.mkldnn.matmul:
                    self.undo.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                self.undo.callback(torch.set_float32_matmul_precision, _matmul_precision())
                # This sets both of torch's interfaces. Where they disagree, reading `allow_tf32`
                # raises.
                torch.set_float32_matmul_precision("highest")
            self.users += 1

    def __exit__(self, *exception: object) -> None:
        with self.lock:
            self.users -= 1
            if not self.users:
                self.undo.close()


def _matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # The caller has used the newer interface, and left this one alone.
        return "highest"


_PROCESS_STATE = _ProcessState()


@contextmanager
def default_torch_state() -> Iterator[None]:
    """Set aside what the calling program has told torch: its default type and device, TF32,
    autocast and inference mode. Any of them would change a fit, or break it. Also explain memory
    that is full."""
    with ExitStack() as stack:
        stack.enter_context(_PROCESS_STATE)
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise MemoryError(
                "The GPU ran out of memory. Lower n_distortions, "
                "n_features or the optimizer's population, "
                "or use device=cpu. A run resumes there if you edit its config.yaml."
            ) from error
        except RuntimeError as error:
            if "DefaultCPUAllocator" not in str(error):
                raise
            raise MemoryError(
                "Out of memory. Use fewer rows, such as by a lower data.max_rows."
            ) from error


@contextmanager
def exact_convolutions(x: Tensor) -> Iterator[None]:
    """cuDNN has a TF32 flag of its own. It is set only briefly, as torch.export cannot run under
    it."""
    with ExitStack() as stack:
        if x.is_cuda:
            cudnn: Any = torch.backends.cudnn
            for flags in cudnn.conv, cudnn.rnn:
                stack.callback(setattr, flags, "fp32_precision", flags.fp32_precision)
            stack.callback(setattr, cudnn, "allow_tf32", _cudnn_allows_tf32())
            # Where torch's two interfaces disagree, `cudnn.flags()` and reading `allow_tf32` raise.
            cudnn.allow_tf32 = False
            cudnn.conv.fp32_precision = "ieee"
            cudnn.rnn.fp32_precision = "ieee"
        yield


def _cudnn_allows_tf32() -> bool:
    try:
        return torch.backends.cudnn.allow_tf32
    except RuntimeError:  # The caller has used the newer interface, and left this one alone.
        return True


def seeded(seed: int, purpose: str, device: torch.device | str = "cpu") -> torch.Generator:
    """A generator for one purpose. No purpose's numbers depend on how many another one drew."""
    entropy = np.random.SeedSequence([seed, *purpose.encode()])
    return make_generator(int(entropy.generate_state(1)[0]), device)


def secret_generator(secret: int, purpose: str) -> np.random.Generator:
    """Like `seeded`, for noise that must not be guessed. A torch generator keeps only 32 bits of
    its seed."""
    return np.random.default_rng([secret, *purpose.encode()])


def make_generator(seed: int, device: torch.device | str = "cpu") -> torch.Generator:
    return torch.Generator(device).manual_seed(seed)


def full_precision(x: Tensor) -> AbstractContextManager[Any]:
    """Turn autocast off, where it is on. Under it, squared distances would cancel or overflow."""
    is_on = not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return torch.autocast(x.device.type, enabled=False) if is_on else nullcontext()


def widened(x: Tensor, like: Tensor) -> Tensor:
    """An autocast backbone's output, in the type of a module's parameter."""
    return x.to(torch.promote_types(x.dtype, like.dtype))


def at_least_float32(x: Tensor) -> Tensor:
    """A half-precision tensor in float32, in which an optimizer's small steps do not round away."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def widest_float(like: Tensor) -> torch.dtype:
    """The widest float type on this tensor's device: float64, but on Apple's MPS."""
    return torch.float32 if like.device.type == "mps" else torch.float64


def sortable(values: Tensor) -> Tensor:
    """The values with NaNs that sort last.

    CUDA puts a NaN whose sign bit is set first, and `sqrt(-1)` gives such.
    """
    return values.nan_to_num(torch.nan, torch.inf, -torch.inf)
