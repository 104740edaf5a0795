"""The paper's loop on the code, for `ECOCHead` and for the classifier's trainer alike.

`expect` takes the E-step on some samples, and sums what the next code step needs of them. `update`
takes that step.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from softmmp_torch.checks import check_choice, check_number
from softmmp_torch.nn import neighbourhoods
from softmmp_torch.nn.code_step import crowding_slope, expectation_slope, regulariser_slope, step_code

CROWDING_WEIGHT = 25.0
"""Puts the crowding on the scale of λ."""


@dataclass(frozen=True)
class CodeLearning:
    """The settings, named and described as in `ECOCClassifier`."""

    code_objective: str = "margin"
    regularization: float = 0.8
    flip_threshold: float = 0.0
    variance: float = 1.5

    def __post_init__(self) -> None:
        check_choice("code_objective", self.code_objective, ("margin", "em", "empirical"))
        check_number("regularization", self.regularization, least=0)
        check_number("flip_threshold", self.flip_threshold, least=0)
        check_number("variance", self.variance, above=0)

    def posterior(self, outputs: Tensor, codewords: Tensor, priors: Tensor) -> tuple[Tensor, Tensor]:
        """Each sample's posterior over its class's neighbourhood, and its share of E."""
        if self.code_objective == "empirical":
            hits = neighbourhoods.hits(outputs, codewords)
            return hits, hits[:, 0]  # Eq. 18
        joint = neighbourhoods.log_joint(outputs, codewords, priors, self.variance)
        posterior = joint.softmax(1)  # Eq. 10
        return posterior, neighbourhoods.expectation(joint, posterior)

    def expect(
        self, outputs: Tensor, labels: Tensor, weights: Tensor, code: Tensor, priors: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The M-step's targets `[samples, bits]`; by class, the sums of posteriors, outputs and weights."""
        codewords = code[labels]
        posterior, _ = self.posterior(outputs, codewords, priors[labels])
        rows = torch.cat([posterior, outputs, torch.ones_like(outputs[:, :1])], dim=1) * weights[:, None]
        statistics = no_statistics(code).index_add_(0, labels, rows)
        soft = self.code_objective != "empirical"
        return neighbourhoods.posterior_means(codewords, posterior) if soft else codewords, statistics

    def update(
        self, code: Tensor, priors: Tensor, statistics: Tensor, order: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The new code and priors. A class without samples keeps its codeword."""
        (classes, bits), seen = code.shape, statistics[:, -1:] > 0
        shares, outputs = (statistics[:, :-1] / statistics[:, -1:].clamp(min=1e-30)).split(
            [1 + bits, bits], dim=1
        )
        owned = neighbourhoods.owned_neighbours(code, torch.where(seen, outputs, code))
        priors = torch.where(seen, shares, priors)  # Eq. 9
        if self.code_objective == "margin":
            # Once the networks fit, Eq. 15 is alike for all bits. The margins still tell which are hard.
            slopes, weight, repulsion = -outputs * code, CROWDING_WEIGHT, crowding_slope
        else:
            # E is a mean over the classes (Eqs. 6 and 18), but R is a sum over their pairs. So λ is
            # scaled to weigh as much with any number of classes as with the paper's ten.
            slopes, weight = expectation_slope(priors) / classes, 45 / math.comb(classes, 2)
            repulsion = regulariser_slope
        stepped = step_code(
            code,
            slopes,
            owned[:, 1:] & seen,
            self.regularization * weight,
            self.flip_threshold,
            order,
            repulsion,
        )
        moved = (stepped != code).any(1, keepdim=True)
        owned = neighbourhoods.owned_neighbours(stepped, torch.where(seen, outputs, code))
        return stepped, neighbourhoods.restrict(torch.where(moved, initial_priors(code), priors), owned)


def initial_priors(code: Tensor) -> Tensor:
    """P[t], `[classes, 1 + bits]`: half on the codeword, and the rest shared among its neighbours."""
    priors = code.new_full((len(code), 1 + code.shape[1]), 0.5 / code.shape[1])
    priors[:, 0] = 0.5
    return priors


def no_statistics(code: Tensor) -> Tensor:
    return code.new_zeros(len(code), 2 * code.shape[1] + 2)
