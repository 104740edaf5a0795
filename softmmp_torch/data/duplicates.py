"""Equal rows: copies of one observation, or separate observations that agree by chance.

Rows with equal features are *twins*. Copies must stay on one side of every split. Twins by chance
must not, since fresh rows will have twins in the training data too.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.stats import binom

from softmmp_torch.features.tables.number import MAX_CODES

FALSE_ALARMS = 0.001
"""The share of fresh batches that are taken to hold training rows."""
MIN_MIXED_SHARE = 0.05
"""Copies keep their label. It is a sign of chance if this share of twins' sets has several."""
MIN_PATTERNS = 20
"""Fewer distinct rows are the patterns that a table can have, and not its observations."""


@dataclass(frozen=True)
class Twins:
    """Which rows are equal, and why."""

    numbers: np.ndarray
    """`[rows]`: a number from 0 up that equal rows share."""
    by_chance: bool

    @property
    def copies(self) -> np.ndarray:
        """`[rows]`: a number from 0 up that the copies of one observation share."""
        return np.arange(len(self.numbers)) if self.by_chance else self.numbers

    @property
    def recurrence(self) -> float:
        """Good and Turing's estimate of the share of fresh rows that equal one of these.

        It is the share of the rows that have a twin. A file that was copied whole counts once.
        """
        sizes = np.bincount(self.numbers)
        if not self.by_chance:
            sizes = sizes // sizes.min()
        return float(sizes[sizes > 1].sum() / sizes.sum())


def find_twins(rows: np.ndarray, labels: np.ndarray) -> Twins:
    """Find the equal ones among `[rows, columns]`, and decide whether they are copies.

    Copies may show any one sign of chance, as when a few were relabelled. So it takes two.
    """
    numbers = number_rows(rows)
    may_recur = numbers.max() < MIN_PATTERNS or _recur_like_draws(numbers, labels)
    signs = [may_recur, _labels_differ(numbers, labels), is_discrete(rows)]
    return Twins(numbers, by_chance=signs.count(True) >= 2)


def number_rows(rows: np.ndarray) -> np.ndarray:
    """Give each of `[rows, columns]` a number from 0 up that equal rows share."""
    if rows.dtype.kind == "f":
        # One spelling for NaN, and one for zero.
        rows = np.where(np.isnan(rows), np.inf, rows + 0.0)
    return pd.factorize(np.array([row.tobytes() for row in rows], dtype=object))[0]


def is_discrete(rows: np.ndarray) -> bool:
    """Tell whether every column holds whole numbers or a few values, which can agree by chance."""
    columns = (pd.Series(column).dropna() for column in rows.T)
    return all((cells % 1 == 0).all() or cells.nunique() <= MAX_CODES for cells in columns)


def exceeds_chance(matches: np.ndarray, keys: np.ndarray, chance: float) -> bool:
    """Test whether more rows of a batch match than `chance` explains.

    Rows with equal `keys` may be copies, so the test has only as many trials as there are keys.
    """
    trials = len(np.unique(keys))
    return bool(binom.sf(round(matches.mean() * trials) - 1, trials, chance) <= FALSE_ALARMS)


def highest_recurrence(estimate: float, rows: int) -> float:
    """Add three standard errors to a `Twins.recurrence` of so many rows."""
    return min(1.0, estimate + 3 * (2 * estimate * (1 - estimate) / rows) ** 0.5)


def _labels_differ(numbers: np.ndarray, labels: np.ndarray) -> bool:
    firsts = np.unique(numbers, return_index=True)[1]
    mixed = np.unique(numbers[labels != labels[firsts][numbers]])
    return bool(len(mixed) > MIN_MIXED_SHARE * np.count_nonzero(np.bincount(numbers) > 1))


def _recur_like_draws(numbers: np.ndarray, labels: np.ndarray) -> bool:
    """Tell whether the rows look drawn again and again from a limited set.

    Oversampling repeats the small classes alone, and copying a file repeats all rows about equally.
    Draws give twins to most rows of the class with the most variety, in counts that vary.
    """
    sizes = np.bincount(numbers)
    firsts = np.unique(numbers, return_index=True)[1]
    is_of_most_varied = labels == np.bincount(labels[firsts]).argmax()
    most_have_twins = np.mean(sizes[numbers[is_of_most_varied]] > 1) > 0.5
    # Poisson counts above zero have a variance of at least their mean less one.
    return bool(most_have_twins and sizes.var() > (sizes.mean() - 1) / 2)
