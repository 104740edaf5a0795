"""The answers of a fitted classifier. It is a thin shell round an encoder and a chain."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import _safe_indexing
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from softmmp_torch.checks import check_number, listed, warn
from softmmp_torch.data.inputs import Inputs, TrainingData, read_fresh
from softmmp_torch.data.seen_rows import SeenRows
from softmmp_torch.decisions.chain import REASONS, Chain, RejectRule
from softmmp_torch.decisions.drift import Drift, DriftMonitor, DriftReference, fit_drift_reference
from softmmp_torch.decisions.held_out import HeldOut
from softmmp_torch.decisions.metrics import METRICS, accuracy, tune_offsets
from softmmp_torch.decisions.thresholds import (
    MIN_SAMPLES,
    MaxMiss,
    class_thresholds,
    lowest_threshold,
    warn_if_unsupported,
)
from softmmp_torch.devices import default_torch_state, resolve_device
from softmmp_torch.estimator.explanation import (
    Explanation,
    Verdicts,
    judge_block,
    permutation_importance,
)
from softmmp_torch.features.encoder import Encoder, as_numpy, warn_of
from softmmp_torch.features.images.gradient import GradientFeatures, are_images
from softmmp_torch.features.own import WrappedTransformer
from softmmp_torch.features.tables.encoder import TableEncoder
from softmmp_torch.features.tables.frames import as_table
from softmmp_torch.nn.tiling import BLOCK_ROWS, slices
from softmmp_torch.readers.datasets import inputs_of, with_labels
from softmmp_torch.readers.labels import with_one_accent_form
from softmmp_torch.storage.model_file import save_model
from softmmp_torch.storage.onnx import ExportReport, export, to_module
from softmmp_torch.training.validation import Unseen, calibrate_chain, record_held_out

MAX_SHUFFLED_ROWS = 1000
"""The most rows that measure a column's importance."""


