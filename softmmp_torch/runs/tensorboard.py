"""A run's TensorBoard events. All runs use the same tags, so that they overlay."""

import io
import time
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from softmmp_torch.runs import figures

MAX_CLASS_CURVES = 64


class TensorBoardLogger:
    def __init__(self, folder: Path, first_step: int) -> None:
        # TensorBoard reads files in the order of their names, which tell the time only to the second.
        while any(folder.glob(f"events.out.tfevents.{int(time.time())}.*")):
            time.sleep(0.05)
        # Whatever a killed run logged from `first_step` on is about to be logged again.
        self.writer = SummaryWriter(str(folder), purge_step=first_step, flush_secs=10)

    def log_scalars(self, scalars: dict[str, float], step: int) -> None:
        per_class = [tag for tag in scalars if "_per_class/" in tag]
        skipped = set(per_class[MAX_CLASS_CURVES:])
        for tag, value in scalars.items():
            if tag not in skipped:
                self.writer.add_scalar(tag, value, step)

    def log_metric_search(self, values: list[float]) -> None:
        for generation, value in enumerate(values):
            self.writer.add_scalar("metric/val", value, generation)

    def log_figure(self, name: str, figure: Figure, step: int) -> None:
        figures.save(figure, png := io.BytesIO())
        self.writer.add_image(name, np.asarray(Image.open(png).convert("RGB")), step, dataformats="HWC")

    def log_result(self, settings: dict[str, Any], metrics: dict[str, float], step: int) -> None:
        """The run's row in the HParams tab."""
        plain = {k: v if isinstance(v, bool | int | float) else str(v) for k, v in settings.items()}
        finals = {f"final/{name}": value for name, value in metrics.items()}
        # The first summary would fix the tab's columns, and hide those of other optimizers.
        for summary in hparams(plain, finals)[1:]:
            self.writer._get_file_writer().add_summary(summary, step)
        for tag, value in finals.items():
            self.writer.add_scalar(tag, value, step)
