"""Runs side by side: one row for each combination of settings, with the seeds pooled."""

import json
import logging
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from softmmp_torch.runs.config import dotted, read_config
from softmmp_torch.runs.folders import CONFIG_NAME, METRICS_NAME

FIGURES = {
    "train error (%)": ("train_error", 100, ".2f"),
    "val error (%)": ("val_error", 100, ".2f"),
    "test error (%)": ("test_error", 100, ".2f"),
    "objective": ("objective", 1, ".4f"),
    "fit (s)": ("fit_seconds", 1, ".1f"),
}
IRRELEVANT = {"seed", "checkpoint_seconds", "data.root", "data.download"}

log = logging.getLogger(__name__)


def compare(folders: Sequence[Path]) -> tuple[list[str], list[list[str]]]:
    """The header and the rows of a table of all the finished runs in or under `folders`."""
    runs = _read_runs(folders)
    names = _differing([settings for settings, _ in runs])
    groups = defaultdict(list)
    for settings, metrics in runs:
        everything = tuple(sorted((name, str(value)) for name, value in settings.items()))
        groups[tuple(str(settings.get(name, "-")) for name in names), everything].append(metrics)
    rows = [
        [*shown, str(len(members)), *(_pooled(members, *figure) for figure in FIGURES.values())]
        for (shown, _), members in groups.items()
    ]
    return [*names, "runs", *FIGURES], rows


def _read_runs(folders: Sequence[Path]) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    found: dict[Path, Path] = {}
    for folder in folders:
        if not (configs := sorted(folder.rglob(CONFIG_NAME))):
            raise ValueError(f"There is no run in {folder}.")
        found |= {config.parent.resolve(): config.parent for config in configs}
    runs = []
    for run in found.values():
        try:
            metrics = json.loads((run / METRICS_NAME).read_bytes())
        except (FileNotFoundError, json.JSONDecodeError):
            log.warning("%s is not finished, and is left out.", run)
            continue
        runs.append(({k: v for k, v in dotted(read_config(run)).items() if k not in IRRELEVANT}, metrics))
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
            return ["model", "optimizer"]
        return [group] if group != name else []

    names = dict.fromkeys(name for run in runs for name in run)
    return sorted(
        (name for name in names if varies(name, choices_behind(name))), key=lambda name: "." in name
    )


def _pooled(members: list[dict[str, Any]], key: str, scale: float, style: str) -> str:
    values = [scale * metrics[key] for metrics in members if metrics.get(key) is not None]
    if len(values) < 2:
        return f"{values[0]:{style}}" if values else "-"
    return f"{statistics.fmean(values):{style}} ± {statistics.stdev(values):{style}}"
