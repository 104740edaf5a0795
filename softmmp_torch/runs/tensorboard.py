"""A run's TensorBoard events. All runs use the same tags, so that they overlay."""

import io
import signal
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from PIL import Image
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

MAX_CLASS_CURVES = 64


@contextmanager
def signals_deferred() -> Iterator[None]:
    """An interrupt inside TensorBoard's queue can leave its lock held, and closing would then hang."""
    caught: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda number, _: caught.append(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if caught:
            signal.raise_signal(caught[0])


class TensorBoardLogger:
    def __init__(self, folder: Path, first_step: int) -> None:
        # TensorBoard reads files in the order of their names, which tell the time only to the second.
        while any(folder.glob(f"events.out.tfevents.{int(time.time())}.*")):
            time.sleep(0.05)
        # Whatever a killed run logged from `first_step` on is about to be logged again.
        self.writer = SummaryWriter(str(folder), purge_step=first_step, flush_secs=10)

    def log_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        skipped = set([tag for tag in scalars if "_per_class/" in tag][MAX_CLASS_CURVES:])
        self._add([(step, _summary({tag: v for tag, v in scalars.items() if tag not in skipped}))])

    def log_curves(self, curves: Mapping[str, Sequence[float]], first_step: int = 0) -> None:
        points = enumerate(zip(*curves.values(), strict=True), first_step)
        self._add([(step, _summary(dict(zip(curves, values, strict=True)))) for step, values in points])

    def log_picture(self, name: str, png: bytes, step: int) -> None:
        width, height = Image.open(io.BytesIO(png)).size
        image = Summary.Image(width=width, height=height, colorspace=4, encoded_image_string=png)
        self._add([(step, Summary(value=[Summary.Value(tag=name, image=image)]))])

    def log_result(self, settings: dict[str, Any], metrics: dict[str, float], step: int) -> None:
        """The run's row in the HParams tab."""
        plain = {k: v if isinstance(v, bool | int | float) else str(v) for k, v in settings.items()}
        finals = {f"final/{name}": value for name, value in metrics.items()}
        # The first summary would fix the tab's columns, and hide those of other optimizers.
        self._add([(step, summary) for summary in (*hparams(plain, finals)[1:], _summary(finals))])

    @signals_deferred()
    def flush(self) -> None:
        self.writer.flush()

    @signals_deferred()
    def _add(self, summaries: Sequence[tuple[int, Summary]]) -> None:
        for step, summary in summaries:
            self.writer._get_file_writer().add_summary(summary, step)


def _summary(scalars: Mapping[str, float]) -> Summary:
    return Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()])
