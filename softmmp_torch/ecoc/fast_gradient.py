"""`parallel_networks` for training, with its gradient written out.

Autograd would make two more tensors of the size `[networks · hidden, samples]` in every step, and
filling those takes as long as the products.
"""

from typing import Any

import torch
from torch import Tensor


class TrainedNetworks(torch.autograd.Function):
    """Rectifier networks. There is no gradient for the samples, and only one backward pass.

    The samples are `[folds, samples, features]`, and the networks are numbered fold after fold.
    """

    @staticmethod
    def forward(
        context: Any, x: Tensor, weights: Tensor, biases: Tensor, out_weights: Tensor, out_biases: Tensor
    ) -> Tensor:
        sums = weights.reshape(len(x), -1, x.shape[2]) @ x.mT
        hidden = sums.view(*biases.shape, x.shape[1]).add_(biases[..., None]).relu_()
        context.save_for_backward(x, hidden, out_weights)
        return torch.baddbmm(out_biases[:, None, None], out_weights[:, None], hidden)[:, 0]

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[None, Tensor, Tensor, Tensor, Tensor]:
        x, hidden, out_weights = context.saved_tensors
        slope = slope[:, None].contiguous()
        of_out_weights = (slope @ hidden.mT)[:, 0]
        passed = hidden.sign_().mul_(slope)  # The out weights are cheaper to apply after the sums.
        of_weights = (passed.unflatten(0, (len(x), -1)).flatten(1, 2) @ x).view(*out_weights.shape, -1)
        of_weights *= out_weights[..., None]
        return None, of_weights, passed.sum(2).mul_(out_weights), of_out_weights, slope.sum((1, 2))
