"""A fitted model, from the encoder's features to the answer, as one module.

features -> map -> network -> scores -> decision -> label, probabilities, confidence
    |                                      ^
    +-------- geometry -> familiarity -----+
"""

import abc
import copy
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from softmmp_torch.decisions import thresholds
from softmmp_torch.decisions.decision import Decision, p_value
from softmmp_torch.decisions.familiarity import Familiarity, Geometry, Imputation, fit_familiarity
from softmmp_torch.decisions.held_out import HeldOut
from softmmp_torch.features.encoder import Role
from softmmp_torch.features.sparse import SparseFeatures, to_sparse
from softmmp_torch.maps.base import Map
from softmmp_torch.states import cached

WIDE_FEATURES = 128
"""In fewer features than this, an outlier is as often a plain case of its class as out of
distribution."""
UNFAMILIAR_LEVEL = 0.05
"""An input is called unfamiliar only if fewer ordinary ones than this share look stranger."""
MIN_SPARSE_ROWS = 32
"""Fewer rows are mapped sooner than they are made sparse."""
REASONS = "", "ambiguous", "unfamiliar"
"""Why a sample is rejected, by the numbers that `Chain.judge` gives."""


class Network(nn.Module, abc.ABC):
    """Scores the classes, from the map's features `[samples, features]`."""

    n_classes: int

    @abc.abstractmethod
    def forward(self, z: Tensor) -> Tensor:
        """`[samples, classes]`. The highest score wins."""

    @abc.abstractmethod
    def multiply_adds(self) -> int:
        """The work of one prediction."""

    def settings(self) -> dict[str, Any]:
        """What it takes besides the state dict to build this network again."""
        return {}


class Answer(NamedTuple):
    label: Tensor
    """The class's number."""
    probabilities: Tensor
    confidence: Tensor
    familiarity: Tensor


@dataclass(frozen=True)
class RejectRule:
    """The thresholds that a guarantee has been turned into."""

    threshold: float = 0.0
    """The least confidence that is accepted."""
    by_class: Tensor | None = None
    """For prediction sets, the least confidence at which each class stays in."""
    lowest: float = 0.0
    """With sets, an unfamiliar sample below this confidence is not left with one class."""


