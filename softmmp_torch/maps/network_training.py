"""Training one small multilayer perceptron for each fold, all in one batch.

They learn in mini-batches, and so they alone can use more rows than fit in memory.
"""

import math
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from softmmp_torch.data.folds import brier_score
from softmmp_torch.data.microaggregation import is_first
from softmmp_torch.devices import seeded
from softmmp_torch.features.encoder import Role
from softmmp_torch.maps.base import MapData
from softmmp_torch.maps.batches import Batch, batches, input_reader
from softmmp_torch.maps.binning import Ramps, fit_ramps
from softmmp_torch.maps.one_cycle import OneCycle
from softmmp_torch.maps.perceptron import Perceptron
from softmmp_torch.progress import Progress, train_in_rounds
from softmmp_torch.states import flatten, group

MAX_BATCH_VALUES = 2**19
"""A long stream gets larger batches before it gets more steps, as ranks wait at every step."""
CHECK_EVERY, MAX_CHECKS, CHECKED_SAMPLES = 50, 50, 1000


class Learner(nn.Module):
    """All folds' networks, each with a learned gain for each input. Calling it gives the logits."""

    def __init__(self, network: Perceptron) -> None:
        super().__init__()
        self.network = network
        for name in "first", "first_biases", "second", "second_biases", "last":
            setattr(network, name, nn.Parameter(getattr(network, name)))
        self.gains = nn.Parameter(torch.ones_like(network.first[..., :1]))

    def forward(self, x: Any) -> Tensor:
        return self.network.of_inputs(x, self.gains)

    def finished(self) -> Perceptron:
        """Return the networks without gradients, and with the gains inside their first layers."""
        state = self.network.state_dict()
        return Perceptron.from_state_dict(state | {"first": state["first"] * self.gains.detach()})


