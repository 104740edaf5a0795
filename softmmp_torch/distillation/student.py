"""The student: a linear map under a small network, with all folds in one batch."""

import abc
from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from softmmp_torch import distributed
from softmmp_torch.data.folds import Folds
from softmmp_torch.distillation.transfer import TransferSet
from softmmp_torch.linalg import class_means, eigh, pooled_covariance, principal_axes
from softmmp_torch.maps.pca import normalised
from softmmp_torch.states import Tensors

MAP_LR_SCALE = 4.0
"""The map's weights move at this times the learning rate, over the root of the count of columns."""
LDA_RIDGE, LDA_COLUMNS = 0.1, 256

Discriminants = tuple[Tensor, Tensor]
"""A whitening, and in its space the axes that part the classes, followed by the widest."""


class StudentNetwork(nn.Module, abc.ABC):
    """Every fold's small network, as one batch."""

    LEARNING_RATE: ClassVar[float]

    @abc.abstractmethod
    def forward(self, z: Tensor) -> Tensor:
        """From `[folds, features, samples]` to the logits `[folds, classes, samples]`."""

    @abc.abstractmethod
    def start(self, folds: Folds) -> Tensors:
        """This network as the start of the classifier's rounds."""


Build = Callable[[Tensor, Tensor, torch.Generator], StudentNetwork]
"""Makes a network from the transfer set's features `[folds, rows, features]` and targets."""


class Student(nn.Module):
    """The map and the network. The map starts as linear discriminant analysis of the teacher's
    labels."""

    def __init__(
        self,
        transfer: TransferSet,
        discriminants: list[Discriminants],
        features: int,
        build: Build,
        generator: torch.Generator,
    ) -> None:
        """`discriminants` has each fold's, and `build` makes the network on so many `features`."""
        super().__init__()
        x = transfer.x
        targets = transfer.targets
        matrices = []
        for fold, (whitening, axes) in enumerate(discriminants):
            # More features than columns let diagonal components lie aslant.
            more = torch.randn(len(axes), max(0, features - len(axes)), generator=generator).to(x)
            axes = torch.cat([axes[:, :features], functional.normalize(more, dim=0)], dim=1)
            matrices.append(normalised(whitening @ axes, x[fold], targets[fold].argmax(1)).matrix)
        self.lr_scale = MAP_LR_SCALE * x.shape[2] ** -0.5
        self.weights = nn.Parameter(torch.stack(matrices) / self.lr_scale)
        synthetic = slice(transfer.n_synthetic)
        self.network = build(x[:, synthetic] @ self.matrices, targets[:, synthetic], generator)

    @property
    def matrices(self) -> Tensor:
        return self.weights * self.lr_scale

    def forward(self, x: Tensor) -> Tensor:
        """From standardised rows `[folds, samples, columns]` to the logits
        `[folds, classes, samples]`."""
        return self.network(self.matrices.mT @ x.mT)


def find_discriminants(x: Tensor, targets: Tensor) -> Discriminants:
    """Linear discriminant analysis of centred rows, by the teacher's likeliest labels."""
    labels = targets[:: 1 + len(x) // 20_000].argmax(1)
    x = x[:: 1 + len(x) // 20_000]
    principal = principal_axes(x, LDA_COLUMNS)
    variances, axes = pooled_covariance(x @ principal, labels)
    whitening = principal @ axes / (variances + LDA_RIDGE * variances.mean() + 1e-6).sqrt()
    white = x @ whitening
    means = class_means(white, labels, targets.shape[1])[labels]
    _, axes = eigh(means.T @ means + 0.01 * white.T @ white)
    return distributed.broadcast(whitening), distributed.broadcast(axes.flip(1))
