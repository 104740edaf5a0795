"""L-BFGS (Nocedal, 1980) on a batch of independent problems: a method, and the hybrid's shift.

It needs no step size. Each step takes one gradient, and tries a few lengths along the quasi-Newton
direction in one call of the objective. Each problem has its own curvature pairs and its own choice
of length, and no value is read back from the device.

No loss is compared with an earlier step's, so the objective may change between steps, as it does in
training. `backtracking.py` has the cheaper line search that a fixed objective allows.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from softmmp_torch.checks import check_number
from softmmp_torch.optim.base import Objective, State, gradient

MEMORY = 8
"""The curvature pairs that are kept by default."""
LENGTHS = 0.0, 0.25, 1.0, 2.0, 1.0
"""The lengths that are tried, in quasi-Newton steps. The last is tried with the detour added."""
MAGNITUDE_RATE = 0.02
"""The weight of the latest gradient in the running mean of its magnitudes."""
MAGNITUDE_FLOOR = 0.01
"""A parameter's magnitude counts as at least this share of the mean one."""
BACKTRACK = 1 / 32
"""After a step in which no length helped, the next is shorter by this factor."""
MAX_FAILURES = 4
"""After so many such steps in a row, the point is a local minimum."""


@dataclass(frozen=True)
class QuasiNewtonState(State):
    moves: Tensor
    """`[problems, memory, parameters]`: the s of each pair, the oldest first. An unused one is
    0."""
    changes: Tensor
    """The y of each pair: how the gradient changed over that move."""
    last_move: Tensor
    last_gradient: Tensor
    magnitudes: Tensor
    """`[problems, parameters]`: a running mean of the gradient's absolute values."""
    scale: Tensor
    """`[problems, 1]`: the first estimate of the inverse Hessian is `scale` / `magnitudes`."""
    failures: Tensor
    """`[problems, 1]`: the steps in a row in which no length helped."""
    lengths: Tensor
    """`LENGTHS`, on the device."""

    def on_new_objective(self) -> Self:
        """The gradients of two objectives make no pair. The older pairs are still a fair guide."""
        return replace(self, last_move=torch.zeros_like(self.last_move))

    def shortened(self, before: Tensor, share: float) -> Self:
        return replace(super().shortened(before, share), last_move=share * self.last_move)


@dataclass(frozen=True)
class QuasiNewton:
    """L-BFGS whose first estimate of the inverse Hessian is diagonal, as RMSprop's is.

    Attributes:
        lr: About how far each parameter moves in the first step, before any curvature is known.
        memory: The curvature pairs that are kept. "auto" is `MEMORY`.
    """

    lr: float = 0.01
    memory: int | str = "auto"

    def __post_init__(self) -> None:
        check_number("lr", self.lr, above=0)
        check_number("memory", self.memory, integer=True, min=1, max=1000, allow=["auto"])

    def init(self, x0: Tensor, free: Tensor) -> QuasiNewtonState:
        problems, size = x0.shape
        memory = MEMORY if isinstance(self.memory, str) else self.memory
        return QuasiNewtonState(
            x=x0,
            free=free,
            stopped=x0.new_zeros(problems, dtype=torch.bool),
            moves=x0.new_zeros(problems, memory, size),
            changes=x0.new_zeros(problems, memory, size),
            last_move=torch.zeros_like(x0),
            last_gradient=torch.zeros_like(x0),
            magnitudes=torch.zeros_like(x0),
            scale=x0.new_full((problems, 1), self.lr * MAGNITUDE_RATE),
            failures=x0.new_zeros(problems, 1),
            lengths=x0.new_tensor(LENGTHS),
        )

    def step(
        self,
        objective: Objective,
        state: QuasiNewtonState,
        generator: torch.Generator,
        iteration: int,
    ) -> QuasiNewtonState:
        state, moves = self._moves(objective, state)
        return self._take_best(objective, state, moves[:, :-1])[0]

    def descend(
        self, objective: Objective, state: QuasiNewtonState, detour: Tensor
    ) -> tuple[QuasiNewtonState, Tensor]:
        """Take a step, with a `detour` if that ends lower, or if the point is a local minimum.

        Also returns a mask `[problems, 1]` of the problems that took their detour.
        """
        state, moves = self._moves(objective, state)
        moves[:, -1] += detour
        return self._take_best(objective, state, moves)

    def _moves(
        self, objective: Objective, state: QuasiNewtonState
    ) -> tuple[QuasiNewtonState, Tensor]:
        """Return the state after a new gradient, and a move for each of `LENGTHS`."""
        grad = state.free * gradient(objective, state.x)
        state, diagonal = _with_new_pair(state, grad)
        direction = -inverse_hessian_times(grad, state.moves, state.changes, diagonal)
        return state, state.lengths[:, None] * direction.nan_to_num_(0.0, 0.0, 0.0)[:, None]

    @torch.no_grad()
    def _take_best(
        self, objective: Objective, state: QuasiNewtonState, moves: Tensor
    ) -> tuple[QuasiNewtonState, Tensor]:
        losses = objective(state.x[:, None] + moves).nan_to_num(math.inf, math.inf)
        with_detour = len(state.lengths) - 1
        best = losses.argmin(1, keepdim=True)  # The first of equals, so a tie is no move.
        failures = (state.failures + 1).mul_(best == 0)
        is_stuck = (failures >= MAX_FAILURES) & (losses[:, -1:] < math.inf)
        if moves.shape[1] > with_detour:
            best.masked_fill_(is_stuck, with_detour)
        move = moves.take_along_dim(best[..., None], dim=1)[:, 0]
        # This scale serves if the move gives no pair, as on a slope that does not curve upwards.
        scale = state.scale * state.lengths[best].clamp_(min=BACKTRACK)
        moved = replace(
            state,
            x=state.x + move,
            last_move=move,
            scale=scale.masked_fill_(is_stuck, self.lr),
            failures=failures.masked_fill_(is_stuck, 0),
        )
        return moved, best == with_detour


