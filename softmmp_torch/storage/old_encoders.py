"""The image encoders of earlier versions, which their models were trained behind."""

from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from softmmp_torch.features.images.levels import has_levels
from softmmp_torch.features.images.pretrained import (
    Backbone,
    PretrainedFeatures,
    as_picture,
    load_network,
)


class StretchingFeatures(PretrainedFeatures):
    """Up to version 5, each picture of more than 8 bits was stretched to its own range."""

    KIND = "pretrained of version 5"

    def picture(self, image: Any) -> Image.Image:
        if has_levels(image):
            levels = np.asarray(image, np.float32)
            stretched = 255 * (levels - levels.min()) / max(np.ptp(levels), 1e-30)
            image = stretched.astype(np.uint8)
        return as_picture(image)


class SquareCropFeatures(StretchingFeatures):
    """Version 2 gave every backbone the middle square, whatever transform that asked for."""

    KIND = "pretrained of version 2"

    @cached_property
    def backbone_(self) -> Backbone:
        return Backbone(load_network(self.backbone, self.size), self.size)


OLD_ENCODERS: dict[str, Any] = {
    kind.KIND: kind for kind in (StretchingFeatures, SquareCropFeatures)
}


def encoder_5_to_6(encoder: dict[str, Any]) -> dict[str, Any]:
    """Restate the plain data of an encoder of format version 5 as version 6 holds it."""
    if encoder["kind"] == PretrainedFeatures.KIND:
        encoder = encoder | {"kind": StretchingFeatures.KIND}
    return encoder | {"level_range": None} if encoder["kind"] in OLD_ENCODERS else encoder
