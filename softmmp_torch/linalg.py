"""Products, eigendecompositions, k-means, and the class statistics that several links share."""

import functools
import math
import threading
from typing import Any

import torch
from scipy.linalg import get_lapack_funcs
from threadpoolctl import ThreadpoolController
from torch import Tensor

MAX_BATCHED_SIZE = 32
"""On a GPU, torch is reported to loop over larger matrices, with a wait for each."""
MAX_BATCH = 16_384
"""cuSOLVER is reported to refuse batches of about twice this."""
MAX_EXACT_PCA = 1024
"""With more columns than this, the principal axes come from a randomised method."""
OVERSAMPLING, SUBSPACE_STEPS = 10, 6
RANK_TOLERANCE = 1e-6
MIN_ONEDNN_WORK, MIN_ONEDNN_SIDE = 2**22, 16
_LAPACK_LOCK = threading.Lock()


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for two matrices or two equal batches. Large ones on the CPU go to oneDNN, which
    unlike torch's usual MKL uses the whole width of an AMD processor, and is twice as fast
    there."""
    if (
        torch.compiler.is_compiling()
        or a.requires_grad
        or b.requires_grad
        or a.shape[:-2] != b.shape[:-2]
    ):
        return a @ b
    sides = *a.shape[-2:], b.shape[-1]
    is_large = math.prod(sides) >= MIN_ONEDNN_WORK and min(sides) >= MIN_ONEDNN_SIDE
    if not (
        is_large and a.is_cpu and a.dtype == torch.float32 and torch.backends.mkldnn.is_available()
    ):
        return a @ b
    if a.ndim > 2:
        return matmul(a[0], b[0])[None] if len(a) == 1 else torch.stack(list(map(matmul, a, b)))
    weight = b.T if b.is_contiguous() or b.T.is_contiguous() else b.T.contiguous()
    return torch.ops.mkldnn._linear_pointwise(a.contiguous(), weight, None, "none", [], "")


def eigh(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """`torch.linalg.eigh` of a batch, in float64: float32 can fail on the covariances of
    categories.

    Many middling matrices go to the CPU in one transfer, which LAPACK is made for.
    """
    size = matrices.shape[-1]
    batch = matrices.reshape(-1, size, size).double()
    if len(batch) > 1 and MAX_BATCHED_SIZE < size <= 256:
        batch = batch.cpu()
    values, vectors = zip(*map(torch.linalg.eigh, batch.split(MAX_BATCH)), strict=True)
    shape = matrices.shape
    return torch.cat(values).view(shape[:-1]).to(matrices), torch.cat(vectors).reshape(shape).to(
        matrices
    )


@functools.cache
def _openblas() -> ThreadpoolController:
    return ThreadpoolController().select(internal_api="openblas")


def inverse_root(matrix: Tensor) -> Tensor | None:
    """L⁻¹, where the lower half of `matrix` is that of L·Lᵀ; or None if it is not positive
    definite.

    torch cannot invert a triangle, and solving for the identity is three times the work.
    """
    if matrix.is_cpu:
        array = matrix.numpy().T
        factor, invert = get_lapack_funcs(("potrf", "trtri"), (array,))
        # Its threads would go on spinning beside torch's.
        with (
            _LAPACK_LOCK,
            _openblas().limit(limits=1),
        ):
            root, failed = factor(array)
            return None if failed else torch.from_numpy(invert(root, overwrite_c=True)[0].T)
    root, failed = torch.linalg.cholesky_ex(matrix)
    return (
        None
        if failed
        else torch.linalg.solve_triangular(root, torch.eye(len(root)).to(root), upper=False)
    )


def sum_by(values: Tensor, numbers: Tensor, count: int) -> Tensor:
    """Add up the rows of `values` that share a number, into `count` rows.

    On CUDA `index_add` sums in any order, and one seed would not give one model. An accumulating
    `index_put` sorts first there. On the CPU it is the other way round.
    """
    sums = values.new_zeros(count, *values.shape[1:])
    if values.is_cpu:
        return sums.index_add_(0, numbers, values)
    return sums.index_put_((numbers,), values, accumulate=True)


def class_means(x: Tensor, labels: Tensor, n_classes: int, weights: Tensor | None = None) -> Tensor:
    """`[classes, features]`, with zeros for a class that has no samples."""
    weights = x.new_ones(len(x)) if weights is None else weights
    totals = sum_by(weights, labels, n_classes).clamp(min=1e-30)
    return sum_by(x * weights[:, None], labels, n_classes) / totals[:, None]


def within_class(x: Tensor, labels: Tensor) -> Tensor:
    """Each sample less the mean of its class."""
    return x - class_means(x, labels, int(labels.max()) + 1)[labels]


def pooled_covariance(x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues and eigenvectors of the covariance within classes. Whitening divides by their
    roots."""
    residuals = within_class(x, labels).double()
    variances, axes = torch.linalg.eigh(residuals.T @ residuals / len(x))
    return variances.relu().to(x.dtype), axes.to(x.dtype)


