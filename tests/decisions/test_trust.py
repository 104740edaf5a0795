"""Whether "I don't know" holds: no leak into validation, familiarity, and the thresholds."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import kstest
from sklearn.datasets import load_iris
from sklearn.metrics import roc_auc_score

from softmmp_torch import ECOCClassifier, SoftMMPClassifier
from softmmp_torch.data.duplicates import find_twins
from softmmp_torch.data.folds import assign_folds
from softmmp_torch.decisions import thresholds
from softmmp_torch.decisions.decision import Decision
from softmmp_torch.decisions.held_out import HeldOut


def shifted(samples, separation, seed=0):
    x, y = np.random.default_rng(seed).normal(size=(samples, 10)), np.arange(samples) % 3
    x[np.arange(samples), y] += separation
    return x, y


def held_out(confidence, wrong, weights=1.0, groups=None, copies=1.0):
    confidence, ones = torch.from_numpy(confidence), torch.ones(len(wrong)).double()
    groups = torch.arange(len(wrong)) if groups is None else torch.from_numpy(groups)
    parts = confidence, torch.from_numpy(wrong), ones * weights, groups, ones * copies
    unread = [ones] * 6
    return HeldOut(torch.ones(2), torch.ones(2), *parts, torch.tensor(False), *unread)


def test_on_wide_data_a_held_out_row_fares_as_a_fresh_one(quick):
    rng, y = np.random.default_rng(0), np.arange(1800) % 3
    x = rng.normal(size=(1800, 500)) + 0.2 * (np.arange(500) % 3 == y[:, None])
    model = quick(validation_fraction=0.2).fit(x[:300], y[:300])
    assert model.validation_.error == pytest.approx(1 - model.score(x[300:], y[300:]), abs=0.08)
    assert model.confidence(x[300:]).mean() == pytest.approx(
        float(model.validation_.confidence.mean()), abs=0.08
    )


def test_duplicates_do_not_flatter_validation(quick):
    (x, y), fresh = shifted(150, 1.5), shifted(2000, 1.5, seed=1)
    model = quick().fit(np.tile(x, (3, 1)), np.tile(y, 3))
    assert model.validation_.error == pytest.approx(1 - model.score(*fresh), abs=0.09)


def test_relatives_are_warned_of_unless_groups_names_them(quick):
    rng, source = np.random.default_rng(0), np.random.default_rng(1).permutation(400) // 4
    x, y = rng.normal(size=(100, 8))[source] + 0.01 * rng.normal(size=(400, 8)), source % 2
    with pytest.warns(UserWarning, match="near-duplicate"):
        quick().fit(x, y)
    # The labels say nothing of the rows.
    assert quick().fit(x, y, groups=source).validation_.error > 0.3


def test_familiarity_is_uniform_on_ordinary_rows_and_confidence_ranks_mistakes(quick):
    model, (x, y) = quick(validation_fraction=0.2).fit(*shifted(900, 2)), shifted(2000, 2, seed=1)
    assert kstest(model.familiarity(x), "uniform").statistic < 0.08
    right, (probabilities, confidence) = model.predict(x) == y, model.assess(x)
    assert roc_auc_score(right, confidence) > roc_auc_score(right, probabilities.max(1)) - 0.015


def test_familiarity_sees_dropped_directions(quick):
    rng, (z, y) = np.random.default_rng(0), shifted(400, 3)
    axes = np.linalg.qr(rng.normal(size=(300, 300)))[0]
    model = quick(n_features=10, map="plain").fit(z[:300] @ axes[:10], y[:300])
    assert np.median(model.confidence(z[300:] @ axes[:10])) > 0.5
    assert (
        model.confidence(z[300:] @ axes[:10] + 0.2 * rng.normal(size=(100, 290)) @ axes[10:]).max()
        < 0.05
    )


def test_familiarity_sees_the_empty_middle():
    x, y = np.random.default_rng(0).normal(size=(400, 200)), np.arange(400) % 2
    model = SoftMMPClassifier(map="plain", n_components=1, max_iter=0, random_state=0).fit(x, y)
    assert model.familiarity(np.zeros((1, 200))) < 0.01


@pytest.mark.parametrize(
    ("column", "value"), [("zero", 1e9), ("zero", 1), ("petal width (cm)", 40), ("site", "moon")]
)
def test_one_strange_cell_is_rejected_and_named(column, value, quick):
    x, y = load_iris(return_X_y=True, as_frame=True)
    x = x.assign(zero=0.0, site=np.where(np.arange(150) % 2, "north", "south"))
    model, rows = quick().fit(x, y), pd.concat([x[:1], x[:1].assign(**{column: value})])
    explanation = model.explain(rows, model.reject_threshold(0.2))
    assert explanation.reason.tolist() == ["", "unfamiliar"]
    assert explanation.column.tolist() == ["", column]


@pytest.mark.parametrize("kind", [SoftMMPClassifier, ECOCClassifier])
def test_a_row_between_two_classes_is_ambiguous(kind):
    model, row = kind(max_iter=6, random_state=0).fit(*shifted(600, 3)), shifted(1, 0)[0]
    row[0, :3] = 1.5, 1.5, 0
    assert model.explain(row, 0.9).reason.tolist() == ["ambiguous"]


@pytest.mark.parametrize("overconfidence", [1, 2])
def test_the_estimate_is_right_on_average_and_the_bound_seldom_exceeded(overconfidence):
    """Doubts are uniform up to 0.3, so the true error above a threshold is known."""
    rng, estimated, exceeded = np.random.default_rng(0), [], []
    for _ in range(150):
        doubt = rng.uniform(0, 0.3, 1500)
        validation = held_out(1 - doubt, rng.random(1500) < overconfidence * doubt)
        estimated.append(overconfidence * (1 - thresholds.estimate(validation, 0.08)) / 2)
        try:
            exceeded.append(
                overconfidence * (1 - thresholds.bound(validation, 0.08, 0.95)) / 2 > 0.08
            )
        except ValueError:
            continue
    assert np.mean(estimated) == pytest.approx(0.08, rel=0.1)
    assert len(exceeded) > 75
    assert sum(exceeded) <= 0.05 * 150


def test_too_few_rows_for_a_bound_are_told_how_many_it_takes():
    clean = held_out(np.full(100, 0.999), np.zeros(100, dtype=bool))
    with pytest.raises(ValueError, match=r"about 3[6-9]\d"):  # 0.99 to the 368th is half of 0.05.
        thresholds.bound(clean, 0.01, 0.95)


def test_the_bound_stops_at_its_first_failure():
    """The error is too high after 1,400 samples, and low again after 20,000."""
    wrong = np.isin(np.arange(20_000), np.arange(1000, 1400, 2))
    confidence = np.concatenate([np.linspace(1, 0.999, 1000), np.linspace(0.98, 0.9, 19_000)])
    assert thresholds.bound(held_out(confidence, wrong), 0.05, 0.95) > confidence[1400]


def test_copies_of_a_sample_add_no_certainty(quick):
    x, y = shifted(150, 9)
    with pytest.raises(ValueError, match="would take"):
        quick(map="plain").fit(np.tile(x, (8, 1)), np.tile(y, 8)).reject_threshold(
            0.01, certainty=0.95
        )
    assert quick(map="plain").fit(*shifted(1200, 9)).reject_threshold(0.01, certainty=0.95) < 1


def test_an_outlier_score_multiplies_the_odds_of_a_mistake():
    log_proba = torch.tensor([[0.8, 0.2]]).log()
    odds = Decision.neutral(2).odds_against(log_proba, torch.tensor([0]))
    ordinary, doubled = (
        Decision.neutral(2).confidence(odds, torch.tensor([score])) for score in (-5.0, 2.0)
    )
    assert (ordinary.item(), doubled.item()) == pytest.approx((0.8, 0.8 / 1.2), abs=2e-3)


def test_rows_of_a_few_values_that_repeat_by_chance_are_no_duplicates():
    rng = np.random.default_rng(0)
    for x, count in (rng.integers(2, size=(400, 6)), 400), (rng.integers(2, size=(40, 30)), 40):
        x = np.tile(x, (400 // count, 1))
        assert len(set(find_twins(x, x[:, 0]).copies)) == count


def test_the_least_confident_are_rejected_at_any_error_rate():
    record = held_out(np.linspace(0.4, 0.9, 1000), np.zeros(1000, dtype=bool))
    assert (record.confidence < thresholds.lowest_threshold(record, 3)).sum() == 19


def test_the_bound_is_on_the_weighted_error():
    rng, doubt = np.random.default_rng(0), np.linspace(0, 0.08, 20_000)
    wrong = rng.random(20_000) < doubt
    weights = torch.tensor(1.0 + 5 * wrong)
    sure = 1 - doubt >= thresholds.bound(held_out(1 - doubt, wrong, weights), 0.05, 0.95)
    assert 0.02 < np.average(wrong[sure], weights=weights[sure]) < 0.05


def test_a_group_counts_as_one_sample():
    clean = np.full(2000, 0.999), np.zeros(2000, dtype=bool)
    assert thresholds.bound(held_out(*clean, groups=np.arange(2000) // 10), 0.05, 0.95) == 0.999
    with pytest.raises(ValueError, match=r"worth 40 independent ones\. It would take about 7"):
        thresholds.bound(held_out(*clean, groups=np.arange(2000) // 50), 0.05, 0.95)


@pytest.mark.parametrize("is_wrong", [False, True])
def test_one_common_row_neither_ruins_the_bound_nor_hides_in_it(is_wrong):
    common = np.arange(3000) >= 2000
    groups, copies = np.arange(3000).clip(max=2000), torch.tensor(1.0 + 999 * common)
    record = held_out(
        np.where(common, 0.99, 0.999), common & is_wrong, groups=groups, copies=copies
    )
    assert thresholds.bound(record, 0.01, 0.95) == (0.999 if is_wrong else 0.99)


@pytest.mark.parametrize("case", ["rare class", "huge group", "neither"])
def test_all_rows_are_held_out_in_turn_where_one_fold_would_tell_too_little(case):
    rows = torch.arange(12_000)
    labels = (rows % (100 if case == "rare class" else 2) == 0).long()
    units = (rows - 2999).relu() if case == "huge group" else rows
    held = (assign_folds(labels, 0.2, torch.Generator(), units) > 0).float().mean()
    assert held == pytest.approx(0.2 if case == "neither" else 1)


@pytest.mark.parametrize(("outliers_err", "wanted"), [(True, 1), (False, 2)])
def test_the_outlier_score_counts_sooner_where_outliers_are_no_safer(outliers_err, wanted):
    score, p = torch.randn(4000).double(), 0.6 + 0.4 * torch.rand(4000)
    wrong = torch.rand(4000) < (1 - p) * ((score > 0) == outliers_err)
    decision = Decision.neutral(2).with_doubling_score(
        torch.stack([p, 1 - p], 1).log(), score, wrong.long()
    )
    assert decision.doubling_score == wanted
