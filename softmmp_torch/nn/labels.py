"""Labels as `torch.nn.functional.cross_entropy` takes them, for the heads and their losses."""

from typing import NamedTuple

import torch
from torch import Tensor

IGNORED = -100
SUM_TOLERANCE = 0.02
"""Probabilities in bfloat16 sum to 1 no more exactly."""


class Labels(NamedTuple):
    """Each sample's classes, and its share in each. A hard label has one column, and a soft one
    all."""

    classes: Tensor
    shares: Tensor
    """All 0 for a sample that is ignored."""

    @property
    def counted(self) -> Tensor:
        """A mask `[samples]` of those that are not ignored."""
        return self.shares.sum(1) > 0

    def by_class(self, n_classes: int) -> Tensor:
        """The shares as `[samples, classes]`."""
        return self.shares.new_zeros(len(self.shares), n_classes).scatter(
            1, self.classes, self.shares
        )


def check_labels(labels: Tensor, like: Tensor, n_classes: int) -> Labels:
    """Class numbers `[samples]` with -100 for none, or probabilities `[samples, classes]`.

    `like` is `[..., samples, any]`, in the type that the shares get.
    """
    n_samples = like.shape[-2]
    shape = (n_samples, n_classes) if labels.is_floating_point() else (n_samples,)
    if labels.shape != shape or labels.dtype == torch.bool:
        raise ValueError(
            f"labels must be class numbers of shape [{n_samples}], or probabilities of shape "
            f"[{n_samples}, {n_classes}]; got {labels.dtype} of shape {list(labels.shape)}."
        )
    if labels.is_floating_point():
        shares = labels.to(like.dtype)
        sums = shares.sum(1)
        is_valid = (shares >= 0).all(1) & (((sums - 1).abs() <= SUM_TOLERANCE) | (sums == 0))
        _require(is_valid, labels, "Each row of soft labels must be probabilities that sum to 1")
        return Labels(torch.arange(n_classes, device=labels.device).expand(shape), shares)
    numbers = labels.long()
    is_class = (numbers >= 0) & (numbers < n_classes)
    rule = f"labels must run from 0 to {n_classes - 1}, or be {IGNORED} for a sample to ignore"
    _require(is_class | (numbers == IGNORED), numbers, rule)
    return Labels(numbers.where(is_class, 0)[:, None], is_class.to(like.dtype)[:, None])


def _require(is_valid: Tensor, labels: Tensor, rule: str) -> None:
    """A graph cannot branch on values, and a GPU must not be waited for. There the check is an
    operation, which Apple's MPS lacks in most releases of torch."""
    if torch.compiler.is_compiling() or labels.device.type not in ("cpu", "mps"):
        torch._assert_async(is_valid.all(), f"{rule}.")
    elif not is_valid.all():
        raise ValueError(f"{rule}; got {labels[~is_valid][0].tolist()}.")
