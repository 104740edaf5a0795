"""Dataclasses and modules as flat dicts of tensors, which is how checkpoints and model files hold
them."""

import inspect
import json
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

S = TypeVar("S")
Tensors = dict[str, Tensor]
_CACHES = weakref.WeakKeyDictionary[nn.Module, tuple[list[Tensor], dict[Any, Any]]]()


def flatten(state: Any, prefix: str) -> dict[str, Tensor]:
    """The tensors of nested dataclasses and dicts, by dotted name."""
    if isinstance(state, Tensor):
        return {prefix: state}
    if not (state is None or isinstance(state, dict) or is_dataclass(state)):
        raise ValueError(
            f"A checkpoint holds only tensors, but {prefix} is of the type {type(state).__name__}."
        )
    members = vars(state) if is_dataclass(state) else state or {}
    parts = (flatten(member, f"{prefix}.{name}") for name, member in members.items())
    return {key: tensor for part in parts for key, tensor in part.items()}


def unflatten(
    like: S, tensors: Mapping[str, Tensor], prefix: str, device: torch.device | str = "cpu"
) -> S:
    """Undo `flatten`, taking the structure and the devices from `like`. Dicts go to `device`."""
    template: Any = like
    if isinstance(template, Tensor):
        template = tensors[prefix].to(template.device, copy=True)
    elif isinstance(template, dict):  # Its keys may have come only with the steps.
        template = group(tensors, prefix, device)
    elif is_dataclass(template) and not isinstance(template, type):
        names = [field.name for field in fields(template)]
        parts = {
            name: unflatten(getattr(like, name), tensors, f"{prefix}.{name}", device)
            for name in names
        }
        template = replace(template, **parts)
    return template


def group(
    tensors: Mapping[str, Tensor], prefix: str, device: torch.device | str | None = None
) -> Tensors:
    """Copies of the tensors whose names start with `prefix`, by the rest of their names.

    Without a `device`, each stays where it is.
    """
    names = (name for name in tensors if name.startswith(f"{prefix}."))
    return {name.removeprefix(f"{prefix}."): tensors[name].to(device, copy=True) for name in names}


def count_numbers(*modules: nn.Module) -> int:
    """How many numbers the modules' state dicts hold."""
    return sum(tensor.numel() for module in modules for tensor in module.state_dict().values())


def cached(module: nn.Module, sources: Sequence[Tensor], key: Any, compute: Callable[[], S]) -> S:
    """What `compute` gives, kept for as long as the module lives and `sources` have the same
    values."""
    then, results = _CACHES.get(module, ([], {}))
    if len(sources) != len(then) or not all(map(_equal, sources, then)):
        results = {}
        _CACHES[module] = [tensor.detach().clone() for tensor in sources], results
    if key not in results:
        results[key] = compute()
    return results[key]


def _equal(now: Tensor, then: Tensor) -> bool:
    return (now.device, now.dtype) == (then.device, then.dtype) and torch.equal(now, then)


def encode_json(value: Any) -> Tensor:
    """Plain data as bytes, for a dict that holds only tensors."""
    return torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8)


def decode_json(tensor: Tensor) -> Any:
    return json.loads(bytes(tensor.tolist()))


class FittedModule(nn.Module):
    """A module that is declared like a dataclass: annotated tensors are buffers, and modules
    children."""

    def __init__(self, **parts: Any) -> None:
        super().__init__()
        for name, kind in _fields(type(self)).items():
            if kind is Tensor:
                self.register_buffer(name, parts[name].contiguous())
            else:
                self.add_module(name, parts[name])

    @classmethod
    def from_state_dict(cls, tensors: Mapping[str, Tensor]) -> Self:
        def part(name: str, kind: Any) -> Any:
            return tensors[name] if kind is Tensor else kind.from_state_dict(group(tensors, name))

        return cls(**{name: part(name, kind) for name, kind in _fields(cls).items()})

    def replace(self, **parts: Any) -> Self:
        """Like `dataclasses.replace`."""
        return type(self)(**{name: getattr(self, name) for name in _fields(type(self))} | parts)


def _fields(cls: type) -> dict[str, Any]:
    bases = (base for base in reversed(cls.__mro__) if issubclass(base, FittedModule))
    return {
        name: kind
        for base in bases
        for name, kind in inspect.get_annotations(base, eval_str=True).items()
        if isinstance(kind, type) and issubclass(kind, Tensor | FittedModule)
    }
