"""Runs side by side: one row for each combination of settings, with the seeds pooled and paired."""

import json
import logging
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri, stdtrit

from softmmp_torch.readers.labels import natural_order
from softmmp_torch.reports.terminal import CsvFile, as_text, print_table, printable
from softmmp_torch.storage.folders import (
    BUDGETS,
    CONFIG_NAME,
    MISTAKES_NAME,
    dotted,
    read_config,
    read_metrics,
)
from softmmp_torch.storage.model_file import read_history

FIGURES = {
    "train error (%)": ("train_error", 100, ".2f"),
    "val error (%)": ("val_error", 100, ".2f"),
    "test error (%)": ("test_error", 100, ".2f"),
    "objective": ("objective", 1, ".4g"),
    "iterations": ("iterations", 1, ".0f"),
    "fit (s)": ("fit_seconds", 1, ".1f"),
}
OF_MINIMIZATIONS = {
    "objective": ("objective", 1, ".5g"),
    "iterations": FIGURES["iterations"],
    "evaluations": ("evaluations", 1, ".0f"),
    "time (s)": ("train_seconds", 1, ".1f"),
}
"""The figures of `softmmp minimize`. Its objectives may be of any size."""
UNTRAINED = "runs that kept iteration 0"
PAIRING = "Differences from the first row on the same {}, paired by seed, with their 95% intervals:"
IRRELEVANT = {"seed", "checkpoint_seconds", "data.root", "data.download"}
PACE = "max_iter", "model.check_every", "model.patience"
"""The settings whose defaults follow from the optimizer. They leave the objective as it is."""
QUANTILE = 0.975

log = logging.getLogger(__name__)


class Difference(NamedTuple):
    """A paired difference between runs, with its 95% interval."""

    mean: float = math.nan
    margin: float = math.nan
    """Half the interval's width, or NaN if it cannot be told."""


def over_seeds(differences: Sequence[float]) -> Difference:
    """The mean of the seeds' differences, with its interval by Student's t."""
    count = len(differences)
    error = np.std(differences, ddof=1) / count**0.5 if count > 1 else np.nan
    return Difference(float(np.mean(differences)), float(stdtrit(count - 1, QUANTILE) * error))


def of_errors(mistakes: Sequence[tuple[set[str], set[str]]], samples: int) -> Difference:
    """From the samples that each run of a pair gets wrong. More seeds do not make the test set
    larger, so the interval covers the draw of the samples as well as that of the seeds."""
    by_seed = over_seeds([(len(own) - len(other)) / samples for own, other in mistakes])
    signs = [
        dict.fromkeys(own - other, 1) | dict.fromkeys(other - own, -1) for own, other in mistakes
    ]
    by_sample = pd.DataFrame(signs).sum().to_numpy(float) / len(mistakes)
    # One disagreement more than was seen, or runs that happen to agree would seem equal for
    # certain.
    variance = ((by_sample @ by_sample + 1) / samples - by_seed.mean**2) / samples
    margin = np.hypot(np.nan_to_num(by_seed.margin), ndtri(QUANTILE) * variance**0.5)
    return Difference(by_seed.mean, float(margin))


@dataclass(frozen=True)
class Run:
    folder: Path
    settings: dict[str, Any]
    seed: int
    metrics: dict[str, Any]

    def of(self, group: str) -> dict[str, Any]:
        """The settings of a group that shape the objective."""
        names = [name for name in self.settings if name.partition(".")[0] == group]
        return {name: self.settings[name] for name in names if name not in PACE}

    def task(self) -> str:
        """Name the data or the objective. Only runs that share it are paired."""
        return str(self.of("data") | self.of("objective"))

    def mistakes(self) -> set[str]:
        return set(
            pd.read_csv(self.folder / MISTAKES_NAME, dtype=str, keep_default_na=False)["input"]
        )

    def history(self) -> pd.DataFrame:
        return read_history(self.folder)


