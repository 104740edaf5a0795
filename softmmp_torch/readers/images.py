"""Image files and folders of them."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from softmmp_torch.checks import listed
from softmmp_torch.features.images.levels import Levels, has_levels
from softmmp_torch.readers.samples import Query, Samples

FORMATS = [
    name
    for name in ("PNG", "JPEG", "BMP", "TIFF", "GIF", "WEBP", "PPM", "AVIF", "JPEG2000")
    if name in Image.registered_extensions().values()
]
SUFFIXES = {suffix for suffix, name in Image.registered_extensions().items() if name in FORMATS}
MAX_PIXELS = 64_000_000
SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation", "dev"}
TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
"""What sets an image upright, by its EXIF orientation."""

log = logging.getLogger(__name__)


class ImageFiles(Sequence[np.ndarray]):
    """Images that are read when they are asked for, so a folder of scans need not fit in memory."""

    def __init__(self, paths: Sequence[str] | np.ndarray, in_colour: bool = False) -> None:
        self.paths = np.array(paths, dtype=object)
        self.in_colour = in_colour

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(chosen := self.paths[index], np.ndarray):
            return ImageFiles(chosen, self.in_colour)
        return read_image(Path(chosen), self.in_colour)


def read_image(path: Path, in_colour: bool = False) -> np.ndarray:
    """Read one image, and return its `pixels_of`, upright."""
    try:
        # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles a rotated one.
        with path.open("rb") as file, Image.open(file, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
            pixels = pixels_of(_upright(image), in_colour)
        if not np.isfinite(pixels).all():
            raise ValueError("some of its pixels are not finite")
    except Image.UnidentifiedImageError:
        raise ValueError(
            f"Cannot read the image {path}: its contents are no known image format."
        ) from None
    except Exception as error:  # A damaged file can make a decoder raise anything.
        raise ValueError(
            f"Cannot read the image {path}: {getattr(error, 'strerror', None) or error}."
        ) from None
    return pixels


def pixels_of(image: Image.Image, in_colour: bool) -> np.ndarray:
    """Return grey levels `[height, width]`, or bytes `[height, width, 3]`.

    A picture of more than 8 bits stays grey, as only the model knows its scale.
    """
    if has_levels(image):
        return np.asarray(image, dtype=np.float32).view(Levels)
    return _to_colour(image) if in_colour else _to_grey(image)


def thumbnails(images: Sequence[np.ndarray]) -> np.ndarray:
    """`[images, 64]`: each in grey, at 8 pixels a side."""
    greys = (np.atleast_3d(image).mean(2, dtype=np.float32) for image in images)
    return np.stack([np.asarray(Image.fromarray(grey).resize((8, 8))).ravel() for grey in greys])


def _upright(image: Image.Image) -> Image.Image:
    """The image turned as its EXIF tag says.

    Pillow's `exif_transpose` would write the tags back, which fails on a mistyped one.
    """
    image.load()
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    if not isinstance(orientation, int):
        raise ValueError(f"its EXIF orientation is {orientation!r}, and not a number")
    return image.transpose(Image.Transpose[TURNS[orientation]]) if orientation in TURNS else image


def _to_colour(image: Image.Image) -> np.ndarray:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB"))


def _to_grey(image: Image.Image) -> np.ndarray:
    if not image.has_transparency_data:
        return np.asarray(image.convert("L"), dtype=np.float32)
    grey, alpha = np.asarray(image.convert("RGBA").convert("LA"), dtype=np.float32).transpose(
        2, 0, 1
    )
    opaque = grey[alpha >= alpha.max() / 2]
    paper = float(np.median(opaque))
    if opaque.size < grey.size / 2 or np.ptp(opaque) < 32:  # Bare strokes: any contrast will do.
        paper = 255.0 if paper < 128 else 0.0
    return paper + (grey - paper) * alpha / 255


def find_images(folder: Path) -> list[Path]:
    """The image files at any depth, in a fixed order, without the litter of file managers."""
    paths = []
    for parent, folders, files in os.walk(folder, followlinks=True, onerror=_raise):
        folders[:] = sorted(name for name in folders if not is_litter(name))
        paths += [Path(parent, name) for name in sorted(files) if not is_litter(name)]
    tell_passed_over(
        [path for path in paths if path.suffix.lower() not in SUFFIXES], "as they are no images"
    )
    return [path for path in paths if path.suffix.lower() in SUFFIXES]


def read_folder(folder: Path, query: Query) -> Samples:
    """A folder with one sub-folder for each class."""
    found = find_images(folder)
    if not (paths := [path for path in found if path.parent != folder]):
        raise ValueError(
            f"{folder} has no images in sub-folders. "
            "Put each class's images in a sub-folder of its name."
        )
    loose = [path for path in found if path.parent == folder]
    tell_passed_over(loose, "as they are in no class's sub-folder")
    paths = once_each(paths)
    labels = [path.relative_to(folder).parts[0] for path in paths]
    if len(splits := sorted({label for label in labels if label.lower() in SPLITS})) > 1:
        message = (
            "The classes in %s include %s, which look like splits. Give "
            "them to --data and --test-data."
        )
        log.warning(message, folder, listed(splits))
    files = ImageFiles([str(path) for path in paths], query.in_colour)
    return Samples(files, np.array(labels), files.paths)


def once_each(files: list[Path]) -> list[Path]:
    """The files without the second names that links give.

    A file's own name goes before a symbolic link.
    """
    names: dict[tuple[int, int], Path] = {}
    for file in sorted(files, key=lambda file: file.resolve() != file.absolute()):
        status = file.stat()
        # Some mounts number no file.
        names.setdefault((status.st_dev, status.st_ino or hash(file)), file)
    chosen = list(filter(set(names.values()).__contains__, dict.fromkeys(files)))
    tell_passed_over(
        list(Counter(files) - Counter(chosen)), "as they are read under another name too"
    )
    return chosen


def tell_passed_over(paths: list[Path], reason: str) -> None:
    if paths:
        files = "1 file" if len(paths) == 1 else f"{len(paths)} files"
        log.warning("Passed over %s, such as %s, %s.", files, paths[0], reason)


def is_litter(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")


def _raise(error: OSError) -> None:
    raise error
