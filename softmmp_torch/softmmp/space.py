"""The search space: how a vector of numbers becomes one class's model (Eq. 25 and Table 2).

A vector is an offset from the EM start, so zero is the EM classifier and a penalty on its length
pulls towards it. Its layout is [log κ, log β, h₁, h₂, logits, means, log-variances].
"""

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from softmmp_torch.nn.mixture import ABSENT, diagonal_coefficients
from softmmp_torch.optim.cmaes import both_signs
from softmmp_torch.softmmp.start import Mixtures

SCALARS = 4
FIRST_TARGETS = 0.95, 0.05
FULL_STEP_FEATURES = 100
"""With fewer features, each parameter has more say in the score, and takes smaller steps."""


@dataclass(frozen=True)
class Candidates:
    """Models in the paper's terms. Each tensor is `[problems, population, ...]`."""

    theta: Tensor
    """The whole vector. In the place of log κ it has the score at the pivot."""
    scalars: Tensor
    """log κ, β, and the high and the low soft target."""
    logits: Tensor
    means: Tensor
    log_variances: Tensor
    floor: float

    def __getitem__(self, problems: slice) -> "Candidates":
        names = (each.name for each in fields(self) if each.name != "floor")
        parts: dict[str, Any] = {name: getattr(self, name)[problems] for name in names}
        return replace(self, **parts)

    def scores(self, log_densities: Tensor) -> Tensor:
        """log κ + β·log p."""
        return torch.addcmul(self.scalars[..., :1], self.scalars[..., 1:2], log_densities)

    @property
    def targets(self) -> Tensor:
        return self.scalars[..., 2:]

    @cached_property
    def own_variances(self) -> Tensor:
        return self.log_variances.exp()

    @cached_property
    def variances(self) -> Tensor:
        return self.own_variances + self.floor

    @cached_property
    def coefficients(self) -> Tensor:
        return diagonal_coefficients(self.logits, self.means, self.variances)


