"""A checkpoint: all that a fit has decided so far, and the facts that it was decided for.

A fit is a run of stages. Each asks the checkpoint to `restore_…` its result. If there is none, the
stage does its work, and has the checkpoint `record_…` the result.

| Stage                | Holds                                                      |
| -------------------- | ---------------------------------------------------------- |
| A run's test split   | Which samples are left out                                 |
| The relations        | Which samples are twins or interpolated; any series        |
| The encoder          | A table's columns. Other encoders decide nothing           |
| The folds            | Which fold holds each sample out                           |
| The network map      | That network and its optimizer, until there is a set-up    |
| The set-up           | The maps and the networks' start                           |
| The rounds           | The optimizer's state, the kept iterate and the history    |

A student's teaching is not recorded, and is done again from its teacher's last round.
The data is checked by fingerprints, which unlike a digest survive the rounding of another device.
"""

import ast
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from softmmp_torch.data.duplicates import Twins
from softmmp_torch.data.inputs import Decided, Inputs
from softmmp_torch.data.relations import Relations
from softmmp_torch.data.splits import Split
from softmmp_torch.devices import make_generator
from softmmp_torch.features.encoder import Encoder
from softmmp_torch.features.sparse import select
from softmmp_torch.features.tables.encoder import TableEncoder
from softmmp_torch.maps.base import FoldMaps, MapData
from softmmp_torch.maps.scaling import Scaling
from softmmp_torch.progress import Callback, Progress
from softmmp_torch.readers.samples import Samples
from softmmp_torch.states import Tensors, decode_json, encode_json, flatten, group
from softmmp_torch.storage import migrations, old_runs
from softmmp_torch.storage.archive import (
    FORMAT_VERSION,
    read_archive,
    with_tensors,
    without_tensors,
    write_archive,
)
from softmmp_torch.storage.old_maps import restore_map
from softmmp_torch.storage.reading import Reader

CHANGED = "changed after the checkpoint was written, so the fit cannot go on"
DATA_CHANGED = f"The data {CHANGED}."
FINGERPRINT_TOLERANCE = 0.01
"""On the same data, a fingerprint differs from the recorded one by no more than this."""
NUMBERS = "seed", "secret", "first_version"
STAGES = {
    "split": ("split",),
    "relations": ("relations",),
    "encoder": ("encoder",),
    "folds": ("held_out_by",),
    "network_map": ("learner", "moments", "map_step", "map_loss"),
    "setup": ("map", "maps", "cross_fitted", "made_up", "start", "distillation"),
    "streamed": ("streamed",),
    "rounds": ("state", "kept", "iteration", "history", "spent"),
}
"""How the names of each stage's tensors begin."""


