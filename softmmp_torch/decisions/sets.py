"""Prediction sets with a promise for each class: Mondrian conformal prediction (Vovk, 2012).

A class stays in a sample's set unless its confidence there is lower than on all but a few of
that class's own held-out samples.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from softmmp_torch.checks import check_number, warn
from softmmp_torch.data.labels import class_number
from softmmp_torch.decisions.held_out import NEEDS_RECALIBRATION, HeldOut
from softmmp_torch.decisions.thresholds import tested_certainty, upper_bounds

MaxMiss = float | Mapping[Any, float]


def miss_rates(max_miss: MaxMiss, classes: np.ndarray) -> dict[int, float]:
    """The rates by class number. In a dict, the key None gives that of the classes that it does not name."""
    named = dict(max_miss) if isinstance(max_miss, Mapping) else {None: max_miss}
    for rate in named.values():
        check_number("max_miss", rate, above=0, max=0.5)
    rates = dict.fromkeys(range(len(classes)), named.pop(None)) if None in named else {}
    return rates | {class_number(label, classes, "max_miss"): rate for label, rate in named.items()}


def class_thresholds(
    held_out: HeldOut, classes: np.ndarray, max_miss: MaxMiss, certainty: float | None
) -> Tensor:
    """The least confidence at which each class stays in a set. It is NaN for a class with no promise."""
    if held_out.labels is None or held_out.label_confidence is None:
        raise ValueError(NEEDS_RECALIBRATION)
    certainty = certainty and tested_certainty(held_out, certainty)
    thresholds, scarce = torch.full((len(classes),), torch.nan, dtype=torch.float64), []
    order, weightings = held_out.label_confidence.argsort().numpy(), held_out.weightings()
    for number, rate in miss_rates(max_miss, classes).items():
        own = order[held_out.labels.numpy()[order] == number]
        size = held_out.effective_sizes(own)[-1] if len(own) else 0.0
        weights = weightings[:, own]
        below = ((weights.cumsum(1) - weights) / weights.sum(1, keepdims=True)).max(0)
        misses = upper_bounds(below, size, certainty) if certainty else (below * size + 1) / (size + 1)
        if (allowed := own[misses <= rate + 1e-9]).size:
            thresholds[number] = held_out.label_confidence[allowed[-1]]
        else:
            needed = math.log1p(-certainty) / math.log1p(-rate) if certainty else 1 / rate - 1
            thresholds[number] = 0
            scarce.append(
                f"{classes.tolist()[number]!r} has {size:.0f} and would take {math.ceil(needed - 1e-9)}"
            )
    if scarce:
        warn(
            "These classes have too few independent held-out samples to be ruled out of any set: "
            f"{'; '.join(scarce[:12])}. Allow them more misses, or get more of their samples."
        )
    return thresholds


def prediction_sets(confidences: Tensor, label: Tensor, thresholds: Tensor, unfamiliar: Tensor) -> Tensor:
    """`[samples, classes]`. Each step after the first only adds classes, so the promise holds."""
    thresholds = thresholds.to(confidences.device)
    sets = confidences >= thresholds
    chosen = label[:, None] == torch.arange(len(thresholds), device=label.device)
    any_left = sets.any(1, keepdim=True)
    # An unfamiliar sample must not be left with one class. If any cannot be ruled out, none is.
    return torch.where(unfamiliar[:, None], any_left, sets | (chosen & (thresholds.isnan() | ~any_left)))
