"""`PretrainedFeatures`: photographs through a frozen backbone, from timm or from the user."""

import json
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from PIL import Image, ImageOps
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn
from torch.nn import functional

from softmmp_torch.checks import check_number, first_line, require
from softmmp_torch.devices import default_torch_state, exact_convolutions
from softmmp_torch.features.cache import EmbeddingCache, weights_digest
from softmmp_torch.features.encoder import Encoder, Graph, NeedsOwnCode, as_numpy
from softmmp_torch.features.images.gradient import are_images, refuse_lone_image
from softmmp_torch.features.images.levels import find_range, in_eight_bits
from softmmp_torch.nn.tiling import slices
from softmmp_torch.own_code import deep_copy

IMAGENET = {
    "input_size": (3, 224, 224),
    "crop_pct": 0.875,
    "interpolation": "bilinear",
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
}
"""The usual preprocessing, in the terms of timm's `pretrained_cfg`."""
MAX_ASPECT = 64
"""A longer picture loses its ends first, or resizing it by its shorter side could fill the
memory."""
INSTALL = 'pip install ".[pretrained]"'


class PretrainedFeatures(Encoder):
    """The embeddings of colour images, scaled to length 1.

    Images are PIL images, or arrays or tensors with their channels first or last, of any sizes.
    They run from 0 to 255, or from 0 to 1 if they are floats. Grey ones will do too. Images of
    16 bits share one scale, from the lowest to the highest level that `fit` has seen.

    Args:
        backbone: The name of one of timm's models, or any `nn.Module` from
            `[images, 3, height, width]` to embeddings. A module gets timm's transform for its
            `pretrained_cfg`, or else ImageNet's.
        size: The side that the images are brought to. None takes the backbone's own.
        batch_size: The images held at a time.
        cache: A folder that keeps the embeddings, so that no later fit computes them again.
        device: "auto", "cpu" or "cuda[:N]". In a classifier, that one's device counts.
    """

    KIND = "pretrained"

    level_range_: list[float] | None = None
    """The levels that become black and white, if training had images of more than 8 bits."""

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
    def in_colour(self) -> bool:
        return True

    @property
    def users_code(self) -> Any:
        return None if isinstance(self.backbone, str) else self.backbone

    @property
    def shared_units(self) -> bool:
        return True

    def fit(self, X: Any, y: Any = None) -> Self:
        self.__dict__.pop("backbone_", None)
        images = (X[i] for i in range(len(X))) if are_images(X) else ()
        self.level_range_ = find_range(images)
        return self

    def picture(self, image: Any) -> Image.Image:
        """Return one image in 8-bit colour, as the backbone's transform takes it."""
        return as_picture(in_eight_bits(image, self.level_range_))

    @cached_property
    def backbone_(self) -> "Backbone":
        check_number("size", self.size, integer=True, min=8, max=2048, allow=[None])
        network = load_network(self.backbone, self.size)
        is_of_timm = bool(getattr(network, "pretrained_cfg", None))
        return (TimmBackbone if is_of_timm else Backbone)(network, self.size)

    @default_torch_state()
    def expand(
        self, X: Any, copies: int, generator: torch.Generator, device: torch.device
    ) -> Tensor:
        check_number("batch_size", self.batch_size, integer=True, min=1)
        if not are_images(X):
            raise ValueError(
                f"This model was trained on images, but was given the shape {list(np.shape(X))}."
            )
        refuse_lone_image(X)
        backbone = self.backbone_.to(device)
        console = Console(stderr=True)
        cache = EmbeddingCache(self.cache, backbone.digest)
        batches = slices(len(X), self.batch_size)

        @torch.no_grad()
        def network(crops: list[Tensor]) -> np.ndarray:
            return backbone(torch.stack(crops).to(device)).cpu().numpy()

        embeddings = []
        hidden = not console.is_terminal or len(batches) <= 3
        for rows in track(
            batches, "Embedding the images", console=console, transient=True, disable=hidden
        ):
            crops = [backbone.crop(self.picture(X[i])) for i in range(len(X))[rows]]
            embeddings.append(
                cache.embed(crops, [crop.numpy().tobytes() for crop in crops], network)
            )
        return torch.cat(embeddings).to(device)[None]

    def graph(self) -> Graph:
        backbone = self.backbone_.cpu()

        def sample(features: Tensor) -> tuple[Tensor, Tensor]:
            noise = torch.rand(
                min(8, len(features)), 3, 6, 6, generator=torch.Generator().manual_seed(0)
            )
            images = list((255 * functional.interpolate(noise, 96, mode="bilinear")).byte())
            crops = torch.stack([backbone.crop(as_picture(image)) for image in images])
            return crops, self.encode(images, torch.device("cpu"))

        levels = {"level_range": self.level_range_} if self.level_range_ else {}
        return Graph(backbone, backbone.preprocessing | levels, sample)

    def plain_parameters(self) -> dict[str, Any]:
        """A file holds no module, and no path of the machine that wrote it."""
        name = self.backbone if isinstance(self.backbone, str) else None
        return super().plain_parameters() | {"backbone": name, "cache": None}

    def to_plain(self) -> dict[str, Any]:
        fitted = {"digest": self.backbone_.digest, "level_range": self.level_range_}
        return super().to_plain() | fitted

    def restore(self, plain: dict[str, Any], own: Any = None) -> Self:
        self.cache = None
        self.level_range_ = plain["level_range"]
        self.backbone = self.backbone if own is None else own
        if isinstance(own, PretrainedFeatures):
            self.backbone = own.backbone
        if self.backbone is None:
            raise NeedsOwnCode(
                "This model was trained on a backbone of your own, which a file cannot hold. "
                "In Python, pass it: load(path, features=backbone)."
            )
        if self.backbone_.digest != plain["digest"]:
            name = plain["parameters"]["backbone"] or "its backbone"
            raise ValueError(
                f"The weights found for {name} are not those that this model was trained on."
            )
        return super().restore(plain)


