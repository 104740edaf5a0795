"""How long the commands take, beside the imports that they cannot avoid."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from scripts.helpers.common import print_table, run_parts
from softmmp_torch.cli import WAITING

SOFTMMP = sys.executable, "-m", "softmmp_torch"


def seconds(*commands: tuple[str | Path, ...], **settings: str) -> float:
    """Until all of them, started together, have ended."""
    environment = {
        name: value for name, value in os.environ.items() if name not in WAITING
    } | settings
    started = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    for process in [subprocess.Popen(command, env=environment, **quiet) for command in commands]:
        if process.wait():
            raise subprocess.CalledProcessError(process.returncode, process.args)
    return time.perf_counter() - started


def start_up(root: Path) -> None:
    table, runs = root / "tables" / "penguins.csv", []
    for _ in range(5):
        with tempfile.TemporaryDirectory() as run:
            floor = seconds((sys.executable, "-c", "import torch, pandas, sklearn.base"))
            train = seconds(
                (*SOFTMMP, "train", "--data", table, "--label", "species", "--out", run)
            )
            fit = json.loads(Path(run, "metrics.json").read_bytes())["fit_seconds"]
            runs.append([floor, train, train - fit, seconds((*SOFTMMP, "predict", run, table))])
    medians = [statistics.median(column) for column in zip(*runs, strict=True)]
    names = (
        "Importing torch, pandas and `sklearn.base`",
        "`train`",
        "`train`, less its fit",
        "`predict`",
    )
    rows = [
        [name, f"{each:.1f}", f"{each / medians[0]:.2f}"]
        for name, each in zip(names, medians, strict=True)
    ]
    print_table("On penguins", ["Work", "Seconds", "Ratio"], rows)


def busy_machine(root: Path) -> None:
    rows = []
    for name, settings in ("Asleep, the default", {}), ("Spinning", {"GOMP_SPINCOUNT": "300000"}):
        with tempfile.TemporaryDirectory() as folder:
            alone, *pair = ((*SOFTMMP, "train", "--out", Path(folder, run)) for run in "abc")
            one, two = seconds(alone, **settings), seconds(*pair, **settings)
        rows.append([name, f"{one:.1f}", f"{two:.1f}", f"{two / one:.1f}"])
    print_table(
        "The default `train`", ["Idle threads", "One run (s)", "Two at once (s)", "Ratio"], rows
    )


if __name__ == "__main__":
    run_parts(__doc__, [start_up, busy_machine])
