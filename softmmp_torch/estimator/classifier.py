"""The scikit-learn estimator that both classifiers are: its settings, and the steps of a fit."""

import abc
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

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
from softmmp_torch.data.folds import Folds
from softmmp_torch.data.inputs import (
    TrainingData,
    check_size,
    draw_seed,
    read_examples,
    read_labels,
    without_weightless,
)
from softmmp_torch.data.perturbation import secret_seed
from softmmp_torch.data.seen_rows import SeenRows
from softmmp_torch.data.streaming import Stream
from softmmp_torch.decisions.chain import Chain, Network
from softmmp_torch.decisions.decision import Decision
from softmmp_torch.decisions.drift import fit_drift_reference
from softmmp_torch.decisions.metrics import METRICS, apply_metric, check_costs, cost_matrix
from softmmp_torch.devices import default_torch_state, resolve_device, seeded
from softmmp_torch.distillation.sizes import (
    TARGET_ENCODING_SHARE,
    Size,
    StudentPlan,
    plan_student,
    room_for_familiarity,
)
from softmmp_torch.distillation.teaching import Distillation
from softmmp_torch.distillation.transfer import make_transfer_set
from softmmp_torch.estimator.predictor import Predictor
from softmmp_torch.features import check_encoder, choose_encoder
from softmmp_torch.maps import MAPS
from softmmp_torch.maps.base import FoldMaps, MapData
from softmmp_torch.optim.base import Optimizer
from softmmp_torch.optim.choice import OPTIMIZERS, describe, make_optimizer
from softmmp_torch.progress import Callback, Progress, train_in_rounds
from softmmp_torch.readers.datasets import with_labels
from softmmp_torch.readers.labels import find_label
from softmmp_torch.states import count_numbers
from softmmp_torch.storage.checkpoint import Checkpoint, Setup
from softmmp_torch.storage.folders import BUDGETS
from softmmp_torch.training.racing import fit_maps
from softmmp_torch.training.rounds import Budget, Rounds, Schedule, Trainer
from softmmp_torch.training.validation import assemble, calibrate, record_held_out

HARDWARE = "device", "kernel", "compile", "cuda_graph"
NOT_FIXED_SETTINGS = (
    *HARDWARE,
    *BUDGETS,
    "patience",
    "metric",
    "costs",
    "features",
    "random_state",
)
"""A resumed fit may change these, but for `features` and `random_state`: the checkpoint itself
checks the one, and overrules the other."""
USUAL_FEATURES = 100
NO_PATIENCE = (
    "patience has no effect with keep=last or without validation, so the fit uses its whole budget."
)
VALIDATING_A_SERIES = (
    "%s, so validation holds out whole blocks of rows. Groups (--groups) would overrule that."
)

log = logging.getLogger(__name__)


class Pace(NamedTuple):
    """How long a fit's rounds may go on, and how often they are reviewed, in iterations."""

    max_iter: int | None
    check_every: int
    patience: int | None


