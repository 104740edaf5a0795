"""How a model fares on labelled samples."""

import logging
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.stats import binomtest
from sklearn.metrics import confusion_matrix

from softmmp_torch.checks import listed
from softmmp_torch.data.folds import effective_size, resample
from softmmp_torch.data.seen_rows import Overlap
from softmmp_torch.decisions.drift import Drift
from softmmp_torch.decisions.thresholds import rejection_curve
from softmmp_torch.estimator.classifier import Classifier
from softmmp_torch.estimator.predictor import Explanation
from softmmp_torch.features.layout import Layout
from softmmp_torch.features.tables.column import Column
from softmmp_torch.features.tables.encoder import BadCells, TableEncoder
from softmmp_torch.features.tables.text import Text
from softmmp_torch.readers.labels import match_labels, natural_order
from softmmp_torch.readers.samples import Query, Samples
from softmmp_torch.reports.measures import Measures
from softmmp_torch.reports.rejection import Rejection, warn_of_drift

REJECTED_SHARES = 0, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5
SHOWN_COLUMNS, MAX_COLUMNS_WEIGHED = 5, 2000
HIDDEN_RATIO = 2
"""A class is warned of if it is surely wrong this many times as often as the average."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    """Labels are text here, so that the 7 of an array is the "7" of a table."""

    samples: Samples
    classes: list[str]
    truth: np.ndarray
    explanation: Explanation
    """The model's answers with nothing rejected."""
    decided: Explanation
    """Under the rejection flags."""
    log_loss: float
    model: Classifier
    policy: Rejection
    drift: Drift

    @cached_property
    def seen_share(self) -> float:
        """About this share of the samples were trained on; 0 if the batch looks fresh."""
        return find_overlap(self.model, self.samples).share

    @cached_property
    def predicted(self) -> np.ndarray:
        return self.explanation.label.astype(str)

    @property
    def confidence(self) -> np.ndarray:
        return self.explanation.confidence

    @cached_property
    def measures(self) -> Measures:
        known_first = list(
            dict.fromkeys([*self.model.classes_.astype(str).tolist(), *self.classes])
        )
        confusion = torch.from_numpy(self.confusion_of(known_first))
        return Measures.of(self.model, confusion, self.log_loss, len(self.truth))

    @property
    def error(self) -> float:
        return float(np.mean(self.truth != self.predicted))

    @cached_property
    def mistakes(self) -> np.ndarray:
        """The indices of the wrong samples, the most confident first."""
        wrong = np.flatnonzero(self.truth != self.predicted)
        return wrong[np.argsort(-self.confidence[wrong], kind="stable")]

    @cached_property
    def mistaken_values(self) -> pd.DataFrame:
        """For each of the `mistakes` on a table: its texts, and its cells in the columns that
        mattered."""
        encoder = self.model.encoder_
        table = pd.DataFrame(index=range(len(self.mistakes)))
        if not (len(table) and isinstance(encoder, TableEncoder) and has_few_columns(self.model)):
            return table
        cells = encoder.cells(self.samples[self.mistakes].x)
        if cells.shape[1] > SHOWN_COLUMNS:
            texts = [
                encoder.layout_.name(i)
                for i, c in enumerate(encoder.columns_)
                if isinstance(c, Text)
            ]
            weightiest = pd.Index(
                [*texts, *self.model.column_importance(self.samples.x).index]
            ).unique()
            cells = cells[weightiest[weightiest.isin(cells.columns)][:SHOWN_COLUMNS]]
        return cells.set_axis(table.index).apply(_without_bytes)

    @cached_property
    def confusion(self) -> np.ndarray:
        return confusion_matrix(self.truth, self.predicted, labels=self.classes)

    def confusion_of(self, classes: list[str]) -> np.ndarray:
        order = pd.Index(self.classes).get_indexer(classes)
        return self.confusion[np.ix_(order, order)]

    @cached_property
    def rejection(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return rejection_curve(self.confidence, self.truth != self.predicted)

    @cached_property
    def outcomes(self) -> tuple[np.ndarray, np.ndarray]:
        """Under the rejection flags: which samples are accepted, and which are accepted and
        wrong."""
        accepted = self.decided.reason == ""
        return accepted, accepted & (self.truth != self.decided.label.astype(str))

    def selection(self) -> dict[str, Any]:
        """How the samples fare under the rejection flags, together and by class."""
        accepted, wrong = self.outcomes
        count = int(accepted.sum())
        errors = int(wrong.sum())
        outcomes = {"right": accepted & ~wrong, "wrong": wrong, "rejected": ~accepted}
        if self.decided.sets is not None:
            is_true = self.truth[:, None] == self.model.classes_.astype(str)
            outcomes["missed"] = ~(self.decided.sets & is_true).any(1)
        shares = pd.DataFrame(outcomes).groupby(self.truth).mean()
        return {
            "threshold": self.policy.threshold,
            "share": count / len(self.truth),
            "samples": count,
            "errors": errors,
            "error": errors / count if count else None,
            "error_interval": _interval(errors, count) if count else [0.0, 1.0],
            "per_class": [
                {"label": c, **shares.loc[c].to_dict()} for c in self.classes if c in shares.index
            ],
        }

    def warn(self) -> None:
        """Warn of training rows, of drift, and of the classes whose mistakes the average hides."""
        if self.seen_share:
            message = (
                "The model was trained on about %.0f%% of these samples, "
                "so these figures flatter it."
            )
            log.warning(message, 100 * self.seen_share)
        warn_of_drift(self.drift)
        accepted, wrong = self.outcomes
        average = wrong.sum() / max(1, accepted.sum())
        hidden = []
        by_class = pd.Series(wrong).groupby(self.truth).agg(["mean", "sum", "size"])
        for label, share, errors, samples in by_class.sort_values(
            "mean", ascending=False
        ).itertuples():
            allowed = max(average, *(self.policy.max_miss or {None: 0}).values())
            if self.policy and errors and _interval(errors, samples)[0] > HIDDEN_RATIO * allowed:
                hidden.append(f"{share:.0%} of {label!r}")
        if hidden:
            log.warning(
                "The error among the accepted is %.2f%%, but that hides some classes: "
                "%s were accepted under "
                "a wrong label. --max-miss LABEL=RATE gives a guarantee for a class.",
                100 * average,
                ", ".join(hidden[:6]),
            )

    def report(self) -> dict[str, Any]:
        """The figures of `softmmp evaluate --json`."""
        right = self.confusion.diagonal()
        true = self.confusion.sum(1)
        claimed = self.confusion.sum(0)
        thresholds, rejected, errors = self.rejection
        points = np.unique(
            np.searchsorted(rejected, np.add(REJECTED_SHARES, 1e-12), side="right") - 1
        )
        return {
            "error": self.error,
            "error_interval": _interval(len(self.mistakes), len(self.truth)),
            "errors": len(self.mistakes),
            "samples": len(self.truth),
            "log_loss": self.log_loss,
            "measure": self.measures.name,
            "measures": self.measures.values,
            "drift": {"alarm": self.drift.alarm, "columns": self.drift.columns},
            "seen_share": self.seen_share,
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
                {
                    "threshold": float(thresholds[i]),
                    "rejected": float(rejected[i]),
                    "error": float(errors[i]),
                }
                for i in points
            ],
        } | ({"accepted": self.selection()} if self.policy else {})


