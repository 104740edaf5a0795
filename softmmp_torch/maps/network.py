"""The network map: a small multilayer perceptron with a linear shortcut, trained through the
Soft-MMP head.

It holds no training samples, and learns in mini-batches. So it alone can use more rows than fit in
memory.
"""

import math
from contextlib import closing
from typing import Any

import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from softmmp_torch import distributed
from softmmp_torch.data.folds import brier_score
from softmmp_torch.devices import seeded
from softmmp_torch.features.encoder import Role
from softmmp_torch.linalg import matmul
from softmmp_torch.maps.base import FoldMaps, Map, MapData
from softmmp_torch.maps.batches import Batch, OneCycleAdam, batches
from softmmp_torch.maps.binning import Ramps, fit_ramps
from softmmp_torch.maps.feature_weights import MAX_LANDMARKS
from softmmp_torch.maps.pca import normalised
from softmmp_torch.nn.soft_mmp_head import SoftMMPHead
from softmmp_torch.nn.tiling import in_tiles, part_size
from softmmp_torch.progress import Progress, train_in_rounds
from softmmp_torch.states import FittedModule, flatten, group

MIN_ROWS = 10_000
"""With fewer, a kernel does as well, unless the features are a text's."""
HIDDEN, MIN_OUTPUTS = 64, 16
LEARNING_RATE = 0.015
FIRST_DECAY, DECAY_GROWTH = 0.05, 2.0
"""The weight decay grows at each review that finds the network overfitting."""
EPOCHS, MIN_STEPS, MAX_STEPS = 20, 200, 1500
"""Past `MAX_STEPS`, there are only as many as it takes to see every row once."""
BATCH_SIZE, STREAM_BATCH_SIZE, MAX_BATCH_VALUES = 512, 1024, 2**19
"""A long stream gets larger batches before it gets more steps: ranks wait for each other at every
step."""
REVIEW_EVERY, MAX_REVIEWS, REVIEW_SAMPLES = 50, 50, 4000


class Perceptron(FittedModule):
    """A multilayer perceptron. With a leading axis of folds on every tensor, it is one for each
    fold."""

    ramps: Ramps
    centres: Tensor
    scales: Tensor
    first: Tensor
    """`[inputs, hidden + outputs]`: the first layer beside the shortcut."""
    first_biases: Tensor
    second: Tensor
    second_biases: Tensor
    last: Tensor

    def forward(self, scaled: Tensor) -> Tensor:
        return self.of_inputs(self.inputs(scaled))

    def inputs(self, scaled: Tensor) -> Tensor:
        """What the first layer takes: the standardised columns, and the ramps."""
        x = (scaled - self.centres) * self.scales
        return torch.cat([x, self.ramps(scaled)], dim=-1) if self.ramps.columns.shape[-1] else x

    def of_inputs(self, x: Any) -> Tensor:
        sums = _Product.apply(x, self.first) if self.first.requires_grad else matmul(x, self.first)
        hidden, shortcut = (sums + self.first_biases).tensor_split([self.second.shape[-1]], dim=-1)
        hidden = (hidden.relu() @ self.second + self.second_biases).relu()
        return hidden @ self.last + shortcut


class _Product(torch.autograd.Function):
    """Nearly all the work: through `matmul` it is faster than autograd's own. `x` may be sparse."""

    @staticmethod
    def forward(context: Any, x: Any, weights: Tensor) -> Tensor:
        context.x = x.detach() if isinstance(x, Tensor) else x
        context.weights = weights.detach()
        return (matmul if isinstance(x, Tensor) else _sparse_product)(context.x, context.weights)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, Tensor]:
        x = context.x
        of_x = matmul(grad, context.weights.mT) if context.needs_input_grad[0] else None
        return of_x, matmul(grad.mT, x).mT if isinstance(x, Tensor) else _sparse_product(
            x.T.tocsr(), grad
        )


def _sparse_product(blocks: sparse.csr_array, dense: Tensor) -> Tensor:
    """Each fold's diagonal block, times its matrix in `dense`."""
    parts = blocks.indices, blocks.indptr[:-1], blocks.data
    places, starts, values = (torch.from_numpy(part).to(dense.device) for part in parts)
    rows = dense.flatten(0, 1).contiguous()
    sums = functional.embedding_bag(places, rows, starts, mode="sum", per_sample_weights=values)
    return sums.unflatten(0, (len(dense), -1))


