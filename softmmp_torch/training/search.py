"""Model selection: one search, with one rule, for maps, mixtures, codes and students.

Candidates come in *ladders*, each from a simple model to ever more elaborate ones. They are scored
by the Brier score of the held-out samples.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Rule:
    """A candidate must clearly beat the best so far. So a tie goes to the one that came first."""

    min_gain: float = 0.02
    """The share by which a score must be lower."""
    resolution: float = 1e-6
    """Scores that differ by less are equal, however near 0 they are."""

    def beats(self, score: float, earlier: float) -> bool:
        """A score of NaN, from a fit that diverged, is the worst."""
        if math.isnan(earlier):
            earlier = math.inf
        return score < earlier * (1 - self.min_gain) - self.resolution


@dataclass(frozen=True)
class Candidate(Generic[T]):
    """A model that could be chosen. It costs nothing until it is scored or built."""

    name: str
    validate: Callable[[], float]
    build: Callable[[], T]

    @cached_property
    def score(self) -> float:
        return self.validate()


@dataclass(frozen=True)
class Outcome(Generic[T]):
    winner: T
    trials: dict[str, float]
    """The score of each candidate that was tried, by name."""


def search(ladders: Sequence[Sequence[Candidate[T]]], rule: Rule) -> Outcome[T]:
    """Climb each ladder while a rung beats the one below it, and build the best candidate.

    A lone candidate is not scored.
    """
    best = ladders[0][0]
    if all(candidate is best for ladder in ladders for candidate in ladder):
        return Outcome(best.build(), {})
    trials = {}
    for ladder in ladders:
        below = float("inf")
        for candidate in ladder:
            trials[candidate.name] = candidate.score
            if not rule.beats(candidate.score, below):
                break
            below = candidate.score
            if rule.beats(candidate.score, best.score):
                best = candidate
    return Outcome(best.build(), trials)
