"""A multistart search on the user's problems: which searches run, and when they begin again.

A `Search` holds all that its next step depends on, and no function of the user's. So it can be
pickled between any two steps, and goes on exactly as it would have.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from softmmp_torch.devices import make_generator
from softmmp_torch.optim.backtracking import Backtracking
from softmmp_torch.optim.base import Optimizer, State
from softmmp_torch.optim.batch import SearchBatch
from softmmp_torch.optim.cmaes import CMAES
from softmmp_torch.optim.domain import Domain
from softmmp_torch.optim.ledger import Evaluate, Ledger
from softmmp_torch.optim.plan import make_plan
from softmmp_torch.optim.probing import MAX_VARIABLES, Probe, probe, probe_cost
from softmmp_torch.optim.rates import population_size
from softmmp_torch.optim.result import Result
from softmmp_torch.optim.starts import ScreenedStarts, Starts

PROBE_TOLERANCE = 100
"""A probe overrules the stop rule only if it gains this many times `tol`."""
PROBE_SHARE = 0.02
"""With restarts="auto", a probe costs at most this share of the evaluations before it."""
MAX_POPULATION = 2**14
RENEW_EVERY = 5
"""The steps between looks for searches that have settled. Each look waits for the device."""


class Search:
    """The state of `minimize` and `AskTell`.

    Attributes:
        main: The method's searches; for the hybrid, those of CMA-ES.
        descents: The hybrid's searches by L-BFGS.
        can_leave: Whether the objective can be asked about some of the problems alone.
    """

    def __init__(
        self,
        domain: Domain,
        method: Any,
        seed: int,
        restarts: int | str,
        options: dict[str, Any],
        can_leave: bool = False,
    ) -> None:
        self.plan = plan = make_plan(domain, method, restarts, options)
        self.restarts = restarts
        self.copies = 1 if isinstance(restarts, str) else restarts
        self.can_leave = can_leave
        self.generator = make_generator(seed, domain.x0.device)
        self.ledger = Ledger(plan.domain)
        self.probed_at = 0
        self.main = self._make_batch(plan.optimizer, seed, isinstance(restarts, str))
        self.descents = plan.descent and self._make_batch(plan.descent, seed, restarts == "auto")
        self.batches = [self.main, self.descents] if self.descents else [self.main]

    @property
    def iterations(self) -> int:
        return self.main.steps

    def step(self, evaluate: Evaluate) -> None:
        """Take one step or generation. The hybrid's descents then catch up in evaluations."""
        main = self.main
        descents = self.descents
        self._step(main, evaluate)
        if not descents:
            return
        if descents.state.stopped.all():
            self._renew(descents)
        while descents.evaluations < self.plan.descent_share * main.evaluations:
            if self.restarts != "auto" and descents.state.stopped.all():
                return
            self._step(descents, evaluate)

    def look(self, evaluate: Evaluate) -> None:
        """Evaluate the iterates, which may be better than any point that their steps tried."""
        if not (self.main.is_lbfgs and self.iterations):
            self.ledger.measure(evaluate, self.main.iterates())

    def renew(self, batch: SearchBatch) -> None:
        """After every few steps, restart those of the batch's searches that have settled."""
        if batch.steps % RENEW_EVERY == 0 and (self.restarts == "auto" or batch is self.descents):
            self._renew(batch)

    def double_population(self) -> None:
        """With restarts="ipop", begin again with twice the population once all have settled."""
        main = self.main
        if self.restarts != "ipop" or not main.settled().all():
            return
        assert isinstance(main.optimizer, CMAES)
        self._note_iterates()
        domain = self.ledger.domain
        found = self.ledger.found
        doubled = 2 * population_size(main.optimizer.population, domain.x0.shape[1])
        main.optimizer = replace(main.optimizer, population=min(doubled, MAX_POPULATION))
        main.record = found.fun
        found.is_verified = torch.ones_like(found.is_verified)
        main.begin(domain.outside(domain.x0), domain.free)

    def is_finished(self) -> bool:
        """Say whether no problem has a search left to go on with."""
        if isinstance(self.restarts, str):
            return False
        is_stuck = self.ledger.found.lacks_gradient & (self.copies == 1)
        return bool((self._stopped() | is_stuck).all())

    def release(self) -> None:
        """Let the problems whose searches have all stopped leave, unless none would be left."""
        if not self.can_leave or isinstance(self.restarts, str):
            return
        running = self.ledger.running
        staying = (~self._stopped()).nonzero()[:, 0]
        if 0 < len(staying) < len(running):
            self._conclude()
            for batch in self.batches:
                batch.keep(staying)
            self.ledger.select(running[staying])

    def verify(self, evaluate: Evaluate) -> bool:
        """Probe the problems that have stopped, and return whether all of them are at a minimum."""
        ledger = self.ledger
        main = self.main
        is_small = ledger.domain.x0.shape[1] <= MAX_VARIABLES
        if isinstance(self.restarts, str) or not (
            main.is_evolution or (main.is_lbfgs and is_small)
        ):
            return True
        self._conclude()
        if self.descents and is_small:
            ledger.found.has_stopped = ledger.found.has_stopped | self._leads(self.descents)
        whole = ledger.all_found()
        is_due = whole.has_stopped & ~whole.is_verified & ~whole.has_failed
        if not is_due.any():
            return True
        running = ledger.running
        if self.can_leave:
            ledger.select(is_due.nonzero()[:, 0])
        try:
            found = ledger.found
            found.is_in_doubt = is_due[ledger.running]  # It stays so if the budget ends the probe.
            probed = self._probe(evaluate)
            found.is_verified = found.is_verified | found.is_in_doubt & ~probed.found_lower
            found.is_in_doubt = found.is_in_doubt & probed.found_lower
            found.units = probed.steps
        finally:
            ledger.select(running)
        return not ledger.all_found().is_in_doubt.any()

    def begin_rescaled(self) -> None:
        """Begin again at the best points that `verify` doubts, with each variable in its scale."""
        ledger = self.ledger
        if self.can_leave:
            ledger.select(ledger.all_found().is_in_doubt.nonzero()[:, 0])
        found = ledger.found
        start = ledger.domain.outside(found.x)
        by_problem = start, ledger.domain.free, found.units, found.scale, ~found.is_in_doubt
        x, free, units, scale, is_done = (t.repeat_interleave(self.copies, 0) for t in by_problem)
        for batch in self.batches:
            batch.begin(x, free, units)
            batch.course.safeguard.scale = scale
            batch.record = found.fun
            batch.stop(is_done)
        found.level = found.level.masked_fill(found.is_in_doubt, torch.inf)
        found.is_in_doubt = torch.zeros_like(found.is_in_doubt)

    def rescue(self, evaluate: Evaluate) -> None:
        """With restarts="auto", probe the best points ever more rarely, and go on from those that
        only seemed to be minima."""
        ledger = self.ledger
        due = max(probe_cost(ledger.domain.x0.shape[1]) / PROBE_SHARE, 2 * self.probed_at)
        if self.restarts != "auto" or ledger.evaluations < due:
            return
        self.probed_at = ledger.evaluations
        has_settled = self._is_best(ledger.found.ends[:, 0])
        if not has_settled.any():
            return
        probed = self._probe(evaluate)
        rows = (has_settled & probed.found_lower).nonzero()[:, 0]
        if len(rows):
            lower = ledger.domain.outside(ledger.found.x)
            self.batches[-1].restart(rows, lower[rows], probed.steps[rows])

    def least_gain(self, scale: Tensor) -> Tensor:
        """Return a difference of losses that is well beyond `tol`, for losses of this `scale`."""
        absolute = getattr(self.main.optimizer, "tol", None) or 0
        return PROBE_TOLERANCE * (self.plan.relative_tol * scale + absolute)

    def shown_state(self) -> State:
        """Return the state for a callback, with the iterates in the user's variables."""
        ledger = self.ledger
        state = self.main.state
        x = ledger.domain.inside(self.main.iterates())
        if not self.can_leave:
            return replace(state, x=x.view_as(state.x))
        means = ledger.all_found().mean[:, None].repeat(1, self.copies, 1).to(x)
        stopped = torch.ones_like(means[..., 0], dtype=torch.bool)
        means[ledger.running] = x
        stopped[ledger.running] = self.main.by_problem(state.stopped)
        free = ledger.whole_domain.free.repeat_interleave(self.copies, 0)
        return State(means.flatten(0, 1), free, stopped.flatten())

    def result(self) -> Result:
        """Return what has been found so far. It leaves the search as it was."""
        before = replace(self.ledger.found)
        self._conclude()
        result = self.ledger.result(self.iterations)
        self.ledger.found = before
        return result

    def _make_batch(self, optimizer: Optimizer, seed: int, restarts: bool) -> SearchBatch:
        domain = self.plan.domain
        is_screened = restarts and isinstance(optimizer, Backtracking)
        starts = (ScreenedStarts if is_screened else Starts)(domain, self.plan.spread, seed)
        batch = SearchBatch(optimizer, starts, self.plan.relative_tol, restarts)
        x = domain.outside(starts.first(self.copies) if self.copies > 1 else domain.x0)
        batch.begin(x, domain.free.repeat_interleave(self.copies, 0))
        return batch

    def _step(self, batch: SearchBatch, evaluate: Evaluate) -> None:
        ledger = self.ledger
        before = ledger.evaluations
        needs_gradient = batch is self.main and not batch.is_evolution
        batch.step(ledger, evaluate, self.generator, needs_gradient)
        if batch.steps % RENEW_EVERY == 0:
            batch.starts.screen(ledger, evaluate, RENEW_EVERY)
        batch.evaluations += ledger.evaluations - before
        self.renew(batch)

    def _renew(self, batch: SearchBatch) -> None:
        """Restart the searches that have settled.

        L-BFGS goes to the best point if no descent has been there. Otherwise a search gets a fresh
        start with restarts="auto", and waits without.
        """
        is_settled = batch.by_problem(batch.settled())[:, 0]
        if not is_settled.any():
            return
        found = self.ledger.found
        lowest = batch.by_problem(batch.course.lowest).amin(1)
        takes_best = is_settled & (found.fun < batch.record.minimum(lowest)) & batch.is_lbfgs
        is_renewed = is_settled if self.restarts == "auto" else takes_best
        problems = is_renewed.nonzero()[:, 0]
        if not len(problems):
            return
        # The best point counts as reached, lest a rounding of its loss offer it again and again.
        reached = found.fun.where(takes_best, lowest)
        batch.record = reached.minimum(batch.record).where(is_renewed, batch.record)
        starts = found.x
        if self.restarts == "auto":
            is_minimum = is_settled & ~batch.stalled()
            found.note_ends(lowest.where(is_minimum, torch.inf))
            starts = starts.where(takes_best[:, None], batch.starts.take(is_settled & ~takes_best))
        if batch is self.main:
            self._note_iterates(is_settled)
        batch.restart(problems * self.copies, self.ledger.domain.outside(starts)[problems])

    def _probe(self, evaluate: Evaluate) -> Probe:
        ledger = self.ledger
        found = ledger.found
        probed = probe(
            lambda x: ledger.measure(evaluate, x, is_probe=True),
            ledger.domain.outside(found.x),
            self.plan.sigma,
            self.least_gain(found.scale),
        )
        found.worst = found.worst.maximum(probed.highest)
        return probed

    def _conclude(self) -> None:
        """Bring the findings up to date with the state of the searches."""
        found = self.ledger.found
        main = self.main
        self._note_iterates()
        if self.restarts == "auto":  # A second search must have confirmed the best loss.
            found.has_stopped = self._is_best(found.ends[:, 1])
            return
        stopped = main.by_problem(main.state.stopped)
        leader = main.by_problem(main.course.lowest).argmin(1, keepdim=True)
        has_stalled = main.by_problem(main.stalled()).gather(1, leader)[:, 0]
        has_failed = main.by_problem(main.course.safeguard.has_failed).all(1)
        found.has_stopped = stopped.gather(1, leader)[:, 0]
        found.has_stalled = found.has_stalled.where(found.is_verified, has_stalled)
        found.has_failed = found.has_failed | has_failed

    def _note_iterates(self, which: Tensor | None = None) -> None:
        """Offer the iterates of these searches, or of all, as the problems' means."""
        main = self.main
        found = self.ledger.found
        levels = main.levels() if which is None else main.levels().where(which, torch.inf)
        found.note_iterates(self.ledger.domain.inside(main.iterates()), main.by_problem(levels))
        if main.is_evolution:
            scale = main.by_problem(main.course.safeguard.scale).amax(1)
        else:
            scale = (found.worst - found.fun).nan_to_num(0).clamp(0, 1)
        found.scale = found.scale.maximum(scale)

    def _stopped(self) -> Tensor:
        """Say which problems' searches have all stopped."""
        stopped = [batch.by_problem(batch.state.stopped) for batch in self.batches]
        return torch.cat(stopped, dim=1).all(1)

    def _leads(self, descents: SearchBatch) -> Tensor:
        """Say where a descent of the hybrid has stopped at the best loss, ahead of CMA-ES."""
        is_minimum = descents.state.stopped & ~descents.stalled()
        ends = descents.course.lowest.where(is_minimum, torch.inf)
        return self._is_best(descents.by_problem(ends).amin(1))

    def _is_best(self, losses: Tensor) -> Tensor:
        """Say which of these losses, one for each problem, are as good as its best."""
        found = self.ledger.found
        tolerance = self.least_gain(found.scale) + self.ledger.rounding**0.5 * found.fun.abs()
        return losses - found.fun <= tolerance
