"""Moment normalisation: resample each image so that its ink has a standard place and size.

A transform here is `[images, 2, 3]`. It takes a point (u, v, 1) of the standard plane to the point
(x, y) of the image that is shown there. Both run from -1 to 1, as in `grid_sample`.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

PLANE = 32
"""The side of the standard plane, in pixels."""
MAX_SIDE = 64
"""Larger images are cropped and averaged down, because bilinear sampling would skip their
pixels."""


def extract_ink(images: Tensor) -> Tensor:
    """Map `[images, height, width]` in any units and polarity to paper 0 and strongest ink 1."""
    edges = images[:, 0], images[:, -1], images[:, :, 0], images[:, 1:, -1]
    border = torch.cat(edges, dim=1)  # An odd count, so inverting the image inverts the median.
    darkest = images.flatten(1).amin(1)
    lightest = images.flatten(1).amax(1)
    paper = _medians(border)
    grain = _medians((border - paper[:, None]).abs())

    dark_ink = paper > (darkest + lightest) / 2
    contrast = torch.where(dark_ink, paper - darkest, lightest - paper)
    # Over a wide margin even faint grain would outweigh the ink in the moments.
    cut = torch.minimum(5 * grain, contrast / 4)
    sign = torch.where(dark_ink, -1.0, 1.0)
    gain = torch.where(contrast > 0, sign / (contrast - cut), 0.0)
    return (images - (paper + sign * cut)[:, None, None]).mul_(gain[:, None, None]).relu_()


def _medians(rows: Tensor) -> Tensor:
    """`median` also returns indices, for which a GPU has no deterministic kernel."""
    return rows.topk((rows.shape[1] + 1) // 2, largest=False, sorted=False).values.amax(1)


def shrink(ink: Tensor) -> Tensor:
    """Crop one `[height, width]` image around its ink and scale it down to `MAX_SIDE`."""
    crop = ink[_extent(ink.sum(1)), _extent(ink.sum(0))]
    scale = min(1.0, MAX_SIDE / max(crop.shape))
    size = [max(1, round(side * scale)) for side in crop.shape]
    small = functional.interpolate(crop[None, None], size, mode="bilinear", antialias=True)
    return small[0, 0]


def _extent(profile: Tensor) -> slice:
    """The span of a profile that holds all its ink but stray specks, with a little room."""
    mass = profile.cumsum(0)
    first, last = torch.searchsorted(mass, mass[-1] * mass.new_tensor([0.005, 0.995])).tolist()
    room = (last - first) // 8 + 1
    return slice(max(0, first - room), last + room + 1)


def looks_like_a_photograph(image: Tensor) -> bool:
    """Paper, even in uneven light, leaves most of an image nearly flat. A scene does not."""
    if min(image.shape) < 24:
        return False
    small = functional.adaptive_avg_pool2d(image[None], 24)[0]
    steps = torch.maximum(small.diff(dim=0)[:, 1:].abs(), small.diff(dim=1)[1:].abs())
    return bool(steps.flatten().quantile(0.3) > 0.012 * (small.max() - small.min()))


def moment_transform(ink: Tensor, deslant: bool) -> Tensor:
    """Centre on the centroid, remove the slant and span four standard deviations each way."""
    _, height, width = ink.shape
    x = _centres(width, ink) * width / 2
    y = _centres(height, ink) * height / 2
    moments = _powers(y).T @ (ink @ _powers(x))  # [images, power of y, power of x]
    moments = moments / moments[:, :1, :1].clamp(min=1e-12)
    centre_x = moments[:, 0, 1]
    centre_y = moments[:, 1, 0]
    # A pixel is a unit square, not a point: its own variance keeps a thin stroke from collapsing.
    var_x = moments[:, 0, 2] - centre_x**2 + 1 / 12
    var_y = moments[:, 2, 0] - centre_y**2 + 1 / 12
    covariance = moments[:, 1, 1] - centre_x * centre_y
    slant = covariance / var_y if deslant else torch.zeros_like(var_y)

    reach = 2 * torch.stack([var_x - slant * covariance, var_y]).clamp(min=1 / 12).sqrt()
    # The longer side fills the plane. A narrow shape widens, but stays narrower than a round one.
    filled = torch.sin(math.pi / 2 * reach / reach.amax(0)).sqrt()
    reach_x, reach_y = reach / filled
    row_x = torch.stack([reach_x, slant * reach_y, centre_x], dim=1) * 2 / width
    row_y = torch.stack([torch.zeros_like(reach_y), reach_y, centre_y], dim=1) * 2 / height
    return torch.stack([row_x, row_y], dim=1)


def resample(ink: Tensor, transform: Tensor, warp: Tensor | None = None) -> Tensor:
    """Draw `[images, height, width]` on the plane, its points moved by `warp` if given."""
    v, u = torch.meshgrid(_centres(PLANE, ink), _centres(PLANE, ink), indexing="ij")
    points = transform @ torch.stack([u, v, torch.ones_like(u)]).flatten(1)
    if warp is not None:
        points = points.baddbmm_(transform[:, :, :2], warp.flatten(2))
    grid = points.mT.contiguous().unflatten(1, (PLANE, PLANE))
    return functional.grid_sample(ink[:, None], grid, align_corners=False)[:, 0]


def random_warp(ink: Tensor, strength: float, generator: torch.Generator) -> Tensor:
    """A smooth displacement `[images, 2, PLANE, PLANE]`, like the wobble of a hand.

    It blends random moves of a 4 x 4 lattice and adds a small turn. It acts after normalisation,
    which would undo most of a distortion made before.
    """
    noise = torch.randn(len(ink), 33, generator=generator).to(ink) * strength
    moves = noise[:, :32].reshape(-1, 2, 4, 4)
    turn = noise[:, 32, None, None, None]
    centres = _centres(PLANE, ink)
    blend = torch.exp(-2 * (centres[:, None] - torch.linspace(-1, 1, 4).to(ink)) ** 2)
    blend = blend / blend.norm(dim=1, keepdim=True)
    v, u = torch.meshgrid(centres, centres, indexing="ij")
    return (blend @ moves @ blend.T).addcmul_(turn, torch.stack([-v, u]))


def _centres(pixels: int, like: Tensor) -> Tensor:
    return (2 * torch.arange(pixels, dtype=like.dtype, device=like.device) + 1) / pixels - 1


def _powers(coordinate: Tensor) -> Tensor:
    return torch.stack([torch.ones_like(coordinate), coordinate, coordinate**2], dim=1)
