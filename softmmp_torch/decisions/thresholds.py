"""Thresholds from the held-out samples: estimates, or bounds that hold with a given certainty.

One threshold for all classes limits the errors among the accepted. One for each class gives
prediction sets, by Mondrian conformal prediction (Vovk, 2012): a class stays in a sample's set
unless its confidence there is lower than on all but a few of that class's own held-out samples.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import betaincinv, expit, logit
from scipy.stats import rankdata
from torch import Tensor

from softmmp_torch.checks import check_number, warn
from softmmp_torch.data.folds import resample
from softmmp_torch.decisions.held_out import HeldOut
from softmmp_torch.readers.labels import class_number

MIN_REJECTED_SHARE = 0.02
"""The least confident share of the held-out samples. So little is known there that outliers could
hide in it."""
MAX_LOWEST_THRESHOLD = 0.95
"""A confidence that is not rejected merely for being among the lowest."""
MIN_SAMPLES = 20
"""An error rate is not estimated from fewer."""
MIN_SMOOTHED_CONFIDENCE = 0.4
"""Samples below it are often unfamiliar but right, which says nothing about the confident ones."""
SMOOTHING_PRECISIONS = 0.5, 8.0, 2.0
"""The precisions of the priors on the smooth curve's intercept, and its slopes in log-odds and
log-rank."""
MAX_TESTS = 100
START_CAUTION = 1.5
"""The first test allows for this many times the mistakes that the confidences predict, and one
more."""
UNSPENT_ALPHA = 0.5
"""The share of the allowed chance that the tests leave unspent, unless the samples are fresh. The
folds' models share their samples, and their settings were chosen on those held out."""
MaxMiss = float | Mapping[Any, float]


