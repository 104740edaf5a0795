"""Paired differences between runs, with their 95% intervals."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri, stdtrit

QUANTILE = 0.975


class Difference(NamedTuple):
    mean: float
    margin: float
    """Half the interval's width, or NaN if it cannot be told."""


def over_seeds(differences: Sequence[float]) -> Difference:
    """By Student's t."""
    count = len(differences)
    error = np.std(differences, ddof=1) / count**0.5 if count > 1 else np.nan
    return Difference(float(np.mean(differences)), float(stdtrit(count - 1, QUANTILE) * error))


def of_errors(mistakes: Sequence[tuple[set[str], set[str]]], samples: int) -> Difference:
    """From the samples that each run of a pair gets wrong. More seeds do not make the test set larger, so
    the interval covers the draw of the samples as well as that of the seeds."""
    by_seed = over_seeds([(len(own) - len(other)) / samples for own, other in mistakes])
    signs = [dict.fromkeys(own - other, 1) | dict.fromkeys(other - own, -1) for own, other in mistakes]
    by_sample = pd.DataFrame(signs).sum().to_numpy(float) / len(mistakes)
    # One disagreement more than was seen, or runs that happen to agree would seem equal for certain.
    variance = ((by_sample @ by_sample + 1) / samples - by_seed.mean**2) / samples
    return Difference(
        by_seed.mean, float(np.hypot(np.nan_to_num(by_seed.margin), ndtri(QUANTILE) * variance**0.5))
    )
