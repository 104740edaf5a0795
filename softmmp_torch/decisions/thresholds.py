"""Reject thresholds from the held-out samples: an estimate, or a bound that holds with a given certainty."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit
from scipy.stats import beta, rankdata

from softmmp_torch.checks import warn
from softmmp_torch.decisions.calibration import rejection_curve
from softmmp_torch.decisions.held_out import HeldOut

MIN_REJECTED_SHARE = 0.02
"""The least confident share of the held-out samples. So little is known there that junk could hide in it."""
MAX_LOWEST_THRESHOLD = 0.95
"""A confidence that is not rejected merely for being among the lowest."""
MIN_SAMPLES = 20
"""An error rate is not estimated from fewer."""
MAX_TESTS = 100
"""The bound tests this many thresholds at most."""
UNSPENT_ALPHA = 0.5
"""The share of the allowed chance that the tests leave unspent. They are exact for independent trials,
but the folds' models share their samples, and their settings were chosen on those held out."""


@dataclass(frozen=True)
class Curve:
    """The held-out samples from the most confident down, cut after each distinct confidence."""

    thresholds: np.ndarray
    accepted: np.ndarray
    mistakes: np.ndarray


def curve_of(validation: HeldOut) -> Curve:
    confidence, wrong = validation.confidence.numpy(), validation.wrong.numpy()
    thresholds, rejected, errors = (part[::-1] for part in rejection_curve(confidence, wrong))
    accepted = np.round((1 - rejected) * len(wrong))
    return Curve(thresholds, accepted, np.round(errors * accepted))


def lowest_threshold(validation: HeldOut, n_classes: int) -> float:
    """Whatever error is allowed, the clearly unfamiliar are turned away."""
    rare = np.quantile(validation.confidence.numpy(), MIN_REJECTED_SHARE, method="lower")
    return float(np.clip(rare, 0.5 / n_classes, MAX_LOWEST_THRESHOLD))


def empirical(validation: HeldOut, max_error: float) -> float:
    """The lowest threshold at which the held-out samples' own error is within `max_error`."""
    thresholds, _, errors = rejection_curve(
        *(t.double().numpy() for t in (validation.confidence, validation.wrong, validation.weights))
    )
    if errors.min() > max_error:
        raise ValueError(
            f"No threshold brings the validation error down to {max_error:g}; "
            f"the least within reach is {errors.min():.3g}."
        )
    return float(thresholds[(errors <= max_error).argmax()])


def estimate(validation: HeldOut, max_error: float) -> float:
    """The threshold that rejects least, with about `max_error` errors among the rest.

    Counting mistakes alone would favour a lucky run of right answers. So each sample counts half
    by its outcome, and half by a smooth curve of the error against the confidence.
    """
    confidence, wrong, weights = (
        t.double().numpy() for t in (validation.confidence, validation.wrong, validation.weights)
    )
    thresholds, _, counted = rejection_curve(confidence, wrong, weights)
    smooth = rejection_curve(
        confidence, _smooth_errors(confidence, wrong, weights, float(validation.repeats)), weights
    )[2]
    accepted = curve_of(validation).accepted[::-1] / float(validation.repeats)
    target = max(max_error, 0.1 / len(wrong))  # A smooth curve never reaches zero.
    good = np.where(accepted >= MIN_SAMPLES, (counted + smooth) / 2, np.maximum(counted, smooth)) <= target
    if good.any():
        return float(thresholds[good.argmax()])
    empirical(validation, max_error)  # It raises if the rate is out of reach.
    warn(
        f"Hardly any input is sure enough for an error rate of {max_error:g}, so nearly all will be rejected."
    )
    return max(float(thresholds[-1]), 1 - target / 2)


def _smooth_errors(
    confidence: np.ndarray, wrong: np.ndarray, weights: np.ndarray, repeats: float
) -> np.ndarray:
    """Logistic regression on the log-odds, drawn towards taking the confidence at its word.

    It also sees the ranks, since saturated scores may order the surest samples but not tell how sure.
    """
    ranks = np.log(rankdata(-confidence) / len(confidence) + 0.02)
    terms = np.stack([np.ones_like(ranks), logit(np.clip(1 - confidence, 1e-9, 0.9)), ranks - ranks.mean()])
    prior, precisions = np.array([0.0, 1.0, 0.0]), np.array([0.5, 8.0, 2.0])
    # Unfamiliar samples are often right all the same, which says nothing about the confident ones.
    weights = weights / weights.mean() / repeats * (confidence > 0.4)

    def loss(line: np.ndarray) -> float:
        fitted = line @ terms
        return weights @ (np.logaddexp(0, fitted) - wrong * fitted) + precisions @ (line - prior) ** 2

    return expit(minimize(loss, prior, bounds=[(None, None), (0, None), (0, None)]).x @ terms)


def upper_bounds(mistakes: np.ndarray, accepted: np.ndarray, certainty: float, repeats: float) -> np.ndarray:
    """At each threshold, the highest error rate that an exact binomial test leaves standing."""
    wrong, right = mistakes / repeats, (accepted - mistakes) / repeats
    return np.where(right > 0, beta.ppf(certainty, wrong + 1, np.maximum(right, 1e-9)), 1.0)


def bound(validation: HeldOut, max_error: float, certainty: float) -> float:
    """A threshold whose true error exceeds `max_error` with a chance of at most 1 - `certainty`.

    This is Learn then Test (Angelopoulos and others, 2021) with a fixed sequence: ever lower
    thresholds are tested until one fails, which spends the allowed chance only once. The sequence
    starts where the confidences, not the outcomes, promise the lowest bound.
    """
    claim = f"An error rate of {max_error:g} cannot be promised with a certainty of {certainty:g}"
    certainty += UNSPENT_ALPHA * (1 - certainty)
    curve, repeats = curve_of(validation), float(validation.repeats)
    samples = int(curve.accepted[-1])
    promised = np.cumsum((1 - curve.thresholds) * np.diff(curve.accepted, prepend=0))
    # Allowing for a mistake more than promised keeps the start clear of one stroke of bad luck.
    cautious = np.minimum(1.5 * promised + repeats, curve.accepted)
    start = int(upper_bounds(cautious, curve.accepted, certainty, repeats).argmin())
    grid = np.searchsorted(curve.accepted, np.linspace(0, samples, MAX_TESTS + 1))
    tested = np.unique([start, *grid[grid > start]])
    bounds = upper_bounds(curve.mistakes[tested], curve.accepted[tested], certainty, repeats)
    passed = np.logical_and.accumulate(bounds <= max_error)
    if passed.any():
        return float(curve.thresholds[tested[passed][-1]])

    for times in np.geomspace(1, 1e5, 200):
        if (
            upper_bounds(curve.mistakes[start], curve.accepted[start], certainty, repeats / times)
            <= max_error
        ):
            needed = math.ceil(times * samples)
            raise ValueError(f"{claim} from {samples:,} held-out samples. It would take about {needed:,}.")
    error, surest = curve.mistakes[start] / curve.accepted[start], int(curve.accepted[start])
    fewest = math.ceil(math.log1p(-certainty) / math.log1p(-min(0.5, max(max_error, 1e-12))))
    raise ValueError(
        f"{claim}: of the {surest:,} surest held-out samples, {error:.1%} are wrong. "
        f"Even without a mistake, it would take {fewest:,} held-out samples."
    )
