from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import rankdata
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge
from sklearn.neighbors import NearestCentroid

from softmmp_torch import ECOCClassifier, SoftMMPClassifier, load
from softmmp_torch.data.folds import Folds
from softmmp_torch.features.encoder import Role
from softmmp_torch.maps import MapData
from softmmp_torch.maps.binning import fit_ramps
from softmmp_torch.maps.evidence import EvidenceMap
from softmmp_torch.maps.feature_weights import fit_ensemble
from softmmp_torch.maps.kernel_ridge import fit_warp, group_rows, kernel, solve
from softmmp_torch.maps.network import CombinedMap
from softmmp_torch.maps.recipes import KernelRecipe, NetworkRecipe

FEW_STEPS = NetworkRecipe(hidden=16, min_steps=20)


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
    assert learned.score(x[600:], y[600:]) > 0.95 > 0.55 > plain.score(x[600:], y[600:])
    assert set(learned.column_importance(x).index[:2]) == {"c0", "c1"}


def test_the_pooled_map_serves_small_classes_that_share_a_shape():
    rng, y = np.random.default_rng(0), np.arange(1160) % 20
    x = (rng.normal(size=(1160, 12)) + 1.2 * rng.normal(size=(20, 12))[y]) * np.logspace(
        0, -1.3, 12
    )
    x = x @ np.linalg.qr(rng.normal(size=(12, 12)))[0]
    models = (
        SoftMMPClassifier(map="pooled", max_iter=0, random_state=0),
        LinearDiscriminantAnalysis(),
        NearestCentroid(),
    )
    pooled, peer, unwhitened = (
        each.fit(x[:160], y[:160]).score(x[160:], y[160:]) for each in models
    )
    assert pooled > peer - 0.03 > unwhitened + 0.2


def test_the_solver_and_its_left_out_values_equal_scikit_learns_nystroem_and_ridge():
    x, landmarks, targets = torch.randn(60, 3), 1.5 * torch.randn(20, 3), torch.randn(60, 2)
    weights = torch.rand(60) + 0.5
    solution = solve(0, x[None], landmarks, targets, weights, [], [0.3])
    features = np.c_[Nystroem(gamma=0.5, n_components=20).fit(landmarks).transform(x), np.ones(60)]
    whole = Ridge(0.3, fit_intercept=False).fit(features, targets, weights)
    others = Ridge(0.3, fit_intercept=False).fit(features[1:], targets[1:], weights[1:])
    predicted = kernel(0, x, landmarks) @ solution.coefficients + solution.offset
    np.testing.assert_allclose(predicted, whole.predict(features), atol=2e-3)
    np.testing.assert_allclose(
        (targets - solution.left_out)[:1], others.predict(features[:1]), atol=2e-3
    )


def test_the_left_out_residuals_of_a_group_are_those_of_a_fit_without_it():
    x, landmarks, targets = torch.randn(60, 3), 1.5 * torch.randn(20, 3), torch.randn(60, 2)
    weights = torch.rand(60) + 0.5
    sizes = torch.tensor([1, 1, 2, 2, 3, 3, 3, 5, 10, 10, 20])
    groups = torch.arange(len(sizes)).repeat_interleave(sizes)[torch.randperm(60)]
    solution = solve(0, x[None], landmarks, targets, weights, group_rows(groups), [0.3])
    features = np.c_[Nystroem(gamma=0.5, n_components=20).fit(landmarks).transform(x), np.ones(60)]
    for group in range(len(sizes)):
        own = (groups == group).numpy()
        others = Ridge(0.3, fit_intercept=False).fit(features[~own], targets[~own], weights[~own])
        predicted = (targets - solution.left_out)[own]
        np.testing.assert_allclose(predicted, others.predict(features[own]), atol=0.01)


def test_the_network_trains_on_evidence_that_does_not_know_its_own_label():
    x, y = np.random.default_rng(0).normal(size=(300, 30)), np.arange(300) % 2
    z = SoftMMPClassifier(map="evidence", random_state=0).make_trainer(x, y).folds.x[0, 0, :, 0]
    model = SoftMMPClassifier(map="evidence", max_iter=0, random_state=0).fit(x, y)
    in_sample = model.chain_.map(torch.tensor(x).float())[:, 0]
    assert abs(np.corrcoef(z, y)[0, 1]) < 0.15 < 0.35 < abs(np.corrcoef(in_sample, y)[0, 1])


@pytest.mark.parametrize(
    ("weight", "dtype"), [("balanced", int), ({0: 1, 1: 9}, bool), ({0: 1, 1: 9}, float)]
)
def test_class_weight_raises_the_recall_of_its_class(weight, dtype, quick):
    y = (np.arange(3000) % 10 == 0).astype(dtype)
    x = np.random.default_rng(0).normal(size=(3000, 2)) + y[:, None]
    recalls = [
        quick(class_weight=w, map="combined" if weight == "balanced" else "plain")
        .fit(x[:600], y[:600])
        .predict(x[600:])[y[600:] == 1]
        .mean()
        for w in (None, weight)
    ]
    # Bayes' rule has the recalls 0.20 and 0.76.
    assert recalls[0] < 0.3
    assert recalls[1] == pytest.approx(0.76, abs=0.05)


