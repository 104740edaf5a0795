"""The scikit-learn estimator that both classifiers are: its settings, and the steps of a fit."""

import abc
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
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
from softmmp_torch.data.folds import Folds, find_gaps
from softmmp_torch.data.inputs import TrainingData, check_inputs, draw_seed, read_examples
from softmmp_torch.data.labels import find_label
from softmmp_torch.data.perturbation import secret_seed
from softmmp_torch.data.seen_rows import SeenRows
from softmmp_torch.data.streaming import Stream
from softmmp_torch.decisions.chain import Chain, Network
from softmmp_torch.decisions.decision import Decision
from softmmp_torch.decisions.drift import fit_drift_reference
from softmmp_torch.decisions.metrics import METRICS, apply_metric, check_costs, cost_matrix
from softmmp_torch.devices import default_torch_state, resolve_device, seeded
from softmmp_torch.features import check_encoder, choose_encoder
from softmmp_torch.features.encoder import Encoder
from softmmp_torch.maps import MAPS
from softmmp_torch.maps.base import FoldMaps, MapData, MapProgress
from softmmp_torch.optim.base import Optimizer
from softmmp_torch.optim.choice import describe, make_optimizer
from softmmp_torch.states import count_numbers
from softmmp_torch.storage.checkpoint import Checkpoint, Setup
from softmmp_torch.storage.folders import BUDGETS
from softmmp_torch.training.distillation import Distillation, Size, TeachingReport, affordable_sizes
from softmmp_torch.training.predictor import Predictor
from softmmp_torch.training.racing import fit_maps
from softmmp_torch.training.rounds import Budget, Progress, Schedule, Trainer, train
from softmmp_torch.training.transfer import make_transfer_set
from softmmp_torch.training.validation import assemble, calibrate, record

HARDWARE = "device", "kernel", "compile", "cuda_graph"
CHANGEABLE_ON_RESUME = *HARDWARE, *BUDGETS, "patience", "metric", "costs", "features", "random_state"
USUAL_FEATURES = 100
NO_PATIENCE = "patience has no effect with keep=last or without validation, so the fit uses its whole budget"

log = logging.getLogger(__name__)


