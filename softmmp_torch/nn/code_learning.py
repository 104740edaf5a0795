"""The paper's loop on the code, for `ECOCHead` and for the classifier's trainer alike.

`expect` takes the E-step (Eqs. 5 to 10) on some samples, and sums what the next code step needs of
them. `update` takes that step.

A class's neighbourhood is its codeword and those of its one-bit neighbours that it owns. Tensors
over it have `1 + bits` columns: the codeword first, then the neighbour that flips each bit.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from softmmp_torch.checks import check_choice, check_number
from softmmp_torch.devices import widest_float
from softmmp_torch.linalg import sum_by
from softmmp_torch.nn.codes import hamming_distances, pair_distances

CROWDING_WEIGHT = 25.0
"""Puts the crowding on the scale of λ."""
CONFUSION_DECAY = 0.9
"""With each further bit between two codewords, the log of the chance to confuse them falls by
this."""
PRIOR_FLOOR = 1e-3
"""Eq. 9 is multiplicative, so a neighbour whose prior reached zero could never return."""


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

    def posterior(
        self, outputs: Tensor, codewords: Tensor, priors: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each sample's posterior over its class's neighbourhood, and its share of E."""
        if self.code_objective == "empirical":
            spelled = hits(outputs, codewords)
            return spelled, spelled[:, 0]  # Eq. 18
        joint = log_joint(outputs, codewords, priors, self.variance)
        posterior = joint.softmax(1)  # Eq. 10
        return posterior, expectation(joint, posterior)

    def expect(
        self, outputs: Tensor, labels: Tensor, weights: Tensor, code: Tensor, priors: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The M-step's targets `[samples, bits]`; by class, the sums of posteriors, outputs and
        weights."""
        codewords = code[labels]
        posterior, _ = self.posterior(outputs, codewords, priors[labels])
        rows = (
            torch.cat([posterior, outputs, torch.ones_like(outputs[:, :1])], dim=1)
            * weights[:, None]
        )
        statistics = sum_by(rows, labels, len(code))
        soft = self.code_objective != "empirical"
        return posterior_means(codewords, posterior) if soft else codewords, statistics

    def update(
        self, code: Tensor, priors: Tensor, statistics: Tensor, order: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The new code and priors. A class without samples keeps its codeword."""
        classes, bits = code.shape
        seen = statistics[:, -1:] > 0
        means = statistics[:, :-1] / statistics[:, -1:].clamp(min=1e-30)
        shares, outputs = means.split([1 + bits, bits], dim=1)
        allowed = owned_neighbours(code, torch.where(seen, outputs, code))[:, 1:] & seen
        priors = torch.where(seen, shares, priors)  # Eq. 9
        if self.code_objective == "margin":
            # Once the networks fit, Eq. 15 is alike for all bits. The margins still tell which are
            # hard.
            gradients = -outputs * code
            weight = CROWDING_WEIGHT
            repulsion = crowding_gradient
        else:
            # E is a mean over the classes (Eqs. 6 and 18), but R is a sum over their pairs. So λ is
            # scaled to weigh as much with any number of classes as with the paper's ten.
            gradients = expectation_gradient(priors) / classes
            weight = 45 / math.comb(classes, 2)
            repulsion = regulariser_gradient
        weight *= self.regularization
        stepped = step_code(code, gradients, allowed, weight, self.flip_threshold, order, repulsion)
        moved = (stepped != code).any(1, keepdim=True)
        owned = owned_neighbours(stepped, torch.where(seen, outputs, code))
        return stepped, restrict(torch.where(moved, initial_priors(code), priors), owned)


def initial_priors(code: Tensor) -> Tensor:
    """P[t], `[classes, 1 + bits]`: half on the codeword, and the rest shared among its
    neighbours."""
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
        torch.where(distances > 0, (((distances + move) / distances).sqrt() - 1) / 2, 0)
        for move in (1, -1)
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


def owned_neighbours(code: Tensor, mean_outputs: Tensor) -> Tensor:
    """`[classes, 1 + bits]`: true for the vectors of each class's own, disjoint neighbourhood.

    Another class's codeword is nobody's neighbour. A vector next to several codewords goes to the
    class whose mean output lies nearest it. Dropping such vectors instead would freeze a
    one-per-class code, in which all neighbours are shared.
    """
    offsets = (mean_outputs - code).square().sum(1, keepdim=True)
    remoteness = offsets + 4 * mean_outputs * code  # ‖mean - neighbour‖², for each flipped bit
    distances = hamming_distances(code)
    ours, theirs = ((distances == 1) | (distances == 2)).nonzero().T
    # The one or two bits in which each close pair differs, found through sums of their indices.
    place = torch.arange(code.shape[1], device=code.device, dtype=widest_float(code))
    sums, squares = (
        ((power.sum() - (code * power) @ code.T.to(place.dtype)) / 2)[ours, theirs]
        for power in (place, place**2)
    )
    apart = distances[ours, theirs] == 2
    spread = (2 * squares - sums**2).clamp(min=0).sqrt()
    bit = torch.where(apart, (sums + spread) / 2, sums)
    other_bit = (sums - spread) / 2
    bit = bit.round().long()
    other_bit = torch.where(apart, other_bit, sums).round().long()

    lost = torch.zeros_like(code, dtype=torch.bool)
    for flipped, their_flip in (bit, other_bit), (other_bit, bit):
        mine = remoteness[ours, flipped]
        rival = remoteness[theirs, their_flip]
        beaten = ~apart | (rival < mine) | ((rival == mine) & (theirs < ours))
        lost[ours[beaten], flipped[beaten]] = True
    return functional.pad(~lost, (1, 0), value=True)


def log_joint(outputs: Tensor, codewords: Tensor, priors: Tensor, variance: float) -> Tensor:
    """log p(d | t) + log P[t], `[samples, 1 + bits]`, given each sample's own codeword and
    priors."""
    at_codeword = (outputs - codewords).square().sum(1, keepdim=True)
    distances = at_codeword + functional.pad(4 * outputs * codewords, (1, 0))
    normaliser = outputs.shape[1] / 2 * math.log(2 * math.pi * variance)
    return priors.log() - distances / (2 * variance) - normaliser


def expectation(joint: Tensor, posterior: Tensor) -> Tensor:
    """Each sample's share of E (Eq. 5)."""
    return torch.where(posterior > 0, posterior * joint, 0).sum(1)


def posterior_means(codewords: Tensor, posterior: Tensor) -> Tensor:
    """The M-step's regression targets (Eq. 7): the mean vector under Eq. 10's posterior."""
    return codewords * (1 - 2 * posterior[:, 1:])


def restrict(priors: Tensor, owned: Tensor) -> Tensor:
    """Floor the priors, and spread them over the owned vectors alone."""
    priors = priors.clamp(min=PRIOR_FLOOR) * owned
    return priors / priors.sum(1, keepdim=True)


def hits(outputs: Tensor, codewords: Tensor) -> Tensor:
    """Eq. 18's stand-in for the posterior: 1 for the vector that the outputs' signs spell, if
    any."""
    wrong = outputs * codewords < 0
    count = wrong.sum(1, keepdim=True)
    return torch.cat([count == 0, wrong & (count == 1)], dim=1).to(outputs)
