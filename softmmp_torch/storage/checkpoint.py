"""A checkpoint: all that a fit has worked out so far, and the facts that it was worked out for.

Every resumed fit encodes its data again, and checks the facts. What else it skips depends on the stage:

written in       restored                          done again
the network map  that network and its optimizer    the folds, the other maps and the race
the rounds       the folds, maps, start and state  the last review
the teaching     the teacher, at its last round    the whole teaching
"""

import ast
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from softmmp_torch.data.folds import assign_folds
from softmmp_torch.data.inputs import TrainingData
from softmmp_torch.data.splits import RunReader
from softmmp_torch.devices import make_generator, seeded
from softmmp_torch.maps import map_named
from softmmp_torch.maps.base import FoldMaps, MapData
from softmmp_torch.maps.scaling import Scaling
from softmmp_torch.states import Tensors, decode_json, encode_json, flatten, group
from softmmp_torch.storage import migrations, old_runs
from softmmp_torch.storage.archive import FORMAT_VERSION, read_archive, write_archive

CHANGED = "changed after the checkpoint was written, so the fit cannot go on"
DATA_CHANGED, SETTING_CHANGED = f"The data {CHANGED}.", f"The settings {CHANGED}: {{}} was {{}}, and is {{}}."
SKETCH_TOLERANCE, ERROR_TOLERANCE = 0.01, 0.02
"""On the same data, a sketch and the training error are as they were, within these."""
TRAIN_ERROR = 2
"""The column of the training error in the rounds' history."""
NUMBERS = "seed", "secret", "first_version"
STAGES = {
    "network_map": ("learner", "moments", "map_step"),
    "setup": ("held_out_by", "map", "maps", "cross_fitted", "made_up", "start", "distillation"),
    "streamed": ("streamed",),
    "rounds": ("state", "kept", "iteration", "history", "spent"),
}
"""How the names of each stage's tensors begin."""


@dataclass(frozen=True)
class Setup:
    """What a fit works out before its first round.

    On other hardware PCA and EM could end elsewhere, so a resumed fit reads their results back.
    """

    chosen: FoldMaps
    start: Tensors
    """The network's own start: the EM fit, or the first code."""
    distillation: dict[str, Any] | None = None
    """For a student, the record of its teaching so far."""

    @property
    def is_of_student(self) -> bool:
        return self.distillation is not None


