"""CMA-ES on a batch of problems: Eqs. 9 to 16 of Chen, Liu and Jia (2009).

A generation has two halves. `select` draws and ranks the offspring; `adapt` learns the paths, C and
σ from the step that the mean took. The hybrid puts a gradient step between the two.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from softmmp_torch.checks import check_choice, check_number
from softmmp_torch.devices import sortable
from softmmp_torch.optim.base import Objective, State
from softmmp_torch.optim.covariance import DiagonalCovariance, FullCovariance
from softmmp_torch.optim.rates import Rates, learning_rates, population_size

MAX_AUTO_FULL = 200
"""Past this many parameters a full C needs thousands of generations before it has learned much."""
COVARIANCE_BYTES = 8 * 2**30
"""The most memory that full covariance matrices may take."""


@dataclass(frozen=True)
class EvolutionState(State):
    sigma: Tensor
    """`[problems, 1]`: the global step size."""
    path_sigma: Tensor
    path_c: Tensor
    generation: Tensor
    covariance: DiagonalCovariance | FullCovariance
    rates: Rates

    def is_routine(self, iteration: int) -> bool:
        return not self.covariance.is_due(iteration)

    def describe(self, problems: slice) -> dict[str, Tensor]:
        spread = self.covariance.spread(problems, self.free[problems])
        return {"sigma": self.sigma[problems, 0].clone(), "spread": spread}


@dataclass(frozen=True)
class Offspring:
    """One generation. A mirrored pair has one row, with the weights of both."""

    noise: Tensor
    """z of Eq. 9, `[problems, rows, parameters]`."""
    steps: Tensor
    """The mutations before their scaling by σ."""
    weights: Tensor
    """`[problems, rows]`: Eq. 10's, by rank."""
    negative: Tensor
    """The active update's."""
    losses: Tensor
    """`[problems, offspring]`, best first."""