class Comparison:
    """All the finished runs in or under `folders`."""

    def __init__(self, folders: Sequence[Path]) -> None:
        runs = _read_runs(folders)
        pooled = defaultdict(list)
        self.names = _differing([run.settings for run in runs])
        self.has_models = _have_models(runs)
        self.figures = FIGURES if self.has_models else OF_MINIMIZATIONS
        self.differences = {
            "test error (points)": (100, "+.2f"),
            "objective": (1, "+" + self.figures["objective"][2]),
        }
        self.figures = self.figures | {
            f"{split} {name}": (f"{split}_{name}", 1, ".4f")
            for name in dict.fromkeys(run.metrics.get("measure", "error") for run in runs)
            for split in ("val", "test")
            if name != "error"
        }
        for run in runs:
            pooled[str(sorted(run.settings.items()))].append(run)
        self.rows = list(pooled.values())
        shown = (
            [str(runs[0].settings.get(name, "-")) for name in self.names] for runs in self.rows
        )
        self.settings = pd.DataFrame(list(shown), columns=self.names)
        firsts = {runs[0].task(): runs for runs in reversed(self.rows)}
        self.numbers = pd.DataFrame(self._numbers(own, firsts[own[0].task()]) for own in self.rows)

    def _numbers(self, runs: list[Run], firsts: list[Run]) -> dict[str, float]:
        """One row of the CSV file. `firsts` are the runs of the first row on the same data."""
        row: dict[str, float] = {"runs": len(runs)}
        for name, (key, scale, _) in self.figures.items():
            values = scale * pd.Series([run.metrics.get(key) for run in runs], dtype=float)
            row |= {name: values.mean(), f"{name} deviation": values.std()}
        row[UNTRAINED] = sum(
            run.metrics.get("best_iteration") == 0 < run.metrics["iterations"] for run in runs
        )
        for (name, (scale, _)), found in zip(
            self.differences.items(), _differences(runs, firsts), strict=True
        ):
            row |= {
                f"{name} difference": scale * found.mean,
                f"{name} margin": scale * found.margin,
            }
        return row

    def tables(self) -> dict[str, pd.DataFrame]:
        """The tables to print, by their captions: the means, and any paired differences."""

        def written(mean: str, margin: str, style: str) -> pd.Series:
            plus_or_minus = self.numbers[margin].map(
                lambda m: f" ± {m:{style[-3:]}}" if m >= 0 else ""
            )
            return (
                self.numbers[mean].map(lambda m: "-" if math.isnan(m) else f"{m:{style}}")
                + plus_or_minus
            )

        means = {n: written(n, f"{n} deviation", style) for n, (*_, style) in self.figures.items()}
        if self.numbers[UNTRAINED].any():
            note = "{} kept iteration 0, the untrained start"
            means["note"] = self.numbers[UNTRAINED].map(
                lambda count: note.format(count) if count else ""
            )
        paired = pd.DataFrame()
        for name, (_, style) in self.differences.items():
            if self.has_models or name == "objective":
                paired[name] = written(f"{name} difference", f"{name} margin", style)
        tables = {"": self.settings.assign(runs=self.numbers["runs"], **means)}
        if (has_any := (paired != "-").any(axis=1)).any():
            task = "data" if self.has_models else "objective"
            tables[f"\n{PAIRING.format(task)}\n\n"] = self.settings.join(paired)[has_any]
        return tables

    def print(self) -> None:
        for caption, table in self.tables().items():
            print(caption, end="")
            print_table(list(table), table.to_numpy(), left=len(self.names))

    def write_markdown(self, file: IO[str]) -> None:
        for caption, table in self.tables().items():
            file.write(caption)
            for row in list(table), ["---"] * table.shape[1], *table.to_numpy():
                cells = (
                    re.sub(r"[\\|*`<\[]|(?<!\w)_|_(?!\w)", r"\\\g<0>", printable(cell))
                    for cell in row
                )
                print("|", " | ".join(cells), "|", file=file)

    def write_csv(self, file: IO[str]) -> None:
        table = self.settings.map(as_text).rename(columns=as_text).join(self.numbers)
        table.to_csv(CsvFile(file), index=False, lineterminator="\r\n", float_format="%.6g")

    def curves(self) -> list[tuple[str, list[pd.DataFrame]]]:
        """Each row's name, and the histories of its runs."""
        rows = zip(self.settings.to_numpy(), self.rows, strict=True)
        return [(", ".join(shown), [run.history() for run in runs]) for shown, runs in rows]


def _have_models(runs: list[Run]) -> bool:
    """Tell whether the runs are of `train`, and refuse a mixture with those of `minimize`."""
    examples = {"model" in run.settings: run.folder for run in runs}
    if len(examples) > 1:
        raise ValueError(
            f"{examples[True]} trained a model and {examples[False]} minimised an objective, "
            "so they cannot be compared. Name the runs of one kind."
        )
    return True in examples


def _differences(runs: list[Run], firsts: list[Run]) -> list[Difference]:
    by_seed = {first.seed: first for first in firsts}
    pairs = list(
        {run.seed: (run, by_seed[run.seed]) for run in runs if run.seed in by_seed}.values()
    )
    errors = objectives = Difference()
    if runs is firsts or not pairs:
        return [errors, objectives]
    both = [run for pair in pairs for run in pair]
    sizes = {run.metrics.get("test_samples", 0) for run in both}
    if len(sizes) == 1 and all((run.folder / MISTAKES_NAME).exists() for run in both):
        errors = of_errors([(run.mistakes(), first.mistakes()) for run, first in pairs], *sizes)
    if all(both[0].of(group) == both[1].of(group) for group in ("model", "features")):
        objectives = over_seeds([a.metrics["objective"] - b.metrics["objective"] for a, b in pairs])
    return [errors, objectives]


def _read_runs(folders: Sequence[Path]) -> list[Run]:
    found: dict[Path, Path] = {}
    for folder in folders:
        if not (
            configs := [path for path in folder.rglob(CONFIG_NAME) if path.parent.name != ".hydra"]
        ):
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
    """The settings that differ, less those that only follow from the choice of model or
    optimizer."""

    def varies(name: str, among: Sequence[str]) -> bool:
        values = defaultdict(set)
        for run in runs:
            values[tuple(run.get(choice) for choice in among)].add(str(run.get(name)))
        return any(len(seen) > 1 for seen in values.values())

    def choices_behind(name: str) -> list[str]:
        group = name.partition(".")[0]
        if name in PACE or name.startswith("optimizer."):
            return [
                choice for choice in ("model", "optimizer", "optimizer._target_") if choice != name
            ]
        return [group] if group != name else []

    names = dict.fromkeys(name for run in runs for name in run)
    differing = [name for name in names if varies(name, choices_behind(name))]
    return sorted(differing, key=lambda name: "." in name)
