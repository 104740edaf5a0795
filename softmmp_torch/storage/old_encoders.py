"""The image encoders of earlier versions, which their models were trained behind."""

from functools import cached_property
from typing import Any

from softmmp_torch.features.images.pretrained import Backbone, PretrainedFeatures, load_network


class SquareCropFeatures(PretrainedFeatures):
    """Version 2 gave every backbone the middle square, whatever transform that asked for."""

    KIND = "pretrained of version 2"

    @cached_property
    def backbone_(self) -> Backbone:
        return Backbone(load_network(self.backbone, self.size), self.size)


OLD_ENCODERS: dict[str, Any] = {SquareCropFeatures.KIND: SquareCropFeatures}


def encoder_5_to_6(encoder: dict[str, Any]) -> dict[str, Any]:
    """Restate the plain data of an encoder of format version 5 as version 6 holds it."""
    return encoder
