"""One cycle of mini-batch steps: Muon for a perceptron's matrices, and Adam for all else.

Muon (Jordan and others, 2024) moves a matrix along its momentum with all singular values made
about 1. So faint directions, such as those in which neighbouring ramps differ, are learned as fast
as strong ones. The network map needs a third of Adam's steps by it.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from softmmp_torch import distributed
from softmmp_torch.linalg import matmul

WARM_UP = 0.1
MOMENTUM = 0.9
ADAM: Any = {
    "beta1": MOMENTUM,
    "beta2": 0.99,
    "eps": 1e-8,
    "weight_decay": 0,
    "amsgrad": False,
    "maximize": False,
}
MUON_STEP, FULL_STEP_INPUTS = 0.7, 50
"""The root mean square of a matrix's move, in learning rates. With more inputs the move shrinks in
proportion, as they would all push a unit the same way."""
MAX_BLOCK = 80
"""Muon takes so many outputs at a time, as its work grows with their square."""
NEWTON_SCHULZ, NEWTON_SCHULZ_STEPS = (3.4445, -4.775, 2.0315), 3
"""Muon's polynomial, which draws singular values towards 1."""


class OneCycle:
    """Steps at a rate that rises, and then falls to 0. The ranks' gradients are added up.

    Adam is torch's functional form. The class would import a compiler, and take longer than a small
    fit.
    """

    def __init__(
        self, parameters: list[Any], steps: int, peak: float, matrices: Sequence[Tensor] = ()
    ) -> None:
        """`matrices`, each `[folds, inputs, outputs]`, are the `parameters` that Muon moves."""
        self.parameters = parameters
        self.steps = steps
        self.peak = peak
        places = range(len(parameters))
        self.by_muon = [i for i in places if any(parameters[i] is each for each in matrices)]
        self.by_adam = [i for i in places if i not in self.by_muon]
        self.moments = {f"m.{i}": torch.zeros_like(parameters[i]) for i in places}
        self.moments |= {f"v.{i}": torch.zeros_like(parameters[i]) for i in self.by_adam}

    def rate(self, step: int) -> float:
        done = step / self.steps
        return self.peak * min(done / WARM_UP, (1 - done) / (1 - WARM_UP))

    def step(self, loss: Tensor, step: int) -> None:
        """Take step number `step`, counted from 1."""
        with distributed.connected():
            own = torch.autograd.grad(loss, self.parameters)
        gradients = [gradient.contiguous() for gradient in distributed.all_reduce_many(own)]
        adam(
            [self.parameters[i] for i in self.by_adam],
            [gradients[i] for i in self.by_adam],
            [self.moments[f"m.{i}"] for i in self.by_adam],
            [self.moments[f"v.{i}"] for i in self.by_adam],
            [],
            list(gradients[0].new_full([len(self.by_adam)], step - 1)),
            lr=self.rate(step),
            fused=True,
            **ADAM,
        )
        for i in self.by_muon:
            matrix = self.parameters[i]
            momentum = self.moments[f"m.{i}"].lerp_(gradients[i], 1 - MOMENTUM)
            nesterov = gradients[i].lerp_(momentum, MOMENTUM)
            size = self.rate(step) * MUON_STEP * min(1, FULL_STEP_INPUTS / matrix.shape[1])
            length = size * math.sqrt(max(matrix.shape[1:]))
            count = math.ceil(matrix.shape[2] / MAX_BLOCK)
            blocks = zip(
                matrix.tensor_split(count, 2), nesterov.tensor_split(count, 2), strict=True
            )
            for block, direction in blocks:
                block.sub_(orthogonalised(direction), alpha=length)


def orthogonalised(matrices: Tensor) -> Tensor:
    """Each of a batch of matrices, with its singular values drawn towards 1.

    Newton and Schulz's iteration runs on the small Gram matrix, so a tall matrix is read twice.
    """
    if matrices.shape[1] < matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    # A momentum that has decayed for long is so small that its squares would underflow.
    matrices = matrices / (matrices.abs().amax((1, 2), keepdim=True) + 1e-30)
    gram = matrices.mT @ matrices
    size = torch.linalg.matrix_norm(gram, keepdim=True).clamp(min=1)
    gram /= size
    identity = torch.eye(gram.shape[1], device=gram.device)
    inverse_root = identity * size.rsqrt()
    constant, linear, square = NEWTON_SCHULZ
    for _ in range(NEWTON_SCHULZ_STEPS):
        factor = constant * identity + linear * gram + square * matmul(gram, gram)
        inverse_root = matmul(inverse_root, factor)
        gram = matmul(matmul(factor, gram), factor)
    return matrices @ inverse_root
