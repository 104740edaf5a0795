"""The ECOC head: one small network for each bit of a code, and the decoder behind them."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from softmmp_torch.checks import check_choice
from softmmp_torch.devices import full_precision, widened, widest_float
from softmmp_torch.nn.code_learning import CodeLearning, initial_priors, no_statistics
from softmmp_torch.nn.codes import DECODINGS, check_code, decode, nearness, to_outputs
from softmmp_torch.nn.head import Head, across_ranks
from softmmp_torch.nn.labels import check_labels


def parallel_networks(
    x: Tensor, weights: Tensor, biases: Tensor, out_weights: Tensor, out_biases: Tensor, hard: bool
) -> Tensor:
    """The activations `[networks, samples]` of networks with one hidden layer, in two products.

    Args:
        x: `[samples, features]`; or `[folds, samples, features]`, where each fold has an equal run
            of the networks.
        weights: `[networks, hidden, features]`.
        biases: `[networks, hidden]`.
        out_weights: `[networks, hidden]`.
        out_biases: `[networks]`.
        hard: Whether the hidden units are signs, as in a Madaline, and not rectifiers.
    """
    if x.ndim == 2:
        sums = torch.addmm(biases.reshape(-1, 1), weights.flatten(0, 1), x.T)
    else:
        by_fold = weights.reshape(len(x), -1, weights.shape[2])
        sums = torch.baddbmm(biases.reshape(len(x), -1, 1), by_fold, x.mT).flatten(0, 1)
    hidden = to_outputs(sums, hard=True) if hard else sums.relu_()
    by_network = hidden.unflatten(0, weights.shape[:2])
    return torch.baddbmm(out_biases[:, None, None], out_weights[:, None], by_network)[:, 0]


def bit_losses(activations: Tensor, targets: Tensor) -> Tensor:
    """The cross-entropy of each output d = tanh(activation) and its target t in [-1, 1].

    It is least at d = t, like Eq. 7's squared error. But that goes flat where an output is sure and
    wrong, so a rare class would never be learned. This one's gradient is d - t everywhere.
    """
    return activations.logaddexp(-activations) - targets * activations


class ECOCHead(Head):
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
        learn_code: Whether `loss` takes the E-step and gathers statistics, for `update_code`.
        options: `regularization`, `flip_threshold`, `variance` and `code_objective`, as in
            `ECOCClassifier`.
    """

    RUNNING_SUMS = ("statistics",)

    code: Tensor
    priors: Tensor
    statistics: Tensor

    def __init__(
        self,
        in_features: int,
        code: Any,
        hidden: int = 32,
        decoding: str = "euclidean",
        hard: bool = False,
        learn_code: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        check_choice("decoding", decoding, DECODINGS)
        self.decoding = decoding
        self.hard = hard
        code = check_code(code)
        bits = code.shape[1]
        self.weights = nn.Parameter(torch.randn(bits, hidden, in_features) / math.sqrt(in_features))
        self.biases = nn.Parameter(torch.zeros(bits, hidden))
        self.out_weights = nn.Parameter(torch.randn(bits, hidden) / hidden)
        self.out_biases = nn.Parameter(torch.zeros(bits))
        self.register_buffer("code", code.to(self.weights))
        if options and not learn_code:
            raise ValueError(f"{', '.join(options)} would have no effect without learn_code=True.")
        self.learning = CodeLearning(**options) if learn_code else None
        if learn_code:
            self.register_buffer("priors", initial_priors(self.code))
            self.register_buffer("statistics", no_statistics(self.code))

    def activations(self, features: Tensor) -> Tensor:
        """`[samples, bits]`, before the output nonlinearity."""
        layers = self.weights, self.biases, self.out_weights, self.out_biases
        with full_precision(features):
            return parallel_networks(widened(features, self.weights), *layers, self.hard).T

    def outputs(self, features: Tensor) -> Tensor:
        """d(x), `[samples, bits]` in [-1, 1]."""
        return to_outputs(self.activations(features), self.hard)

    def forward(self, features: Tensor) -> Tensor:
        return self._decode(self.activations(features))

    def assess(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The scores, and each sample's nearness to the winning codeword, in [0, 1], for
        rejection."""
        activations = self.activations(features)
        scores = self._decode(activations)
        outputs = to_outputs(activations.to(widest_float(activations)), self.hard)
        return scores, nearness(outputs, self.code[scores.argmax(1)])

    def loss(self, features: Tensor, labels: Tensor) -> Tensor:
        """The outputs' mean cross-entropy with the codewords, or with Eq. 7's posterior means."""
        checked = check_labels(labels, widened(features, self.weights), len(self.code))
        classes, shares = checked
        counted = checked.counted[:, None]
        activations = self.activations(features.where(counted, 0))
        with full_precision(features):
            targets = checked.by_class(len(self.code)) @ self.code.to(shares)
        if self.learning and self.training:
            # A sample with a soft label is a sample of each class, weighed by its share.
            outputs = to_outputs(activations.detach(), self.hard).repeat_interleave(
                classes.shape[1], 0
            )
            weights = shares.detach().flatten()
            means, seen = self.learning.expect(
                outputs, classes.flatten(), weights, self.code, self.priors
            )
            targets = (shares[..., None] * means.unflatten(0, classes.shape)).sum(1)
            self.statistics += across_ranks(seen).nan_to_num(0.0, 0.0, 0.0)
        losses = bit_losses(activations, targets).mean(1, keepdim=True)
        return (losses * counted / counted.sum().clamp(min=1)).sum()

    @torch.no_grad()
    def update_code(self) -> int:
        """Take the pseudo-gradient step on what `loss` has seen since the last one. Returns the
        bits flipped.

        Call it after each epoch, but not in the last few, in which the networks settle on the code.
        """
        if self.learning is None:
            raise ValueError("This head's code is fixed. Make it with learn_code=True.")
        # Seeded by the samples seen, the order differs from step to step, but not from rank to
        # rank.
        seed = int(self.statistics.abs().sum().cpu().double().mul(1000).remainder(2**31))
        order = torch.randperm(
            len(self.code), generator=torch.Generator().manual_seed(seed), device="cpu"
        )
        with full_precision(self.code):
            code = self.code.to(self.statistics)
            priors = self.priors.to(self.statistics)
            code, priors = self.learning.update(code, priors, self.statistics, order)
        flips = int((code != self.code).sum())
        self.code.copy_(code)
        self.priors.copy_(priors)
        self.statistics.zero_()
        return flips

    def _decode(self, activations: Tensor) -> Tensor:
        with full_precision(activations):
            return decode(activations, self.code, self.decoding, self.hard)
