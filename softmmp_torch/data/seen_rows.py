"""A Bloom filter of the training rows: too coarse to tell much of one row, but enough to tell a
batch.

Half of all other rows pass it too. So a row that does not pass was never trained on, and a batch of
which far more than half pass has training rows in it.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy.stats import binom
from torch import Tensor

from softmmp_torch.checks import warn

MAX_BYTES = 2**23
"""Past 46 million rows the filter fills up, and tells less and less."""
FALSE_ALARMS = 0.001
"""The share of fresh batches that are taken to have training rows."""
TYPICAL_BATCH = 5
"""A fresh batch is taken to be about a fifth as large as the training data, as the held-out rows
are."""


@dataclass(frozen=True)
class Overlap:
    """How many rows of a batch the Bloom filter takes for training rows."""

    share: float
    """About this share of its distinct rows were trained on; 0 unless chance cannot explain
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
    """The share of a fresh batch's distinct rows that equal a training row, as in a table of few
    values."""

    @classmethod
    def of(cls, keys: np.ndarray, streamed: Tensor | None = None) -> "SeenRows":
        """The filter of these rows, and of those that a stream has already put into the bits
        `streamed`."""
        bits = (
            empty_filter(len(np.unique(keys)))
            if streamed is None
            else streamed.cpu().numpy().copy()
        )
        insert(bits, keys)
        return cls(torch.from_numpy(bits), torch.tensor(estimate_recurrence(keys)))

    def overlap(self, keys: np.ndarray) -> Overlap:
        """Test whether more of these rows pass than of fresh ones would."""
        bits = np.unpackbits(self.bits.numpy(), bitorder="little").astype(bool)
        distinct, places = np.unique(keys, return_inverse=True)
        passes = bits[distinct % len(bits)]
        expected = 1 - (1 - bits.mean()) * (1 - self._highest_recurrence(int(bits.sum())))
        if binom.sf(passes.sum() - 1, len(passes), expected) > FALSE_ALARMS:
            return Overlap(0.0, np.zeros(len(keys), dtype=bool))
        return Overlap(float((passes.mean() - expected) / (1 - expected)), passes[places])

    def _highest_recurrence(self, rows: int) -> float:
        """The estimate is from so many rows, and so may be three standard errors too low."""
        estimate = float(self.recurrence)
        return min(1.0, estimate + 3 * math.sqrt(2 * estimate * (1 - estimate) / rows))


def estimate_recurrence(keys: np.ndarray) -> float:
    """The share of a fresh batch's distinct rows that would equal one of these, after Good and
    Turing.

    If every row comes thrice, those are copies, and fresh rows will still be new.
    """
    _, counts = np.unique(keys, return_counts=True)
    in_a_batch = (counts // counts.min()).clip(max=TYPICAL_BATCH)
    return float(in_a_batch[in_a_batch > 1].sum() / in_a_batch.sum())


def empty_filter(rows: int) -> np.ndarray:
    """The bytes of a filter that so many distinct rows will half fill."""
    return np.zeros(int(np.clip(rows / math.log(2) / 8, 1, MAX_BYTES)), dtype=np.uint8)


def insert(bits: np.ndarray, keys: np.ndarray) -> None:
    places = (keys % (8 * len(bits))).astype(np.int64)
    np.bitwise_or.at(bits, places // 8, (1 << (places % 8)).astype(np.uint8))
