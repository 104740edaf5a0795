import numpy as np
import pytest
import torch
from sklearn.datasets import make_blobs
from sklearn.metrics import brier_score_loss, log_loss

from softmmp_torch.data.folds import Folds, assign_folds, brier_score, hold_out
from softmmp_torch.data.splits import hold_out_for_testing
from softmmp_torch.decisions.decision import Decision, calibrated_log_proba, fit_calibration
from softmmp_torch.decisions.thresholds import rejection_curve

ALL = torch.ones(4, dtype=torch.bool)


@pytest.fixture
def truth():
    logits = 2 * torch.randn(5000, 4)
    return logits, torch.multinomial(logits.softmax(1), 1)[:, 0], torch.ones(5000)


def test_calibration_recovers_the_true_temperature(truth):
    logits, labels, weights = truth
    calibration, biases = fit_calibration(30 * logits, labels, weights, torch.zeros(4, 1), ALL)
    assert calibration.tolist() == pytest.approx([30, 1], rel=0.1)
    assert biases.abs().max() < 0.1


def test_each_class_gets_its_share_of_the_probability(truth):
    logits, labels, weights = truth
    scores = logits + torch.tensor([2.0, 0, 0, 0])
    proba = calibrated_log_proba(
        scores, *fit_calibration(scores, labels, weights, torch.zeros(4, 1), ALL)
    ).exp()
    assert scores.softmax(1)[:, 0].mean() > 0.4
    assert proba.mean(0).tolist() == pytest.approx((labels.bincount() / 5000).tolist(), abs=0.01)


def test_the_shares_are_those_of_all_the_samples_and_a_class_never_held_out_keeps_its_own(truth):
    logits, labels, weights = truth
    held = (labels < 3) & ((labels > 0) | (torch.arange(5000) % 10 == 0))
    sizes = labels.bincount().double()
    decision = Decision.neutral(4).calibrated(logits[held], labels[held], weights[held], sizes)
    shares = decision(logits).exp().mean(0)
    assert shares.tolist() == pytest.approx((sizes / 5000).tolist(), abs=0.03)


def test_the_brier_score_is_that_of_the_best_temperature(truth):
    logits, labels, weights = truth
    wanted = brier_score_loss(labels, logits.double().softmax(1))
    assert brier_score(77 * logits, labels, weights) == pytest.approx(wanted, rel=0.005)


def test_the_rejection_curve_against_a_plain_loop():
    rng = np.random.default_rng(0)
    confidence, wrong = rng.integers(10, size=50) / 10, rng.random(50) < 0.3
    for threshold, rejected, error in zip(*rejection_curve(confidence, wrong), strict=True):
        assert rejected == pytest.approx((confidence < threshold).mean())
        assert error == pytest.approx(wrong[confidence >= threshold].mean())


def test_calibration_and_the_reject_threshold_carry_over_to_new_data(quick):
    x, y = make_blobs(6000, 2, centers=[[0, 0], [3, 0], [0, 3]], random_state=0)
    model = quick().fit(x[:2000], y[:2000])
    x, y = x[2000:], y[2000:]
    assert log_loss(y, model.predict_proba(x)) < log_loss(
        y, model.chain_.scores(torch.tensor(x).float()).softmax(1)
    )
    accepted = model.confidence(x) >= model.reject_threshold(0.06)
    assert 1 - model.score(x, y) > 0.09
    assert 1 - model.score(x[accepted], y[accepted]) == pytest.approx(0.06, abs=0.025)
    assert 0.96 < (model.confidence(x) >= model.reject_threshold(0.5)).mean() < 1


@pytest.mark.parametrize(
    ("samples", "fraction", "held_out"), [(100, 0.2, 99), (20_001, 0.2, 4000), (1001, 0.3, 900)]
)
def test_folds_are_stratified_and_never_empty_a_class(samples, fraction, held_out):
    labels = torch.cat([torch.arange(samples - 1) % 2, torch.tensor([2])])
    folds = Folds(
        labels,
        torch.ones(samples),
        assign_folds(labels, fraction, torch.Generator(), torch.arange(samples)),
    )
    assert len(folds.held_out) == pytest.approx(held_out, abs=2)
    assert (folds.weights[0] == 1).all()
    for weights in folds.weights[1:]:
        wanted = [(1 - fraction) * samples / 2] * 2 + [1]
        assert labels.bincount(weights).tolist() == pytest.approx(wanted, abs=2)
        assert weights[-1] == 1


def test_very_many_small_groups_stay_whole_and_share_out_a_rare_class():
    rng = np.random.default_rng(0)
    units = torch.from_numpy(np.unique(rng.integers(4000, size=9000), return_inverse=True)[1])
    labels = torch.from_numpy(rng.choice(3, 9000, p=[0.7, 0.29, 0.01]))
    parts = hold_out(labels, 0.2, 5, torch.Generator().manual_seed(0), units, balanced=500)
    assert len(torch.stack([units, parts]).unique(dim=1).T) == int(units.max()) + 1
    for label in range(3):
        shares = parts[labels == label].bincount()[1:] / (labels == label).sum()
        assert (shares - 0.2).abs().max() < 0.03


def test_splits_that_old_checkpoints_do_not_hold_are_drawn_as_they_were():
    """The sum is of format version 4. With another split a resumed map would know its test."""
    rng = np.random.default_rng(0)
    units = np.unique(rng.integers(2000, size=3000), return_inverse=True)[1]
    labels = rng.integers(3, size=3000)
    assert hold_out_for_testing(labels, units, 0.2) @ np.arange(3000) == 896850
