"""The answers of a fitted classifier. It is a thin shell round an encoder and a chain."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from softmmp_torch.chain import Chain, Network
from softmmp_torch.checks import check_number
from softmmp_torch.decisions.held_out import HeldOut
from softmmp_torch.decisions.importance import permutation_importance
from softmmp_torch.devices import default_torch_state, resolve_device
from softmmp_torch.features.encoder import Encoder, WrappedTransformer
from softmmp_torch.features.images.gradient import GradientFeatures, are_images
from softmmp_torch.features.tables.encoder import TableEncoder
from softmmp_torch.maps.base import Map
from softmmp_torch.storage.model_file import save_model
from softmmp_torch.storage.onnx import ExportedModel, ExportReport, export


@dataclass(frozen=True)
class Explanation:
    """What `explain` says of each sample."""

    probabilities: np.ndarray
    confidence: np.ndarray
    reason: np.ndarray
    """"" if accepted, else "ambiguous" or "unfamiliar"."""
    column: np.ndarray
    """For an unfamiliar row of a table, the column most to blame; else ""."""


class Predictor(ClassifierMixin, BaseEstimator):
    device: str
    classes_: np.ndarray
    encoder_: Encoder
    chain_: Chain
    validation_: HeldOut | None
    read_options_: dict[str, Any]
    """How files must be read for this model, where that is not the usual way."""

    def predict(self, X: Any) -> np.ndarray:
        """The label of the best score."""
        (best,) = self._answer(X, lambda chain, x: [chain.scores(x).argmax(1)])
        return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Class probabilities, calibrated on the held-out samples. Each row sums to 1."""
        return self._answer(X, lambda chain, x: [chain.decision(chain.scores(x)).exp()])[0]

    def confidence(self, X: Any) -> np.ndarray:
        """In [0, 1], and low if the label may be wrong: the input is ambiguous, or unfamiliar."""
        return self.assess(X)[1]

    def familiarity(self, X: Any) -> np.ndarray:
        """The share of ordinary inputs that look stranger. On ordinary data it is uniform in [0, 1]."""
        (familiarity,) = self._answer(X, lambda chain, x: [chain(x).familiarity])
        if np.isnan(familiarity).any():
            raise ValueError("This model was saved without familiarity. Train it again to get one.")
        return familiarity

    def assess(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """`predict_proba` and `confidence` for the price of one."""
        probabilities, confidence = self._answer(X, lambda chain, x: chain(x)[1:3])
        return probabilities, confidence

    def explain(self, X: Any, threshold: float) -> Explanation:
        """`assess`, and why each sample with a confidence below `threshold` is rejected."""
        check_is_fitted(self)
        sources = self.encoder_.sources()

        def judge(chain: Chain, x: Tensor) -> list[Tensor]:
            answer = chain(x)
            rejected = answer.confidence < threshold
            unfamiliar, culprit = rejected & chain.is_unfamiliar(answer), torch.full_like(answer.label, -1)
            if sources and unfamiliar.any():
                culprit[unfamiliar] = chain.blame(x[unfamiliar], answer.label[unfamiliar])
            return [answer.probabilities, answer.confidence, rejected.long() + unfamiliar, culprit]

        probabilities, confidence, reason, culprit = self._answer(X, judge)
        reasons = np.array(["", "ambiguous", "unfamiliar"])
        columns = np.array([*(sources or ()), ""], dtype=object)
        return Explanation(probabilities, confidence, reasons[reason], columns[culprit])

    def reject_threshold(self, max_error: float, certainty: float | None = None) -> float:
        """The least `confidence` to accept, for at most `max_error` errors among the accepted.

        It is an estimate from the held-out samples, which new data meets on average. With a
        `certainty`, such as 0.95, it is a bound that holds with that probability.
        """
        check_is_fitted(self)
        check_number("max_error", max_error, least=0, most=1)
        check_number("certainty", certainty, least=0.5, most=0.999999, words=[None])
        if self.validation_ is None:
            raise ValueError("This model was trained without validation data to fit a threshold on.")
        return self.chain_.reject_threshold(self.validation_, max_error, certainty)

    @default_torch_state()
    def column_importance(self, X: Any) -> pd.Series:
        """By column, the weightiest first: the share of the probability that moves when it is shuffled.

        Columns that tell the same thing share their importance.
        """
        check_is_fitted(self)
        if not (sources := self.encoder_.sources()):
            raise ValueError("Only a model of a table has columns.")
        x = self.encoder_.encode(X, resolve_device(self.device))
        chain = self.chain_.like(x)
        return permutation_importance(lambda rows: chain.decision(chain.scores(rows)).exp(), x, sources)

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
        return ExportedModel(self.encoder_.graph().module, self.chain_)

    def export(self, path: str | PathLike[str]) -> ExportReport:
        """Write the whole model as ONNX, once the graph has given the model's own answers in onnxruntime."""
        check_is_fitted(self)
        return export(self, Path(path))

    @property
    def network_(self) -> Network:
        return self.chain_.network

    @property
    def projection_(self) -> Map:
        return self.chain_.map

    @property
    def features_(self) -> Any:
        """The fitted `GradientFeatures` or encoder of your own, or else None."""
        if isinstance(self.encoder_, WrappedTransformer):
            return self.encoder_.transformer
        exposed = isinstance(self.encoder_, GradientFeatures) or self.encoder_.is_users_own
        return self.encoder_ if exposed else None

    @property
    def feature_names_in_(self) -> np.ndarray:
        if not (self.encoder_.layout_ and self.encoder_.layout_.names):
            raise AttributeError("The training data had no column names.")
        return np.array(self.encoder_.layout_.names, dtype=object)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "chain_")

    @default_torch_state()
    def _answer(self, X: Any, ask: Callable[[Chain, Tensor], Sequence[Tensor]]) -> list[np.ndarray]:
        """What `ask` gets from the chain, for all of `X`, a bounded number of samples at a time."""
        check_is_fitted(self)
        if isinstance(self.encoder_, TableEncoder) and are_images(X):
            raise ValueError("This model was trained on rows of features, but was given images.")
        with torch.no_grad():
            parts = [ask(self.chain_.like(x), x) for x in self._blocks(X, resolve_device(self.device))]
        return [torch.cat(part).cpu().numpy() for part in zip(*parts, strict=True)]

    def _blocks(self, X: Any, device: torch.device) -> Iterator[Tensor]:
        width = len(self.chain_.map.scaling.middles)
        step = max(1, min(2048, 2**22 // width)) * (1 if device.type == "cpu" else 16)
        pieces = [X]
        if sparse.issparse(X) and X.shape[0] > step:  # Too large, perhaps, to be made dense whole.
            rows = X.tocsr()
            pieces = [rows[first : first + step] for first in range(0, X.shape[0], step)]
        for piece in pieces:
            features = self.encoder_.encode(piece, device)
            if features.shape[1] != width:
                raise ValueError(
                    f"The encoder gives {features.shape[1]} features, but the model needs {width}."
                )
            yield from features.split(step)
