"""Gaussian mixture densities (Eqs. 22 and 23) as one matrix product.

A component's log-density is linear in the sample's statistics [z², z, 1]. So any number of
components, of any number of candidate mixtures, are just the rows of a coefficient matrix, and no
tensor ever has both a candidate and a feature axis for each sample.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from softmmp_torch.devices import full_precision, widened
from softmmp_torch.linalg import matmul
from softmmp_torch.nn.tiling import slices, tile_shape
from softmmp_torch.states import cached

ABSENT = -1e30
"""The logit of a padding component. It is finite, so that no product with it gives NaN."""


@dataclass(frozen=True)
class Frames:
    """The fixed coordinates z = (x - centre)·axes in which the components are diagonal.

    With one set of axes for each mixture this is the paper's orthogonal mixture. With one for each
    component it amounts to full covariances. Behind a map that was trained with the mixtures they
    need none.
    """

    centres: Tensor
    """`[mixtures, features]`. Squares of uncentred values would cancel in float32."""
    axes: Tensor
    """`[mixtures, 1 or components, features, features]`: orthonormal columns."""

    @classmethod
    def none(cls, mixtures: int, like: Tensor) -> "Frames":
        """Empty frames, which leave the samples as they are."""
        return cls(like.new_zeros(mixtures, 0), like.new_zeros(mixtures, 1, 0, 0))

    def __getitem__(self, mixtures: slice) -> "Frames":
        return Frames(self.centres[mixtures], self.axes[mixtures])

    @property
    def shared(self) -> bool:
        return self.axes.shape[1] == 1

    @property
    def rotates(self) -> bool:
        return self.centres.shape[1] > 0

    def evaluate(self, expressed: Tensor, x: Tensor) -> Tensor:
        """The log-densities `[mixtures, candidates, samples]` of
        `[mixtures or 1, features, samples]`."""
        if not self.shared:
            centred = (x - self.centres[..., None]).contiguous()
            return lifted_log_density(expressed, statistics(centred, full=True))
        if self.rotates or len(x) == len(expressed):
            return turned_log_density(expressed, self.turn(x))
        # All see one z.
        squares, linear, constant = expressed.flatten(0, 2).split(x.shape[1], dim=1)
        terms = matmul(squares, x[0] * x[0]).add_(matmul(linear, x[0])).add_(constant)
        return mix(terms.unflatten(0, expressed.shape[:3]))

    def turn(self, x: Tensor) -> Tensor:
        """From `[mixtures or 1, features, samples]` to z in each set of axes:
        `[mixtures, sets, features, samples]`."""
        if not self.rotates:
            return x[:, None]
        turns = self.axes.mT.flatten(1, 2)
        if len(x) == 1:
            z = matmul(turns.flatten(0, 1), x[0]).unflatten(0, turns.shape[:2])
        else:
            z = matmul(turns, x)
        return z.sub_(turns @ self.centres[..., None]).unflatten(1, self.axes.shape[1:3])

    def express(self, coefficients: Tensor) -> Tensor:
        """Restate `[mixtures, candidates, components, 2·features + 1]` for the statistics of
        `evaluate`."""
        if self.shared:
            return coefficients
        size = self.centres.shape[1]
        squares, linear, constant = coefficients.transpose(1, 2).split([size, size, 1], dim=-1)
        scaled_axes = (self.axes[:, :, None] * squares[..., None, :]).flatten(2, 3)
        form = (scaled_axes @ self.axes.mT).unflatten(2, (-1, size))
        return torch.cat([pack(form), linear @ self.axes.mT, constant], dim=-1).transpose(1, 2)


def count_statistics(features: int, *, full: bool) -> int:
    return (features * (features + 1) // 2 if full else features) + features + 1


def statistics(z: Tensor, *, full: bool) -> Tensor:
    """Stack [z², z, 1] along the feature axis, with every product zᵢ·zⱼ (i ≤ j) if `full`."""
    size = z.shape[1]
    factors = [(z[:, i : i + 1], z[:, i:]) for i in range(size)] if full else [(z, z)]
    if z.requires_grad or torch.compiler.is_compiling():
        return torch.cat([*(a * b for a, b in factors), z, torch.ones_like(z[:, :1])], dim=1)
    # In place is twice as fast.
    lifted = z.new_empty(len(z), count_statistics(size, full=full), z.shape[2])
    *products, linear, constant = lifted.split([*(b.shape[1] for _, b in factors), size, 1], dim=1)
    for (a, b), product in zip(factors, products, strict=True):
        torch.mul(a, b, out=product)
    linear[:] = z
    constant[:] = 1
    return lifted


def pack(form: Tensor) -> Tensor:
    """The coefficients that give zᵀ·form·z from the products in `statistics`."""
    size = form.shape[-1]
    rows, columns = torch.triu_indices(size, size, device=form.device)
    return form.flatten(-2)[..., rows * size + columns] * (1 + (rows != columns))


def diagonal_coefficients(logits: Tensor, means: Tensor, variances: Tensor) -> Tensor:
    """log wₖ + log N(z | meanₖ, variancesₖ) as coefficients of [z², z, 1], on the last axis."""
    linear = means / variances
    spread = torch.addcmul(variances.log(), linear, means).sum(-1) + means.shape[-1] * math.log(
        2 * math.pi
    )
    constant = logits.log_softmax(-1).sub(spread, alpha=0.5)
    return torch.cat([torch.div(-0.5, variances), linear, constant[..., None]], dim=-1)


def lifted_log_density(coefficients: Tensor, lifted: Tensor) -> Tensor:
    """Log-densities `[mixtures, candidates, samples]`: the product, then a log-sum-exp."""
    return mix(matmul(coefficients.flatten(1, 2), lifted).unflatten(1, coefficients.shape[1:3]))


def turned_log_density(coefficients: Tensor, z: Tensor) -> Tensor:
    """Log-densities `[mixtures, candidates, samples]` of what `Frames.turn` gives."""
    _, sets, features, _ = z.shape
    by_set = coefficients.unflatten(2, (sets, -1)).transpose(1, 2)
    rows = by_set.flatten(2, 3).flatten(0, 1)
    squares, linear, constant = rows.split(features, dim=2)
    z = z.flatten(0, 1)
    terms = torch.baddbmm(constant, linear, z).baddbmm_(squares, z * z)
    terms = terms.unflatten(1, by_set.shape[2:4]).unflatten(0, by_set.shape[:2])
    return mix(terms.transpose(1, 2).flatten(2, 3))


def mix(terms: Tensor) -> Tensor:
    """A log-sum-exp over axis 2, the components. It overwrites `terms`."""
    if terms.shape[2] == 1:
        return terms[:, :, 0]
    largest = terms.detach().amax(2, keepdim=True)
    # Terms below e⁻³⁰ change nothing, and underflow is slow on many processors.
    return terms.sub_(largest).clamp_(min=-30).exp_().sum(2).log() + largest[:, :, 0]


def log_density(frames: Frames, coefficients: Tensor, x: Tensor, expressed: bool = False) -> Tensor:
    """`[mixtures, candidates, samples]` for `[samples, features]`, in tiles of bounded size.

    The coefficients may have been `expressed` in the frames already.
    """
    mixtures, candidates, components, _ = coefficients.shape
    n_statistics = count_statistics(x.shape[1], full=not frames.shared)
    if torch.compiler.is_compiling():  # Tiles would fix the count of samples in the graph.
        return frames.evaluate(
            coefficients if expressed else frames.express(coefficients), x.T[None]
        )
    floats = max(n_statistics, candidates * components * (1 if frames.rotates else mixtures))
    height, width = tile_shape(len(x), floats, x.device)
    pieces = [piece.T[None] for piece in x.split(width)]
    rows = []
    for tile in slices(mixtures, height if frames.rotates else mixtures):
        own = (
            coefficients[tile] if expressed else frames[tile].express(coefficients[tile])
        ).contiguous()
        rows.append(torch.cat([frames[tile].evaluate(own, piece) for piece in pieces], dim=2))
    return torch.cat(rows)


class DiagonalMixture(nn.Module):
    """One Gaussian mixture for each class, parametrised as in Table 2.

    >>> mixture = DiagonalMixture(n_classes=3, n_components=2, n_features=5)
    >>> mixture(torch.zeros(7, 5)).shape  # log p(x | class)
    torch.Size([7, 3])

    The buffers `centres` and `axes` hold each class's fixed rotation, at first the identity.
    With `rotate_components`, every component has axes of its own.
    """

    centres: Tensor
    axes: Tensor
    variance_floor: Tensor

    def __init__(
        self,
        n_classes: int,
        n_components: int,
        n_features: int,
        *,
        variance_floor: float = 0.01,
        rotate_components: bool = False,
    ) -> None:
        super().__init__()
        shape = n_classes, n_components, n_features
        self.logits = nn.Parameter(torch.zeros(shape[:2]))
        self.means = nn.Parameter(torch.randn(shape))
        self.log_variances = nn.Parameter(torch.zeros(shape))
        rotations = n_components if rotate_components else 1
        self.register_buffer("centres", torch.zeros(n_classes, n_features))
        self.register_buffer("axes", torch.eye(n_features).repeat(n_classes, rotations, 1, 1))
        self.register_buffer("variance_floor", torch.tensor(float(variance_floor)))

    def forward(self, x: Tensor) -> Tensor:
        """Map `[samples, features]` to log-densities `[samples, classes]`.

        In inference mode the coefficients are kept, as they can take longer than one sample does.
        """
        with full_precision(x):
            frames = Frames(self.centres, self.axes)
            if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
                return log_density(frames, self._coefficients(), widened(x, self.means))[:, 0].T
            sources = [self.logits, self.means, self.log_variances, self.variance_floor]
            sources += [] if frames.shared else [self.axes]
            expressed = cached(
                self, sources, None, lambda: frames.express(self._coefficients()).contiguous()
            )
            return log_density(frames, expressed, widened(x, self.means), expressed=True)[:, 0].T

    def _coefficients(self) -> Tensor:
        variances = self.log_variances.exp() + self.variance_floor
        return diagonal_coefficients(self.logits, self.means, variances)[:, None]
