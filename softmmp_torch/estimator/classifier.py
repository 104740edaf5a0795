"""The scikit-learn estimator that both classifiers are: its settings, and its `fit`."""

import logging
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields, replace
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils import Tags
from torch import Tensor

from softmmp_torch.checks import (
    MAX_FEATURES,
    check_choice,
    check_number,
    warn,
)
from softmmp_torch.data.inputs import (
    Decided,
    Inputs,
    draw_seed,
)
from softmmp_torch.data.streaming import Stream
from softmmp_torch.decisions.metrics import METRICS, check_costs
from softmmp_torch.devices import default_torch_state, resolve_device
from softmmp_torch.estimator.predictor import Predictor
from softmmp_torch.features import check_encoder
from softmmp_torch.fit.calibrate import Fitted
from softmmp_torch.fit.family import Family, Pace
from softmmp_torch.fit.pipeline import Pipeline
from softmmp_torch.fit.prepare import Settings, most_features, prepare
from softmmp_torch.fit.select import select
from softmmp_torch.maps import MAPS
from softmmp_torch.optim.base import Optimizer
from softmmp_torch.optim.choice import OPTIMIZERS, describe, make_optimizer
from softmmp_torch.progress import Callback
from softmmp_torch.states import count_numbers
from softmmp_torch.storage.checkpoint import Checkpoint
from softmmp_torch.storage.folders import BUDGETS
from softmmp_torch.training.rounds import Budget, Schedule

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
SHARED_SETTINGS = [field.name for field in fields(Settings) if field.default_factory is MISSING]
NO_PATIENCE = (
    "patience has no effect with keep=last or without validation, so the fit uses its whole budget."
)

log = logging.getLogger(__name__)


