"""Eigendecompositions that work wherever the tensors are."""

import torch
from torch import Tensor

MAX_BATCHED_SIZE = 32
"""On a GPU, torch is reported to loop over larger matrices, with a wait for each."""
MAX_BATCH = 16_384
"""cuSOLVER is reported to refuse batches of about twice this."""


def eigh(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """`torch.linalg.eigh` of a batch, in float64: float32 can fail on the covariances of categories.

    Many middling matrices go to the CPU in one transfer, which LAPACK is made for.
    """
    size = matrices.shape[-1]
    batch = matrices.reshape(-1, size, size).double()
    if len(batch) > 1 and MAX_BATCHED_SIZE < size <= 256:
        batch = batch.cpu()
    values, vectors = zip(*map(torch.linalg.eigh, batch.split(MAX_BATCH)), strict=True)
    return torch.cat(values).view(matrices.shape[:-1]).to(matrices), torch.cat(vectors).reshape(
        matrices.shape
    ).to(matrices)
