"""The two models of CMA-ES's covariance matrix C.

Both turn standard normal noise into mutations (`color`) and back (`whiten`), and both learn by
C ← (1 - decay)·C + Σ weight·step·stepᵀ, which is the form of Eq. 14. Vectors come in batches of
`[problems, vectors, parameters]`. The models update their tensors in place, as these can be large.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from softmmp_torch.linalg import eigh

MAX_UNIT_RATIO = 1e3
"""Deviations further apart than this are taken out of C before it is decomposed."""
MIN_RATIO = 1e-14
"""Eigenvalues are floored at this share of the largest, so rounding cannot make one negative."""


@dataclass(frozen=True)
class DiagonalCovariance:
    """One variance for each parameter: linear in time and memory."""

    variances: Tensor

    @classmethod
    def identity(cls, x0: Tensor) -> "DiagonalCovariance":
        return cls(torch.ones_like(x0[:, None]))

    def color(self, noise: Tensor) -> Tensor:
        return noise * self.variances.sqrt()

    def whiten(self, steps: Tensor) -> Tensor:
        return steps * self.variances.rsqrt()

    def learn(self, decay: Tensor, weights: Tensor, steps: Tensor) -> None:
        self.variances.addcmul_(decay[:, None], self.variances, value=-1)
        self.variances.baddbmm_(weights[:, None], steps.square()).clamp_(min=1e-30)

    def spread(self, problems: slice, free: Tensor) -> Tensor:
        return _spread(self.variances[problems, 0], free > 0).sqrt_()

    def is_due(self, iteration: int) -> bool:
        return False

    def renew(self) -> None:
        """There is nothing to decompose."""


@dataclass(frozen=True)
class FullCovariance:
    """The whole matrix, decomposed lazily.

    Between two decompositions nothing reads C, so the generations only queue their steps. The
    queue is then folded in with one matrix product, which is faster than many thin ones and
    large enough not to be rounded away.
    """

    matrix: Tensor
    """C as of the last decomposition, in float64."""
    basis: Tensor
    """B: the eigenvectors, in columns."""
    scales: Tensor
    """D: the roots of the eigenvalues."""
    root: Tensor
    """B·D·Bᵀ. Unlike B·D, it keeps padding apart from the searched parameters."""
    queued_decays: Tensor
    queued_weights: Tensor
    queued_steps: Tensor
    """`[problems, generations, vectors, parameters]`."""
    slot: Tensor
    """The next place in the queue. A Python number would be frozen into a compiled step."""

    @classmethod
    def identity(cls, x0: Tensor, generations: int, vectors: int) -> "FullCovariance":
        problems, size = x0.shape
        eye = torch.diag_embed(torch.ones_like(x0))
        return cls(
            matrix=eye.to(torch.float64, copy=True),
            basis=eye.clone(),
            scales=torch.ones_like(x0[:, None]),
            root=eye,
            queued_decays=x0.new_zeros(problems, generations, 1),
            queued_weights=x0.new_zeros(problems, generations, vectors),
            queued_steps=x0.new_zeros(problems, generations, vectors, size),
            slot=x0.new_zeros(1, dtype=torch.long),
        )

    @staticmethod
    def bytes_needed(x0: Tensor) -> int:
        """Three matrices held, and about four in float64 while decomposing."""
        return len(x0) * x0.shape[1] ** 2 * (40 + 2 * x0.element_size())

    def color(self, noise: Tensor) -> Tensor:
        return noise @ self.root

    def whiten(self, steps: Tensor) -> Tensor:
        scaled = steps / self._units().to(steps)
        return (scaled @ self.basis / self.scales) @ self.basis.mT

    def learn(self, decay: Tensor, weights: Tensor, steps: Tensor) -> None:
        _, generations, vectors = self.queued_weights.shape
        # The paper's rule gives only the parents a weight, and mirrored pairs leave half the places
        # empty.
        places = weights.abs().topk(min(vectors, weights.shape[1])).indices
        steps = steps.take_along_dim(places[..., None], dim=1)
        empty = vectors - places.shape[1]
        self.queued_decays.index_copy_(1, self.slot, decay[:, None])
        self.queued_weights.index_copy_(
            1, self.slot, pad(weights.gather(1, places), (0, empty))[:, None]
        )
        self.queued_steps.index_copy_(1, self.slot, pad(steps, (0, 0, 0, empty))[:, None])
        self.slot.add_(1).remainder_(generations)

    def spread(self, problems: slice, free: Tensor) -> Tensor:
        reaches_free = (free[:, None] @ self.basis[problems])[:, 0].abs() > MIN_RATIO**0.5
        of_units = _spread(self._units()[problems, 0].to(free), free > 0)
        return _spread(self.scales[problems, 0], reaches_free).maximum(of_units)

    def is_due(self, iteration: int) -> bool:
        """Whether this generation fills the queue, and must end with `renew`.

        A traced step has a tensor for its number, and only stands for generations that do not.
        """
        return not isinstance(iteration, Tensor) and iteration % self.queued_weights.shape[1] == 0

    def renew(self) -> None:
        self._fold_queue()
        self._decompose()

    def _fold_queue(self) -> None:
        kept = (1 - self.queued_decays.double()).clamp(min=1e-12).log().cumsum(1)
        surviving = (kept[:, -1:] - kept).exp().to(self.root.dtype)
        steps = self.queued_steps.flatten(1, 2)
        weights = (self.queued_weights * surviving).flatten(1)
        self.matrix.mul_(kept[:, -1:].exp()).add_((steps * weights[..., None]).mT @ steps)

    def _decompose(self) -> None:
        """Eq. 12. A problem whose C has overflowed starts again from I, and spares the others."""
        healthy = self.matrix.sum((1, 2), keepdim=True).isfinite()
        eye = torch.eye(self.matrix.shape[1], dtype=torch.float64, device=self.matrix.device)
        torch.where(healthy, self.matrix, eye, out=self.matrix)
        units = self._units()
        values, vectors = eigh(self.matrix / (units * units.mT))
        floor = MIN_RATIO * values.abs().amax(1, keepdim=True)
        self.basis.copy_(vectors)
        self.scales.copy_(values.abs().clamp(min=floor).sqrt()[:, None])
        torch.bmm(self.basis * self.scales, self.basis.mT, out=self.root)
        self.root.mul_(units)

    def _units(self) -> Tensor:
        """`[problems, 1, parameters]`: the deviations if they are far apart, and else 1.

        C is decomposed in these units. Otherwise rounding would mix the large variables' mutations
        into the small ones'.
        """
        deviations = self.matrix.diagonal(dim1=1, dim2=2).abs().sqrt()[:, None].clamp(min=1e-150)
        least, most = deviations.aminmax(dim=2, keepdim=True)
        return deviations.where(most > MAX_UNIT_RATIO * least, 1)


def _spread(scales: Tensor, searched: Tensor) -> Tensor:
    """The longest axis over the shortest, the padding's aside."""
    return (scales * searched).amax(1) / scales.where(searched, torch.inf).amin(1)
