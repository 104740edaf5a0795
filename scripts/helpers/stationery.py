"""A small digit, drawn large on generated paper of several kinds."""

import io

import numpy as np
from PIL import Image, ImageDraw
from scipy.special import expit

KINDS = "clean", "gradual shadow", "shadow's edge", "ruled", "squared", "underline", "box"
MIXTURES = "shadow's edge + ruled", "gradual shadow + box", "shadow's edge + squared"


def on_paper(digit: np.ndarray, kind: str, rng: np.random.Generator) -> np.ndarray:
    """`digit` has ink high. Sizes, angles, shades, grain and JPEG quality all vary."""
    size = int(rng.integers(56, 200))
    wide = size * digit.shape[1] // digit.shape[0]
    height, width = (int(side * rng.uniform(1.05, 1.7)) for side in (size, wide))
    top, left = (int(room * rng.uniform(0.35, 0.65)) for room in (height - size, width - wide))
    ink = np.zeros((height, width))
    enlarged = Image.fromarray(np.float32(digit / max(digit.max(), 1))).resize(
        (wide, size), Image.Resampling.BILINEAR
    )
    ink[top : top + size, left : left + wide] = enlarged

    page = (1 - rng.uniform(0.6, 0.95) * ink) * (
        1 - rng.uniform(0.25, 0.9) * _print(kind, ink.shape, size, rng)
    )
    turn, (rows, columns) = rng.uniform(0, 2 * np.pi), np.indices(ink.shape)
    along = np.cos(turn) * (rows / height - 0.5) + np.sin(turn) * (columns / width - 0.5)
    if "gradual" in kind:
        page *= 1 - rng.uniform(0.3, 0.55) * (along - along.min()) / np.ptp(along)
    if "edge" in kind:
        page *= 1 - rng.uniform(0.3, 0.55) * expit(
            (along - rng.uniform(-0.3, 0.3)) / rng.uniform(0.003, 0.04)
        )
    page = rng.uniform(190, 255) * page + rng.normal(0, rng.uniform(0, 4), ink.shape)
    Image.fromarray(page.clip(0, 255).astype(np.uint8)).save(
        file := io.BytesIO(), "JPEG", quality=int(rng.integers(50, 96))
    )
    return np.asarray(Image.open(file))


def _print(kind: str, shape: tuple[int, ...], size: int, rng: np.random.Generator) -> np.ndarray:
    """The printed lines, drawn three times as large, turned, and averaged down."""
    reach = 3 * max(shape)
    sheet = Image.new("L", (2 * reach, 2 * reach))
    draw, pen = ImageDraw.Draw(sheet), max(3, round(3 * size * rng.uniform(0.008, 0.03)))
    step, half = 3 * size * rng.uniform(0.25, 0.7), 3 * size * rng.uniform(0.36, 0.48)
    for place in np.arange(rng.uniform(0, step), 2 * reach, step):
        if "ruled" in kind or "squared" in kind:
            draw.line([0, place, 2 * reach, place], 255, pen)
        if "squared" in kind:
            draw.line([place, 0, place, 2 * reach], 255, pen)
    if "underline" in kind:
        draw.line(
            [reach - half, row := reach + 3 * size * rng.uniform(0.25, 0.45), reach + half, row],
            255,
            pen,
        )
    if "box" in kind:
        draw.rectangle(
            [reach - half, reach - half, reach + half, reach + half], outline=255, width=pen
        )
    top, left = (reach - 3 * side // 2 for side in shape)
    turned = sheet.rotate(rng.uniform(-4, 4)).crop(
        (left, top, left + 3 * shape[1], top + 3 * shape[0])
    )
    return np.asarray(turned.reduce(3)) / 255
