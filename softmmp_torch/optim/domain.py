"""From the optimizer's points to the user's. The search itself is unbounded, and alike in every
variable."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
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
    step: Tensor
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
        low = at_least_float32(low[:, None])
        return cls(low, at_least_float32(high[:, None]), torch.ones_like(low))

    def __getitem__(self, problems: Tensor) -> "Box":
        return Box(self.low[problems], self.high[problems], self.step[problems])

    @cached_property
    def margin(self) -> Tensor:
        width = self.high - self.low
        bend = BEND_SHARE * width.where(width.isfinite(), 1).clamp(min=1e-12)
        return bend.clamp(max=self.step)

    @cached_property
    def _mirrors(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The lower and the upper mirror, whether a variable has both, and its period if so."""
        floor = (self.low - self.margin).nan_to_num(neginf=-1e30)
        ceiling = (self.high + self.margin).nan_to_num(posinf=1e30)
        is_closed = (self.high - self.low).isfinite()
        return floor, ceiling, is_closed, (2 * (ceiling - floor)).where(is_closed, 1)

    def inside(self, x: Tensor) -> Tensor:
        """Return where the search's points `[problems, population, parameters]` lie in the box."""
        return _Folding.apply(x, self) if x.requires_grad else self.fold(x)[0]

    def fold(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return `inside`, how far past its mirror each value was, and its distance from one."""
        floor, ceiling, is_closed, period = self._mirrors
        x = x.nan_to_num()
        turns = (x - floor).div_(period).floor_().nan_to_num_(0.0, 0.0, 0.0).mul_(is_closed)
        x = x.addcmul_(turns, period, value=-1)
        excess = x - x.clamp(floor, ceiling)
        x = x.sub_(excess, alpha=2)
        distance = (x - floor).minimum(ceiling - x)
        depth = distance.square().div_(self.margin).div_(4)
        # The parabola lies further from the wall than the line does, up to where they meet.
        depth = depth.mul_(distance < 2 * self.margin).nan_to_num_(0.0)
        return x.clamp_(self.low + depth, self.high - depth), excess, distance

    def outside(self, x: Tensor) -> Tensor:
        """Undo `inside`. A point on a wall is moved a little off it, where the map has no
        gradient."""
        margin = self.margin
        distances = x - self.low, self.high - x
        above, below = ((each.where(each > 0, 1e-6 * margin) * margin).sqrt() for each in distances)
        x = x.where(above >= margin, self.low - margin + 2 * above)
        return x.where(below >= margin, self.high + margin - 2 * below)


class _Folding(torch.autograd.Function):
    """`Box.fold` with its slope written out, which spares autograd a dozen operations."""

    @staticmethod
    def forward(context: Any, x: Tensor, box: Box) -> Tensor:
        folded, excess, distance = box.fold(x)
        slope = distance.div_(box.margin).div_(2).clamp_(0, 1)
        context.slope = slope.where(excess == 0, -slope)
        return folded

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * context.slope, None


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


@dataclass(frozen=True)
class Domain:
    """The user's variables: where they start, their units, their bounds, and which of them are
    searched."""

    x0: Tensor
    free: Tensor
    units: Tensor
    """`[problems, 1, parameters]`: the length of the optimizer's unit in each variable."""
    box: Box | None
    dtype: torch.dtype
    """The type of the objective's argument."""
    is_all_free: bool

    @classmethod
    def of(cls, x0: Any, free: Tensor | None, bounds: Any) -> "Domain":
        """Check the user's arguments, and return their domain."""
        x0 = torch.as_tensor(x0).detach()
        if x0.ndim != 2 or not x0.numel() or not x0.is_floating_point() or not x0.isfinite().all():
            raise ValueError("x0 must hold finite floats in the shape [problems, parameters].")
        if x0.device.type == "mps":
            raise ValueError(
                "The optimizers need float64, which Apple's MPS lacks. Move x0 to the CPU."
            )
        box = None if bounds is None else Box.of(bounds, x0)
        wide = at_least_float32(x0)
        mask = torch.ones_like(wide) if free is None else free.bool().to(wide).expand_as(wide)
        return cls(wide, mask, torch.ones_like(wide[:, None]), box, x0.dtype, free is None)

    def __getitem__(self, problems: Tensor) -> "Domain":
        return replace(
            self,
            x0=self.x0[problems],
            free=self.free[problems],
            units=self.units[problems],
            box=self.box and self.box[problems],
        )

    def scaled(self, sigma: float, first_steps: Any = None, by_box: bool = False) -> "Domain":
        """Choose the units in which the optimizer's `sigma` makes these steps, or a quarter of the
        box."""
        units = self.units
        if first_steps is not None:
            units = _sigmas(first_steps, self.x0) / sigma
        elif by_box and self.box:
            width = self.box.high - self.box.low
            units = (width / 4 / sigma).where(width.isfinite() & (width > 0), 1)
        return replace(self, units=units, box=self.box and replace(self.box, step=units * sigma))

    def outside(self, x: Tensor) -> Tensor:
        """Return the user's points, one or more for each problem, as rows of the optimizer's."""
        points = x.reshape(len(self.x0), -1, x.shape[-1]).to(self.x0)
        if self.box:
            points = self.box.outside(points)
        return (points / self.units).flatten(0, 1)

    def inside(self, points: Tensor) -> Tensor:
        """Return the optimizer's points as the objective gets them,
        `[problems, population, parameters]`."""
        points = points.reshape(len(self.x0), -1, points.shape[-1]) * self.units
        if self.box:
            points = self.box.inside(points)
        if not self.is_all_free:
            fixed = self.x0[:, None]
            fixed = fixed.clamp(self.box.low, self.box.high) if self.box else fixed
            points = points.where(self.free[:, None] > 0, fixed)
        return points.to(self.dtype)


def _sigmas(sigma: Any, x0: Tensor) -> Tensor:
    with suppress(TypeError, ValueError, RuntimeError):
        sigmas = torch.as_tensor(sigma, dtype=x0.dtype, device=x0.device).expand_as(x0)
        if ((sigmas > 0) & sigmas.isfinite()).all():
            return sigmas[:, None]
    raise ValueError("sigma must be a number above 0, or such numbers that broadcast to x0.")
