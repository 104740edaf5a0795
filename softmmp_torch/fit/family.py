"""A family of models, Soft-MMP or ECOC: all that the stages of a fit must know of one."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from softmmp_torch.data.folds import Folds
from softmmp_torch.decisions.chain import Network
from softmmp_torch.distillation.sizes import Size
from softmmp_torch.maps.base import FoldMaps, MapData
from softmmp_torch.optim.base import Optimizer
from softmmp_torch.states import Tensors
from softmmp_torch.training.rounds import Trainer
from softmmp_torch.training.search import Candidate, Rule


class Pace(NamedTuple):
    """How long the training may go on, and how often it is validated, in iterations."""

    max_iter: int | None
    check_every: int
    patience: int | None


@dataclass(frozen=True)
class Family(abc.ABC):
    """A kind of head with the user's settings for it. A subclass's fields name those settings."""

    GROWS: ClassVar[bool] = True
    """Whether the head gets larger with more samples. One that does not always needs evidence."""

    optimizer: Optimizer

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        """Take this family's own from a classifier's settings."""
        return cls(**{field.name: settings[field.name] for field in fields(cls)})

    @abc.abstractmethod
    def usual_pace(self) -> Pace:
        """Return the defaults that suit this head with its optimizer."""

    @abc.abstractmethod
    def candidates(
        self, fitted: list[FoldMaps], seed: int, rule: Rule
    ) -> list[list[Candidate[tuple[FoldMaps, Tensors]]]]:
        """Return ladders of candidates for the search. Each builds a map and the head's start."""

    @abc.abstractmethod
    def student_sizes(self, data: MapData, features: int) -> list[Size]:
        """List the sizes that a student's head may have on so many features, the smallest first."""

    @abc.abstractmethod
    def trainer(self, folds: Folds, start: Tensors, seed: int) -> Trainer:
        """Prepare the training of every fold's head."""

    @abc.abstractmethod
    def attributes(self, folds: Folds, start: Tensors) -> dict[str, Any]:
        """Return `structure_`, and any other fitted attribute that tells of the start."""

    @abc.abstractmethod
    def empty_network(self, tensors: Mapping[str, Tensor], settings: Mapping[str, Any]) -> Network:
        """Build a head with the shapes of this state dict."""

    def load_network(self, tensors: Mapping[str, Tensor], settings: Mapping[str, Any]) -> Network:
        """Build the head that has this state dict."""
        with torch.random.fork_rng(devices=[]):  # The global generator is left as it was.
            network = self.empty_network(tensors, settings)
        layout = torch.contiguous_format
        owned = {name: tensor.clone(memory_format=layout) for name, tensor in tensors.items()}
        network.load_state_dict(owned, assign=True)
        return network.requires_grad_(False)
