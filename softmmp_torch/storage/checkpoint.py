"""A checkpoint: all that a fit has decided so far, and the facts that it was decided for.

A fit is a run of stages. Each asks the checkpoint to `restore_…` its result. If there is none, the
stage does its work, and has the checkpoint `record_…` the result.

| Stage                | Holds                                                      |
| -------------------- | ---------------------------------------------------------- |
| A run's test split   | Which samples are left out                                 |
| The encoder          | A table's columns. Other encoders decide nothing           |
| The folds            | Which fold holds each sample out                           |
| The network map      | That network and its optimizer, until there is a set-up    |
| The set-up           | The maps and the networks' start                           |
| The rounds           | The optimizer's state, the kept iterate and the history    |

A student's teaching is not recorded, and is done again from its teacher's last round.
The data is checked by sketches, which unlike a digest survive the rounding of another device.
"""

import ast
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from softmmp_torch.data.rules import DataRules
from softmmp_torch.data.splits import Split
from softmmp_torch.devices import make_generator, seeded
from softmmp_torch.features.encoder import Encoder
from softmmp_torch.features.sparse import select
from softmmp_torch.features.tables.encoder import TableEncoder
from softmmp_torch.maps import map_named
from softmmp_torch.maps.base import FoldMaps, MapData
from softmmp_torch.maps.scaling import Scaling
from softmmp_torch.progress import Callback, Progress
from softmmp_torch.states import Tensors, decode_json, encode_json, flatten, group, unflatten
from softmmp_torch.storage import migrations, old_runs
from softmmp_torch.storage.archive import (
    FORMAT_VERSION,
    read_archive,
    with_tensors,
    without_tensors,
    write_archive,
)

