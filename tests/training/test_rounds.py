"""The rounds, with a trainer whose mistakes at each iteration are given."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from softmmp_torch.data.folds import Folds
from softmmp_torch.progress import train_in_rounds
from softmmp_torch.training.rounds import Budget, Rounds, Schedule, ValidationStep

LABELS = torch.arange(1000) % 2


@dataclass(frozen=True)
class State:
    iteration: torch.Tensor
    draws: torch.Tensor


class Scripted:
    """Gets so many of the samples wrong. Each step costs ten evaluations, and draws a number."""

    def __init__(self, mistakes, stop_at=None):
        self.mistakes = mistakes
        self.stop_at = stop_at

    def init(self):
        return State(torch.tensor(0), torch.tensor(0.0))

    def validate(self, state, generator):
        mistakes = self.mistakes[int(state.iteration)]
        scores = torch.eye(2)[LABELS ^ (torch.arange(1000) < (mistakes or 0))]
        scores = scores * torch.nan if mistakes is None else scores
        return ValidationStep(scores.expand(2, -1, -1), 1.0, int(state.iteration) == self.stop_at)

    def advance(self, state, validation, generator, steps, total):
        self.trace = SimpleNamespace(steps=steps, read=lambda: (10 * len(steps), {}))
        draws = torch.rand(len(steps), generator=generator).sum()
        return State(state.iteration + len(steps), state.draws + draws)

    def model(self, state):
        return state


def run(trainer, budget=None, patience=None, keep_best=True, validates=True, resume=None):
    folds = Folds(LABELS, torch.ones(1000), torch.full((1000,), 1 if validates else -1))
    schedule = Schedule(budget or Budget(len(trainer.mistakes) - 1), 1, patience, keep_best)
    rounds, seen = Rounds(trainer, folds, schedule, 0, ["a", "b"]), []
    done = rounds.restore(lambda fresh: resume) if resume else 0
    train_in_rounds(rounds, 1, seen.append, done)
    return rounds, seen


def test_the_history_has_each_validation_steps_error_and_brier_score():
    history, spent = run(Scripted([300, 100, 200]))[0].records()
    assert [row["error/val"] for row in history] == pytest.approx([0.3, 0.1, 0.2])
    # At the best temperature, the probability of a mistake is the error rate.
    wanted = [2 * error * (1 - error) for error in (0.3, 0.1, 0.2)]
    assert [row["brier/val"] for row in history] == pytest.approx(wanted, abs=0.002)
    assert [row["evaluations"] for row in spent] == [0, 10, 20]


@pytest.mark.parametrize(
    ("options", "kept"), [({}, 1), ({"keep_best": False}, 3), ({"validates": False}, 3)]
)
def test_the_first_best_iterate_is_kept_or_the_last_that_is_finite(options, kept):
    rounds, _ = run(Scripted([300, 100, 100, 200, None]), **options)
    assert rounds.kept.iteration == rounds.kept.model.iteration == kept


@pytest.mark.parametrize(
    ("mistakes", "options", "end"),
    [
        ([300, 200, 250, 250, 100, 100], {}, 3),
        ([300, 200, 250, 150, 150, 150, 100], {}, 5),
        ([300, 299, 298, 100], {}, 2),
        ([300, None, None, 100], {}, 2),
        ([300, 300, 300, 300], {"keep_best": False}, 3),
    ],
    ids=["no gain", "a gain in time", "under 1%", "diverged", "keep the last"],
)
def test_patience_ends_a_training_that_has_stalled(mistakes, options, end):
    assert run(Scripted(mistakes), patience=2, **options)[1][-1].iteration == end


def test_a_budget_of_evaluations_is_not_exceeded_and_an_optimizer_may_stop_sooner():
    budget = Budget(None, evaluations=45)
    assert run(Scripted([100] * 9), budget)[1][-1].scalars["spent/evaluations"] == 40
    assert run(Scripted([100] * 9, stop_at=2), budget)[1][-1].iteration == 2


def test_the_first_limit_of_a_budget_counts():
    assert Budget(7, evaluations=100).total(done=2, evaluations=20, seconds=1) == 7
    assert Budget(None, evaluations=100, seconds=2.6).total(done=2, evaluations=20, seconds=1) == 5


def test_rounds_that_resume_at_any_validation_step_draw_and_keep_the_same():
    mistakes = [300, 100, 200, 150]
    whole, seen = run(Scripted(mistakes))
    for progress in seen:
        resumed, later = run(Scripted(mistakes), resume=progress.checkpoint)
        assert later[0].iteration == progress.iteration
        assert (resumed.state, resumed.kept.model) == (whole.state, whole.kept.model)
        assert torch.equal(resumed.history, whole.history)
        assert torch.equal(resumed.spent[:, 0], whole.spent[:, 0])
