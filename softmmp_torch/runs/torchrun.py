"""A run under `torchrun`. Rank 0 leads: it alone reads the run folder, prints and writes.

It hands the other ranks the config and the checkpoint. They read the data, or their share of it,
and join in the fit.
"""

import hashlib
import logging
import os
from collections.abc import Callable

import numpy as np
import pandas as pd
import torch

from softmmp_torch import distributed
from softmmp_torch.data.survey import as_rows
from softmmp_torch.devices import resolve_device
from softmmp_torch.readers.samples import Samples
from softmmp_torch.runs.config import build_model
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


def check_same_data(train: Samples) -> None:
    """Refuse to go on if the ranks have read different files."""
    if distributed.world_size() == 1:
        return
    own = _digest(train)
    if others := [rank for rank, each in enumerate(distributed.gather(own)) if each != own]:
        raise ValueError(
            f"Rank {others[0]} found other training data than rank {distributed.rank()}."
        )


def _digest(samples: Samples) -> bytes:
    x = samples.x
    if isinstance(x, pd.DataFrame):
        x = pd.util.hash_pandas_object(x.map(str)).to_numpy()
    return hashlib.sha256(np.asarray(samples.y).tobytes() + as_rows(x).tobytes()).digest()


def _assist(config: Config, checkpoint: Checkpoint) -> None:
    _check_device(config["device"])
    model = build_model(config)
    splits = load_splits(config, model.features, checkpoint)
    check_same_data(splits.train)
    fit_on(model, splits, config, checkpoint)


def _check_device(name: str) -> None:
    device = resolve_device(name)
    too_few = int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count()
    if device.type == "cuda" and (too_few or device.index is not None):
        raise ValueError(
            "Each process needs a GPU of its own: start fewer with device=cuda, or use device=cpu."
        )
