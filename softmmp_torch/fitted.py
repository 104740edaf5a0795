"""The base of the chain's links that are computed from the data, rather than trained."""

import inspect
from collections.abc import Mapping
from typing import Any, Self

from torch import Tensor, nn

from softmmp_torch.states import group


class FittedModule(nn.Module):
    """A module that is declared like a dataclass: annotated tensors are buffers, and modules children."""

    def __init__(self, **parts: Any) -> None:
        super().__init__()
        for name, kind in _fields(type(self)).items():
            if kind is Tensor:
                self.register_buffer(name, parts[name].contiguous())
            else:
                self.add_module(name, parts[name])

    @classmethod
    def from_state_dict(cls, tensors: Mapping[str, Tensor]) -> Self:
        return cls(
            **{
                name: tensors[name] if kind is Tensor else kind.from_state_dict(group(tensors, name))
                for name, kind in _fields(cls).items()
            }
        )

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
