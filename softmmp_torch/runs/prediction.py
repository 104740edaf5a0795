"""Predictions as CSV, streamed block by block."""

import csv
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from softmmp_torch.data.images import SUFFIXES, find_images, read_image
from softmmp_torch.data.reading import read_blocks
from softmmp_torch.data.samples import BLOCK_VALUES, Samples
from softmmp_torch.features.images.pixels import RawPixels
from softmmp_torch.features.tables.encoder import BadCells, TableEncoder
from softmmp_torch.files import replacing
from softmmp_torch.runs.columns import name_cell, query_for
from softmmp_torch.runs.evaluation import Evaluation
from softmmp_torch.runs.terminal import as_text
from softmmp_torch.training.estimator import Classifier

SCORES_IN_A_BLOCK = 2**22

log = logging.getLogger(__name__)


class PredictionWriter:
    """Writes one row for each sample. What cannot be read is reported, counted and passed over."""

    def __init__(self, model: Classifier, file: IO[str], top_k: int, threshold: float | None) -> None:
        self.model, self.threshold, self.top_k = model, threshold, min(top_k, len(model.classes_))
        self.labels = [as_text(str(label)) for label in model.classes_]
        self.written = self.accepted = self.failures = 0
        self.writer = csv.writer(file, lineterminator="\n")
        ranks = (f"top{rank}{part}" for rank in range(1, self.top_k + 1) for part in ("", "_probability"))
        reasons = [] if threshold is None else ["reason"]
        self.writer.writerow(["input", "label", "confidence", *ranks, *reasons])

    def run(self, inputs: Sequence[Path]) -> None:
        for are_pictures, paths in itertools.groupby(
            inputs, lambda p: p.is_dir() or p.suffix.lower() in SUFFIXES
        ):
            for samples in self._image_blocks(paths) if are_pictures else self._file_blocks(paths):
                step = SCORES_IN_A_BLOCK // len(self.labels)
                for first in range(0, len(samples), step):
                    self._write(samples[first : first + step])

    def _write(self, samples: Samples) -> None:
        try:
            explanation = self.model.explain(samples.x, self.threshold or 0.0)
        except BadCells as error:
            for row, fault in sorted(error.faults.items()):
                self._fail(name_cell(samples, row, fault))
            if len(rest := np.setdiff1d(np.arange(len(samples)), list(error.faults))):
                self._write(samples[rest])
            return
        except ValueError as error:
            self._fail(f"{samples.names[0]}: {error}")
            return
        proba = explanation.probabilities
        ranked = np.argsort(-proba, axis=1, kind="stable")[:, : max(1, self.top_k)]
        columns = (
            samples.names,
            explanation.confidence.tolist(),
            ranked.tolist(),
            proba,
            explanation.column,
            explanation.reason.tolist(),
        )
        for name, sure, best, p, column, reason in zip(*columns, strict=True):
            ranks = (cell for k in best[: self.top_k] for cell in (self.labels[k], f"{p[k]:.6g}"))
            why = [] if self.threshold is None else [f"{reason}: {column}" if column else reason]
            self.writer.writerow(
                [as_text(name), "" if reason else self.labels[best[0]], f"{sure:.9g}", *ranks, *why]
            )
        self.written += len(samples)
        self.accepted += int((explanation.reason == "").sum())

    def _file_blocks(self, paths: Iterable[Path]) -> Iterator[Samples]:
        for path in paths:
            try:
                for block in read_blocks(path, query_for(self.model, labelled=False)):
                    for fault in block.faults:
                        self._fail(fault)
                    yield block
            except (ValueError, OSError) as error:
                self._fail(error)

    def _image_blocks(self, paths: Iterable[Path]) -> Iterator[Samples]:
        # Raw pixels go one by one, so that an image of the wrong size costs only itself.
        room = 0 if isinstance(self.model.encoder_, RawPixels) else 8 * BLOCK_VALUES
        names, images, pixels = [], [], 0
        for name, image in self._read_images(paths):
            names.append(name)
            images.append(image)
            if (pixels := pixels + image.size) > room:
                yield Samples(images, None, np.array(names, dtype=object))
                names, images, pixels = [], [], 0
        yield Samples(images, None, np.array(names, dtype=object))

    def _read_images(self, paths: Iterable[Path]) -> Iterator[tuple[str, np.ndarray]]:
        if isinstance(self.model.encoder_, TableEncoder):
            raise ValueError("This model was trained on rows of features, so it cannot read images.")
        for given in paths:
            found = 0
            for path in find_images(given) if given.is_dir() else [given]:
                found += 1
                try:
                    yield str(path), read_image(path, self.model.encoder_.in_colour)
                except ValueError as error:
                    self._fail(error)
            if not found:
                self._fail(f"{given} holds no images.")

    def _fail(self, error: object) -> None:
        self.failures += 1
        log.error("%s", error)


def write_mistakes(evaluation: Evaluation, path: Path) -> None:
    """Every wrong sample, the most confident first."""
    with replacing(path, "w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["input", "true", "label", "confidence"])
        for i in evaluation.mistakes:
            texts = evaluation.samples.names[i], evaluation.truth[i], evaluation.predicted[i]
            writer.writerow([*map(as_text, texts), f"{evaluation.confidence[i]:.9g}"])
