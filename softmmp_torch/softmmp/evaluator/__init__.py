"""Soft-MMP's objective for whole populations, and the choice among its kernels.

`base.Evaluator` is the objective, and `kernels.plain` its definition in plain torch. The other
kernels restate that for speed, and tests hold them to it.
"""

from collections.abc import Iterable
from dataclasses import replace

from torch import Tensor

from softmmp_torch.checks import require
from softmmp_torch.softmmp.evaluator import kernels
from softmmp_torch.softmmp.evaluator.base import Evaluator
from softmmp_torch.softmmp.evaluator.kernels import SampleBatch
from softmmp_torch.softmmp.loss import Loss
from softmmp_torch.softmmp.space import SearchSpace


def uses_numba(tensor: Tensor) -> bool:
    """Whether the CPU's kernel serves this tensor. Compilers are imported late, as predicting needs
    none."""
    import numba

    return tensor.is_cpu and not numba.config.DISABLE_JIT  # type: ignore[attr-defined]


def make_evaluator(
    kernel: str, space: SearchSpace, loss: Loss, pairs: Tensor, z: Iterable[Tensor]
) -> Evaluator:
    """The evaluator with the kernel of this name."""
    if kernel == "triton":
        require("triton", "kernel='triton'", "pip install triton")
        from softmmp_torch.softmmp.evaluator.triton_kernel import fused

        return Evaluator(space, loss, SampleBatch.of(pairs, z), fused)
    if uses_numba(pairs):
        from softmmp_torch.softmmp.evaluator.numba_kernel import Chunks, NumbaEvaluator

        is_mostly_product = 2 * space.shape[1] >= kernels.LOSS_COST
        rounds_moves = kernel == "bfloat16" or (kernel == "auto" and is_mostly_product)
        return NumbaEvaluator(space, loss, Chunks.of(pairs, z), rounds_moves=rounds_moves)
    samples = SampleBatch.of(pairs, z)
    if kernel == "bfloat16":
        samples = replace(samples, rounded=samples.lifted.bfloat16())
        return Evaluator(space, loss, samples, kernels.in_bfloat16)
    return Evaluator(space, loss, samples)
