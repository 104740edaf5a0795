"""A table that is too large for memory: a bounded sample of it, and all its rows for the network
map.

The files may be in any order, even sorted by label. So each block of rows is encoded, shuffled and
written to a scratch file, and a *part* takes one slice of every block.
"""

import logging
import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from softmmp_torch import distributed
from softmmp_torch.checks import MAX_CLASSES, check_limit
from softmmp_torch.data.inputs import TrainingData
from softmmp_torch.data.seen_rows import empty_filter, insert
from softmmp_torch.features.encoder import Encoder
from softmmp_torch.features.tables.cells import value_keys
from softmmp_torch.features.tables.encoder import BadCells, TableEncoder
from softmmp_torch.nn.tiling import slices
from softmmp_torch.readers.reading import join
from softmmp_torch.readers.samples import BLOCK_VALUES, Samples
from softmmp_torch.readers.shards import Shards

PART_VALUES = 2**23
TEST = -2
MAX_SAMPLE_VALUES = 20_000_000
RARE_ROWS = 2000
"""Each class keeps so many rows, or all that it has, as long as that at most doubles the sample."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sample:
    samples: Samples
    """The sample. Its weights undo the favour shown to rare classes."""
    is_uniform: np.ndarray
    """Which samples a uniform draw would have had too. The others were added for their rare
    class."""
    rows: int
    """The count of all the table's labelled rows."""