@dataclass(frozen=True)
class CMAES:
    """The covariance matrix adaptation evolution strategy.

    Attributes:
        sigma: The first step size, σ₀.
        population: λ, the offspring of each problem in a generation. "auto" takes Table 4's.
        covariance: "full", "diagonal", or "auto" for a full matrix on small problems.
        constants: "paper" for Table 4; "current" for today's rates and the active update, and for
            mirrored pairs of offspring if the objective can share their work.
        decompose_every: Generations between eigendecompositions. "auto" scales it to the problem.
        tol: ε of Table 1. A problem stops when its offspring's losses lie within it.
    """

    sigma: float = 0.5
    population: int | str = "auto"
    covariance: str = "auto"
    constants: str = "current"
    decompose_every: int | str = "auto"
    tol: float = 1e-12

    def __post_init__(self) -> None:
        check_number("sigma", self.sigma, above=0)
        check_number("tol", self.tol, min=0)
        check_choice("covariance", self.covariance, ("auto", "full", "diagonal"))
        check_choice("constants", self.constants, ("current", "paper"))
        check_number(
            "population", self.population, integer=True, min=4, max=100_000, allow=["auto"]
        )
        check_number(
            "decompose_every", self.decompose_every, integer=True, min=1, max=1000, allow=["auto"]
        )

    def init(self, x0: Tensor, free: Tensor) -> EvolutionState:
        size = x0.shape[1]
        population = population_size(self.population, size)
        paper = self.constants == "paper"
        diagonal = self.is_diagonal(x0)
        # In few parameters C changes fast. In many, it changes by about 10% in this interval.
        interval = self.decompose_every
        if isinstance(interval, str):
            interval = min(100, max(1, 2 * size // population if size > 30 else size // population))
        learned_from = 1 + (population // 2 if paper else population)
        return EvolutionState(
            x=x0,
            free=free,
            stopped=x0.new_zeros(len(x0), dtype=torch.bool),
            sigma=x0.new_full((len(x0), 1), self.sigma),
            path_sigma=torch.zeros_like(x0),
            path_c=torch.zeros_like(x0),
            generation=x0.new_zeros(()),
            covariance=DiagonalCovariance.identity(x0)
            if diagonal
            else FullCovariance.identity(x0, interval, learned_from),
            rates=learning_rates(free, population, paper=paper, diagonal=diagonal),
        )

    def step(
        self,
        objective: Objective,
        state: EvolutionState,
        generator: torch.Generator,
        iteration: int,
    ) -> EvolutionState:
        return self.follow(state, self.select(objective, state, generator), iteration)

    @torch.no_grad()
    def select(
        self, objective: Objective, state: EvolutionState, generator: torch.Generator
    ) -> Offspring:
        """Draw the offspring, evaluate them in one call and rank them."""
        if self.constants == "paper" or not hasattr(objective, "mirrored"):
            points, noise, steps = self.draw(state, generator)
            return ranked(state.rates, noise, steps, objective(points))
        population = len(state.rates.weights)
        noise, steps = _mutations(state, generator, (population + 1) // 2)
        losses = objective.mirrored(state.x, state.sigma[:, None] * steps, population)
        return ranked(state.rates, noise, steps, losses)

    def draw(
        self, state: EvolutionState, generator: torch.Generator
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Eq. 9: the offspring, their noise and their steps."""
        noise, steps = _mutations(state, generator, len(state.rates.weights))
        return state.x[:, None].addcmul(state.sigma[:, None], steps), noise, steps

    def follow(self, state: EvolutionState, offspring: Offspring, iteration: int) -> EvolutionState:
        """Move to the parents' mean (Eq. 10), and adapt."""
        step, white_step = recombine(offspring)
        return self.adapt(
            state, offspring, state.x.addcmul(state.sigma, step), step, white_step, iteration
        )

    def adapt(
        self,
        state: EvolutionState,
        offspring: Offspring,
        mean: Tensor,
        step: Tensor,
        white_step: Tensor,
        iteration: int,
    ) -> EvolutionState:
        """Move to `mean` and learn from `step`, which is in units of σ, and C^(-1/2) times it."""
        r = state.rates
        generation = state.generation + 1
        # Eq. 15
        path_sigma = torch.addcmul(r.sigma_kept * state.path_sigma, r.sigma_gain, white_step)
        length = torch.linalg.vector_norm(path_sigma, dim=1, keepdim=True)
        # H_σ stalls the path of C while σ is growing fast. A young path is short of its settled
        # length.
        youth = r.sigma_kept**generation
        h_sigma = torch.addcmul(length * length, r.longest_path, youth * youth) < r.longest_path
        path_c = torch.addcmul(r.c_kept * state.path_c, h_sigma * r.c_gain, step)  # Eq. 13

        # Eq. 14. A negative weight is scaled by its step's length, to keep C positive.
        lengths = torch.linalg.vector_norm(offspring.noise, dim=2).square_().clamp_(min=1e-12)
        rank_mu = (r.c_mu * offspring.weights.abs()).addcdiv_(offspring.negative, lengths)
        weights = torch.cat([r.c_1, rank_mu], dim=1)
        steps = torch.cat([path_c[:, None], offspring.steps], dim=1)
        # Offspring that are all infinite or NaN have no order to follow.
        moves = (offspring.losses[:, :1] < math.inf) & ~state.stopped[:, None]
        state.covariance.learn(
            torch.where(h_sigma, r.decay, r.stalled_decay) * moves, weights * moves, steps
        )
        if state.covariance.is_due(iteration):
            state.covariance.renew()
        growth = torch.addcmul(r.sigma_drift, r.sigma_rate, length).clamp_(max=1).exp_()  # Eq. 16
        return replace(
            state,
            x=torch.where(moves & (mean.abs() < math.inf), mean, state.x),
            sigma=torch.where(moves, state.sigma * growth, state.sigma),
            path_sigma=path_sigma,
            path_c=path_c,
            generation=generation,
            stopped=state.stopped | (offspring.losses[:, -1] - offspring.losses[:, 0] <= self.tol),
        )

    def is_diagonal(self, x0: Tensor) -> bool:
        """Say whether these problems get a diagonal covariance."""
        needed = FullCovariance.bytes_needed(x0)
        if self.covariance == "auto":
            return x0.shape[1] > MAX_AUTO_FULL or needed > COVARIANCE_BYTES
        if self.covariance == "full":
            check_full_covariance_fits(x0)
        return self.covariance == "diagonal"


def check_full_covariance_fits(x0: Tensor) -> None:
    if (needed := FullCovariance.bytes_needed(x0)) > COVARIANCE_BYTES:
        raise ValueError(
            f"Full covariances for {len(x0):,} problems of {x0.shape[1]:,} parameters need "
            f"{needed / 2**30:,.0f} GiB, over the limit of {COVARIANCE_BYTES // 2**30} GiB. "
            "Use 'cmaes' or 'hybrid' with covariance='diagonal'."
        )


def _mutations(
    state: EvolutionState, generator: torch.Generator, count: int
) -> tuple[Tensor, Tensor]:
    x = state.x
    free = state.free[:, None]
    noise = torch.randn(
        len(x), count, x.shape[1], generator=generator, dtype=x.dtype, device=x.device
    )
    steps = state.covariance.color(noise.mul_(free))
    # Its rounding would reach the fixed parameters.
    if isinstance(state.covariance, FullCovariance):
        steps.mul_(free)
    return noise, steps


def both_signs(moves: Tensor, population: int, dim: int = 1) -> Tensor:
    """`moves`, and then as many of their mirror images as fill the population."""
    return torch.cat([moves, -moves.narrow(dim, 0, population - moves.shape[dim])], dim)


def ranked(rates: Rates, noise: Tensor, steps: Tensor, losses: Tensor) -> Offspring:
    """NaN comes last. The losses beyond the steps are those of their mirror images.

    The worse of a pair ranks after all the better ones (Auger, Brockhoff and Hansen, 2011). Two
    parents that cancel would shorten the step, and σ would shrink for no reason.
    """
    losses, order = sortable(losses).sort(stable=True)
    rows = steps.shape[1]
    ranks = order.argsort()
    pairs = order.shape[1] - rows
    if pairs:
        first_is_worse = ranks[:, :pairs] > ranks[:, rows:]
        ranks[:, :pairs].add_(first_is_worse, alpha=2 * rows)
        ranks[:, rows:].add_(~first_is_worse, alpha=2 * rows)
        ranks = ranks.argsort().argsort()
    weights = rates.weights[ranks]
    negative = rates.negative.gather(1, ranks)
    if pairs:
        weights[:, :pairs].sub_(weights[:, rows:])
        negative[:, :pairs].add_(negative[:, rows:])
    return Offspring(noise, steps, weights[:, :rows], negative[:, :rows], losses)


def recombine(offspring: Offspring) -> tuple[Tensor, Tensor]:
    """The parents' weighted mean step, and the same step whitened."""
    weights = offspring.weights[:, None]
    return (weights @ offspring.steps)[:, 0], (weights @ offspring.noise)[:, 0]