class NetworkMap(Map):
    NAME = "network"
    SEPARATES_CLASSES = ALIGNS_AXES = True

    perceptron: Perceptron

    @classmethod
    def suits(cls, data: MapData) -> bool:
        augmentations, samples, _ = data.features.shape
        enough = MAX_LANDMARKS if data.embedded.any() else MIN_ROWS
        return augmentations == 1 and (bool(data.stream) or samples >= enough)

    @classmethod
    def fit(cls, data: MapData) -> FoldMaps:
        trained = _train(data).state_dict()
        maps = []
        for fold, scaling in enumerate(data.scalings):
            network = Perceptron.from_state_dict(
                {name: t[fold].clone() for name, t in trained.items()}
            )
            scaled, labels = data.training_set(fold)
            z = cls(scaling=scaling, perceptron=network).transform(scaled)
            # The usual centring and scaling of a map's output go into the last layers.
            projection = normalised(torch.eye(z.shape[1], device=z.device), z, labels)
            for weights in (
                network.last,
                network.first[:, HIDDEN:],
                network.first_biases[:, HIDDEN:],
            ):
                weights *= projection.matrix[0, 0]
            network.first_biases[:, HIDDEN:] -= projection.shift
            maps.append(cls(scaling=scaling, perceptron=network))
        return FoldMaps(list(maps), data)

    def transform(self, scaled: Tensor) -> Tensor:
        return in_tiles(self.perceptron, scaled, 4 * len(self.perceptron.first))


class Learner(nn.Module):
    """All folds' networks as one batch, each with its own head. Calling it gives the losses."""

    decay: Tensor
    best: Tensor

    def __init__(self, data: MapData) -> None:
        super().__init__()
        classes = data.folds.n_classes
        outputs = min(data.n_network_features, max(MIN_OUTPUTS, classes))
        saved = group(data.resume or {}, "learner.network")
        self.network = (
            Perceptron.from_state_dict(saved) if saved else _initial_network(data, outputs)
        )
        for name in "first", "first_biases", "second", "second_biases", "last":
            setattr(self.network, name, nn.Parameter(getattr(self.network, name)))
        with torch.random.fork_rng(devices=[]):
            self.head = SoftMMPHead(outputs, classes).stacked(data.folds.n_folds)
        self.head.product = _Product.apply
        # Any other process group is the user's.
        self.head.sums_across_ranks = distributed.world_size() > 1
        self.register_buffer("decay", torch.tensor(FIRST_DECAY))
        self.register_buffer("best", torch.full((2,), torch.inf))

    def forward(self, batch: Batch) -> Tensor:
        return self.head.loss(self.network.of_inputs(batch.x), batch.labels, batch.weights)

    def review(self, x: Tensor, labels: Tensor, weights: Tensor) -> float:
        """The Brier score of samples that fold 1 holds out, given as every fold's inputs.

        Fold 0 trains on them. If it does better on them than ever while fold 1 does not, both
        overfit.
        """
        scores = self.head(self.network.of_inputs(x))
        brier = distributed.broadcast(
            torch.tensor([brier_score(s, labels, weights) for s in scores[:2]])
        )
        seen, unseen = (brier < self.best.cpu()).tolist()
        self.decay *= DECAY_GROWTH if seen and not unseen else 1
        self.best.copy_(self.best.cpu().minimum(brier))
        return float(brier[1])


