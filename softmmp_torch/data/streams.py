"""Opening files that may be compressed."""

import bz2
import gzip
import itertools
from pathlib import Path
from typing import IO, Any

OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open}


def open_bytes(path: Path) -> IO[bytes]:
    return OPENERS.get(path.suffix.lower(), open)(path, "rb")


def open_text(path: Path) -> IO[str]:
    return OPENERS.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8-sig", newline="")


def count_lines(path: Path, most: int, width: int) -> int:
    """The lines that have anything on them, counted no further than just past `most`."""
    if not path.is_file() or (path.suffix.lower() not in OPENERS and path.stat().st_size < width * most):
        return 0  # A pipe can be read only once, and a small file cannot have so many rows of `width` cells.
    with open_bytes(path) as file:
        return sum(1 for _ in itertools.islice(filter(bytes.strip, file), most + 1))
