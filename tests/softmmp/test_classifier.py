import numpy as np
import pytest
import torch
from sklearn.datasets import make_moons

from softmmp_torch import GradientFeatures, SoftMMPClassifier

BASE = {
    "max_iter": 4,
    "n_components": 2,
    "covariance": "diagonal",
    "variance_floor": 0.2,
    "keep": "last",
    "random_state": 0,
}


@pytest.mark.parametrize("optimizer", ["gd", "adam", "cmaes", "hybrid", "cmaes_reference"])
def test_every_optimizer_lowers_the_objective(optimizer, blobs):
    settings = BASE | {"max_iter": 60, "validation_fraction": 0}
    model = SoftMMPClassifier(optimizer, **settings).fit(*blobs)
    assert model.history_[-1]["objective/mean"] < 0.9 * model.history_[0]["objective/mean"]
    assert model.score(*blobs) > 0.88


@pytest.mark.parametrize(
    "option",
    [
        {"optimizer_options": {"lr": 0.1}},
        {"n_components": 3},
        {"n_components": "autoclass"},
        {"covariance": "full"},
        {"variance_floor": 1.0},
        {"n_restarts": 2},
        {"priors": "uniform"},
        {"kappa": 3.0},
        {"beta": 0.1},
        {"omega": 0.5},
        {"rival_weight": 0},
        {"beta_penalty": 10},
        {"start_penalty": 1},
        {"damping": 0},
        {"scaled_search": False},
        {"check_every": 1},
    ],
    ids=str,
)
def test_each_option_has_an_effect(option, blobs):
    x, y = blobs[0][:250], blobs[1][:250]
    plain, changed = (SoftMMPClassifier(**BASE | o).fit(x, y).pseudo_proba(x) for o in ({}, option))
    assert not np.array_equal(plain, changed)


def test_step_zero_is_the_em_classifier(blobs):
    x, y = blobs
    model = SoftMMPClassifier(**BASE | {"max_iter": 0, "priors": "uniform"}).fit(x, y)
    densities = model.network_.mixture(model.projection_(torch.tensor(x).float()))
    assert np.array_equal(model.predict(x), densities.argmax(1))


def test_the_structure_adapts_to_the_data():
    x, y = make_moons(600, noise=0.12, random_state=0)
    curved = SoftMMPClassifier(max_iter=0, map="plain", random_state=0).fit(x, y)
    noise = np.random.default_rng(0).normal(size=(600, 5))
    round_ = SoftMMPClassifier(max_iter=0, random_state=0).fit(noise + y[:, None], y)
    assert min(curved.structure_["n_components"]) > 1
    assert curved.validation_.error < 0.02
    assert round_.structure_["n_components"] == [1, 1]


def test_digits_are_learned_and_an_unseen_one_is_doubted(digits):
    images, labels = digits
    train = (np.arange(len(labels)) % 2 == 0) & (labels != 4)
    model = SoftMMPClassifier(
        max_iter=20, n_components=1, n_distortions=1, validation_fraction=0.5, random_state=0
    )
    model.fit(images[train], labels[train])
    seen = ~train & (labels != 4)
    assert model.score(images[seen], labels[seen]) > 0.98
    assert np.median(model.confidence(images[labels == 4])) < np.quantile(
        model.confidence(images[seen]), 0.05
    )
    features = GradientFeatures().transform(images[:50])
    np.testing.assert_array_equal(model.confidence(features), model.confidence(images[:50]))
