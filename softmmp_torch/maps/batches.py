"""Training in mini-batches: the batches of all folds, from memory or from a stream, and Adam's
steps."""

import itertools
import math
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import torch
from scipy import sparse
from torch import Tensor
from torch.optim.adam import adam

from softmmp_torch import distributed
from softmmp_torch.devices import seeded
from softmmp_torch.features.encoder import Role
from softmmp_torch.features.sparse import to_sparse
from softmmp_torch.maps.base import MapData

WARM_UP = 0.1
ADAM: Any = {
    "beta1": 0.9,
    "beta2": 0.99,
    "eps": 1e-8,
    "weight_decay": 0,
    "amsgrad": False,
    "maximize": False,
}
MAX_KEPT_INPUTS = 2**25


class OneCycleAdam:
    """Adam, with a rate that rises and then falls along a cosine. The ranks' gradients are added
    up.

    It uses torch's functional form. The class would import a compiler, and take longer than a small
    fit.
    """

    def __init__(self, parameters: list[Any], steps: int, peak: float) -> None:
        self.parameters = parameters
        self.steps = steps
        self.peak = peak
        self.moments = {
            f"{kind}.{i}": torch.zeros_like(p) for kind in "mv" for i, p in enumerate(parameters)
        }

    def rate(self, step: int) -> float:
        return self.peak * min(
            step / self.steps / WARM_UP, (1 + math.cos(math.pi * step / self.steps)) / 2
        )

    def step(self, loss: Tensor, step: int) -> None:
        """Take step number `step`, counted from 1."""
        with distributed.connected():
            own = torch.autograd.grad(loss, self.parameters)
        gradients = [gradient.contiguous() for gradient in distributed.all_reduce_many(own)]
        moments = list(self.moments.values())
        count = len(self.parameters)
        means = moments[:count]
        squares = moments[count:]
        steps = list(moments[0].new_full([count], step - 1))
        adam(
            self.parameters,
            gradients,
            means,
            squares,
            [],
            steps,
            lr=self.rate(step),
            fused=True,
            **ADAM,
        )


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
    data: MapData, inputs: Callable[[Tensor], Tensor], size: int, done: int, steps: int
) -> Generator[Batch, None, None]:
    """The batches after number `done`. Each depends only on its number, so a fit can resume
    anywhere.

    `inputs` takes scaled samples `[folds, samples, columns]`.
    """
    if data.stream:
        for x, labels, weights in _streamed(data, size, done, steps):
            yield Batch(inputs(x), labels, weights, len(labels) / size)
        return
    folds = data.folds
    augmentations, samples, _ = data.features.shape
    seed = data.generator.initial_seed()
    read = _reader(data, inputs)
    weights = folds.weights / folds.sample_weights.mean()
    for drawn in shuffled(augmentations * samples, size, seed, done, steps):
        own = distributed.shard(drawn)
        rows = own.to(weights.device) % samples
        yield Batch(read(own), folds.labels[rows], weights[:, rows], len(rows) / size)


def _reader(data: MapData, inputs: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Any]:
    """A function from row numbers to their inputs. Those are worked out once, unless they are too
    many."""
    folds = range(data.folds.n_folds)
    augmentations = len(data.features)
    device = data.features.device

    def scaled(rows: slice) -> Tensor:
        return torch.stack([data.scaled(fold, rows, augmentations) for fold in folds])

    if (data.roles == Role.N_GRAM).any():
        parts = ([*map(to_sparse, inputs(scaled(rows)[:, 0]))] for rows in data.blocks())
        matrices = [sparse.vstack(own, "csr") for own in zip(*parts, strict=True)]
        return lambda rows: sparse.block_diag([matrix[rows.numpy()] for matrix in matrices], "csr")
    x = scaled(slice(None)).flatten(1, 2)
    is_kept = inputs(x[:, :1]).numel() * x.shape[1] <= MAX_KEPT_INPUTS
    flat = (inputs(x) if is_kept else x).flatten(0, 1)
    starts = x.shape[1] * torch.tensor(folds)[:, None]

    def read(rows: Tensor) -> Tensor:
        own = flat.index_select(0, (starts + rows).flatten().to(device)).unflatten(
            0, (len(folds), -1)
        )
        return own if is_kept else inputs(own)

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
