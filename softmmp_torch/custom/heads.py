"""The heads that a network of the user's own can be trained under."""

from typing import Any

from torch import Tensor, nn

from softmmp_torch.decisions.chain import Network
from softmmp_torch.ecoc.designs import make_code
from softmmp_torch.nn import ECOCHead, SoftMMPHead

HEADS = "softmmp", "ecoc", "linear"
HIDDEN_UNITS = 8
"""The hidden units of each ECOC bit. The user's network does most of the work."""


class LinearHead(nn.Linear):
    """A linear layer with cross-entropy, which is the baseline."""

    def loss(self, features: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self(features), labels)


class HeadNetwork(Network):
    """Scores the classes from embeddings `[samples, width]`, by the head of this `name`."""

    head: LinearHead | SoftMMPHead | ECOCHead

    def __init__(self, name: str, width: int, n_classes: int, seed: int = 0) -> None:
        super().__init__()
        self.name = name
        self.width = width
        self.n_classes = n_classes
        if name == "ecoc":
            code = make_code("random", n_classes, seed=seed)
            self.head = ECOCHead(width, code, HIDDEN_UNITS, learn_code=True)
        else:
            self.head = (LinearHead if name == "linear" else SoftMMPHead)(width, n_classes)

    def forward(self, z: Tensor) -> Tensor:
        return self.head(z)

    def multiply_adds(self) -> int:
        return sum(each.numel() for each in self.parameters() if each.ndim > 1)

    def settings(self) -> dict[str, Any]:
        return {"name": self.name, "width": self.width, "n_classes": self.n_classes}