CHANGED = "changed after the checkpoint was written, so the fit cannot go on"
DATA_CHANGED = f"The data {CHANGED}."
SKETCH_TOLERANCE = 0.01
"""On the same data, a sketch differs from the recorded one by no more than this."""
NUMBERS = "seed", "secret", "first_version"
STAGES = {
    "split": ("split",),
    "encoder": ("encoder",),
    "folds": ("held_out_by",),
    "network_map": ("learner", "moments", "map_step", "map_loss"),
    "setup": ("map", "maps", "cross_fitted", "made_up", "start", "distillation"),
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


@dataclass
class Checkpoint:
    """A fit's record of itself. A stage's tensors are empty until the fit has come so far.

    Every fit has one, resumed or not. Its `check_…` methods record what they see for the first
    time. In a file, `facts` are called `settings` and `sketches` are called `data`.
    """

    seed: int
    facts: dict[str, str] = field(default_factory=dict)
    """What must not change before a resume, by name: the settings, and a stream's digest."""
    sketches: Tensors = field(default_factory=dict)
    """A few numbers for each sample, which change if the sample does."""
    split: Tensors = field(default_factory=dict)
    encoder: Tensors = field(default_factory=dict)
    folds: Tensors = field(default_factory=dict)
    network_map: Tensors = field(default_factory=dict)
    setup: Tensors = field(default_factory=dict)
    streamed: Tensors = field(default_factory=dict)
    """The Bloom filter of the rows that the network map read from a stream."""
    rounds: Tensors = field(default_factory=dict)
    secret: int = 0
    """The seed of the noise that hides the training rows, once the fit has seen its data."""
    first_version: int = FORMAT_VERSION
    """The format in which the fit began. Its data must still be read as it was then."""

    @classmethod
    def of(cls, saved: "Mapping[str, Tensor] | Checkpoint") -> "Checkpoint":
        """Read the tensors that a callback was given, by this release or an earlier one."""
        if isinstance(saved, Checkpoint):
            return saved
        if "seed" not in saved or not {"iteration", "map_step"} & saved.keys():
            raise ValueError("resume must be the `checkpoint` that a fit gave to its callback.")
        tensors = migrations.upgrade_checkpoint(saved)
        parts: dict[str, Any] = {name: int(tensors[name]) for name in NUMBERS}
        for stage, starts in STAGES.items():
            names = [name for name in tensors if name.partition(".")[0] in starts]
            parts[stage] = {name: tensors[name] for name in names}
        facts = decode_json(tensors["settings"])
        return cls(facts=facts, sketches=group(tensors, "data"), **parts)

    def to_tensors(self) -> Tensors:
        tensors = {name: torch.tensor(getattr(self, name)) for name in NUMBERS}
        tensors["version"] = torch.tensor(FORMAT_VERSION)
        tensors["settings"] = encode_json(self.facts)
        tensors |= flatten(self.sketches, "data")
        for stage in STAGES:
            tensors |= getattr(self, stage)
        return tensors

    @property
    def map_step(self) -> int | None:
        return int(self.network_map["map_step"]) if self.network_map else None

    @property
    def iteration(self) -> int | None:
        return int(self.rounds["iteration"]) if self.rounds else None

    @property
    def rules(self) -> DataRules:
        """The rules for data of the format version in which this fit began."""
        return old_runs.RULES.get(self.first_version, DataRules)()

    def check_facts(self, facts: dict[str, str]) -> None:
        """Refuse facts that differ from the recorded ones of the same name, and record the rest."""
        for name, now in sorted(facts.items()):
            then = self.facts.get(name, now)
            if _as_value(then) == _as_value(now):
                continue
            if name == "stream":
                raise ValueError(DATA_CHANGED)
            raise ValueError(f"The settings {CHANGED}: {name} was {then}, and is {now}.")
        self.facts = self.facts | facts

    def check_data(self, sketches: Tensors) -> None:
        """Refuse sketches that differ from the recorded ones of their name, and record the rest."""
        for name, now in sketches.items():
            then = self.sketches.get(name, now).to(now.device)
            if then.shape != now.shape or (then - now).abs().max() > SKETCH_TOLERANCE:
                raise ValueError(DATA_CHANGED)
        self.sketches = self.sketches | sketches

    def restore_split(self, n_samples: int) -> Split | None:
        if not self.split:
            return None
        left_out = self.split["split.left_out"].numpy()
        if len(left_out) != n_samples:
            raise ValueError(DATA_CHANGED)
        is_interpolated = self.split["split.is_interpolated"].numpy()
        return Split(left_out, bool(self.split["split.is_series"]), is_interpolated)

    def record_split(self, split: Split) -> None:
        parts = {name: torch.tensor(value) for name, value in split._asdict().items()}
        self.split = flatten(parts, "split")

    def restore_encoder(self, unfitted: Encoder) -> Encoder | None:
        """`unfitted` with the recorded columns, if it is a `TableEncoder` and there are any."""
        if not self.encoder or type(unfitted) is not TableEncoder:
            return None
        self.check_facts({"features": str(_plain_lists(unfitted.plain_parameters()))})
        plain = decode_json(self.encoder["encoder"])
        return unfitted.restore(with_tensors(plain, self.encoder))

    def record_encoder(self, encoder: Encoder) -> None:
        if type(encoder) is TableEncoder:
            self.check_facts({"features": str(_plain_lists(encoder.plain_parameters()))})
            plain = encoder.to_plain()
            del plain["parameters"]  # The resumed fit has its own.
            self.encoder = {}
            self.encoder["encoder"] = encode_json(without_tensors(plain, self.encoder))

    def restore_folds(self, labels: Tensor, fraction: float) -> Tensor | None:
        """The fold that holds each sample out, on the device of `labels`."""
        if self.folds:
            return self.folds["held_out_by"].to(labels.device)
        if self.setup:
            return old_runs.folds_of_version_1(labels, fraction, seeded(self.seed, "folds"))
        return None

    def record_folds(self, held_out_by: Tensor) -> None:
        self.folds = {"held_out_by": held_out_by}

    def restore_setup(self, data: MapData) -> Setup | None:
        """The recorded set-up, on the device of `data`. Refuses other features than were seen."""
        if not self.setup:
            old_runs.check_width(self.network_map, data, DATA_CHANGED)
            self.check_data({"scaled": data.cached(_sketch, data.scalings[0])})
            return None
        device = data.features.device
        kind = map_named(decode_json(self.setup["map"]))
        states = [group(self.setup, f"maps.{fold}", device) for fold in range(data.folds.n_folds)]
        # Version 1's folds shared one map.
        maps = [kind.from_state_dict(state or states[0]) for state in states]
        if len(maps[0].scaling.middles) != data.features.shape[2]:
            raise ValueError(DATA_CHANGED)
        cross_fitted, synthetic = (
            self.setup[name].to(device) if name in self.setup else None
            for name in ("cross_fitted", "made_up")
        )
        saved = FoldMaps(maps, data, cross_fitted, synthetic)
        record = decode_json(self.setup.get("distillation", encode_json(None)))
        chosen = old_runs.upgrade_maps(saved, record is not None)
        return Setup(chosen, group(self.setup, "start", device), record)

    def record_setup(self, setup: Setup) -> None:
        """Record the set-up in the place of the network map's training, which it follows from."""
        chosen = setup.chosen
        self.check_data({"features": chosen.data.cached(_sketch, chosen.maps[0].scaling)})
        self.network_map = {}
        self.setup = {
            "map": encode_json(chosen.maps[0].NAME),
            "distillation": encode_json(setup.distillation),
            **flatten(setup.start, "start"),
            **flatten(chosen.cross_fitted, "cross_fitted"),
            **flatten(chosen.synthetic, "made_up"),
        }
        for fold, each in enumerate(chosen.maps):
            self.setup |= each.state_dict(prefix=f"maps.{fold}.")
        if chosen.data.stream and chosen.data.stream.seen is not None:
            self.streamed = {"streamed": chosen.data.stream.seen}

    def restore_state(self, fresh: Any, device: torch.device) -> Any:
        """The recorded state of the optimizer, in the structure of a `fresh` one."""
        tensors = migrations.complete_state(self.rounds, flatten(fresh, "state"))
        return unflatten(fresh, tensors, "state", device)

    def forget_rounds(self) -> None:
        self.rounds = {}

    def recording(self, callback: Callback | None) -> Callback:
        """A callback that records a stage's tensors, and then gives `callback` all there are."""

        def record(progress: Progress) -> None:
            if progress.stage == "map":
                self.network_map = progress.checkpoint
            elif progress.checkpoint:
                old_runs.check_training_error(self.rounds, progress.checkpoint, DATA_CHANGED)
                self.rounds = progress.checkpoint
            if callback:
                callback(replace(progress, checkpoint=self.to_tensors()))

        return record


def _plain_lists(parameters: dict[str, Any]) -> dict[str, Any]:
    """The settings with a list for each sequence, so that a tuple of the same columns equals it."""
    return {name: np.asarray(value, dtype=object).tolist() for name, value in parameters.items()}


def _sketch(data: MapData, scaling: Scaling) -> Tensor:
    """`[samples]`: a random projection of the scaled features."""
    mixture = torch.randn(scaling.n_outputs, generator=make_generator(0)).to(data.features.device)
    blocks = (select(data.features[0], rows) for rows in data.blocks())
    projections = [scaling.in_blocks(block) @ mixture[:, None] for block in blocks]
    return torch.cat(projections)[:, 0] * (10 / len(mixture) ** 0.5)


def _as_value(fact: str) -> Any:
    """A fact as a Python value, so that 1 equals 1.0 and a dict's order does not count."""
    try:
        return ast.literal_eval(fact)
    except (ValueError, SyntaxError):
        return fact


def read_checkpoint(path: Path) -> tuple[Checkpoint, float]:
    """A run's checkpoint, and the seconds that its fit had taken."""
    header, tensors, _ = read_archive(path, "checkpoint")
    checkpoint = Checkpoint.of(tensors)
    checkpoint.facts = migrations.upgrade_facts(checkpoint.facts, header)
    return checkpoint, header["seconds"]


def write_checkpoint(path: Path, tensors: Tensors, seconds: float) -> None:
    write_archive(path, "checkpoint", {"seconds": seconds}, tensors)