@dataclass(frozen=True)
class Checkpoint:
    """A new fit begins with an empty one. Each stage's tensors are empty until the fit has come so far."""

    seed: int
    facts: dict[str, str] = field(default_factory=dict)
    """What must not change before a resume, by name: the settings, and a run's digest of its "data"."""
    sketches: Tensors = field(default_factory=dict)
    """A few numbers for each sample that change with it. Unlike a digest, they survive rounding."""
    network_map: Tensors = field(default_factory=dict)
    """The network map and its optimizer, while that trains."""
    setup: Tensors = field(default_factory=dict)
    streamed: Tensors = field(default_factory=dict)
    """The Bloom filter of the rows that the network map read from a stream."""
    rounds: Tensors = field(default_factory=dict)
    secret: int = 0
    """The seed of the noise that hides the training rows, once the fit has seen its data."""
    first_version: int = FORMAT_VERSION
    """The format in which the fit began. Its data must still be read and encoded as it was then."""

    @classmethod
    def of(cls, saved: "Mapping[str, Tensor] | Checkpoint") -> "Checkpoint":
        """Read what a callback was given, by this release or an earlier one. It has no header to name its
        version, so the migrations go by its tensors' names."""
        if isinstance(saved, Checkpoint):
            return saved
        if "seed" not in saved or not {"iteration", "map_step"} & saved.keys():
            raise ValueError("resume must be the `checkpoint` that a fit gave to its callback.")
        tensors = migrations.upgrade_checkpoint(saved)
        stages: dict[str, Any] = {
            stage: {name: tensor for name, tensor in tensors.items() if name.partition(".")[0] in names}
            for stage, names in STAGES.items()
        }
        numbers: dict[str, Any] = {name: int(tensors[name]) for name in NUMBERS}
        return cls(
            facts=decode_json(tensors["settings"]), sketches=group(tensors, "data"), **stages, **numbers
        )

    def to_tensors(self) -> Tensors:
        identity = {name: torch.tensor(getattr(self, name)) for name in NUMBERS}
        identity |= {"settings": encode_json(self.facts)} | flatten(self.sketches, "data")
        return identity | self.network_map | self.setup | self.streamed | self.rounds

    @property
    def map_step(self) -> int | None:
        return int(self.network_map["map_step"]) if self.network_map else None

    @property
    def iteration(self) -> int | None:
        return int(self.rounds["iteration"]) if self.rounds else None

    def check_and_record(self, facts: dict[str, str] | None = None, sketches: Tensors | None = None) -> Self:
        """Refuse facts and sketches that differ from those of the same name, and return a copy with them all.

        One that is not recorded yet passes: the fit is new, or an earlier version did not keep it.
        """
        for name, now in sorted((facts or {}).items()):
            if _as_value(then := self.facts.get(name, now)) != _as_value(now):
                raise ValueError(DATA_CHANGED if name == "data" else SETTING_CHANGED.format(name, then, now))
        for name, sketch in (sketches or {}).items():
            before = self.sketches.get(name, sketch).to(sketch.device)
            if before.shape != sketch.shape or (before - sketch).abs().max() > SKETCH_TOLERANCE:
                raise ValueError(DATA_CHANGED)
        return replace(self, facts=self.facts | (facts or {}), sketches=self.sketches | (sketches or {}))

    @property
    def reader(self) -> RunReader:
        """What reads, splits and encodes data as the format version did in which this fit began."""
        return old_runs.READERS.get(self.first_version, RunReader)()

    def folds(self, examples: TrainingData, fraction: float) -> Tensor:
        """The fold that holds each sample out: as it was saved, or else newly drawn."""
        labels, generator = examples.labels, seeded(self.seed, "folds")
        if not self.setup:
            return assign_folds(labels, fraction, generator, examples.units, examples.series)
        if "held_out_by" not in self.setup:
            return old_runs.folds_of_version_1(labels, fraction, generator)
        return self.setup["held_out_by"].to(labels.device)

    def check_features(self, data: MapData) -> Self:
        """Until there is a set-up to hold them to: refuse other features than the network map began on."""
        if self.setup:
            return self
        scaling, centres = data.scalings[0], self.network_map.get("learner.network.centres")
        if centres is not None and centres.shape[-1] != scaling.n_outputs:  # Version 3 kept no sketch.
            raise ValueError(DATA_CHANGED)
        return self.check_and_record(sketches={"scaled": data.cached(_sketch, scaling)})

    def restore(self, data: MapData) -> Setup | None:
        """The saved set-up, if there is one, on the device of `data`."""
        if not self.setup:
            return None
        device, kind = data.features.device, map_named(decode_json(self.setup["map"]))
        states = [group(self.setup, f"maps.{fold}", device) for fold in range(data.folds.n_folds)]
        maps = [kind.from_state_dict(state or states[0]) for state in states]  # Version 1's folds shared one.
        if len(maps[0].scaling.middles) != data.features.shape[2]:
            raise ValueError(DATA_CHANGED)
        extras = {key: self.setup[key].to(device) for key in self.setup.keys() & {"cross_fitted", "made_up"}}
        record = decode_json(self.setup.get("distillation", encode_json(None)))
        chosen = old_runs.without_rows(FoldMaps(maps, data, **extras))
        return Setup(chosen, group(self.setup, "start", device), record)

    def with_setup(self, setup: Setup) -> Self:
        """A copy with the set-up. Refuses features other than those that a saved one was worked out for."""
        chosen, first = setup.chosen, setup.chosen.maps[0]
        tensors = flatten(setup.start, "start") | flatten(chosen.cross_fitted, "cross_fitted")
        tensors |= flatten(chosen.made_up, "made_up") | {"distillation": encode_json(setup.distillation)}
        tensors |= {"held_out_by": chosen.folds.held_out_by, "map": encode_json(first.NAME)}
        for fold, each in enumerate(chosen.maps):
            tensors |= each.state_dict(prefix=f"maps.{fold}.")
        sketches = {"features": chosen.data.cached(_sketch, first.scaling)}
        return replace(self.check_and_record(sketches=sketches), network_map={}, setup=tensors)

    def with_rounds(self, rounds: Tensors) -> Self:
        """A copy with these rounds. A resumed fit repeats its last review, which must find the same error."""
        if self.iteration == int(rounds["iteration"]):
            then, now = (each["history"][-1, TRAIN_ERROR] for each in (self.rounds, rounds))
            if abs(then - now) > ERROR_TOLERANCE:
                raise ValueError(DATA_CHANGED)
        return replace(self, rounds=rounds)


def _sketch(data: MapData, scaling: Scaling) -> Tensor:
    """`[samples]`: a random projection of the scaled features."""
    mixture = torch.randn(scaling.n_outputs, generator=make_generator(0)).to(data.features.device)
    projections = [scaling.in_blocks(data.features[0, rows]) @ mixture for rows in data.blocks()]
    return torch.cat(projections) * (10 / len(mixture) ** 0.5)


def _as_value(fact: str) -> Any:
    """So that 1 is 1.0, and the order of a dict does not count."""
    try:
        return ast.literal_eval(fact)
    except (ValueError, SyntaxError):
        return fact


def read_checkpoint(path: Path) -> tuple[Checkpoint, float]:
    """A run's checkpoint, and the seconds that its fit had taken."""
    header, tensors, version = read_archive(path, "checkpoint")
    checkpoint = Checkpoint.of(tensors)
    facts = checkpoint.facts | migrations.header_facts(header, version)
    return replace(checkpoint, facts=facts), header["seconds"]


def write_checkpoint(path: Path, tensors: Tensors, seconds: float) -> None:
    write_archive(path, "checkpoint", {"seconds": seconds}, tensors)