@dataclass(kw_only=True, eq=False, repr=False)
class Classifier(Predictor, abc.ABC):
    """Input handling, validation, calibration, rejection and saving, for any `Network`.

    `X` is a table (a DataFrame, an array, a sparse matrix or a tensor), with categories and missing values as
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
        max_parameters: The most numbers in `chain_.state_dict()`. The usual model then teaches a small one,
            and only that is kept.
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
        distillation_: With `max_parameters`: the student's count of parameters, the teacher's map, and the
            validation errors of the teacher, of the student's start, and after its teaching.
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

    optimizer: Any
    optimizer_options: Mapping[str, Any] | None = None
    max_iter: int | None = None
    max_evaluations: int | None = None
    max_seconds: float | None = None
    check_every: int
    patience: int | None
    keep: str = "best"
    validation_fraction: float = 0.2
    class_weight: Any = None
    metric: Any = "error"
    costs: Any = None
    map: str = "auto"
    max_parameters: int | None = None
    scaling: str = "auto"
    n_features: int | str | None = "auto"
    features: Any = None
    n_distortions: int = 4
    device: str = "auto"
    random_state: Any = None

    @default_torch_state()
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        callback: Callable[[Progress], None] | None = None,
        resume: Mapping[str, Tensor] | Checkpoint | None = None,
        map_callback: Callable[[MapProgress], None] | None = None,
        stream: Callable[[Encoder, TrainingData, Tensor], Stream] | None = None,
    ) -> Self:
        """Train, calling `callback` after each round.

        `groups` names each sample's writer, patient or source. Validation holds a group out whole.
        Without them, it holds out runs of neighbours if the samples are a series.
        `resume` is a `Progress.checkpoint` from a fit with the same data and settings, but for those in
        `CHANGEABLE_ON_RESUME`. The fit keeps the seed that it began with.
        `map_callback` is called before the first round: while the network map, a teacher or a student trains.
        `stream` gives that map more rows than `X`, from the encoder, the samples and the class weights.
        """
        self.check_settings()
        if self.ignores_patience and self.patience != self.default_patience:  # The user asked for it.
            warn(f"{NO_PATIENCE}.")
        self.__dict__.pop("chain_", None)  # Nothing of an older fit may answer, even if this one fails.
        checkpoint = Checkpoint(draw_seed(self.random_state)) if resume is None else Checkpoint.of(resume)
        checkpoint = checkpoint.check_and_record(self.fixed_settings())

        # 1. The encoder turns X into features.
        examples, checkpoint = self._encode(X, y, sample_weight, groups, checkpoint)

        # 2. The samples go into folds.
        data = self._make_folds(examples, checkpoint)
        checkpoint = checkpoint.check_features(data)

        # 3. Validation picks a map, and the network's start.
        def report_map(progress: MapProgress) -> None:
            if map_callback:
                whole = replace(checkpoint, network_map=progress.checkpoint)
                map_callback(replace(progress, checkpoint=whole.to_tensors()))

        more_rows = stream and stream(self.encoder_, examples, self._class_weights(examples))
        data = replace(data, stream=more_rows, callback=report_map, resume=checkpoint.network_map)
        decision = self._first_decision(examples)
        sizes = affordable_sizes(self._student_sizes, data, decision, self.max_parameters)
        setup = checkpoint.restore(data) or self._set_up(data, checkpoint.seed)
        if more_rows and more_rows.seen is not None:
            checkpoint = replace(checkpoint, streamed={"streamed": more_rows.seen})
        if sizes and not setup.is_of_student:  # So it is the teacher's. Train that, and let it teach.
            teacher, report = setup, TeachingReport(map_callback)
            networks = self._train(teacher, checkpoint.with_setup(teacher), report.of_teacher)
            transfer = make_transfer_set(examples, teacher.chosen, networks, decision, checkpoint.seed)
            setup = Distillation(teacher.chosen.data, transfer, checkpoint.seed).run(sizes, report.of_student)
            checkpoint = replace(checkpoint, rounds={})  # Any rounds that it held were the teacher's.

        # 4. Rounds train all folds' networks.
        networks = self._train(setup, checkpoint.with_setup(setup), callback)

        # 5. The held-out predictions fit the decision.
        self.chain_ = self._validate(examples, setup, networks, decision, checkpoint.seed)
        self.seen_rows_ = SeenRows.of(examples.keys, checkpoint.streamed.get("streamed"))
        return self

    @default_torch_state()
    def make_trainer(self, X: Any, y: Any, sample_weight: Any = None) -> Any:
        """The first `Trainer` that `fit` would drive, for tests and benchmarks that take rounds by hand."""
        self.check_settings()
        examples, new = self._encode(X, y, sample_weight, None, Checkpoint(draw_seed(self.random_state)))
        setup = self._set_up(self._make_folds(examples, new), new.seed)
        return self._make_trainer(setup.chosen.folds, setup.start, new.seed)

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
        check_number("max_iter", self.max_iter, integer=True, min=0, allow=[None])
        check_number("max_evaluations", self.max_evaluations, integer=True, min=1, allow=[None])
        check_number("max_seconds", self.max_seconds, above=0, max=1e9, allow=[None])
        check_number("check_every", self.check_every, integer=True, min=1)
        check_number("patience", self.patience, integer=True, min=1, allow=[None])
        check_number("max_parameters", self.max_parameters, integer=True, min=1, allow=[None])
        check_choice("map", self.map, ("auto", *MAPS))
        if isinstance(self.class_weight, Mapping):
            for weight in self.class_weight.values():
                check_number("Each class_weight", weight, min=0)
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
        check_number("validation_fraction", self.validation_fraction, min=0, max=0.5)
        check_number(
            "n_features", self.n_features, integer=True, min=1, max=MAX_FEATURES, allow=["auto", None]
        )
        check_number("n_distortions", self.n_distortions, integer=True, min=0, max=100)
        check_encoder(self.features)

    @property
    def has_optimizer(self) -> bool:
        """Whether the optimizer is what trains this model."""
        return True

    @property
    def default_patience(self) -> Any:
        return self.__dataclass_fields__["patience"].default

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
        if self.max_parameters:  # The costs' matrix counts against the budget.
            settings["having costs"] = self.costs is not None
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
    def _student_sizes(self, data: MapData, features: int) -> list[Size]:
        """The sizes that a student's network may have on so many features, the smallest first."""

    @abc.abstractmethod
    def _make_trainer(self, folds: Folds, start: Mapping[str, Tensor], seed: int) -> Trainer:
        """Prepare the rounds, and set `structure_`."""

    @abc.abstractmethod
    def _empty_network(self, tensors: Mapping[str, Tensor], settings: Mapping[str, Any]) -> Network:
        """A network with the shapes of this state dict."""

    def _encode(
        self, X: Any, y: Any, sample_weight: Any, groups: Any, checkpoint: Checkpoint
    ) -> tuple[TrainingData, Checkpoint]:
        """The samples as the model may see them, and the checkpoint with their sketches and their secret."""
        y, device = check_inputs(X, y), resolve_device(self.device)
        self.encoder_ = encoder = checkpoint.reader.fit_encoder(choose_encoder(self.features, X), X, groups)
        generator = seeded(checkpoint.seed, "distortions")
        examples = read_examples(encoder, X, y, sample_weight, groups, self.n_distortions, generator, device)
        self.classes_, self.read_options_, self.training_rows_ = examples.classes, {}, 0
        layout = encoder.layout_
        self.n_features_in_ = len(layout.positions) if layout else examples.features.shape[2]
        if callable(self.metric):  # One that does not suit these classes is found before the training.
            apply_metric(self.metric, torch.ones(2, len(self.classes_), len(self.classes_), device=device))
        if self.metric == "quadratic_kappa" and self.classes_.dtype.kind in "OU":
            warn(f"quadratic_kappa takes the grades in this order: {listed(self.classes_.tolist())}.")
        checkpoint = checkpoint.check_and_record(sketches=examples.sketches())
        if not checkpoint.secret:  # It is kept, since another device may round the features otherwise.
            checkpoint = replace(checkpoint, secret=distributed.broadcast(secret_seed(examples)))
        return checkpoint.reader.prepare(examples, checkpoint.secret), checkpoint

    def _make_folds(self, examples: TrainingData, checkpoint: Checkpoint) -> MapData:
        weights = _relative(examples.weights * self._class_weights(examples)[examples.labels])
        held_out_by = checkpoint.folds(examples, self.validation_fraction)
        gaps = find_gaps(held_out_by, examples.labels, self.validation_fraction, examples.series)
        folds = Folds(examples.labels, weights, held_out_by, gaps=gaps)
        if examples.series and folds.n_folds > 1:
            message = "%s, so validation holds out whole runs of rows. Groups (--groups) would overrule that."
            log.info(message, examples.series.evidence)
        (augmentations, samples, columns), n_features = examples.features.shape, self._n_features
        # The limits allow for the model and one fold. Each further fold holds its own features and scores.
        rows, advice = folds.n_folds * augmentations * samples, "in all folds (raise validation_fraction)"
        check_limit(f"mapped values {advice}", rows * min(columns, n_features), 2 * MAX_VALUES)
        check_limit(f"pairs of a sample and a class {advice}", rows * folds.n_classes, 2 * MAX_PAIRS)
        data = MapData(
            examples.features,
            folds,
            examples.duplicates,
            examples.units,
            roles=examples.roles,
            n_features=n_features,
            shared_units=self.scaling == "shared" or (self.scaling == "auto" and self.encoder_.shared_units),
            generator=seeded(checkpoint.seed, "maps"),
            subjects=examples.subjects,
            secret=checkpoint.secret,
        )
        return data if self.n_features == "auto" else replace(data, n_network_features=n_features)

    def _set_up(self, data: MapData, seed: int) -> Setup:
        candidates = fit_maps(self.map, data)
        if (share := leaks.share_of_near_duplicates(candidates[0].folds)) > leaks.MAX_NEAR_DUPLICATES:
            warn(
                f"{share:.0%} of the held-out samples have a near-duplicate in training, so validation may "
                "look too good. If samples share a source, name it with groups (--groups)."
            )
        return Setup(*self._find_start(candidates, seed))

    def _train(
        self, setup: Setup, checkpoint: Checkpoint, callback: Callable[[Progress], None] | None
    ) -> list[Network]:
        """Each fold's network, at the iterate that is kept."""

        def report(progress: Progress) -> None:
            whole = checkpoint.with_rounds(progress.checkpoint)
            if callback:
                callback(replace(progress, checkpoint=whole.to_tensors()))

        folds, names = setup.chosen.folds, list(map(str, self.classes_))
        trainer = self._make_trainer(folds, setup.start, checkpoint.seed)
        self.structure_["map"] = setup.chosen.maps[0].NAME
        if setup.is_of_student:
            self.structure_ |= {"map": "linear", "n_features": folds.x.shape[-1]}
        budget = Budget(self.iterations(), self.max_evaluations, self.max_seconds)
        schedule = Schedule(budget, self.check_every, self.patience, self.keep == "best", checkpoint.seed)
        kept, self.history_, self.spent_ = train(trainer, folds, schedule, names, report, checkpoint.rounds)
        self.n_iter_, self.best_iteration_ = int(self.history_[-1]["iteration"]), int(kept.iteration)
        return [self.make_network(*trainer.network(kept.model, fold)) for fold in range(folds.n_folds)]

    def _validate(
        self, examples: TrainingData, setup: Setup, networks: list[Network], decision: Decision, seed: int
    ) -> Chain:
        """Join fold 0's map and network into the chain, and calibrate it on the other folds' predictions."""
        chosen, budget = setup.chosen, self.max_parameters
        roles = chosen.data.roles if self.encoder_.roles() else None
        room = budget and budget - count_numbers(chosen.maps[0], networks[0], decision)
        chain, unseen = assemble(examples, chosen, networks, roles, seeded(seed, "geometry"), room)
        self.validation_, self.metric_history_ = None, []
        if unseen:
            chain.decision = decision
            self.metric_history_ = calibrate(chain, unseen, self.metric, seed)
            self.validation_ = record(chain, unseen, fresh=False)
        elif self.metric != "error" or self.costs is not None:
            raise ValueError("No sample could be held out, and metric and costs need some.")
        self.drift_reference_ = fit_drift_reference(examples, chain.for_drift)
        self.distillation_ = setup.distillation and setup.distillation | {"parameters": count_numbers(chain)}
        return chain

    def _first_decision(self, examples: TrainingData) -> Decision:
        """With the class weights and the costs, but not yet calibrated."""
        weights = _relative(self._class_weights(examples).cpu())
        decision = Decision.neutral(len(self.classes_)).replace(log_class_weights=weights.log())
        if self.costs is not None:
            decision.costs = cost_matrix(self.costs, self.classes_)
        return decision

    @property
    def _n_features(self) -> int:
        return USUAL_FEATURES if self.n_features == "auto" else int(self.n_features or MAX_FEATURES)

    def _class_weights(self, examples: TrainingData) -> Tensor:
        wanted, classes = self.class_weight or {}, examples.classes
        if wanted == "balanced":
            totals = examples.weights.new_zeros(len(classes))
            return 1 / totals.index_add_(0, examples.labels, examples.weights)
        named = {find_label(label, classes): weight for label, weight in wanted.items()}
        if None in named and len(named) <= len(classes):  # As in scikit-learn, unless all classes are named.
            unknown = listed([label for label in wanted if find_label(label, classes) is None])
            raise ValueError(f"class_weight names {unknown}, but the classes are {listed(classes.tolist())}.")
        return examples.weights.new_tensor([named.get(k, 1.0) for k in range(len(classes))])


def _relative(weights: Tensor) -> Tensor:
    """Scaled to a largest weight of 1, and kept above 0."""
    return (weights / weights.max().clamp(min=1e-30)).clamp(min=1e-12)
