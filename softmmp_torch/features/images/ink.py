"""Separate ink from paper, so that no later step cares about polarity, contrast or margins."""

import torch
from torch import Tensor
from torch.nn import functional

MAX_SIDE = 64
"""Larger images are cropped and averaged down, because bilinear sampling would skip their pixels."""


def extract_ink(images: Tensor) -> Tensor:
    """Map `[images, height, width]` in any units and polarity to paper 0 and strongest ink 1."""
    edges = images[:, 0], images[:, -1], images[:, :, 0], images[:, 1:, -1]
    border = torch.cat(edges, dim=1)  # An odd count, so inverting the image inverts the median.
    darkest, lightest = images.flatten(1).amin(1), images.flatten(1).amax(1)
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
