"""Bounds, as a smooth map from all of space onto the box. The search itself stays unbounded."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

BEND_SHARE = 0.05
"""The share of the box's width, at either end, in which the map bends."""


@dataclass(frozen=True)
class Box:
    """The identity well inside the box. Near a wall it bends into a parabola, and beyond, it mirrors.

    So an optimum on a wall becomes a smooth one, as with the transformation that pycma uses.
    """

    low: Tensor
    high: Tensor
    """`[problems, 1, parameters]`, infinite where there is no bound."""
    step: Tensor | float = 1.0
    """The search's first step. A bend any wider would blur what lies near a wall."""

    @classmethod
    def of(cls, bounds: Any, x0: Tensor) -> "Box":
        try:
            ends = zip(bounds, (-torch.inf, torch.inf), strict=True)
            exact = [
                torch.as_tensor(
                    none if end is None else end, dtype=torch.float64, device=x0.device
                ).expand_as(x0)
                for end, none in ends
            ]
        except (TypeError, ValueError, RuntimeError):
            raise ValueError(
                "bounds must be (low, high): numbers, or tensors that broadcast to x0."
            ) from None
        low, high = (end.to(x0) for end in exact)
        if not ((low <= x0) & (x0 <= high)).all():
            raise ValueError("x0 must lie within the bounds, and low must not exceed high.")
        # Rounding a bound must not widen the box.
        low, high = (
            low.where(low >= exact[0], low.nextafter(high)),
            high.where(high <= exact[1], high.nextafter(low)),
        )
        return cls(low[:, None], high[:, None])

    @property
    def margin(self) -> Tensor:
        width = self.high - self.low
        return (BEND_SHARE * width.where(width.isfinite(), 1).clamp(min=1e-12)).clamp(
            max=torch.as_tensor(self.step).to(width)
        )

    def inside(self, x: Tensor) -> Tensor:
        """Where the points `[problems, population, parameters]` of the search lie in the box."""
        margin, x = self.margin, x.nan_to_num()
        floor, ceiling = (
            (self.low - margin).nan_to_num(neginf=-1e30),
            (self.high + margin).nan_to_num(posinf=1e30),
        )
        closed = (self.high - self.low).isfinite()
        period = (2 * (ceiling - floor)).where(closed, 1)
        x = x.where(~closed | ((floor <= x) & (x <= ceiling)), floor + (x - floor).remainder(period))
        x = x.where(x <= ceiling, 2 * ceiling - x)
        x = x.where(x >= floor, 2 * floor - x)
        from_floor, from_ceiling = (x - floor).minimum(2 * margin), (ceiling - x).minimum(2 * margin)
        x = x.where(from_floor >= 2 * margin, floor + margin + from_floor**2 / (4 * margin))
        x = x.where(from_ceiling >= 2 * margin, ceiling - margin - from_ceiling**2 / (4 * margin))
        return x.clamp(self.low, self.high)

    def outside(self, x: Tensor) -> Tensor:
        """Undo `inside`. A point on a wall is moved a little off it, where the map has no slope to follow."""
        margin = self.margin
        gaps = x - self.low, self.high - x
        above, below = ((gap.where(gap > 0, 1e-6 * margin) * margin).sqrt() for gap in gaps)
        x = x.where(above >= margin, self.low - margin + 2 * above)
        return x.where(below >= margin, self.high + margin - 2 * below)
