"""Cut a `[problems, samples]` job into tiles, so that a budget and not the data sets its memory."""

from collections.abc import Callable

import torch
from torch import Tensor

CPU_TILE = 2**22
"""Floats in a tile: few enough that the steps after a product find its result in the cache."""
ACCELERATOR_TILE = 2**27
"""Floats in a tile: enough that kernel launches do not matter."""
BLOCK_ROWS = 2048
"""The most samples that a chain answers at a time, on a CPU."""
PART_VALUES = 2**25
"""A statistic of the data that needs no more is taken from so many of its values."""


def tile_shape(samples: int, floats_per_sample: int, device: torch.device) -> tuple[int, int]:
    """How many problems and how many samples go into one tile."""
    budget = CPU_TILE if device.type == "cpu" else ACCELERATOR_TILE
    pieces = -(-samples // max(256, budget // floats_per_sample))
    width = max(1, -(-samples // max(1, pieces)))
    height = max(1, budget // (floats_per_sample * width))
    return max(1, height - height % 2), width  # Threads share a tile by problems, so best evenly.


def part_size(columns: int, values: int = PART_VALUES) -> int:
    """How many rows of so many columns make a part."""
    return max(1, values // columns)


def slices(stop: int, step: int, start: int = 0) -> list[slice]:
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]


def in_tiles(function: Callable[[Tensor], Tensor], x: Tensor, floats_per_sample: int) -> Tensor:
    """`function(x)`, where that works sample by sample. A traced graph takes any count of them
    whole."""
    if torch.compiler.is_compiling():
        return function(x)
    _, width = tile_shape(len(x), floats_per_sample, x.device)
    return torch.cat([function(part) for part in x.split(width)])
