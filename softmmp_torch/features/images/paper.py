"""Taking the paper out of a character's image: uneven light first, and then its printed lines."""

from collections.abc import Sequence

import numpy as np
from PIL import Image
from scipy import ndimage

from softmmp_torch.features.images.lines import printed_lines, slivers

MIN_SIDE = 40
"""A smaller image is a tight crop, with no room to tell the paper's marks from the character's."""
WORKING_SIDE = 224
MIN_UNEVEN_LIGHT = 0.06
"""Light that varies by less than this share of the image's contrast is left alone."""
FAINTEST_INK = 0.1
"""Marks of less than this share of it are grain, on an empty field in the shade."""


def has_room(shape: Sequence[int]) -> bool:
    return min(shape) >= MIN_SIDE


def cleaned(image: np.ndarray) -> np.ndarray | None:
    """The ink, from 0 to 1; or None for clean paper, tight crops and filled shapes."""
    if (scale := max(WORKING_SIDE / max(image.shape), MIN_SIDE / min(image.shape))) < 1:
        height, width = (round(side * scale) for side in image.shape)
        image = np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.BOX))
    if not np.ptp(image):
        return None
    image, widest = ndimage.gaussian_filter(image, 0.5), 2 * round(min(image.shape) / 8) + 1
    shaded = _depth_under_uneven_light(image, widest)
    ink = _normalised(_depth_under_even_light(image) if shaded is None else shaded)
    if shaded is None and (ndimage.grey_erosion(ink, widest).max() > 0.25 or _fills_the_frame(ink)):
        return None
    lines = printed_lines(ink)
    if shaded is None and not lines:
        return None
    for line in lines:
        ink = line.erased_from(ink)
    return _without_specks(ink).astype(np.float32)


def _depth_under_uneven_light(image: np.ndarray, widest: int) -> np.ndarray | None:
    """Ink is too narrow to be a change of light: a closing fills it in, but keeps a shadow's edge."""
    dark_ink, contrast = _skew(image, widest) < 0, np.ptp(image)
    without_ink = ndimage.grey_closing if dark_ink else ndimage.grey_opening
    paper = without_ink(image, widest, mode="mirror")  # So that a stroke on the border stays a stroke.
    depth = np.abs(paper - image)
    if _fills_the_frame(depth):  # Then its bolder parts would pass for shade.
        return None
    # Where the corners agree, a wide patch is a filled shape, unless there is far stronger ink on it.
    inked_on = depth.max() > 0.6 * contrast > np.ptp(paper)
    ends = np.quantile(_border(paper), [0.15, 0.85] if inked_on else [])
    corners = paper[[0, 0, -1, -1], [0, -1, 0, -1]]
    if np.ptp([*corners, *ends]) < MIN_UNEVEN_LIGHT * contrast + np.median(depth):
        return None
    # A mirror would fold a slanting shadow into a wedge, whose tip would pass for ink.
    paper = without_ink(np.pad(image, widest, mode="edge"), widest)[widest:-widest, widest:-widest]
    depth = np.abs(paper - image)
    if depth.max() < FAINTEST_INK * contrast:
        return np.zeros_like(depth)
    dimmed = dark_ink and image.min() >= 0  # Shade takes the same share from ink as from paper.
    return depth / (np.maximum(paper, 0.1 * paper.max()) if dimmed else 1)


def _fills_the_frame(depth: np.ndarray) -> bool:
    """Whether marks that are thicker than any printed line span most of the height or the width."""
    thick = ndimage.grey_opening(depth, max(4, round(max(depth.shape) / 15))) > 0.25 * depth.max()
    return bool(max(thick.any(axis).mean() for axis in (0, 1)) > 0.8)


def _skew(image: np.ndarray, widest: int) -> float:
    """Strokes stand out to one side of their surroundings, and a shadow's edge to both alike."""
    return float(np.mean((image - ndimage.uniform_filter(image, widest, mode="nearest")) ** 3))


def _depth_under_even_light(image: np.ndarray) -> np.ndarray:
    paper = np.median(_border(image))
    return paper - image if paper > (image.min() + image.max()) / 2 else image - paper


def _border(image: np.ndarray) -> np.ndarray:
    return np.concatenate([image[0], image[-1], image[:, 0], image[:, -1]])


def _normalised(depth: np.ndarray) -> np.ndarray:
    """Less the paper's grain."""
    floor = np.quantile(depth, 0.4)
    grain = floor - np.quantile(depth, 0.1)
    ink = (depth - floor - min(2.5 * grain, depth.max() / 4)).clip(0)
    return ink / max(ink.max(), 1e-12)


def _without_specks(ink: np.ndarray) -> np.ndarray:
    """Remove the faint or tiny patches that JPEG and the ends of lines leave behind."""
    if ink.max() < 0.2:  # The lines were all there was.
        return np.zeros_like(ink)
    ink = ink / ink.max()
    patches, count = ndimage.label(ink > 0.25, np.ones((3, 3)))
    masses = np.bincount(patches.ravel(), (ink**2).ravel(), count + 1)
    masses[[0, *slivers(patches)]] = 0
    if masses.max() < max(min(ink.shape) / 8, masses.sum() / 8):  # Specks, and no stroke among them.
        return np.zeros_like(ink)
    return ink * ndimage.binary_dilation(masses[patches] > 0.05 * masses.max(), iterations=2)