def _initial_network(data: MapData, outputs: int) -> Perceptron:
    ramps = []
    centres = []
    scales = []
    for fold in range(data.folds.n_folds):
        scaled, labels = data.training_set(fold)
        is_n_gram = functional.pad(
            data.roles == Role.N_GRAM, (0, scaled.shape[1] - len(data.roles))
        )
        ramps.append(fit_ramps(scaled, labels, data.own_units(scaled.shape[1])).state_dict())
        centres.append(scaled.mean(0, keepdim=True).masked_fill(is_n_gram, 0))
        scales.append(data.standardising_scales(scaled)[None])
    stacked = {
        name: pad_sequence([own[name] for own in ramps], batch_first=True) for name in ramps[0]
    }
    inputs = scaled.shape[1] + stacked["columns"].shape[1]
    generator = seeded(data.generator.initial_seed(), "network")

    def layer(inputs: int, width: int, deviation: float) -> Tensor:
        weights = deviation * torch.randn(inputs, width, generator=generator)
        return weights.to(scaled).repeat(len(ramps), 1, 1)

    return Perceptron(
        ramps=Ramps(**stacked),
        centres=torch.stack(centres),
        scales=torch.stack(scales),
        first=layer(inputs, HIDDEN + outputs, inputs**-0.5),
        first_biases=layer(1, HIDDEN + outputs, 0),
        second=layer(HIDDEN, HIDDEN, HIDDEN**-0.5),
        second_biases=layer(1, HIDDEN, 0),
        last=layer(HIDDEN, outputs, HIDDEN**-0.5),
    )


class MapTraining:
    """The `Training` of the network map, on mini-batches by Adam."""

    def __init__(self, data: MapData) -> None:
        device = data.features.device
        self.folds = data.folds
        self.learner = Learner(data).to(device)
        batch_size, self.steps = _schedule(data)
        self.adam = OneCycleAdam(list(self.learner.parameters()), self.steps, LEARNING_RATE)
        self.first_step = 0
        self.loss = torch.tensor(torch.nan)
        if data.resume:
            self.learner.load_state_dict(group(data.resume, "learner"))
            self.adam.moments |= group(data.resume, "moments", device)
            self.first_step = int(data.resume["map_step"])
            self.loss = data.resume.get("map_loss", self.loss)

        inputs = self.learner.network.inputs
        self.held = data.held_out_rows(min(REVIEW_SAMPLES, part_size(data.features.shape[2]) // 4))
        by_fold = [data.scaled(fold, self.held, 1) for fold in range(self.folds.n_folds)]
        self.unseen = inputs(torch.cat(by_fold))
        self.batches = batches(data, inputs, batch_size, self.first_step, self.steps)

    def review(self, done: int) -> Progress:
        scalars = {"map/weight_decay": float(self.learner.decay)}
        if done:
            scalars["map/loss"] = float(self.loss)
        if done and len(self.held):
            labels = self.folds.labels[self.held]
            weights = self.folds.sample_weights[self.held]
            scalars["map/brier"] = self.learner.review(self.unseen, labels, weights)
        state = self.learner.state_dict(prefix="learner.") | flatten(self.adam.moments, "moments")
        state |= {"map_step": torch.tensor(done), "map_loss": self.loss}
        last = done == self.steps
        return Progress(done, self.steps, last, scalars, checkpoint=state, stage="map")

    def advance(self, iterations: range) -> None:
        network = self.learner.network
        decayed = [network.first, network.second, network.last]
        decay = float(self.learner.decay)
        for done, batch in zip(iterations, self.batches, strict=False):
            with torch.enable_grad(), distributed.connected():
                losses = self.learner(batch)
                loss = losses.sum() * batch.share
            self.loss = losses[0].detach()  # Of fold 0, which becomes the model.
            self.adam.step(loss, done + 1)
            torch._foreach_mul_(decayed, math.exp(-self.adam.rate(done + 1) * decay))


def _schedule(data: MapData) -> tuple[int, int]:
    """The batch size, and the count of steps."""
    rows = len(data.folds.labels)
    size = BATCH_SIZE
    if data.stream:
        rows = data.stream.rows
        largest = MAX_BATCH_VALUES // data.features.shape[2]
        size = max(STREAM_BATCH_SIZE, min(rows // MAX_STEPS, largest))
    one_epoch = math.ceil(rows / size)
    return size, max(min(MAX_STEPS, EPOCHS * rows // size), MIN_STEPS, one_epoch)


@torch.no_grad()
def _train(data: MapData) -> Perceptron:
    training = MapTraining(data)
    review_every = max(REVIEW_EVERY, training.steps // MAX_REVIEWS)
    with closing(training.batches):  # A stream's scratch files go with it.
        train_in_rounds(training, review_every, data.callback, training.first_step)
        next(training.batches, None)  # A fit resumed at the last step must still read its stream.
    return training.learner.network
