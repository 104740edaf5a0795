"""From the optimizer's points to the user's. The search itself is unbounded, and alike in every
variable."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from softmmp_torch.devices import at_least_float32

BEND_SHARE = 0.05
"""The share of the box's width, at either end, in which the map bends."""


@dataclass(frozen=True)
class Box:
    """The identity well inside the box. Near a wall it bends into a parabola, and beyond, it
    mirrors.

    So an optimum on a wall becomes a smooth one, as with the transformation that pycma uses.
    """

    low: Tensor
    high: Tensor
    """`[problems, 1, parameters]`, infinite where there is no bound."""
    step: Tensor | float = 1.0
    """The search's first step. A bend any wider would blur what lies near a wall."""

    @classmethod
    def of(cls, bounds: Any, x0: Tensor) -> "Box":
        """The box of `(low, high)`, or of SciPy's pair for each variable."""
        if not _are_pairs(bounds, x0.shape[1]):
            return cls.between(bounds, x0)
        lows = [-torch.inf if low is None else float(low) for low, _ in bounds]
        highs = [torch.inf if high is None else float(high) for _, high in bounds]
        if len(bounds) != 2:
            return cls.between((lows, highs), x0)
        # Two pairs may also be (low, high). Often only one reading has x0 inside.
        boxes = []
        for reading in (lows, highs), bounds:
            with suppress(ValueError):
                boxes.append(cls.between(reading, x0))
        if len(boxes) == 2 and highs[0] != lows[1]:
            raise ValueError(
                "With two variables, these bounds may be (low, high) or a pair for each variable. "
                "Give (low, high) as two tensors."
            )
        return boxes[0] if boxes else cls.between((lows, highs), x0)

    @classmethod
    def between(cls, bounds: Any, x0: Tensor) -> "Box":
        """The box of `(low, high)`, whose walls `x0`'s type holds exactly."""
        try:
            ends = zip(bounds, (-torch.inf, torch.inf), strict=True)
            given = [infinite if end is None else end for end, infinite in ends]
            exact = [
                torch.as_tensor(end, dtype=torch.float64).to(x0.device).expand_as(x0)
                for end in given
            ]
        except (TypeError, ValueError, RuntimeError):
            raise ValueError(
                "bounds must be (low, high): numbers, or tensors that broadcast to x0."
            ) from None
        low, high = (end.to(x0) for end in exact)
        if not ((low <= x0) & (x0 <= high)).all():
            raise ValueError("x0 must lie within the bounds, and low must not exceed high.")
        # Rounding a bound must not widen the box.
        low = low.where(low >= exact[0], low.nextafter(high))
        high = high.where(high <= exact[1], high.nextafter(low))
        return cls(at_least_float32(low[:, None]), at_least_float32(high[:, None]))

    @property
    def margin(self) -> Tensor:
        width = self.high - self.low
        bend = BEND_SHARE * width.where(width.isfinite(), 1).clamp(min=1e-12)
        return bend.clamp(max=torch.as_tensor(self.step).to(width))

    def inside(self, x: Tensor) -> Tensor:
        """Where the points `[problems, population, parameters]` of the search lie in the box."""
        margin = self.margin
        x = x.nan_to_num()
        floor = (self.low - margin).nan_to_num(neginf=-1e30)
        ceiling = (self.high + margin).nan_to_num(posinf=1e30)
        closed = (self.high - self.low).isfinite()
        period = (2 * (ceiling - floor)).where(closed, 1)
        x = x.where(
            ~closed | ((floor <= x) & (x <= ceiling)), floor + (x - floor).remainder(period)
        )
        x = x.where(x <= ceiling, 2 * ceiling - x)
        x = x.where(x >= floor, 2 * floor - x)
        from_floor = (x - floor).minimum(2 * margin)
        from_ceiling = (ceiling - x).minimum(2 * margin)
        x = x.where(from_floor >= 2 * margin, floor + margin + from_floor**2 / (4 * margin))
        x = x.where(from_ceiling >= 2 * margin, ceiling - margin - from_ceiling**2 / (4 * margin))
        return x.clamp(self.low, self.high)

    def outside(self, x: Tensor) -> Tensor:
        """Undo `inside`. A point on a wall is moved a little off it, where the map has no
        gradient."""
        margin = self.margin
        distances = x - self.low, self.high - x
        above, below = ((each.where(each > 0, 1e-6 * margin) * margin).sqrt() for each in distances)
        x = x.where(above >= margin, self.low - margin + 2 * above)
        return x.where(below >= margin, self.high + margin - 2 * below)


def _are_pairs(bounds: Any, variables: int) -> bool:
    """Whether `bounds` is a table with a row of two numbers for each variable, as SciPy's are."""
    if isinstance(bounds, Tensor | np.ndarray):
        return tuple(bounds.shape) == (variables, 2)
    if not isinstance(bounds, Sequence) or len(bounds) != variables:
        return False
    return all(
        isinstance(pair, Sequence) and len(pair) == 2 and not any(map(np.ndim, pair))
        for pair in bounds
    )


class Domain:
    """The user's variables: where they start, their units, their bounds, and which of them are
    searched."""

    def __init__(self, x0: Any, free: Tensor | None, bounds: Any) -> None:
        x0 = torch.as_tensor(x0).detach()
        if x0.ndim != 2 or not x0.numel() or not x0.is_floating_point() or not x0.isfinite().all():
            raise ValueError("x0 must hold finite floats in the shape [problems, parameters].")
        if x0.device.type == "mps":
            raise ValueError(
                "The optimizers need float64, which Apple's MPS lacks. Move x0 to the CPU."
            )
        self.box = None if bounds is None else Box.of(bounds, x0)
        self.dtype = x0.dtype
        x0 = at_least_float32(x0)
        self.x0 = x0
        self.free = torch.ones_like(x0) if free is None else free.bool().to(x0).expand_as(x0)
        self.units = torch.ones_like(x0[:, None])

    def scale(self, sigma: float, first_steps: Any = None, by_box: bool = False) -> None:
        """Choose the units in which the optimizer's `sigma` makes these steps, or a quarter of the
        box."""
        if first_steps is not None:
            self.units = _sigmas(first_steps, self.x0) / sigma
        elif by_box and self.box:
            width = self.box.high - self.box.low
            self.units = (width / 4 / sigma).where(width.isfinite() & (width > 0), 1)
        self.box = self.box and replace(self.box, step=self.units * sigma)

    def start(self) -> Tensor:
        """`x0` as the optimizer sees it."""
        return (
            (self.box.outside(self.x0[:, None]) if self.box else self.x0[:, None]) / self.units
        )[:, 0]

    def inside(self, points: Tensor) -> Tensor:
        """The optimizer's points as the user's objective gets them,
        `[problems, population, parameters]`."""
        points = points.reshape(len(self.x0), -1, points.shape[-1]) * self.units
        fixed = self.x0[:, None]
        if self.box:
            points = self.box.inside(points)
            fixed = fixed.clamp(self.box.low, self.box.high)
        return points.where(self.free[:, None] > 0, fixed).to(self.dtype)


def _sigmas(sigma: Any, x0: Tensor) -> Tensor:
    with suppress(TypeError, ValueError, RuntimeError):
        sigmas = torch.as_tensor(sigma, dtype=x0.dtype, device=x0.device).expand_as(x0)
        if ((sigmas > 0) & sigmas.isfinite()).all():
            return sigmas[:, None]
    raise ValueError("sigma must be a number above 0, or such numbers that broadcast to x0.")
