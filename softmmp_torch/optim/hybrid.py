"""The hybrid of Eqs. 17 to 21: CMA-ES whose mean takes a gradient step in every generation."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from softmmp_torch.checks import check_choice, check_number
from softmmp_torch.optim.base import Objective, State
from softmmp_torch.optim.cmaes import CMAES, EvolutionState, recombine
from softmmp_torch.optim.descent import Adam, GradientDescent

SHIFTS = {"adam": Adam, "gd": GradientDescent}


@dataclass(frozen=True)
class HybridState(EvolutionState):
    shift: State


@dataclass(frozen=True)
class Hybrid(CMAES):
    """CMA-ES composed with a gradient step. It takes CMA-ES's settings, and these.

    Attributes:
        shift: The gradient step: "gd" is Eq. 17, "adam" evens out the parameters' scales.
        lr: Its step size, the paper's α.
        shift_in_paths: Whether the evolution paths see the shift, as in Eqs. 19 and 21.
    """

    shift: str = "adam"
    lr: float = 0.01
    shift_in_paths: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("shift", self.shift, SHIFTS)
        check_number("lr", self.lr, above=0)
        check_choice("shift_in_paths", self.shift_in_paths, (False, True))

    def init(self, x0: Tensor, free: Tensor) -> HybridState:
        descent = SHIFTS[self.shift](self.lr)
        return HybridState(**vars(super().init(x0, free)), shift=descent.init(x0, free))

    def step(  # type: ignore[override]
        self, objective: Objective, state: HybridState, generator: torch.Generator, iteration: int
    ) -> EvolutionState:
        offspring = self.select(objective, state, generator)  # Eq. 18
        step, white_step = recombine(offspring)
        mean = state.x.addcmul(state.sigma, step)
        descent = SHIFTS[self.shift](self.lr)
        shifted = descent.step(objective, replace(state.shift, x=mean), generator, iteration)

        if self.shift_in_paths:
            shift = (shifted.x - mean) / state.sigma
            white_shift = state.covariance.whiten(shift[:, None])[:, 0] * state.free
            share = _plausible_share(state, white_shift)
            step = step + share * shift
            white_step = white_step + share * white_shift
        # Eq. 20 as printed centres the offspring on the shifted mean, which would shrink C along
        # the selected step. They stay centred on the mean that they were drawn from.
        state = replace(state, shift=shifted)
        return self.adapt(state, offspring, shifted.x, step, white_step, iteration)


def _plausible_share(state: EvolutionState, white_shift: Tensor) -> Tensor:
    """How much of a shift selection could have made (Hansen's rule for injected solutions).

    A longer one, divided by a small σ, would lengthen the path without bound, and σ would run away.
    """
    s = state.rates.size
    longest = ((2 * s).sqrt() + 2 * s / (s + 2)) / state.rates.mu_eff.sqrt()
    return (longest / white_shift.norm(dim=1, keepdim=True)).clamp(max=1)
