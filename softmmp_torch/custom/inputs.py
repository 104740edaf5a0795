"""Encoders that bring images and tensors to the user's module with their shape intact.

Like every encoder, they give one flat row for each sample. `shape_` restores its axes.
"""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from softmmp_torch.features.encoder import Encoder, as_numpy
from softmmp_torch.features.images.gradient import are_images
from softmmp_torch.features.images.levels import find_range, in_eight_bits
from softmmp_torch.features.own import FrozenModule


class GivenTensors(FrozenModule):
    """Takes tensors as they are, and later image files as a frozen backbone does."""

    KIND = "tensors"

    are_indices_: bool
    """Whether the tensors hold whole numbers, as an `nn.Embedding` needs them."""

    def __init__(self, transformer: Any = None, columns: None = None) -> None:
        super().__init__(nn.Flatten())

    def fit(self, X: Any, y: Any = None) -> Self:
        super().fit(X)
        self.are_indices_ = X[0].dtype in (torch.int32, torch.int64)
        return self

    @property
    def name(self) -> str:
        return "The module"

    def to_plain(self) -> dict[str, Any]:
        return super().to_plain() | {"are_indices": self.are_indices_}

    def restore(self, plain: dict[str, Any], own: Any = None) -> Self:
        self.are_indices_ = plain["are_indices"]
        return super().restore(plain)


class Pictures(Encoder):
    """Turns images of one size into `[channels, height, width]`, with white at 1.

    There is one channel if all the training images are grey.
    """

    KIND = "pictures"

    shape_: list[int]
    level_range_: list[float] | None
    """The black and the white of images with more than 8 bits."""
    white_: float
    """The value that becomes 1: for bytes 255, and else the largest in the training images."""

    def fit(self, X: Any, y: Any = None) -> Self:
        self.level_range_ = find_range(X)
        images = [self._channels_first(image) for image in X]
        is_grey = all((image == image[0]).all() for image in images)
        channels = 1 if is_grey else max(map(len, images))
        self.shape_ = [channels, *images[0].shape[1:]]
        are_bytes = all(image.dtype == np.uint8 for image in images)
        largest = max(float(np.abs(image).max()) for image in images)
        self.white_ = 255.0 if are_bytes else largest or 1.0
        return self

    def expand(
        self, X: Any, copies: int, generator: torch.Generator, device: torch.device
    ) -> Tensor:
        if not are_images(X):
            raise ValueError("This model was trained on images, but was given rows of features.")
        pixels = torch.from_numpy(np.stack([self._like_training(image) for image in X]))
        if not pixels.isfinite().all():
            raise ValueError("Some pixels are not finite numbers.")
        return pixels.flatten(1).div_(self.white_)[None].to(device)

    def values_needed(self, X: Any, copies: int) -> int:
        return len(X) * int(np.prod(self.shape_))

    @property
    def in_colour(self) -> bool:
        return True

    def to_plain(self) -> dict[str, Any]:
        scale = {"level_range": self.level_range_, "white": self.white_}
        return super().to_plain() | scale | {"shape": self.shape_}

    def restore(self, plain: dict[str, Any], own: Any = None) -> Self:
        self.shape_ = plain["shape"]
        self.level_range_ = plain["level_range"]
        self.white_ = plain["white"]
        return super().restore(plain)

    def _channels_first(self, image: Any) -> np.ndarray:
        pixels = np.asarray(as_numpy(in_eight_bits(image, self.level_range_)))
        if pixels.ndim == 2:
            return pixels[None]
        return pixels.transpose(2, 0, 1) if pixels.shape[2] in (1, 3, 4) else pixels

    def _like_training(self, image: Any) -> np.ndarray:
        pixels = self._channels_first(image).astype(np.float32)
        if self.shape_[0] == 1:
            pixels = pixels[:3].mean(0, keepdims=True)
        elif len(pixels) == 1:
            pixels = pixels.repeat(self.shape_[0], 0)
        if list(pixels.shape) != self.shape_:
            raise ValueError(
                f"The module takes images of one size, {self.shape_}, "
                f"but one has {list(pixels.shape)}. Resize them first."
            )
        return pixels