@dataclass(kw_only=True, eq=False, repr=False)
class Classifier(Predictor, abc.ABC):
    """Input handling, validation, calibration, rejection and saving, for any `Network`.

    `X` is a table (a DataFrame, an array, a sparse matrix or a tensor), with categories and missing
    values as they come; or grey images (a 3-D array, or a sequence of 2-D ones). A model fitted on
    images takes images or their gradient features. A torch `Dataset` of either will do too, with
    its own labels. Settings take effect in the next `fit`, `device` at once.

    Args:
        max_evaluations: The most losses and gradients that the optimizer may ask for, in each of
            its problems. A problem is one class's mixture, or one bit's network.
        max_seconds: The most time for the rounds, their reviews included. With either of these
            budgets, `max_iter` has no default.
        patience: Stop after this many iterations without a 1% gain in the validation score; None
            never does. It needs validation, and keep="best": a fit that keeps its last iterate runs
            to `max_iter`.
        keep: The iterate that becomes the model: the "best" by validation, or the "last".
        validation_fraction: The share that each validation fold holds out; 0 for no validation.
            The model itself trains on all the samples.
        class_weight: As in scikit-learn: "balanced", or a weight for some of the labels.
        metric: What the labels should serve: "error", "balanced_accuracy", "f1_macro", "mcc",
            "quadratic_kappa", or a function of confusion matrices `[..., true, predicted]` for
            which higher is better. `predict_proba` stays calibrated to the real frequencies.
        costs: `costs[true][predicted]`, to predict the label of least expected cost. Other mistakes
            cost 1.
        map: What stands before the network: "plain" PCA; "pooled", which whitens it; the "evidence"
            that is learned from the labels; that "mixed" with PCA; a small "network"; or
            "auto" for what validates best.
        max_parameters: The most numbers in `chain_.state_dict()`. The usual model then teaches a
            small one, and only that is kept.
        scaling: "columns" scales each column by its own range, "shared" all by the widest.
            "auto" is "shared" for images and "columns" for tables.
        n_features: The most features that the map keeps; None for all. "auto" is 100, or for the
            network map one for each of up to 256 classes.
        features: The encoder: one of ours, any transformer, or an `nn.Module` as a frozen backbone.
            None is `TableEncoder` for a table and `GradientFeatures` for images.
        n_distortions: Distorted copies of each training image. Tables get none.
        device: "auto", "cpu" or "cuda[:N]".
        random_state: A seed. One seed gives one model on the CPU.

    Attributes:
        classes_: The labels, in the order of the score columns.
        encoder_: The fitted encoder, which turns `X` into features.
        chain_: All the rest of the model, as one `torch.nn.Module`.
        structure_: What was chosen for the settings left to "auto".
        distillation_: With `max_parameters`: the student's count of parameters, the teacher's map,
            and the validation errors of the teacher, of the student's start, and after its
            teaching.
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

    optimizer: Any
    optimizer_options: Mapping[str, Any] | None = None
    max_iter: int | None = None
    max_evaluations: int | None = None
    max_seconds: float | None = None
    check_every: int | str
    patience: int | str | None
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
        y: Any = None,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        callback: Callback | None = None,
        resume: Mapping[str, Tensor] | Checkpoint | None = None,
        map_callback: Callback | None = None,
        stream: Stream | None = None,
    ) -> Self:
        """Train, calling `callback` after each round.

        A row or a group that is most of its class gets noise first, so that the model cannot give
        it away.

        Args:
            X: The samples, as the class describes them.
            y: Their labels, unless `X` is a `Dataset`.
            sample_weight: How much each sample counts. One of weight 0 is left out altogether.
            groups: Each sample's writer, patient or source. Validation holds a group out whole.
                Without them, it holds out blocks of neighbours if the samples are a series.
            callback: Is given the `Progress` after each round.
            resume: A `Progress.checkpoint` from a fit with the same data and settings. The budgets,
                `patience`, `metric`, `costs` and the hardware may differ. The fit keeps the seed
                that it began with, whatever `random_state` is now.
            map_callback: As `callback`, but before the first round: while the network map, a
                teacher or a student trains.
            stream: For a run on a table too large for memory, of which `X` is a sample. The
                network map trains on all its rows.
        """
        checkpoint = self._begin(resume)
        examples = self._examples(X, y, sample_weight, groups, checkpoint)
        data = self._map_data(examples, checkpoint, stream, map_callback)
        decision = self._first_decision(examples)
        plan = None
        if self.max_parameters:
            plan = plan_student(self._student_sizes, data, decision, self.max_parameters)

        setup = checkpoint.restore_setup(data) or self._set_up(data, checkpoint.seed)
        if plan and not setup.is_of_student:
            setup = self._distil(setup, plan, examples, decision, checkpoint, map_callback)
        networks = self._train(setup, checkpoint, callback)

        self.chain_ = self._validate(examples, setup, networks, decision, checkpoint.seed)
        self.seen_rows_ = SeenRows.of(
            examples.keys, examples.recurrence, checkpoint.streamed.get("streamed")
        )
        self.recoverable_rows_ = 0
        return self

    @default_torch_state()
    def make_trainer(self, X: Any, y: Any, sample_weight: Any = None) -> Any:
        """The `Trainer` that `fit` would drive, for tests and benchmarks that take rounds by
        hand."""
        checkpoint = self._begin(None)
        examples = self._examples(X, y, sample_weight, None, checkpoint)
        setup = self._set_up(self._map_data(examples, checkpoint, None, None), checkpoint.seed)
        return self._make_trainer(setup.chosen.folds, setup.start, checkpoint.seed)

    def make_network(self, tensors: Mapping[str, Tensor], settings: Mapping[str, Any]) -> Network:
        """The network with this state dict."""
        with torch.random.fork_rng(devices=[]):  # The global generator is left as it was.
            network = self._empty_network(tensors, settings)
        owned = {
            name: t.clone(memory_format=torch.contiguous_format) for name, t in tensors.items()
        }
        network.load_state_dict(owned, assign=True)
        return network.requires_grad_(False)

    def make_optimizer(self) -> Optimizer:
        """The optimizer, with `optimizer_options` laid over this model's defaults."""
        usual = (
            self.OPTIMIZER_DEFAULTS.get(self.optimizer, {})
            if isinstance(self.optimizer, str)
            else {}
        )
        return make_optimizer(self.optimizer, **usual | dict(self.optimizer_options or {}))

    def iterations(self) -> int | None:
        """`max_iter`; or where there is no other budget, its default for this model and
        optimizer."""
        if (self.max_iter, self.max_evaluations, self.max_seconds) != (None, None, None):
            return self.max_iter
        return self._usual_pace().max_iter

    def pace(self) -> Pace:
        """`iterations`, `check_every` and `patience`, with a number in the place of "auto"."""
        usual = self._usual_pace()
        check_every = usual.check_every if isinstance(self.check_every, str) else self.check_every
        patience = usual.patience if isinstance(self.patience, str) else self.patience
        return Pace(self.iterations(), check_every, patience)

    def check_settings(self) -> None:
        """Raise a `ValueError` for the first bad setting, without needing any data."""
        self.make_optimizer()
        resolve_device(self.device)
        check_number("max_iter", self.max_iter, integer=True, min=0, allow=[None])
        check_number("max_evaluations", self.max_evaluations, integer=True, min=1, allow=[None])
        check_number("max_seconds", self.max_seconds, above=0, max=1e9, allow=[None])
        check_number("check_every", self.check_every, integer=True, min=1, allow=["auto"])
        check_number("patience", self.patience, integer=True, min=1, allow=[None, "auto"])
        check_number("max_parameters", self.max_parameters, integer=True, min=1, allow=[None])
        check_choice("map", self.map, ("auto", *MAPS))
        if isinstance(self.class_weight, Mapping):
            for weight in self.class_weight.values():
                check_number("Each class_weight", weight, min=0)
        else:
            check_choice(
                "class_weight, unless it is a dict,", self.class_weight, (None, "balanced")
            )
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
            "n_features",
            self.n_features,
            integer=True,
            min=1,
            max=MAX_FEATURES,
            allow=["auto", None],
        )
        check_number("n_distortions", self.n_distortions, integer=True, min=0, max=100)
        check_encoder(self.features)

    @property
    def has_optimizer(self) -> bool:
        """Whether the optimizer is what trains this model."""
        return True

    def fixed_settings(self) -> dict[str, str]:
        """The settings that a resumed fit must keep."""
        settings = self.get_params(deep=False) | {
            "n_features": self.n_features and self._n_features,
            "optimizer": describe(self.optimizer),
            "check_every": self.pace().check_every,
        }
        optimizer = self.make_optimizer()
        settings["optimizer_options"] = describe(optimizer)
        if type(optimizer) in OPTIMIZERS.values():  # One by one, so that more can be added later.
            del settings["optimizer_options"]
            settings |= {f"optimizer_options.{name}": v for name, v in vars(optimizer).items()}
        if self.max_parameters:  # The costs' matrix counts against the budget.
            settings["having costs"] = self.costs is not None
        return {
            name: str(
                np.asarray(value).tolist() if isinstance(value, np.ndarray | Tensor) else value
            )
            for name, value in settings.items()
            if name not in NOT_FIXED_SETTINGS
        }

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.input_tags.string = True
        return tags

    @abc.abstractmethod
    def _usual_pace(self) -> Pace:
        """The defaults that suit this model with its optimizer."""

    @abc.abstractmethod
    def _find_start(
        self, candidates: list[FoldMaps], seed: int
    ) -> tuple[FoldMaps, dict[str, Tensor]]:
        """The map that suits this network, and whatever else is worked out before the first
        round."""

    @abc.abstractmethod
    def _student_sizes(self, data: MapData, features: int) -> list[Size]:
        """The sizes that a student's network may have on so many features, the smallest first."""

    @abc.abstractmethod
    def _make_trainer(self, folds: Folds, start: Mapping[str, Tensor], seed: int) -> Trainer:
        """Prepare the rounds."""

    @abc.abstractmethod
    def _record_start(self, folds: Folds, start: Mapping[str, Tensor]) -> None:
        """Set `structure_`, and any other attribute that tells of the networks' start."""

    @abc.abstractmethod
    def _empty_network(self, tensors: Mapping[str, Tensor], settings: Mapping[str, Any]) -> Network:
        """A network with the shapes of this state dict."""

    def _begin(self, resume: Mapping[str, Tensor] | Checkpoint | None) -> Checkpoint:
        """Check the settings, and return the checkpoint that this fit records itself in."""
        self.check_settings()
        if self.patience is not None and (self.keep == "last" or not self.validation_fraction):
            is_usual = self.pace().patience == self._usual_pace().patience
            tell = log.info if is_usual else warn
            tell(NO_PATIENCE)
        self.__dict__.pop("chain_", None)  # No previous fit may answer, even if this one fails.
        checkpoint = (
            Checkpoint(draw_seed(self.random_state)) if resume is None else Checkpoint.of(resume)
        )
        checkpoint.check_facts(self.fixed_settings())
        return checkpoint

    def _examples(
        self, X: Any, y: Any, sample_weight: Any, groups: Any, checkpoint: Checkpoint
    ) -> TrainingData:
        """Fit the encoder, and put the samples through it."""
        X, y = with_labels(X, y)
        y = read_labels(y)
        weighty_x, weighty_groups = without_weightless(X, groups, sample_weight, len(y))
        self._fit_encoder(weighty_x, weighty_groups, checkpoint)
        return self._encode(X, y, sample_weight, groups, checkpoint)

    def _fit_encoder(self, X: Any, groups: Any, checkpoint: Checkpoint) -> None:
        """Set `encoder_`, which never sees the labels."""
        check_size(X)
        unfitted = choose_encoder(self.features, X)
        encoder = checkpoint.restore_encoder(unfitted)
        if encoder is None:
            encoder = checkpoint.rules.fit_encoder(unfitted, X, groups)
            checkpoint.record_encoder(encoder)
        self.encoder_ = encoder

    def _encode(
        self, X: Any, y: Any, sample_weight: Any, groups: Any, checkpoint: Checkpoint
    ) -> TrainingData:
        """The samples as features, with the noise that hides those that stand out."""
        device = resolve_device(self.device)
        generator = seeded(checkpoint.seed, "distortions")
        examples = read_examples(
            self.encoder_, X, y, sample_weight, groups, self.n_distortions, generator, device
        )
        self.classes_ = examples.classes
        layout = self.encoder_.layout_
        self.n_features_in_ = len(layout.positions) if layout else examples.features.shape[2]
        self._check_metric(device)
        checkpoint.check_data(examples.sketches())
        if not checkpoint.secret:  # It is kept, since another device may round features otherwise.
            checkpoint.secret = distributed.broadcast(secret_seed(examples))
        return checkpoint.rules.hide_rows(examples, checkpoint.secret)

    def _check_metric(self, device: torch.device) -> None:
        """Find out before the training if the metric does not suit the classes."""
        n_classes = len(self.classes_)
        if callable(self.metric):
            apply_metric(self.metric, torch.ones(2, n_classes, n_classes, device=device))
        if self.metric == "quadratic_kappa" and self.classes_.dtype.kind in "OU":
            grades = listed(self.classes_.tolist())
            warn(f"quadratic_kappa takes the grades in this order: {grades}.")

    def _make_folds(self, examples: TrainingData, checkpoint: Checkpoint) -> Folds:
        """The samples' weights, and the validation folds that hold them out."""
        labels = examples.labels
        fraction = self.validation_fraction
        held_out_by = checkpoint.restore_folds(labels, fraction)
        if held_out_by is None:
            generator = seeded(checkpoint.seed, "folds")
            held_out_by = checkpoint.rules.assign_folds(examples, fraction, generator)
        checkpoint.record_folds(held_out_by)

        weights = _relative(examples.weights * self._class_weights(examples)[labels])
        folds = Folds(labels, weights, held_out_by)
        if examples.series and folds.n_folds > 1:
            log.info(VALIDATING_A_SERIES, examples.series)
        _check_size_of_folds(folds, examples.features.shape, self._n_features)
        return folds

    def _map_data(
        self,
        examples: TrainingData,
        checkpoint: Checkpoint,
        stream: Stream | None,
        map_callback: Callback | None,
    ) -> MapData:
        """The samples in their folds, with all else that the maps are fitted on."""
        folds = self._make_folds(examples, checkpoint)
        if stream:
            stream.attach(self.encoder_, examples, self._class_weights(examples))
        is_shared_by_default = self.scaling == "auto" and self.encoder_.shared_units
        data = MapData(
            examples.features,
            folds,
            examples.duplicates,
            examples.units,
            roles=examples.roles,
            n_features=self._n_features,
            shared_units=self.scaling == "shared" or is_shared_by_default,
            generator=seeded(checkpoint.seed, "maps"),
            subjects=examples.subjects,
            secret=checkpoint.secret,
            stream=stream,
            callback=checkpoint.recording(map_callback),
            resume=checkpoint.network_map,
        )
        if self.n_features != "auto":
            data = replace(data, n_network_features=self._n_features)
        if self.max_parameters:
            data = replace(data, max_target_values=int(TARGET_ENCODING_SHARE * self.max_parameters))
        return data

    def _set_up(self, data: MapData, seed: int) -> Setup:
        """Fit the maps, and let validation choose one of them and the networks' start."""
        candidates = fit_maps(self.map, data)
        if (
            share := leaks.share_of_near_duplicates(candidates[0].folds)
        ) > leaks.MAX_NEAR_DUPLICATES:
            warn(
                f"{share:.0%} of the held-out samples have a near-duplicate in training, "
                "so validation may "
                "look too good. If samples share a source, name it with groups (--groups)."
            )
        return Setup(*self._find_start(candidates, seed))

    def _distil(
        self,
        teacher: Setup,
        plan: StudentPlan,
        examples: TrainingData,
        decision: Decision,
        checkpoint: Checkpoint,
        callback: Callback | None,
    ) -> Setup:
        """Train the teacher, and return the set-up of the student that it teaches."""

        def report_teacher(progress: Progress) -> None:
            if callback:
                callback(replace(progress, stage="teacher"))

        networks = self._train(teacher, checkpoint, report_teacher)
        transfer = make_transfer_set(examples, teacher.chosen, networks, decision, checkpoint.seed)
        distillation = Distillation(teacher.chosen.data, transfer, plan, checkpoint.seed)
        student = distillation.run(checkpoint.recording(callback))
        checkpoint.forget_rounds()  # They were the teacher's.
        return student

    def _train(
        self, setup: Setup, checkpoint: Checkpoint, callback: Callback | None
    ) -> list[Network]:
        """Each fold's network, at the iterate that is kept."""
        checkpoint.record_setup(setup)
        folds = setup.chosen.folds
        trainer = self._make_trainer(folds, setup.start, checkpoint.seed)
        self._record_start(folds, setup.start)
        self.structure_["map"] = setup.chosen.maps[0].NAME
        if setup.is_of_student:
            self.structure_["n_features"] = folds.x.shape[-1]

        pace = self.pace()
        budget = Budget(pace.max_iter, self.max_evaluations, self.max_seconds)
        schedule = Schedule(budget, pace.patience, self.keep == "best", checkpoint.seed)
        rounds = Rounds(trainer, folds, schedule, list(map(str, self.classes_)))
        done = rounds.restore(checkpoint)
        end = train_in_rounds(rounds, pace.check_every, checkpoint.recording(callback), done)

        self.history_, self.spent_ = rounds.records()
        self.n_iter_ = end.iteration
        self.best_iteration_ = int(rounds.kept.iteration)
        states = (trainer.network(rounds.kept.model, fold) for fold in range(folds.n_folds))
        return [self.make_network(tensors, settings) for tensors, settings in states]

    def _validate(
        self,
        examples: TrainingData,
        setup: Setup,
        networks: list[Network],
        decision: Decision,
        seed: int,
    ) -> Chain:
        """Join fold 0's map and network into the chain, and calibrate it on the other folds'
        predictions."""
        chosen = setup.chosen
        roles = chosen.data.roles if self.encoder_.roles() else None
        used = count_numbers(chosen.maps[0], networks[0], decision)
        room = None
        if self.max_parameters:
            room = room_for_familiarity(self.max_parameters, used)
        chain, unseen = assemble(examples, chosen, networks, roles, seeded(seed, "geometry"), room)
        self.validation_ = None
        self.metric_history_ = []
        if unseen:
            chain.decision = decision
            self.metric_history_ = calibrate(chain, unseen, self.metric, seed)
            self.validation_ = record_held_out(chain, unseen, fresh=False)
        elif self.metric != "error" or self.costs is not None:
            raise ValueError("No sample could be held out, and metric and costs need some.")
        self.drift_reference_ = fit_drift_reference(examples, chain.for_drift)
        self.distillation_ = None
        if setup.distillation is not None:
            self.distillation_ = setup.distillation | {"parameters": count_numbers(chain)}
        return chain

    def _first_decision(self, examples: TrainingData) -> Decision:
        """A decision with the class weights and the costs, which is not yet calibrated."""
        weights = _relative(self._class_weights(examples).cpu())
        decision = Decision.neutral(len(self.classes_)).replace(log_class_weights=weights.log())
        if self.costs is not None:
            decision.costs = cost_matrix(self.costs, self.classes_)
        return decision

    @property
    def _n_features(self) -> int:
        return USUAL_FEATURES if self.n_features == "auto" else int(self.n_features or MAX_FEATURES)

    def _class_weights(self, examples: TrainingData) -> Tensor:
        wanted = self.class_weight or {}
        classes = examples.classes
        if wanted == "balanced":
            totals = examples.weights.new_zeros(len(classes))
            return 1 / totals.index_add_(0, examples.labels, examples.weights)
        named = {find_label(label, classes): weight for label, weight in wanted.items()}
        # As in scikit-learn, unless all classes are named.
        if None in named and len(named) <= len(classes):
            unknown = listed([label for label in wanted if find_label(label, classes) is None])
            raise ValueError(
                f"class_weight names {unknown}, but the classes are {listed(classes.tolist())}."
            )
        return examples.weights.new_tensor([named.get(k, 1.0) for k in range(len(classes))])


def _check_size_of_folds(folds: Folds, shape: tuple[int, ...], n_features: int) -> None:
    """Refuse folds too many for memory. The limits allow for the model and one validation fold."""
    augmentations, samples, columns = shape
    rows = folds.n_folds * augmentations * samples
    advice = "in all folds (raise validation_fraction)"
    check_limit(f"mapped values {advice}", rows * min(columns, n_features), 2 * MAX_VALUES)
    check_limit(f"pairs of a sample and a class {advice}", rows * folds.n_classes, 2 * MAX_PAIRS)


def _relative(weights: Tensor) -> Tensor:
    """The weights scaled so that the largest is 1, and kept above 0."""
    return (weights / weights.max().clamp(min=1e-30)).clamp(min=1e-12)
