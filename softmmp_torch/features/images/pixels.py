"""`RawPixels`: every pixel is a feature."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from softmmp_torch.features.encoder import Encoder, Graph, as_numpy, as_tensor
from softmmp_torch.features.images.gradient import are_images


class RawPixels(Encoder):
    """Each pixel as a feature: for images of one size whose position, scale or polarity matters.

    They may also come flattened.
    """

    KIND = "raw"

    shape_: list[int]

    def fit(self, X: Any, y: Any = None) -> Self:
        self.shape_ = list(np.shape(X[0]))
        return self

    def expand(
        self, X: Any, copies: int, generator: torch.Generator, device: torch.device
    ) -> Tensor:
        size = int(np.prod(self.shape_))
        if not are_images(X):
            X = np.asarray(as_numpy(X))
            if X.shape[1:] != (size,):
                raise ValueError(
                    f"This model takes images of {self.shape_}, but got the shape {list(X.shape)}."
                )
        elif getattr(X, "ndim", None) != 3 or list(X.shape[1:]) != self.shape_:
            X = np.stack([self._checked(X, i) for i in range(len(X))])
        pixels = as_tensor(X).reshape(1, -1, size)
        if not pixels.isfinite().all():
            raise ValueError("Some pixels are not finite numbers.")
        return pixels.to(device)

    def values_needed(self, X: Any, copies: int) -> int:
        return len(X) * int(np.prod(self.shape_))

    def graph(self) -> Graph:
        def sample(features: Tensor) -> tuple[Tensor, Tensor]:
            return features.view(-1, *self.shape_), features

        return Graph(nn.Flatten(), {"image_shape": self.shape_}, sample)

    def to_plain(self) -> dict[str, Any]:
        return super().to_plain() | {"shape": self.shape_}

    def restore(self, plain: dict[str, Any], own: Any = None) -> Self:
        self.shape_ = plain["shape"]
        return super().restore(plain)

    def _checked(self, images: Any, index: int) -> np.ndarray:
        image = np.asarray(as_numpy(images[index]))
        if list(image.shape) != self.shape_:
            name = images.paths[index] if hasattr(images, "paths") else "An image"
            raise ValueError(
                f"{name} has the size {list(image.shape)}, but raw pixels need {self.shape_}."
            )
        return image
