"""A simulated GPU, for machines without a real one.

It is a device of its own at torch's dispatcher, so it sees every operation and every move, however
that is spelled. Its tensors wrap CPU tensors, and refuse what CUDA would.
"""

import functools
from contextlib import nullcontext
from types import SimpleNamespace
from typing import ClassVar

import pytest
import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode

from softmmp_torch import devices

aten = torch.ops.aten
MOVES = {aten._to_copy, aten.copy_}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
WAITS = {
    aten._local_scalar_dense,
    aten.nonzero,
    aten._unique2,
    aten.unique_dim,
    aten.unique_consecutive,
    aten.equal,
    aten.bincount,
    aten.masked_select,
    aten._linalg_eigh,
    aten._linalg_svd,
    aten._linalg_check_errors,
}
"""Their result's shape or their error check needs a value from the device."""
UNORDERED_SUMS = {aten.index_add, aten.index_add_, aten.scatter_add, aten.scatter_add_}


class DeviceFault(AssertionError):
    """What would be an error on a real GPU."""


@functools.cache
def register_device():
    if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this torch cannot add a device from Python")
    backend_registration._setup_privateuseone_for_python_backend("simulated")


def simulated_device(index=0):
    """The work is on GPU 0. GPU 1 stands for another rank's."""
    register_device()
    return torch.device("simulated", index)


@functools.cache
def is_composite(operation):
    return operation.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


class OnGPU(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda = True

    def __new__(cls, held, index=0):
        alike = held.is_inference() == torch.is_inference_mode_enabled()
        with nullcontext() if alike else torch.inference_mode(held.is_inference()):
            layout = held.shape, held.stride(), held.storage_offset()
            tensor = cls._make_wrapper_subclass(
                cls, *layout, dtype=held.dtype, device=simulated_device(index)
            )
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return GPU().__torch_dispatch__(operation, types, args, kwargs)

    def __reduce_ex__(self, protocol):
        """As if another rank had sent it: a pickled tensor comes back on its sender's GPU."""
        return OnGPU, (self.held, 1)

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, force=False):
        if not force:
            raise DeviceFault("NumPy got a tensor on the GPU")
        return self.detach().cpu().numpy()

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def __repr__(self):
        return f"OnCard({self.held})"


class GPUGenerator(torch.Generator):
    device = property(lambda self: simulated_device())
    made: ClassVar = {}
    """By address, as the dispatcher hands over a plain `Generator`."""

    def __init__(self):
        self.made[self._cdata] = self


