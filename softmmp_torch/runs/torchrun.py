"""A run under `torchrun`. Rank 0 leads: it alone reads the run folder, prints and writes.

It hands the other ranks the config and the checkpoint. They read the data, or their share of it, and join in
the fit.
"""

import logging
import os
from collections.abc import Callable

import torch

from softmmp_torch import distributed
from softmmp_torch.devices import resolve_device
from softmmp_torch.runs.config import build_classifier
from softmmp_torch.runs.inputs import fit_on, load_splits
from softmmp_torch.storage.checkpoint import Checkpoint
from softmmp_torch.storage.folders import Config


def run_on_ranks(command: Callable[[], None]) -> None:
    """Run `command` on rank 0, and the jobs that it hands out on the others."""
    with distributed.process_group():
        if torch.distributed.get_rank() == 0:
            command()
            distributed.broadcast(None)
        else:
            logging.getLogger("softmmp_torch").setLevel(logging.ERROR)
            while job := distributed.broadcast(None):
                _assist(*job)


def broadcast_job(config: Config, checkpoint: Checkpoint) -> None:
    if distributed.world_size() > 1:
        _check_device(config["device"])
        distributed.broadcast((config, checkpoint))


def same_on_all_ranks(digest: str) -> str:
    if others := [rank for rank, each in enumerate(distributed.gather(digest)) if each != digest]:
        raise ValueError(f"Rank {others[0]} found other training data than rank {distributed.rank()}.")
    return digest


def _assist(config: Config, checkpoint: Checkpoint) -> None:
    _check_device(config["device"])
    splits = load_splits(config, checkpoint.reader)
    same_on_all_ranks(splits.digest)
    fit_on(build_classifier(config), splits, config["data"], checkpoint)


def _check_device(name: str) -> None:
    device = resolve_device(name)
    too_few = int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count()
    if device.type == "cuda" and (too_few or device.index is not None):
        raise ValueError(
            "Each process needs a card of its own: start fewer with device=cuda, or use device=cpu."
        )
