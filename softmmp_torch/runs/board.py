"""What a run writes for TensorBoard: curves, histograms, pictures, its settings and its samples."""

import io
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, get_args

import numpy as np
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor
from torch.utils.tensorboard.summary import histogram, hparams

from softmmp_torch.loading import CLASSIFIERS
from softmmp_torch.optim.choice import OPTIMIZERS
from softmmp_torch.reports.terminal import as_text
from softmmp_torch.runs.config import module_keywords
from softmmp_torch.runs.targets import is_custom
from softmmp_torch.storage.folders import Config, dotted

MAX_CLASS_CURVES = 64
PROBABILITY_BINS = np.linspace(0, 1, 41)
PROJECTOR_CONFIG = """embeddings {
  tensor_name: "mapped features"
  tensor_path: "projector/features.tsv"
  metadata_path: "projector/labels.tsv"
}
"""
NUMBERS_OF_THE_RUN = "test_fraction", "max_rows", "per_class"
OF_IMAGES = "model.n_distortions"
OF_THE_MACHINE = "data.root", "data.download", "features.cache", "checkpoint_seconds"


class TensorBoardLogger:
    """Appends to the file at once. `SummaryWriter` has a queue and a thread, which an interrupt can
    hang."""

    def __init__(self, folder: Path, first_step: int) -> None:
        folder.mkdir(exist_ok=True)
        # TensorBoard reads the files in the order of their names.
        self.path = folder / "events.out.tfevents.{}.{:09}".format(*divmod(time.time_ns(), 10**9))
        # The start of a session purges what a killed run had logged from `first_step` on.
        start = Event(step=first_step, session_log=SessionLog(status=SessionLog.START))
        version = Event(step=first_step, file_version="brain.Event:2")
        self._write([version, start])

    def log_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        skipped = set([tag for tag in scalars if "_per_class/" in tag][MAX_CLASS_CURVES:])
        self._write([_event(step, {tag: v for tag, v in scalars.items() if tag not in skipped})])

    def log_curves(self, curves: Mapping[str, Sequence[float]], first_step: int = 0) -> None:
        points = enumerate(zip(*curves.values(), strict=True), first_step)
        self._write(
            [_event(step, dict(zip(curves, values, strict=True))) for step, values in points]
        )

    def log_probabilities(self, samples: Mapping[str, Tensor], step: int) -> None:
        """A histogram for each tag."""
        summaries = (histogram(tag, own.cpu(), PROBABILITY_BINS) for tag, own in samples.items())
        self._write([Event(step=step, summary=summary) for summary in summaries])

    def log_points(self, points: np.ndarray, notes: Mapping[str, np.ndarray]) -> None:
        """`[samples, features]` for the projector, with several columns of notes on each."""
        folder = self.path.parent
        (folder / "projector").mkdir(exist_ok=True)
        # The projector reads no points of one coordinate.
        padded = np.pad(points, [(0, 0), (0, max(0, 2 - points.shape[1]))])
        np.savetxt(folder / "projector/features.tsv", padded, "%.5g", "\t")
        rows = [list(notes), *zip(*notes.values(), strict=True)]
        lines = ("\t".join(as_text(re.sub(r"\s", " ", cell)) for cell in row) for row in rows)
        (folder / "projector/labels.tsv").write_text("\n".join(lines) + "\n", "utf-8", "replace")
        (folder / "projector_config.pbtxt").write_text(PROJECTOR_CONFIG)

    def log_picture(self, name: str, png: bytes, step: int) -> None:
        width, height = Image.open(io.BytesIO(png)).size
        image = Summary.Image(width=width, height=height, colorspace=4, encoded_image_string=png)
        self._write(
            [Event(step=step, summary=Summary(value=[Summary.Value(tag=name, image=image)]))]
        )

    def log_result(self, settings: dict[str, Any], metrics: dict[str, float], step: int) -> None:
        """The run's row in the HParams tab."""
        finals = {f"final/{name}": value for name, value in metrics.items()}
        # The first summary would fix the tab's columns, and hide those of other optimizers.
        rows = [Event(step=step, summary=summary) for summary in hparams(settings, finals)[1:]]
        self._write([*rows, _event(step, finals)])

    def _write(self, events: Sequence[Event]) -> None:
        with self.path.open("ab") as file:
            for event in events:
                event.wall_time = time.time()
                RecordWriter(file).write(event.SerializeToString())


def _event(step: int, scalars: Mapping[str, float]) -> Event:
    values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
    return Event(step=step, summary=Summary(value=values))


def hyperparameters(config: Config, is_table: bool) -> dict[str, Any]:
    """The settings that had a say in a run, for the HParams tab.

    That tab's filter hides a run whose value has another type than its column. So a setting that
    may be a word is always text, and one without a value is left out.
    """
    settings = dotted(config)
    idle = {*OF_THE_MACHINE}
    if is_table:
        idle.add(OF_IMAGES)
    if is_table and not is_custom(config["features"]):  # The table encoder took their place.
        idle |= {name for name in settings if name.startswith("features.")}
        settings["features"] = "table"
    wordy = _settings_that_take_words()
    # Nothing tells what types a target's keywords take.
    wordy |= set(dotted(module_keywords(config), "model.")) if "model" in config else {"restarts"}
    for group in config.keys() & {"data", "features", "objective"}:
        keywords = {k: v for k, v in config[group].items() if k not in NUMBERS_OF_THE_RUN}
        wordy |= set(dotted(keywords, f"{group}.")) if is_custom(keywords) else set()
    return {
        name: value if isinstance(value, int | float) and name not in wordy else str(value)
        for name, value in settings.items()
        if name not in idle and value not in (None, [])
    }


def _settings_that_take_words() -> set[str]:
    return {
        f"{group}.{field.name}"
        for group, kinds in (("model", CLASSIFIERS), ("optimizer", OPTIMIZERS))
        for kind in kinds.values()
        for field in fields(kind)
        if str in get_args(field.type)
    }
