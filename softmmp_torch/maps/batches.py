"""Mini-batches for all folds' perceptrons, from memory or from a stream."""

import itertools
import math
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import torch
from scipy import sparse
from torch import Tensor

from softmmp_torch import distributed
from softmmp_torch.devices import seeded
from softmmp_torch.features.sparse import SparseFeatures
from softmmp_torch.maps.base import MapData
from softmmp_torch.maps.perceptron import Perceptron

MAX_KEPT_INPUTS = 2**25


class Batch(NamedTuple):
    """This rank's part of a batch."""

    x: Any
    """`[folds, samples, inputs]`: the inputs of each fold's first layer. Or a sparse matrix with
    those as its diagonal blocks."""
    labels: Tensor
    weights: Tensor
    """`[folds, samples]`, with 0 where a fold holds a sample out."""
    share: float
    """This part's share of the whole batch. The ranks' gradients are added up with these
    weights."""


def batches(
    data: MapData, network: Perceptron, size: int, done: int, steps: int
) -> Generator[Batch, None, None]:
    """The batches after number `done`. Each depends only on its number, so a fit can resume
    anywhere."""
    if data.stream:
        for x, labels, weights in _streamed(data, size, done, steps):
            yield Batch(network.inputs(x), labels, weights, len(labels) / size)
        return
    folds = data.folds
    augmentations, samples, _ = data.features.shape
    seed = data.generator.initial_seed()
    read = input_reader(data, network, slice(None))
    weights = folds.weights / folds.sample_weights.mean()
    for drawn in shuffled(augmentations * samples, size, seed, done, steps):
        own = distributed.shard(drawn)
        rows = own.to(weights.device) % samples
        yield Batch(read(own), folds.labels[rows], weights[:, rows], len(rows) / size)


def input_reader(data: MapData, network: Perceptron, rows: Any) -> Callable[[Tensor], Any]:
    """A function from places among these rows, and their copies, to a `Batch.x`.

    The inputs are worked out once, unless they are too many.
    """
    folds = range(data.folds.n_folds)
    if isinstance(data.features, SparseFeatures):
        blocks = [network.members(fold).inputs(data.scaled_rows(fold, rows)) for fold in folds]
        whole = sparse.csr_array(sparse.block_diag(blocks))
        starts = blocks[0].shape[0] * torch.tensor(folds)[:, None]
        return lambda places: whole[(starts + places).flatten().numpy()]
    x = torch.stack([data.scaled(fold, rows, len(data.features)) for fold in folds]).flatten(1, 2)
    is_kept = network.inputs(x[:, :1]).numel() * x.shape[1] <= MAX_KEPT_INPUTS
    flat = (network.inputs(x) if is_kept else x).flatten(0, 1)
    starts = x.shape[1] * torch.tensor(folds)[:, None]

    def read(places: Tensor) -> Tensor:
        own = flat.index_select(0, (starts + places).flatten().to(flat.device))
        own = own.unflatten(0, (len(folds), len(places)))
        return own if is_kept else network.inputs(own)

    return read


def _streamed(data: MapData, size: int, done: int, steps: int) -> Iterator[tuple[Tensor, ...]]:
    """Each of the stream's parts is a random sample of this rank's rows, and serves an equal run of
    steps."""
    assert data.stream is not None
    device = data.features.device
    folds = torch.arange(data.folds.n_folds)[:, None]
    with data.stream.open(data.folds.held_out_by, data.scalings[0].origin) as parts:
        own = math.ceil(size * parts.rows / parts.all_rows)
        # Several passes take the parts in turn, lest each be learned by heart before the next.
        visits = (
            parts.count * max(1, round(steps * size / data.stream.rows)) if parts.count > 1 else 1
        )
        ends = [steps * visit // visits for visit in range(visits + 1)]
        for visit, (first, last) in enumerate(itertools.pairwise(ends)):
            if last > max(first, done):
                features, labels, weights, held_out_by = parts.read(visit % parts.count)
                seed = data.generator.initial_seed() + visit
                # Whole batches that add up to the part, so that no row is left over.
                even = len(labels) / max(1, min(last - first, round(len(labels) / max(1, own))))
                for rows in shuffled(len(labels), even, seed, max(0, done - first), last - first):
                    x = features[rows].to(device)
                    trained = weights[rows] * (held_out_by[rows] != folds)
                    scaled = torch.stack([scaling(x).float() for scaling in data.scalings])
                    yield scaled, labels[rows].to(device), trained.to(device)


def shuffled(samples: int, size: float, seed: int, done: int, steps: int) -> Iterator[Tensor]:
    """The rows of each batch after number `done`, in a new order for each epoch."""
    per_epoch = max(1, int(samples / max(1, size) + 1e-9))
    order = None
    for step in range(done, steps):
        epoch, place = divmod(step, per_epoch)
        if order is None or not place:
            order = torch.randperm(samples, generator=seeded(seed, f"epoch {epoch}"))
        yield order[round(place * size) : round((place + 1) * size)]
