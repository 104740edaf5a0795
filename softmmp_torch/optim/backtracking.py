"""L-BFGS with a backtracking line search, for an objective that stays the same from step to step.

A step costs one evaluation: the loss and the gradient at a trial point. Each problem is at its own
place in its own line search, so one that rejects its trial holds up no other. The direction is that
of `quasi_newton.py`, whose line search costs five evaluations but may be given a new objective.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from softmmp_torch.checks import check_number
from softmmp_torch.optim.base import Objective, State, loss_and_gradient, rounding_of
from softmmp_torch.optim.quasi_newton import MEMORY, inverse_hessian_times

MAX_AUTO_MEMORY = 32
ARMIJO = 1e-4
"""A trial is accepted if it gains this share of what the slope predicts."""
SHORTEST, LONGEST = 0.1, 0.5
"""A rejected trial is followed by one between these shares of its length."""
EXPANSION = 4.0
"""A step along which the loss did not curve upwards is followed by one so many times as long."""
FIRST_ROUNDINGS = 100
"""The first step is long enough to gain so many roundings of the loss."""
RELATIVE_TOL = 1e-16
"""The default `tol`, as a share of what the descent has gained, or of 1 if that is less."""


@dataclass(frozen=True)
class BacktrackingState(State):
    loss: Tensor
    """`[problems, 1]`: the loss at `x`, or inf before the first step."""
    first_loss: Tensor
    gradient: Tensor
    direction: Tensor
    length: Tensor
    """`[problems, 1]`: the next trial is at `x` + `length` · `direction`."""
    slope: Tensor
    """`[problems, 1]`: the loss's derivative along `direction`."""
    moves: Tensor
    changes: Tensor
    """The curvature pairs, `[problems, memory, parameters]`, as in `QuasiNewtonState`."""
    diagonal: Tensor
    """`[problems, parameters]`: the first estimate of the inverse Hessian."""


@dataclass(frozen=True)
class Backtracking:
    """L-BFGS with Armijo's rule, over the diagonal of Gilbert and Lemaréchal (1989).

    Attributes:
        lr: How far the steepest parameter moves in the first step.
        memory: The curvature pairs that are kept. "auto" is a quarter of the Hessian's entries,
            between `MEMORY` and `MAX_AUTO_MEMORY`.
        tol: A problem stops when its next trial would gain less than this, or than a rounding of
            its loss. None is `RELATIVE_TOL`.
    """

    lr: float = 0.01
    memory: int | str = "auto"
    tol: float | None = None

    def __post_init__(self) -> None:
        check_number("tol", self.tol, min=0, allow=[None])

    def init(self, x0: Tensor, free: Tensor) -> BacktrackingState:
        problems, size = x0.shape
        memory = self.memory
        if isinstance(memory, str):
            memory = min(max(MEMORY, size**2 // 4), MAX_AUTO_MEMORY)
        return BacktrackingState(
            x=x0,
            free=free,
            stopped=x0.new_zeros(problems, dtype=torch.bool),
            loss=x0.new_full((problems, 1), math.inf),
            first_loss=x0.new_full((problems, 1), math.inf),
            gradient=torch.zeros_like(x0),
            direction=torch.zeros_like(x0),
            length=x0.new_zeros(problems, 1),
            slope=x0.new_zeros(problems, 1),
            moves=x0.new_zeros(problems, memory, size),
            changes=x0.new_zeros(problems, memory, size),
            diagonal=torch.ones_like(x0),
        )

    def step(
        self,
        objective: Objective,
        state: BacktrackingState,
        generator: torch.Generator,
        iteration: int,
    ) -> BacktrackingState:
        trial = state.x.addcmul(state.length, state.direction)
        loss, grad = loss_and_gradient(objective, trial)
        rounding = rounding_of(loss, trial)
        loss = loss.to(trial).nan_to_num(math.inf, math.inf)
        grad = grad * state.free

        predicted = state.length * state.slope
        is_accepted = (loss < state.loss.add(predicted, alpha=ARMIJO)) & ~state.stopped[:, None]
        moved, is_pair = _moved(state, is_accepted, trial, loss, grad)
        direction = inverse_hessian_times(
            moved.gradient, moved.moves, moved.changes, moved.diagonal
        )
        direction = direction.neg_().nan_to_num_(0.0, 0.0, 0.0)
        slope = _dot(direction, moved.gradient)
        resolution = rounding * moved.loss.abs()

        # The minimum of the parabola through both losses and the first slope.
        share = (predicted / (predicted + state.loss - loss) / 2).nan_to_num_(SHORTEST)
        factor = share.clamp_(SHORTEST, LONGEST).masked_fill_(is_accepted, EXPANSION)
        length = (state.length * factor).masked_fill_(is_pair, 1)
        by_lr = self.lr / direction.abs().amax(1, keepdim=True)
        first_length = by_lr.maximum(-FIRST_ROUNDINGS * resolution / slope)
        length = first_length.where(state.loss == math.inf, length).nan_to_num_(0.0, 0.0, 0.0)

        can_gain = -length * slope > resolution + self._tolerance(moved)
        can_move = (moved.x.addcmul(length, direction) != moved.x).any(1)
        stopped = state.stopped | ~(can_gain[:, 0] & can_move)
        length = length.masked_fill_(stopped[:, None], 0)
        return replace(moved, direction=direction, slope=slope, length=length, stopped=stopped)

    def has_stalled(self, state: BacktrackingState, rounding: float) -> Tensor:
        """Say which problems stopped although their full step should have clearly gained."""
        gain = state.first_loss - state.loss
        is_promising = -state.slope > rounding**0.5 * (state.loss.abs() + gain) + (self.tol or 0)
        return state.stopped & is_promising[:, 0]

    def _tolerance(self, state: BacktrackingState) -> Tensor | float:
        if self.tol is not None:
            return self.tol
        return (state.first_loss - state.loss).clamp_(max=1).mul_(RELATIVE_TOL)


def _moved(
    state: BacktrackingState, is_accepted: Tensor, trial: Tensor, loss: Tensor, grad: Tensor
) -> tuple[BacktrackingState, Tensor]:
    """Move the problems whose trial is accepted. Also return which of them got a curvature pair."""
    move = trial - state.x
    change = grad - state.gradient
    diagonal = _updated_diagonal(state.diagonal, move, change)
    least, most = diagonal.aminmax(dim=1, keepdim=True)
    is_pair = is_accepted & (least > 0) & (most < math.inf)

    def pushed(pairs: Tensor, new: Tensor) -> Tensor:
        return torch.cat([pairs[:, 1:], new[:, None]], dim=1).where(is_pair[..., None], pairs)

    moved = replace(
        state,
        x=trial.where(is_accepted, state.x),
        loss=loss.where(is_accepted, state.loss),
        first_loss=loss.where(state.loss == math.inf, state.first_loss),
        gradient=grad.where(is_accepted, state.gradient),
        moves=pushed(state.moves, move),
        changes=pushed(state.changes, change),
        diagonal=diagonal.where(is_pair, state.diagonal),
    )
    return moved, is_pair


def _updated_diagonal(diagonal: Tensor, move: Tensor, change: Tensor) -> Tensor:
    """Scale the diagonal to fit a pair, and keep the diagonal of its BFGS update.

    The result is positive only if the loss curved upwards.
    """
    curvature = _dot(move, change)
    hessian = _dot(diagonal * change, change) / curvature / diagonal
    pull = hessian * move
    kept = (1 - pull * move / _dot(pull, move)).clamp_(min=0)
    return (change / curvature).mul_(change).addcmul_(hessian, kept).reciprocal_()


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1, keepdim=True)
