"""The base of the chain's links that are worked out from the data, rather than trained."""

import inspect
from typing import Any, Self

from torch import Tensor, nn


class FittedModule(nn.Module):
    """Its buffers are its annotated tensors. So `Link(**link.state_dict())` builds it again."""

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__()
        for name, kind in inspect.get_annotations(type(self)).items():
            if kind is Tensor:
                self.register_buffer(name, tensors[name].contiguous())

    def but(self, **tensors: Any) -> Self:
        """A copy with some of its tensors replaced."""
        return type(self)(**self.state_dict() | tensors)
