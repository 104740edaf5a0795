"""The network map: a small multilayer perceptron with a linear shortcut, trained through the
Soft-MMP head.

It holds no training samples, and learns in mini-batches. So it alone can use more rows than fit in
memory.
"""

import math
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from softmmp_torch import distributed
from softmmp_torch.data.folds import brier_score
from softmmp_torch.devices import seeded
from softmmp_torch.features.encoder import Role
from softmmp_torch.features.sparse import SparseFeatures
from softmmp_torch.maps.base import FoldMaps, Map, MapData
from softmmp_torch.maps.batches import Batch, batches, input_reader
from softmmp_torch.maps.binning import Ramps, fit_ramps
from softmmp_torch.maps.feature_weights import MAX_LANDMARKS
from softmmp_torch.maps.one_cycle import OneCycle
from softmmp_torch.maps.pca import normalised
from softmmp_torch.maps.perceptron import Perceptron, Product
from softmmp_torch.nn.soft_mmp_head import SoftMMPHead
from softmmp_torch.nn.tiling import in_tiles, part_size
from softmmp_torch.progress import Progress, train_in_rounds
from softmmp_torch.states import flatten, group

MIN_ROWS = 10_000
"""With fewer, a kernel does as well, unless the features are a text's."""
HIDDEN, MIN_OUTPUTS = 64, 16
LEARNING_RATE = 0.015
FIRST_DECAY, DECAY_GROWTH = 1.5, 2.0
"""The first weight decay, times the learning rate and the steps: so a short cycle forgets its start
as a long one does. It grows at each review that finds the network overfitting."""
EPOCHS, MIN_STEPS, MAX_STEPS = 6, 75, 1500
"""Past `MAX_STEPS`, there are only as many as it takes to see every row once."""
BATCH_SIZE, STREAM_BATCH_SIZE, MAX_BATCH_VALUES = 512, 1024, 2**19
"""A long stream gets larger batches before it gets more steps: ranks wait for each other at every
step."""
REVIEW_EVERY, MAX_REVIEWS, REVIEW_SAMPLES = 50, 50, 4000


class NetworkMap(Map):
    NAME = "network"
    SEPARATES_CLASSES = ALIGNS_AXES = TAKES_SPARSE = True

    perceptron: Perceptron

    @classmethod
    def suits(cls, data: MapData) -> bool:
        augmentations, samples, _ = data.features.shape
        enough = MAX_LANDMARKS if data.embedded.any() else MIN_ROWS
        return augmentations == 1 and (bool(data.stream) or samples >= enough)

    @classmethod
    def fit(cls, data: MapData) -> FoldMaps:
        trained = _train(data)
        maps = []
        for fold, scaling in enumerate(data.scalings):
            network = trained.of_fold(fold)
            rows = data.some_rows(fold)
            labels = data.folds.labels[rows]
            z = cls(scaling=scaling, perceptron=network).transform(data.scaled_rows(fold, rows))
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

    def transform(self, scaled: Any) -> Tensor:
        if isinstance(scaled, SparseFeatures):
            return self.perceptron(scaled)
        return in_tiles(self.perceptron, scaled, 4 * len(self.perceptron.first))


class Learner(nn.Module):
    """All folds' networks as one batch, each with its own head. Calling it gives the losses."""

    decay: Tensor
    best: Tensor

    def __init__(self, data: MapData, steps: int) -> None:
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
        self.head.product = Product.apply
        # Any other process group is the user's.
        self.head.sums_across_ranks = distributed.world_size() > 1
        self.register_buffer("decay", torch.tensor(FIRST_DECAY / LEARNING_RATE / steps))
        self.register_buffer("best", torch.full((2,), torch.inf))

    def forward(self, batch: Batch) -> Tensor:
        return self.head.loss(self.network.of_inputs(batch.x), batch.labels, batch.weights)

    def review(self, x: Any, labels: Tensor, weights: Tensor) -> float:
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
        rows = data.some_rows(fold)
        scaled = data.scaled_rows(fold, rows)
        columns = scaled.shape[1]
        is_n_gram = functional.pad(data.roles == Role.N_GRAM, (0, columns - len(data.roles)))
        own_ramps = fit_ramps(scaled, data.folds.labels[rows], data.own_units(columns))
        ramps.append(own_ramps.state_dict())
        centres.append(scaled.mean(0).masked_fill(is_n_gram, 0)[None])
        scales.append(data.standardising_scales(scaled)[None])
    stacked = {
        name: pad_sequence([own[name] for own in ramps], batch_first=True) for name in ramps[0]
    }
    inputs = columns + stacked["columns"].shape[1]
    generator = seeded(data.generator.initial_seed(), "network")

    def layer(inputs: int, width: int, deviation: float) -> Tensor:
        weights = deviation * torch.randn(inputs, width, generator=generator)
        return weights.to(scaled.device).repeat(len(ramps), 1, 1)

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
    """The `Training` of the network map, on mini-batches."""

    def __init__(self, data: MapData) -> None:
        device = data.features.device
        self.folds = data.folds
        batch_size, self.steps = _schedule(data)
        self.learner = Learner(data, self.steps).to(device)
        network = self.learner.network
        self.matrices = [network.first, network.second, network.last]
        parameters = list(self.learner.parameters())
        self.optimizer = OneCycle(parameters, self.steps, LEARNING_RATE, self.matrices)
        self.first_step = 0
        self.loss = torch.tensor(torch.nan)
        if data.resume:
            self.learner.load_state_dict(group(data.resume, "learner"))
            self.optimizer.moments |= group(data.resume, "moments", device)
            self.first_step = int(data.resume["map_step"])
            self.loss = data.resume.get("map_loss", self.loss)

        self.held = data.held_out_rows(min(REVIEW_SAMPLES, part_size(data.features.shape[2]) // 4))
        self.unseen = input_reader(data, network, self.held)(torch.arange(len(self.held)))
        self.batches = batches(data, network, batch_size, self.first_step, self.steps)

    def review(self, done: int) -> Progress:
        scalars = {"map/weight_decay": float(self.learner.decay)}
        if done:
            scalars["map/loss"] = float(self.loss)
        if done and len(self.held):
            labels = self.folds.labels[self.held]
            weights = self.folds.sample_weights[self.held]
            scalars["map/brier"] = self.learner.review(self.unseen, labels, weights)
        state = self.learner.state_dict(prefix="learner.")
        state |= flatten(self.optimizer.moments, "moments")
        state |= {"map_step": torch.tensor(done), "map_loss": self.loss}
        last = done == self.steps
        return Progress(done, self.steps, last, scalars, checkpoint=state, stage="map")

    def advance(self, iterations: range) -> None:
        decay = float(self.learner.decay)
        for done, batch in zip(iterations, self.batches, strict=False):
            with torch.enable_grad(), distributed.connected():
                losses = self.learner(batch)
                loss = losses.sum() * batch.share
            self.loss = losses[0].detach()  # Of fold 0, which becomes the model.
            self.optimizer.step(loss, done + 1)
            torch._foreach_mul_(self.matrices, math.exp(-self.optimizer.rate(done + 1) * decay))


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
