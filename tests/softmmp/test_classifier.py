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
    settings = BASE | {"max_iter": 60, "validation_fraction": 0, "map": "plain"}
    model = SoftMMPClassifier(optimizer, **settings).fit(*blobs)
    assert model.history_[-1]["objective/mean"] < 0.9 * model.history_[0]["objective/mean"]
    assert model.score(*blobs) > 0.95


def measures(x, y, **settings):
    """What each option should move."""
    seen = []
    model = SoftMMPClassifier(**BASE | {"map": "plain", "validation_fraction": 0} | settings)
    model.fit(x, y, callback=seen.append)
    moved, z = seen[-1].checkpoint["state.x"], model.chain_.map(torch.tensor(x).float())
    return {
        "move": moved.norm(),
        "move of beta": moved[:, 1].norm(),
        "move of mixtures": moved[:, 4:].norm(),
        "move of means": (
            model.chain_.network.mixture.means - seen[0].checkpoint["start.means"]
        ).norm(),
        "likelihood": model.chain_.network.mixture(z)[range(len(y)), y].mean(),
        "components": sum(model.structure_["n_components"]) * model.structure_["n_restarts"],
        "rare class's score": model.pseudo_proba(x)[:, 2].mean(),
        "pseudo-probability": model.pseudo_proba(x).mean(),
        "spread of scores": model.chain_.network(z).std(),
        "gap of targets": seen[-1].scalars["soft_target/high"]
        - seen[-1].scalars["soft_target/low"],
        "first objective": model.history_[0]["objective/mean"],
        "reviews": len(seen),
    }


@pytest.mark.parametrize(
    ("option", "less", "more", "measure"),
    [
        ("optimizer_options", {"shift": "adam", "lr": 0.01}, {"shift": "adam", "lr": 0.1}, "move"),
        ("n_components", 1, 3, "likelihood"),
        ("n_components", 1, "autoclass", "components"),
        ("covariance", "diagonal", "full", "likelihood"),
        ("variance_floor", 2.0, 0.1, "likelihood"),
        ("n_restarts", 1, 2, "components"),
        ("priors", "empirical", "uniform", "rare class's score"),
        ("kappa", 1.0, 30.0, "pseudo-probability"),
        ("beta", 0.1, 1.0, "spread of scores"),
        ("omega", 0, 0.9, "gap of targets"),
        ("rival_weight", 0, 1, "first objective"),
        ("beta_penalty", 100, 0, "move of beta"),
        ("start_penalty", 100, 0, "move of mixtures"),
        ("damping", 0.5, 0, "move"),
        ("scaled_search", True, False, "move of means"),
        ("check_every", 4, 1, "reviews"),
    ],
    ids=str,
)
def test_each_option_moves_its_measure_the_right_way(option, less, more, measure, blobs):
    rows = (blobs[1] != 2) | (np.arange(300) < 100)
    low, high = (
        measures(blobs[0][rows], blobs[1][rows], **{option: v})[measure] for v in (less, more)
    )
    assert high > low + 1e-4


def test_damping_takes_back_its_share_of_a_round(blobs):
    whole, damped = (measures(*blobs, damping=share, check_every=20)["move"] for share in (0, 0.25))
    assert damped == pytest.approx(0.75 * whole)


def test_step_zero_is_the_em_classifier(blobs):
    x, y = blobs
    model = SoftMMPClassifier(**BASE | {"max_iter": 0, "priors": "uniform"}).fit(x, y)
    densities = model.chain_.network.mixture(model.chain_.map(torch.tensor(x).float()))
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


def test_of_floors_that_validate_alike_the_highest_is_taken():
    y = np.arange(200) % 2
    x = np.random.default_rng(0).normal(size=(200, 2)) + 30 * y[:, None]
    assert (
        SoftMMPClassifier(max_iter=0, map="plain", random_state=0)
        .fit(x, y)
        .structure_["variance_floor"]
        > 1
    )
