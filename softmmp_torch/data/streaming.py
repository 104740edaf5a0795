"""All the rows of a large table, for the network map: encoded once, and shuffled through a scratch file.

The files may be in any order, even sorted by label. So each block of rows is shuffled and written
out, and a *part* takes one slice of every block.
"""

import logging
import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from softmmp_torch import distributed
from softmmp_torch.data.inputs import TrainingData
from softmmp_torch.data.samples import BLOCK_VALUES, Samples
from softmmp_torch.data.shards import Shards
from softmmp_torch.features.encoder import Encoder
from softmmp_torch.features.tables.encoder import BadCells, TableEncoder
from softmmp_torch.maps.base import MapData

PART_VALUES = 2**23
TEST = -2

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Remainder:
    """What a run knows of the rows that its samples were drawn from."""

    shards: Shards
    rows: int
    train: Samples
    test: Samples | None
    """If it was drawn from the same files."""
    scratch: Path

    def __call__(self, encoder: Encoder, data: TrainingData, class_weights: Tensor) -> "ShardStream":
        assert isinstance(encoder, TableEncoder)
        return ShardStream(self, encoder, data, class_weights.cpu(), self.rows)


@dataclass(frozen=True)
class ShardStream:
    source: Remainder
    encoder: TableEncoder
    sample: TrainingData
    class_weights: Tensor
    rows: int

    @contextmanager
    def open(self, data: MapData) -> Iterator["ScratchFile"]:
        """The file has no name, so it goes with the process, however that ends."""
        self.source.scratch.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=self.source.scratch) as file:
            parts = ScratchFile(
                file, data.scalings[0].middles.index_fill(0, data.scalings[0].targets.columns, 0).cpu()
            )
            for rows in self._encoded(data):
                parts.append(*rows)
            log.info("The network map trains on %s rows.", f"{sum(distributed.gather(parts.rows)):,}")
            yield parts

    def _encoded(self, data: MapData) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        train, test = self.source.train, self.source.test
        sides = pd.Series(data.folds.held_out_by.cpu().numpy(), self._units(train))
        sides = pd.concat([pd.Series(TEST, self._units(test)), sides]) if test else sides
        # Rows of a few values repeat by chance, and are no relatives. Then nothing is kept from the network.
        by_chance = train.groups is None and sides.index.nunique() < len(self.sample.duplicates.unique()) / 2
        sides = sides[:0] if by_chance else sides[~sides.index.duplicated()]
        classes = pd.Index(self.sample.classes.astype(str))
        shares = self.sample.weights.cpu() / self.sample.weights.sum().cpu()
        weights = self.class_weights / (self.class_weights[self.sample.labels.cpu()] @ shares)
        step = max(1, BLOCK_VALUES // self.encoder.width)
        for file, whole in self.source.shards.blocks():
            for block in (whole[first : first + step] for first in range(0, len(whole), step)):
                try:
                    side, labels = (
                        sides.reindex(self._units(block), fill_value=-1).to_numpy(),
                        classes.get_indexer(block.y),
                    )
                    features = self.encoder.encode(block.x, data.features.device).cpu()
                except BadCells as error:
                    row, fault = min(error.faults.items())
                    raise ValueError(
                        f"{self.source.shards.files[file]}, row {block.names[row]}, {fault}."
                    ) from None
                kept = torch.from_numpy((side != TEST) & (labels >= 0))
                numbers = torch.from_numpy(labels)[kept]
                yield features[kept], numbers, weights[numbers], torch.tensor(side)[kept]

    def _units(self, samples: Samples) -> np.ndarray:
        """A hash of each row's group, or else of its cells. It tells a relative of a held-out row."""
        if samples.groups is not None:
            return pd.util.hash_array(samples.groups.astype(object))
        numbers = np.nan_to_num(self.encoder.parse(samples.x).astype(float), nan=np.inf) + 0.0
        return pd.util.hash_pandas_object(pd.DataFrame(numbers), index=False).to_numpy()


class ScratchFile:
    """Rows of float32: the features less `middles`, the label, the weight and the fold."""

    def __init__(self, file: IO[bytes], middles: Tensor) -> None:
        self.file, self.middles, self.width = file, middles, len(middles) + 3
        self.ends, self.generator = [0], torch.Generator().manual_seed(distributed.rank())

    @property
    def rows(self) -> int:
        return self.ends[-1]

    @property
    def count(self) -> int:
        return max(1, math.ceil(self.rows * self.width / PART_VALUES))

    def append(self, features: Tensor, *columns: Tensor) -> None:
        rows = torch.column_stack([(features - self.middles).float(), *(c.float() for c in columns)])
        self.file.write(rows[torch.randperm(len(rows), generator=self.generator)].numpy().tobytes())
        self.ends.append(self.rows + len(rows))

    def read(self, part: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        starts, sizes = np.array(self.ends[:-1], dtype=int), np.diff(self.ends)
        firsts, lasts = (starts + sizes * each // self.count for each in (part, part + 1))
        rows, filled = np.empty(((lasts - firsts).sum(), self.width), np.float32), 0
        for first, count in zip(firsts.tolist(), (lasts - firsts).tolist(), strict=True):
            self.file.seek(4 * self.width * first)
            self.file.readinto(rows[filled : (filled := filled + count)])  # type: ignore[attr-defined]
        labels, weights, folds = torch.from_numpy(rows[:, -3:]).T
        return torch.from_numpy(rows[:, :-3]) + self.middles, labels.long(), weights, folds.long()
