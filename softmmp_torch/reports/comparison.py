"""Runs side by side: one row for each combination of settings, with the seeds pooled and paired."""

import csv
import json
import logging
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri, stdtrit

from softmmp_torch.data.labels import natural_order
from softmmp_torch.reports.terminal import as_text, printable
from softmmp_torch.storage.archive import read_archive
from softmmp_torch.storage.folders import (
    BUDGETS,
    CONFIG_NAME,
    HISTORY_NAME,
    MISTAKES_NAME,
    dotted,
    read_config,
    read_metrics,
)
from softmmp_torch.storage.model_file import MODEL_NAME

FIGURES = {
    "train error (%)": ("train_error", 100, ".2f"),
    "val error (%)": ("val_error", 100, ".2f"),
    "test error (%)": ("test_error", 100, ".2f"),
    "objective": ("objective", 1, ".4f"),
    "iterations": ("iterations", 1, ".0f"),
    "fit (s)": ("fit_seconds", 1, ".1f"),
}
DIFFERENCES = {"test error (points)": (100, ".2f"), "objective": (1, ".4f")}
PAIRING = "Differences from the first row on the same data, paired by seed, with their 95% intervals:"
IRRELEVANT = {"seed", "checkpoint_seconds", "data.root", "data.download"}
QUANTILE = 0.975

log = logging.getLogger(__name__)


class Difference(NamedTuple):
    mean: float
    margin: float
    """Half the interval's width, or NaN if it cannot be told."""


def over_seeds(differences: Sequence[float]) -> Difference:
    """By Student's t."""
    count = len(differences)
    error = np.std(differences, ddof=1) / count**0.5 if count > 1 else np.nan
    return Difference(float(np.mean(differences)), float(stdtrit(count - 1, QUANTILE) * error))


def of_errors(mistakes: Sequence[tuple[set[str], set[str]]], samples: int) -> Difference:
    """From the samples that each run of a pair gets wrong. More seeds do not make the test set larger, so
    the interval covers the draw of the samples as well as that of the seeds."""
    by_seed = over_seeds([(len(own) - len(other)) / samples for own, other in mistakes])
    signs = [dict.fromkeys(own - other, 1) | dict.fromkeys(other - own, -1) for own, other in mistakes]
    by_sample = pd.DataFrame(signs).sum().to_numpy(float) / len(mistakes)
    # One disagreement more than was seen, or runs that happen to agree would seem equal for certain.
    variance = ((by_sample @ by_sample + 1) / samples - by_seed.mean**2) / samples
    return Difference(
        by_seed.mean, float(np.hypot(np.nan_to_num(by_seed.margin), ndtri(QUANTILE) * variance**0.5))
    )