class Predictor(ClassifierMixin, BaseEstimator):
    """All that a classifier does once it is fitted or loaded. `Classifier` adds the fitting."""

    device: str
    metric: Any
    classes_: np.ndarray
    n_features_in_: int
    structure_: dict[str, Any]
    distillation_: dict[str, Any] | None
    metric_history_: list[float]
    encoder_: Encoder
    chain_: Chain
    validation_: HeldOut | None
    drift_reference_: DriftReference | None
    seen_rows_: SeenRows
    recoverable_rows_: int = 0
    """At least so many training rows can be read out of the model. It is 0 but in old files."""

    def predict(self, X: Any) -> np.ndarray:
        """The most probable label, or the one that serves `metric` or `costs` best."""
        X = inputs_of(X)
        (best,) = self._answer(X, lambda chain, x: [chain.decision.label(chain.log_proba(x))])
        if len(best):
            warn_of(self.encoder_.remarks(X))
        return self.classes_[best]

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The accuracy. A `Dataset` brings its own labels."""
        check_is_fitted(self)
        X, y = with_labels(X, y)
        y = with_one_accent_form(np.asarray(as_numpy(y)), self.classes_)
        return super().score(X, y, sample_weight=sample_weight)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Class probabilities, calibrated on the held-out samples. Each row sums to 1."""
        return self._answer(X, lambda chain, x: [chain.log_proba(x).exp()])[0]

    def confidence(self, X: Any) -> np.ndarray:
        """A value in [0, 1] that is low if the label may be wrong: the input is ambiguous, or
        unfamiliar."""
        return self.assess(X)[1]

    def familiarity(self, X: Any) -> np.ndarray:
        """The share of ordinary inputs that look stranger. On ordinary data it is uniform in [0,
        1]."""
        return self._answer(X, lambda chain, x: [chain.familiarity_of(x)])[0]

    def assess(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """`predict_proba` and `confidence` for the price of one."""
        _, probabilities, confidence, _ = self._answer(X, lambda chain, x: chain(x))
        return probabilities, confidence

    def predict_set(
        self, X: Any, max_miss: MaxMiss = 0.05, certainty: float | None = None
    ) -> np.ndarray:
        """`[samples, classes]`: true for the classes that cannot be ruled out.

        Each class is left out of at most `max_miss` of its own samples' sets: on average, or with a
        `certainty`. A dict gives rates by label; a class without one is in the sets where it is
        predicted. A clearly unfamiliar sample has no class in its set, or all of them.
        """
        return np.asarray(self.explain(X, max_miss=max_miss, certainty=certainty).sets)

    def explain(
        self,
        X: Any,
        threshold: float = 0.0,
        *,
        max_miss: MaxMiss | None = None,
        certainty: float | None = None,
        monitor: DriftMonitor | None = None,
    ) -> Explanation:
        """`assess`, and why a sample is rejected for a confidence below `threshold`, or for its
        set.

        A `monitor`, from `drift_monitor`, gets to see the samples too.
        """
        check_is_fitted(self)
        X = inputs_of(X)
        rule = RejectRule(threshold)
        if max_miss is not None:
            rule = replace(self._rule_of_sets(max_miss, certainty), threshold=threshold)
        elif certainty is not None:
            raise ValueError("certainty goes with max_miss. Give it to reject_threshold instead.")
        places, names = pd.factorize(np.array(self.encoder_.sources() or [], dtype=object))
        explain_block = partial(judge_block, rule, torch.from_numpy(places), monitor)

        found = Verdicts(*self._answer(X, explain_block))
        blamed = np.array([*names, ""], dtype=object)[found.culprit]
        return Explanation(
            probabilities=found.probabilities,
            confidence=found.confidence,
            reason=np.array(REASONS)[found.reason],
            column=blamed,
            label=self.classes_[found.label],
            sets=None if max_miss is None else found.sets,
            unknown_words=self.encoder_.unknown_words(X, blamed),
        )

    def class_thresholds(self, max_miss: MaxMiss, certainty: float | None = None) -> Tensor:
        """The least confidence at which `predict_set` keeps each class."""
        check_number("certainty", certainty, min=0.5, max=0.999999, allow=[None])
        return class_thresholds(self._held_out(), self.classes_, max_miss, certainty)

    def reject_threshold(self, max_error: float, certainty: float | None = None) -> float:
        """The least `confidence` to accept, for at most `max_error` errors among the accepted.

        It is an estimate from the held-out samples, which new data meets on average. With a
        `certainty`, such as 0.95, it is a bound that holds with that probability. Whatever the
        rate, the least confident 2% are rejected, unless their confidence is over 0.95.
        """
        check_number("max_error", max_error, min=0, max=1)
        check_number("certainty", certainty, min=0.5, max=0.999999, allow=[None])
        held_out = self._held_out()
        threshold = self.chain_.reject_threshold(held_out, max_error, certainty)
        if certainty is None:
            warn_if_unsupported(held_out, threshold, max_error)
        return threshold

    def drift(self, X: Any) -> Drift:
        """Whether a batch, or an iterator of its blocks, is unlike the data that the guarantees
        rest on."""
        monitor = self.drift_monitor()
        for block in X if isinstance(X, Iterator) else [X]:
            self.explain(block, monitor=monitor)
        return monitor.result()

    def drift_monitor(self) -> DriftMonitor:
        check_is_fitted(self)
        return DriftMonitor(self.drift_reference_, self.validation_, self.encoder_.sources())

    @default_torch_state()
    def recalibrate(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, groups: Any = None
    ) -> Self:
        """A copy whose calibration, familiarity, thresholds, sets and drift rest on these fresh
        samples.

        Nothing is trained, but the offsets that serve `metric` are tuned again. If the samples
        include training rows, all that may be such are left out.
        """
        check_is_fitted(self)
        data = self._fresh_data(Inputs.read(X, y, sample_weight, groups))
        unseen = self._scored(data)
        model = copy.copy(self)
        chain = model.chain_ = copy.deepcopy(self.chain_)
        # Of a metric that is the user's function, a model file keeps only the name.
        has_metric = callable(self.metric) or self.metric in ("error", *METRICS)
        model.metric_history_ = calibrate_chain(
            chain, unseen, self.metric if has_metric else "error", 0
        )
        if not has_metric:
            self._keep_labels(chain, unseen)
        model.validation_ = record_held_out(chain, unseen, fresh=True)
        model.drift_reference_ = fit_drift_reference(data, chain.for_drift)
        return model

    def _fresh_data(self, inputs: Inputs) -> TrainingData:
        """Read the samples to recalibrate on, without any that may have been trained on."""
        features = torch.cat(list(self._blocks(inputs.X, resolve_device(self.device)))).cpu()
        data = read_fresh(self.encoder_, features, inputs, self.classes_)
        overlap = self.seen_rows_.overlap(self.encoder_.row_keys(inputs.X)[data.rows.numpy()])
        if overlap.share:
            weights = np.zeros(len(features))
            weights[data.rows] = data.weights.numpy() * overlap.fresh_rows("The model", MIN_SAMPLES)
            data = read_fresh(
                self.encoder_, features, replace(inputs, weights=weights), self.classes_
            )
        if (count := len(data.labels)) < MIN_SAMPLES:
            raise ValueError(
                f"Recalibration takes at least {MIN_SAMPLES} labelled samples; got {count}."
            )
        if absent := sorted(set(range(len(self.classes_))) - set(data.labels.tolist())):
            warn(
                "With no sample here, these count as very rare: "
                f"{listed(self.classes_[absent].tolist())}."
            )
        return data

    @torch.no_grad()
    def _scored(self, data: TrainingData) -> Unseen:
        """The samples with this model's scores and measures."""
        chain = self.chain_.placed_like(data.features)
        scores = []
        measures = []
        for x in data.features[0].split(BLOCK_ROWS):
            scores.append(chain.scores(x))
            measures.append(chain.measure(x, scores[-1].argmax(1)))
        places = torch.arange(len(data.labels))
        return Unseen(data, places, torch.cat(scores).float(), torch.cat(measures).float())

    def _keep_labels(self, chain: Chain, unseen: Unseen) -> None:
        """Tune the offsets of a recalibrated chain so that it chooses the labels as this model
        does."""
        warn(
            "The labels are chosen as before, "
            f"since the {self.metric} is not at hand to tune them by."
        )
        before = self.chain_.decision.label(self.chain_.decision(unseen.scores))
        log_proba = chain.decision(unseen.scores)
        offsets, _ = tune_offsets(accuracy, log_proba, before, unseen.weights, 0)
        chain.decision = chain.decision.replace(offsets=offsets)

    @default_torch_state()
    def column_importance(self, X: Any) -> pd.Series:
        """By column, the weightiest first: the share of the probability that moves when it is
        shuffled.

        Columns that tell the same thing share their importance.
        """
        check_is_fitted(self)
        if not (sources := self.encoder_.sources()):
            raise ValueError("Only a model of a table has columns.")
        table = as_table(inputs_of(X), sources)
        rows = torch.randperm(table.shape[0], generator=torch.Generator().manual_seed(0)).numpy()
        some = _safe_indexing(table, rows[:MAX_SHUFFLED_ROWS])
        x = self.encoder_.encode(some, resolve_device(self.device))
        return permutation_importance(self.chain_.placed_like(x), x, sources)

    def _mapped_features(self, X: Any) -> np.ndarray:
        """`[samples, features]`: the samples as the network sees them."""
        return self._answer(X, lambda chain, x: [chain.map(x)])[0]

    def multiply_adds(self) -> int:
        """The work of one prediction from features, the map included."""
        check_is_fitted(self)
        return self.chain_.map.multiply_adds() + self.chain_.network.multiply_adds()

    def save(self, path: str | PathLike[str]) -> None:
        """Write the whole model to one safetensors file, atomically. `load` reads it back."""
        check_is_fitted(self)
        save_model(self, Path(path))

    def to_module(self) -> torch.nn.Module:
        """The whole model as a module, with the input and the three outputs of `export`'s graph."""
        check_is_fitted(self)
        return to_module(self, {})[0]

    def export(
        self,
        path: str | PathLike[str],
        max_error: float | None = None,
        max_miss: MaxMiss | None = None,
        certainty: float | None = None,
    ) -> ExportReport:
        """Write the whole model as ONNX, once the graph has given the model's own answers in
        onnxruntime.

        `max_error` adds the output `reason`, as `explain` gives it at `reject_threshold`: 0 for
        accepted, 1 for ambiguous and 2 for unfamiliar. `max_miss` adds `candidates`, the sets of
        `predict_set`.
        """
        check_is_fitted(self)
        rules = {}
        if max_error is not None:
            rules["reason"] = RejectRule(self.reject_threshold(max_error, certainty))
        if max_miss is not None:
            rules["candidates"] = self._rule_of_sets(max_miss, certainty)
        if certainty is not None and not rules:
            raise ValueError("certainty goes with max_error or max_miss.")
        return export(self, Path(path), rules)

    @property
    def held_out_(self) -> pd.DataFrame:
        try:
            return self._held_out().to_frame(self.classes_)
        except ValueError as error:
            raise AttributeError(str(error)) from None

    @property
    def features_(self) -> Any:
        """The fitted `GradientFeatures` or encoder of your own, or else None."""
        if isinstance(self.encoder_, WrappedTransformer):
            return self.encoder_.transformer
        exposed = isinstance(self.encoder_, GradientFeatures) or self.encoder_.is_users_own
        return self.encoder_ if exposed else self.encoder_.users_code

    @property
    def feature_names_in_(self) -> np.ndarray:
        if not (self.encoder_.layout_ and self.encoder_.layout_.names):
            raise AttributeError("The training data had no column names.")
        return np.array(self.encoder_.layout_.names, dtype=object)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "chain_")

    def _rule_of_sets(self, max_miss: MaxMiss, certainty: float | None) -> RejectRule:
        by_class = self.class_thresholds(max_miss, certainty)
        return RejectRule(
            by_class=by_class, lowest=lowest_threshold(self._held_out(), len(self.classes_))
        )

    def _held_out(self) -> HeldOut:
        check_is_fitted(self)
        if self.validation_ is None:
            raise ValueError(
                "This model was trained without validation data to fit a threshold on. "
                "Recalibrate it."
            )
        return self.validation_

    @default_torch_state()
    def _answer(self, X: Any, ask: Callable[[Chain, Tensor], Sequence[Tensor]]) -> list[np.ndarray]:
        """What `ask` gets from the chain, for all of `X`, a bounded number of samples at a time."""
        check_is_fitted(self)
        X = inputs_of(X)
        if isinstance(self.encoder_, TableEncoder) and are_images(X):
            raise ValueError("This model was trained on rows of features, but was given images.")
        parts = []
        with torch.no_grad():
            for x in self._blocks(X, resolve_device(self.device)):
                chain = self.chain_.placed_like(x)
                with torch.inference_mode():
                    parts.append(ask(chain, x))
        return [torch.cat(part).cpu().numpy() for part in zip(*parts, strict=True)]

    def _blocks(self, X: Any, device: torch.device) -> Iterator[Tensor]:
        width = len(self.chain_.map.scaling.middles)
        step = max(1, min(BLOCK_ROWS, 2**22 // width)) * (1 if device.type == "cpu" else 16)
        if _is_empty(X):
            yield torch.zeros(0, width, device=device)
            return
        pieces = [X]
        if sparse.issparse(X) and X.shape[0] > step:  # Too large, perhaps, to be made dense whole.
            X = X.tocsr()
            pieces = [X[rows] for rows in slices(X.shape[0], step)]
        for piece in pieces:
            for features in self.encoder_.encode_slices(piece, step, device):
                if (given := features.shape[1]) != width:
                    raise ValueError(
                        f"The encoder gives {given} features, but the model needs {width}."
                    )
                yield features


def _is_empty(X: Any) -> bool:
    if shape := getattr(X, "shape", None):
        return shape[0] == 0
    return isinstance(X, Sequence) and len(X) == 0
