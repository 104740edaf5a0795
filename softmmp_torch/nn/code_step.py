"""The regularised pseudo-gradient step on the code (Eqs. 11 to 17).

A positive component of a pseudo-gradient means "flip this bit", whatever the bit's sign.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from softmmp_torch.nn.codes import pair_distances

CONFUSION_DECAY = 0.9
"""With each further bit between two codewords, the log of the chance to confuse them falls by this."""


def regulariser(code: Tensor) -> Tensor:
    """R of Eq. 11. Codewords that differ in h bits lie 2·√h apart."""
    return (2 * pair_distances(code).sqrt()).log().sum()


def expectation_slope(priors: Tensor) -> Tensor:
    """Eq. 15, `[classes, bits]`: how much more probable each neighbour is than the codeword."""
    return (priors[:, 1:] - priors[:, :1]) / 2


def regulariser_slope(code: Tensor, word: Tensor) -> Tensor:
    """Eqs. 16 and 17, `[bits]`, for the row `word` of `code`."""
    distances = (code.shape[1] - code @ word) / 2
    # A flip moves one bit away from each row that agrees on it, and one bit towards the others.
    away, towards = (
        torch.where(distances > 0, (((distances + move) / distances).sqrt() - 1) / 2, 0) for move in (1, -1)
    )
    return ((away + towards).sum() + word * ((away - towards) @ code)) / 2


def crowding_slope(code: Tensor, word: Tensor) -> Tensor:
    """`[bits]`: by how much each flip of `word` lowers the sum of its chances to be confused.

    Unlike R, this hardly feels the many distant codewords, which would drown the few that matter.
    """
    distances = (code.shape[1] - code @ word) / 2
    chances = torch.where(distances > 0, (-CONFUSION_DECAY * distances).exp(), 0)
    return -chances @ torch.expm1(-CONFUSION_DECAY * code * word)


def step_code(
    code: Tensor,
    slopes: Tensor,
    allowed: Tensor,
    weight: float,
    threshold: float,
    order: Tensor,
    repulsion: Callable[[Tensor, Tensor], Tensor] = regulariser_slope,
) -> Tensor:
    """Eq. 13: each class in `order` flips its best bit, if the pseudo-gradient passes `threshold`.

    The step is semi-implicit: a class sees the flips made before its turn. `slopes` is Eq. 15,
    `allowed` marks the flips that stay in the class's neighbourhood, and `weight` is λ.
    """
    code = code.clone()
    classes, bits = code.shape
    for k in order.tolist():
        word = code[k]
        adjacent = (code @ word == bits - 2).to(code)
        meets_another = adjacent.sum() > word * (adjacent @ code)
        levels_column = word * code.sum(0) == 2 - classes
        pull = slopes[k] + weight * repulsion(code, word)
        pull = pull.masked_fill(~allowed[k] | meets_another | levels_column, -torch.inf)
        strongest, bit = pull.max(0, keepdim=True)
        word.scatter_(0, bit, torch.where(strongest > threshold, -word[bit], word[bit]))
    return code
