import numpy as np
import pytest
import torch

from softmmp_torch import SoftMMPClassifier
from softmmp_torch.fit.select import select
from softmmp_torch.maps import MAPS
from softmmp_torch.maps.network import mean_probabilities
from softmmp_torch.maps.pca import PlainMap
from softmmp_torch.maps.recipes import KernelRecipe, NetworkRecipe
from softmmp_torch.training.search import Rule

SMALL_KERNEL = KernelRecipe(members=1, usual_landmarks=50)


def maps_tried(selected):
    return list(dict.fromkeys(name.partition(",")[0] for name in selected.trials))


@pytest.mark.parametrize(
    ("rows", "kernel_samples", "wanted"),
    [
        (300, 10_000, ["combined", "mixed"]),
        (2000, 10_000, ["combined", "plain"]),
        (2000, 1000, ["combined", "network", "plain"]),
    ],
)
def test_the_combined_map_is_tried_first_and_then_its_rivals(
    rows, kernel_samples, wanted, quick, prepared_for
):
    y = np.arange(rows) % 2
    x = np.random.default_rng(0).normal(size=(rows, 3)) + y[:, None]
    model = quick()
    recipe = KernelRecipe(members=1, usual_landmarks=50, max_samples=kernel_samples)
    selected = select(prepared_for(model, x, y, kernel_ridge=recipe), model.family())
    rival = "mixed" if model.KIND == "ecoc" else wanted[-1]
    assert maps_tried(selected) == [*wanted[:-1], rival]


def test_classes_too_many_for_the_kernel_get_the_principal_components(prepared_for):
    rng, y = np.random.default_rng(0), np.arange(1300) % 260
    x = rng.normal(size=(260, 4))[y] + 0.1 * rng.normal(size=(1300, 4))
    model = SoftMMPClassifier(random_state=0, device="cpu")
    prepared = prepared_for(model, x, y, networks=NetworkRecipe(epochs=0, min_steps=2))
    assert maps_tried(select(prepared, model.family())) == ["network", "plain"]


def test_the_rule_says_how_clearly_a_rival_must_win(quick, blobs, prepared_for):
    model = quick()
    untrained = NetworkRecipe(epochs=0, min_steps=2, learning_rate=1e-6)
    weak = {"networks": untrained, "kernel_ridge": KernelRecipe(members=1, penalties=(1e3,))}
    usual, strict = (
        select(prepared_for(model, *blobs, rule=rule, **weak), model.family())
        for rule in (Rule(), Rule(min_gain=0.99))
    )
    assert (usual.maps.maps[0].NAME, strict.maps.maps[0].NAME) == ("mixed", "combined")
    assert min(usual.trials, key=usual.trials.get).startswith("mixed")


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [({"map": "pooled"}, "pooled"), ({"validation_fraction": 0}, "combined")],
)
def test_with_nothing_to_choose_nothing_is_tried(settings, wanted, quick, blobs, prepared_for):
    model = quick(**settings)
    if model.KIND == "softmmp":
        model.set_params(covariance="diagonal")
    selected = select(prepared_for(model, *blobs), model.family())
    assert (selected.maps.maps[0].NAME, selected.trials) == (wanted, {})


def test_a_registered_map_that_suits_goes_through_the_same_search(
    quick, blobs, prepared_for, monkeypatch
):
    class Own(PlainMap):
        NAME = "own"

        @classmethod
        def suits(cls, data):
            return True

    monkeypatch.setitem(MAPS, "own", Own)
    model = quick()
    selected = select(prepared_for(model, *blobs, kernel_ridge=SMALL_KERNEL), model.family())
    assert maps_tried(selected) == ["combined", "mixed", "own"]


def test_the_mixtures_grow_where_a_class_has_several_clusters(prepared_for):
    rng = np.random.default_rng(0)
    clusters = np.arange(600) % 6
    x = 10 * clusters[:, None] + rng.normal(size=(600, 1))
    model = SoftMMPClassifier(map="plain", covariance="diagonal", device="cpu")
    y = clusters % 2
    lumps = rng.normal(size=(600, 1)) + 2 * y[:, None]
    starts = (select(prepared_for(model, each, y), model.family()).start for each in (x, lumps))
    assert [start["counts"].tolist() for start in starts] == [[3, 3], [1, 1]]


@pytest.mark.parametrize(("kind", "most"), [("network", 0.15), ("combined", 0.3)])
def test_the_head_trains_on_out_of_fold_probabilities(kind, most, prepared_for):
    """The labels are noise, so only a map that has trained on a row can tell its label."""
    x, y = np.random.default_rng(0).normal(size=(400, 60)), np.arange(400) % 2
    model = SoftMMPClassifier(map=kind, validation_fraction=0.5, n_components=1, device="cpu")
    # The kernel's landmarks have seen all the labels, and further members' weights would have too.
    recipes = {"networks": NetworkRecipe(min_steps=40), "kernel_ridge": KernelRecipe(members=1)}
    prepared = prepared_for(model, x, y, **recipes)
    maps = select(prepared, model.family()).maps
    scaled = prepared.data.scaled(0, slice(None), 1)[0]

    def correlation(z):
        return np.corrcoef(z[:, 1] - z[:, 0], y)[0, 1]

    assert correlation(maps.maps[0].transform(scaled)) > 0.7
    assert [correlation(z[0]) for z in maps.folds.x] == pytest.approx([0, 0, 0], abs=most)
    for fold in 1, 2:  # A held-out row looks to the head as a fresh one would.
        rows = maps.folds.rows_of[fold]
        fresh = maps.maps[fold].transform(scaled[rows])
        torch.testing.assert_close(maps.folds.x[fold, 0, rows], fresh, atol=5e-3, rtol=0)


def test_the_models_map_averages_the_networks_of_all_folds(quick, blobs, prepared_for):
    model = quick(map="combined")
    prepared = prepared_for(model, *blobs, kernel_ridge=SMALL_KERNEL)
    shipped, *of_folds = select(prepared, model.family()).maps.maps
    scaled = prepared.data.scaled(0, slice(None), 1)[0]
    networks = shipped.perceptrons.members(slice(1)), *(each.perceptrons for each in of_folds)
    probabilities = torch.stack([mean_probabilities(each, scaled) for each in networks]).mean(0)
    evidence = shipped.ensemble(shipped.warp(scaled))
    torch.testing.assert_close(shipped.scores(scaled), (probabilities + evidence) / 2)
