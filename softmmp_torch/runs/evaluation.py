"""How a model fares on labelled samples."""

import logging
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.stats import binomtest
from sklearn.metrics import confusion_matrix

from softmmp_torch.checks import listed
from softmmp_torch.data.labels import match_labels, natural_order
from softmmp_torch.data.samples import Samples
from softmmp_torch.decisions.calibration import rejection_curve
from softmmp_torch.features.tables.encoder import BadCells
from softmmp_torch.runs.columns import name_cell
from softmmp_torch.training.estimator import Classifier

REJECTED_SHARES = 0, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    """Labels are text here, so that the 7 of an array is the "7" of a table."""

    samples: Samples
    classes: list[str]
    truth: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray
    log_loss: float

    @property
    def error(self) -> float:
        return float(np.mean(self.truth != self.predicted))

    @cached_property
    def mistakes(self) -> np.ndarray:
        """The indices of the wrong samples, the most confident first."""
        wrong = np.flatnonzero(self.truth != self.predicted)
        return wrong[np.argsort(-self.confidence[wrong], kind="stable")]

    @cached_property
    def confusion(self) -> np.ndarray:
        return confusion_matrix(self.truth, self.predicted, labels=self.classes)

    @cached_property
    def rejection(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return rejection_curve(self.confidence, self.truth != self.predicted)

    def selection(self, threshold: float) -> dict[str, Any]:
        """How the samples fare that `threshold` accepts."""
        wrong = (self.truth != self.predicted)[self.confidence >= threshold]
        return {
            "threshold": threshold,
            "share": len(wrong) / len(self.truth),
            "samples": len(wrong),
            "errors": int(wrong.sum()),
            "error": float(wrong.mean()) if len(wrong) else None,
            "error_interval": _interval(int(wrong.sum()), len(wrong)) if len(wrong) else [0.0, 1.0],
        }

    def report(self) -> dict[str, Any]:
        """The figures of `softmmp evaluate --json`."""
        right, true, claimed = (self.confusion.diagonal(), self.confusion.sum(1), self.confusion.sum(0))
        thresholds, rejected, errors = self.rejection
        points = np.unique(np.searchsorted(rejected, np.add(REJECTED_SHARES, 1e-12), side="right") - 1)
        return {
            "error": self.error,
            "error_interval": _interval(len(self.mistakes), len(self.truth)),
            "errors": len(self.mistakes),
            "samples": len(self.truth),
            "log_loss": self.log_loss,
            "classes": self.classes,
            "per_class": [
                {
                    "label": label,
                    "samples": int(true[i]),
                    "errors": int(true[i] - right[i]),
                    "recall": float(right[i] / true[i]) if true[i] else None,
                    "precision": float(right[i] / claimed[i]) if claimed[i] else None,
                }
                for i, label in enumerate(self.classes)
            ],
            "confusion": self.confusion.tolist(),
            "rejection": [
                {"threshold": float(thresholds[i]), "rejected": float(rejected[i]), "error": float(errors[i])}
                for i in points
            ],
        }


def _interval(errors: int, samples: int) -> list[float]:
    return [float(end) for end in binomtest(errors, samples).proportion_ci(method="wilson")]


def evaluate(model: Classifier, samples: Samples) -> Evaluation:
    known = model.classes_.astype(str)
    truth = match_labels(np.asarray(samples.y), known)
    if unknown := sorted(set(truth.tolist()) - set(known.tolist())):
        log.warning("These labels were not trained on, and count as errors: %s", listed(unknown))
    try:
        proba, confidence = model.assess(samples.x)
    except BadCells as error:
        raise ValueError(name_cell(samples, *min(error.faults.items()))) from None
    of_truth = (proba * (truth[:, None] == known)).sum(1, dtype=np.float64)
    log_loss = float(-np.log(of_truth.clip(1e-15)).mean())
    classes = sorted({*known.tolist(), *truth.tolist()}, key=natural_order)
    return Evaluation(samples, classes, truth, known[proba.argmax(1)], confidence, log_loss)
