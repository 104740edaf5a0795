"""Ordinary data on which a guard could fire wrongly. The defaults must still learn from it."""

import functools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.signal import lfilter
from sklearn.datasets import load_digits
from sklearn.metrics import recall_score
from sklearn.neighbors import NearestCentroid, NearestNeighbors

from softmmp_torch import SoftMMPClassifier, load
from softmmp_torch.data.duplicates import find_twins
from softmmp_torch.data.interpolation import find_interpolated
from softmmp_torch.maps.one_cycle import orthogonalised

pytestmark = [
    pytest.mark.filterwarnings("ignore::softmmp_torch.checks.DataWarning"),
    pytest.mark.usefixtures("no_pictures"),
]


@pytest.fixture
def rng():
    return np.random.default_rng(7)


def fit(x, y, **arguments):
    return SoftMMPClassifier(random_state=1, device="cpu").fit(x, y, **arguments)


def error(model, x, y):
    return 1 - model.score(x, y)


def train(softmmp, *arguments):
    assert softmmp("train", *arguments, "--out", "run")[0] == 0
    return json.loads(Path("run/metrics.json").read_text())


@pytest.mark.parametrize("size", [1, 1e-12, 1e-20])
def test_a_momentum_that_has_decayed_on_a_long_fit_keeps_its_direction(size):
    momentum = torch.randn(2, 30, 8)
    torch.testing.assert_close(orthogonalised(size * momentum), orthogonalised(momentum))


def test_a_class_that_starts_late_in_a_dated_table_is_held_out_and_predicted(rng):
    def rows(y):
        x = pd.DataFrame(rng.normal(size=(len(y), 3)) + 3 * np.eye(3)[y]).add_prefix("x")
        return x.assign(day=pd.date_range("2020-03-01", "2023-01-01", len(y)).round("D"))

    y = np.where((np.arange(900) > 780) & (rng.random(900) < 0.6), 2, rng.integers(2, size=900))
    model = fit(rows(y), y)
    assert set(model.held_out_["label"]) == {0, 1, 2}
    later = rng.integers(3, size=900)
    assert error(model, rows(later), later) < 0.09


LOGS = {
    "each activity once": np.concatenate([[0] * 25 + [activity] * 70 for activity in range(1, 7)]),
    "sorted, but for a stray row": np.r_[np.repeat(np.arange(7), 80), 3],
}


@functools.cache
def fit_to_a_log(name):
    """Return the model, the nearest centroids, and ten more recordings with their labels."""
    rng, y = np.random.default_rng(7), LOGS[name]
    centres = 3 * rng.normal(size=(7, 5))
    x, *fresh = centres[y] + lfilter([0.5], [1, -0.85], rng.normal(size=(11, len(y), 5)), axis=1)
    return fit(x, y), NearestCentroid().fit(x, y), (np.concatenate(fresh), np.tile(y, 10))


@pytest.mark.parametrize("name", LOGS)
def test_a_log_loses_no_class(name):
    model, _, (x, y) = fit_to_a_log(name)
    assert model.held_out_["label"].nunique() == 7
    assert recall_score(y, model.predict(x), average=None).min() > 0.6  # Two classes overlap.


@pytest.mark.parametrize("name", LOGS)
def test_a_log_is_learned_nearly_as_well_as_by_its_classes_means(name):
    model, peer, fresh = fit_to_a_log(name)
    assert error(model, *fresh) < error(peer, *fresh) + 0.06


def test_a_series_chooses_as_fine_a_model_as_its_shuffled_rows_do(rng):
    def record(rows):
        x = lfilter([0.4], [1, -0.9], rng.normal(size=(rows, 3)), axis=0)
        return x, x[:, 0] * x[:, 1] > 0

    x, y = record(900)
    order = rng.permutation(900)
    fresh = record(3000)
    assert error(fit(x, y), *fresh) < error(fit(x[order], y[order]), *fresh) + 0.015


def test_fresh_answers_to_a_short_questionnaire_are_all_used(rng):
    def answers(count):
        x = rng.integers(2, size=(count, 4))
        return x, x.sum(1) + rng.normal(size=count) > 2

    model = fit(*answers(1200))
    assert len(model.recalibrate(*answers(300)).held_out_) == 300


@pytest.mark.parametrize("noise", [0, 0.08])
def test_a_label_that_follows_a_recurring_product_is_learned(noise, rng, softmmp):
    attributes = rng.choice(list("abcdefg"), (100, 4))
    is_good = rng.random(100) < 0.5
    for name, count in ("sales.csv", 700), ("later.csv", 400):
        products = rng.integers(100, size=count)
        labels = is_good[products] ^ (rng.random(count) < noise)
        pd.DataFrame(attributes[products]).add_prefix("x").assign(label=labels).to_csv(
            name, index=False
        )
    metrics = train(softmmp, "--data", "sales.csv", "--test-data", "later.csv")
    assert metrics["train_samples"] == 700
    assert metrics["test_error"] < noise + 0.05


@pytest.mark.parametrize("how", ["thrice", "partly", "a bootstrap", "the small class"])
def test_copies_are_not_taken_for_rows_that_recur(how, rng):
    x = rng.normal(size=(300, 4)) if how == "a bootstrap" else rng.integers(50, size=(300, 4))
    y = (np.arange(300) < 40).astype(int)
    rows = {
        "thrice": np.tile(np.arange(300), 3),
        "partly": np.r_[:300, :250],
        "a bootstrap": rng.integers(300, size=1200),
        "the small class": np.r_[:300, rng.integers(40, size=220)],
    }[how]
    assert not find_twins(x[rows], y[rows]).by_chance


