"""The scikit-learn estimator that both classifiers are: its settings, and the steps of a fit."""

import abc
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.utils import Tags
from torch import Tensor

from softmmp_torch import distributed
from softmmp_torch.checks import (
    MAX_FEATURES,
    MAX_PAIRS,
    MAX_VALUES,
    check_choice,
    check_limit,
    check_number,
    listed,
    warn,
)
from softmmp_torch.data import leaks
from softmmp_torch.data.folds import Folds, assign_folds
from softmmp_torch.data.inputs import TrainingData, draw_seed, read_examples
from softmmp_torch.data.labels import find_label
from softmmp_torch.decisions.chain import Chain, Network
from softmmp_torch.decisions.drift import fit_drift_reference
from softmmp_torch.decisions.metrics import METRICS, apply_metric, check_costs, cost_matrix, tune_offsets
from softmmp_torch.devices import default_torch_state, resolve_device, seeded
from softmmp_torch.features.encoder import Encoder, Role
from softmmp_torch.features.registry import check_encoder, choose_encoder
from softmmp_torch.maps.base import FoldMaps, MapData, MapProgress, Stream
from softmmp_torch.maps.registry import MAPS, fit_maps
from softmmp_torch.optim.base import Optimizer
from softmmp_torch.optim.choice import describe, make_optimizer
from softmmp_torch.states import encode_json
from softmmp_torch.storage import migrations
from softmmp_torch.training.predictor import Predictor
from softmmp_torch.training.rounds import OTHER_DATA, Budget, Progress, Schedule, Trainer, train
from softmmp_torch.training.setup import Setup, check_settings_kept
from softmmp_torch.training.validation import Unseen, assemble, calibrate, record

CHANGEABLE_ON_RESUME = (
    "device",
    "kernel",
    "compile",
    "cuda_graph",
    "features",
    "random_state",
    "max_iter",
    "max_evaluations",
    "max_seconds",
    "patience",
    "metric",
    "costs",
)
USUAL_FEATURES = 100
NO_PATIENCE = "patience has no effect with keep=last or without validation, so the fit uses its whole budget"


