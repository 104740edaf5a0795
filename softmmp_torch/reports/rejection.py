"""What the rejection flags ask of a model."""

import logging
import warnings
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from softmmp_torch.checks import DataWarning, check_number, listed
from softmmp_torch.decisions.drift import Drift, DriftMonitor
from softmmp_torch.decisions.thresholds import lowest_threshold
from softmmp_torch.estimator.classifier import Classifier
from softmmp_torch.estimator.predictor import Explanation

FLAGS = "reject", "max_error", "max_miss", "certainty"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rejection:
    """A rule for rejecting. With neither a threshold nor `max_miss`, it accepts everything."""

    threshold: float | None = None
    max_miss: dict[str | None, float] | None = None
    certainty: float | None = None

    @classmethod
    def of(cls, model: Classifier, flags: dict[str, Any]) -> Self:
        check_flags(flags)
        threshold, rate, misses, certainty = (flags.get(name) for name in FLAGS)
        if misses:
            max_miss = parse_max_miss(misses)
            model.class_thresholds(max_miss, certainty)  # It warns, this once.
            return cls(None, max_miss, certainty)
        if rate is not None:
            threshold = model.reject_threshold(rate, certainty)
        if threshold is not None and (held_out := model.validation_):
            share = np.average(held_out.confidence >= threshold, weights=held_out.weights)
            message = (
                "Rejecting below a confidence of %.9g. By %d held-out samples, "
                "expect to accept %.1f%%."
            )
            log.info(message, threshold, len(held_out.wrong), 100 * share)
            if rate is not None and threshold == lowest_threshold(held_out, len(model.classes_)):
                log.info(
                    "The error rate alone would reject less. "
                    "But out-of-distribution inputs can hide among the least confident 2%."
                )
        return cls(threshold)

    def __bool__(self) -> bool:
        return self.threshold is not None or self.max_miss is not None

    def explain(
        self, model: Classifier, x: Any, monitor: DriftMonitor | None = None
    ) -> Explanation:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "These classes have too few", DataWarning)
            options: dict[str, Any] = {"max_miss": self.max_miss, "certainty": self.certainty}
            return model.explain(x, self.threshold or 0.0, monitor=monitor, **options)


def check_flags(flags: dict[str, Any]) -> None:
    check_number("--reject", flags.get("reject"), min=0, max=1, allow=[None])
    check_number("--max-error", flags.get("max_error"), min=0, max=1, allow=[None])
    check_number("--certainty", flags.get("certainty"), min=0.5, max=0.999999, allow=[None])
    parse_max_miss(flags.get("max_miss") or [])
    if (
        flags.get("certainty") is not None
        and flags.get("max_error") is None
        and not flags.get("max_miss")
    ):
        raise ValueError("--certainty goes with --max-error or --max-miss.")


def parse_max_miss(flags: list[str]) -> dict[str | None, float]:
    """The rates by label, from RATE and LABEL=RATE. A label may itself hold an equals sign."""
    rates: dict[str | None, float] = {}
    for flag in flags:
        label, equals, rate = flag.rpartition("=")
        try:
            number = float(rate)
        except ValueError:
            raise ValueError(
                f"--max-miss must be RATE or LABEL=RATE, such as 0.05; got {flag!r}."
            ) from None
        check_number("--max-miss", number, above=0, max=0.5)
        if rates.setdefault(label if equals else None, number) != number:
            raise ValueError(
                f"--max-miss gives two rates for {repr(label) if equals else 'all labels'}."
            )
    return rates


def warn_of_drift(drift: Drift) -> None:
    if drift.alarm:
        log.warning(
            "These %d samples are unlike the training data.%s Error rates that were guaranteed may "
            "not hold. "
            "If this is the new normal, label some such samples and give them to `softmmp "
            "calibrate`.",
            drift.samples,
            f" The columns that moved most are {listed(drift.columns)}." if drift.columns else "",
        )
