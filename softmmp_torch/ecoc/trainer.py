"""ECOC's epochs: an E-step, an M-step on the networks, and a step of the code.

A *problem* is one bit's network in one fold, numbered fold after fold. All folds share one code,
which is learned from fold 0.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from softmmp_torch import ranks
from softmmp_torch.ecoc import neighbourhoods
from softmmp_torch.ecoc.code_step import expectation_slope, regulariser, step_code
from softmmp_torch.ecoc.networks import LENGTH, Batch, Madalines, Perceptrons, activations
from softmmp_torch.learning.folds import Folds
from softmmp_torch.learning.rounds import Review
from softmmp_torch.nn.codes import decode, hamming_distances, pair_distances, to_outputs
from softmmp_torch.optim.base import State

RARE = 0.05
"""A class smaller than this share of the average is shown more often, or most batches would lack it."""


@dataclass(frozen=True)
class Plan:
    """The schedule of the epochs and of the code's learning, in the classifier's terms."""

    epochs: int
    epoch_size: int
    batch_size: int
    code_epochs: int
    """The code steps at the end of this many epochs. After them it is frozen."""
    code_objective: str
    regularization: float
    flip_threshold: float
    variance: float
    decoding: str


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
        generator: torch.Generator,
    ) -> None:
        self.folds, self.networks, self.plan = folds, networks, plan
        self.bits = code.shape[1]
        self.unit = folds.x[0, 0].square().sum(1).mean().sqrt().clamp(min=1e-12) / LENGTH
        self.weights = folds.weights / folds.weights.mean(1, keepdim=True)
        sizes = folds.labels.bincount()
        repeats = (RARE * len(folds.labels) / (len(sizes) * sizes)).ceil().long()
        self.shown = torch.repeat_interleave(repeats[folds.labels])
        priors = _on_codeword(code)
        self.first = ECOCState(
            networks.init(folds.n_folds * self.bits, generator), code, priors, code.new_zeros(())
        )

    def init(self) -> ECOCState:
        return self.first

    def advance(
        self, state: ECOCState, review: Review, generator: torch.Generator, done: int, until: int
    ) -> ECOCState:
        state = replace(state, flips=torch.zeros_like(state.flips))
        for epoch in range(done, until):
            targets = state.code[self.folds.labels]
            if 0 < epoch <= self.plan.code_epochs:
                state, targets = self._learn_code(state, generator)
            state = replace(state, search=self._fit_networks(state.search, targets, generator, epoch))
        return state

    def review(self, state: ECOCState, generator: torch.Generator) -> Review:
        folds, code = self.folds, state.code
        by_fold = self._activations(state.search.x).unflatten(0, (folds.n_folds, -1)).mT
        outputs, codewords = to_outputs(by_fold[0], self.networks.hard), code[folds.labels]
        _, fit = self._expect(outputs, code, state.priors)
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
        return Review(scores, objective, stopped=False, scalars=scalars, matrices=matrices)

    def model(self, state: ECOCState) -> Model:
        return Model(state.search.x, state.code)

    def network(self, model: Model, fold: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
        weights, biases, out_weights, out_biases = self.networks.layers(
            model.parameters.split(self.bits)[fold]
        )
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
        return torch.cat([ranks.map_samples(partial(activations, self.networks, own), x) for own, x in folds])

    def _expect(self, outputs: Tensor, code: Tensor, priors: Tensor) -> tuple[Tensor, Tensor]:
        """The E-step: each sample's posterior over its class's neighbourhood, and its share of E."""
        labels = self.folds.labels
        if self.plan.code_objective == "empirical":
            hits = neighbourhoods.hits(outputs, code[labels])
            return hits, hits[:, 0]  # Eq. 18
        joint = neighbourhoods.log_joint(outputs, code[labels], priors[labels], self.plan.variance)
        posterior = joint.softmax(1)  # Eq. 10
        return posterior, neighbourhoods.expectation(joint, posterior)

    def _learn_code(self, state: ECOCState, generator: torch.Generator) -> tuple[ECOCState, Tensor]:
        """Re-estimate the priors and step the code. Also returns the next M-step's targets."""
        plan, labels, classes = self.plan, self.folds.labels, self.folds.n_classes
        outputs = to_outputs(self._activations(state.search.x[: self.bits]).T, self.networks.hard)
        mean_outputs = neighbourhoods.class_means(outputs, labels, self.weights[0], classes)
        owned = neighbourhoods.owned_neighbours(state.code, mean_outputs)
        posterior, _ = self._expect(outputs, state.code, neighbourhoods.restrict(state.priors, owned))
        priors = neighbourhoods.class_means(posterior, labels, self.weights[0], classes)  # Eq. 9

        # E is a mean over the classes (Eqs. 6 and 18), but R is a sum over their pairs. So λ is
        # scaled to weigh as much with any number of classes as with the paper's ten.
        slopes = expectation_slope(priors) / classes
        weight = plan.regularization * 45 / math.comb(classes, 2)
        order = torch.randperm(classes, generator=generator, device=generator.device)
        code = step_code(state.code, slopes, owned[:, 1:], weight, plan.flip_threshold, order)

        moved = (code != state.code).any(1, keepdim=True)
        targets = code[labels]
        if plan.code_objective == "em":
            targets = torch.where(moved[labels], targets, neighbourhoods.posterior_means(targets, posterior))
        priors = torch.where(moved, _on_codeword(code), priors)
        return ECOCState(state.search, code, priors, state.flips + moved.sum()), targets

    def _fit_networks(self, search: State, targets: Tensor, generator: torch.Generator, epoch: int) -> State:
        """One epoch of batches, each sample in a random one of its versions."""
        plan, versions = self.plan, self.folds.x.shape[1]
        passes = range(math.ceil(plan.epoch_size / len(self.shown)))
        order = torch.cat(
            [
                self.shown[torch.randperm(len(self.shown), generator=generator, device=targets.device)]
                for _ in passes
            ]
        )
        version = torch.randint(versions, (plan.epoch_size,), generator=generator, device=targets.device)
        batches = list(
            zip(version.split(plan.batch_size), order[: plan.epoch_size].split(plan.batch_size), strict=True)
        )
        for step, (versions_drawn, rows) in enumerate(batches, start=epoch * len(batches)):
            batch = Batch(
                x=self.folds.x[:, versions_drawn, rows] / self.unit,
                targets=targets[rows].T.repeat(self.folds.n_folds, 1),
                weights=self.weights[:, rows].repeat_interleave(self.bits, dim=0),
            )
            # Steps shrink to nothing over the second half, which averages the batches' noise out.
            pace = min(1.0, 2 * (1 - step / (plan.epochs * len(batches))))
            search = self.networks.learn(search, batch, generator, step, pace)
        return search


def _on_codeword(code: Tensor) -> Tensor:
    """Priors that put half on the codeword, and share the rest among its neighbours."""
    priors = code.new_full((len(code), 1 + code.shape[1]), 0.5 / code.shape[1])
    priors[:, 0] = 0.5
    return priors
