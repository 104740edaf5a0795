"""Runs side by side: one row for each combination of settings, with the seeds pooled."""

import csv
import json
import logging
import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from softmmp_torch.runs.config import dotted, read_config
from softmmp_torch.runs.folders import CONFIG_NAME, read_metrics
from softmmp_torch.runs.terminal import as_text, printable
from softmmp_torch.storage.archive import read_archive
from softmmp_torch.storage.model_file import MODEL_NAME

FIGURES = {
    "train error (%)": ("train_error", 100, ".2f"),
    "val error (%)": ("val_error", 100, ".2f"),
    "test error (%)": ("test_error", 100, ".2f"),
    "objective": ("objective", 1, ".4f"),
    "fit (s)": ("fit_seconds", 1, ".1f"),
}
IRRELEVANT = {"seed", "checkpoint_seconds", "data.root", "data.download"}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    folder: Path
    settings: dict[str, Any]
    metrics: dict[str, Any]

    @property
    def kept_its_start(self) -> bool:
        return self.metrics["best_iteration"] == 0 < self.metrics["iterations"]


class Comparison:
    """All the finished runs in or under `folders`."""

    def __init__(self, folders: Sequence[Path]) -> None:
        runs, pooled = _read_runs(folders), defaultdict(list)
        self.names = _differing([run.settings for run in runs])
        self.figures = FIGURES | {
            f"{split} {name}": (f"{split}_{name}", 1, ".4f")
            for name in dict.fromkeys(run.metrics.get("measure", "error") for run in runs)
            for split in ("val", "test")
            if name != "error"
        }
        for run in runs:
            pooled[str(sorted(run.settings.items()))].append(run)
        self.rows = [
            ([str(runs[0].settings.get(name, "-")) for name in self.names], runs) for runs in pooled.values()
        ]

    def table(self) -> tuple[list[str], list[list[str]]]:
        """The header and the rows, for people."""
        header, rows = [*self.names, "runs", *self.figures], []
        noted = any(run.kept_its_start for _, runs in self.rows for run in runs)
        for shown, runs in self.rows:
            figures = (
                " ± ".join(filter(None, _pooled(runs, *figure))) or "-" for figure in self.figures.values()
            )
            untrained = sum(run.kept_its_start for run in runs)
            note = f"{untrained} kept iteration 0, the untrained start" if untrained else ""
            rows.append([*shown, str(len(runs)), *figures, *[note] * noted])
        return header + ["note"] * noted, rows

    def write_markdown(self, file: IO[str]) -> None:
        header, rows = self.table()
        for row in header, ["---"] * len(header), *rows:
            cells = (re.sub(r"[\\|*`<\[]|(?<!\w)_|_(?!\w)", r"\\\g<0>", printable(cell)) for cell in row)
            print("|", " | ".join(cells), "|", file=file)

    def write_csv(self, file: IO[str]) -> None:
        """With one number in each cell."""
        writer = csv.writer(file, lineterminator="\n")
        columns = (f"{name}{part}" for name in self.figures for part in ("", " deviation"))
        writer.writerow([*map(as_text, self.names), "runs", *columns, "runs that kept iteration 0"])
        for shown, runs in self.rows:
            figures = (
                part for key, scale, _ in self.figures.values() for part in _pooled(runs, key, scale, ".6g")
            )
            writer.writerow(
                [*map(as_text, shown), len(runs), *figures, sum(run.kept_its_start for run in runs)]
            )

    def curves(self) -> list[tuple[str, list[list[dict[str, float]]]]]:
        """Each row's name, and the histories of its runs."""
        return [
            (
                ", ".join(shown),
                [read_archive(run.folder / MODEL_NAME, "model")[0]["fitted"]["history_"] for run in runs],
            )
            for shown, runs in self.rows
        ]


def _read_runs(folders: Sequence[Path]) -> list[Run]:
    found: dict[Path, Path] = {}
    for folder in folders:
        if not (
            configs := sorted(path for path in folder.rglob(CONFIG_NAME) if path.parent.name != ".hydra")
        ):
            raise ValueError(f"There is no run in {folder}.")
        found |= {config.parent.resolve(): config.parent for config in configs}
    runs = []
    for run in found.values():
        try:
            metrics = read_metrics(run)
        except (FileNotFoundError, json.JSONDecodeError):
            log.warning("%s is not finished, and is left out.", run)
            continue
        runs.append(
            Run(run, {k: v for k, v in dotted(read_config(run)).items() if k not in IRRELEVANT}, metrics)
        )
    if not runs:
        raise ValueError("None of these runs is finished.")
    return runs


def _differing(runs: list[dict[str, Any]]) -> list[str]:
    """The settings that differ, less those that only follow from the choice of model or optimizer."""

    def varies(name: str, among: Sequence[str]) -> bool:
        values = defaultdict(set)
        for run in runs:
            values[tuple(run.get(choice) for choice in among)].add(str(run.get(name)))
        return any(len(seen) > 1 for seen in values.values())

    def choices_behind(name: str) -> list[str]:
        group = name.partition(".")[0]
        if name == "max_iter" or name.startswith("optimizer."):
            return ["model", "optimizer", *["optimizer._target_"] * (name != "optimizer._target_")]
        return [group] if group != name else []

    names = dict.fromkeys(name for run in runs for name in run)
    return sorted(
        (name for name in names if varies(name, choices_behind(name))), key=lambda name: "." in name
    )


def _pooled(runs: list[Run], key: str, scale: float, style: str) -> tuple[str, str]:
    """The mean and the deviation, each empty if there are too few values for it."""
    values = [scale * run.metrics[key] for run in runs if run.metrics.get(key) is not None]
    mean = f"{statistics.fmean(values):{style}}" if values else ""
    return mean, f"{statistics.stdev(values):{style}}" if len(values) > 1 else ""
