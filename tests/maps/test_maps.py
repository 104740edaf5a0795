import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import rankdata
from sklearn.base import clone
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge

from softmmp_torch import ECOCClassifier, SoftMMPClassifier, load
from softmmp_torch.data.folds import Folds
from softmmp_torch.maps import MapData
from softmmp_torch.maps.binning import fit_ramps
from softmmp_torch.maps.evidence import EvidenceMap
from softmmp_torch.maps.kernel_ridge import fit_warp, kernel, solve


@pytest.fixture(scope="module")
def diluted():
    """Two columns whose product tells the class, among forty that tell nothing."""
    rng = np.random.default_rng(0)
    x = np.hstack([rng.normal(size=(1000, 2)), rng.integers(2, size=(1000, 40))])
    return pd.DataFrame(x).add_prefix("c"), x[:, 0] * x[:, 1] > 0


def test_the_learned_map_finds_the_columns_that_the_plain_one_loses(quick, diluted):
    x, y = diluted
    learned, plain = (
        quick(map=kind, n_features=10).fit(x[:600], y[:600]) for kind in ("auto", "plain")
    )
    assert learned.score(x[600:], y[600:]) > 0.85 > 0.65 > plain.score(x[600:], y[600:])
    assert set(learned.column_importance(x).index[:2]) == {"c0", "c1"}


def test_the_pooled_map_serves_small_classes_that_share_a_shape():
    rng, y = np.random.default_rng(0), np.arange(1160) % 20
    x = (rng.normal(size=(1160, 12)) + 1.2 * rng.normal(size=(20, 12))[y]) * np.logspace(
        0, -1.3, 12
    )
    x = x @ np.linalg.qr(rng.normal(size=(12, 12)))[0]
    pooled, plain = (
        SoftMMPClassifier(map=kind, max_iter=0, random_state=0)
        .fit(x[:160], y[:160])
        .score(x[160:], y[160:])
        for kind in ("pooled", "plain")
    )
    assert pooled > plain + 0.05


def test_the_solver_and_its_left_out_values_equal_scikit_learns_nystroem_and_ridge():
    x, landmarks, targets = torch.randn(60, 3), 1.5 * torch.randn(20, 3), torch.randn(60, 2)
    weights = torch.rand(60) + 0.5
    solution = solve(0, x[None], landmarks, targets, weights, [0.3])
    features = np.c_[Nystroem(gamma=0.5, n_components=20).fit(landmarks).transform(x), np.ones(60)]
    whole = Ridge(0.3, fit_intercept=False).fit(features, targets, weights)
    others = Ridge(0.3, fit_intercept=False).fit(features[1:], targets[1:], weights[1:])
    predicted = kernel(0, x, landmarks) @ solution.coefficients + solution.offset
    np.testing.assert_allclose(predicted, whole.predict(features), atol=2e-3)
    np.testing.assert_allclose(
        (targets - solution.left_out)[:1], others.predict(features[:1]), atol=2e-3
    )


def test_the_network_trains_on_evidence_that_does_not_know_its_own_label():
    x, y = np.random.default_rng(0).normal(size=(300, 30)), np.arange(300) % 2
    z = SoftMMPClassifier(map="evidence", random_state=0).make_trainer(x, y).folds.x[0, 0, :, 0]
    model = SoftMMPClassifier(map="evidence", max_iter=0, random_state=0).fit(x, y)
    in_sample = model.chain_.map(torch.tensor(x).float())[:, 0]
    assert abs(np.corrcoef(z, y)[0, 1]) < abs(np.corrcoef(in_sample, y)[0, 1]) - 0.2


@pytest.mark.parametrize(
    ("weight", "dtype"), [("balanced", int), ({0: 1, 1: 9}, bool), ({0: 1, 1: 9}, float)]
)
def test_class_weight_raises_the_recall_of_its_class(weight, dtype, quick):
    y = (np.arange(3000) % 10 == 0).astype(dtype)
    x = np.random.default_rng(0).normal(size=(3000, 2)) + y[:, None]
    recalls = [
        quick(class_weight=w).fit(x[:600], y[:600]).predict(x[600:])[y[600:] == 1].mean()
        for w in (None, weight)
    ]
    assert recalls[1] > recalls[0] + 0.2


@pytest.mark.parametrize("kind", [SoftMMPClassifier, ECOCClassifier])
def test_a_class_of_a_few_rows_among_thousands_is_found(kind):
    rng, y = np.random.default_rng(0), np.append(np.arange(2500) % 2, [2] * 55)
    x = rng.normal(size=(len(y), 6)) + 6 * np.eye(6)[y]
    assert (
        np.mean(kind(max_iter=6, random_state=0).fit(x[:-50], y[:-50]).predict(x[-50:]) == 2) > 0.8
    )


