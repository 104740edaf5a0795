"""The search space: how a vector of numbers becomes one class's model (Eq. 25 and Table 2).

A vector is an offset from the EM start, so zero is the EM classifier and a penalty on its length
pulls towards it. Its layout is [log κ, log β, h₁, h₂, logits, means, log-variances].
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from softmmp_torch.nn.mixture import ABSENT, diagonal_coefficients
from softmmp_torch.softmmp.start import Mixtures

SCALARS = 4
FIRST_TARGETS = 0.95, 0.05
MANY_FEATURES = 100
"""With fewer features, each parameter has more say in the score, and takes smaller steps."""


@dataclass(frozen=True)
class Candidates:
    """Models in the paper's terms. Each tensor is `[problems, population, ...]`."""

    log_kappa: Tensor
    log_beta: Tensor
    high: Tensor
    low: Tensor
    logits: Tensor
    means: Tensor
    log_variances: Tensor
    floor: float

    def __getitem__(self, problems: slice) -> "Candidates":
        parts: dict[str, Any] = {name: v[problems] for name, v in vars(self).items() if name != "floor"}
        return replace(self, **parts)

    def coefficients(self) -> Tensor:
        return diagonal_coefficients(self.logits, self.means, self.log_variances.exp() + self.floor)


class SearchSpace:
    """Offsets from `start`, in Table 2's own units or `scaled` to have like effects.

    When scaled, a mean moves in units of its component's deviation, and β turns the score about the
    log-density `pivot` rather than about 0, which lies far from any sample.
    """

    def __init__(
        self, start: Mixtures, floor: float, log_kappa: Tensor, log_beta: Tensor, pivot: Tensor, scaled: bool
    ) -> None:
        self.frames, self.floor, self.shape = start.frames, floor, start.means.shape[1:]
        self.pivot = pivot[:, None, None] * scaled
        level = log_kappa + log_beta.exp() * self.pivot[:, 0, 0]
        targets = level.new_tensor(FIRST_TARGETS).logit().expand(len(level), 2)
        log_variances = start.variances.clamp(min=1e-3 * floor).log()
        mixture = start.logits, start.means.flatten(1), log_variances.flatten(1)
        self.origin = torch.cat([level[:, None], log_beta[:, None], targets, *mixture], dim=1)

        self.units, self.free = torch.ones_like(self.origin), torch.ones_like(self.origin)
        if scaled:
            self.units[:, SCALARS:] = min(1, math.sqrt(self.shape[1] / MANY_FEATURES))
            self._split(self.units)[2].mul_((start.variances + floor).sqrt())
        present = start.logits > ABSENT / 2
        _, free_logits, *free_features = self._split(self.free)
        free_logits.copy_(present)
        for free in free_features:
            free.copy_(present[..., None])

    def decode(self, x: Tensor) -> Candidates:
        """The models at `[problems, population, parameters]`."""
        scalars, logits, means, log_variances = self._split(
            torch.addcmul(self.origin[:, None], x, self.units[:, None])
        )
        level, log_beta, high, low = scalars.split(1, dim=-1)
        # Bounded, so that even a search gone astray gives finite numbers.
        log_beta, log_variances = log_beta.clamp(-30, 10), log_variances.clamp(max=30)
        log_kappa = level - log_beta.exp() * self.pivot
        return Candidates(
            log_kappa, log_beta, high.sigmoid(), low.sigmoid(), logits, means, log_variances, self.floor
        )

    def drift(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """How far log β and the mixture are from the start, squared: both `[problems, population]`."""
        return x[..., 1].square(), x[..., SCALARS:].square().sum(-1)

    def _split(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        size = self.shape.numel()
        scalars, logits, means, log_variances = x.split([SCALARS, self.shape[0], size, size], -1)
        return (scalars, logits, means.unflatten(-1, self.shape), log_variances.unflatten(-1, self.shape))
