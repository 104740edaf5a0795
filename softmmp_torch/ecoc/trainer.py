"""ECOC's epochs: an E-step, an M-step on the networks, and a step of the code.

A *problem* is one bit's network in one fold, numbered fold after fold. All folds share one code,
which is learned from fold 0.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor

from softmmp_torch import distributed
from softmmp_torch.data.folds import Folds
from softmmp_torch.ecoc.networks import SAMPLE_NORM, Batch, Madalines, Perceptrons, activations
from softmmp_torch.linalg import class_means, pooled_covariance
from softmmp_torch.nn.code_learning import CodeLearning, initial_priors, regulariser
from softmmp_torch.nn.codes import decode, hamming_distances, pair_distances, to_outputs
from softmmp_torch.optim.base import State
from softmmp_torch.optim.trace import Trace
from softmmp_torch.training.rounds import ValidationStep

OVERSAMPLING_SHARE = 0.05
"""A class smaller than this share of the average is shown more often, or most batches would lack
it."""
MEANS_RIDGE = 0.1


@dataclass(frozen=True)
class Plan:
    """The schedule of the epochs and of the code's learning, in the classifier's terms."""

    epoch_size: int
    batch_size: int
    code_share: float
    """The code steps at the end of this share of the epochs. After them it is frozen."""
    learning: CodeLearning
    decoding: str

    @property
    def batches(self) -> int:
        """The number of batches in an epoch."""
        return math.ceil(self.epoch_size / self.batch_size)


@dataclass(frozen=True)
class Model:
    parameters: Tensor
    code: Tensor


@dataclass(frozen=True)
class ECOCState:
    search: State
    code: Tensor
    priors: Tensor
    """P[t] over each class's neighbourhood, `[classes, 1 + bits]`."""
    flips: Tensor
    """The bits flipped in the last round."""


