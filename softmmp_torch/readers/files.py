"""Opening files that may be compressed."""

import bz2
import csv
import gzip
import io
import itertools
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from softmmp_torch.checks import first_line

OPENERS: dict[str, Any] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path, _: io.BufferedReader(pa.input_stream(path, "zstd")),
}
DAMAGE = (
    EOFError,
    LookupError,
    SyntaxError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    csv.Error,
    pa.ArrowException,
)
"""What the libraries raise for a damaged file."""


def format_suffix(path: Path) -> str:
    """The suffix that names the format: ".csv" for `rows.CSV.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in OPENERS else path).suffix.lower()


def open_bytes(path: Path) -> IO[bytes]:
    return OPENERS.get(path.suffix.lower(), open)(path, "rb")


def open_text(path: Path) -> IO[str]:
    return io.TextIOWrapper(open_bytes(path), encoding="utf-8-sig", newline="")


def count_lines(path: Path, most: int, width: int) -> int:
    """The lines that have anything on them, counted no further than just past `most`."""
    if not path.is_file() or (
        path.suffix.lower() not in OPENERS and path.stat().st_size < width * most
    ):
        # A pipe can be read only once, and a small file cannot have so many rows of `width` cells.
        return 0
    with open_bytes(path) as file:
        return sum(1 for _ in itertools.islice(filter(bytes.strip, file), most + 1))


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Turn whatever goes wrong in reading a file into one line that names it."""
    try:
        yield
    except UnicodeDecodeError:
        raise ValueError(
            f"{path} is not UTF-8 text. In a spreadsheet, save it as 'CSV UTF-8' or as xlsx."
        ) from None
    except (ValueError, OSError, *DAMAGE) as error:
        if str(path) in str(error):
            raise
        raise ValueError(f"Cannot read {path}: {first_line(error).rstrip('.')}.") from None