class SearchSpace:
    """Offsets from `start`, in Table 2's own units or `scaled` to have like effects.

    When scaled, a mean moves in units of its component's deviation, and β turns the score about the
    log-density `pivot` rather than about 0, which lies far from any sample.
    """

    def __init__(
        self,
        start: Mixtures,
        floor: float,
        log_kappa: Tensor,
        log_beta: Tensor,
        pivot: Tensor,
        scaled: bool,
    ) -> None:
        self.frames = start.frames
        self.floor = floor
        self.shape = start.means.shape[1:]
        self.pivot = pivot[:, None, None] * scaled
        level = log_kappa + log_beta.exp() * self.pivot[:, 0, 0]
        targets = level.new_tensor(FIRST_TARGETS).logit().expand(len(level), 2)
        log_variances = start.variances.clamp(min=1e-3 * floor).log()
        mixture = start.logits, start.means.flatten(1), log_variances.flatten(1)
        self.origin = torch.cat([level[:, None], log_beta[:, None], targets, *mixture], dim=1)

        self.units = torch.ones_like(self.origin)
        self.free = torch.ones_like(self.origin)
        if scaled:
            self.units[:, SCALARS:] = min(1, math.sqrt(self.shape[1] / FULL_STEP_FEATURES))
            self._split(self.units)[2].mul_((start.variances + floor).sqrt())
        present = start.logits > ABSENT / 2
        _, free_logits, *free_features = self._split(self.free)
        free_logits.copy_(present)
        for free in free_features:
            free.copy_(present[..., None])

        # Bounded, so that even a search gone astray gives finite numbers.
        self.lower, self.upper = (
            torch.full_like(self.origin[0], end) for end in (-torch.inf, torch.inf)
        )
        self.lower[1] = -30
        self.upper[1] = 10
        self._split(self.upper)[3].fill_(30)

    def decode(self, x: Tensor) -> Candidates:
        """The models at `[problems, population, parameters]`."""
        theta = self._bounded(torch.addcmul(self.origin[:, None], x, self.units[:, None]))
        return Candidates(theta, self._scalars(theta), *self._split(theta)[1:], self.floor)

    def mirror(self, x: Tensor, steps: Tensor, population: int) -> tuple[Tensor, Tensor, Tensor]:
        """The models at `x` + `steps` and then at `x` - `steps`, as the parts of a
        `CandidateBatch`.

        A step moves the natural parameters, 1/variance and mean/variance, by an odd function of
        itself. That is `decode` to first order, and puts a pair's coefficients evenly about those
        of `x`.
        """
        centre = self.decode(x[:, None])
        moves = steps * self.units[:, None]
        means = centre.means
        variances = centre.variances
        _, _, of_means, of_variances = self._split(moves)
        shrinkage = of_variances.tanh().mul_(centre.own_variances / variances)  # Of the precision.
        squares = shrinkage / (2 * variances)
        pulls = of_means / variances
        linear = torch.addcmul(pulls, squares, means, value=-2)
        odd = (linear + pulls).mul_(means).sum(3, keepdim=True).div_(-2)
        rows = torch.cat([centre.coefficients, torch.cat([squares, linear, odd], dim=3)], dim=1)

        # Only the scalars, the weights and the rest of the normalising constants differ within a
        # pair.
        firsts = slice(SCALARS + self.shape[0])
        theta = self._bounded(
            centre.theta[..., firsts] + both_signs(moves[..., firsts], population)
        )
        kept = 1 - both_signs(shrinkage, population)
        distances = pulls.mul_(of_means)
        distances = torch.cat([distances, distances[:, : population - steps.shape[1]]], dim=1)
        offsets = theta[..., SCALARS:].log_softmax(2) - centre.logits.log_softmax(2)
        offsets.add_(kept.log().addcdiv_(distances, kept, value=-1).sum(3), alpha=0.5)
        return rows.transpose(1, 2), offsets.mT, self._scalars(theta)

    def _bounded(self, theta: Tensor) -> Tensor:
        return theta.clamp(self.lower[: theta.shape[2]], self.upper[: theta.shape[2]])

    def _scalars(self, theta: Tensor) -> Tensor:
        beta = theta[..., 1:2].exp()
        log_kappa = torch.addcmul(theta[..., :1], beta, self.pivot, value=-1)
        return torch.cat([log_kappa, beta, theta[..., 2:SCALARS].sigmoid()], dim=2)

    def pull_back(self, model: Candidates, sums: Tensor) -> Tensor:
        """The chain rule through `decode`: from what `kernels.gradient_sums` gives to the gradient
        by x."""
        means = model.means[:, 0]
        variances = model.variances[:, 0]
        targets = model.targets[:, 0]
        by_score, by_product, by_targets, sums = sums.tensor_split([1, 2, SCALARS], dim=1)
        sums = sums.unflatten(1, (self.shape[0], -1)) * model.scalars[..., 1:2]
        squares, linear, mass = sums.split(self.shape[1], dim=2)
        off_centre = torch.addcmul(linear, mass, means, value=-1)
        scatter = torch.addcmul(squares, means, linear + off_centre, value=-1)
        by_variances = torch.addcdiv(mass, scatter, variances, value=-1).mul_(
            model.own_variances[:, 0]
        )
        parts = [
            by_score,
            torch.addcmul(by_product, model.theta[:, 0, :1], by_score, value=-1),
            by_targets * torch.addcmul(targets, targets, targets, value=-1),
            torch.addcmul(mass[..., 0], model.logits[:, 0].softmax(1), mass.sum(1), value=-1),
            off_centre.div_(variances).flatten(1),
            by_variances.div_(variances).flatten(1),
        ]
        return torch.cat(parts, dim=1).mul_(self._gradient_units)

    @cached_property
    def _gradient_units(self) -> Tensor:
        """`units`, with the 2 that the sums lack, and the -½ that a variance has in a
        log-density."""
        units = 2 * self.units
        self._split(units)[3].div_(-2)
        return units

    def by_parameter(self, of_beta: float, of_mixture: float) -> Tensor:
        values = torch.full_like(self.origin[0], of_mixture)
        values[:SCALARS] = 0
        values[1] = of_beta
        return values

    def _split(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        size = self.shape.numel()
        scalars, logits, means, log_variances = x.split([SCALARS, self.shape[0], size, size], -1)
        return (
            scalars,
            logits,
            means.unflatten(-1, self.shape),
            log_variances.unflatten(-1, self.shape),
        )