def rejection_curve(
    confidence: np.ndarray, wrong: np.ndarray, weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Every distinct threshold, rising, with the share it rejects and the error among the rest."""
    weights = np.ones(len(wrong)) if weights is None else weights.astype(np.float64)
    thresholds, level = np.unique(confidence, return_inverse=True)
    accepted = np.bincount(level, weights)[::-1].cumsum()[::-1]
    errors = np.bincount(level, weights * wrong)[::-1].cumsum()[::-1]
    return thresholds, 1 - accepted / accepted[0], errors / accepted


@dataclass(frozen=True)
class Curve:
    """The held-out samples from the most confident down, cut after each distinct confidence."""

    thresholds: np.ndarray
    accepted: np.ndarray
    """The share of the samples' weight that each threshold accepts."""
    errors: np.ndarray
    cautious_errors: np.ndarray
    """The higher of the errors with duplicates counted, and counted once."""
    predicted_errors: np.ndarray
    """What the confidences alone predict."""
    sizes: np.ndarray
    """How many independent samples the accepted are worth."""

    @classmethod
    def of(cls, held_out: HeldOut) -> "Curve":
        order = np.argsort(-held_out.confidence.numpy(), kind="stable")
        confidence = held_out.confidence.numpy()[order]
        weights = held_out.weightings()[:, order]
        ends = np.flatnonzero(np.diff(confidence, append=-np.inf))
        totals = weights.cumsum(1)[:, ends]
        errors = (weights * held_out.wrong.numpy()[order]).cumsum(1)[:, ends] / totals
        predicted = (weights * (1 - confidence)).cumsum(1)[:, ends] / totals
        accepted = totals[0] / totals[0, -1]
        sizes = held_out.effective_sizes(order)[ends]
        return cls(confidence[ends], accepted, errors[0], errors.max(0), predicted.max(0), sizes)


def lowest_threshold(held_out: HeldOut, n_classes: int) -> float:
    """The threshold that holds whatever error is allowed, so that the clearly unfamiliar are turned
    away."""
    typical = held_out.confidence[resample(held_out.weights)].numpy()
    rare = np.quantile(typical, MIN_REJECTED_SHARE, method="lower")
    return float(np.clip(rare, 0.5 / n_classes, MAX_LOWEST_THRESHOLD))


def empirical(held_out: HeldOut, max_error: float) -> float:
    """The lowest threshold at which the held-out samples' own error is within `max_error`."""
    curve = Curve.of(held_out)
    if curve.errors.min() > max_error:
        raise ValueError(
            f"No threshold brings the validation error down to {max_error:g}; "
            f"the least within reach is {curve.errors.min():.3g}."
        )
    return float(curve.thresholds[curve.errors <= max_error][-1])


def estimate(held_out: HeldOut, max_error: float) -> float:
    """The threshold that rejects least, with about `max_error` errors among the rest.

    Counting mistakes alone would favour a lucky run of right answers. So each sample counts half
    by its outcome, and half by a smooth curve of the error against the confidence.
    """
    curve = Curve.of(held_out)
    confidence = held_out.confidence.numpy()
    smooth = rejection_curve(confidence, _smooth_errors(held_out), held_out.weights.numpy())[2][
        ::-1
    ]
    target = max(max_error, 0.1 / len(confidence))  # A smooth curve never reaches zero.
    has_enough = curve.sizes >= MIN_SAMPLES - 1e-6
    blend = np.where(has_enough, (curve.errors + smooth) / 2, np.maximum(curve.errors, smooth))
    if (blend <= target).any():
        return float(curve.thresholds[blend <= target][-1])
    empirical(held_out, max_error)  # It raises if the rate is out of reach.
    warn(
        f"Hardly any input is sure enough for an error rate of {max_error:g}, "
        "so nearly all will be rejected."
    )
    return max(float(curve.thresholds[0]), 1 - target / 2)


def warn_if_unsupported(held_out: HeldOut, threshold: float, max_error: float) -> None:
    """Warn if so few held-out samples are accepted that twice the rate could have passed for it."""
    accepted = np.flatnonzero(held_out.confidence.numpy() >= threshold)
    if max_error and len(accepted):
        size = held_out.effective_sizes(accepted)[-1]
        if (possible := float(upper_bounds(np.array(max_error), size, 0.95))) > 2 * max_error:
            warn(
                f"The {size:,.0f} independent held-out samples that are accepted are too few to "
                "support an "
                f"error rate of {max_error:g}: it may well be {possible:.2g}. Label more samples."
            )


def _smooth_errors(held_out: HeldOut) -> np.ndarray:
    """Logistic regression on the log-odds, with a prior that takes the confidence for a
    probability.

    It also sees the ranks, since saturated scores may order the surest samples but not tell how
    sure.
    """
    confidence = held_out.confidence.numpy()
    wrong = held_out.wrong.numpy()
    ranks = np.log(rankdata(-confidence) / len(confidence) + MIN_REJECTED_SHARE)
    terms = np.stack(
        [np.ones_like(ranks), logit(np.clip(1 - confidence, 1e-9, 0.9)), ranks - ranks.mean()]
    )
    prior = np.array([0.0, 1.0, 0.0])
    counted, once = held_out.weightings()
    weights = once / counted.mean() * (confidence > MIN_SMOOTHED_CONFIDENCE)

    def loss(line: np.ndarray) -> float:
        fitted = line @ terms
        log_losses = np.logaddexp(0, fitted) - wrong * fitted
        return weights @ log_losses + (line - prior) ** 2 @ SMOOTHING_PRECISIONS

    return expit(minimize(loss, prior, bounds=[(None, None), (0, None), (0, None)]).x @ terms)


def upper_bounds(errors: np.ndarray, sizes: np.ndarray | float, certainty: float) -> np.ndarray:
    """The highest error rates that an exact binomial test (Clopper and Pearson) leaves standing."""
    right = (1 - errors) * sizes
    return np.where(
        right > 0, betaincinv(errors * sizes + 1, np.maximum(right, 1e-9), certainty), 1.0
    )


def tested_certainty(held_out: HeldOut, certainty: float) -> float:
    return certainty if held_out.fresh else certainty + UNSPENT_ALPHA * (1 - certainty)


def bound(held_out: HeldOut, max_error: float, certainty: float) -> float:
    """A threshold whose true error exceeds `max_error` with a chance of at most 1 - `certainty`.

    This is Learn then Test (Angelopoulos and others, 2021) with a fixed sequence: ever lower
    thresholds are tested until one fails, which spends the allowed chance only once. The sequence
    starts where the confidences, not the outcomes, promise the lowest bound.
    """
    claim = f"An error rate of {max_error:g} cannot be guaranteed with a certainty of {certainty:g}"
    certainty = tested_certainty(held_out, certainty)
    curve = Curve.of(held_out)
    expected = np.minimum(START_CAUTION * curve.predicted_errors + 1 / curve.sizes, 1)
    start = int(upper_bounds(expected, curve.sizes, certainty).argmin())
    grid = np.searchsorted(curve.accepted, np.linspace(0, 1, MAX_TESTS + 1) - 1e-12)
    tested = np.unique([start, *grid[grid > start]])
    bounds = upper_bounds(curve.cautious_errors[tested], curve.sizes[tested], certainty)
    if (passed := np.logical_and.accumulate(bounds <= max_error)).any():
        return float(curve.thresholds[tested[passed][-1]])

    error = curve.cautious_errors[start]
    samples = len(held_out.wrong)
    worth = curve.sizes[-1]
    have = f"{samples:,} held-out samples"
    unit = "held-out samples"
    if worth < samples - 1:
        have += (
            ", which their groups, weights, duplicates or order make "
            f"worth {worth:,.0f} independent ones"
        )
        unit = "independent ones"
    times = np.geomspace(1, 1e5, 200)
    if (enough := upper_bounds(error, times * curve.sizes[start], certainty) <= max_error).any():
        raise ValueError(
            f"{claim} from {have}. It would take about {math.ceil(times[enough][0] * worth):,}."
        )
    fewest = math.ceil(math.log1p(-certainty) / math.log1p(-min(0.5, max(max_error, 1e-12))))
    raise ValueError(
        f"{claim}: of the surest {curve.accepted[start]:.0%} of the held-out samples, "
        f"{error:.1%} are wrong. "
        f"Even without a mistake, it would take {fewest:,} {unit}."
    )


def miss_rates(max_miss: MaxMiss, classes: np.ndarray) -> dict[int, float]:
    """The rates by class number. In a dict, the key None gives that of the classes that it does not
    name."""
    named = dict(max_miss) if isinstance(max_miss, Mapping) else {None: max_miss}
    for rate in named.values():
        check_number("max_miss", rate, above=0, max=0.5)
    rates = dict.fromkeys(range(len(classes)), named.pop(None)) if None in named else {}
    return rates | {class_number(label, classes, "max_miss"): rate for label, rate in named.items()}


def class_thresholds(
    held_out: HeldOut, classes: np.ndarray, max_miss: MaxMiss, certainty: float | None
) -> Tensor:
    """The least confidence at which each class stays in a set. It is NaN for a class with no
    guarantee."""
    certainty = certainty and tested_certainty(held_out, certainty)
    thresholds = torch.full((len(classes),), torch.nan, dtype=torch.float64)
    scarce = []
    order = held_out.label_confidence.argsort().numpy()
    weightings = held_out.weightings()
    for number, rate in miss_rates(max_miss, classes).items():
        own = order[held_out.labels.numpy()[order] == number]
        size = held_out.effective_sizes(own)[-1] if len(own) else 0.0
        weights = weightings[:, own]
        below = ((weights.cumsum(1) - weights) / weights.sum(1, keepdims=True)).max(0)
        misses = (
            upper_bounds(below, size, certainty) if certainty else (below * size + 1) / (size + 1)
        )
        if (allowed := own[misses <= rate + 1e-9]).size:
            thresholds[number] = held_out.label_confidence[allowed[-1]]
        else:
            needed = math.log1p(-certainty) / math.log1p(-rate) if certainty else 1 / rate - 1
            thresholds[number] = 0
            label = classes.tolist()[number]
            scarce.append(f"{label!r} has {size:.0f} and would take {math.ceil(needed - 1e-9)}")
    if scarce:
        warn(
            "These classes have too few independent held-out samples to be ruled out of any set: "
            f"{'; '.join(scarce[:12])}. Allow them more misses, or get more of their samples."
        )
    return thresholds


def prediction_sets(
    confidences: Tensor, label: Tensor, thresholds: Tensor, unfamiliar: Tensor
) -> Tensor:
    """`[samples, classes]`. Each step after the first only adds classes, so the guarantee holds."""
    thresholds = thresholds.to(confidences.device)
    sets = confidences >= thresholds
    chosen = label[:, None] == torch.arange(len(thresholds), device=label.device)
    any_left = sets.any(1, keepdim=True)
    # An unfamiliar sample must not be left with one class. If any cannot be ruled out, none is.
    usual = sets | (chosen & (thresholds.isnan() | ~any_left))
    unfamiliar = unfamiliar[:, None]
    # onnxruntime has no `where` for booleans.
    return (unfamiliar & any_left) | (~unfamiliar & usual)
