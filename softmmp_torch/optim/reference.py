"""The `cmaes` package behind our interface: an independent, much slower CMA-ES to compare with."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from cmaes import CMA
from torch import Tensor

from softmmp_torch.optim.base import Objective, State
from softmmp_torch.optim.cmaes import CMAES, check_full_covariance_fits
from softmmp_torch.optim.rates import population_size


@dataclass(frozen=True)
class ReferenceState(State):
    sigma: Tensor
    path_sigma: Tensor
    path_c: Tensor
    matrix: Tensor

    def describe(self, problems: slice) -> dict[str, Tensor]:
        return {"sigma": self.sigma[problems, 0].to(self.x, copy=True)}


@dataclass(frozen=True)
class ReferenceCMAES:
    """One `cmaes.CMA` for each problem, on the CPU, with all offspring still evaluated in one call.

    The strategies are rebuilt from the state in every generation, so that runs can resume. That
    costs little, since the package decomposes C in every generation anyway.
    """

    sigma: float = 0.5
    population: int | str = "auto"
    tol: float = 1e-12

    def __post_init__(self) -> None:
        CMAES(self.sigma, self.population, tol=self.tol)  # It checks the settings.

    def init(self, x0: Tensor, free: Tensor) -> ReferenceState:
        check_full_covariance_fits(x0)
        zeros = torch.zeros(x0.shape, dtype=torch.float64)
        stopped = x0.new_zeros(len(x0), dtype=torch.bool)
        sigma = zeros[:, :1] + self.sigma
        return ReferenceState(
            x0, free, stopped, sigma, zeros, zeros.clone(), (zeros + 1).diag_embed()
        )

    @torch.no_grad()
    def step(
        self,
        objective: Objective,
        state: ReferenceState,
        generator: torch.Generator,
        iteration: int,
    ) -> ReferenceState:
        population = population_size(self.population, state.x.shape[1])
        seeds = torch.randint(2**31, (len(state.x),), generator=generator, device=generator.device)
        mean = state.x.cpu().double().numpy().copy()
        searched = state.free.cpu().numpy() > 0
        sigma = state.sigma.numpy()
        path_sigma = state.path_sigma.numpy()
        path_c = state.path_c.numpy()
        matrix = state.matrix.numpy()

        strategies = {}
        points = mean[:, None].repeat(population, axis=1)
        for p in np.flatnonzero(~state.stopped.cpu().numpy()):
            free = searched[p]
            strategy = strategies[p] = CMA(
                mean[p, free],
                sigma[p, 0],
                seed=int(seeds[p]),
                population_size=population,
                cov=matrix[p][np.ix_(free, free)],
            )
            # The package has no public way to carry its state over, so its version is bounded.
            strategy._p_sigma = path_sigma[p, free]
            strategy._pc = path_c[p, free]
            strategy._g = iteration - 1
            points[p][:, free] = [strategy.ask() for _ in range(population)]

        losses = objective(torch.from_numpy(points).to(state.x))
        fitness = losses.nan_to_num(torch.inf).tolist()
        for p, strategy in strategies.items():
            free = searched[p]
            strategy.tell(list(zip(points[p][:, free], fitness[p], strict=True)))
            mean[p, free] = strategy.mean
            sigma[p] = strategy._sigma
            path_sigma[p, free] = strategy._p_sigma
            path_c[p, free] = strategy._pc
            matrix[p][np.ix_(free, free)] = strategy._C
        stopped = state.stopped | (losses.amax(1) - losses.amin(1) <= self.tol)
        return replace(state, x=torch.from_numpy(mean).to(state.x), stopped=stopped)
