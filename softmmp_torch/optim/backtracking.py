"""L-BFGS with a backtracking line search, for an objective that stays the same from step to step.

A step costs one evaluation: the loss and the gradient at a trial point. Each problem is at its own
place in its own line search, so one that rejects its trial holds up no other. The direction is that
of `quasi_newton.py`, whose line search costs five evaluations but may be given a new objective.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from softmmp_torch.checks import check_number
from softmmp_torch.optim.base import Objective, State, loss_and_gradient, rounding_of
from softmmp_torch.optim.quasi_newton import MEMORY, inverse_hessian_times

MAX_AUTO_MEMORY = 32
"""A step's work grows with the square of the pairs."""
ARMIJO = 1e-4
"""A trial is accepted if it gains this share of what the slope predicts."""
SHORTEST, LONGEST = 0.1, 0.5
"""A rejected trial is followed by one between these shares of its length."""
EXPANSION = 4.0
"""A step along which the loss did not curve upwards is followed by one so many times as long."""
FIRST_ROUNDINGS = 100
"""The first step is long enough to change the point and its loss by so many roundings."""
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
    steepest: Tensor
    """`[problems, parameters]`: the largest absolute gradient so far."""
    rescaled_at: Tensor
    """`[problems, 1]`: the loss at which the diagonal was last taken from `steepest`."""
    is_misled: Tensor
    """`[problems, 1]`: whether the losses have contradicted the gradient in this line search."""


class _Trial(NamedTuple):
    x: Tensor
    loss: Tensor
    gradient: Tensor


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
            steepest=torch.zeros_like(x0),
            rescaled_at=x0.new_full((problems, 1), math.inf),
            is_misled=x0.new_zeros(problems, 1, dtype=torch.bool),
        )

    def step(
        self,
        objective: Objective,
        state: BacktrackingState,
        generator: torch.Generator,
        iteration: int,
    ) -> BacktrackingState:
        x = state.x.addcmul(state.length, state.direction)
        loss, grad = loss_and_gradient(objective, x)
        rounding = rounding_of(loss, x)
        trial = _Trial(x, loss.to(x).nan_to_num(math.inf, math.inf), grad * state.free)

        predicted = state.length * state.slope
        is_accepted = trial.loss < state.loss.add(predicted, alpha=ARMIJO)
        is_accepted &= ~state.stopped[:, None]
        moved, is_pair = _moved(state, is_accepted, trial)
        pairs = moved.moves, moved.changes
        direction = inverse_hessian_times(moved.gradient, *pairs, moved.diagonal)
        direction = direction.neg_().nan_to_num_(0.0, 0.0, 0.0)
        moved = replace(moved, direction=direction, slope=_dot(direction, moved.gradient))

        # The minimum of the parabola through both losses and the first slope.
        share = (predicted / (predicted + state.loss - trial.loss) / 2).nan_to_num_(SHORTEST)
        factor = share.clamp_(SHORTEST, LONGEST).masked_fill_(is_accepted, EXPANSION)
        length = (state.length * factor).masked_fill_(is_pair, 1)
        length = self._first_length(moved, rounding).where(state.loss == math.inf, length)
        length = length.nan_to_num_(0.0, 0.0, 0.0)

        is_misled = (state.is_misled | _contradicts(state, trial, rounding)) & ~is_accepted
        moved = replace(moved, length=length, is_misled=is_misled)

        gained = moved.rescaled_at - moved.loss > rounding**0.5 * moved.loss.abs()
        moved = _rescaled(moved, gained & ~self._can_go_on(moved, rounding))
        stopped = state.stopped | ~self._can_go_on(moved, rounding)[:, 0]
        return replace(moved, length=moved.length.masked_fill(stopped[:, None], 0), stopped=stopped)

    def _can_go_on(self, state: BacktrackingState, rounding: float) -> Tensor:
        """Say whose next trial moves the point, and should gain more than the tolerance."""
        least_gain = rounding * state.loss.abs() + self._tolerance(state)
        trial = state.x.addcmul(state.length, state.direction)
        return (-state.length * state.slope > least_gain) & (trial != state.x).any(1, keepdim=True)

    def _first_length(self, state: BacktrackingState, rounding: float) -> Tensor:
        """Return the length that moves by `lr`, or further if rounding would hide that."""
        visible = FIRST_ROUNDINGS * rounding
        move = (visible * state.x.abs().amax(1, keepdim=True)).clamp_(min=self.lr)
        by_move = move / state.direction.abs().amax(1, keepdim=True)
        return by_move.maximum(-visible * state.loss.abs() / state.slope)

    def _tolerance(self, state: BacktrackingState) -> Tensor | float:
        if self.tol is not None:
            return self.tol
        return (state.first_loss - state.loss).clamp_(max=1).mul_(RELATIVE_TOL)


def _moved(
    state: BacktrackingState, is_accepted: Tensor, trial: _Trial
) -> tuple[BacktrackingState, Tensor]:
    """Move the problems whose trial is accepted. Also return which of them got a curvature pair."""
    move = trial.x - state.x
    change = trial.gradient - state.gradient
    diagonal = _updated_diagonal(state.diagonal, move, change)
    least, most = diagonal.aminmax(dim=1, keepdim=True)
    is_pair = is_accepted & (least > 0) & (most < math.inf)

    def pushed(pairs: Tensor, new: Tensor) -> Tensor:
        return torch.cat([pairs[:, 1:], new[:, None]], dim=1).where(is_pair[..., None], pairs)

    grad = trial.gradient.where(is_accepted, state.gradient)
    moved = replace(
        state,
        x=trial.x.where(is_accepted, state.x),
        loss=trial.loss.where(is_accepted, state.loss),
        first_loss=trial.loss.where(state.loss == math.inf, state.first_loss),
        gradient=grad,
        steepest=state.steepest.maximum(grad.abs()),
        moves=pushed(state.moves, move),
        changes=pushed(state.changes, change),
        diagonal=diagonal.where(is_pair, state.diagonal),
    )
    return moved, is_pair


def _rescaled(state: BacktrackingState, is_due: Tensor) -> BacktrackingState:
    """Give these problems a second chance, with each variable in the scale of its gradients.

    A variable in far larger units than the others has a tiny gradient. No step moves it enough to
    show its curvature, so the descent seems to converge. At a true minimum this changes nothing.
    """
    if not is_due.any():
        return state
    gain = state.first_loss - state.loss
    diagonal = gain / state.steepest / state.steepest
    diagonal = diagonal.where(is_due & (diagonal > 0) & (diagonal < math.inf), state.diagonal)
    direction = (-diagonal * state.gradient).where(is_due, state.direction)
    return replace(
        state,
        direction=direction,
        slope=_dot(direction, state.gradient),
        length=state.length.masked_fill(is_due, 1),
        moves=state.moves.masked_fill(is_due[..., None], 0),
        changes=state.changes.masked_fill(is_due[..., None], 0),
        diagonal=diagonal,
        rescaled_at=state.loss.where(is_due, state.rescaled_at),
    )


def _contradicts(state: BacktrackingState, trial: _Trial, rounding: float) -> Tensor:
    """Say where the gradients at both ends of a step point downhill, and promise a clear gain."""
    slope = _dot(trial.gradient, state.direction).maximum(state.slope)
    size = state.loss.abs() + state.first_loss - state.loss
    return -state.length * slope > rounding**0.5 * size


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
