"""Taking the paper out of a character's image: uneven light first, and then its printed lines.

Ruled lines, underlines and boxes must be told apart from the long strokes of a character.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image
from scipy import ndimage

SLOPES = np.tan(np.radians(np.linspace(-8, 8, 49)))
MIN_LINE_LENGTH = 0.4
"""The shortest printed line, as a share of the image's shorter side."""
MIN_LINE_INK = 0.05
RULING_SHARE = 0.93
"""A line that spans this share of the image is a ruling."""
MIDDLE_SHARE = 0.1
"""A line within this share of the image's middle is no box's side and no underline."""
CORNER_SHARE = 0.85
"""A box's side spans this share of the distance between the two that it meets."""
LIGHT_SHARE = 0.5
"""A line with less than this share of the pen's ink is printed, if it is long enough."""
MIN_SIDE = 40
"""A smaller image is a tight crop, with no room to tell the paper's marks from the character's."""
WORKING_SIDE = 224
MIN_UNEVEN_LIGHT = 0.06
"""Light that varies by less than this share of the image's contrast is left alone."""
FAINTEST_INK = 0.1
"""Marks of less than this share of it are grain, on an empty field in the shade."""


@dataclass(frozen=True)
class PrintedLine:
    """A long, thin, straight mark. An upright one is described as in the transposed image."""

    upright: bool
    slope: float
    row: float
    """The row at which the line passes the middle column."""
    thickness: int
    first: int
    last: int
    mass: float
    """The line's ink for each pixel of its length."""
    alone: float
    """The share of its length that has no other ink beside it."""

    @property
    def length(self) -> int:
        return self.last - self.first

    def side_along(self, shape: tuple[int, ...]) -> int:
        """The side of an image of this shape that the line runs along."""
        return shape[0] if self.upright else shape[1]

    def place(self, shape: tuple[int, ...]) -> float:
        """How far across an image of this shape the line lies, from 0 to 1."""
        return self.row / (shape[1] if self.upright else shape[0])

    def erased_from(self, ink: np.ndarray) -> np.ndarray:
        """A stroke that crosses it stays, as that is thicker across the line than the line
        itself."""
        ink = ink.T if self.upright else ink
        rows, columns = np.ogrid[: ink.shape[0], : ink.shape[1]]
        near = (
            np.abs(rows - self.row - self.slope * (columns - ink.shape[1] / 2))
            <= self.thickness / 2 + 2
        )
        along = (self.first - 4 <= columns) & (columns <= self.last + 4)
        crossing = ndimage.grey_opening(ink, ((self.thickness + 2) | 1, 1), mode="mirror")
        erased = np.where(near & along, crossing, ink)
        return erased.T if self.upright else erased


def printed_lines(ink: np.ndarray) -> list[PrintedLine]:
    """The long marks that are printed on the paper, and are no strokes of the character.

    Those are the ones far lighter than the pen, and a ruling, box or underline that reaches past
    it.
    """
    lines = _long_marks(ink, upright=False) + _long_marks(ink.T, upright=True)
    if _is_a_cropped_one(lines, ink):
        return []
    form = _find_form(lines, ink.shape)
    suspects = [line for line in lines if form.includes(line)]
    rest = ink
    for line in suspects:
        rest = line.erased_from(rest)
    inked = _without_crumbs(rest > max(0.2, 0.4 * rest.max()))
    if not inked.any():  # An empty field.
        return suspects
    pen = _pen_mass(rest, inked)
    return [line for line in lines if _is_printed(line, form, inked, pen)]


@dataclass(frozen=True)
class Form:
    """The lines that a form would have printed, going by their places alone."""

    rulings: list[PrintedLine]
    box: list[PrintedLine]
    underlines: list[PrintedLine]

    def includes(self, line: PrintedLine) -> bool:
        return line in self.rulings or line in self.box or line in self.underlines


def _is_a_cropped_one(lines: list[PrintedLine], ink: np.ndarray) -> bool:
    """Whether the only long mark is upright and has most of the ink: a 1, cropped to its length."""
    return len(lines) == 1 and lines[0].upright and lines[0].mass * len(ink) > 0.5 * ink.sum()


def _find_form(lines: list[PrintedLine], shape: tuple[int, ...]) -> Form:
    rulings = [line for line in lines if line.length > RULING_SHARE * line.side_along(shape)]
    outer = [
        line
        for line in lines
        if _is_outermost(line, lines) and abs(line.place(shape) - 0.5) > MIDDLE_SHARE
    ]
    underlines = [line for line in outer if not line.upright and line.place(shape) > 0.5]
    return Form(rulings, outer if _make_a_box(outer, shape) else [], underlines)


def _is_outermost(line: PrintedLine, lines: list[PrintedLine]) -> bool:
    """Whether a line is the first or the last of its direction, and about as long as any."""
    parallel = [other for other in lines if other.upright == line.upright]
    rows = [other.row for other in parallel]
    is_long = line.length > 0.8 * max(other.length for other in parallel)
    return is_long and line.row in (min(rows), max(rows))


def _make_a_box(outer: list[PrintedLine], shape: tuple[int, ...]) -> bool:
    """Whether the lines lie on all four sides and meet in corners, which the sides of a 0 do
    not."""
    if len({(line.upright, line.place(shape) > 0.5) for line in outer}) < 4:
        return False
    for line in outer:
        span = np.ptp([other.row for other in outer if other.upright != line.upright])
        if line.length < CORNER_SHARE * span:
            return False
    return True


def _pen_mass(character: np.ndarray, inked: np.ndarray) -> float:
    """The pen's ink for each pixel of a stroke's length, which is half the strokes' outline."""
    darkest = character.max()
    outline = np.hypot(*np.gradient(inked * darkest)).sum()
    return float(2 * character[inked].sum() * darkest / outline)