class GPU(TorchDispatchMode):
    """Counts the uploads, and the operations for which the host would wait."""

    uploads = reads = 0

    @classmethod
    def _should_skip_dynamo(cls):
        return (
            False  # Nothing is compiled here, and the guard against it would be most of the time.
        )

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, name, tensors = dict(kwargs or {}), operation.overloadpacket, []

        def held(value):
            if isinstance(value, (list, tuple)):
                return type(value)(map(held, value))
            if isinstance(value, torch.Tensor):
                tensors.append(value)
            return value.held if isinstance(value, OnGPU) else value

        if is_composite(operation):
            with self:  # Inference mode hands over whole operations, such as `to`.
                return operation.decompose(*args, **kwargs)
        plain_args, plain_kwargs = held(args), {key: held(value) for key, value in kwargs.items()}
        on_gpu = [tensor for tensor in tensors if isinstance(tensor, OnGPU)]
        there = kwargs["device"].type == "simulated" if kwargs.get("device") else bool(on_gpu)
        if kwargs.get("generator") and (kwargs["generator"]._cdata in GPUGenerator.made) != there:
            raise DeviceFault(f"{name} got another device's generator")
        if not on_gpu and not there:
            return operation(*args, **kwargs)
        self.refuse_what_cuda_would(operation, args, tensors)
        index = (kwargs.get("device") or on_gpu[0].device).index
        self.reads += self.waits(operation, args, kwargs) or (name in MOVES and not there)
        self.uploads += name in MOVES and len(on_gpu) < len(tensors)

        def placed(value):
            if isinstance(value, (list, tuple)):
                return type(value)(map(placed, value))
            if not isinstance(value, torch.Tensor):
                return value
            for given in tensors if operation._schema.is_mutable else ():
                if getattr(given, "held", given) is value:
                    return given
            return OnGPU(value, index or 0) if there else value

        if kwargs.get("device"):
            plain_kwargs["device"] = torch.device("cpu")
        if name is aten.sort and plain_args[0].is_floating_point():
            return placed(self.sort_as_cuda_does(operation, plain_args, plain_kwargs))
        return placed(operation(*plain_args, **plain_kwargs))

    @staticmethod
    def waits(operation, args, kwargs):
        """A mask as an index is turned into positions, unless one number is written through it."""
        name = operation.overloadpacket
        if name in INDEXING:
            masks = [i for i in args[1] if isinstance(i, OnGPU) and i.dtype == torch.bool]
            return bool(masks) and (name is aten.index or args[2].numel() > 1)
        if name is aten.repeat_interleave:
            return kwargs.get("output_size") is None
        return name in WAITS

    @staticmethod
    def sort_as_cuda_does(operation, args, kwargs):
        """A NaN with its sign bit set comes first."""
        values, *rest = args
        keys = values.masked_fill(values.isnan() & values.signbit(), -torch.inf)
        order = operation(keys, *rest, **kwargs)[1]
        return values.gather(rest[0] if rest else kwargs.get("dim", -1), order), order

    @staticmethod
    def refuse_what_cuda_would(operation, args, tensors):
        name = operation.overloadpacket
        if name in INDEXING:  # Indices may stay on the CPU.
            tensors = [args[0], *args[2:3]]
            if not isinstance(args[0], OnGPU):
                raise DeviceFault("a tensor on the GPU indexes one on the CPU")
        if name not in MOVES and len(tensors) > 1:
            written = operation._schema.is_mutable and not isinstance(tensors[0], OnGPU)
            if written or any(tensor.ndim and not isinstance(tensor, OnGPU) for tensor in tensors):
                raise DeviceFault(f"{name} mixes devices")
        gpus = {tensor.device for tensor in tensors if isinstance(tensor, OnGPU)}
        if name not in MOVES and len(gpus) > 1:
            raise DeviceFault(f"{name} mixes two GPUs")
        if (name is aten.bincount and len(tensors) > 1) or operation is aten.median.dim:
            raise DeviceFault(f"deterministic mode refuses this {name}")
        if name in UNORDERED_SUMS and args[0].is_floating_point():
            raise DeviceFault(f"{name} sums in any order on this device")


@pytest.fixture
def simulated_gpu(monkeypatch, request):
    """Makes `device="cuda"` name the simulated GPU."""
    if torch.cuda.is_available():
        pytest.skip("a simulated GPU would take the real one's place as torch's accelerator")
    device = simulated_device()

    class Torch(SimpleNamespace):
        def __getattr__(self, name):
            return getattr(torch, name)

    stand_in = Torch(
        device=lambda name: device if str(name) == "cuda" else torch.device(name),
        Generator=lambda place: torch.Generator() if str(place) == "cpu" else GPUGenerator(),
    )
    monkeypatch.setattr(devices, "torch", stand_in)
    monkeypatch.setattr(torch.__future__, "_overwrite_module_params_on_conversion", True)
    # Otherwise `torch.tensor(..., device=GPU)` would move its data below the dispatcher's Python
    # layer.
    torch._C._set_only_lift_cpu_tensors(True)
    request.addfinalizer(lambda: torch._C._set_only_lift_cpu_tensors(False))
    with torch.autograd.set_multithreading_enabled(False), GPU() as gpu:
        gpu.device = device
        yield gpu


@pytest.fixture
def gpu(request):
    """The real GPU if there is one, and else the simulated one."""
    return (
        torch.device("cuda")
        if torch.cuda.is_available()
        else request.getfixturevalue("simulated_gpu").device
    )