def map_data(x, y, duplicates=None):
    labels, x = torch.as_tensor(y), torch.as_tensor(x).float()
    folds = Folds(labels, torch.ones(len(x)), torch.where(torch.arange(len(x)) % 5 == 0, 1, -1))
    duplicates = torch.arange(len(x)) if duplicates is None else duplicates
    return MapData(
        x[None],
        folds,
        duplicates,
        duplicates,
        torch.zeros(x.shape[1]),
        10,
        False,
        torch.Generator().manual_seed(0),
        subjects=duplicates,
        secret=1,
    )


def test_a_folds_scaling_never_sees_what_it_holds_out():
    x = torch.rand(100, 2)
    x[0] = 3
    whole, fold = map_data(x, np.arange(100) % 2).scalings
    assert whole.widths.min() > 2.9 > 1 > fold.widths.max()


def test_a_sample_is_not_known_by_its_duplicates():
    x, y = torch.randn(150, 30).repeat(2, 1), torch.arange(300) % 2
    fitted = EvidenceMap.fit(map_data(x, y, torch.arange(300) % 150))
    evidence = fitted.cross_fitted[0, 0]
    assert (evidence.argmax(1) == y).float().mean() < 0.7


def test_a_skewed_column_also_enters_as_its_rank():
    x = torch.randn(1000, 1).mul(2).exp()
    assert np.corrcoef(fit_warp(x, torch.tensor([True]))(x)[:, 1], rankdata(x[:, 0]))[0, 1] > 0.99


def test_a_few_strong_columns_among_thousands_are_found():
    rng, y = np.random.default_rng(0), np.arange(1200) % 2
    x = rng.normal(size=(1200, 5000)) + 2 * y[:, None] * (np.arange(5000) < 5)
    model = SoftMMPClassifier(max_iter=0, validation_fraction=0.5, random_state=0).fit(
        x[:200], y[:200]
    )
    assert model.score(x[200:], y[200:]) > 0.95


def test_bins_end_where_the_label_changes():
    x = torch.rand(4000, 1)
    ramps = fit_ramps(x, ((x[:, 0] > 0.31) & (x[:, 0] < 0.34)).long(), torch.tensor([True]))
    steps = ramps.middles[ramps.slopes > 500]
    assert all((steps - edge).abs().min() < 0.003 for edge in (0.31, 0.34))
    assert len(fit_ramps(x, torch.randint(2, (4000,)), torch.tensor([True])).columns) == 4


def test_the_network_map_learns_holds_no_rows_and_exports(quick, diluted):
    x, y = diluted[0].iloc[:, :6], diluted[1]
    quick(map="network").fit(x[:700], y[:700]).save("model")
    model = load("model")
    assert model.score(x[700:], y[700:]) > 0.85
    assert not any(700 in tensor.shape for tensor in model.chain_.map.state_dict().values())
    assert np.array_equal(
        model.to_module()(torch.tensor(x.to_numpy()).float())[0], model.predict(x)
    )


def test_the_weight_decay_grows_where_the_network_overfits(monkeypatch):
    # So short a fit would get only four.
    monkeypatch.setattr("softmmp_torch.maps.network.REVIEW_EVERY", 10)
    x, seen = np.random.default_rng(0).normal(size=(4000, 20)), []
    model = SoftMMPClassifier(map="network", max_iter=0, validation_fraction=0.5, random_state=0)
    model.fit(x[:, 1:], x[:, 0] + x[:, 1] > 0, map_callback=seen.append)
    assert seen[-1].scalars["map/weight_decay"] > seen[0].scalars["map/weight_decay"]
    monkeypatch.setattr("softmmp_torch.maps.network.DECAY_GROWTH", 1)
    fixed = clone(model).fit(x[:, 1:], x[:, 0] + x[:, 1] > 0)
    assert model.validation_.error < fixed.validation_.error - 0.01


@pytest.mark.parametrize(("waves", "landmarks"), [(0, 60), (5, 200)])
def test_more_landmarks_are_taken_only_where_they_help(waves, landmarks, monkeypatch):
    for name, value in {"PILOT_LANDMARKS": 15, "USUAL_LANDMARKS": 60, "MAX_LANDMARKS": 200}.items():
        monkeypatch.setattr(f"softmmp_torch.maps.feature_weights.{name}", value)
    x = np.random.default_rng(0).uniform(-1, 1, (1500, 5))
    y = (
        np.sin(waves * x[:, 0]) + x[:, 1] * x[:, 2] * waves > 0
        if waves
        else x[:, 0] > np.random.default_rng(1).normal(0, 0.5, 1500)
    )
    model = SoftMMPClassifier(
        map="evidence", max_iter=0, validation_fraction=0, random_state=0
    ).fit(x, y)
    assert model.chain_.map.ensemble.landmarks.shape[1] == landmarks
