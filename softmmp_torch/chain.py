"""A fitted model, from the encoder's features to the answer, as one module.

features -> map -> network -> scores -> decision -> probabilities, confidence
    |                                      ^
    +-------- geometry -> familiarity -----+
"""

import abc
import copy
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from softmmp_torch.decisions.decision import Decision
from softmmp_torch.decisions.familiarity import Familiarity, Geometry
from softmmp_torch.maps.base import Map


class Network(nn.Module, abc.ABC):
    """Scores the classes, from the map's features `[samples, features]`."""

    @abc.abstractmethod
    def forward(self, z: Tensor) -> Tensor:
        """`[samples, classes]`. The highest score wins."""

    @abc.abstractmethod
    def resemblance(self, z: Tensor) -> Tensor:
        """The paper's own measure of how like its class a sample is, in [0, 1]."""

    @abc.abstractmethod
    def multiply_adds(self) -> int:
        """The work of one prediction."""

    def settings(self) -> dict[str, Any]:
        """What it takes besides the state dict to build this network again."""
        return {}


class Answer(NamedTuple):
    label: Tensor
    """The class's number."""
    probabilities: Tensor
    confidence: Tensor
    familiarity: Tensor


class Chain(nn.Module):
    """A model of format version 1 has no geometry. Its confidence is its network's resemblance."""

    def __init__(
        self,
        map: Map,
        network: Network,
        decision: Decision,
        geometry: Geometry | None = None,
        familiarity: Familiarity | None = None,
    ) -> None:
        super().__init__()
        self.map, self.network, self.decision = map, network, decision
        self.geometry, self.familiarity = geometry, familiarity

    def scores(self, features: Tensor) -> Tensor:
        return self.network(self.map(features))

    def forward(self, features: Tensor) -> Answer:
        z = self.map(features)
        scores = self.network(z)
        label, log_proba = scores.argmax(1), self.decision(scores)
        if self.geometry is None or self.familiarity is None:
            confidence = self.network.resemblance(z)
            return Answer(label, log_proba.exp(), confidence, torch.full_like(confidence, torch.nan))
        outlier_score = self.familiarity(self.geometry(features, self.map.scaling, label)).double()
        confidence = self.decision.confidence(log_proba, outlier_score)
        return Answer(label, log_proba.exp(), confidence, self.decision.p_value(outlier_score))

    def like(self, features: Tensor) -> "Chain":
        """This chain on the device and in the precision of `features`. Each such copy is made once."""
        if (features.device.type, features.dtype) == ("cpu", torch.float32):
            return self
        copies = _COPIES.setdefault(self, {})
        if (place := (features.device, features.dtype)) not in copies:
            moved = copy.deepcopy(self).to(features.device)
            copies[place] = moved.double() if features.dtype == torch.float64 else moved
        return copies[place]


_COPIES: weakref.WeakKeyDictionary[Chain, dict[tuple[torch.device, torch.dtype], Chain]]
_COPIES = weakref.WeakKeyDictionary()