@pytest.mark.parametrize("kind", [SoftMMPClassifier, ECOCClassifier])
def test_a_class_of_a_few_rows_among_thousands_is_found(kind):
    rng, y = np.random.default_rng(0), np.append(np.arange(2500) % 2, [2] * 55)
    x = rng.normal(size=(len(y), 6)) + 6 * np.eye(6)[y]
    model = kind(max_iter=6, validation_fraction=0.5, random_state=0).fit(x[:-50], y[:-50])
    assert np.mean(model.predict(x[-50:]) == 2) > 0.95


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


def test_the_folds_share_the_ranges_but_no_held_out_label_reaches_a_target_encoding():
    x = torch.stack([torch.rand(400), torch.arange(400.0) // 10], dim=1)
    roles = torch.tensor([Role.VALUE, Role.CODE])
    y = torch.randint(2, (400,))
    is_held_out = torch.arange(400) % 5 == 0
    (whole, fold), (flipped_whole, flipped_fold) = (
        replace(map_data(x, labels), roles=roles).scalings for labels in (y, y ^ is_held_out)
    )
    assert torch.equal(whole.widths, fold.widths)
    assert torch.equal(fold.targets.table, flipped_fold.targets.table)
    assert not torch.equal(whole.targets.table, flipped_whole.targets.table)


@pytest.mark.parametrize(
    ("kind", "noise"), [(EvidenceMap, 0), (CombinedMap, 0.05)], ids=["copies", "a group"]
)
def test_a_sample_is_not_known_by_the_rest_of_its_unit(kind, noise):
    """The labels are noise. The landmarks and feature weights come from all, and tell a little."""
    units = torch.arange(600) % 200
    x = torch.randn(200, 30)[units] + noise * torch.randn(600, 30)
    data = map_data(x, units % 2, units)
    data = replace(data, networks=FEW_STEPS)
    data = replace(data, folds=replace(data.folds, held_out_by=1 + units // 100))
    if noise:
        data = replace(data, duplicates=torch.arange(600))
    scores = kind.fit(data).cross_fitted[0, 0]
    assert 0.42 < (scores.argmax(1) == units % 2).float().mean() < 0.7


def test_a_skewed_column_also_enters_as_its_rank():
    x = torch.randn(1000, 1).mul(2).exp()
    assert np.corrcoef(fit_warp(x, torch.tensor([True]))(x)[:, 1], rankdata(x[:, 0]))[0, 1] > 0.99


def test_a_few_strong_columns_among_thousands_are_found(tuned):
    rng, y = np.random.default_rng(0), np.arange(1200) % 2
    x = rng.normal(size=(1200, 2000)) + 2 * y[:, None] * (np.arange(2000) < 5)
    model = SoftMMPClassifier(max_iter=0, validation_fraction=0.5, random_state=0)
    model = tuned(model, networks=FEW_STEPS).fit(x[:200], y[:200])
    assert model.score(x[200:], y[200:]) > 0.97  # Bayes' rule gets 0.987.


def test_bins_end_where_the_label_changes():
    x = torch.rand(4000, 1)
    ramps = fit_ramps(x, ((x[:, 0] > 0.31) & (x[:, 0] < 0.34)).long(), torch.tensor([True]))
    steps = ramps.middles[ramps.slopes > 500]
    assert all((steps - edge).abs().min() < 0.003 for edge in (0.31, 0.34))
    assert len(fit_ramps(x, torch.randint(2, (4000,)), torch.tensor([True])).columns) == 4


def test_the_network_map_learns_holds_no_rows_and_exports(quick, diluted, tuned):
    x, y = diluted[0].iloc[:, :6], diluted[1]
    tuned(quick(map="network"), networks=NetworkRecipe()).fit(x[:700], y[:700]).save("model")
    model = load("model")
    assert model.score(x[700:], y[700:]) > 0.95
    assert not any(700 in tensor.shape for tensor in model.chain_.map.state_dict().values())
    assert np.array_equal(
        model.to_module()(torch.tensor(x.to_numpy()).float())[0], model.predict(x)
    )


@pytest.mark.parametrize(
    ("rows", "classes", "landmarks"),
    [(400, 2, 40), (1600, 2, 60), (1600, 10, 80), (1600, 20, 100)],
    ids=["by the rows' root", "the usual", "by the classes", "the most"],
)
def test_the_landmarks_grow_with_the_rows_and_the_classes(rows, classes, landmarks):
    recipe = KernelRecipe(
        members=1,
        landmarks_per_root=2,
        usual_landmarks=60,
        landmarks_per_class=8,
        max_landmarks=100,
    )
    data = replace(map_data(torch.randn(rows, 3), np.arange(rows) % classes), kernel=recipe)
    assert fit_ensemble(data, 0).ensemble.landmarks.shape[1] == landmarks