@dataclass(kw_only=True, eq=False, repr=False)
class Classifier(Predictor):
    """Input handling, validation, calibration, rejection and saving, for any `Network`.

    `X` is a table (a DataFrame, an array, a sparse matrix or a tensor), with categories and missing
    values as they come; or grey images (a 3-D array, or a sequence of 2-D ones). A model fitted on
    images takes images or their gradient features. A torch `Dataset` of either will do too, with
    its own labels. Settings take effect in the next `fit`, `device` at once.

    Args:
        max_evaluations: The most losses and gradients that the optimizer may ask for, in each of
            its problems. A problem is one class's mixture, or one bit's network.
        max_seconds: The most time for the rounds, their validation steps included. With either of
            these budgets, `max_iter` has no default.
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
        map: The feature transform before the head: a kernel's "evidence" for each class; small
            "network"s' probabilities; those two "combined"; "plain" PCA; "pooled", which whitens
            it; PCA "mixed" with the evidence; or "auto" for what validates best.
        max_parameters: The most numbers in `chain_.state_dict()`. The usual model then teaches a
            small one, and only that is kept.
        scaling: "columns" scales each column by its own range, "shared" all by the widest.
            "auto" is "shared" for images and "columns" for tables.
        n_features: The most features that the map keeps; None for all. "auto" is 100, or for the
            combined and network maps one for each of up to 256 classes.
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
        history_: The objective and the errors at each validation step.
        spent_: The evaluations and the seconds up to each validation step. A model file does not
            keep them.
        held_out_: A DataFrame of the held-out samples' predictions, by their position in `X`.
        metric_history_: The validation metric after each generation of its search.
        validation_: What the held-out samples showed, or None without any.
    """

    KIND: ClassVar[str]
    """The name of the model in configs and model files."""
    FAMILY: ClassVar[type[Family]]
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
        self.check_settings()
        self._tell_of_idle_patience()
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)  # No previous fit may answer, even if this one fails.
        checkpoint = (
            Checkpoint(draw_seed(self.random_state)) if resume is None else Checkpoint.of(resume)
        )
        checkpoint.check_facts(self.fixed_settings())
        pipeline = self.pipeline(checkpoint, callback, map_callback)
        fitted = pipeline.run(Inputs.read(X, y, sample_weight, groups), stream)
        self.__dict__.update(_attributes(fitted, self.family()))
        return self

    def pipeline(
        self, checkpoint: Checkpoint, callback: Callback | None, map_callback: Callback | None
    ) -> Pipeline:
        """Return the stages of one fit."""
        stages = self.fit_settings(), self.family(), self.schedule()
        return Pipeline(*stages, checkpoint, callback, map_callback)

    @default_torch_state()
    def make_trainer(self, X: Any, y: Any, sample_weight: Any = None) -> Any:
        """Return the `Trainer` that `fit` would drive, for benchmarks that take rounds by hand."""
        self.check_settings()
        seed = draw_seed(self.random_state)
        prepared = prepare(Inputs.read(X, y, sample_weight), self.fit_settings(), Decided(seed))
        selected = select(prepared, self.family())
        return self.family().trainer(selected.maps.folds, selected.start, seed)

    def fit_settings(self) -> Settings:
        """Return the settings that do not depend on the family of models."""
        own = {name: getattr(self, name) for name in SHARED_SETTINGS}
        return replace(Settings(**own), device=resolve_device(self.device))

    def family(self) -> Family:
        """Return this kind of model with its own settings."""
        return self.FAMILY.of(self.get_params(deep=False) | {"optimizer": self.make_optimizer()})

    def schedule(self) -> Schedule:
        """Return when the training is validated, and when it ends."""
        pace = self.pace()
        budget = Budget(pace.max_iter, self.max_evaluations, self.max_seconds)
        return Schedule(budget, pace.check_every, pace.patience, self.keep == "best")

    def make_optimizer(self) -> Optimizer:
        return make_optimizer(self.optimizer, **self.options_of_optimizer())

    def options_of_optimizer(self) -> dict[str, Any]:
        """Return `optimizer_options`, laid over this model's defaults."""
        usual = (
            self.OPTIMIZER_DEFAULTS.get(self.optimizer, {})
            if isinstance(self.optimizer, str)
            else {}
        )
        return usual | dict(self.optimizer_options or {})

    def iterations(self) -> int | None:
        """`max_iter`; or where there is no other budget, its default for this model and
        optimizer."""
        if (self.max_iter, self.max_evaluations, self.max_seconds) != (None, None, None):
            return self.max_iter
        return self.family().usual_pace().max_iter

    def pace(self) -> Pace:
        """`iterations`, `check_every` and `patience`, with a number in the place of "auto"."""
        usual = self.family().usual_pace()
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
            "n_features": self.n_features and most_features(self.n_features),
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

    def _tell_of_idle_patience(self) -> None:
        if self.patience is not None and (self.keep == "last" or not self.validation_fraction):
            is_usual = self.pace().patience == self.family().usual_pace().patience
            tell = log.info if is_usual else warn
            tell(NO_PATIENCE)


def _attributes(fitted: Fitted, family: Family) -> dict[str, Any]:
    """Name the results of a fit as the estimator's fitted attributes."""
    encoder = fitted.prepared.encoder
    examples = fitted.prepared.examples
    trained = fitted.trained
    selected = trained.selected
    folds = selected.maps.folds
    attributes = family.attributes(folds, selected.start)
    attributes["structure_"]["map"] = fitted.chain.map.NAME
    distillation = selected.distillation
    if distillation is not None:
        attributes["structure_"]["n_features"] = folds.x.shape[-1]
        distillation = distillation | {"parameters": count_numbers(fitted.chain)}
    layout = encoder.layout_
    return attributes | {
        "encoder_": encoder,
        "classes_": examples.classes,
        "n_features_in_": len(layout.positions) if layout else examples.features.shape[2],
        "chain_": fitted.chain,
        "distillation_": distillation,
        "history_": trained.history,
        "spent_": trained.spent,
        "n_iter_": trained.n_iter,
        "best_iteration_": trained.best_iteration,
        "validation_": fitted.held_out,
        "metric_history_": fitted.metric_history,
        "drift_reference_": fitted.drift_reference,
        "seen_rows_": fitted.seen_rows,
    }