@dataclass
class Checkpoint:
    """A fit's record of itself. A stage's tensors are empty until the fit has come so far.

    Every fit has one, resumed or not. Its `check_…` methods record what they see for the first
    time. In a file, `facts` are called `settings` and `fingerprints` are called `data`.
    """

    seed: int
    facts: dict[str, str] = field(default_factory=dict)
    """What must not change before a resume, by name: the settings, and a stream's digest."""
    fingerprints: Tensors = field(default_factory=dict)
    """A few numbers for each sample, which change if the sample does."""
    split: Tensors = field(default_factory=dict)
    relations: Tensors = field(default_factory=dict)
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
        return cls(facts=facts, fingerprints=group(tensors, "data"), **parts)

    def to_tensors(self) -> Tensors:
        tensors = {name: torch.tensor(getattr(self, name)) for name in NUMBERS}
        tensors["version"] = torch.tensor(FORMAT_VERSION)
        tensors["settings"] = encode_json(self.facts)
        tensors |= flatten(self.fingerprints, "data")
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
    def is_old(self) -> bool:
        """Whether an earlier release began this fit."""
        return self.first_version < FORMAT_VERSION

    @property
    def reader(self) -> Reader:
        """What reads files as the release did that began this fit."""
        return old_runs.release(self.first_version) if self.is_old else Reader()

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

    def check_data(self, fingerprints: Tensors) -> None:
        """Refuse fingerprints that differ from the recorded ones of their name, and record the
        rest."""
        for name, now in fingerprints.items():
            then = self.fingerprints.get(name, now).to(now.device)
            if then.shape != now.shape or (then - now).abs().max() > FINGERPRINT_TOLERANCE:
                raise ValueError(DATA_CHANGED)
        self.fingerprints = self.fingerprints | fingerprints

    def check_features(self, data: MapData) -> None:
        """Refuse features that differ from the recorded ones, or record them."""
        self.check_data({"scaled": data.cached(_fingerprint, data.scalings[0])})

    def restore_split(
        self, samples: Samples, labels: np.ndarray, columns: TableEncoder | None, fraction: float
    ) -> Split | None:
        """Return the recorded split. An early release recorded none, so it is drawn again."""
        if self.is_old and not self.split:
            old = old_runs.release(self.first_version)
            self.record_split(old.split(samples, labels, columns, fraction))
        if not self.split:
            return None
        split = Split(*(self.split[f"split.{name}"].numpy() for name in Split._fields))
        if len(split.left_out) != len(samples):
            raise ValueError(DATA_CHANGED)
        return split

    def record_split(self, split: Split) -> None:
        parts = {name: torch.tensor(value) for name, value in split._asdict().items()}
        self.split = flatten(parts, "split")

    def restore_decided(self, inputs: Inputs, unfitted: Encoder, fraction: float) -> Decided:
        """Return what is settled about these inputs. Refuses others than were seen."""
        self.check_data(inputs.fingerprints())
        encoder = self._restore_encoder(unfitted)
        held_out_by = self.folds.get("held_out_by")
        decided = Decided(self.seed, encoder, self._restore_relations(), held_out_by, self.secret)
        if not self.is_old:
            return decided
        old = old_runs.release(self.first_version)
        return old.complete(decided, inputs, unfitted, fraction if self.setup else None)

    def record_decided(self, decided: Decided) -> None:
        assert decided.encoder and decided.relations and decided.held_out_by is not None
        self.record_encoder(decided.encoder)
        self.record_relations(decided.relations)
        self.folds = {"held_out_by": decided.held_out_by}
        self.secret = decided.secret  # Another device may round the features otherwise.

    def _restore_relations(self) -> Relations | None:
        if not self.relations:
            return None
        saved = group(self.relations, "relations", "cpu")
        twins = Twins(saved["twins"].numpy(), bool(saved["by_chance"]))
        return Relations(twins, saved["is_interpolated"].numpy(), decode_json(saved["series"]))

    def record_relations(self, relations: Relations) -> None:
        parts = {
            "twins": torch.tensor(relations.twins.numbers),
            "by_chance": torch.tensor(relations.twins.by_chance),
            "is_interpolated": torch.tensor(relations.is_interpolated),
            "series": encode_json(relations.series),
        }
        self.relations = flatten(parts, "relations")

    def _restore_encoder(self, unfitted: Encoder) -> Encoder | None:
        """Give `unfitted` the recorded columns, if it is a `TableEncoder` and there are any."""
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

    def restore_setup(self, data: MapData) -> tuple[FoldMaps, Tensors, Any] | None:
        """Return the maps, the head's start and any record of a distillation, on `data`'s device.

        On other hardware PCA and EM could end elsewhere, so they are not done again.
        """
        if not self.setup:
            self.check_features(data)
            return None
        device = data.features.device
        name = decode_json(self.setup["map"])
        states = [group(self.setup, f"maps.{fold}", device) for fold in range(data.folds.n_folds)]
        # Version 1's folds shared one map.
        maps = [restore_map(name, state or states[0]) for state in states]
        if len(maps[0].scaling.middles) != data.features.shape[2]:
            raise ValueError(DATA_CHANGED)
        self.check_data({"features": data.cached(_fingerprint, maps[0].scaling)})
        cross_fitted, synthetic = (
            self.setup[name].to(device) if name in self.setup else None
            for name in ("cross_fitted", "made_up")
        )
        saved = FoldMaps(maps, data, cross_fitted, synthetic)
        record = decode_json(self.setup.get("distillation", encode_json(None)))
        if self.is_old:
            saved = old_runs.upgrade_maps(saved, record is not None)
        return saved, group(self.setup, "start", device), record

    def record_setup(self, chosen: FoldMaps, start: Tensors, distillation: Any) -> None:
        """Record the set-up in the place of the network map's training, which it follows from."""
        self.fingerprints["features"] = chosen.data.cached(_fingerprint, chosen.maps[0].scaling)
        self.network_map = {}
        self.setup = {
            "map": encode_json(chosen.maps[0].NAME),
            "distillation": encode_json(distillation),
            **flatten(start, "start"),
            **flatten(chosen.cross_fitted, "cross_fitted"),
            **flatten(chosen.synthetic, "made_up"),
        }
        for fold, each in enumerate(chosen.maps):
            self.setup |= each.state_dict(prefix=f"maps.{fold}.")
        if chosen.data.stream and chosen.data.stream.seen is not None:
            self.streamed = {"streamed": chosen.data.stream.seen}

    def restore_rounds(self, fresh: Tensors) -> Tensors:
        """Return the tensors of the last validation step, given the optimizer's `fresh` state."""
        return migrations.complete_state(self.rounds, fresh)

    def forget_rounds(self) -> None:
        self.rounds = {}

    def recording(self, callback: Callback | None) -> Callback:
        """A callback that records a stage's tensors, and then gives `callback` all there are."""

        def record(progress: Progress) -> None:
            if progress.stage == "map":
                self.network_map = progress.checkpoint
            elif progress.checkpoint:
                if self.is_old:
                    old_runs.check_training_error(self.rounds, progress.checkpoint, DATA_CHANGED)
                self.rounds = progress.checkpoint
            if callback:
                callback(replace(progress, checkpoint=self.to_tensors()))

        return record


def _plain_lists(parameters: dict[str, Any]) -> dict[str, Any]:
    """The settings with a list for each sequence, so that a tuple of the same columns equals it."""
    return {name: np.asarray(value, dtype=object).tolist() for name, value in parameters.items()}


def _fingerprint(data: MapData, scaling: Scaling) -> Tensor:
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