def as_picture(image: Any) -> Image.Image:
    if isinstance(image, Image.Image):
        return image.convert("RGB")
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


class Backbone(nn.Module):
    """From crops `[images, 3, height, width]`, between 0 and 1, to embeddings of length 1."""

    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, size: int | None) -> None:
        super().__init__()
        given = getattr(network, "pretrained_cfg", None) or {}
        own: dict[str, Any] = IMAGENET | {
            k: v for k, v in given.items() if k in (*IMAGENET, "crop_mode")
        }
        if size:
            own["input_size"] = 3, size, size
        self.preprocessing = self._prepare(own)
        self.network = network.float().requires_grad_(False).to(memory_format=torch.channels_last)
        for name in "mean", "std":
            self.register_buffer(name, torch.tensor(own[name]).view(3, 1, 1))
        self.eval()

        self.digest = weights_digest(self, json.dumps(self.preprocessing))

    def _prepare(self, config: dict[str, Any]) -> dict[str, Any]:
        """Set up the cropping for timm's data config, and describe it for the users of a graph."""
        width = config["input_size"][2]
        resize = int(width / config["crop_pct"])
        return {"resize": resize, "crop": width, "interpolation": config["interpolation"]}

    def crop(self, picture: Image.Image) -> Tensor:
        """Bring the shorter side to `resize`, and cut the middle out."""
        side = self.preprocessing["crop"]
        shorter = min(picture.size)
        reach = shorter * side / self.preprocessing["resize"]
        left, top = ((length - reach) / 2 for length in picture.size)
        method = Image.Resampling[self.preprocessing["interpolation"].upper()]
        square = picture.resize((side, side), method, box=(left, top, left + reach, top + reach))
        return torch.from_numpy(np.array(square)).permute(2, 0, 1).float() / 255

    def forward(self, input: Tensor) -> Tensor:
        embeddings = run_backbone(self.network, (input - self.mean) / self.std)
        return functional.normalize(embeddings, dim=1)


def run_backbone(network: nn.Module, batch: Tensor) -> Tensor:
    """The embeddings `[samples, features]`. A feature map, or a row of tokens, gives its mean."""
    try:
        with exact_convolutions(batch):
            embeddings = network(batch)
    except RuntimeError as error:
        shape = list(batch.shape)
        raise ValueError(f"The backbone failed on a batch {shape}: {first_line(error)}") from error
    if not isinstance(embeddings, Tensor):
        raise ValueError(
            f"The backbone must return a tensor, but returns a {type(embeddings).__name__}."
        )
    if embeddings.ndim > 2:
        return embeddings.mean((2, 3) if embeddings.ndim == 4 else 1)
    return embeddings


class TimmBackbone(Backbone):
    """A network with a `pretrained_cfg`, behind timm's own transform for it."""

    def crop(self, picture: Image.Image) -> Tensor:
        longest = MAX_ASPECT * min(picture.size)
        if max(picture.size) > longest:
            picture = ImageOps.fit(
                picture, (min(picture.width, longest), min(picture.height, longest))
            )
        return self.transform(picture) / 255

    def _prepare(self, config: dict[str, Any]) -> dict[str, Any]:
        timm = require("timm", "A backbone with a pretrained_cfg", INSTALL)
        self.transform = timm.data.create_transform(**config, normalize=False)
        steps = super()._prepare(config) | {"crop_mode": config.get("crop_mode") or "center"}
        _, height, width = config["input_size"]
        if height != width:
            steps["resize"] = [int(side / config["crop_pct"]) for side in (height, width)]
            steps["crop"] = [height, width]
        return steps


def load_network(backbone: str | nn.Module, size: int | None) -> nn.Module:
    """A copy of the user's module, or timm's model of this name with its weights."""
    if isinstance(backbone, nn.Module):
        return deep_copy(backbone)
    timm = require("timm", "A pretrained backbone", INSTALL)
    # A name may come from a model file. So it must be one that timm lists, never a source to fetch
    # from.
    name = str(backbone).removeprefix("timm/")
    if ":" in name or not timm.is_model(name):
        raise ValueError(
            f"timm has no model called {backbone!r}. timm.list_pretrained() gives the names."
        )
    try:
        # A transformer has a position for each patch, so it must be built for the size.
        sized = (
            {"img_size": size} if size and timm.get_pretrained_cfg(name).fixed_input_size else {}
        )
        return timm.create_model(name, pretrained=True, num_classes=0, **sized)
    except Exception as error:  # The hub's client has errors of many kinds.
        raise ValueError(
            f"Cannot get the weights of {name} from Hugging Face or its cache: {first_line(error)}"
        ) from None
