"""Training on generated Parquet shards of 50 columns: memory against rows, and two ranks beside
one."""

import json
import os
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

import numpy as np
import pandas as pd

from scripts.helpers.common import print_table, run_parts

SHARD_ROWS = 250_000


def write_shards(folder: Path, rows: int) -> None:
    """Three classes, decided by products and waves of six columns and some noise. Each file is
    sorted."""
    folder.mkdir()
    for shard in range(rows // SHARD_ROWS):
        rng = np.random.default_rng(shard)
        x = rng.standard_normal((SHARD_ROWS, 50), dtype=np.float32)
        logits = np.stack(
            [x[:, 0] * x[:, 1], np.sin(3 * x[:, 2]) + x[:, 3], np.abs(x[:, 4]) * x[:, 5]], axis=1
        )
        table = (
            pd.DataFrame(x)
            .add_prefix("c")
            .assign(label=(4 * logits + rng.gumbel(size=logits.shape)).argmax(1))
        )
        table.sort_values("label").to_parquet(
            folder / f"{shard}.parquet", index=False, row_group_size=50_000
        )


def train(shards: Path, ranks: int, threads: int, *overrides: str) -> dict[str, float]:
    out = Path(tempfile.mkdtemp(dir=shards.parent))
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
    ]
    command = [
        "-m",
        "softmmp_torch",
        "train",
        "--data",
        shards,
        "--out",
        out,
        f"data.root={shards.parent}",
        *overrides,
    ]
    started, quiet = (
        time.perf_counter(),
        {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL},
    )
    process = subprocess.Popen(
        [sys.executable, *launcher * (ranks > 1), *command],
        env=os.environ | {"OMP_NUM_THREADS": str(threads)},
        **quiet,
    )
    peak = os.wait4(process.pid, 0)[2].ru_maxrss / 1e6
    lines = (out / "train.log").read_text().splitlines()
    times = [
        datetime.strptime(line[:23], "%Y-%m-%d %H:%M:%S,%f")
        for line in lines
        if "Map step" in line or "sample of" in line
    ]
    return {
        "seconds": time.perf_counter() - started,
        "peak": peak,
        "map": (times[-1] - times[0]).total_seconds(),
        "error": 100 * json.loads((out / "metrics.json").read_text())["test_error"],
    }


def memory(root: Path) -> None:
    rows = []
    for count in 1_000_000, 10_000_000:
        with tempfile.TemporaryDirectory() as folder:
            write_shards(Path(folder, "shards"), count)
            run = train(Path(folder, "shards"), 1, 2)
        rows.append(
            [
                f"{count:,}",
                *(f"{run[k]:.0f}" for k in ("seconds", "map")),
                f"{run['peak']:.2f}",
                f"{run['error']:.1f}",
            ]
        )
    print_table(
        "A default run",
        ["Rows", "Seconds", "Of those, the map", "Peak (GB)", "Test error (%)"],
        rows,
    )


def ranks(root: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_shards(Path(folder, "shards"), 10_000_000)
        runs = {
            count: train(Path(folder, "shards"), count, 1, "model.map=network", "max_iter=0")
            for count in (1, 2)
        }
    rows = [
        [n, f"{r['map']:.0f}", f"{runs[1]['map'] / r['map']:.2f}×", f"{r['error']:.1f}"]
        for n, r in runs.items()
    ]
    print_table(
        "10,000,000 rows, a thread a rank",
        ["Ranks", "The map (s)", "Speed", "Test error (%)"],
        rows,
    )


if __name__ == "__main__":
    run_parts(__doc__, [memory, ranks])
