"""A frozen network with its own preprocessing, from timm or from the user."""

import copy
import json
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.nn import functional

from softmmp_torch.checks import first_line, require
from softmmp_torch.devices import exact_convolutions
from softmmp_torch.features.cache import weights_digest

IMAGENET = {
    "input_size": (3, 224, 224),
    "crop_pct": 0.875,
    "interpolation": "bilinear",
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
}
"""The usual preprocessing, in the terms of timm's `pretrained_cfg`."""
MAX_ASPECT = 64
"""A longer picture loses its ends first, or resizing it by its shorter side could fill the memory."""
INSTALL = 'pip install ".[pretrained]"'


class Backbone(nn.Module):
    """From crops `[images, 3, height, width]`, between 0 and 1, to embeddings of length 1.

    A network with a `pretrained_cfg` gets timm's own transform, unless it is to have a `square_crop`.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, size: int | None, square_crop: bool = False) -> None:
        super().__init__()
        given = getattr(network, "pretrained_cfg", None) or {}
        own: dict[str, Any] = IMAGENET | {k: v for k, v in given.items() if k in (*IMAGENET, "crop_mode")}
        if size:
            own["input_size"] = 3, size, size
        self.transform, (_, height, width) = None, own["input_size"]
        self.preprocessing: dict[str, Any] = {
            "resize": int(width / own["crop_pct"]),
            "crop": width,
            "interpolation": own["interpolation"],
        }
        if given and not square_crop:
            timm = require("timm", "A backbone with a pretrained_cfg", INSTALL)
            self.transform = timm.data.create_transform(**own, normalize=False)
            self.preprocessing["crop_mode"] = own.get("crop_mode") or "center"
            if height != width:
                sides = [height, width]
                self.preprocessing |= {"resize": [int(s / own["crop_pct"]) for s in sides], "crop": sides}
        self.network = network.float().requires_grad_(False).to(memory_format=torch.channels_last)
        for name in "mean", "std":
            self.register_buffer(name, torch.tensor(own[name]).view(3, 1, 1))
        self.eval()

        self.digest = weights_digest(self, json.dumps(self.preprocessing))

    def crop(self, picture: Image.Image) -> Tensor:
        if self.transform is None:
            return self._middle_square(picture)
        if max(picture.size) > (longest := MAX_ASPECT * min(picture.size)):
            picture = ImageOps.fit(picture, (min(picture.width, longest), min(picture.height, longest)))
        return self.transform(picture) / 255

    def _middle_square(self, picture: Image.Image) -> Tensor:
        """Bring the shorter side to `resize`, and cut the middle out."""
        side, shorter = self.preprocessing["crop"], min(picture.size)
        reach = shorter * side / self.preprocessing["resize"]
        left, top = ((length - reach) / 2 for length in picture.size)
        method = Image.Resampling[self.preprocessing["interpolation"].upper()]
        square = picture.resize((side, side), method, box=(left, top, left + reach, top + reach))
        return torch.from_numpy(np.array(square)).permute(2, 0, 1).float() / 255

    def forward(self, input: Tensor) -> Tensor:
        with exact_convolutions(input):
            embeddings = self.network((input - self.mean) / self.std)
        if not isinstance(embeddings, Tensor):
            raise ValueError(f"The backbone must return a tensor, but returns a {type(embeddings).__name__}.")
        if embeddings.ndim > 2:  # A feature map `[images, channels, height, width]`, or a row of tokens.
            embeddings = embeddings.mean((2, 3) if embeddings.ndim == 4 else 1)
        return functional.normalize(embeddings, dim=1)


def load_backbone(backbone: str | nn.Module, size: int | None, square_crop: bool = False) -> Backbone:
    if isinstance(backbone, nn.Module):
        return Backbone(copy.deepcopy(backbone), size, square_crop)
    timm = require("timm", "A pretrained backbone", INSTALL)
    # A name may come from a model file. So it must be one that timm lists, never a source to fetch from.
    name = str(backbone).removeprefix("timm/")
    if ":" in name or not timm.is_model(name):
        raise ValueError(f"timm has no model called {backbone!r}. timm.list_pretrained() gives the names.")
    try:
        # A transformer has a position for each patch, so it must be built for the size.
        sized = {"img_size": size} if size and timm.get_pretrained_cfg(name).fixed_input_size else {}
        return Backbone(timm.create_model(name, pretrained=True, num_classes=0, **sized), size, square_crop)
    except Exception as error:  # The hub's client has errors of many kinds.
        raise ValueError(
            f"Cannot get the weights of {name} from Hugging Face or its cache: {first_line(error)}"
        ) from None
