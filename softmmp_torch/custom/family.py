"""The family of models that are a module of the user's own under a head."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from softmmp_torch.custom.encoder import embed
from softmmp_torch.custom.heads import HeadNetwork
from softmmp_torch.custom.trainer import FOLD, HeadedModule, ModuleTrainer
from softmmp_torch.data.folds import Folds
from softmmp_torch.distillation.sizes import Size
from softmmp_torch.fit.family import Family, Pace
from softmmp_torch.maps.base import FoldMaps, MapData
from softmmp_torch.optim import ModuleOptimizer
from softmmp_torch.own_code import deep_copy, repeatably
from softmmp_torch.states import Tensors
from softmmp_torch.training.search import Rule

EPOCHS = 20


@dataclass(frozen=True)
class EndToEnd(Family):
    """The settings are described in `CustomClassifier`."""

    module: nn.Module
    head: str
    batch_size: int
    make_module_optimizer: Callable[..., ModuleOptimizer]

    def usual_pace(self) -> Pace:
        return Pace(EPOCHS, check_every=1, patience=None)

    def candidates(self, fitted: list[FoldMaps], seed: int, rule: Rule) -> list[Any]:
        """Return none, as the user has chosen the network."""
        return []

    def student_sizes(self, data: MapData, features: int) -> list[Size]:
        """Return none, as the user has chosen the size."""
        return []

    def trainer(self, folds: Folds, start: Tensors, seed: int) -> ModuleTrainer:
        """Put a head on a copy of the module. `folds.x` holds the module's inputs."""
        device = folds.x.device
        with repeatably(seed), torch.no_grad():  # A lazy layer draws its weights now.
            body = deep_copy(self.module).to(device).eval()
            some = folds.x[FOLD, 0, folds.rows_of[0][: self.batch_size]]
            width = embed(body, some).shape[1]
            network = HeadNetwork(self.head, width, folds.n_classes, seed).to(device)
        module = HeadedModule(body, network)
        optimizer = self.make_module_optimizer(module, seed=seed)
        return ModuleTrainer(module, optimizer, folds, self.batch_size)

    def attributes(self, folds: Folds, start: Tensors) -> dict[str, Any]:
        return {"structure_": {"head": self.head, "n_features": folds.x.shape[-1]}}

    def empty_network(
        self, tensors: Mapping[str, Tensor], settings: Mapping[str, Any]
    ) -> HeadNetwork:
        return HeadNetwork(**settings).eval()