@torch.no_grad()
def train_networks(data: MapData) -> Perceptron:
    """Train every fold's network. Each tensor of the result has a leading axis of folds."""
    training = NetworkTraining(data)
    check_every = max(CHECK_EVERY, training.steps // MAX_CHECKS)
    with closing(training.batches):  # A stream's scratch files go with it.
        train_in_rounds(training, check_every, data.callback, training.first_step)
        next(training.batches, None)  # A fit resumed at the last step must still read its stream.
    return training.learner.finished()


class NetworkTraining:
    """The `Training` of the networks, on the cross-entropy."""

    def __init__(self, data: MapData) -> None:
        self.folds = data.folds
        self.recipe = data.networks
        batch_size, self.steps = _schedule(data)
        saved = group(data.resume or {}, "learner.network", data.features.device)
        network = Perceptron.from_state_dict(saved) if saved else _initial_network(data)
        self.learner = Learner(network)
        matrices = [network.first, network.second, network.last]
        self.decaying = [*matrices, self.learner.gains]
        parameters = list(self.learner.parameters())
        self.optimizer = OneCycle(parameters, self.steps, self.recipe.learning_rate, matrices[:2])
        # Over a cycle the rate averages half its peak.
        self.decay = 2 * self.recipe.decay / self.recipe.learning_rate / self.steps
        self.first_step = 0
        self.loss = torch.tensor(torch.nan)
        if data.resume and saved:
            self.learner.load_state_dict(group(data.resume, "learner"))
            self.optimizer.moments |= group(data.resume, "moments", data.features.device)
            self.first_step = int(data.resume["map_step"])
            self.loss = data.resume["map_loss"]

        self.held = data.held_out_rows(CHECKED_SAMPLES)
        self.unseen = input_reader(data, network, self.held)(torch.arange(len(self.held)))
        self.batches = batches(data, network, batch_size, self.first_step, self.steps)

    def validate(self, done: int) -> Progress:
        scalars = {"map/weight_decay": self.decay}
        if done:
            scalars["map/loss"] = float(self.loss)
        if done and len(self.held):
            labels = self.folds.labels[self.held]
            weights = self.folds.sample_weights[self.held]
            scalars["map/brier"] = float(brier_score(self.learner(self.unseen)[1], labels, weights))
        state = self.learner.state_dict(prefix="learner.")
        state |= flatten(self.optimizer.moments, "moments")
        state |= {"map_step": torch.tensor(done), "map_loss": self.loss}
        last = done == self.steps
        return Progress(done, self.steps, last, scalars, checkpoint=state, stage="map")

    def advance(self, iterations: range) -> None:
        for done, batch in zip(iterations, self.batches, strict=False):
            with torch.enable_grad():
                losses = self._losses(batch)
                loss = losses.sum() * batch.share
            self.loss = losses[0].detach()  # Of fold 0, which holds nothing out.
            self.optimizer.step(loss, done + 1)
            torch._foreach_mul_(
                self.decaying, math.exp(-self.optimizer.rate(done + 1) * self.decay)
            )

    def _losses(self, batch: Batch) -> Tensor:
        """`[folds]`: each network's weighted cross-entropy, with label smoothing."""
        log_proba = self.learner(batch.x).log_softmax(2)
        smoothing = self.recipe.label_smoothing
        classes = torch.arange(log_proba.shape[2], device=log_proba.device)
        targets = (batch.labels[:, None] == classes) * (1 - smoothing) + smoothing / len(classes)
        return -((log_proba * targets).sum(2) * batch.weights).sum(1) / max(1, len(batch.labels))


def _initial_network(data: MapData) -> Perceptron:
    folds = data.folds
    scaled = data.scaled_rows(0, data.some_rows(0))
    columns = scaled.shape[1]
    is_n_gram = functional.pad(data.roles == Role.N_GRAM, (0, columns - len(data.roles)))
    ramps = [own.state_dict() for own in data.cached(fit_fold_ramps)]
    stacked = {
        name: pad_sequence([own[name] for own in ramps], batch_first=True) for name in ramps[0]
    }
    inputs = columns + stacked["columns"].shape[1]
    generator = seeded(data.generator.initial_seed(), "network")
    hidden = data.networks.hidden

    def layer(inputs: int, width: int, deviation: float) -> Tensor:
        weights = deviation * torch.randn(folds.n_folds, inputs, width, generator=generator)
        return weights.to(scaled.device)

    shortcut = layer(inputs, folds.n_classes, 0)
    return Perceptron(
        ramps=Ramps(**stacked),
        centres=scaled.mean(0).masked_fill(is_n_gram, 0).repeat(folds.n_folds, 1, 1),
        scales=data.standardising_scales(scaled).repeat(folds.n_folds, 1, 1),
        first=torch.cat([layer(inputs, hidden, inputs**-0.5), shortcut], dim=2),
        first_biases=layer(1, hidden + folds.n_classes, 0),
        second=layer(hidden, hidden, hidden**-0.5),
        second_biases=layer(1, hidden, 0),
        last=layer(hidden, folds.n_classes, hidden**-0.5),
    )


def fit_fold_ramps(data: MapData) -> list[Ramps]:
    """Fit each fold's piecewise-linear encoding, on the samples that it trains on.

    Copies count once, or the mean of ten neighbouring values could be one row's.
    """
    ramps = []
    for fold in range(data.folds.n_folds):
        rows = data.some_rows(fold)
        rows = rows[is_first(data.duplicates[rows])]
        scaled = data.scaled_rows(fold, rows)
        ramps.append(fit_ramps(scaled, data.folds.labels[rows], data.own_units(scaled.shape[1])))
    return ramps


def _schedule(data: MapData) -> tuple[int, int]:
    """Return the batch size, and the count of steps."""
    recipe = data.networks
    rows = len(data.features) * len(data.folds.labels)
    smallest, largest = recipe.batch_sizes
    size = min(largest, max(smallest, recipe.epochs * rows // recipe.min_steps))
    if data.stream:
        rows = data.stream.rows
        affordable = MAX_BATCH_VALUES // data.features.shape[2]
        size = max(2 * largest, min(rows // recipe.max_steps, affordable))
    one_epoch = math.ceil(rows / size)
    return size, max(
        min(recipe.max_steps, recipe.epochs * rows // size), recipe.min_steps, one_epoch
    )
