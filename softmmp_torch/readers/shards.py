"""A table that is a folder of files, or one large file: read in blocks, each rank its own share."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import pyarrow.parquet as pq

from softmmp_torch import distributed
from softmmp_torch.checks import listed
from softmmp_torch.features.layout import Layout
from softmmp_torch.readers.files import count_lines, format_suffix, naming
from softmmp_torch.readers.headers import TableStart
from softmmp_torch.readers.images import SUFFIXES, is_litter, once_each, tell_passed_over
from softmmp_torch.readers.samples import Query, Samples
from softmmp_torch.readers.tables import TableFile
from softmmp_torch.readers.typed import JSON_SUFFIXES, is_parquet

TEXT_SUFFIXES = ".csv", ".tsv", *JSON_SUFFIXES
VERSIONED = {"Delta": "_delta_log", "Iceberg": "metadata/*.metadata.json", "Hudi": ".hoodie"}
"""The formats that keep removed files beside the live ones, with the pattern that tells each."""

log = logging.getLogger(__name__)


def table_files(path: Path) -> list[Path]:
    """The file itself, or those in a folder at any depth. A folder of images by class is no
    table."""
    if not path.is_dir():
        return (
            [path]
            if is_parquet(path) or (path.is_file() and format_suffix(path) in TEXT_SUFFIXES)
            else []
        )
    # An image folder may have an index beside linked sub-folders, which this walk does not enter.
    links = [each for each in path.iterdir() if each.is_symlink() and each.is_dir()]
    files = list[Path]()
    others = list[Path]()
    images = Counter[str]()
    for file in (
        file for folder in (path, *links) for file in folder.glob("**/*") if file.is_file()
    ):
        parts = file.relative_to(path).parts
        # By Hadoop's custom, such files as _SUCCESS and the contents of _temporary are no data.
        is_marked = any(part.startswith("_") and "=" not in part for part in parts)
        if any(map(is_litter, parts)) or (is_marked and not file.suffix):
            continue
        is_image = file.suffix.lower() in SUFFIXES
        if is_image and len(parts) > 1 and not is_marked:
            images[parts[0]] += 1
        (others if is_image or is_marked or not table_files(file) else files).append(file)
    if _are_classes(images, files):
        return []
    # Beside other tables, JSON only describes them.
    if tables := [file for file in files if file.suffix != ".json"]:
        others = others + [file for file in files if file.suffix == ".json"]
        files = tables
    for folder in {parent for file in files for parent in file.absolute().parents}:
        if found := [name for name, pattern in VERSIONED.items() if any(folder.glob(pattern))]:
            raise ValueError(
                f"{folder} is a table of {found[0]}, which keeps removed rows in its files. "
                "Export it to plain Parquet first."
            )
    tell_passed_over(
        sorted(others) if files else [], "as they are no tables, or their names start with _"
    )
    return once_each(sorted(files))


def _are_classes(images: Counter[str], tables: list[Path]) -> bool:
    """Whether sub-folders with so many images are classes, and not plots beside the tables."""
    # Each image may have one of these.
    beside = [table for table in tables if table.suffix != ".json"]
    return sum(count > 1 for count in images.values()) > 1 and images.total() > len(beside)


class Shards:
    """All files have the first's columns. Below `roots`, Hive's `key=value` folders are columns
    too."""

    def __init__(self, files: list[Path], query: Query, roots: Sequence[Path] = ()) -> None:
        self.query = query
        self.roots = roots
        self.stamps = {file: _stamp(file) for file in files}

    @cached_property
    def files(self) -> list[Path]:
        """The files that have rows."""
        return list(self.heads)

    @property
    def width(self) -> int:
        """The values in a row, the numbers in its lists included."""
        head = self.heads[self.files[0]]
        return head.width + sum(len(cell) for cell in head.body[0][1] if isinstance(cell, list))

    @cached_property
    def heads(self) -> dict[Path, TableStart]:
        """The first rows of each file that has any."""
        heads: dict[Path, TableStart] = {}
        for file in self.stamps:
            with naming(file), self._open(file, self.query) as table:
                heads |= {file: table.head} if table.head and table.head.body else {}
        if not heads:
            raise ValueError(f"{next(iter(self.stamps))} holds no samples.")
        names = {
            file: set(head.names or map(str, range(head.width))) for file, head in heads.items()
        }
        for file in heads:
            if (
                others := sorted(names[file] ^ names[first := next(iter(heads))])
            ) and not self.query.layout:
                raise ValueError(
                    f"{file} has other columns than {first}: only one has {listed(others)}."
                )
        return heads

    @cached_property
    def layout(self) -> Layout:
        first = self.files[0]
        with naming(first), self._open(first, self.query) as table:
            return self.query.layout or table.layout()

    def count_rows(self, most: int) -> int:
        """Count the rows cheaply. The count is exact only as to whether it is past `most`."""
        total = 0
        for file in self.stamps:
            with naming(file):
                total += (
                    pq.read_metadata(file).num_rows
                    if is_parquet(file)
                    else count_lines(file, most, 0)
                )
            if total > most:
                break
        return total

    def blocks(self, own_share: bool = False) -> Iterator[tuple[int, Samples]]:
        """All the rows or this rank's, with the number of their file. Their `names` are their row
        numbers."""
        query = replace(self.query, layout=self.layout)
        pieces = self._own_pieces() if own_share else None
        for number, file in enumerate(self.files):
            if pieces is not None and number not in pieces:
                continue
            with naming(file), self._open(file, query) as table:
                for block in table.blocks(pieces[number] if pieces else None):
                    if own_share and block.faults:
                        raise ValueError(block.faults[0])
                    yield number, replace(block, layout=self.layout)
            if _stamp(file) != self.stamps[file]:
                raise ValueError(f"{file} changed while the run was reading it.")

    def digest(self) -> str:
        """Changes with any byte of the files. Each rank reads some of them."""
        digests = []
        for file in self.files[distributed.rank() :: distributed.world_size()]:
            with file.open("rb") as content:
                digests.append(hashlib.file_digest(content, "sha256").digest())
        return hashlib.sha256(b"".join(sorted(sum(distributed.gather(digests), [])))).hexdigest()  # noqa: RUF017

    def _open(self, file: Path, query: Query) -> TableFile:
        return TableFile(file, query, next(filter(file.is_relative_to, self.roots), None))

    def _own_pieces(self) -> dict[int, list[int]]:
        """This rank's row groups, by file. A text file is one group. Each goes to the least loaded
        rank."""
        pieces = []
        loads = [0] * distributed.world_size()
        own = dict[int, list[int]]()
        for number, file in enumerate(self.files):
            sizes = [file.stat().st_size]
            if is_parquet(file):
                metadata = pq.read_metadata(file)
                sizes = [
                    metadata.row_group(g).total_byte_size for g in range(metadata.num_row_groups)
                ]
            pieces += [(-size, number, group) for group, size in enumerate(sizes)]
        for size, number, group in sorted(pieces):
            rank = loads.index(min(loads))
            loads[rank] -= size
            if rank == distributed.rank():
                own.setdefault(number, []).append(group)
        return own


def _stamp(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns
