"""The kinds of network that can stand behind a bit: two with an M-step of their own, and a
student's.

The first two keep all their networks' parameters in one `[problems, parameters]` tensor.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from softmmp_torch import distributed
from softmmp_torch.data.folds import Folds
from softmmp_torch.distillation.student import StudentNetwork
from softmmp_torch.nn.codes import decode
from softmmp_torch.nn.ecoc_head import bit_losses, parallel_networks
from softmmp_torch.nn.tiling import CPU_TILE, tile_shape
from softmmp_torch.optim.base import Objective, Optimizer, State
from softmmp_torch.optim.cmaes import CMAES
from softmmp_torch.states import Tensors

SAMPLE_NORM = 10.0
"""The typical length that the samples are scaled to, so one step size suits any count of
features."""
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

    def learn(
        self, state: State, batch: Batch, generator: torch.Generator, step: int, share: float
    ) -> State:
        loss = distributed.averaged(BatchLoss(self, batch))
        return _step(self.optimizer, loss, state, generator, step, share)


class BatchLoss:
    """The M-step's objective on this process's share of one batch."""

    def __init__(self, networks: Perceptrons, batch: Batch) -> None:
        self.networks = networks
        self.samples = batch.x.shape[1] / distributed.world_size()
        # `[folds, features + 1, samples]`: the last feature is the biases' constant input.
        self.inputs = distributed.shard(functional.pad(batch.x, (0, 1), value=1).mT)
        self.targets = distributed.shard(batch.targets)[:, None]
        self.weights = distributed.shard(batch.weights)[:, None]

    def __call__(self, x: Tensor) -> Tensor:
        samples = self.inputs[:, :-1].mT
        offspring_in_tile = max(1, int(CPU_TILE / (len(x) * self.networks.hidden * self.samples)))
        sums = []
        for part in x.split(offspring_in_tile, dim=1):
            losses = bit_losses(_of_population(self.networks, part, samples), self.targets)
            sums.append(losses @ self.weights.mT)
        of_data = torch.cat(sums, dim=1)[..., 0] / self.samples
        return of_data + self.networks.weight_decay * x.square().sum(2)

    def gradient(self, x: Tensor) -> Tensor:
        """Backpropagation through `parallel_networks`, written out.

        Autograd would fill twice as many tensors of the hidden layer's size, which is most of the
        work.
        """
        folds, _, n_samples = self.inputs.shape
        weights, biases, out_weights, out_biases = self.networks.layers(x)
        neurons = torch.cat([weights, biases[..., None]], dim=2)
        hidden = neurons.view(folds, -1, neurons.shape[2]) @ self.inputs
        hidden = hidden.relu_().view(*biases.shape, n_samples)
        activations = torch.baddbmm(out_biases[:, None, None], out_weights[:, None], hidden)

        errors = activations.tanh_().sub_(self.targets).mul_(self.weights)
        passed = hidden.sign_().mul_(errors).unflatten(0, (folds, -1)).flatten(1, 2)
        sums = (passed @ self.inputs.mT).view_as(neurons)
        of_neurons = sums * out_weights[..., None]
        of_out_weights = (sums * neurons).sum(2)
        parts = of_neurons[..., :-1].flatten(1), of_neurons[..., -1], of_out_weights, errors.sum(2)
        of_data = torch.cat(parts, dim=1).div_(self.samples)
        return of_data.add_(x, alpha=2 * self.networks.weight_decay)


@dataclass(frozen=True)
class Madalines:
    """Hard-threshold neurons under a majority vote, trained by their own rule or by a search.

    The rule is Madaline Rule I (Widrow and Lehr, 1990). A network that answers rightly is left
    alone.
    In one that does not, just enough neurons are turned to change the vote: those nearest their
    thresholds. Each moves by the α-LMS rule.
    """

    features: int
    hidden: int
    optimizer: Optimizer = field(default_factory=CMAES)
    by_rule: bool = True
    """If so, the optimizer is not used."""
    hard = True

    def init(self, problems: int, generator: torch.Generator) -> State:
        size = self.hidden * (self.features + 1)
        x0 = (
            torch.randn(problems, size, generator=generator, device=generator.device)
            / SAMPLE_NORM**2
        )
        if not self.by_rule:
            return self.optimizer.init(x0, torch.ones_like(x0))
        return State(x0, torch.ones_like(x0), stopped=x0.new_zeros(problems, dtype=torch.bool))

    def layers(self, x: Tensor) -> Layers:
        neurons = x.unflatten(1, (self.hidden, -1))
        votes = torch.full_like(neurons[..., 0], 1 / self.hidden)
        return (
            neurons[..., :-1],
            neurons[..., -1] * BIAS_INPUT,
            votes,
            torch.zeros_like(votes[:, 0]),
        )

    def learn(
        self, state: State, batch: Batch, generator: torch.Generator, step: int, share: float
    ) -> State:
        if self.by_rule:
            return self._follow_rule(state, batch, share)
        return _step(self.optimizer, partial(self._losses, batch), state, generator, step, share)

    def _losses(self, batch: Batch, x: Tensor) -> Tensor:
        """The votes' squared errors. They change in steps, so there is no gradient to follow."""
        errors = (_of_population(self, x, batch.x) - batch.targets[:, None]).square_()
        return (errors @ batch.weights[..., None])[..., 0] / batch.x.shape[1]

    def _follow_rule(self, state: State, batch: Batch, share: float) -> State:
        """Show the batch's samples one by one."""
        neurons = state.x.unflatten(1, (self.hidden, -1)).clone()
        inputs = functional.pad(batch.x, (0, 1), value=BIAS_INPUT).transpose(0, 1)
        inputs = inputs.repeat_interleave(len(neurons) // len(batch.x), dim=1)[:, :, None]
        signs = batch.targets.sign().T[..., None]
        rates = (batch.weights * share).clamp(max=1).T[..., None] / inputs.square().sum(3)
        for x, sign, rate in zip(inputs, signs, rates, strict=True):
            sums = (neurons * x).sum(2)
            support = sums * sign
            # The vote is right when the better half of the neurons, the middle one included, is.
            turned = (support <= 0) & (support >= support.sort(1).values[:, self.hidden // 2, None])
            neurons.addcmul_(((sign - sums) * turned * rate)[..., None], x)
        return replace(state, x=neurons.flatten(1))


def _step(
    optimizer: Optimizer,
    loss: Objective,
    state: State,
    generator: torch.Generator,
    step: int,
    share: float,
) -> State:
    """One optimizer step, of which only this `share` is taken."""
    before = state.x
    state = optimizer.step(loss, state, generator, step + 1)
    # On a new batch the offspring differ again, so Table 1's stop rule does not apply.
    return replace(state, x=before.lerp(state.x, share), stopped=torch.zeros_like(state.stopped))


def _of_population(networks: Perceptrons | Madalines, parameters: Tensor, x: Tensor) -> Tensor:
    """The activations `[problems, population, samples]`, for each fold's `[samples, features]`."""
    layers = networks.layers(parameters.flatten(0, 1))
    return parallel_networks(x, *layers, networks.hard).unflatten(0, parameters.shape[:2])


def activations(networks: Perceptrons | Madalines, parameters: Tensor, x: Tensor) -> Tensor:
    """The networks' activations `[problems, samples]`, computed in tiles."""
    weights, biases, out_weights, out_biases = (
        layer.contiguous() for layer in networks.layers(parameters)
    )
    parts = x.split(tile_shape(len(x), biases.numel(), x.device)[1])
    each = (
        parallel_networks(z, weights, biases, out_weights, out_biases, networks.hard) for z in parts
    )
    return torch.cat(list(each), dim=1)


class StudentPerceptrons(StudentNetwork):
    """The logits are the decoder's scores, at a learned temperature."""

    LEARNING_RATE = 0.01

    code: Tensor

    def __init__(
        self,
        make_code: Callable[[Tensor], Tensor],
        hidden: int,
        decoding: str,
        z: Tensor,
        targets: Tensor,
        generator: torch.Generator,
    ) -> None:
        """`make_code` takes the classes' means `[classes, features]`."""
        super().__init__()
        means = targets[0].T @ z[0] / targets[0].sum(0)[:, None].clamp(min=1e-6)
        self.register_buffer("code", make_code(means.cpu()).to(z))
        folds = len(z)
        bits = self.code.shape[1]
        features = z.shape[2]
        # Hamming's decoder has no gradient. It agrees with Eq. 2 wherever the bits are sure.
        self.decoding = "euclidean" if decoding == "hamming" else decoding
        self.unit = (
            float(z[0].square().mean().sqrt().clamp(min=1e-12)) * features**0.5 / SAMPLE_NORM
        )
        weights = torch.randn(bits * hidden, features, generator=generator) / SAMPLE_NORM
        out_weights = torch.randn(bits, 1, hidden, generator=generator) / hidden
        self.weights = nn.Parameter(weights.to(z).repeat(folds, 1, 1))
        self.biases = nn.Parameter(z.new_zeros(folds, bits * hidden, 1))
        self.out_weights = nn.Parameter(out_weights.to(z).repeat(folds, 1, 1))
        self.out_biases = nn.Parameter(z.new_zeros(folds * bits, 1, 1))
        self.log_sharpness = nn.Parameter(z.new_zeros(folds, 1, 1))

    def forward(self, z: Tensor) -> Tensor:
        networks, _, hidden = self.out_weights.shape
        weights = self.weights.view(networks, hidden, -1)
        layers = weights, self.biases, self.out_weights[:, 0], self.out_biases.flatten()
        activations = parallel_networks((z / self.unit).mT, *layers, hard=False)
        scores = decode(activations.view(len(z), -1, z.shape[2]).mT, self.code, self.decoding)
        return scores.mT * self.log_sharpness.exp()

    def start(self, folds: Folds) -> Tensors:
        problems = len(self.out_biases)
        layers = self.weights / self.unit, self.biases, self.out_weights, self.out_biases
        parameters = torch.cat([each.reshape(problems, -1) for each in layers], dim=1)
        return {"code": self.code, "parameters": parameters}