def _is_printed(line: PrintedLine, form: Form, inked: np.ndarray, pen: float) -> bool:
    """Judge a line beside the character, whose pixels are `inked`."""
    is_light = line.mass < LIGHT_SHARE * pen
    if line not in form.rulings:
        if line.alone < 0.6:  # A straight cut through a curved stroke.
            return False
        longest = max(np.ptp(np.flatnonzero(inked.any(axis))) for axis in (0, 1))
        if line.length < 0.9 * longest:
            return line in form.underlines and is_light and line.alone > 0.7

    extent = np.flatnonzero(inked.any(1 if line.upright else 0))
    shorter, longer = sorted([extent[0] - line.first, line.last - extent[-1]])  # The overhangs.
    side = line.side_along(inked.shape)
    if not form.includes(line):
        return is_light and longer > 0.1 * side
    reaches_past = shorter > 0.02 * side or (line in form.box and shorter + longer > 0)
    return reaches_past or is_light


def _without_crumbs(inked: np.ndarray) -> np.ndarray:
    patches, _ = ndimage.label(inked, np.ones((3, 3)))
    areas = np.bincount(patches.ravel())
    areas[[0, *slivers(patches)]] = 0
    return areas[patches] >= max(min(inked.shape) / 4, areas.max() / 10)


def slivers(patches: np.ndarray) -> list[int]:
    """The numbers of the thin patches along the image's border: what is left of lines that graze
    it."""

    def grazes(span: slice, side: int) -> bool:
        return span.stop < side / 8 or span.start > side * 7 / 8

    boxes = enumerate(ndimage.find_objects(patches), start=1)
    return [number for number, spans in boxes if any(map(grazes, spans, patches.shape))]


def _long_marks(ink: np.ndarray, upright: bool) -> list[PrintedLine]:
    height, width = ink.shape
    rows, columns = np.nonzero(ink > MIN_LINE_INK)
    length = int(MIN_LINE_LENGTH * min(ink.shape)) | 1
    if len(rows) < length:
        return []
    # The paper's skew is the one at which the ink piles up in the sharpest rows.
    margin = math.ceil(width * SLOPES[-1] / 2) + 1
    weights = ink[rows, columns].clip(max=0.5)
    places = (rows + margin + 0.5 - SLOPES[:, None] * (columns - width / 2)).astype(int)
    sharpness = [np.square(np.diff(np.bincount(each, weights), prepend=0)).sum() for each in places]
    slope = float(SLOPES[np.argmax(sharpness)])
    shear = [[1, slope], [0, 1]]
    shift = (-margin - slope * width / 2, 0)
    padded_shape = height + 2 * margin, width
    level = ndimage.affine_transform(ink, shear, shift, padded_shape, order=1, mode="grid-constant")

    long = ndimage.grey_opening(level, (1, length), mode="constant")
    thickest = max(5, round(min(ink.shape) / 12))
    long -= ndimage.grey_opening(long, ((thickest + 2) | 1, 1), mode="constant")
    patches, _ = ndimage.label(long > MIN_LINE_INK, np.ones((3, 3)))
    lines = []
    for across, along in ndimage.find_objects(patches):
        # Without a stroke that runs along it.
        profile = np.quantile(long[across, along], 0.2, axis=1)
        if along.stop - along.start >= length and profile.any():
            row = across.start - margin + float(profile @ np.arange(len(profile)) / profile.sum())
            thickness = int((profile > 0.1 * profile.max()).sum())
            # A straight cut through a curved stroke is thin too, but has ink beside it all along.
            around = level[max(0, across.start - thickest) : across.stop + thickest, along]
            beside = level[
                [max(0, across.start - 2), min(len(level) - 1, across.stop + 1)], along
            ].max(0)
            alone = float(np.mean(beside < 0.15))
            mass = profile.sum() if alone > 0.3 else np.quantile(around.sum(0), 0.25)
            first = along.start
            last = along.stop - 1
            lines.append(
                PrintedLine(upright, slope, row, thickness, first, last, float(mass), alone)
            )
    return lines


def has_room(shape: Sequence[int]) -> bool:
    return min(shape) >= MIN_SIDE


def cleaned(image: np.ndarray) -> np.ndarray | None:
    """The ink, from 0 to 1; or None for clean paper, tight crops and filled shapes."""
    if (scale := max(WORKING_SIDE / max(image.shape), MIN_SIDE / min(image.shape))) < 1:
        height, width = (round(side * scale) for side in image.shape)
        image = np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.BOX))
    if not np.ptp(image):
        return None
    widest = 2 * round(min(image.shape) / 8) + 1
    image = ndimage.gaussian_filter(image, 0.5)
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
    """Ink is too narrow to be a change of light: a closing fills it in, but keeps a shadow's
    edge."""
    dark_ink = _skew(image, widest) < 0
    contrast = np.ptp(image)
    without_ink = ndimage.grey_closing if dark_ink else ndimage.grey_opening
    # So that a stroke on the border stays a stroke.
    paper = without_ink(image, widest, mode="mirror")
    depth = np.abs(paper - image)
    if _fills_the_frame(depth):  # Then its bolder parts would pass for shade.
        return None
    # Where the corners agree, a wide patch is a filled shape, unless there is far stronger ink on
    # it.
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
    """The ink's depth without the paper's grain, scaled to at most 1."""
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
    # Specks, and no stroke among them.
    if masses.max() < max(min(ink.shape) / 8, masses.sum() / 8):
        return np.zeros_like(ink)
    return ink * ndimage.binary_dilation(masses[patches] > 0.05 * masses.max(), iterations=2)
