"""Run folders. A run takes a new or empty one, so no earlier run is ever overwritten."""

import itertools
import time
from pathlib import Path

LOG_NAME = "train.log"
METRICS_NAME = "metrics.json"
CHECKPOINT_NAME = "checkpoint.safetensors"


def claim(out: Path | None, title: str) -> Path:
    """Make `out`, or else a folder under `runs/` that is named by the time and `title`."""
    if out is not None:
        out.mkdir(parents=True, exist_ok=True)
        if any(out.iterdir()):
            raise ValueError(
                f"{out} is not empty. Choose another --out, or go on with a run there by --resume."
            )
        return out
    stem = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{title}"
    for number in itertools.count(1):
        folder = Path("runs", stem if number == 1 else f"{stem}_{number}")
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            if not folder.exists():
                raise
        else:
            break
    return folder
