"""Where the searches of a multistart method begin."""

import math
from functools import lru_cache

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from softmmp_torch.devices import make_generator
from softmmp_torch.optim.domain import Domain
from softmmp_torch.optim.ledger import Evaluate, Ledger

TAIL = 1e-4
"""Normal deviates come from quantiles at least this far from 0 and 1."""
MAX_BITS = 12
"""The sequence has 2 to this power of points, and then repeats with another shift."""
CANDIDATES = 32
"""A problem asks for no more candidates once it has so many for its next start."""
SCREENED_IN_A_ROW = 2
"""A plain start follows so many screened ones, as a narrow basin's candidates would never win."""


class Starts:
    """Numbered starts for each problem, from a randomly shifted Sobol sequence. Number 0 is `x0`.

    A variable with two bounds gets values that fill its range evenly. Any other gets normal
    deviates round `x0`. Their width is log-uniform between `spread` and a limit that grows with the
    number, so later starts reach further, and some always stay near.

    Args:
        spread: `[problems, parameters]`, in the user's units.
    """

    def __init__(self, domain: Domain, spread: Tensor, seed: int) -> None:
        self.domain = domain
        self.spread = spread[:, None]
        problems, size = domain.x0.shape
        generator = make_generator(seed ^ 1 << 31)  # Not the stream of the offspring.
        shifts = torch.rand(problems, 1, size + 1, generator=generator, device="cpu")
        self.shifts = shifts.to(domain.x0)
        self.counts = torch.zeros_like(domain.x0[:, :1], dtype=torch.long)
        """`[problems, 1]`: the number of each problem's latest start."""

    def first(self, count: int) -> Tensor:
        """Return each problem's first starts, `[problems, count, parameters]`."""
        numbers = torch.arange(count, device=self.counts.device).expand(len(self.counts), -1)
        return self._points(self._uniform(numbers), numbers)

    def take(self, is_wanted: Tensor) -> Tensor:
        """Return each problem's next start, `[problems, parameters]`, and count it where wanted."""
        self.counts = self.counts + is_wanted[:, None]
        return self._points(self._uniform(self.counts), self.counts)[:, 0]

    def screen(self, ledger: Ledger, evaluate: Evaluate, count: int) -> None:
        """Spend up to `count` evaluations on choosing the next starts. These need none."""

    def _uniform(self, numbers: Tensor) -> Tensor:
        sequence = _sobol(self.shifts.shape[2], min(int(numbers.max()).bit_length(), MAX_BITS))
        points = sequence[numbers.cpu() % len(sequence)].to(self.shifts)
        rounds = 1 + numbers[..., None].to(self.shifts) // len(sequence)
        return (points + rounds * self.shifts).frac()

    def _points(self, uniform: Tensor, numbers: Tensor) -> Tensor:
        """Turn the Sobol points of these starts into the user's variables."""
        domain = self.domain
        numbers = numbers[..., None]
        x0 = domain.x0[:, None]
        quantiles = uniform[..., :-1]
        width = self.spread * (2 + 2 * numbers) ** uniform[..., -1:]
        x = x0 + width * (2 * quantiles.clamp(TAIL, 1 - TAIL) - 1).erfinv() * 2**0.5
        if box := domain.box:
            reflected = 2 * x.clamp(box.low, box.high) - x
            x = box.low.lerp(box.high, quantiles).where((box.high - box.low).isfinite(), reflected)
            x = x.clamp(box.low, box.high)
        return x.where((numbers > 0) & (domain.free[:, None] > 0), x0)


class ScreenedStarts(Starts):
    """Starts for a local method, which cannot leave the basin that it begins in.

    While one descent runs, candidates for the next start are evaluated, and the lowest is taken.
    They share a random half of their variables with the best point so far, as in variable
    neighbourhood search (Mladenović and Hansen, 1997). So a fit that has one of its terms right can
    keep it. Once as many such starts have failed as there are subsets of the variables, that
    neighbourhood is spent, and the starts are plain until there is a new best point.
    """

    def __init__(self, domain: Domain, spread: Tensor, seed: int) -> None:
        super().__init__(domain, spread, seed)
        self.drawn = 0
        """The candidates of each problem in all."""
        self.tried = torch.zeros_like(self.counts)
        """Those since it last took one."""
        self.best = domain.x0
        self.lowest = torch.full_like(domain.x0[:, :1], torch.inf)
        self.taken = torch.zeros_like(self.counts)
        """The screened starts of each problem in all."""
        self.failures = torch.zeros_like(self.counts)
        """Those since its best loss last fell, which was to `record`."""
        self.record = self.lowest
        self.patience = 2 ** domain.free.sum(1, keepdim=True)
        self.in_a_row = torch.full_like(self.counts, SCREENED_IN_A_ROW)

    def take(self, is_wanted: Tensor) -> Tensor:
        is_ready = (self.lowest < torch.inf) & (self.in_a_row < SCREENED_IN_A_ROW)
        is_screened = is_wanted[:, None] & is_ready & (self.failures < self.patience)
        is_plain = is_wanted[:, None] & ~is_screened
        starts = self.best.where(is_screened, super().take(is_plain[:, 0]))
        self.in_a_row = (self.in_a_row + is_screened).masked_fill(is_plain, 0)
        self.taken = self.taken + is_screened
        self.failures = self.failures + is_screened
        self.tried = self.tried.masked_fill(is_screened, 0)
        self.lowest = self.lowest.masked_fill(is_screened, torch.inf)
        return starts

    def screen(self, ledger: Ledger, evaluate: Evaluate, count: int) -> None:
        fun = ledger.found.fun[:, None]
        has_fallen = self.record - fun > ledger.rounding**0.5 * fun.abs()
        self.record = fun.where(has_fallen, self.record)
        self.failures = self.failures.masked_fill(has_fallen, 0)
        # The first descent may be all that is needed, and the second has a plain start.
        is_due = (self.tried < CANDIDATES) & (self.counts > 0) & (self.failures < self.patience)
        count = math.ceil(count * int(is_due.sum()) / len(is_due))  # All the problems pay for it.
        if not count:
            return
        points = self._candidates(ledger.found.x, count)
        with torch.no_grad():
            lowest, place = ledger.note(points, evaluate(points)).min(1, keepdim=True)
        best = points.take_along_dim(place[..., None], dim=1)[:, 0]
        self.best = best.where(lowest < self.lowest, self.best)
        self.lowest = lowest.minimum(self.lowest)
        self.tried = self.tried + count
        self.drawn += count

    def _candidates(self, x: Tensor, count: int) -> Tensor:
        """Return points that differ from `x` in the same variables, and in one at least."""
        lots = self._uniform(self.taken)[..., :-1] * self.domain.free[:, None]
        is_kept = (lots < 0.5) & (lots < lots.amax(2, keepdim=True))
        uniform = self._uniform(torch.arange(self.drawn, self.drawn + count, device="cpu"))
        drawn = self._points(uniform, 1 + self.counts + self.taken)
        return x[:, None].where(is_kept, drawn).to(self.domain.dtype)


@lru_cache(maxsize=4)
def _sobol(size: int, bits: int) -> Tensor:
    """Return the first 2^bits points. Variables beyond the engine's limit repeat earlier ones."""
    with torch.device("cpu"):
        points = SobolEngine(min(size, SobolEngine.MAXDIM)).draw_base2(bits)
        return points[:, torch.arange(size) % SobolEngine.MAXDIM]
