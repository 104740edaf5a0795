"""The record of a search's evaluations: what they found, what they cost, and whom they are for."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from softmmp_torch.optim.base import rounding_of
from softmmp_torch.optim.domain import Domain
from softmmp_torch.optim.findings import Findings
from softmmp_torch.optim.result import History, Result
from softmmp_torch.optim.rows import put_rows

MAX_HISTORY = 1000
"""A history that grows longer loses every other entry."""

Evaluate = Callable[[Tensor], Tensor]
"""The user's objective on the running problems: from their points to their losses."""


class Ledger:
    """Counts the evaluations, and keeps each problem's findings and the history of its best loss.

    Attributes:
        running: The numbers of the problems that the objective is asked about.
        domain: Their domain.
        found: Their findings.
        rounding: The relative rounding error of the losses.
    """

    def __init__(self, domain: Domain) -> None:
        self.running = torch.arange(len(domain.x0), device=domain.x0.device)
        self.whole_domain = domain
        self.domain = domain
        self.found = Findings.of(domain.x0)
        self._earlier = self.found  # Every problem's findings when `running` last changed.
        self.rounding = rounding_of(domain.x0, domain.x0)
        self.evaluations = 0
        self.seconds = 0.0
        self._history = list[tuple[int, float, Tensor]]()

    def select(self, problems: Tensor) -> None:
        """Make these the running problems. Their numbers must be in order."""
        self._earlier = self.all_found()
        self.running = problems
        self.domain = self.whole_domain[problems]
        self.found = self._earlier[problems]

    def all_found(self) -> Findings:
        """Return the findings of all the problems, running or not."""
        if len(self.running) == len(self._earlier.fun):
            return self.found
        return put_rows(self._earlier, self.running, self.found)

    @torch.no_grad()
    def measure(self, evaluate: Evaluate, x: Tensor, is_probe: bool = False) -> Tensor:
        """Evaluate the optimizer's points `x`, and return the losses as `note` does."""
        points = self.domain.inside(x)
        return self.note(points, evaluate(points), is_probe)

    def note(self, points: Tensor, losses: Any, is_probe: bool = False) -> Tensor:
        """Remember the objective's answer for the user's points, and return it with inf for NaN."""
        if not isinstance(losses, Tensor):
            raise ValueError(f"fn must return a tensor; it returned a {type(losses).__name__}.")
        if losses.shape != points.shape[:2]:
            raise ValueError(
                f"fn must map [problems, population, parameters] to [problems, population]; "
                f"it mapped {list(points.shape)} to {list(losses.shape)}."
            )
        self.evaluations += losses.shape[1]
        self.rounding = rounding_of(losses, points)
        found = self.found
        values = losses.detach().to(found.fun).nan_to_num(torch.inf, torch.inf, -torch.inf)
        found.note(points.detach(), values)
        if not is_probe:  # Its longest moves go far beyond what the search has seen.
            found.worst = found.worst.maximum(values.amax(1))
        return values

    def note_gradient(self, gradient: Tensor, losses: Tensor) -> None:
        """Remember whether a gradient is finite, if it is that of the best point."""
        found = self.found
        is_best = losses <= found.fun[:, None]
        is_bad = ~gradient.isfinite() & (self.domain.free[:, None] > 0)
        lacks_gradient = (is_bad.any(2) & is_best).any(1)
        found.lacks_gradient = lacks_gradient.where(is_best.any(1), found.lacks_gradient)

    def note_progress(self, seconds: float) -> None:
        """Add the best losses so far to the history."""
        self.seconds = seconds
        if self._history and self._history[-1][0] == self.evaluations:
            self._history.pop()
        self._history.append((self.evaluations, seconds, self.all_found().fun))
        if len(self._history) > MAX_HISTORY:
            del self._history[1:-1:2]

    def result(self, iterations: int) -> Result:
        self.note_progress(self.seconds)
        evaluations, seconds, losses = zip(*self._history, strict=True)
        history = History(
            torch.tensor(evaluations, device="cpu"),
            torch.tensor(seconds, dtype=torch.float64, device="cpu"),
            torch.stack(losses).cpu(),
        )
        found = self.all_found()
        x = found.x.to(self.domain.dtype)
        mean = found.mean.to(self.domain.dtype)
        reasons = found.reasons(self.rounding)
        return Result(x, found.fun, iterations, reasons, self.evaluations, mean, history)