def test_a_rare_category_keeps_its_effect_and_loses_its_name(rng):
    def invoices(each):
        y = rng.permutation(np.repeat(np.arange(14), each))
        suppliers = [f"firm_{chr(97 + k)}" for k in y]
        return pd.DataFrame({"supplier": suppliers, "amount": rng.random(len(y))}), y

    fit(*invoices(3)).save("model")
    assert error(load("model"), *invoices(10)) == 0
    assert b"firm_" not in Path("model").read_bytes()


def test_a_category_that_two_groups_share_keeps_its_effect(rng):
    customers = np.repeat(np.arange(48), 6)
    products = customers % 16

    def orders():
        names = [f"item_{chr(97 + k)}" for k in products]
        return pd.DataFrame({"product": names, "amount": rng.normal(size=len(names))})

    assert error(fit(orders(), products % 3, groups=customers), orders(), products % 3) == 0


def test_a_long_number_in_a_text_keeps_its_effect(rng):
    codes = "200417", "200418", "731-0042", "88001"
    starts = "it stopped and gave", "we see once more", "the printer shows"
    ends = "any idea", "as of today", "thanks a lot", "when it wakes", "on floor two", "yet again"

    def tickets():
        kinds = rng.integers(4, size=200)
        return [f"{rng.choice(starts)} {codes[k]} {rng.choice(ends)}" for k in kinds], kinds % 2

    assert error(fit(*tickets()), *tickets()) < 0.02


def test_classes_of_two_rows_are_learned_nearly_as_well_as_by_their_means(rng):
    centres = rng.normal(size=(12, 10))
    y = np.arange(1224) % 12
    x = centres[y] + rng.normal(size=(len(y), 10))
    peer = NearestCentroid().fit(x[:24], y[:24])
    assert error(fit(x[:24], y[:24]), x[24:], y[24:]) < error(peer, x[24:], y[24:]) + 0.1


def test_uneven_weights_cost_little(rng):
    x, y = load_digits(return_X_y=True)
    model = fit(x[1::3], y[1::3], sample_weight=rng.lognormal(0, 1.8, len(y[1::3])))
    assert error(model, x[::3], y[::3]) < 0.04


def smote(rare, count, rng):
    firsts = rng.integers(len(rare), size=count)
    neighbours = NearestNeighbors(n_neighbors=5).fit(rare).kneighbors(return_distance=False)
    seconds = neighbours[firsts, rng.integers(5, size=count)]
    return rare[firsts] + rng.random((count, 1)) * (rare[seconds] - rare[firsts])


@pytest.mark.parametrize(("columns", "decimals"), [(2, 15), (5, 4), (40, 3)])
def test_rows_from_smote_are_found_and_real_ones_are_not(columns, decimals, rng):
    x = rng.normal(size=(640, columns))
    x = np.r_[x, smote(x[600:], 560, rng)].round(decimals)
    found = find_interpolated(x, np.arange(1200) // 600)
    assert found[:640].sum() <= 1
    assert found[640:].mean() > 0.95


@pytest.mark.parametrize("shape", ["a grid", "one line", "a line for each kind", "a curve"])
def test_rows_that_lie_between_others_by_nature_are_kept(shape, rng):
    y = (rng.random(900) < 0.3).astype(int)
    t = rng.random((900, 1))
    scattered = rng.normal(size=(900, 3))
    x = {
        "a grid": rng.integers(14, size=(900, 3)),
        "one line": np.where(y[:, None], t * [1, 2, 3], scattered),
        "a line for each kind": t * rng.random((8, 3))[rng.integers(8, size=900)],
        "a curve": np.hstack([t, t**2, t**3]),
    }[shape]
    assert not find_interpolated(x, y).any()


def test_a_guarantee_holds_after_smote_and_a_run_tests_on_real_rows(rng, softmmp):
    def rows(count):
        y = rng.random(count) < 0.15
        return rng.normal(size=(count, 6)) + np.outer(y, np.arange(6) < 2), y

    x, y = rows(500)
    between = smote(x[y], 350, rng)
    table = pd.DataFrame(np.r_[x, between]).add_prefix("x")
    table["label"] = np.r_[y, np.ones(350, bool)]
    table.to_csv("t.csv", index=False)
    metrics = train(softmmp, "--data", "t.csv")
    assert metrics["train_samples"] + metrics["test_samples"] == 500
    fresh, truth = rows(6000)
    for model in load("run"), fit(table.to_numpy(float)[:, :6], table["label"]):
        assert model.predict_set(fresh[truth], max_miss=0.1)[:, 1].mean() > 0.8
        assert model.predict(fresh[truth]).astype(bool).mean() > 0.55  # The weight has stayed.


def test_rows_that_line_up_on_shared_values_are_not_taken_for_synthetic_ones(rng):
    y = np.arange(1200) % 3 // 2
    balance = np.where(rng.random(1200) < 0.8 * y, 0, rng.lognormal(6, 1, 1200))
    x = np.c_[rng.normal(size=(1200, 2)), balance]
    whole_numbers = np.round(rng.normal(size=(1200, 3)) * np.where(y, 4, 15)[:, None])
    for table in x, x[:, 1:], whole_numbers:
        assert not find_interpolated(table, y).any()


def test_copies_stay_copies_when_a_few_are_relabelled(rng):
    rows = np.arange(750) % 250
    labels = (rows % 2) ^ (rng.random(750) < 0.04)
    assert not find_twins(rng.normal(size=(250, 5))[rows], labels).by_chance


def test_a_class_that_comes_from_one_site_is_learned_as_it_is(rng):
    y = np.arange(3600) % 3
    x = rng.normal(size=(3600, 4)) + 3 * np.eye(4)[y]
    sites = np.where(y[:600] == 2, 99, rng.integers(12, size=600))
    assert error(fit(x[:600], y[:600], groups=sites), x[600:], y[600:]) < 0.05
