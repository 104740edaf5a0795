"""Families of noisy curves to fit. A fit is solved when its loss is no higher than the truth's.

Each model is written for NumPy, JAX and torch alike: `xp` is the library, the parameters come one
by one, and each broadcasts against the times `t`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

POINTS = 128
NOISE = 0.1
TWO_PI = 2 * torch.pi


@dataclass(frozen=True)
class Family:
    model: Callable[..., Any]
    low: tuple[float, ...]
    high: tuple[float, ...]

    def predict(self, parameters: Tensor) -> Tensor:
        t = torch.linspace(0, 1, POINTS, dtype=parameters.dtype)
        return self.model(torch, t, *parameters[..., None].unbind(-2))

    def loss(self, parameters: Tensor, curves: Tensor) -> Tensor:
        return (self.predict(parameters) - curves[:, None]).square().mean(2)

    def draw(self, count: int) -> tuple[Tensor, Tensor]:
        """Return noisy curves, and the highest loss at which each counts as solved."""
        generator = torch.Generator().manual_seed(0)
        low, high = self.bounds
        truth = low.lerp(high, torch.rand(count, len(low), generator=generator))
        curves = self.predict(truth) + NOISE * torch.randn(count, POINTS, generator=generator)
        return curves, self.loss(truth[:, None], curves)[:, 0]

    @property
    def bounds(self) -> tuple[Tensor, Tensor]:
        return torch.tensor(self.low), torch.tensor(self.high)


def two_tones(xp: Any, t: Any, a: Any, f: Any, p: Any, b: Any, g: Any, q: Any) -> Any:
    return a * xp.sin(TWO_PI * f * t + p) + b * xp.sin(TWO_PI * g * t + q)


def three_peaks(xp: Any, t: Any, *parameters: Any) -> Any:
    pairs = zip(parameters[::2], parameters[1::2], strict=True)
    return sum(height / (1 + xp.square(40 * (t - place))) for height, place in pairs)


def damped_chirp(xp: Any, t: Any, a: Any, decay: Any, f: Any, rise: Any, p: Any, c: Any) -> Any:
    return a * xp.exp(-decay * t) * xp.sin(TWO_PI * (f + rise * t) * t + p) + c


FAMILIES = {
    "Two tones": Family(two_tones, (0.5, 1.0, 0.0) * 2, (2.0, 12.0, TWO_PI) * 2),
    "Three peaks": Family(three_peaks, (0.5, 0.05) * 3, (2.0, 0.95) * 3),
    "Damped chirp": Family(
        damped_chirp, (0.5, 0.0, 2.0, 0.0, 0.0, -1.0), (2.0, 3.0, 20.0, 8.0, TWO_PI, 1.0)
    ),
}