@dataclass(frozen=True)
class Run:
    folder: Path
    settings: dict[str, Any]
    seed: int
    metrics: dict[str, Any]

    @property
    def kept_its_start(self) -> bool:
        return self.metrics["best_iteration"] == 0 < self.metrics["iterations"]

    def of(self, group: str) -> dict[str, Any]:
        return {name: value for name, value in self.settings.items() if name.partition(".")[0] == group}

    def mistakes(self) -> set[str]:
        return set(pd.read_csv(self.folder / MISTAKES_NAME, dtype=str, keep_default_na=False)["input"])

    def history(self) -> pd.DataFrame:
        if (self.folder / HISTORY_NAME).exists():
            return pd.read_csv(self.folder / HISTORY_NAME)
        rows = read_archive(self.folder / MODEL_NAME, "model")[0]["fitted"]["history_"]
        return pd.DataFrame(rows).assign(evaluations=math.nan, seconds=math.nan)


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

    @cached_property
    def differences(self) -> list[list[Difference | None]]:
        """For each row, its `DIFFERENCES` from the first on the same data."""
        firsts = {str(runs[0].of("data")): runs for _, runs in reversed(self.rows)}
        return [_differences(runs, firsts[str(runs[0].of("data"))]) for _, runs in self.rows]

    def paired_table(self) -> tuple[list[str], list[list[str]]]:
        rows = [
            [*shown, *map(_written, differences, DIFFERENCES.values())]
            for (shown, _), differences in zip(self.rows, self.differences, strict=True)
            if any(differences)
        ]
        return [*self.names, *DIFFERENCES], rows

    def write_markdown(self, file: IO[str]) -> None:
        _write_markdown(*self.table(), file)
        if (paired := self.paired_table())[1]:
            print(f"\n{PAIRING}\n", file=file)
            _write_markdown(*paired, file)

    def write_csv(self, file: IO[str]) -> None:
        """With one number in each cell."""
        writer = csv.writer(file, lineterminator="\n")
        columns = (f"{name}{part}" for name in self.figures for part in ("", " deviation"))
        paired = (f"{name} {part}" for name in DIFFERENCES for part in ("difference", "margin"))
        writer.writerow([*map(as_text, self.names), "runs", *columns, "runs that kept iteration 0", *paired])
        for (shown, runs), differences in zip(self.rows, self.differences, strict=True):
            figures = (
                part for key, scale, _ in self.figures.values() for part in _pooled(runs, key, scale, ".6g")
            )
            paired = (
                "" if math.isnan(part) else f"{scale * part:.6g}"
                for each, (scale, _) in zip(differences, DIFFERENCES.values(), strict=True)
                for part in each or (math.nan, math.nan)
            )
            untrained = sum(run.kept_its_start for run in runs)
            writer.writerow([*map(as_text, shown), len(runs), *figures, untrained, *paired])

    def curves(self) -> list[tuple[str, list[pd.DataFrame]]]:
        """Each row's name, and the histories of its runs."""
        return [(", ".join(shown), [run.history() for run in runs]) for shown, runs in self.rows]


def _differences(runs: list[Run], firsts: list[Run]) -> list[Difference | None]:
    by_seed = {first.seed: first for first in firsts}
    pairs = list({run.seed: (run, by_seed[run.seed]) for run in runs if run.seed in by_seed}.values())
    if runs is firsts or not pairs:
        return [None, None]
    both = [run for pair in pairs for run in pair]
    sizes = {run.metrics["test_samples"] for run in both}
    tested = len(sizes) == 1 and all((run.folder / MISTAKES_NAME).exists() for run in both)
    alike = all(both[0].of(group) == both[1].of(group) for group in ("model", "features"))
    return [
        of_errors([(run.mistakes(), first.mistakes()) for run, first in pairs], *sizes) if tested else None,
        over_seeds([run.metrics["objective"] - first.metrics["objective"] for run, first in pairs])
        if alike
        else None,
    ]


def _written(difference: Difference | None, style: tuple[float, str]) -> str:
    if difference is None:
        return "-"
    mean, margin = (style[0] * part for part in difference)
    return f"{mean:+{style[1]}}" + f" ± {margin:{style[1]}}" * math.isfinite(margin)


def _write_markdown(header: list[str], rows: list[list[str]], file: IO[str]) -> None:
    for row in header, ["---"] * len(header), *rows:
        cells = (re.sub(r"[\\|*`<\[]|(?<!\w)_|_(?!\w)", r"\\\g<0>", printable(cell)) for cell in row)
        print("|", " | ".join(cells), "|", file=file)


def _read_runs(folders: Sequence[Path]) -> list[Run]:
    found: dict[Path, Path] = {}
    for folder in folders:
        if not (configs := [path for path in folder.rglob(CONFIG_NAME) if path.parent.name != ".hydra"]):
            raise ValueError(f"There is no run in {folder}.")
        configs.sort(key=lambda path: natural_order(str(path)))
        found |= {config.parent.resolve(): config.parent for config in configs}
    runs = []
    for run in found.values():
        try:
            metrics = read_metrics(run)
        except (FileNotFoundError, json.JSONDecodeError):
            log.warning("%s is not finished, and is left out.", run)
            continue
        settings = dotted(read_config(run))
        relevant = {name: value for name, value in settings.items() if name not in IRRELEVANT}
        runs.append(Run(run, dict.fromkeys(BUDGETS) | relevant, settings["seed"], metrics))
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
