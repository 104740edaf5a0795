"""The network map's multilayer perceptron, with a linear shortcut. Its inputs may be sparse."""

from typing import Any, Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from softmmp_torch.features.sparse import SparseFeatures, sparse_product
from softmmp_torch.linalg import matmul
from softmmp_torch.maps.binning import Ramps
from softmmp_torch.states import FittedModule


class Perceptron(FittedModule):
    """With a leading axis of folds on every tensor, it is one perceptron for each fold."""

    ramps: Ramps
    centres: Tensor
    scales: Tensor
    first: Tensor
    """`[inputs, hidden + outputs]`: the first layer beside the shortcut."""
    first_biases: Tensor
    second: Tensor
    second_biases: Tensor
    last: Tensor

    def forward(self, scaled: Any) -> Tensor:
        return self.of_inputs(self.inputs(scaled))

    def members(self, index: int | slice) -> Self:
        """Index the leading axis of every tensor."""
        return self.from_state_dict({name: t[index] for name, t in self.state_dict().items()})

    def inputs(self, scaled: Any) -> Any:
        """What the first layer takes: the standardised columns, and the ramps.

        One fold's `SparseFeatures` give a sparse matrix, as n-grams have no centres and no ramps.
        """
        if isinstance(scaled, SparseFeatures):
            of_others = self._of_columns(scaled.other_columns).inputs(scaled.others())
            return (scaled * self.scales).with_others(of_others).matrix
        x = (scaled - self.centres).mul_(self.scales)
        return torch.cat([x, self.ramps(scaled)], dim=-1) if self.ramps.columns.shape[-1] else x

    def of_inputs(self, x: Any, gains: Tensor | None = None) -> Tensor:
        """Return the outputs, with each input times its own of any `gains`.

        Several folds' sparse inputs are the diagonal blocks of one matrix.
        """
        product = Product.apply if self.first.requires_grad else _product
        sums = product(x, self.first if gains is None else self.first * gains) + self.first_biases
        hidden, shortcut = sums.tensor_split([self.second.shape[-1]], dim=-1)
        hidden = (hidden.relu() @ self.second + self.second_biases).relu()
        return hidden @ self.last + shortcut

    def _of_columns(self, columns: np.ndarray) -> Self:
        """A perceptron whose `inputs` takes these columns alone."""
        own = torch.from_numpy(columns).to(self.centres.device)
        ramps = self.ramps.replace(columns=torch.searchsorted(own, self.ramps.columns))
        return self.replace(centres=self.centres[:, own], scales=self.scales[:, own], ramps=ramps)


class Product(torch.autograd.Function):
    """Nearly all the work: through `matmul` it is faster than autograd's own. `x` may be sparse."""

    @staticmethod
    def forward(context: Any, x: Any, weights: Tensor) -> Tensor:
        context.x = x.detach() if isinstance(x, Tensor) else x
        context.weights = weights.detach()
        return _product(context.x, context.weights)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, Tensor]:
        x = context.x
        if not isinstance(x, Tensor):
            return None, _product(sparse.csr_array(x.T), grad)
        of_x = matmul(grad, context.weights.mT) if context.needs_input_grad[0] else None
        return of_x, matmul(grad.mT, x).mT


def _product(x: Any, weights: Tensor) -> Tensor:
    if isinstance(x, Tensor):
        return matmul(x, weights)
    sums = sparse_product(x, weights.flatten(0, -2))
    return sums.view(*weights.shape[:-2], -1, weights.shape[-1])
