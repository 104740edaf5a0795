"""The confidence of earlier versions' models, which each of them keeps."""

from dataclasses import fields
from typing import NoReturn

import torch
from torch import Tensor

from softmmp_torch.decisions import thresholds
from softmmp_torch.decisions.chain import Answer, Chain
from softmmp_torch.decisions.familiarity import DISTANCES, Familiarity
from softmmp_torch.decisions.held_out import HeldOut
from softmmp_torch.nn.ecoc_head import ECOCHead
from softmmp_torch.nn.soft_mmp import pseudo_probability
from softmmp_torch.nn.tiling import in_tiles
from softmmp_torch.states import Tensors


class ResemblanceChain(Chain):
    """Version 1's chain, with no familiarity. Its confidence is the network's resemblance."""

    NAME = "resemblance"

    def forward(self, features: Tensor) -> Answer:
        log_proba = self.log_proba(features)
        return self.answer(log_proba, self.measure(features, log_proba.argmax(1)))

    def log_proba(self, features: Tensor) -> Tensor:
        return self.decision(self.scores(features))

    def familiarity_of(self, features: Tensor) -> Tensor:
        raise ValueError("This model was saved without familiarity. Train it again to get one.")

    def for_drift(self, features: Tensor) -> Tensor:
        return features

    def measure(self, features: Tensor, classes: Tensor) -> Tensor:
        """The papers' own measures of how like its class a sample is, in [0, 1]."""
        z = self.map(features)
        head = getattr(self.network, "head", None)
        if isinstance(head, ECOCHead):
            return in_tiles(lambda part: head.assess(part)[1], z, head.biases.numel())
        return pseudo_probability(self.network(z).amax(1).double())

    def answer(self, log_proba: Tensor, measures: Tensor) -> Answer:
        return Answer(
            self.decision.label(log_proba), log_proba.exp(), measures, measures * torch.nan
        )

    def fit_scale(self, measures: Tensor, log_proba: Tensor, labels: Tensor) -> None:
        """Do nothing, as the resemblance has a scale of its own."""

    def is_unfamiliar(self, answer: Answer) -> Tensor:
        """Take a rejected sample for unfamiliar if its classes were not in doubt."""
        return answer.probabilities.amax(1) > 1 / 1.1

    def blame(self, features: Tensor, label: Tensor) -> Tensor:
        return torch.zeros_like(features)

    def reject_threshold(
        self, held_out: HeldOut, max_error: float, certainty: float | None
    ) -> float:
        if certainty is None:
            return thresholds.empirical(held_out, max_error)
        return thresholds.bound(held_out, max_error, certainty)

    def typical_features(self, count: int, generator: torch.Generator) -> Tensor:
        scaling = self.map.scaling
        return scaling.restore(0.2 * torch.randn(count, len(scaling.middles), generator=generator))


class FamiliarityOfVersion5(Familiarity):
    """Up to version 5, the distances from the span and the centre counted only past an onset."""

    span_onset: Tensor

    def largest(self, measures: Tensor) -> Tensor:
        standard = (measures[:, DISTANCES] - self.medians) / self.deviations
        from_class, from_prototype, from_span, from_centre = (standard[:, i] for i in range(4))
        distance = (from_class + from_prototype) / 2 + (-from_centre - 1.5).relu()
        largest = self._with_other_signs(distance, measures)
        return largest.maximum(torch.where(from_span > self.span_onset, from_span - 1.5, largest))


class FamiliarityOfVersion3(FamiliarityOfVersion5):
    """Version 3's familiarity, in which lying near the centre was an outlier score too."""

    centre_onset: Tensor

    def largest(self, measures: Tensor) -> Tensor:
        nearness = (self.medians[3] - measures[:, 3]) / self.deviations[3]
        of_centre = torch.where(nearness > self.centre_onset, nearness - 1, -torch.inf)
        return super().largest(measures).maximum(of_centre)


def restore_familiarity(state: Tensors) -> Familiarity:
    """Build the familiarity of this state dict, of whichever version."""
    kind = FamiliarityOfVersion5 if "span_onset" in state else Familiarity
    return (FamiliarityOfVersion3 if "centre_onset" in state else kind).from_state_dict(state)


class HeldOutOfVersion2(HeldOut):
    """Up to version 2, the record had the samples' confidences and mistakes, but no labels."""

    def __init__(self, state: Tensors) -> None:
        # With no low familiarity on record, drift expects a uniform one.
        vars(self).update({"familiarity": torch.ones_like(state["confidence"])} | state)

    def __getattr__(self, name: str) -> NoReturn:
        if name not in {field.name for field in fields(HeldOut)}:
            raise AttributeError(name)
        raise ValueError(
            "This model was saved without its held-out samples' labels. Give it some labelled rows "
            "with `softmmp calibrate` (in Python, `recalibrate`), or train it again."
        )

    __repr__ = object.__repr__


def restore_held_out(state: Tensors) -> HeldOut:
    """Build the held-out record of these tensors, of whichever version."""
    return HeldOut(**state) if "labels" in state else HeldOutOfVersion2(state)
