"""A Bloom filter of the training rows: too coarse to tell much of one row, but enough to tell a
batch.

Half of all other rows pass it too. So a row that does not pass was never trained on, and a batch of
which far more than half pass has training rows in it.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from softmmp_torch.checks import warn
from softmmp_torch.data.duplicates import Twins, exceeds_chance, highest_recurrence

MAX_BYTES = 2**23
"""Past 46 million rows the filter fills up, and tells less and less."""


@dataclass(frozen=True)
class Overlap:
    """How many rows of a batch the Bloom filter takes for training rows."""

    share: float
    """About this share of its rows were trained on; 0 unless chance cannot explain
    them."""
    suspects: np.ndarray
    """`[rows]`: the rows to leave out so that none is left that was trained on."""

    def fresh_rows(self, who: str, least: int) -> np.ndarray:
        """A mask of the rows that are not suspects. It warns of the others, and refuses too few."""
        fresh = ~self.suspects
        claim = f"{who} was trained on about {self.share:.0%} of these {len(fresh):,} rows"
        if fresh.sum() < least:
            raise ValueError(f"{claim}, so they would flatter it. Give rows that it has not seen.")
        warn(
            f"{claim}. It cannot tell just which, "
            f"so only the {fresh.sum():,} that are surely new are used."
        )
        return fresh


@dataclass(frozen=True)
class SeenRows:
    """A Bloom filter of the training rows, which it knows by their `Encoder.row_keys`."""

    bits: Tensor
    """The filter, packed into bytes. It has one hash function."""
    recurrence: Tensor
    """The share of fresh rows that equal a training row, as in a table of few values."""

    @classmethod
    def of(cls, keys: np.ndarray, by_chance: bool, streamed: Tensor | None = None) -> "SeenRows":
        """Make the filter of these rows, and of any that a stream has put into the bits `streamed`.

        `by_chance` says whether equal rows are separate observations.
        """
        bits = (
            empty_filter(len(np.unique(keys)))
            if streamed is None
            else streamed.cpu().numpy().copy()
        )
        insert(bits, keys)
        recurrence = Twins(np.unique(keys, return_inverse=True)[1], by_chance).recurrence
        return cls(torch.from_numpy(bits), torch.tensor(recurrence))

    def overlap(self, keys: np.ndarray) -> Overlap:
        """Test whether more of these rows pass than of fresh ones would."""
        bits = np.unpackbits(self.bits.numpy(), bitorder="little").astype(bool)
        passes = bits[keys % len(bits)]
        recurrence = highest_recurrence(float(self.recurrence), int(bits.sum()))
        expected = 1 - (1 - bits.mean()) * (1 - recurrence)
        if not exceeds_chance(passes, keys, expected):
            return Overlap(0.0, np.zeros(len(keys), dtype=bool))
        return Overlap(float((passes.mean() - expected) / (1 - expected)), passes)


def empty_filter(rows: int) -> np.ndarray:
    """The bytes of a filter that so many distinct rows will half fill."""
    return np.zeros(int(np.clip(rows / math.log(2) / 8, 1, MAX_BYTES)), dtype=np.uint8)


def insert(bits: np.ndarray, keys: np.ndarray) -> None:
    places = (keys % (8 * len(bits))).astype(np.int64)
    np.bitwise_or.at(bits, places // 8, (1 << (places % 8)).astype(np.uint8))
