"""`PretrainedFeatures`: photographs through a frozen backbone."""

from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn
from torch.nn import functional

from softmmp_torch.checks import check_number
from softmmp_torch.devices import default_torch_state
from softmmp_torch.features.cache import EmbeddingCache
from softmmp_torch.features.encoder import Encoder, Graph, as_numpy
from softmmp_torch.features.images.backbones import Backbone, load_backbone
from softmmp_torch.features.images.gradient import are_images, refuse_lone_image
from softmmp_torch.nn.tiling import slices


class PretrainedFeatures(Encoder):
    """The embeddings of colour images, scaled to length 1.

    Images are PIL images, or arrays or tensors with their channels first or last, of any sizes. They
    run from 0 to 255, or from 0 to 1 if they are floats. Grey ones will do too.

    Args:
        backbone: The name of one of timm's models, or any `nn.Module` from `[images, 3, height, width]`
            to embeddings. A module gets timm's transform for its `pretrained_cfg`, or else ImageNet's.
        size: The side that the images are brought to. None takes the backbone's own.
        batch_size: The images held at a time.
        cache: A folder that keeps the embeddings, so that no later fit computes them again.
        device: "auto", "cpu" or "cuda[:N]". In a classifier, that one's device counts.
    """

    KIND = "pretrained"
    in_colour = True
    square_crop = False
    """Set for a stored model that was trained on the middle square, whatever its backbone asked for."""

    def __init__(
        self,
        backbone: str | nn.Module = "vit_small_patch16_224.augreg_in21k_ft_in1k",
        size: int | None = None,
        batch_size: int = 32,
        cache: str | None = None,
        device: str = "auto",
    ) -> None:
        self.backbone = backbone
        self.size = size
        self.batch_size = batch_size
        self.cache = cache
        self.device = device

    @property
    def shared_units(self) -> bool:
        return True

    def fit(self, X: Any, y: Any = None) -> Self:
        self.__dict__.pop("backbone_", None)
        return self

    @cached_property
    def backbone_(self) -> Backbone:
        check_number("size", self.size, integer=True, min=8, max=2048, allow=[None])
        return load_backbone(self.backbone, self.size, self.square_crop)

    @default_torch_state()
    def expand(self, X: Any, copies: int, generator: torch.Generator, device: torch.device) -> Tensor:
        check_number("batch_size", self.batch_size, integer=True, min=1)
        if not are_images(X):
            raise ValueError(
                f"This model was trained on images, but was given the shape {list(np.shape(X))}."
            )
        refuse_lone_image(X)
        backbone, console = self.backbone_.to(device), Console(stderr=True)
        cache, batches = EmbeddingCache(self.cache, backbone.digest), slices(len(X), self.batch_size)

        @torch.no_grad()
        def network(crops: list[Tensor]) -> np.ndarray:
            return backbone(torch.stack(crops).to(device)).cpu().numpy()

        embeddings, hidden = [], not console.is_terminal or len(batches) <= 3
        for rows in track(batches, "Embedding the images", console=console, transient=True, disable=hidden):
            crops = [backbone.crop(as_picture(X[i])) for i in range(len(X))[rows]]
            embeddings.append(cache.embed(crops, [crop.numpy().tobytes() for crop in crops], network))
        return torch.cat(embeddings).to(device)[None]

    def graph(self) -> Graph:
        backbone = self.backbone_.cpu()

        def sample(features: Tensor) -> tuple[Tensor, Tensor]:
            noise = torch.rand(min(8, len(features)), 3, 6, 6, generator=torch.Generator().manual_seed(0))
            images = list((255 * functional.interpolate(noise, 96, mode="bilinear")).byte())
            crops = torch.stack([backbone.crop(as_picture(image)) for image in images])
            return crops, self.encode(images, torch.device("cpu"))

        return Graph(backbone, backbone.preprocessing, sample)

    def plain_parameters(self) -> dict[str, Any]:
        """A file holds no module, and no path of the machine that wrote it."""
        name = self.backbone if isinstance(self.backbone, str) else None
        return super().plain_parameters() | {"backbone": name, "cache": None}

    def to_plain(self) -> dict[str, Any]:
        return super().to_plain() | {"digest": self.backbone_.digest, "square_crop": self.square_crop}

    def restore(self, plain: dict[str, Any], own: Any = None) -> Self:
        self.cache, self.backbone = None, getattr(own, "backbone", own) or self.backbone
        self.square_crop = plain["square_crop"]
        if self.backbone is None:
            raise ValueError(
                "This model was trained on a backbone of your own, which a file cannot hold. "
                "In Python, pass it: load(path, features=backbone)."
            )
        if self.backbone_.digest != plain["digest"]:
            name = plain["parameters"]["backbone"] or "its backbone"
            raise ValueError(f"The weights found for {name} are not those that this model was trained on.")
        return super().restore(plain)


def in_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip 16-bit and float levels, and leave the picture white."""
    if not image.mode.startswith(("I", "F")):
        return image
    levels = np.asarray(image, dtype=np.float32)
    return Image.fromarray((255 * (levels - levels.min()) / max(np.ptp(levels), 1e-30)).astype(np.uint8))


def as_picture(image: Any) -> Image.Image:
    if isinstance(image, Image.Image):
        return in_eight_bits(image).convert("RGB")
    pixels = np.asarray(as_numpy(image))
    if pixels.ndim == 3 and pixels.shape[2] not in (1, 3, 4):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    has_channels = pixels.size and pixels.shape[2:] in ((), (3,), (4,))
    if not (has_channels and 0 <= pixels.min() <= pixels.max() <= 255):
        raise ValueError(
            f"Each image must have 1, 3 or 4 channels, and values from 0 to 255; "
            f"one has the shape {list(pixels.shape)}."
        )
    if pixels.dtype != np.uint8:
        scale = 255 if pixels.dtype.kind in "fb" and pixels.max() <= 1 else 1
        pixels = np.rint(pixels * scale).astype(np.uint8)
    return Image.fromarray(pixels).convert("RGB")
