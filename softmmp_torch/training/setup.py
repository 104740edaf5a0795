"""All that a fit works out before its first round. It travels with every checkpoint.

On other hardware PCA and EM could end elsewhere, so a resumed fit reads their results back. It
also checks that it has the data and the settings that they were worked out for.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from softmmp_torch.data.inputs import TrainingData
from softmmp_torch.maps.base import FoldMaps, Map, MapData
from softmmp_torch.maps.registry import map_named
from softmmp_torch.states import decode_json, encode_json, flatten, group
from softmmp_torch.training.rounds import OTHER_DATA


@dataclass(frozen=True)
class Setup:
    seed: int
    chosen: FoldMaps
    start: dict[str, Tensor]
    """The network's own: the EM fit, or the first code."""

    def to_tensors(self, examples: TrainingData, settings: Mapping[str, str]) -> dict[str, Tensor]:
        tensors = flatten(self.start, "start") | flatten(self.chosen.cross_fitted, "cross_fitted")
        tensors |= flatten(_sketch(examples, self.chosen.maps[0]), "data")
        for fold, each in enumerate(self.chosen.maps):
            tensors |= each.state_dict(prefix=f"maps.{fold}.")
        return tensors | {
            "seed": torch.tensor(self.seed),
            "held_out_by": self.chosen.folds.held_out_by,
            "map": encode_json(self.chosen.maps[0].NAME),
            "settings": encode_json(settings),
        }

    @classmethod
    def restore(cls, checkpoint: Mapping[str, Tensor], examples: TrainingData, data: MapData) -> "Setup":
        device, kind = examples.features.device, map_named(decode_json(checkpoint["map"]))
        maps = [
            kind.from_state_dict(group(checkpoint, f"maps.{f}", device)) for f in range(data.folds.n_folds)
        ]
        if len(maps[0].scaling.middles) != examples.features.shape[2]:
            raise ValueError(OTHER_DATA)
        now = _sketch(examples, maps[0])
        for name, then in group(checkpoint, "data", device).items():
            if then.shape != now[name].shape or (then - now[name]).abs().max() > 0.01:
                raise ValueError(OTHER_DATA)
        cross_fitted = checkpoint["cross_fitted"].to(device) if "cross_fitted" in checkpoint else None
        chosen = FoldMaps(maps, data, cross_fitted)
        return cls(int(checkpoint["seed"]), chosen, group(checkpoint, "start", device))


def check_settings_kept(checkpoint: Mapping[str, Tensor], settings: Mapping[str, Any]) -> None:
    if "seed" not in checkpoint or not {"iteration", "map_step"} & checkpoint.keys():
        raise ValueError("resume must be the `checkpoint` that a fit gave to its callback.")
    then = decode_json(checkpoint["settings"]) if "settings" in checkpoint else {}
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