class ECOCTrainer:
    def __init__(
        self,
        folds: Folds,
        code: Tensor,
        networks: Perceptrons | Madalines,
        plan: Plan,
        generator: Generator,
        taught: Tensor | None = None,
    ) -> None:
        """`taught` are parameters to start from, in the place of random ones."""
        if networks.hard and distributed.world_size() > 1:
            raise ValueError("Processes cannot share the work of Madalines.")
        self.folds = folds
        self.networks = networks
        self.plan = plan
        self.bits = code.shape[1]
        self.unit = folds.x[0, 0].square().sum(1).mean().sqrt().clamp(min=1e-12) / SAMPLE_NORM
        self.weights = folds.weights / folds.weights.mean(1, keepdim=True)
        sizes = folds.labels.bincount()
        repeats = (OVERSAMPLING_SHARE * len(folds.labels) / (len(sizes) * sizes)).ceil().long()
        self.shown = torch.repeat_interleave(repeats[folds.labels])
        if taught is None:
            search = networks.init(folds.n_folds * self.bits, generator)
        else:
            taught = taught.clone()
            networks.layers(taught)[0].mul_(self.unit)
            search = networks.optimizer.init(taught, torch.ones_like(taught))
        self.first = ECOCState(search, code, initial_priors(code), code.new_zeros(()))

    def init(self) -> ECOCState:
        return self.first

    def advance(
        self,
        state: ECOCState,
        validation: ValidationStep,
        generator: Generator,
        steps: range,
        total: int,
    ) -> ECOCState:
        plan = self.plan
        batches = range(steps.start * plan.batches, steps.stop * plan.batches)
        self.trace = Trace(self.networks.optimizer, batches, self.bits)
        state = replace(state, flips=torch.zeros_like(state.flips))
        for epoch in steps:
            targets = state.code[self.folds.labels]
            if 0 < epoch <= plan.code_share * total:
                state, targets = self._learn_code(state, generator)
            state = replace(
                state, search=self._fit_networks(state.search, targets, generator, epoch, total)
            )
        return state

    def validate(self, state: ECOCState, generator: Generator) -> ValidationStep:
        folds = self.folds
        code = state.code
        by_fold = self._activations(state.search.x).unflatten(0, (folds.n_folds, -1)).mT
        outputs = to_outputs(by_fold[0], self.networks.hard)
        codewords = code[folds.labels]
        _, fit = self.plan.learning.posterior(outputs, codewords, state.priors[folds.labels])
        distances = pair_distances(code)
        scalars = {
            "code/E": float(fit @ self.weights[0]) / len(fit),
            "code/R": float(regulariser(code)),
            "code/least_distance": float(distances.min()),
            "code/mean_distance": float(distances.mean()),
            "code/flips": float(state.flips),
        }
        wrong_bits = by_fold * codewords < 0
        errors = (folds.out_of_fold(wrong_bits) if folds.n_folds > 1 else wrong_bits[0]).float()
        matrices = {
            "code": code,
            "code_distances": hamming_distances(code),
            "bit_error_correlations": 100 * errors.T @ errors / len(errors),  # Eq. 21, in percent
        }
        objective = float((outputs - codewords).square().mean(1) @ self.weights[0]) / len(outputs)
        scores = decode(by_fold, code, self.plan.decoding, self.networks.hard)
        return ValidationStep(scores, objective, stopped=False, scalars=scalars, matrices=matrices)

    def model(self, state: ECOCState) -> Model:
        return Model(state.search.x, state.code)

    def network(self, model: Model, fold: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
        parameters = model.parameters.split(self.bits)[fold]
        weights, biases, out_weights, out_biases = self.networks.layers(parameters)
        return {
            "head.weights": weights / self.unit,
            "head.biases": biases,
            "head.out_weights": out_weights,
            "head.out_biases": out_biases,
            "head.code": model.code,
        }, {"decoding": self.plan.decoding, "hard": self.networks.hard}

    def _activations(self, parameters: Tensor) -> Tensor:
        """`[problems, samples]`, for the first folds' networks or for all."""
        folds = zip(parameters.split(self.bits), self.folds.x[:, 0] / self.unit, strict=False)
        parts = [
            distributed.map_samples(partial(activations, self.networks, own), x) for own, x in folds
        ]
        return torch.cat(parts)

    def _learn_code(self, state: ECOCState, generator: Generator) -> tuple[ECOCState, Tensor]:
        """The E-step and the code step. Also returns the next M-step's targets."""
        learning = self.plan.learning
        labels = self.folds.labels
        outputs = to_outputs(self._activations(state.search.x[: self.bits]).T, self.networks.hard)
        targets, statistics = learning.expect(
            outputs, labels, self.weights[0], state.code, state.priors
        )
        order = torch.randperm(self.folds.n_classes, generator=generator, device=generator.device)
        code, priors = learning.update(state.code, state.priors, statistics, order)
        moved = (code != state.code).any(1, keepdim=True)
        targets = torch.where(moved[labels], code[labels], targets)
        return ECOCState(state.search, code, priors, state.flips + moved.sum()), targets

    def _fit_networks(
        self, search: State, targets: Tensor, generator: Generator, epoch: int, epochs: int
    ) -> State:
        """One epoch of batches, each sample in a random one of its augmentations."""
        plan = self.plan
        augmentations = self.folds.x.shape[1]
        draws: dict[str, Any] = {"generator": generator, "device": targets.device}
        passes = range(math.ceil(plan.epoch_size / len(self.shown)))
        order = self.shown[torch.cat([torch.randperm(len(self.shown), **draws) for _ in passes])]
        augmentation = torch.randint(augmentations, (plan.epoch_size,), **draws)
        batches = torch.stack([augmentation, order[: plan.epoch_size]]).split(
            plan.batch_size, dim=1
        )
        networks = replace(self.networks, optimizer=self.trace)
        for step, (drawn, rows) in enumerate(batches, start=epoch * plan.batches):
            batch = Batch(
                x=self.folds.x[:, drawn, rows] / self.unit,
                targets=targets[rows].T.repeat(self.folds.n_folds, 1),
                weights=self.weights[:, rows].repeat_interleave(self.bits, dim=0),
            )
            # Steps shrink to nothing over the second half, which averages the batches' noise out.
            share = min(1.0, 2 * (1 - step / (epochs * plan.batches)))
            search = networks.learn(search, batch, generator, step, share)
        return search


def whitened_means(folds: Folds) -> Tensor:
    """The class means, in coordinates in which the spread within a class is about round."""
    x = folds.x[0, 0]
    means = class_means(x, folds.labels, folds.n_classes, folds.sample_weights)
    variances, axes = pooled_covariance(x, folds.labels)
    return distributed.broadcast((means @ axes / (variances + MEANS_RIDGE).sqrt()).cpu())
