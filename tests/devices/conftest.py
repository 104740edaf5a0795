"""A simulated card. Its tensors claim to be on CUDA and refuse what it would, but use the CPU."""

from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from softmmp_torch import devices

CUDA = torch.device("cuda", 0)
PLACES = {"device": CUDA, "is_cuda": True, "is_cpu": False}
HOST_READS = {"item", "tolist", "__float__", "__int__", "__bool__", "__index__", "nonzero", "unique", "cpu"}
MAY_MIX = {"copy_", "to", "view_as", "expand_as", "_has_compatible_shallow_copy_type"}


class OnCard(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


class CardGenerator(torch.Generator):
    device = CUDA


def is_card(value):
    return isinstance(value, torch.device | str) and str(value).startswith("cuda")


class Card(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.uploads = self.reads = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        there = any(isinstance(t, OnCard) for t in tensors)
        if name == "__get__" and there and function.__self__.__name__ in PLACES:
            return PLACES[function.__self__.__name__]
        if name in ("device", "_parse_to", "__deepcopy__", "__set__"):
            return function(*args, **kwargs)
        self.refuse_what_cuda_would(name, args, kwargs, tensors, there)
        self.reads += there and name in HOST_READS

        named = [v for v in [*args[1:], kwargs.get("device")] if isinstance(v, torch.device) or is_card(v)]
        if name == "to" and len(tensors) == 2:
            there = isinstance(tensors[1], OnCard)
        there = is_card(named[0]) if named else there and name != "cpu" and kwargs.get("device") != "cpu"
        if generator := kwargs.get("generator"):
            assert isinstance(generator, CardGenerator) == there, f"{name} got another device's generator"
        self.uploads += name == "to" and there and not isinstance(args[0], OnCard)

        args, kwargs = [a if not is_card(a) else "cpu" for a in args], dict(kwargs)
        kwargs |= {"device": "cpu"} if is_card(kwargs.get("device")) else {}

        def placed(value):
            if not isinstance(value, torch.Tensor) or isinstance(value, OnCard) == there or name == "copy_":
                return value
            return value.as_subclass(OnCard if there else torch.Tensor)

        result = function(*args, **kwargs)
        return result if isinstance(result, torch.Size) else tree_map(placed, result)

    @staticmethod
    def refuse_what_cuda_would(name, args, kwargs, tensors, there):
        if not there:
            return
        if name in ("__getitem__", "__setitem__"):  # Indices may stay on the CPU.
            assert isinstance(args[0], OnCard), "a tensor on the card indexes one on the CPU"
        elif name not in MAY_MIX:
            assert all(isinstance(t, OnCard) or not t.ndim for t in tensors), f"{name} mixes devices"
        assert name not in ("numpy", "__array__") or kwargs.get("force"), "NumPy got a tensor on the card"
        assert name != "bincount" or len(tensors) == 1, "deterministic mode refuses a weighted bincount"
        assert name != "median" or len(args) + len(kwargs) == 1, "deterministic mode refuses median(dim)"


@pytest.fixture
def card(monkeypatch):
    def generator(device="cpu"):
        return CardGenerator() if is_card(device) else torch.Generator()

    cuda = SimpleNamespace(
        device_count=lambda: 1, get_device_capability=lambda device: (9, 0), is_available=lambda: False
    )
    monkeypatch.setattr(
        devices,
        "torch",
        type(
            "Torch",
            (),
            {
                "__getattr__": lambda self, name: getattr(torch, name),
                "cuda": cuda,
                "Generator": staticmethod(generator),
            },
        )(),
    )
    monkeypatch.setattr(torch.__future__, "_overwrite_module_params_on_conversion", True)
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
    with Card() as card:
        yield card