class Chain(nn.Module):
    """A fitted model after its encoder. Calling it on features gives an `Answer`.

    It can score once it is built. For the rest it must be given a `geometry`, and a `familiarity`,
    which `fit_scale` fits on held-out samples.
    """

    NAME: ClassVar[str] = "familiarity"
    """The chain's name in model files. It says where the confidence comes from."""

    geometry: Geometry
    familiarity: Familiarity

    def __init__(self, map: Map, network: Network, decision: Decision) -> None:
        super().__init__()
        self.map = map
        self.network = network
        self.decision = decision

    def scores(self, features: Tensor) -> Tensor:
        return self.network(self.map(self._for_map(features)))

    def _for_map(self, features: Tensor) -> Tensor | SparseFeatures:
        """A batch with n-grams as `SparseFeatures`, if the map takes those."""
        if not (self.map.TAKES_SPARSE and self.geometry.has_n_grams):
            return features
        if len(features) < MIN_SPARSE_ROWS:
            return features
        others = (self.geometry.roles != Role.N_GRAM).nonzero()[:, 0].cpu().numpy()
        return SparseFeatures(to_sparse(features), features.device, others)

    def forward(self, features: Tensor) -> Answer:
        imputation = self.geometry.imputation(features)
        log_proba = self._mean_log_proba(features, imputation)
        return self.answer(log_proba, self.geometry(features, log_proba.argmax(1), imputation))

    def familiarity_of(self, features: Tensor) -> Tensor:
        return self(features).familiarity

    def log_proba(self, features: Tensor) -> Tensor:
        """The log of `predict_proba`."""
        return self._mean_log_proba(features, self.geometry.imputation(features))

    def _mean_log_proba(self, features: Tensor, imputation: Imputation | None) -> Tensor:
        """A sample with missing values gets the mean over its draws. So a missing value costs
        confidence only as far as the label depends on it."""
        if imputation is None:
            return self.decision(self.scores(features))
        rows, draws = imputation
        draws = draws.where(self.geometry.unmarked, features[rows, None])
        samples = features.shape[0]
        log_proba = self.decision(self.scores(torch.cat([features, draws.flatten(0, 1)])))
        means = log_proba[samples:].unflatten(0, draws.shape[:2]).logsumexp(1).log_softmax(1)
        return log_proba[:samples].index_put((rows,), means)

    def for_drift(self, features: Tensor) -> Tensor:
        """Zero the features that the drift test ignores, such as the season."""
        return features.masked_fill(self.geometry.ignored.to(features.device), 0)

    def measure(self, features: Tensor, classes: Tensor) -> Tensor:
        """What the confidence rests on besides the probabilities, given the most probable
        classes."""
        return self.geometry(features, classes)

    def answer(self, log_proba: Tensor, measures: Tensor) -> Answer:
        outlier_score = self.familiarity(measures).double()
        label = self.decision.label(log_proba)
        sure = self.decision.confidence(self.decision.odds_against(log_proba, label), outlier_score)
        return Answer(label, log_proba.exp(), sure, p_value(outlier_score))

    def fit_scale(self, measures: Tensor, log_proba: Tensor, labels: Tensor) -> None:
        """Make these held-out samples the standard of what is ordinary."""
        self.familiarity = fit_familiarity(measures, self.geometry.only_text)
        if len(self.geometry.axes) > WIDE_FEATURES:
            outlier_score = self.familiarity(measures).double()
            self.decision = self.decision.with_doubling_score(log_proba, outlier_score, labels)

    def confidences(self, answer: Answer) -> Tensor:
        """`[samples, classes]`: the confidence, shared out in proportion to the real
        probabilities."""
        real = answer.probabilities.double() / self.decision.log_class_weights.exp()
        return real / real.gather(1, answer.label[:, None]) * answer.confidence[:, None]

    def is_unfamiliar(self, answer: Answer) -> Tensor:
        """Whether the outlier score, more than the other classes, is what lowers each
        confidence."""
        odds = self.decision.odds_against(answer.probabilities.log(), answer.label)
        return (answer.familiarity < UNFAMILIAR_LEVEL) & (1 / answer.confidence - 1 > 2 * odds)

    def judge(self, answer: Answer, rule: RejectRule) -> tuple[Tensor, Tensor | None]:
        """Each sample's reason: 0 if accepted, 1 if ambiguous, 2 if unfamiliar. And its set, or
        None."""
        rejected = answer.confidence < rule.threshold
        sets = None
        unfamiliar = (answer.confidence < max(rule.threshold, rule.lowest)) & self.is_unfamiliar(
            answer
        )
        if rule.by_class is not None:
            confidences = self.confidences(answer)
            sets = thresholds.prediction_sets(confidences, answer.label, rule.by_class, unfamiliar)
            rejected = rejected | (sets.sum(1) != 1)
        return rejected.long() + unfamiliar.long(), sets

    def blame(self, features: Tensor, label: Tensor) -> Tensor:
        """`[samples, features]`: how much each makes its sample unfamiliar."""
        blame = self.geometry.blame(features, label)
        measures = self.measure(features, label)
        # The distances' shares add up to 1. A text's unknown n-grams outweigh them from three
        # deviations on.
        of_texts = self.familiarity.novelty_scores(
            measures
        ).relu() / 3 + 2 * self.familiarity.is_gibberish(measures)
        blame[:, self.geometry.novelties] += of_texts.to(blame)
        return blame

    def reject_threshold(
        self, held_out: HeldOut, max_error: float, certainty: float | None
    ) -> float:
        if certainty is None:
            threshold = thresholds.estimate(held_out, max_error)
        else:
            threshold = thresholds.bound(held_out, max_error, certainty)
        return max(threshold, thresholds.lowest_threshold(held_out, self.network.n_classes))

    def typical_features(self, count: int, generator: torch.Generator) -> Tensor:
        """Features near and between the prototypes, where no answer is 0 or 1 for certain."""
        prototypes = self.geometry.prototypes
        first, second = prototypes[torch.randint(len(prototypes), (2, count), generator=generator)]
        between = first.lerp(second, torch.linspace(0, 0.5, count)[:, None])
        return self.geometry.scaling.restore(between @ self.geometry.axes.T + self.geometry.centre)

    def placed_like(self, features: Tensor) -> "Chain":
        """This chain on the device and in the precision of `features`. A copy lasts till a weight
        changes."""
        if (features.device.type, features.dtype) == ("cpu", torch.float32):
            return self

        def moved() -> Chain:
            chain = copy.deepcopy(self).to(features.device)
            return chain.double() if features.dtype == torch.float64 else chain

        return cached(
            self, [*self.parameters(), *self.buffers()], (features.device, features.dtype), moved
        )
