"""Images of more than 8 bits, and the one scale on which a model brings them all to 8."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from softmmp_torch.features.encoder import as_numpy

FULL_RANGE = 0.0, 65535.0


class Levels(np.ndarray):
    """The grey levels `[height, width]` of a 16-bit or float picture, as they were stored.

    The type tells a dark one from an array of values from 0 to 255.
    """


def has_levels(image: Any) -> bool:
    """Tell whether an image is a picture of more than 8 bits, or was read from one."""
    if isinstance(image, Image.Image):
        return image.mode.startswith(("I", "F"))
    return isinstance(image, Levels)


def is_deep(image: Any) -> bool:
    """Tell whether an image `has_levels`, or is an array or a tensor of 16-bit values."""
    return has_levels(image) or str(getattr(image, "dtype", "")).endswith("uint16")


def find_range(images: Iterable[Any]) -> list[float] | None:
    """Find the lowest and the highest level in the deep images, if there are any.

    A level counts if two neighbouring pixels reach it, so that a dead or hot one has no say.
    """
    lows = []
    highs = []
    for image in filter(is_deep, images):
        levels = _as_floats(image).ravel()
        neighbours = np.roll(levels, 1)
        lows.append(np.maximum(levels, neighbours).min())
        highs.append(np.minimum(levels, neighbours).max())
    return [float(min(lows + highs)), float(max(lows + highs))] if lows else None


def in_eight_bits(image: Any, level_range: Sequence[float] | None = None) -> Any:
    """Bring a deep image to bytes, with `level_range` from black to white. Others stay as they are.

    Without a range, whole levels have all of 16 bits, and fractional ones are any array of floats.
    """
    if not (is_deep(image) if level_range else has_levels(image)):
        return image
    levels = _as_floats(image)
    if level_range is None and (levels % 1).any():
        return levels
    low, high = level_range or FULL_RANGE
    shares = (levels - low) / ((high - low) or 1)
    return np.rint(255 * shares.clip(0, 1)).astype(np.uint8)


def _as_floats(image: Any) -> np.ndarray:
    levels = np.asarray(as_numpy(image), np.float32)
    if not np.isfinite(levels).all():
        raise ValueError("Some pixels are not finite numbers.")
    return levels