def _with_new_pair(state: QuasiNewtonState, grad: Tensor) -> tuple[QuasiNewtonState, Tensor]:
    """The state after seeing `grad`, and the diagonal first estimate of the inverse Hessian."""
    magnitudes = state.magnitudes.lerp(grad.abs(), MAGNITUDE_RATE)
    floored = magnitudes.add(magnitudes.mean(1, keepdim=True), alpha=MAGNITUDE_FLOOR)
    change = grad - state.last_gradient
    curvature = (state.last_move * change).sum(1, keepdim=True)
    secant_scale = curvature / (change * (change / floored)).sum(1, keepdim=True)
    is_pair = (secant_scale > 0) & (secant_scale < math.inf)
    scale = secant_scale.where(is_pair, state.scale)

    # The oldest pair makes room. After a failure all go, as they have misled.
    are_trusted = (state.failures == 0).expand(-1, state.moves.shape[1] - 1)
    kept = torch.cat([are_trusted, is_pair], dim=1)[..., None]
    moves = torch.cat([state.moves[:, 1:], state.last_move[:, None]], dim=1).mul_(kept)
    changes = torch.cat([state.changes[:, 1:], change[:, None]], dim=1).mul_(kept)
    seen = replace(
        state, moves=moves, changes=changes, last_gradient=grad, magnitudes=magnitudes, scale=scale
    )
    return seen, scale / floored


def inverse_hessian_times(grad: Tensor, moves: Tensor, changes: Tensor, diagonal: Tensor) -> Tensor:
    """L-BFGS's two-loop recursion, with each loop as one triangular solve.

    That is the compact form of Byrd, Nocedal and Schnabel (1994). `grad` and `diagonal` are
    `[problems, parameters]`, and the pairs `[problems, pairs, parameters]`.
    """
    products = torch.bmm(moves, changes.mT)
    curvatures = products.diagonal(dim1=1, dim2=2)
    curvatures.add_(curvatures == 0)  # An unused pair then has no effect.
    row = grad[:, None]
    alphas = solve_triangular(products.mT, torch.bmm(row, moves.mT), upper=False, left=False)
    first = torch.baddbmm(row, alphas, changes, alpha=-1).mul_(diagonal[:, None])
    targets = torch.baddbmm(alphas * curvatures[:, None], first, changes.mT, alpha=-1)
    corrections = solve_triangular(products, targets, upper=True, left=False)
    return torch.baddbmm(first, corrections, moves)[:, 0]
