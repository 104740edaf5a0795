"""A run under `torchrun`. Rank 0 leads: it alone reads the run folder, prints and writes.

It hands the other ranks a `Job`. They read the data, or their share of it, and join in the fit.
"""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from softmmp_torch import distributed
from softmmp_torch.data.splits import fingerprint
from softmmp_torch.devices import resolve_device
from softmmp_torch.runs.config import build_classifier
from softmmp_torch.runs.inputs import fit_on, load_splits
from softmmp_torch.storage.folders import Config


@dataclass(frozen=True)
class Job:
    config: Config
    resume: dict[str, Tensor] | None


def run_on_ranks(command: Callable[[], None]) -> None:
    """Run `command` on rank 0, and the jobs that it hands out on the others."""
    with distributed.process_group():
        if torch.distributed.get_rank() == 0:
            command()
            distributed.broadcast(None)
        else:
            logging.getLogger("softmmp_torch").setLevel(logging.ERROR)
            while job := distributed.broadcast(None):
                _assist(job)


def broadcast_job(job: Job) -> None:
    if distributed.world_size() > 1:
        _check_device(job.config["device"])
        distributed.broadcast(job)


def check_same_data(digest: str) -> None:
    if others := [rank for rank, each in enumerate(distributed.gather(digest)) if each != digest]:
        raise ValueError(f"Rank {others[0]} found other training data than rank {distributed.rank()}.")


def _assist(job: Job) -> None:
    _check_device(job.config["device"])
    train, _, remainder = load_splits(job.config, job.resume)
    check_same_data(fingerprint(train))
    fit_on(build_classifier(job.config), train, job.config["data"], job.resume, stream=remainder)


def _check_device(name: str) -> None:
    device = resolve_device(name)
    too_few = int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count()
    if device.type == "cuda" and (too_few or device.index is not None):
        raise ValueError(
            "Each process needs a card of its own: start fewer with device=cuda, or use device=cpu."
        )
