"""All that a fit works out before its first round. It travels with every checkpoint.

On other hardware PCA and EM could end elsewhere, so a resumed fit reads their results back. It
also checks that it has the data and the settings that they were worked out for.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from softmmp_torch.maps.base import Map
from softmmp_torch.states import flatten, group
from softmmp_torch.training.candidates import KINDS, Candidate
from softmmp_torch.training.folds import Folds
from softmmp_torch.training.inputs import TrainingData

OTHER_DATA = "The data changed after the checkpoint was written, so the fit cannot go on."


@dataclass(frozen=True)
class Setup:
    seed: int
    chosen: Candidate
    start: dict[str, Tensor]
    """The network's own: the EM fit, or the first code."""

    def to_tensors(self, examples: TrainingData, settings: Mapping[str, str]) -> dict[str, Tensor]:
        tensors = flatten(self.start, "start") | flatten(self.chosen.evidence, "evidence")
        tensors |= flatten(_sketch(examples, self.chosen.maps[0]), "data")
        for fold, each in enumerate(self.chosen.maps):
            tensors |= each.state_dict(prefix=f"maps.{fold}.")
        return tensors | {
            "seed": torch.tensor(self.seed),
            "held_out_by": self.chosen.split.held_out_by,
            "map_kind": torch.tensor(KINDS.index(self.chosen.kind)),
            "settings": torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8),
        }

    @classmethod
    def restore(cls, checkpoint: Mapping[str, Tensor], examples: TrainingData, weights: Tensor) -> "Setup":
        device = examples.features.device
        folds = Folds(examples.labels, weights, checkpoint["held_out_by"].to(device))
        maps = [Map.restore(group(checkpoint, f"maps.{fold}")).to(device) for fold in range(folds.n_folds)]
        if len(maps[0].scaling.middles) != examples.features.shape[2]:
            raise ValueError(OTHER_DATA)
        now = _sketch(examples, maps[0])
        for name, then in group(checkpoint, "data", device).items():
            if then.shape != now[name].shape or (then - now[name]).abs().max() > 0.01:
                raise ValueError(OTHER_DATA)
        evidence = checkpoint["evidence"].to(device) if "evidence" in checkpoint else None
        chosen = Candidate(KINDS[int(checkpoint["map_kind"])], maps, evidence, examples.features, folds)
        return cls(int(checkpoint["seed"]), chosen, group(checkpoint, "start", device))


def check_settings_kept(checkpoint: Mapping[str, Tensor], settings: Mapping[str, Any]) -> None:
    if not {"seed", "iteration", "history"} <= checkpoint.keys():
        raise ValueError("resume must be the `checkpoint` that a fit gave to its callback.")
    then = json.loads(bytes(checkpoint["settings"].tolist())) if "settings" in checkpoint else {}
    for name in sorted(then.keys() & settings.keys()):
        if then[name] != settings[name]:
            raise ValueError(
                f"The settings changed after the checkpoint was written, so the fit cannot go on: "
                f"{name} was {then[name]}, and is {settings[name]}."
            )


def _sketch(examples: TrainingData, first: Map) -> dict[str, Tensor]:
    """A few numbers for each sample that change with it. Unlike a digest, they survive rounding."""
    scaled = first.scaling.in_blocks(examples.features[0])
    mixture = torch.randn(scaled.shape[1], generator=torch.Generator().manual_seed(0)).to(scaled)
    return {
        "features": scaled @ mixture * (10 / len(mixture) ** 0.5),
        "labels": examples.labels,
        "weights": examples.weights.log(),
        "units": examples.units.bincount()[examples.units],
    }
