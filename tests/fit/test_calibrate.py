import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn.metrics import log_loss

from softmmp_torch import SoftMMPClassifier
from softmmp_torch.fit.calibrate import calibrate


def plain(**settings):
    return SoftMMPClassifier(map="plain", n_components=1, max_iter=0, device="cpu", **settings)


def test_the_chain_gives_bayes_probabilities_for_two_gaussians(trained_for):
    y = (np.arange(4000) % 4 == 0).astype(int)
    x = np.random.default_rng(0).normal(size=(4000, 1)) + 2 * y[:, None]
    chain = calibrate(*trained_for(plain(), x, y)).chain
    points = torch.linspace(-1, 3, 9)[:, None]
    wanted = expit(2 * points[:, 0].numpy() - 2 + np.log(1 / 3))
    np.testing.assert_allclose(chain(points).probabilities[:, 1], wanted, atol=0.05)


def test_the_record_has_each_rows_answer_by_the_fold_that_never_saw_it(quick, blobs, trained_for):
    x, y = blobs
    prepared, trained = trained_for(quick(map="plain"), x, y, np.arange(300) >= 20)
    fitted = calibrate(prepared, trained)
    record = fitted.held_out
    assert sorted(record.rows.tolist()) == list(range(20, 300))

    maps, rows = trained.selected.maps, torch.tensor(x[20:]).float()
    scores = torch.stack([n(m(rows)) for m, n in zip(maps.maps, trained.networks, strict=True)])
    places = record.rows - 20
    proba = fitted.chain.decision(scores[maps.folds.held_out_by[places], places]).exp()
    assert record.labels.tolist() == y[record.rows].tolist()
    assert torch.equal(record.wrong, proba.argmax(1) != record.labels)
    assert record.log_losses[1] == pytest.approx(log_loss(record.labels, proba), rel=1e-3)
    assert record.log_losses[1] < record.log_losses[0]
    torch.testing.assert_close(fitted.chain.network(fitted.chain.map(rows)), scores[0])


def test_without_validation_familiarity_still_has_its_scale(blobs, trained_for):
    x, y = blobs
    fitted = calibrate(*trained_for(plain(validation_fraction=0), x[:200], y[:200]))
    fresh = torch.tensor(x[200:]).float()
    assert fitted.held_out is None
    assert fitted.chain(fresh).familiarity.mean() == pytest.approx(0.5, abs=0.15)
    assert fitted.chain(fresh + 100).familiarity.max() < 0.01


@pytest.mark.parametrize("settings", [{"metric": "f1_macro"}, {"costs": {0: {1: 3}}}], ids=str)
def test_a_metric_or_costs_are_refused_if_no_row_could_be_held_out(settings, trained_for):
    records = trained_for(plain(**settings), np.eye(3), np.arange(3))
    with pytest.raises(ValueError, match="No sample could be held out"):
        calibrate(*records)
