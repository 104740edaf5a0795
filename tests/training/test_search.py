import math

import pytest

from softmmp_torch.training.search import Candidate, Rule, search


def run(*ladders, rule=None):
    """Search ladders of `{name: score}`. Returns the outcome, and the names scored and built."""
    scored, built = [], []

    def candidate(name, score):
        return Candidate(
            name, lambda: scored.append(name) or score, lambda: built.append(name) or name
        )

    candidates = [[candidate(*rung) for rung in ladder.items()] for ladder in ladders]
    return search(candidates, rule or Rule()), scored, built


@pytest.mark.parametrize(
    ("rule", "score", "earlier", "beats"),
    [
        (Rule(), 0.979, 1, True),
        (Rule(), 0.981, 1, False),
        (Rule(min_gain=0.5), 0.51, 1, False),
        (Rule(min_gain=0, resolution=0), 1, 1, False),
        (Rule(), 0, 1e-7, False),
        (Rule(resolution=0), 0, 1e-7, True),
        (Rule(), 5, math.inf, True),
        (Rule(), math.nan, 1, False),
    ],
)
def test_a_score_must_be_clearly_lower(rule, score, earlier, beats):
    assert rule.beats(score, earlier) is beats


def test_a_ladder_is_climbed_until_a_rung_fails_and_only_the_winner_is_built():
    outcome, scored, built = run({"one": 0.5, "two": 0.4, "three": 0.399, "four": 0.1})
    assert (outcome.winner, scored, built) == ("two", ["one", "two", "three"], ["two"])
    assert outcome.trials == {"one": 0.5, "two": 0.4, "three": 0.399}


def test_a_ladder_that_starts_behind_may_still_win():
    assert run({"usual": 0.3}, {"one": 0.6, "two": 0.4, "three": 0.2})[0].winner == "three"


def test_a_near_tie_goes_to_the_first_unless_the_rule_is_lenient():
    ladders = {"usual": 0.3}, {"rival": 0.297}
    assert run(*ladders)[0].winner == "usual"
    assert run(*ladders, rule=Rule(min_gain=0.005))[0].winner == "rival"


def test_a_lone_candidate_is_not_scored():
    outcome, scored, _ = run({"only": 0.3})
    assert (outcome.winner, outcome.trials, scored) == ("only", {}, [])


def test_a_rung_that_two_ladders_share_is_scored_once():
    scored = []
    foot = Candidate("foot", lambda: scored.append(1) or 0.5, lambda: "foot")
    top = Candidate("top", lambda: 0.2, lambda: "top")
    assert search([[foot], [foot]], Rule()).trials == {}
    assert (search([[foot], [foot, top]], Rule()).winner, scored) == ("top", [1])


@pytest.mark.parametrize("order", [1, -1], ids=["first", "last"])
def test_a_candidate_that_diverged_never_wins(order):
    ladders = [{"diverged": math.nan}, {"sound": 0.3}]
    assert run(*ladders[::order])[0].winner == "sound"
