"""Binary arrays: npz, npy and IDX. Their headers are checked first, and their rows come in
blocks."""

import math
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
from numpy.lib import format as npy

from softmmp_torch.checks import MAX_VALUES, check_limit
from softmmp_torch.nn.tiling import slices
from softmmp_torch.readers.files import open_bytes
from softmmp_torch.readers.samples import BLOCK_VALUES, Query, Samples, numbered

IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


@dataclass(frozen=True)
class ArrayFile:
    """An open file, just past its array's header."""

    path: Path
    file: IO[bytes]
    shape: tuple[int, ...]
    dtype: np.dtype
    by_column: bool = False

    @classmethod
    def idx(cls, path: Path, file: IO[bytes]) -> Self:
        if not is_idx(start := file.read(4)):
            raise ValueError(f"{path} is not an IDX file.")
        shape = cls(path, file, (start[3],), np.dtype(">u4")).read().tolist()
        return cls(path, file, tuple(shape), np.dtype(IDX_TYPES[start[2]]))

    @classmethod
    def npy(cls, path: Path, file: IO[bytes]) -> Self:
        read = (
            npy.read_array_header_1_0
            if npy.read_magic(file) == (1, 0)
            else npy.read_array_header_2_0
        )
        shape, by_column, dtype = read(file)
        if dtype.hasobject:
            raise ValueError(
                f"{path} holds pickled objects, which are never loaded. "
                "Save labels as y.astype(str)."
            )
        return cls(path, file, shape, dtype, by_column)

    def read(self, shape: tuple[int, ...] | None = None) -> np.ndarray:
        """The whole array, or its next values in this shape."""
        shape = shape or self.shape
        count = math.prod(shape)
        check_limit(f"values in {self.path}", count, MAX_VALUES)
        if (
            len(content := self.file.read(count * self.dtype.itemsize))
            < count * self.dtype.itemsize
        ):
            raise ValueError(
                f"{self.path} is cut short: it ends before the data that its header promises."
            )
        array = np.frombuffer(content, self.dtype).reshape(
            shape, order="F" if self.by_column else "C"
        )
        return array.astype(str if self.dtype.kind == "S" else self.dtype.newbyteorder("="))

    def blocks(self, query: Query, y: Any = None, groups: Any = None) -> Iterator[Samples]:
        path = self.path
        shape = list(self.shape)
        sides = [side for side in shape[1:] if side > 1] if len(shape) == 4 else shape[1:]
        if (
            len(sides) not in (1, 2, 2 + query.in_colour)
            or not all(shape)
            or self.dtype.kind not in "biuf"
        ):
            raise ValueError(
                f"{path} holds {self.dtype} in the shape {shape}. Expected numbers as [samples, "
                "features] "
                "or [samples, height, width]. Colour needs features=pretrained."
            )
        for name, part in ("labels", y), ("groups", groups):
            if part is not None and (own := list(part.shape)) not in ([shape[0]], [shape[0], 1]):
                raise ValueError(
                    f"{path} has {shape[0]} samples, but its {name} have the shape {own}."
                )
        if query.labelled:
            check_limit(f"values in {path}", math.prod(shape), MAX_VALUES)
        step = shape[0] if self.by_column else max(1, BLOCK_VALUES // math.prod(sides))
        for rows in slices(shape[0], step):
            x = self.read((rows.stop - rows.start, *sides))
            if len(sides) > 1 and not (finite := np.isfinite(x)).all():
                row, *place = np.argwhere(~finite)[0].tolist()
                cell = f"x{[rows.start + row, *place]}"
                raise ValueError(f"{path}: {cell} is {x[row, *place]}, not a finite number.")
            labels, members = (None if part is None else part.ravel()[rows] for part in (y, groups))
            yield Samples(x, labels, numbered(path, range(shape[0])[rows]), groups=members)


def read_npz(path: Path, query: Query) -> Iterator[Samples]:
    """The arrays `x` and `y` of an archive."""
    with zipfile.ZipFile(path) as archive:
        held = [name.removesuffix(".npy") for name in archive.namelist()]
        members = {name.lower(): f"{name}.npy" for name in held}

        def array(name: str) -> ArrayFile:
            if name.lower() not in members:
                raise ValueError(f"{path} has no array {name!r}. It has: {', '.join(held)}.")
            return ArrayFile.npy(path, archive.open(members[name.lower()]))

        x = array("x")
        y = array(query.label or "y").read() if query.labelled else None
        yield from x.blocks(query, y, array(query.groups).read() if query.groups else None)


def read_npy(path: Path, query: Query) -> Iterator[Samples]:
    if query.labelled:
        raise ValueError(
            f"{path} holds no labels. Save both arrays with numpy.savez(path, x=x, y=y)."
        )
    with path.open("rb") as file:
        yield from ArrayFile.npy(path, file).blocks(query)


def read_idx(path: Path, query: Query) -> Iterator[Samples]:
    """An IDX file, with the labels of the file that is named after it or by `query.label`."""
    y = None
    if query.labelled:
        twin = path.with_name(re.sub(r"images(.)idx\d", r"labels\1idx1", path.name))
        labels = Path(query.label) if query.label else twin
        if labels == path or not labels.is_file():
            raise ValueError(f"Found no label file for {path}. Give its path with --label.")
        with open_bytes(labels) as file:
            y = ArrayFile.idx(labels, file).read()
    with open_bytes(path) as file:
        for block in ArrayFile.idx(path, file).blocks(query, y):
            # EMNIST alone stores its images column by column, and only its name tells.
            turned = "emnist" in path.name.lower() and block.x.ndim == 3
            yield replace(block, x=block.x.transpose(0, 2, 1)) if turned else block


def is_idx(start: bytes) -> bool:
    return len(start) >= 4 and start[:2] == b"\0\0" and start[2] in IDX_TYPES
