"""ECOC's small model: a short code, and a narrow network for each of its bits."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from softmmp_torch.data.folds import Folds
from softmmp_torch.nn.codes import decode
from softmmp_torch.states import Tensors
from softmmp_torch.training.distillation import StudentNetwork


class StudentPerceptrons(StudentNetwork):
    """The logits are the decoder's scores, at a learned temperature."""

    LEARNING_RATE = 0.01

    code: Tensor

    def __init__(
        self,
        make_code: Callable[[Tensor], Tensor],
        hidden: int,
        decoding: str,
        z: Tensor,
        targets: Tensor,
        generator: torch.Generator,
    ) -> None:
        """`make_code` takes the classes' means `[classes, features]`."""
        super().__init__()
        means = targets[0].T @ z[0] / targets[0].sum(0)[:, None].clamp(min=1e-6)
        self.register_buffer("code", make_code(means.cpu()).to(z))
        folds, bits, features = len(z), self.code.shape[1], z.shape[2]
        # Hamming's decoder has no gradient. It agrees with Eq. 2 wherever the bits are sure.
        self.decoding = "euclidean" if decoding == "hamming" else decoding
        self.unit = float(z[0].square().mean().sqrt().clamp(min=1e-12)) * features**0.5 / 10
        weights = torch.randn(bits * hidden, features, generator=generator) / 10
        out_weights = torch.randn(bits, 1, hidden, generator=generator) / hidden
        self.weights = nn.Parameter(weights.to(z).repeat(folds, 1, 1))
        self.biases = nn.Parameter(z.new_zeros(folds, bits * hidden, 1))
        self.out_weights = nn.Parameter(out_weights.to(z).repeat(folds, 1, 1))
        self.out_biases = nn.Parameter(z.new_zeros(folds * bits, 1, 1))
        self.log_sharpness = nn.Parameter(z.new_zeros(folds, 1, 1))

    def forward(self, z: Tensor) -> Tensor:
        hidden = torch.baddbmm(self.biases, self.weights, z / self.unit).relu_()
        by_bit = hidden.view(len(self.out_biases), -1, z.shape[2])
        activations = self.out_biases.baddbmm(self.out_weights, by_bit)
        scores = decode(activations.view(len(z), -1, z.shape[2]).mT, self.code, self.decoding)
        return scores.mT * self.log_sharpness.exp()

    def start(self, folds: Folds) -> Tensors:
        problems = len(self.out_biases)
        layers = self.weights / self.unit, self.biases, self.out_weights, self.out_biases
        parameters = torch.cat([each.reshape(problems, -1) for each in layers], dim=1)
        return {"code": self.code, "parameters": parameters}
