"""Binary arrays: npz, npy and IDX. Their headers are checked first, and their rows come in blocks."""

import math
import re
import struct
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from softmmp_torch.checks import MAX_VALUES, check_limit
from softmmp_torch.data.files import open_bytes
from softmmp_torch.data.samples import BLOCK_VALUES, Query, Samples, numbered

IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


def read_npz(path: Path, query: Query) -> Iterator[Samples]:
    """The arrays `x` and `y` of an archive."""
    with zipfile.ZipFile(path) as archive:
        held = [name.removesuffix(".npy") for name in archive.namelist()]
        members = {name.lower(): f"{name}.npy" for name in held}

        def whole(name: str) -> np.ndarray:
            with archive.open(member(name)) as file:
                return _read_whole(path, file, *_npy_header(path, file))

        def member(name: str) -> str:
            if name.lower() not in members:
                raise ValueError(f"{path} has no array {name!r}. It has: {', '.join(held)}.")
            return members[name.lower()]

        with archive.open(member("x")) as file:
            y = whole(query.label or "y") if query.labelled else None
            groups = whole(query.groups) if query.groups else None
            yield from _blocks(path, file, *_npy_header(path, file), y, query, groups)


def read_npy(path: Path, query: Query) -> Iterator[Samples]:
    if query.labelled:
        raise ValueError(f"{path} holds no labels. Save both arrays with numpy.savez(path, x=x, y=y).")
    with path.open("rb") as file:
        yield from _blocks(path, file, *_npy_header(path, file), None, query)


def read_idx(path: Path, query: Query) -> Iterator[Samples]:
    """An IDX file, with the labels of the file that is named after it or by `query.label`."""
    y = None
    if query.labelled:
        twin = path.with_name(re.sub(r"images(.)idx\d", r"labels\1idx1", path.name))
        labels = Path(query.label) if query.label else twin
        if labels == path or not labels.is_file():
            raise ValueError(f"Found no label file for {path}. Give its path with --label.")
        with open_bytes(labels) as file:
            y = _read_whole(labels, file, *_idx_header(labels, file))
    with open_bytes(path) as file:
        for block in _blocks(path, file, *_idx_header(path, file), y, query):
            # EMNIST alone stores its images column by column, and only its name tells.
            turned = "emnist" in path.name.lower() and block.x.ndim == 3 and query.transpose_emnist
            yield replace(block, x=block.x.transpose(0, 2, 1)) if turned else block


def is_idx(start: bytes) -> bool:
    return len(start) >= 4 and start[:2] == b"\0\0" and start[2] in IDX_TYPES


def _idx_header(path: Path, file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    if not is_idx(start := file.read(4)):
        raise ValueError(f"{path} is not an IDX file.")
    shape = struct.unpack(f">{start[3]}I", _read_exactly(path, file, 4 * start[3]))
    return shape, False, np.dtype(IDX_TYPES[start[2]])


def _npy_header(path: Path, file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, by_column, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError(
            f"{path} holds pickled objects, which are never loaded. Save labels as y.astype(str)."
        )
    return shape, by_column, dtype


def _read_whole(
    path: Path, file: IO[bytes], shape: tuple[int, ...], by_column: bool, dtype: np.dtype
) -> np.ndarray:
    check_limit(f"values in {path}", math.prod(shape), MAX_VALUES)
    content = _read_exactly(path, file, math.prod(shape) * dtype.itemsize)
    array = np.frombuffer(content, dtype).reshape(shape, order="F" if by_column else "C")
    return array.astype(str if dtype.kind == "S" else dtype.newbyteorder("="))


def _blocks(
    path: Path,
    file: IO[bytes],
    shape: tuple[int, ...],
    by_column: bool,
    dtype: np.dtype,
    y: np.ndarray | None,
    query: Query,
    groups: np.ndarray | None = None,
) -> Iterator[Samples]:
    sides = tuple(side for side in shape[1:] if side > 1) if len(shape) == 4 else shape[1:]
    if len(sides) not in (1, 2, 2 + query.in_colour) or not all(shape) or dtype.kind not in "biuf":
        raise ValueError(
            f"{path} holds {dtype} in the shape {list(shape)}. "
            "Expected numbers as [samples, features] or [samples, height, width]. "
            "Colour needs features=pretrained."
        )
    for name, part in ("labels", y), ("groups", groups):
        if part is not None and part.shape not in ((shape[0],), (shape[0], 1)):
            raise ValueError(
                f"{path} has {shape[0]} samples, but its {name} have the shape {list(part.shape)}."
            )
    if query.labelled:
        check_limit(f"values in {path}", math.prod(shape), MAX_VALUES)
    step = shape[0] if by_column else max(1, BLOCK_VALUES // math.prod(sides))
    for first in range(0, shape[0], step):
        rows = range(shape[0])[first : first + step]
        x = _read_whole(path, file, (len(rows), *sides), by_column, dtype)
        if len(sides) > 1 and not (finite := np.isfinite(x)).all():
            row, *place = np.argwhere(~finite)[0].tolist()
            raise ValueError(f"{path}: x{[first + row, *place]} is {x[row, *place]}, not a finite number.")
        labels, members = (
            None if part is None else part.ravel()[first : first + step] for part in (y, groups)
        )
        yield Samples(x, labels, numbered(path, rows), groups=members)


def _read_exactly(path: Path, file: IO[bytes], size: int) -> bytes:
    if len(content := file.read(size)) < size:
        raise ValueError(f"{path} is cut short: it ends before the data that its header promises.")
    return content