def has_few_columns(model: Classifier) -> bool:
    """Whether the model is of a table with few enough columns to weigh them all."""
    return 0 < len(set(model.encoder_.sources() or ())) <= MAX_COLUMNS_WEIGHED


def _interval(errors: int, samples: int) -> list[float]:
    return [float(end) for end in binomtest(errors, samples).proportion_ci(method="wilson")]


def evaluate(model: Classifier, samples: Samples, policy: Rejection | None = None) -> Evaluation:
    known = model.classes_.astype(str)
    truth = match_labels(np.asarray(samples.y), known)
    if unknown := sorted(set(truth.tolist()) - set(known.tolist())):
        log.warning("These labels were not trained on, and count as errors: %s", listed(unknown))
    monitor = model.drift_monitor()
    policy = policy or Rejection()
    try:
        plain = model.explain(samples.x, monitor=monitor)
    except BadCells as error:
        raise ValueError(samples.describe_fault(*min(error.faults.items()))) from None
    of_truth = (plain.probabilities * (truth[:, None] == known)).sum(1, dtype=np.float64)
    log_loss = float(-np.log(of_truth.clip(1e-15)).mean())
    classes = sorted({*known.tolist(), *truth.tolist()}, key=natural_order)
    decided = policy.explain(model, samples.x) if policy else plain
    drift = monitor.result()
    if samples.weights is not None:  # They stand for other rows than they are, as in training.
        weights = torch.tensor(samples.weights)
        drift = model.drift(samples[resample(weights, effective_size(weights)).numpy()].x)
    return Evaluation(samples, classes, truth, plain, decided, log_loss, model, policy, drift)


def find_overlap(model: Classifier, samples: Samples) -> Overlap:
    """Whether the model was trained on some of these samples, and which those may be."""
    try:
        return model.seen_rows_.overlap(model.encoder_.row_keys(samples.x))
    except BadCells as error:
        raise ValueError(samples.describe_fault(*min(error.faults.items()))) from None


def query_for(model: Classifier, labelled: bool = True, label: str | None = None) -> Query:
    """How to read a file for this model."""
    encoder = model.encoder_
    layout = encoder.layout_
    shape = getattr(encoder, "image_shape", None) or getattr(encoder, "shape_", None)
    if layout is None and shape:
        layout = Layout(list(range(int(np.prod(shape)))))
    options: dict[str, Any] = {"images_only": layout is None, "in_colour": encoder.in_colour}
    classes = model.classes_.astype(str).tolist()
    return Query(labelled, label, layout=layout, classes=classes, **options)


def _without_bytes(cells: pd.Series) -> pd.Series:
    """Bytes become their text, with an escape for each that is none."""
    if not isinstance(Column("", cells).first, bytes):
        return cells
    return cells.astype(object).str.decode("utf-8", "backslashreplace")
