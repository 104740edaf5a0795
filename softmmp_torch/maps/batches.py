"""Mini-batches for the network map: from memory, or from a stream of more rows than memory holds."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from softmmp_torch import distributed
from softmmp_torch.devices import seeded
from softmmp_torch.maps.base import MapData


class Batch(NamedTuple):
    """This rank's part of a batch."""

    x: Tensor
    """`[folds, samples, columns]`, through each fold's scaling."""
    labels: Tensor
    weights: Tensor
    """`[folds, samples]`, with 0 where a fold holds a sample out."""
    share: float
    """This part's share of the whole batch. The ranks' gradients are added up with these weights."""


def batches(data: MapData, size: int, done: int, steps: int) -> Iterator[Batch]:
    """The batches after number `done`. Each depends only on its number, so a fit can resume anywhere."""
    for x, labels, weights in (_streamed if data.stream else _from_memory)(data, size, done, steps):
        yield Batch(x, labels, weights, len(labels) / size)


def _from_memory(data: MapData, size: int, done: int, steps: int) -> Iterator[tuple[Tensor, ...]]:
    folds, (augmentations, samples, _) = data.folds, data.features.shape
    x = torch.stack(
        [data.scaled(fold, slice(None), augmentations).flatten(0, 1) for fold in range(folds.n_folds)]
    )
    weights = folds.weights / folds.sample_weights.mean()
    for rows in _shuffled(augmentations * samples, size, data.generator.initial_seed(), done, steps):
        rows = distributed.shard(rows).to(x.device)
        yield x[:, rows], folds.labels[rows % samples], weights[:, rows % samples]


def _streamed(data: MapData, size: int, done: int, steps: int) -> Iterator[tuple[Tensor, ...]]:
    """Each of the stream's parts is a random sample of this rank's rows, and serves an equal run of steps."""
    assert data.stream is not None
    device, folds = data.features.device, torch.arange(data.folds.n_folds)[:, None]
    with data.stream.open(data.folds.held_out_by, data.scalings[0].origin) as parts:
        own = math.ceil(size * parts.rows / parts.all_rows)
        # Several passes take the parts in turn, lest each be learned by heart before the next.
        visits = parts.count * max(1, round(steps * size / data.stream.rows)) if parts.count > 1 else 1
        for visit, (first, last) in enumerate(
            itertools.pairwise(steps * v // visits for v in range(visits + 1))
        ):
            if last > max(first, done):
                features, labels, weights, held_out_by = parts.read(visit % parts.count)
                seed = data.generator.initial_seed() + visit
                # Whole batches that add up to the part, so that no row is left over.
                even = len(labels) / max(1, min(last - first, round(len(labels) / max(1, own))))
                for rows in _shuffled(len(labels), even, seed, max(0, done - first), last - first):
                    x, trained = features[rows].to(device), weights[rows] * (held_out_by[rows] != folds)
                    scaled = torch.stack([scaling(x).float() for scaling in data.scalings])
                    yield scaled, labels[rows].to(device), trained.to(device)


def _shuffled(samples: int, size: float, seed: int, done: int, steps: int) -> Iterator[Tensor]:
    per_epoch, order = max(1, int(samples / max(1, size) + 1e-9)), None
    for step in range(done, steps):
        epoch, place = divmod(step, per_epoch)
        if order is None or not place:
            order = torch.randperm(samples, generator=seeded(seed, f"epoch {epoch}"))
        yield order[round(place * size) : round((place + 1) * size)]