def principal_axes(x: Any, most: int) -> Tensor:
    """`[columns, axes]`, widest first, without the directions in which nothing varies.

    `x` is `[samples, columns]`: a tensor, or `SparseFeatures`.
    """
    centre = x.mean(0)
    if x.shape[1] <= MAX_EXACT_PCA:
        basis = None
        centred = x[:] - centre
    else:
        basis = _leading_subspace(x, centre, min(most + OVERSAMPLING, *x.shape))
        centred = x @ basis - centre @ basis
    variances, axes = torch.linalg.eigh(matmul(centred.T, centred).double())
    rank = int((variances > RANK_TOLERANCE * variances[-1]).sum())
    widest = axes.flip(1)[:, : max(1, min(most, rank))].to(centred)
    return widest if basis is None else basis @ widest


def _leading_subspace(x: Any, centre: Tensor, size: int) -> Tensor:
    """An orthonormal basis that all but spans the widest axes, by randomised subspace iteration
    (Halko, Martinsson and Tropp, 2011). It never centres `x` itself, which may be sparse."""
    transposed = x.T
    basis = torch.randn(x.shape[1], size, generator=torch.Generator().manual_seed(0)).to(centre)
    for _ in range(SUBSPACE_STEPS):
        turned = x @ basis - centre @ basis
        basis = torch.linalg.qr(transposed @ turned).Q
    return basis


def k_means(
    z: Tensor,
    weights: Tensor,
    counts: Tensor,
    restarts: int,
    width: int,
    generator: torch.Generator,
) -> Tensor:
    """A few steps of k-means from random samples, for a batch `[sets, features, samples]`.

    Each set uses `counts` of the `width` clusters. Returns each sample's weight in its cluster, as
    `[sets, restarts, width, samples]`.
    """
    sets, size, samples = z.shape
    draws = torch.rand(sets, restarts, samples, generator=generator, device=z.device)
    chosen = (weights[:, None] / draws.clamp(min=1e-12)).topk(width).indices.flatten(1)
    centres = z.gather(2, chosen[:, None].expand(-1, size, -1)).mT
    unused = (torch.arange(width, device=z.device) >= counts[:, None]).repeat(1, restarts)
    cluster = torch.arange(width, device=z.device)[:, None]
    for _ in range(4):
        handicap = (centres.square().sum(2) / -2).masked_fill(unused, -1e30)
        nearness = torch.baddbmm(handicap[..., None], centres, z).unflatten(1, (restarts, width))
        members = (nearness.max(2, keepdim=True).indices == cluster) * weights[:, None, None]
        masses = members.sum(3).flatten(1)
        centres = members.flatten(1, 2) @ z.mT / masses[..., None].clamp(min=1e-20)
        unused = unused | (masses == 0)
    return members