class Classifier(Predictor, abc.ABC):
    """Input handling, validation, calibration, rejection and saving, for any `Network`.

    `X` is a table (a DataFrame, an array, a sparse matrix or a tensor), with categories and gaps as
    they come; or grey images (a 3-D array, or a sequence of 2-D ones). A model fitted on images takes
    images or their gradient features. Settings take effect in the next `fit`, `device` at once.

    Args:
        max_evaluations: The most losses and gradients that the optimizer may ask for, of each class or bit.
        max_seconds: The most time for the rounds, their reviews included. With either of these budgets,
            `max_iter` has no default.
        patience: Stop after this many iterations without a 1% gain in the validation score; None never does.
            It needs validation, and keep="best": a fit that keeps its last iterate runs to `max_iter`.
        keep: The iterate that becomes the model: the "best" by validation, or the "last".
        validation_fraction: The share that each validation fold holds out; 0 for no validation.
            The model itself trains on all the samples.
        class_weight: As in scikit-learn: "balanced", or a weight for some of the labels.
        metric: What the labels should serve: "error", "balanced_accuracy", "f1_macro", "mcc",
            "quadratic_kappa", or a function of confusion matrices `[..., true, predicted]` for which
            higher is better. `predict_proba` stays calibrated to the real frequencies.
        costs: `costs[true][predicted]`, to predict the label of least expected cost. Other mistakes cost 1.
        map: What stands before the network: "plain" PCA; "pooled", which whitens it; the "evidence"
            that is learned from the labels; that "mixed" with PCA; a small "network"; or
            "auto" for what validates best.
        scaling: "columns" scales each column by its own range, "shared" all by the widest.
            "auto" is "shared" for images and "columns" for tables.
        n_features: The most features that the map keeps; None for all. "auto" is 100, or for the network
            map one for each of up to 256 classes.
        features: The encoder: one of ours, or any transformer of your own. None is `TableEncoder` for
            a table and `GradientFeatures` for images.
        n_distortions: Distorted copies of each training image. Tables get none.
        device: "auto", "cpu" or "cuda[:N]".
        random_state: A seed. One seed gives one model on the CPU.

    Attributes:
        classes_: The labels, in the order of the score columns.
        encoder_: The fitted encoder, which turns `X` into features.
        chain_: All the rest of the model, as one `torch.nn.Module`.
        structure_: What was chosen for the settings left to "auto".
        n_iter_: The iterations run.
        best_iteration_: The iteration that was kept.
        history_: The objective and the errors at each review.
        spent_: The evaluations and the seconds up to each review. A model file does not keep them.
        held_out_: A DataFrame of the held-out samples' predictions, by their position in `X`.
        metric_history_: The validation metric after each generation of its search.
        validation_: What the held-out samples showed, or None without any.
    """

    KIND: ClassVar[str]
    """The name of the model in configs and model files."""
    OPTIMIZER_DEFAULTS: ClassVar[dict[str, dict[str, Any]]]
    """The settings that suit this model, where they differ from an optimizer's own."""
    ITERATIONS: ClassVar[dict[str, int]]
    """The default `max_iter` with each optimizer."""
    PATIENCE: ClassVar[int]
    """The default `patience`."""

    optimizer: Any
    optimizer_options: Mapping[str, Any] | None
    max_iter: int | None
    max_evaluations: int | None
    max_seconds: float | None
    check_every: int
    patience: int | None
    keep: str
    validation_fraction: float
    class_weight: Any
    metric: Any
    costs: Any
    map: str
    scaling: str
    n_features: int | str | None
    features: Any
    n_distortions: int
    random_state: Any

    n_features_in_: int
    structure_: dict[str, Any]
    metric_history_: list[float]

    @default_torch_state()
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        callback: Callable[[Progress], None] | None = None,
        resume: Mapping[str, Tensor] | None = None,
        map_callback: Callable[[MapProgress], None] | None = None,
        stream: Callable[[Encoder, TrainingData, Tensor], Stream] | None = None,
    ) -> Self:
        """Train, calling `callback` after each round.

        `groups` names each sample's writer, patient or source. Validation holds a group out whole.
        `resume` is a `Progress.checkpoint` from a fit with the same data and settings.
        `map_callback` is called while the network map trains, which is before the first round.
        `stream` gives that map more rows than `X`, from the encoder, the samples and the class weights.
        """
        self.check_settings()
        if self.ignores_patience and self.patience != self.PATIENCE:
            warn(f"{NO_PATIENCE}.")
        self.__dict__.pop("chain_", None)  # Nothing of an older fit may answer, even if this one fails.
        if resume is not None:
            check_settings_kept(resume, self.fixed_settings())
        seed = distributed.broadcast(draw_seed(self.random_state)) if resume is None else int(resume["seed"])
        encoder = migrations.adapt_encoder(choose_encoder(self.features, X), resume)
        examples = self._read(encoder, X, y, sample_weight, groups, seed)
        costs = None if self.costs is None else cost_matrix(self.costs, examples.classes)
        self._check_metric(examples.classes)
        self.read_options_, provenance = {}, migrations.provenance(resume)
        if resume is None or "map_step" in resume:
            identity = {
                "seed": torch.tensor(seed),
                "settings": encode_json(self.fixed_settings()),
            } | provenance
            identity["labels"] = examples.labels.cpu()
            if resume is not None and not torch.equal(resume["labels"].cpu(), identity["labels"]):
                raise ValueError(OTHER_DATA)
            setup = self._set_up(
                examples,
                encoder,
                seed,
                stream=stream and stream(encoder, examples, self._class_weights(examples)),
                callback=map_callback
                and (lambda p: map_callback(replace(p, checkpoint=p.checkpoint | identity))),
                resume=resume,
            )
            resume = None
        else:
            resume = migrations.upgrade_checkpoint(resume, examples.labels, self.validation_fraction)
            data = self._map_data(examples, encoder, resume["held_out_by"].to(examples.labels.device), seed)
            setup = Setup.restore(resume, examples, data)
        self.encoder_, self.classes_, folds = encoder, examples.classes, setup.chosen.folds
        self.n_features_in_ = (
            len(encoder.layout_.positions) if encoder.layout_ else examples.features.shape[2]
        )
        lasting = setup.to_tensors(examples, self.fixed_settings()) | provenance

        def report(progress: Progress) -> None:
            if callback:
                callback(replace(progress, checkpoint=progress.checkpoint | lasting))

        trainer = self._make_trainer(folds, setup.start, seed)
        self.structure_["map"] = setup.chosen.maps[0].NAME
        budget = Budget(self.iterations(), self.max_evaluations, self.max_seconds)
        schedule = Schedule(budget, self.check_every, self.patience, self.keep == "best", seed)
        kept, self.history_, self.spent_ = train(
            trainer, folds, schedule, list(map(str, self.classes_)), report, resume
        )
        self.n_iter_, self.best_iteration_ = int(self.history_[-1]["iteration"]), int(kept.iteration)

        networks = [self.make_network(*trainer.network(kept.model, fold)) for fold in range(folds.n_folds)]
        roles = setup.chosen.data.roles if encoder.roles() else None
        chain, unseen = assemble(examples, setup.chosen, networks, roles, seeded(seed, "geometry"))
        self.validation_, self.metric_history_ = None, []
        if unseen:
            self._fit_decision(chain, unseen, costs, seed)
            self.validation_ = record(chain, unseen, fresh=False)
        elif self.metric != "error" or self.costs is not None:
            raise ValueError("No sample could be held out, and metric and costs need some.")
        self.drift_reference_ = fit_drift_reference(
            chain.watched(examples.features[0]), examples.duplicates, examples.groups
        )
        self.chain_ = chain
        return self

    @default_torch_state()
    def make_trainer(self, X: Any, y: Any, sample_weight: Any = None) -> Any:
        """The `Trainer` that `fit` would drive, for tests and benchmarks that take its rounds by hand."""
        self.check_settings()
        seed, encoder = draw_seed(self.random_state), choose_encoder(self.features, X)
        setup = self._set_up(self._read(encoder, X, y, sample_weight, None, seed), encoder, seed)
        return self._make_trainer(setup.chosen.folds, setup.start, seed)

    def make_network(self, tensors: Mapping[str, Tensor], settings: Mapping[str, Any]) -> Network:
        """The network with this state dict."""
        with torch.random.fork_rng(devices=[]):  # The global generator is left as it was.
            network = self._empty_network(tensors, settings)
        owned = {name: t.clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
        network.load_state_dict(owned, assign=True)
        return network.requires_grad_(False)

    def make_optimizer(self) -> Optimizer:
        """The optimizer, with `optimizer_options` laid over this model's defaults."""
        usual = self.OPTIMIZER_DEFAULTS.get(self.optimizer, {}) if isinstance(self.optimizer, str) else {}
        return make_optimizer(self.optimizer, **usual | dict(self.optimizer_options or {}))

    def iterations(self) -> int | None:
        """`max_iter`; or where there is no other budget, its default for this model and optimizer."""
        if (self.max_iter, self.max_evaluations, self.max_seconds) != (None, None, None):
            return self.max_iter
        return self.ITERATIONS.get(describe(self.optimizer), self.ITERATIONS["adam"])

    def check_settings(self) -> None:
        """Raise a `ValueError` for the first bad setting, without needing any data."""
        self.make_optimizer()
        resolve_device(self.device)
        check_number("max_iter", self.max_iter, whole=True, least=0, words=[None])
        check_number("max_evaluations", self.max_evaluations, whole=True, least=1, words=[None])
        check_number("max_seconds", self.max_seconds, above=0, most=1e9, words=[None])
        check_number("check_every", self.check_every, whole=True, least=1)
        check_number("patience", self.patience, whole=True, least=1, words=[None])
        check_choice("map", self.map, ("auto", *MAPS))
        if isinstance(self.class_weight, Mapping):
            for weight in self.class_weight.values():
                check_number("Each class_weight", weight, least=0)
        else:
            check_choice("class_weight, unless it is a dict,", self.class_weight, (None, "balanced"))
        if not callable(self.metric):
            check_choice("metric, unless it is a function,", self.metric, ("error", *METRICS))
        if self.costs is not None:
            check_costs(self.costs)
        if self.costs is not None and self.metric != "error":
            raise ValueError("metric and costs each choose the label. Give one of them.")
        if self.costs is not None and self.class_weight is not None:
            raise ValueError("class_weight would count the costs twice. Put it into the costs.")
        if (self.costs is not None or self.metric != "error") and not self.validation_fraction:
            raise ValueError(
                "metric and costs need held-out samples, so validation_fraction must be above 0."
            )
        check_choice("scaling", self.scaling, ("auto", "columns", "shared"))
        check_choice("keep", self.keep, ("best", "last"))
        check_number("validation_fraction", self.validation_fraction, least=0, most=0.5)
        check_number(
            "n_features", self.n_features, whole=True, least=1, most=MAX_FEATURES, words=["auto", None]
        )
        check_number("n_distortions", self.n_distortions, whole=True, least=0, most=100)
        check_encoder(self.features)

    @property
    def has_optimizer(self) -> bool:
        """Whether the optimizer is what trains this model."""
        return True

    @property
    def ignores_patience(self) -> bool:
        return self.patience is not None and (self.keep == "last" or not self.validation_fraction)

    def fixed_settings(self) -> dict[str, str]:
        """The settings that a resumed fit must keep."""
        settings = self.get_params(deep=False) | {
            "n_features": self.n_features and self._n_features,
            "optimizer": describe(self.optimizer),
            "optimizer_options": describe(self.make_optimizer()),
        }
        return {
            name: str(np.asarray(value).tolist() if isinstance(value, np.ndarray | Tensor) else value)
            for name, value in settings.items()
            if name not in CHANGEABLE_ON_RESUME
        }

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.input_tags.string = True
        return tags

    @abc.abstractmethod
    def _find_start(self, candidates: list[FoldMaps], seed: int) -> tuple[FoldMaps, dict[str, Tensor]]:
        """The map that suits this network, and whatever else is worked out before the first round."""

    @abc.abstractmethod
    def _make_trainer(self, folds: Folds, start: Mapping[str, Tensor], seed: int) -> Trainer:
        """Prepare the rounds, and set `structure_`."""

    @abc.abstractmethod
    def _empty_network(self, tensors: Mapping[str, Tensor], settings: Mapping[str, Any]) -> Network:
        """A network with the shapes of this state dict."""

    def _read(
        self, encoder: Encoder, X: Any, y: Any, sample_weight: Any, groups: Any, seed: int
    ) -> TrainingData:
        generator, device = seeded(seed, "distortions"), resolve_device(self.device)
        return read_examples(encoder, X, y, sample_weight, groups, self.n_distortions, generator, device)

    def _set_up(self, examples: TrainingData, encoder: Encoder, seed: int, **for_maps: Any) -> Setup:
        held_out_by = assign_folds(
            examples.labels, self.validation_fraction, seeded(seed, "folds"), examples.units
        )
        data = replace(self._map_data(examples, encoder, held_out_by, seed), **for_maps)
        candidates = fit_maps(self.map, data)
        if (share := leaks.share_of_near_duplicates(candidates[0].folds)) > leaks.MAX_NEAR_DUPLICATES:
            warn(
                f"{share:.0%} of the held-out samples have a near-duplicate in training, so validation may "
                "look too good. If samples share a source, name it with groups (--groups)."
            )
        return Setup(seed, *self._find_start(candidates, seed))

    def _map_data(self, examples: TrainingData, encoder: Encoder, held_out_by: Tensor, seed: int) -> MapData:
        folds = Folds(examples.labels, self._weights(examples), held_out_by)
        (versions, samples, columns), n_features = examples.features.shape, self._n_features
        # The limits allow for the model and one fold. Each further fold holds its own features and scores.
        rows, advice = folds.n_folds * versions * samples, "in all folds (raise validation_fraction)"
        check_limit(f"mapped values {advice}", rows * min(columns, n_features), 2 * MAX_VALUES)
        check_limit(f"pairs of a sample and a class {advice}", rows * folds.n_classes, 2 * MAX_PAIRS)
        shared_units, generator = self._shares_units(encoder), seeded(seed, "maps")
        roles = torch.tensor(encoder.roles() or [Role.VALUE] * columns, device=held_out_by.device)
        data = MapData(
            examples.features,
            folds,
            examples.duplicates,
            examples.units,
            roles,
            n_features,
            shared_units,
            generator,
        )
        return data if self.n_features == "auto" else replace(data, n_network_features=n_features)

    @property
    def _n_features(self) -> int:
        return USUAL_FEATURES if self.n_features == "auto" else int(self.n_features or MAX_FEATURES)

    def _class_weights(self, examples: TrainingData) -> Tensor:
        wanted, classes = self.class_weight or {}, examples.classes
        if wanted == "balanced":
            return 1 / examples.weights.new_zeros(len(classes)).index_add_(
                0, examples.labels, examples.weights
            )
        named = {find_label(label, classes): weight for label, weight in wanted.items()}
        if None in named and len(named) <= len(classes):  # As in scikit-learn, unless all classes are named.
            unknown = listed([label for label in wanted if find_label(label, classes) is None])
            raise ValueError(f"class_weight names {unknown}, but the classes are {listed(classes.tolist())}.")
        return examples.weights.new_tensor([named.get(k, 1.0) for k in range(len(classes))])

    def _weights(self, examples: TrainingData) -> Tensor:
        """The samples' own, times those of their classes."""
        weights = examples.weights * self._class_weights(examples)[examples.labels]
        return (weights / weights.max().clamp(min=1e-30)).clamp(min=1e-12)

    def _check_metric(self, classes: np.ndarray) -> None:
        """Before the training, not after it."""
        if callable(self.metric):
            apply_metric(
                self.metric, torch.ones(2, len(classes), len(classes), device=resolve_device(self.device))
            )
        if self.metric == "quadratic_kappa" and classes.dtype.kind in "OU":
            warn(f"quadratic_kappa takes the grades in this order: {listed(classes.tolist())}.")

    def _fit_decision(self, chain: Chain, unseen: Unseen, costs: Tensor | None, seed: int) -> None:
        weights = self._class_weights(unseen.data).cpu()
        weights = (weights / weights.max().clamp(min=1e-30)).clamp(min=1e-12)
        chain.decision = chain.decision.replace(log_class_weights=weights.log())
        calibrate(chain, unseen)
        if costs is not None:
            chain.decision = chain.decision.replace(costs=costs)
        if self.metric != "error":
            parts = chain.decision(unseen.scores), unseen.labels, unseen.weights
            log_proba, labels, weights = (part.to(unseen.data.labels.device) for part in parts)
            metric = self.metric if callable(self.metric) else METRICS[self.metric]
            offsets, self.metric_history_ = tune_offsets(metric, log_proba, labels, weights, seed)
            chain.decision = chain.decision.replace(offsets=distributed.broadcast(offsets).cpu())

    def _shares_units(self, encoder: Encoder) -> bool:
        return self.scaling == "shared" or (self.scaling == "auto" and encoder.shared_units)
