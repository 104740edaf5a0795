"""The trained module as a model's encoder: from raw input to embeddings.

The model file holds how the input is prepared. The module itself is code, so it lies beside it.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from softmmp_torch.custom.inputs import GivenTensors, Pictures
from softmmp_torch.features.cache import weights_digest
from softmmp_torch.features.encoder import Encoder, Graph
from softmmp_torch.features.images.gradient import are_images
from softmmp_torch.features.images.pretrained import run_backbone
from softmmp_torch.features.layout import Layout
from softmmp_torch.features.own import BATCH_SIZE, WrappedTransformer
from softmmp_torch.features.tables.encoder import TableEncoder
from softmmp_torch.maps.scaling import Scaling
from softmmp_torch.own_code import blaming, deep_copy

INPUTS: dict[str, Any] = {kind.KIND: kind for kind in (TableEncoder, Pictures, GivenTensors)}


def embed(module: nn.Module, batch: Tensor) -> Tensor:
    """Return the module's embeddings `[samples, width]` of a batch."""
    with blaming(f"The module failed on a batch {list(batch.shape)}"):
        embeddings = run_backbone(module, batch.clone())  # It may work in place.
    if embeddings.ndim != 2 or len(embeddings) != len(batch):
        raise ValueError(
            "The module must give embeddings [samples, width], "
            f"but maps {list(batch.shape)} to {list(embeddings.shape)}."
        )
    return embeddings.float()


class TrainedModule(WrappedTransformer):
    """Runs the user's trained module on what the encoder `inputs_` makes of the raw input."""

    KIND = "trained"

    inputs_: Encoder
    scaling_: Scaling | None = None
    """For a table, what fills the missing values and encodes the columns of many categories."""
    scales_: Tensor
    """For a table, one over the deviation of each scaled column."""

    @property
    def layout_(self) -> Layout | None:
        return self.inputs_.layout_

    @layout_.setter
    def layout_(self, layout: Layout | None) -> None:
        self.inputs_.layout_ = layout

    @property
    def shape_(self) -> list[int]:
        """The shape of one image, or an empty list for rows."""
        return getattr(self.inputs_, "shape_", [])

    @property
    def in_colour(self) -> bool:
        return self.inputs_.in_colour

    def as_batch(self, features: Tensor) -> Tensor:
        """Turn the features `[samples, columns]` of `inputs_` into the module's argument."""
        if self.scaling_ is not None:
            scaled = self.scaling_.to(features.device).in_blocks(features)
            return scaled * self.scales_.to(features.device)
        batch = features.unflatten(1, self.shape_) if self.shape_ else features
        return batch.round().long() if getattr(self.inputs_, "are_indices_", False) else batch

    @torch.no_grad()
    def embeddings(self, features: Tensor) -> Tensor:
        """Return the embeddings for the features `[samples, columns]` of `inputs_`."""
        module = self.transformer.to(features.device)
        batches = map(self.as_batch, features.split(BATCH_SIZE))
        return torch.cat([embed(module, batch) for batch in batches])

    def expand(
        self, X: Any, copies: int, generator: torch.Generator, device: torch.device
    ) -> Tensor:
        return torch.cat(list(self.encode_slices(X, BATCH_SIZE, device)))[None]

    def encode_slices(self, X: Any, step: int, device: torch.device) -> Iterator[Tensor]:
        if self.scaling_ is not None and are_images(X):
            raise ValueError("This model was trained on rows of features, but was given images.")
        for features in self.inputs_.encode_slices(X, step, device):
            embeddings = self.embeddings(features)
            if not embeddings.isfinite().all():
                raise ValueError("The module gives embeddings that are not finite on this data.")
            yield embeddings

    def row_keys(self, X: Any) -> np.ndarray:
        return self.inputs_.row_keys(X)

    def in_date_order(self, X: Any) -> bool:
        return self.inputs_.in_date_order(X)

    def remarks(self, X: Any) -> Counter[tuple[str, str]]:
        return self.inputs_.remarks(X)

    def graph(self) -> Graph:
        raise ValueError("A model with a network of your own cannot be exported.")

    def to_plain(self) -> dict[str, Any]:
        plain = super().to_plain() | {"digest": weights_digest(self.transformer)}
        plain["inputs"] = self.inputs_.to_plain()
        if self.scaling_ is not None:
            plain |= {"scaling": dict(self.scaling_.state_dict()), "scales": self.scales_}
        return plain

    def restore(self, plain: dict[str, Any], own: Any = None) -> Self:
        if weights_digest(self.transformer) != plain["digest"]:
            raise ValueError(f"This {self.name} has other weights than the model was trained to.")
        self.transformer = deep_copy(self.transformer).eval()
        inputs = plain["inputs"]
        self.inputs_ = INPUTS[inputs["kind"]](**inputs["parameters"]).restore(inputs)
        if "scaling" in plain:
            self.scaling_ = Scaling.from_state_dict(plain["scaling"])
            self.scales_ = plain["scales"]
        return super().restore(plain)
