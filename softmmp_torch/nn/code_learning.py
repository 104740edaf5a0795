"""The paper's loop on the code, for `ECOCHead` and for the classifier's trainer alike.

`expect` takes the E-step on some samples, and sums what the next code step needs of them. `update`
takes that step.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from softmmp_torch.checks import check_choice, check_number
from softmmp_torch.nn import neighbourhoods
from softmmp_torch.nn.codes import pair_distances

CROWDING_WEIGHT = 25.0
"""Puts the crowding on the scale of λ."""
CONFUSION_DECAY = 0.9
"""With each further bit between two codewords, the log of the chance to confuse them falls by this."""


@dataclass(frozen=True)
class CodeLearning:
    """The settings, named and described as in `ECOCClassifier`."""

    code_objective: str = "margin"
    regularization: float = 0.8
    flip_threshold: float = 0.0
    variance: float = 1.5

    def __post_init__(self) -> None:
        check_choice("code_objective", self.code_objective, ("margin", "em", "empirical"))
        check_number("regularization", self.regularization, min=0)
        check_number("flip_threshold", self.flip_threshold, min=0)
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
            gradients, weight, repulsion = -outputs * code, CROWDING_WEIGHT, crowding_gradient
        else:
            # E is a mean over the classes (Eqs. 6 and 18), but R is a sum over their pairs. So λ is
            # scaled to weigh as much with any number of classes as with the paper's ten.
            gradients, weight = expectation_gradient(priors) / classes, 45 / math.comb(classes, 2)
            repulsion = regulariser_gradient
        stepped = step_code(
            code,
            gradients,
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


def regulariser(code: Tensor) -> Tensor:
    """R of Eq. 11. Codewords that differ in h bits lie 2·√h apart."""
    return (2 * pair_distances(code).sqrt()).log().sum()


def expectation_gradient(priors: Tensor) -> Tensor:
    """Eq. 15, `[classes, bits]`: how much more probable each neighbour is than the codeword."""
    return (priors[:, 1:] - priors[:, :1]) / 2


def regulariser_gradient(code: Tensor, word: Tensor) -> Tensor:
    """Eqs. 16 and 17, `[bits]`, for the row `word` of `code`."""
    distances = (code.shape[1] - code @ word) / 2
    # A flip moves one bit away from each row that agrees on it, and one bit towards the others.
    away, towards = (
        torch.where(distances > 0, (((distances + move) / distances).sqrt() - 1) / 2, 0) for move in (1, -1)
    )
    return ((away + towards).sum() + word * ((away - towards) @ code)) / 2


def crowding_gradient(code: Tensor, word: Tensor) -> Tensor:
    """`[bits]`: by how much each flip of `word` lowers the sum of its chances to be confused.

    Unlike R, this hardly feels the many distant codewords, which would drown the few that matter.
    """
    distances = (code.shape[1] - code @ word) / 2
    chances = torch.where(distances > 0, (-CONFUSION_DECAY * distances).exp(), 0)
    return -chances @ torch.expm1(-CONFUSION_DECAY * code * word)


def step_code(
    code: Tensor,
    gradients: Tensor,
    allowed: Tensor,
    weight: float,
    threshold: float,
    order: Tensor,
    repulsion: Callable[[Tensor, Tensor], Tensor] = regulariser_gradient,
) -> Tensor:
    """Eq. 13: each class in `order` flips its best bit, if the pseudo-gradient passes `threshold`.

    The step is semi-implicit: a class sees the flips made before its turn. `gradients` is Eq. 15,
    `allowed` marks the flips that stay in the class's neighbourhood, and `weight` is λ.
    """
    code = code.clone()
    classes, bits = code.shape
    for k in order.tolist():
        word = code[k]
        adjacent = (code @ word == bits - 2).to(code)
        meets_another = adjacent.sum() > word * (adjacent @ code)
        levels_column = word * code.sum(0) == 2 - classes
        pull = gradients[k] + weight * repulsion(code, word)
        pull = pull.masked_fill(~allowed[k] | meets_another | levels_column, -torch.inf)
        strongest, bit = pull.max(0, keepdim=True)
        word.scatter_(0, bit, torch.where(strongest > threshold, -word[bit], word[bit]))
    return code
