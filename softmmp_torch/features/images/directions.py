"""Eight-direction gradient features (e-grg) of normalised images."""

import math

import torch
from torch import Tensor
from torch.nn import functional


def direction_features(planes: Tensor, grid: int) -> Tensor:
    """Map `[images, side, side]` to `[images, 8 * grid * grid]`, ordered direction, row, column."""
    side = planes.shape[-1]
    blur = _gaussian_sampler(side, grid).to(planes).T
    sampled = _split_by_direction(*_sobel(planes))
    for _ in "columns", "rows":  # Each product samples the last axis and moves it to the front.
        sampled = blur @ sampled.view(-1, side).T
    sampled = sampled.view(grid * grid, 8, planes.shape[0])
    sampled[:, 1::2] *= math.sqrt(2)
    return sampled.permute(2, 1, 0).flatten(1).sqrt_()


def _sobel(planes: Tensor) -> tuple[Tensor, Tensor]:
    padded = functional.pad(planes, (1, 1, 1, 1))
    across = padded[:, :, 2:] - padded[:, :, :-2]
    down = padded[:, 2:] - padded[:, :-2]
    gx = (across[:, :-2] + across[:, 2:]).add_(across[:, 1:-1], alpha=2)
    gy = (down[:, :, :-2] + down[:, :, 2:]).add_(down[:, :, 1:-1], alpha=2)
    return gx, gy


def _split_by_direction(gx: Tensor, gy: Tensor) -> Tensor:
    """Share each gradient between the two nearest of eight directions, 45 degrees apart.

    With a the larger of |gx| and |gy| and b the smaller, the axis gets a - b and the diagonal b
    (its factor of √2 is cheaper after sampling). Each expression below is negative outside its own
    direction's quadrant, so one `relu` does the work of all the case distinctions.

    It overwrites its inputs: with temporaries, malloc returns each batch's memory to the system,
    and the page faults halve the features' speed.
    """
    if torch.compiler.is_compiling():  # A graph manages its own memory.
        turns = (gx, gy), (gy, -gx), (-gx, -gy), (-gy, gx)
        return torch.stack([part for x, y in turns for part in (x - y.abs(), x.minimum(y))]).relu()
    out = gx.new_empty(8, *gx.shape)
    for axis, diagonal in out.unflatten(0, (4, 2)):
        torch.sub(gx, torch.abs(gy, out=axis), out=axis)
        torch.minimum(gx, gy, out=diagonal)
        gx, gy = gy, gx.neg_()  # A quarter turn brings the next two directions here.
    return out.relu_()


def _gaussian_sampler(side: int, grid: int) -> Tensor:
    """`[side, grid]` weights that blur just enough for sampling at the grid's step."""
    step = side / grid
    sigma = math.sqrt(2) * step / math.pi
    offsets = (torch.arange(side) + 0.5)[:, None] - (torch.arange(grid) + 0.5) * step
    return torch.exp(-0.5 * (offsets / sigma) ** 2) / (sigma * math.sqrt(2 * math.pi))
