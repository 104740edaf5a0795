"""The hybrid of Eqs. 17 to 21: CMA-ES whose mean takes a gradient step in every generation.

The paper leaves that step's size open. Here it is a quasi-Newton step, which finds its own. Such a
descent is far more exact than selection, whose random moves would undo its work. So those moves are
held back as a detour: the offspring are drawn round `x` + detour, which moves just as the paper's
mean does. The iterate `x` takes the detour once that is lower, or once it is in a local minimum.
σ is left to CMA-ES alone, and so stays wide on a rugged function.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from softmmp_torch.checks import check_choice, check_number
from softmmp_torch.optim.base import Objective
from softmmp_torch.optim.cmaes import CMAES, EvolutionState, recombine
from softmmp_torch.optim.descent import Adam, GradientDescent
from softmmp_torch.optim.quasi_newton import QuasiNewton

SHIFTS: dict[str, Any] = {"lbfgs": QuasiNewton, "adam": Adam, "gd": GradientDescent}


@dataclass(frozen=True)
class HybridState(EvolutionState):
    shift: Any
    """The state of the gradient step."""
    detour: Tensor
    """`[problems, parameters]`: from `x` to the offspring's centre. It is selection's moves that
    have not paid yet, and 0 for a shift that tries no points."""
    selected_step: Tensor
    """`[problems]`: how far selection moved that centre in the last generation."""

    def describe(self, problems: slice) -> dict[str, Tensor]:
        return super().describe(problems) | {"selected_step": self.selected_step[problems].clone()}

    def on_new_objective(self) -> Self:
        return replace(self, shift=self.shift.on_new_objective())

    def shortened(self, before: Tensor, share: float) -> Self:
        return replace(super().shortened(before, share), shift=self.shift.shortened(before, share))


@dataclass(frozen=True)
class Hybrid(CMAES):
    """CMA-ES composed with a gradient step. It takes CMA-ES's settings, and these.

    Attributes:
        shift: The gradient step. "lbfgs" needs no step size, but the same objective from step to
            step. "adam" suits mini-batches, and "gd" is Eq. 17.
        lr: The paper's α. For "lbfgs" it is how far a parameter moves before any curvature is
            known.
        shift_in_paths: Whether the evolution paths see the shift, as in Eqs. 19 and 21.
        lbfgs_steps: The quasi-Newton steps of one shift. More suit a smooth objective.
        memory: The curvature pairs that L-BFGS keeps.
    """

    shift: str = "lbfgs"
    lr: float = 0.01
    shift_in_paths: bool = False
    lbfgs_steps: int = 1
    memory: int | str = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("shift", self.shift, SHIFTS)
        QuasiNewton(self.lr, self.memory)  # It checks the settings.
        check_number("lbfgs_steps", self.lbfgs_steps, integer=True, min=1, max=100)
        check_choice("shift_in_paths", self.shift_in_paths, (False, True))

    def init(self, x0: Tensor, free: Tensor) -> HybridState:
        shift = self.descent().init(x0, free)
        return HybridState(
            **vars(super().init(x0, free)),
            shift=shift,
            detour=torch.zeros_like(x0),
            selected_step=torch.zeros_like(x0[:, 0]),
        )

    def step(  # type: ignore[override]
        self, objective: Objective, state: HybridState, generator: torch.Generator, iteration: int
    ) -> EvolutionState:
        centred = replace(state, x=state.x + state.detour)
        offspring = self.select(objective, centred, generator)  # Eq. 18
        step, white_step = recombine(offspring)
        selected = state.detour.addcmul(state.sigma, step)

        descent = self.descent()
        if isinstance(descent, QuasiNewton):
            shifted = replace(state.shift, x=state.x)
            detour = selected
            for _ in range(self.lbfgs_steps):
                shifted, took_detour = descent.descend(objective, shifted, detour)
                detour = detour.masked_fill(took_detour, 0)
        else:
            start = replace(state.shift, x=state.x + selected)
            shifted = descent.step(objective, start, generator, iteration)  # Eq. 17
            detour = state.detour

        if self.shift_in_paths:
            shift = (shifted.x + detour - state.x - selected) / state.sigma
            white_shift = state.covariance.whiten(shift[:, None])[:, 0] * state.free
            share = _plausible_share(state, white_shift)
            step = step + share * shift
            white_step = white_step + share * white_shift
        # Eq. 20 as printed centres the offspring on the shifted mean, which would shrink C along
        # the selected step. They stay centred on the mean that they were drawn from.
        length = torch.linalg.vector_norm(selected - state.detour, dim=1)
        state = replace(state, shift=shifted, detour=detour, selected_step=length)
        return self.adapt(state, offspring, shifted.x, step, white_step, iteration)

    def descent(self) -> Any:
        """Return the optimizer that takes the gradient step."""
        if self.shift == "lbfgs":
            return QuasiNewton(self.lr, self.memory)
        return SHIFTS[self.shift](self.lr)


def _plausible_share(state: EvolutionState, white_shift: Tensor) -> Tensor:
    """How much of a shift selection could have made (Hansen's rule for injected solutions).

    A longer one, divided by a small σ, would lengthen the path without bound, and σ would run away.
    """
    s = state.rates.size
    longest = ((2 * s).sqrt() + 2 * s / (s + 2)) / state.rates.mu_eff.sqrt()
    return (longest / white_shift.norm(dim=1, keepdim=True)).clamp(max=1)
