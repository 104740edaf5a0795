"""Image files and folders of them."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from softmmp_torch.data.samples import Samples

SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".gif", ".webp", ".pgm", ".pbm"}
FORMATS = "PNG", "JPEG", "BMP", "TIFF", "GIF", "WEBP", "PPM"
MOST_PIXELS = 64_000_000


class ImageFiles(Sequence[np.ndarray]):
    """Images that are read when they are asked for, so a folder of scans need not fit in memory."""

    def __init__(self, paths: Sequence[str] | np.ndarray) -> None:
        self.paths = np.array(paths, dtype=object)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: Any) -> Any:
        chosen = self.paths[index]
        return ImageFiles(chosen) if isinstance(chosen, np.ndarray) else read_image(Path(chosen))


def read_image(path: Path) -> np.ndarray:
    """One image as upright grey levels `[height, width]`."""
    try:
        with Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise ValueError(f"it has more than {MOST_PIXELS:,} pixels")
            grey = _to_grey(ImageOps.exif_transpose(image))
        if not np.isfinite(grey).all():
            raise ValueError("some of its pixels are not finite")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        unknown = isinstance(error, Image.UnidentifiedImageError)
        cause = (
            "its contents are no known image format" if unknown else getattr(error, "strerror", None) or error
        )
        raise ValueError(f"Cannot read the image {path}: {cause}.") from None
    return grey


def _to_grey(image: Image.Image) -> np.ndarray:
    if image.mode.startswith(("I", "F")):  # Converting would clip these to 8 bits.
        return np.asarray(image, dtype=np.float32)
    if not image.has_transparency_data:
        return np.asarray(image.convert("L"), dtype=np.float32)
    grey, alpha = np.asarray(image.convert("RGBA").convert("LA"), dtype=np.float32).transpose(2, 0, 1)
    opaque = grey[alpha >= alpha.max() / 2]
    paper = float(np.median(opaque))
    if opaque.size < grey.size / 2 or np.ptp(opaque) < 32:  # Bare strokes: any contrast will do.
        paper = 255.0 if paper < 128 else 0.0
    return paper + (grey - paper) * alpha / 255


def find_images(folder: Path) -> Iterator[Path]:
    """The image files at any depth, in a fixed order, without the litter of file managers."""
    for parent, folders, files in os.walk(folder, followlinks=True, onerror=_raise):
        folders[:] = sorted(name for name in folders if not _is_litter(name))
        for name in sorted(files):
            if Path(name).suffix.lower() in SUFFIXES and not _is_litter(name):
                yield Path(parent, name)


def read_folder(folder: Path) -> Samples:
    """A folder with one sub-folder for each class. Images beside the sub-folders have no label."""
    paths = [path for path in find_images(folder) if path.parent != folder]
    if not paths:
        raise ValueError(
            f"{folder} has no images in sub-folders. Put each class's images in a sub-folder of its name."
        )
    files = ImageFiles([str(path) for path in paths])
    return Samples(files, np.array([path.relative_to(folder).parts[0] for path in paths]), files.paths)


def _is_litter(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def _raise(error: OSError) -> None:
    raise error
