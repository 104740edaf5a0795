"""The ECOC head: one small network for each bit of a code, and the decoder behind them."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from softmmp_torch.checks import check_choice
from softmmp_torch.nn.codes import DECODINGS, check_code, decode, nearness, to_outputs


def parallel_networks(
    x: Tensor, weights: Tensor, biases: Tensor, out_weights: Tensor, out_biases: Tensor, hard: bool
) -> Tensor:
    """The activations `[networks, samples]` of networks with one hidden layer, in two products.

    `x` is `[samples, features]` and `weights` `[networks, hidden, features]`. The hidden units are
    rectifiers, or signs in `hard` threshold networks (Madalines).
    """
    sums = torch.addmm(biases.reshape(-1, 1), weights.flatten(0, 1), x.T)
    hidden = (to_outputs(sums, hard=True) if hard else sums.relu_()).unflatten(0, weights.shape[:2])
    return torch.baddbmm(out_biases[:, None, None], out_weights[:, None], hidden)[:, 0]


def bit_losses(activations: Tensor, targets: Tensor) -> Tensor:
    """The cross-entropy of each output d = tanh(activation) and its target t in [-1, 1].

    It is least at d = t, like Eq. 7's squared error. But that goes flat where an output is sure and
    wrong, so a rare class would never be learned. This one's slope is d - t everywhere.
    """
    return activations.logaddexp(-activations) - targets * activations


class ECOCHead(nn.Module):
    """A classification head for any backbone: features `[samples, in_features]` to class scores.

    >>> head = ECOCHead(in_features=8, code=[[1, 1], [1, -1], [-1, 1]], hidden=4)
    >>> features, labels = torch.randn(5, 8), torch.tensor([0, 1, 2, 0, 1])
    >>> head.loss(features, labels).backward()
    >>> head(features).shape
    torch.Size([5, 3])

    Args:
        in_features: The width of the backbone's output.
        code: `[classes, bits]` of -1 and +1, kept as the buffer `code`.
        hidden: Hidden units for each bit.
        decoding: "euclidean", "hamming" or "likelihood".
        hard: Whether all units are hard thresholds. Such a head has no gradient.
    """

    code: Tensor

    def __init__(
        self, in_features: int, code: Any, hidden: int = 32, decoding: str = "euclidean", hard: bool = False
    ) -> None:
        super().__init__()
        check_choice("decoding", decoding, DECODINGS)
        self.decoding, self.hard = decoding, hard
        code = check_code(code)
        bits = code.shape[1]
        self.weights = nn.Parameter(torch.randn(bits, hidden, in_features) / math.sqrt(in_features))
        self.biases = nn.Parameter(torch.zeros(bits, hidden))
        self.out_weights = nn.Parameter(torch.randn(bits, hidden) / hidden)
        self.out_biases = nn.Parameter(torch.zeros(bits))
        self.register_buffer("code", code.to(self.weights))

    def activations(self, features: Tensor) -> Tensor:
        """`[samples, bits]`, before the output nonlinearity."""
        layers = self.weights, self.biases, self.out_weights, self.out_biases
        return parallel_networks(features, *layers, self.hard).T

    def outputs(self, features: Tensor) -> Tensor:
        """d(x), `[samples, bits]` in [-1, 1]."""
        return to_outputs(self.activations(features), self.hard)

    def forward(self, features: Tensor) -> Tensor:
        return decode(self.activations(features), self.code, self.decoding, self.hard)

    def assess(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The scores, and each sample's nearness to the winning codeword, in [0, 1], for rejection."""
        activations = self.activations(features)
        scores = decode(activations, self.code, self.decoding, self.hard)
        return scores, nearness(to_outputs(activations.double(), self.hard), self.code[scores.argmax(1)])

    def loss(self, features: Tensor, labels: Tensor) -> Tensor:
        """The mean cross-entropy of an output and its bit of the class's codeword."""
        return bit_losses(self.activations(features), self.code[labels]).mean()
