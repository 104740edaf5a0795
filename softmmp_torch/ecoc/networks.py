"""The two kinds of network that can stand behind a bit, each with its own M-step.

Both keep all their networks' parameters in one `[problems, parameters]` tensor.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from softmmp_torch import distributed
from softmmp_torch.ecoc.fast_gradient import TrainedNetworks
from softmmp_torch.nn.ecoc_head import bit_losses, parallel_networks
from softmmp_torch.nn.tiling import slices, tile_shape
from softmmp_torch.optim.base import Optimizer, State
from softmmp_torch.optim.loop import advance

SAMPLE_NORM = 10.0
"""The typical length that the samples are scaled to, so one step size suits any count of features."""
BIAS_INPUT = SAMPLE_NORM / 2
"""A Madaline's constant input. Beside samples of that length, an input of 1 would hardly learn."""

Layers = tuple[Tensor, Tensor, Tensor, Tensor]
"""The weights and biases of the hidden layer, then those of the output."""


@dataclass(frozen=True)
class Batch:
    x: Tensor
    """`[folds, samples, features]`."""
    targets: Tensor
    """`[problems, samples]`."""
    weights: Tensor
    """`[problems, samples]`, 1 on average, and 0 where a fold holds a sample out."""


@dataclass(frozen=True)
class Perceptrons:
    """Rectifier networks with a tanh output, trained by any of the optimizers."""

    features: int
    hidden: int
    weight_decay: float
    optimizer: Optimizer
    hard = False

    def init(self, problems: int, generator: torch.Generator) -> State:
        size = self.hidden * (self.features + 2) + 1
        x0 = torch.zeros(problems, size, device=generator.device)
        weights, _, out_weights, _ = self.layers(x0)
        weights.normal_(0, 1 / SAMPLE_NORM, generator=generator)
        out_weights.normal_(0, 1 / self.hidden, generator=generator)
        return self.optimizer.init(x0, torch.ones_like(x0))

    def layers(self, x: Tensor) -> Layers:
        sizes = [self.hidden * self.features, self.hidden, self.hidden, 1]
        weights, biases, out_weights, out_biases = x.split(sizes, dim=1)
        return weights.unflatten(1, (self.hidden, -1)), biases, out_weights, out_biases[:, 0]

    def objective(self, x: Tensor, batch: Batch) -> Tensor:
        """The M-step's losses, `[problems, population]`, for `[problems, population, parameters]`."""
        inputs, samples = distributed.shard(batch.x.mT).mT, batch.x.shape[1]
        targets, weights = (
            distributed.shard(each).unflatten(0, (len(inputs), -1)) for each in (batch.targets, batch.weights)
        )
        folds, bits, population = len(inputs), targets.shape[1], x.shape[1]

        def data_term(x: Tensor) -> Tensor:
            losses = []
            for rows in slices(bits, max(1, 2**22 // (folds * population * self.hidden * samples))):
                networks = self.layers(x.unflatten(0, (folds, bits))[:, rows].flatten(0, 2))
                activations = TrainedNetworks.apply(inputs, *networks).unflatten(0, (folds, -1, population))
                losses.append(bit_losses(activations, targets[:, rows, None]) @ weights[:, rows, :, None])
            return torch.cat(losses, dim=1).flatten(0, 1)[..., 0]

        return distributed.sum_over_ranks(data_term, x) / samples + self.weight_decay * x.square().sum(2)

    def learn(self, state: State, batch: Batch, generator: torch.Generator, step: int, pace: float) -> State:
        """One optimizer step, of which the share `pace` is taken."""
        before = state.x
        state = advance(self.optimizer, lambda x: self.objective(x, batch), state, generator, step, step + 1)
        # On a new batch the offspring differ again, so Table 1's stop rule does not apply.
        return replace(state, x=before.lerp(state.x, pace), stopped=torch.zeros_like(state.stopped))


@dataclass(frozen=True)
class Madalines:
    """Hard-threshold neurons under a majority vote, trained online by minimal disturbance.

    This is Madaline Rule I (Widrow and Lehr, 1990). A network that answers rightly is left alone.
    In one that does not, just enough neurons are turned to change the vote: those nearest their
    thresholds. Each moves by the α-LMS rule.
    """

    features: int
    hidden: int
    hard = True

    def init(self, problems: int, generator: torch.Generator) -> State:
        size = self.hidden * (self.features + 1)
        x0 = torch.randn(problems, size, generator=generator, device=generator.device) / SAMPLE_NORM**2
        return State(x0, torch.ones_like(x0), stopped=x0.new_zeros(problems, dtype=torch.bool))

    def layers(self, x: Tensor) -> Layers:
        neurons = x.unflatten(1, (self.hidden, -1))
        votes = torch.full_like(neurons[..., 0], 1 / self.hidden)
        return (neurons[..., :-1], neurons[..., -1] * BIAS_INPUT, votes, torch.zeros_like(votes[:, 0]))

    def learn(self, state: State, batch: Batch, generator: torch.Generator, step: int, pace: float) -> State:
        """Show the batch's samples one by one."""
        neurons = state.x.unflatten(1, (self.hidden, -1)).clone()
        inputs = functional.pad(batch.x, (0, 1), value=BIAS_INPUT).transpose(0, 1)
        inputs = inputs.repeat_interleave(len(neurons) // len(batch.x), dim=1)[:, :, None]
        signs = batch.targets.sign().T[..., None]
        rates = (batch.weights * pace).clamp(max=1).T[..., None] / inputs.square().sum(3)
        for x, sign, rate in zip(inputs, signs, rates, strict=True):
            sums = (neurons * x).sum(2)
            support = sums * sign
            # The vote is right when the better half of the neurons, the middle one included, is.
            turned = (support <= 0) & (support >= support.sort(1).values[:, self.hidden // 2, None])
            neurons.addcmul_(((sign - sums) * turned * rate)[..., None], x)
        return replace(state, x=neurons.flatten(1))


def activations(networks: Perceptrons | Madalines, parameters: Tensor, x: Tensor) -> Tensor:
    """`[problems, samples]`, computed in tiles."""
    layers = [layer.contiguous() for layer in networks.layers(parameters)]
    _, width = tile_shape(len(x), layers[1].numel(), x.device)
    weights, biases, out_weights, out_biases = layers
    parts = [
        parallel_networks(p, weights, biases, out_weights, out_biases, networks.hard) for p in x.split(width)
    ]
    return torch.cat(parts, dim=1)
