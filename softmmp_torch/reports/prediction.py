"""Predictions as CSV, streamed block by block."""

import csv
import io
import itertools
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from softmmp_torch.estimator.classifier import Classifier
from softmmp_torch.features.tables.encoder import BadCells, TableEncoder
from softmmp_torch.nn.tiling import slices
from softmmp_torch.readers.images import SUFFIXES, find_images, read_image
from softmmp_torch.readers.reading import read_blocks
from softmmp_torch.readers.samples import BLOCK_VALUES, Samples
from softmmp_torch.reports.evaluation import Evaluation, query_for
from softmmp_torch.reports.rejection import Rejection
from softmmp_torch.reports.terminal import CsvFile, as_text
from softmmp_torch.storage.archive import replacing

SCORES_IN_A_BLOCK = 2**22
MAX_WORDS, MAX_WORD_LENGTH = 8, 30

log = logging.getLogger(__name__)


class PredictionWriter:
    """Writes one row for each sample. What cannot be read is reported, counted and passed over."""

    def __init__(
        self, model: Classifier, file: IO[str], top_k: int, policy: Rejection, keep: Sequence[str]
    ) -> None:
        self.model = model
        self.policy = policy
        self.top_k = min(top_k, len(model.classes_))
        self.keep = keep
        self.labels = model.classes_.astype(str).astype(object)
        self.written = self.accepted = self.failures = 0
        self.remarks = Counter[tuple[str, str]]()
        self.writer = csv.writer(CsvFile(file))
        self.monitor = model.drift_monitor()
        ranks = (
            f"top{rank}{part}" for rank in range(1, self.top_k + 1) for part in ("", "_probability")
        )
        header = ["input", "label", "confidence", *ranks, *(["reason"] if policy else [])]
        header += ["candidates"] if policy.max_miss else []
        self.writer.writerow(
            header + [as_text(f"input_{name}" if name in header else name) for name in keep]
        )

    def run(self, inputs: Sequence[Path]) -> None:
        by_kind = itertools.groupby(
            inputs, lambda path: path.is_dir() or path.suffix.lower() in SUFFIXES
        )
        for are_pictures, paths in by_kind:
            for samples in self._image_blocks(paths) if are_pictures else self._file_blocks(paths):
                for rows in slices(len(samples), SCORES_IN_A_BLOCK // len(self.labels)):
                    self._write(samples[rows])

    def _write(self, samples: Samples) -> None:
        try:
            explanation = self.policy.explain(self.model, samples.x, self.monitor)
        except BadCells as error:
            for row, fault in sorted(error.faults.items()):
                self._fail(samples.describe_fault(row, fault))
            if len(rest := np.setdiff1d(np.arange(len(samples)), list(error.faults))):
                self._write(samples[rest])
            return
        except ValueError as error:
            self._fail(f"{samples.names[0]}: {error}")
            return
        self.remarks += self.model.encoder_.remarks(samples.x)
        accepted = explanation.reason == ""
        proba = explanation.probabilities
        columns: list[Any] = [
            samples.names,
            np.where(accepted, explanation.label.astype(str), ""),
            (f"{sure:.9g}" for sure in explanation.confidence.tolist()),
        ]
        for ranked in np.argsort(-proba, axis=1, kind="stable").T[: self.top_k]:
            columns += [
                self.labels[ranked],
                [f"{p:.6g}" for p in proba[np.arange(len(proba)), ranked]],
            ]
        if self.policy:
            columns.append(
                map(_reason, explanation.reason, explanation.column, explanation.unknown_words)
            )
        if explanation.sets is not None:
            columns.append(map(self._candidates, explanation.sets, proba))
        columns += [] if samples.kept is None else list(samples.kept.T)
        self.writer.writerows(zip(*(map(as_text, column) for column in columns), strict=True))
        self.written += len(samples)
        self.accepted += int(accepted.sum())

    def _candidates(self, members: np.ndarray, proba: np.ndarray) -> str:
        """The likeliest first, as a row of CSV with bars between its cells."""
        (places,) = members.nonzero()
        text = io.StringIO()
        csv.writer(text, delimiter="|").writerow(self.labels[places[np.argsort(-proba[places])]])
        return text.getvalue().removesuffix("\r\n")

    def _file_blocks(self, paths: Iterable[Path]) -> Iterator[Samples]:
        query = replace(query_for(self.model, labelled=False), keep=self.keep)
        for path in paths:
            try:
                for block in read_blocks(path, query):
                    for fault in block.faults:
                        self._fail(fault)
                    yield block
            except (ValueError, OSError) as error:
                self._fail(error)

    def _image_blocks(self, paths: Iterable[Path]) -> Iterator[Samples]:
        # Where the size is fixed they go one by one, so that one of another size costs only itself.
        room = 0 if getattr(self.model.encoder_, "shape_", None) else 8 * BLOCK_VALUES
        names = []
        images = []
        pixels = 0
        for name, image in self._read_images(paths):
            names.append(name)
            images.append(image)
            if (pixels := pixels + image.size) > room:
                yield Samples(images, None, np.array(names, dtype=object))
                names = []
                images = []
                pixels = 0
        yield Samples(images, None, np.array(names, dtype=object))

    def _read_images(self, paths: Iterable[Path]) -> Iterator[tuple[str, np.ndarray]]:
        if isinstance(self.model.encoder_, TableEncoder):
            raise ValueError(
                "This model was trained on rows of features, so it cannot read images."
            )
        if self.keep:
            raise ValueError("Images have no columns to keep.")
        for given in paths:
            found = find_images(given) if given.is_dir() else [given]
            for path in found:
                try:
                    yield str(path), read_image(path, self.model.encoder_.in_colour)
                except ValueError as error:
                    self._fail(error)
            if not found:
                self._fail(f"{given} holds no images.")

    def _fail(self, error: object) -> None:
        self.failures += 1
        log.error("%s", error)


def _reason(reason: str, column: str, unknown_words: list[str]) -> str:
    """The text of a rejection's reason, such as `unfamiliar: message (unknown words: qwer)`."""
    text = f"{reason}: {column}" if column else reason
    words = [word[:MAX_WORD_LENGTH] for word in unknown_words[:MAX_WORDS]]
    words += ["…"] * (len(unknown_words) > MAX_WORDS)
    return f"{text} (unknown words: {', '.join(words)})" if words else text


def write_mistakes(evaluation: Evaluation, path: Path) -> None:
    """Write every wrong sample, the most confident first. A table's row has the values that
    mattered."""
    columns = (
        evaluation.samples.names,
        evaluation.truth,
        evaluation.predicted,
        evaluation.confidence,
    )
    table = pd.DataFrame(dict(zip(["input", "true", "label", "confidence"], columns, strict=True)))
    values = evaluation.mistaken_values.rename(
        columns=lambda n: as_text(f"input_{n}" if n in table else n)
    )
    _write_table(
        pd.concat([table.iloc[evaluation.mistakes].reset_index(drop=True), values], axis=1), path
    )


def write_held_out(model: Classifier, names: np.ndarray, path: Path) -> None:
    """Every held-out sample. Those whose own label is least probable come first: they may be
    mislabelled."""
    table = model.held_out_.drop(columns="weight").sort_values("probability", kind="stable")
    table.insert(0, "input", names[table.index])
    _write_table(table, path)


def write_history(model: Classifier, path: Path) -> None:
    """Write the fit's curves as CSV, with a row for each validation step."""
    table = pd.DataFrame(model.history_).join(pd.DataFrame(model.spent_))
    _write_table(table.astype({"iteration": int, "evaluations": int}), path)


def _write_table(table: pd.DataFrame, path: Path) -> None:
    table = table.apply(
        lambda c: c if c.dtype.kind in "iuf" else c.astype(object).map(as_text, "ignore")
    )
    with replacing(path, "w") as file:
        table.to_csv(CsvFile(file), index=False, lineterminator="\r\n")