def draw_sample(shards: Shards, size: int) -> Sample:
    """The rows whose position has the lowest hash, so the sample is the same with any number of
    ranks."""
    size = max(1, min(size, MAX_SAMPLE_VALUES // shards.width))
    held = list[Samples]()
    counts = pd.Series(dtype=float)
    bars = pd.Series(dtype=np.uint64)
    for file, block in shards.blocks(own_share=True):
        counts = counts.add(pd.Series(block.y).value_counts(), fill_value=0)
        check_limit("classes (does --label name the right column?)", len(counts), MAX_CLASSES)
        block = replace(block, names=np.uint64(file << 40) + block.names.astype(np.uint64))
        highest = bars.reindex(block.y, fill_value=np.iinfo(np.uint64).max).to_numpy(np.uint64)
        held.append(block[pd.util.hash_array(block.names) <= highest])
        if sum(map(len, held)) > 3 * size:
            kept, _, bars = _lowest(join(held), size, len(counts))
            held = [kept]
    everyone = distributed.gather(
        ([_lowest(join(held), size, len(counts))[0]] if held else [], counts)
    )
    counts = pd.concat([each for _, each in everyone]).groupby(level=0).sum().astype(int)
    candidates = join([part for parts, _ in everyone for part in parts])
    samples, is_uniform, _ = _lowest(candidates, size, len(counts))
    shares = (counts / pd.Series(samples.y).value_counts())[samples.y].to_numpy()
    names = [f"{shards.files[place >> 40]}:{place % 2**40}" for place in samples.names.tolist()]
    weights = None if is_uniform.all() else shares / shares.max()
    samples = replace(samples, names=np.array(names, dtype=object), weights=weights)
    return Sample(samples, is_uniform, int(counts.sum()))


def _lowest(samples: Samples, size: int, classes: int) -> tuple[Samples, np.ndarray, pd.Series]:
    """The samples to keep, in the order of the files; which of them have the lowest hashes of all;
    and for each class, the highest hash that could still be kept."""
    samples = samples[np.argsort(samples.names)]
    hashes = pd.Series(pd.util.hash_array(samples.names))
    quota = max(1, min(RARE_ROWS, size // classes))
    is_uniform = hashes.rank() <= size
    by_class = hashes.groupby(samples.y)
    kept = (is_uniform | (by_class.rank() <= quota)).to_numpy()
    bars = hashes[kept].groupby(np.asarray(samples.y)[kept]).max()[by_class.size() >= quota]
    bars = bars.clip(lower=hashes[is_uniform].max()) if len(samples) >= size else bars[:0]
    return samples[kept], is_uniform.to_numpy()[kept], bars


@dataclass
class Stream:
    """All the rows that a run's samples were drawn from. `fit` attaches what it has learned, and
    the network map opens it."""

    shards: Shards
    rows: int
    train: Samples
    test: Samples | None
    scratch: Path
    tests_elsewhere: bool = False
    """Whether the test samples are the user's own, and not drawn from the same files."""
    seen: Tensor | None = None
    """Once it has been opened: the Bloom filter of the rows that it gave."""

    def attach(self, encoder: Encoder, sample: TrainingData, class_weights: Tensor) -> None:
        """Take the fitted encoder, the encoded sample and the class weights, for `open`."""
        assert isinstance(encoder, TableEncoder)
        self.encoder = encoder
        self.sample = sample
        self.class_weights = class_weights.cpu()

    @contextmanager
    def open(self, held_out_by: Tensor, middles: Tensor) -> Iterator["ScratchFile"]:
        """This rank's rows, shuffled. The file has no name, so it goes with the process."""
        self.scratch.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=self.scratch) as file:
            parts = ScratchFile(file, middles.cpu())
            seen = empty_filter(self.rows)
            for rows in self._encoded(held_out_by, seen):
                parts.append(*rows)
            self.seen = torch.from_numpy(np.bitwise_or.reduce(distributed.gather(seen)))
            parts.all_rows = sum(distributed.gather(parts.rows))
            log.info("The network map trains on %s rows.", f"{parts.all_rows:,}")
            yield parts

    def _encoded(self, held_out_by: Tensor, seen: np.ndarray) -> Iterator[tuple[Tensor, ...]]:
        """The features, the labels, the weights, and the fold that holds each row out, or -1."""
        find_sides = self._sides(held_out_by.cpu().numpy())
        classes = pd.Series(
            range(len(self.sample.classes)), value_keys(self.sample.classes.astype(str))
        )
        shares = self.sample.weights.cpu() / self.sample.weights.sum().cpu()
        weights = self.class_weights / (self.class_weights[self.sample.labels.cpu()] @ shares)
        step = max(1, BLOCK_VALUES // self.encoder.width)
        for file, block in self.shards.blocks(own_share=True):
            try:
                keys = self.encoder.row_keys(block.x)
            except BadCells as error:
                row, fault = min(error.faults.items())
                raise ValueError(
                    f"{self.shards.files[file]}, row {block.names[row]}, {fault}."
                ) from None
            sides = torch.tensor(find_sides(file, block, keys))
            labels = torch.tensor(
                _by_first(classes).reindex(value_keys(block.y), fill_value=-1).to_numpy()
            )
            used = (sides != TEST) & (labels >= 0)
            insert(seen, keys[used.numpy()])
            encoded = self.encoder.encode_slices(block.x, step, held_out_by.device)
            for features, rows in zip(encoded, slices(len(block), step), strict=False):
                kept = used[rows]
                numbers = labels[rows][kept]
                yield features.cpu()[kept], numbers, weights[numbers], sides[rows][kept]

    def _sides(self, held_out_by: np.ndarray) -> Callable[[int, Samples, np.ndarray], np.ndarray]:
        """A function from a file's number, a block of it and the block's keys to each row's fold,
        or `TEST`.

        A row goes with its relative in the sample: one of its group, its neighbour in a series, or
        its twin.
        """
        parts = [(self.train, held_out_by)]
        if self.test:
            parts.insert(0, (self.test, np.full(len(self.test), TEST)))
        twins = _by_first(
            pd.concat(pd.Series(side, self.encoder.row_keys(own.x)) for own, side in parts)
        )
        # Keys have float32's digits, so far from zero most rows share one by chance.
        are_blurred = 2 * len(np.unique(self.sample.keys)) < len(self.sample.duplicates.unique())
        if self.sample.relations.twins.by_chance or are_blurred:  # Such twins are no relatives.
            twins = twins[:0]
        drawn = parts[-1:] if self.tests_elsewhere else parts
        relatives = None
        if self.train.groups is not None:
            relatives = _by_first(
                pd.concat(pd.Series(side, value_keys(own.groups)) for own, side in drawn)
            )
        elif self.sample.series:
            relatives = pd.concat(
                pd.Series(side, self._places(own)) for own, side in drawn
            ).sort_index()

        def find(file: int, block: Samples, keys: np.ndarray) -> np.ndarray:
            of_twins = twins.reindex(keys, fill_value=-1).to_numpy()
            if relatives is None:
                return of_twins
            if block.groups is not None:
                sides = relatives.reindex(value_keys(block.groups), fill_value=-1)
            else:
                sides = relatives.reindex(
                    (file << 40) + block.names.astype(np.int64), method="nearest"
                )
            return np.where(of_twins == TEST, TEST, sides)

        return find

    def _places(self, samples: Samples) -> list[int]:
        """Numbers that put the samples in the order of the files, from their names."""
        files = {str(file): number for number, file in enumerate(self.shards.files)}
        names = (name.rpartition(":") for name in samples.names)
        return [(files[file] << 40) + int(row) for file, _, row in names]


def _by_first(sides: pd.Series) -> pd.Series:
    return sides[~sides.index.duplicated()]


class ScratchFile:
    """Rows of float32: the features less `middles`, the label, the weight and the fold."""

    all_rows: int
    """The rows in all the ranks' files."""

    def __init__(self, file: IO[bytes], middles: Tensor) -> None:
        self.file = file
        self.middles = middles
        self.width = len(middles) + 3
        self.ends = [0]
        self.generator = torch.Generator().manual_seed(distributed.rank())

    @property
    def rows(self) -> int:
        return self.ends[-1]

    @property
    def count(self) -> int:
        return max(1, math.ceil(self.rows * self.width / PART_VALUES))

    def append(self, features: Tensor, *columns: Tensor) -> None:
        rows = torch.column_stack(
            [(features - self.middles).float(), *(c.float() for c in columns)]
        )
        self.file.write(rows[torch.randperm(len(rows), generator=self.generator)].numpy().tobytes())
        self.ends.append(self.rows + len(rows))

    def read(self, part: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        starts = np.array(self.ends[:-1], dtype=int)
        sizes = np.diff(self.ends)
        firsts, lasts = (starts + sizes * each // self.count for each in (part, part + 1))
        rows = np.empty(((lasts - firsts).sum(), self.width), np.float32)
        filled = 0
        for first, count in zip(firsts.tolist(), (lasts - firsts).tolist(), strict=True):
            self.file.seek(4 * self.width * first)
            self.file.readinto(rows[filled : filled + count])  # type: ignore[attr-defined]
            filled += count
        labels, weights, folds = torch.from_numpy(rows[:, -3:]).T
        return torch.from_numpy(rows[:, :-3]) + self.middles, labels.long(), weights, folds.long()
