"""The scikit-learn estimator that both classifiers are."""

import abc
import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from os import PathLike
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from softmmp_torch import ranks
from softmmp_torch.checks import check_choice, check_number
from softmmp_torch.devices import resolve_device, seeded, single_precision
from softmmp_torch.features.gradient import GradientFeatures, are_images
from softmmp_torch.features.projection import Projection, fit_projection
from softmmp_torch.learning import inputs
from softmmp_torch.learning.calibration import calibrated_log_proba
from softmmp_torch.learning.folds import Folds, make_folds
from softmmp_torch.learning.model_file import save_model
from softmmp_torch.learning.rounds import Progress, Schedule, Trainer, train
from softmmp_torch.learning.validation import Validation, validate
from softmmp_torch.limits import MOST_FEATURES
from softmmp_torch.optim.base import Optimizer, flatten, group
from softmmp_torch.optim.loop import make_optimizer


class Network(nn.Module, abc.ABC):
    """A fitted model, from projected features `[samples, features]` onwards."""

    @abc.abstractmethod
    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Scores `[samples, classes]`, and a confidence in [0, 1] for each sample."""

    @abc.abstractmethod
    def multiply_adds(self) -> int:
        """The work of one prediction."""


class Classifier(ClassifierMixin, BaseEstimator, abc.ABC):
    """Input handling, validation, calibration, rejection and saving, for any `Network`.

    `X` is a table of features (an array, a DataFrame or a tensor) or grey images (a 3-D array, or a
    sequence of 2-D ones). A model fitted on images takes images or their gradient features.

    Args:
        patience: Stop after this many iterations without a better validation score; None never does.
        keep: The iterate that becomes the model: the "best" by validation, or the "last".
        validation_fraction: The share that each validation fold holds out; 0 for no validation.
            The model itself trains on all the samples.
        scaling: "columns" scales each column by its own range, "shared" all by the widest.
            "auto" is "shared" for images and "columns" for tables.
        n_features: The most principal components to keep; None for all.
        features: The `GradientFeatures` to use on images; None for the default ones.
        n_distortions: Distorted copies of each training image. Tables get none.
        device: "auto", "cpu" or "cuda[:N]".
        random_state: A seed. One seed gives one model on the CPU.

    Attributes:
        classes_: The labels, in the order of the score columns.
        structure_: What was chosen for the settings left to "auto".
        n_iter_: The iterations run.
        best_iteration_: The iteration that was kept.
        history_: The objective and the errors at each review.
        validation_: What the held-out samples showed, or None without any.
    """

    KIND: ClassVar[str]
    """The name of the model in configs and model files."""
    OPTIMIZER_DEFAULTS: ClassVar[dict[str, dict[str, Any]]]
    """The settings that suit this model, where they differ from an optimizer's own."""
    ITERATIONS: ClassVar[dict[str, int]]
    """The default `max_iter` with each optimizer."""

    optimizer: str
    optimizer_options: Mapping[str, Any] | None
    max_iter: int | None
    check_every: int
    patience: int | None
    keep: str
    validation_fraction: float
    scaling: str
    n_features: int | None
    features: GradientFeatures | None
    n_distortions: int
    device: str
    random_state: Any

    n_features_in_: int
    structure_: dict[str, Any]
    source_: dict[str, Any]
    """Set by `softmmp train`: how the training file was read."""
    features_: GradientFeatures | None
    projection_: Projection
    validation_: Validation | None

    @single_precision()
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        callback: Callable[[Progress], None] | None = None,
        resume: Mapping[str, Tensor] | None = None,
    ) -> Self:
        """Train, calling `callback` after each round.

        `resume` is a `Progress.checkpoint` from a fit with the same data and settings.
        """
        self.check_settings()
        for name in "network_", "source_":  # Nothing of an older fit may stay, even if this one fails.
            self.__dict__.pop(name, None)
        seed = ranks.agreed(inputs.draw_seed(self.random_state)) if resume is None else int(resume["seed"])
        x, labels, weights = self._read(X, y, sample_weight, seed)

        # The setup travels with every checkpoint: on other hardware, PCA and EM could end elsewhere.
        if resume is None:
            shared_units = self.scaling == "shared" or (self.scaling == "auto" and bool(self.features_))
            projection = fit_projection(x[0], labels, self.n_features or MOST_FEATURES, shared_units)
            self.projection_ = ranks.agreed(projection)
        else:
            self.projection_ = Projection(**group(resume, "projection"))
        x = torch.stack([self.projection_(version).float() for version in x])
        folds = make_folds(x, labels, weights, self.validation_fraction, seeded(seed, "folds"))
        start = self._find_start(folds, seed) if resume is None else group(resume, "start", x.device)
        setup = flatten(self.projection_, "projection") | flatten(start, "start")
        setup["seed"] = torch.tensor(seed)

        def report(progress: Progress) -> None:
            if callback:
                callback(replace(progress, checkpoint=progress.checkpoint | setup))

        trainer = self._make_trainer(folds, start, seed)
        schedule = Schedule(self.iterations(), self.check_every, self.patience, self.keep == "best", seed)
        kept, self.history_ = train(trainer, folds, schedule, list(map(str, self.classes_)), report, resume)

        networks = [self._make_network(trainer.network(kept.model, f)) for f in range(folds.n_folds)]
        self.validation_ = validate(networks, folds) if folds.n_folds > 1 else None
        self.n_iter_ = int(self.history_[-1]["iteration"])
        self.best_iteration_ = int(kept.iteration)
        self.network_ = networks[0].cpu()
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The label of the best score."""
        best = self._forward(X)[0].argmax(1).numpy()
        return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Class probabilities, calibrated on the held-out samples. Each row sums to 1."""
        return self.assess(X)[0]

    def confidence(self, X: Any) -> np.ndarray:
        """How much each sample resembles its predicted class, in [0, 1]. Reject the low ones."""
        return self._forward(X)[1].numpy()

    def assess(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """`predict_proba` and `confidence` for the price of one."""
        scores, confidence = self._forward(X)
        calibration = self.validation_.calibration if self.validation_ else torch.ones(2)
        return calibrated_log_proba(scores, calibration).exp().numpy(), confidence.numpy()

    def reject_threshold(self, max_error: float) -> float:
        """The least `confidence` to accept, for at most `max_error` errors among the accepted.

        It is measured on the held-out samples, so new data meets it only roughly.
        """
        check_is_fitted(self)
        check_number("max_error", max_error, least=0, most=1)
        if self.validation_ is None:
            raise ValueError("This model was trained without validation data to fit a threshold on.")
        return self.validation_.threshold(max_error)

    def multiply_adds(self) -> int:
        """The work of one prediction from features, the projection included."""
        check_is_fitted(self)
        return self.projection_.matrix.numel() + self.network_.multiply_adds()

    def save(self, path: str | PathLike[str]) -> None:
        """Write the whole model to one safetensors file, atomically. `load` reads it back."""
        check_is_fitted(self)
        save_model(self, path)

    def iterations(self) -> int:
        """`max_iter`, or its default for this model and optimizer."""
        return self.ITERATIONS[self.optimizer] if self.max_iter is None else self.max_iter

    def check_settings(self) -> None:
        """Raise a `ValueError` for the first bad setting, without needing any data."""
        self.make_optimizer()
        resolve_device(self.device)
        check_number("max_iter", self.max_iter, whole=True, least=0, words=[None])
        check_number("check_every", self.check_every, whole=True, least=1)
        check_number("patience", self.patience, whole=True, least=1, words=[None])
        check_choice("scaling", self.scaling, ("auto", "columns", "shared"))
        check_choice("keep", self.keep, ("best", "last"))
        check_number("validation_fraction", self.validation_fraction, least=0, most=0.5)
        check_number("n_features", self.n_features, whole=True, least=1, most=MOST_FEATURES, words=[None])
        check_number("n_distortions", self.n_distortions, whole=True, least=0, most=100)
        if not isinstance(self.features, GradientFeatures | None):
            raise ValueError(f"features must be None or a GradientFeatures; got {self.features!r}.")

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "network_")

    @abc.abstractmethod
    def _find_start(self, folds: Folds, seed: int) -> dict[str, Tensor]:
        """Whatever is worked out once, before the first round."""

    @abc.abstractmethod
    def _make_trainer(self, folds: Folds, start: Mapping[str, Tensor], seed: int) -> Trainer:
        """Prepare the rounds, and set `structure_`."""

    @abc.abstractmethod
    def _empty_network(self, tensors: Mapping[str, Tensor]) -> Network:
        """A network with the shapes of this state dict."""

    def _make_network(self, tensors: Mapping[str, Tensor]) -> Network:
        with torch.random.fork_rng(devices=[]):  # The global generator is left as it was.
            network = self._empty_network(tensors)
        owned = {name: t.clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
        network.load_state_dict(owned, assign=True)
        return network.requires_grad_(False)

    def make_optimizer(self) -> Optimizer:
        """The optimizer, with `optimizer_options` laid over this model's defaults."""
        check_choice("optimizer", self.optimizer, self.OPTIMIZER_DEFAULTS)
        options = self.OPTIMIZER_DEFAULTS[self.optimizer] | dict(self.optimizer_options or {})
        return make_optimizer(self.optimizer, **options)

    def _read(self, X: Any, y: Any, sample_weight: Any, seed: int) -> tuple[Tensor, Tensor, Tensor]:
        """Features `[versions, samples, columns]`, class numbers and weights, on the device."""
        device = resolve_device(self.device)
        flat_images = self.features is not None and self.features.image_shape is not None
        if flat_images or are_images(X):
            self.features_ = GradientFeatures(**(self.features or GradientFeatures()).get_params())
            x = inputs.read_images(self, self.features_, X, y, seeded(seed, "distortions"), device)
        else:
            self.features_ = None
            x = inputs.read_table(self, X, y).to(device)[None]
        self.classes_, labels, weights, used = inputs.read_labels(y, sample_weight, x.shape[1])
        return x if used.all() else x[:, used], labels.to(device), weights.to(device)

    def _forward(self, X: Any) -> tuple[Tensor, Tensor]:
        check_is_fitted(self)
        device = resolve_device(self.device)
        x = inputs.read_for_prediction(self, self.features_, X, device)
        network = self.network_
        if (device.type, x.dtype) != ("cpu", torch.float32):
            network = copy.deepcopy(network).to(device, x.dtype)
        parts = [network(self.projection_(rows.to(device))) for rows in x.split(16_384)]
        scores, confidence = (torch.cat(part).cpu() for part in zip(*parts, strict=True))
        return scores, confidence
