"""Finding the parameters that a loss depends on although their gradient is 0.

A layer before `sign` or `round` has such, and only selection can train them. An unused head has no
gradient either, but selection would move it at random. To tell the two apart, the parameters are
moved far, to see whether the loss changes.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from softmmp_torch.devices import make_generator

NOISE_MARGIN = 10
"""A change of the loss counts if it is so many times that between two calls at one point."""


@dataclass(frozen=True)
class BlindSpots:
    """Masks `[1, parameters]` of what is known so far."""

    had_gradient: Tensor
    had_lately: Tensor
    """Those that had a gradient since the last test."""
    is_read: Tensor
    """The tensors in which the loss depends on entries that have had none."""

    @classmethod
    def of(cls, x0: Tensor) -> "BlindSpots":
        no = torch.zeros_like(x0, dtype=torch.bool)
        return cls(no, no, no)

    @property
    def entries(self) -> Tensor:
        """The parameters that only selection can train."""
        return self.is_read & ~self.had_gradient

    def after(self, has_gradient: Tensor) -> "BlindSpots":
        return BlindSpots(
            self.had_gradient | has_gradient, self.had_lately | has_gradient, self.is_read
        )

    def refreshed(self, sizes: list[int]) -> "BlindSpots":
        """Forget the gradients of the tensors that have ceased to get any while others do, as when
        a smooth activation has been swapped for a hard one."""
        has_ceased = _whole_tensors(~self.had_lately, sizes) & self.had_lately.any()
        nothing = torch.zeros_like(has_ceased)
        return BlindSpots(self.had_gradient & ~has_ceased, nothing, self.is_read)

    def tested(self, loss: Callable[[Tensor], Tensor], x: Tensor, sizes: list[int]) -> "BlindSpots":
        """Look for more blind spots at `x`, whose tensors have these sizes."""
        is_open = ~self.had_gradient & ~self.is_read
        if not is_open.any():
            return self
        noise = torch.randn(x.shape, generator=make_generator(0, x.device), device=x.device)
        moved = x + noise * (1 + x.abs())
        here = loss(x)
        least = NOISE_MARGIN * ((loss(x) - here).abs() + torch.finfo(x.dtype).eps * here.abs())

        def matter(entries: Tensor) -> bool:
            return bool(entries.any() and (loss(moved.where(entries, x)) - here).abs() > least)

        if not matter(is_open):
            return self
        is_read = self.is_read
        owners = _owners(sizes, x.device)
        for number in range(len(sizes)):
            if matter(is_open & (owners == number)):
                is_read = is_read | (owners == number)
        return replace(self, is_read=is_read)

    def layers(self, sizes: list[int]) -> Tensor:
        """Return a mask of the tensors that are blind spots as a whole, while others have a
        gradient. Where none has, the loss may only be flat for now, as a hinge's can be."""
        return _whole_tensors(self.entries, sizes) & self.had_gradient.any()


def _whole_tensors(mask: Tensor, sizes: list[int]) -> Tensor:
    """Return the part of a mask `[1, parameters]` that covers whole tensors."""
    is_whole = torch.stack([part.all() for part in mask[0].split(sizes)])
    return is_whole[_owners(sizes, mask.device)][None]


def _owners(sizes: list[int], device: torch.device) -> Tensor:
    """Return the number of each parameter's tensor."""
    return torch.repeat_interleave(torch.tensor(sizes, device="cpu")).to(device)
