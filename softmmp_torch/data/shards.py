"""A table that is a folder of files, or one large file: read in batches, each rank its own share."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import dataset

from softmmp_torch import distributed
from softmmp_torch.checks import first_line, listed
from softmmp_torch.data.grid import Block
from softmmp_torch.data.headers import TableStart, find_head
from softmmp_torch.data.images import SUFFIXES, is_litter
from softmmp_torch.data.layouts import find_layout
from softmmp_torch.data.samples import BLOCK_VALUES, Query, Samples
from softmmp_torch.data.streams import OPENERS, count_lines
from softmmp_torch.data.tables import open_grid, read_table, samples_of
from softmmp_torch.data.typed import as_frame
from softmmp_torch.features.layout import Layout

TABLE_SUFFIXES = ".parquet", ".csv", ".tsv"


def table_files(path: Path) -> list[Path]:
    """The file itself, or those in a folder at any depth. A folder with images in it is no table."""
    if not path.is_dir():
        return [path] if path.is_file() and _suffix(path) in TABLE_SUFFIXES else []
    files = []
    for file in path.glob("**/*"):
        if not any(is_litter(part) or part.startswith("_") for part in file.relative_to(path).parts):
            if file.suffix.lower() in SUFFIXES:
                return []
            files += [file] if _suffix(file) in TABLE_SUFFIXES and file.is_file() else []
    # An image folder may have an index beside linked sub-folders, which this walk does not enter.
    return [] if any(each.is_symlink() and each.is_dir() for each in path.iterdir()) else sorted(files)


def _suffix(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in OPENERS else path).suffix.lower()


def count_rows(files: list[Path], most: int) -> int:
    """Exact only as to whether it is past `most`."""
    total = 0
    for file in files:
        with _naming(file):
            is_parquet = _suffix(file) == ".parquet"
            total += dataset.dataset(file).count_rows() if is_parquet else count_lines(file, most, 0)
        if total > most:
            break
    return total


@dataclass(frozen=True)
class Piece:
    """A row group of a Parquet file, or a whole text file."""

    file: int
    size: int
    row_group: Any = None
    first_row: int = 0


class Shards:
    def __init__(self, files: list[Path], query: Query) -> None:
        self.query, starts = query, {file: _start(file, query) for file in files}
        self.starts = {file: start for file, start in starts.items() if start}
        if not self.starts:
            raise ValueError(f"{files[0]} holds no samples.")
        self.files, self.head = list(self.starts), next(iter(self.starts.values()))
        for file, head in self.starts.items():
            if others := sorted(set(_names(head)) ^ set(_names(self.head))):
                raise ValueError(
                    f"{file} has other columns than {self.files[0]}: only one has {listed(others)}."
                )
        with _naming(self.files[0]):
            self.layout: Layout = find_layout(self.head, query)
            self.groups = self.head.find(query.groups) if query.groups else None

    def blocks(self) -> Iterator[tuple[int, Samples]]:
        """This rank's rows, with the number of their file. They have no `names`: their index is the row."""
        for piece in self._own_pieces:
            file, row = self.files[piece.file], piece.first_row
            with _naming(file):
                if piece.row_group is None:  # Text goes through our reader, so that its size changes no rule.
                    for block in read_table(file, replace(self.query, layout=self.layout)):
                        if block.faults:
                            raise ValueError(block.faults[0])
                        yield piece.file, replace(block, names=block.x.index.to_numpy(), layout=self.layout)
                    continue
                options = {"batch_size": max(1, BLOCK_VALUES // self.head.width), "batch_readahead": 0}
                for batch in piece.row_group.to_batches(
                    columns=self.head.names, use_threads=False, **options
                ):
                    cells = Block(as_frame(batch).set_axis(range(row, row := row + len(batch))))
                    yield (
                        piece.file,
                        samples_of(file, cells, self.layout, self.groups, [], self.query, named=False),
                    )

    @cached_property
    def _own_pieces(self) -> list[Piece]:
        """The largest first, each to the rank that has least."""
        pieces, loads, own = list(self._pieces()), [0] * distributed.world_size(), []
        for piece in sorted(pieces, key=lambda piece: -piece.size):
            loads[rank := loads.index(min(loads))] += piece.size
            own += [piece] if rank == distributed.rank() else []
        return sorted(own, key=lambda piece: (piece.file, piece.first_row))

    def _pieces(self) -> Iterator[Piece]:
        options = dataset.ParquetFragmentScanOptions(pre_buffer=False, use_buffered_stream=True)
        for number, file in enumerate(self.files):
            if _suffix(file) != ".parquet":
                yield Piece(number, file.stat().st_size)
                continue
            form, row = dataset.ParquetFileFormat(default_fragment_scan_options=options), 1
            (whole,) = dataset.dataset(file, format=form).get_fragments()
            for part in whole.split_by_row_group():
                yield Piece(number, part.row_groups[0].total_byte_size, part, row)
                row += part.row_groups[0].num_rows


def _start(file: Path, query: Query) -> TableStart | None:
    """Its first rows, if it has any."""
    with _naming(file), ExitStack() as stack:
        preview = open_grid(file, query, stack).preview
        return head if preview and (head := find_head(preview, query)).body else None


def _names(head: TableStart) -> list[str]:
    return head.names or list(map(str, range(head.width)))


@contextmanager
def _naming(file: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, pa.ArrowException, EOFError) as error:
        message = first_line(error)
        raise ValueError(message if str(file) in message else f"Cannot read {file}: {message}") from None
