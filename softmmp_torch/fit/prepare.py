"""The first stage: from the user's inputs to features, folds and weights."""

import logging
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from softmmp_torch import distributed
from softmmp_torch.checks import MAX_FEATURES, MAX_PAIRS, MAX_VALUES, check_limit, listed, warn
from softmmp_torch.data.folds import Folds, assign_folds
from softmmp_torch.data.inputs import Decided, Inputs, TrainingData, fit_encoder, read_examples
from softmmp_torch.data.perturbation import hide_lone_subjects, secret_seed
from softmmp_torch.data.streaming import Stream
from softmmp_torch.decisions.decision import Decision
from softmmp_torch.decisions.metrics import apply_metric, cost_matrix
from softmmp_torch.devices import seeded
from softmmp_torch.distillation.sizes import TARGET_ENCODING_SHARE
from softmmp_torch.distillation.teaching import Teaching
from softmmp_torch.features import choose_encoder
from softmmp_torch.features.encoder import Encoder
from softmmp_torch.maps.base import MapData
from softmmp_torch.maps.recipes import KernelRecipe, NetworkRecipe
from softmmp_torch.readers.labels import find_label
from softmmp_torch.training.search import Rule

USUAL_FEATURES = 100
VALIDATING_A_SERIES = (
    "%s, so validation holds out whole blocks of rows. Groups (--groups) would overrule that."
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    """The settings that both classifiers have. `Classifier` describes those that users set."""

    device: torch.device
    features: Any
    n_distortions: int
    validation_fraction: float
    class_weight: Any
    metric: Any
    costs: Any
    map: str
    scaling: str
    n_features: int | str | None
    max_parameters: int | None
    rule: Rule = field(default_factory=Rule)
    networks: NetworkRecipe = field(default_factory=NetworkRecipe)
    kernel_ridge: KernelRecipe = field(default_factory=KernelRecipe)
    teaching: Teaching = field(default_factory=Teaching)


@dataclass(frozen=True)
class Prepared:
    """The samples, ready for every later stage."""

    settings: Settings
    seed: int
    encoder: Encoder
    examples: TrainingData
    data: MapData
    """The examples in their folds, as the maps are fitted on them."""
    decision: Decision
    """It has the class weights and the costs, and is not yet calibrated."""


def prepare(
    inputs: Inputs, settings: Settings, decided: Decided, stream: Stream | None = None
) -> Prepared:
    """Encode the samples and deal them into folds. Whatever is `decided` is taken as it is."""
    seed = decided.seed
    encoder = decided.encoder or fit_encoder(choose_encoder(settings.features, inputs.X), inputs)
    generator = seeded(seed, "distortions")
    examples = read_examples(
        encoder, inputs, settings.n_distortions, generator, settings.device, decided.relations
    )
    _check_metric(settings.metric, examples)
    secret = decided.secret or distributed.broadcast(secret_seed(examples))
    examples = hide_lone_subjects(examples, secret)

    class_weights = _class_weights(settings.class_weight, examples)
    folds = _make_folds(examples, class_weights, settings, decided)
    if stream:
        stream.attach(encoder, examples, class_weights)
    is_shared_by_default = settings.scaling == "auto" and encoder.shared_units
    data = MapData(
        examples.features,
        folds,
        examples.duplicates,
        examples.units,
        roles=examples.roles,
        n_features=most_features(settings.n_features),
        shared_units=settings.scaling == "shared" or is_shared_by_default,
        generator=seeded(seed, "maps"),
        subjects=examples.subjects,
        secret=secret,
        networks=settings.networks,
        kernel=settings.kernel_ridge,
        stream=stream,
    )
    if settings.n_features != "auto":
        data = replace(data, n_class_features=most_features(settings.n_features))
    if settings.max_parameters:
        data = replace(data, max_target_values=int(TARGET_ENCODING_SHARE * settings.max_parameters))
    decision = _first_decision(class_weights, settings.costs, examples)
    return Prepared(settings, seed, encoder, examples, data, decision)


def most_features(n_features: int | str | None) -> int:
    """Turn the setting `n_features` into the most features that a map may give."""
    return USUAL_FEATURES if n_features == "auto" else int(n_features or MAX_FEATURES)


def _check_metric(metric: Any, examples: TrainingData) -> None:
    """Find out before the training if the metric does not suit the classes."""
    classes = examples.classes
    if callable(metric):
        apply_metric(metric, examples.weights.new_ones(2, len(classes), len(classes)))
    if metric == "quadratic_kappa" and classes.dtype.kind in "OU":
        warn(f"quadratic_kappa takes the grades in this order: {listed(classes.tolist())}.")


def _class_weights(class_weight: Any, examples: TrainingData) -> Tensor:
    wanted = class_weight or {}
    classes = examples.classes
    if wanted == "balanced":
        return (1 / examples.class_sizes).to(examples.weights)
    named = {find_label(label, classes): weight for label, weight in wanted.items()}
    # As in scikit-learn, unless all classes are named.
    if None in named and len(named) <= len(classes):
        unknown = listed([label for label in wanted if find_label(label, classes) is None])
        raise ValueError(
            f"class_weight names {unknown}, but the classes are {listed(classes.tolist())}."
        )
    return examples.weights.new_tensor([named.get(k, 1.0) for k in range(len(classes))])


def _make_folds(
    examples: TrainingData, class_weights: Tensor, settings: Settings, decided: Decided
) -> Folds:
    labels = examples.labels
    held_out_by = decided.held_out_by
    if held_out_by is None:
        generator = seeded(decided.seed, "folds")
        fraction = settings.validation_fraction
        held_out_by = assign_folds(labels, fraction, generator, examples.units, examples.blocks)
    weights = _relative(examples.weights * class_weights[labels])
    folds = Folds(labels, weights, held_out_by.to(labels.device))
    if examples.series and folds.n_folds > 1:
        log.info(VALIDATING_A_SERIES, examples.series)
    _check_size_of_folds(folds, examples.features.shape, most_features(settings.n_features))
    return folds


def _check_size_of_folds(folds: Folds, shape: tuple[int, ...], n_features: int) -> None:
    """Refuse folds too many for memory. The limits allow for the model and one validation fold."""
    augmentations, samples, columns = shape
    rows = folds.n_folds * augmentations * samples
    advice = "in all folds (raise validation_fraction)"
    check_limit(f"mapped values {advice}", rows * min(columns, n_features), 2 * MAX_VALUES)
    check_limit(f"pairs of a sample and a class {advice}", rows * folds.n_classes, 2 * MAX_PAIRS)


def _first_decision(class_weights: Tensor, costs: Any, examples: TrainingData) -> Decision:
    log_weights = _relative(class_weights.cpu()).log()
    decision = Decision.neutral(len(examples.classes)).replace(log_class_weights=log_weights)
    if costs is None:
        return decision
    return decision.replace(costs=cost_matrix(costs, examples.classes))


def _relative(weights: Tensor) -> Tensor:
    """Scale the weights so that the largest is 1, and keep them above 0."""
    return (weights / weights.max().clamp(min=1e-30)).clamp(min=1e-12)
