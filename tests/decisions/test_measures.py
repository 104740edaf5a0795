"""The user's measure, the guarantee for each class, and what comes after training."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics as reference

from softmmp_torch import SoftMMPClassifier, load
from softmmp_torch.decisions import metrics

STORED = Path(__file__).parents[1] / "stored"


def screening(rows, seed=0, shift=0.0):
    rng = np.random.default_rng(seed)
    sick = rng.random(rows) < 0.08
    x = pd.DataFrame(rng.normal(size=(rows, 3)) + sick[:, None], columns=list("abc"))
    return x.assign(b=x["b"] + shift), np.where(sick, "sick", "well")


@pytest.fixture(scope="module")
def model():
    return SoftMMPClassifier(map="plain", max_iter=0, random_state=0).fit(*screening(3000))


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("balanced_accuracy", reference.balanced_accuracy_score),
        ("f1_macro", lambda *labels: reference.f1_score(*labels, average="macro")),
        ("mcc", reference.matthews_corrcoef),
        (
            "quadratic_kappa",
            lambda *labels: reference.cohen_kappa_score(*labels, weights="quadratic"),
        ),
    ],
)
def test_a_batch_of_metrics_equals_scikit_learns(name, wanted):
    y, predicted = torch.randint(4, (200,)), torch.randint(3, (2, 3, 200))
    predicted[..., :80] = y[:80]
    got = metrics.METRICS[name](metrics.confusion_matrices(torch.eye(4)[y], predicted))
    assert got.flatten().tolist() == pytest.approx(
        [wanted(y, p) for p in predicted.flatten(0, 1)], abs=1e-5
    )


def test_the_metric_moves_the_labels_and_the_confidence_but_not_the_probabilities(quick):
    (x, y), train = screening(4000, 1), screening(1000)
    plain, tuned = (
        quick(map="plain", metric=m).fit(*train) for m in ("error", "balanced_accuracy")
    )
    tuned.save("model")
    labels, (proba, confidence) = load("model").predict(x), tuned.assess(x)
    assert (
        reference.balanced_accuracy_score(y, labels)
        > reference.balanced_accuracy_score(y, plain.predict(x)) + 0.08
    )
    np.testing.assert_array_equal(proba, plain.predict_proba(x))
    assert confidence[labels == "sick"].mean() == pytest.approx(
        (y[labels == "sick"] == "sick").mean(), abs=0.07
    )
    assert np.array_equal(
        tuned.to_module()(torch.tensor(x.to_numpy()).float())[0], labels == "well"
    )
    assert tuned.metric_history_[-1] > tuned.metric_history_[0] + 0.08


def test_a_function_of_ones_own_is_served_or_refused_before_training():
    def recall_first(confusion):
        return confusion[..., 0, 0] / confusion[..., 0, :].sum(-1) + 0.1 * metrics.accuracy(
            confusion
        )

    settings, (x, y) = {"map": "plain", "max_iter": 0, "random_state": 0}, screening(1000)
    model = SoftMMPClassifier(metric=recall_first, **settings).fit(x, y)
    assert (model.predict(x[y == "sick"]) == "sick").mean() > 0.95
    model.save("model")
    assert np.array_equal(load("model").predict(x), model.predict(x))
    with pytest.raises(ValueError, match=r"\[\.\.\., true, predicted\]"):
        SoftMMPClassifier(metric=lambda c: c.sum(), **settings).fit(x, y, callback=pytest.fail)


def test_costs_pick_the_label_of_least_expected_cost(quick):
    x, y = screening(1000)
    model = quick(map="plain", costs={"sick": {"well": 9}}).fit(x, y)
    assert np.array_equal(model.predict(x) == "sick", model.predict_proba(x)[:, 0] > 0.1)
    with pytest.raises(ValueError, match="costs names 'ill'"):
        quick(costs={"ill": {"well": 9}}).fit(x, y)


def test_a_class_weight_leaves_the_confidence_at_the_real_frequencies(quick):
    model, (x, y) = (
        quick(map="plain", class_weight="balanced").fit(*screening(2000)),
        screening(4000, 1),
    )
    sure = model.confidence(x) >= model.reject_threshold(0.02)
    assert sure.mean() > 0.4
    assert 1 - model.score(x[sure], y[sure]) < 0.03


@pytest.mark.parametrize(
    ("max_miss", "certainty"), [(0.1, None), ({"sick": 0.1}, None), (0.1, 0.95)]
)
def test_each_class_is_missed_at_about_its_rate(max_miss, certainty, model):
    x, y = screening(30_000, 1)
    sets = model.predict_set(x, max_miss, certainty)
    assert 0.02 < 1 - sets[y == "sick", 0].mean() < (0.1 if certainty else 0.14)
    assert 1 - sets[y == "well", 1].mean() < 0.12
    assert (sets.sum(1) == 1).mean() > 0.5


def test_a_class_of_too_few_rows_is_never_ruled_out_and_an_outlier_gets_no_label(model):
    x, _ = screening(100, 1)
    with pytest.warns(UserWarning, match="'sick' has 2\\d\\d and would take 999"):
        assert model.predict_set(x, {"sick": 0.001})[:, 0].all()
    assert not model.predict_set(x + 50, 0.1).any()
    assert set(model.explain(x + 50, max_miss=0.1).reason) == {"unfamiliar"}


def test_drift_names_the_column_streams_and_lets_a_large_ordinary_batch_pass(model):
    assert not any(model.drift(screening(rows, 1)[0]).alarm for rows in (5, 200, 50_000))
    moved = screening(200, 2, shift=1)[0]
    whole, streamed = model.drift(moved), model.drift(moved[i : i + 20] for i in range(0, 200, 20))
    assert (whole.alarm, whole.columns) == (streamed.alarm, streamed.columns) == (True, ["b"])
    pd.testing.assert_series_equal(whole.shifts, streamed.shifts)


def test_recalibration_restores_the_guarantee_and_leaves_the_model(model):
    x, y = screening(20_000, 1, shift=-2)
    before, fresh = model.confidence(x), model.recalibrate(*screening(3000, 2, shift=-2))
    misses = [1 - each.predict_set(x, 0.1)[y == "sick", 0].mean() for each in (model, fresh)]
    assert misses[0] > 0.3 > 0.14 > misses[1]
    assert model.drift(x).alarm > fresh.drift(x).alarm
    np.testing.assert_array_equal(model.confidence(x), before)


@pytest.mark.parametrize("name", ["v1-softmmp", "v2-softmmp-table"])
def test_an_old_model_gets_sets_by_recalibration(name):
    old, rng = load(STORED / f"{name}.safetensors"), np.random.default_rng(0)
    x = rng.normal(size=(200, old.n_features_in_))
    with pytest.raises(ValueError, match="recalibrate"):
        old.predict_set(x)
    old.recalibrate(x, old.classes_[np.arange(200) % 3]).save("model")
    assert load("model").predict_set(x, 0.1)[np.arange(200), np.arange(200) % 3].mean() > 0.85


def test_held_out_rows_are_numbered_as_the_user_gave_them(quick):
    x, y = screening(400)
    table = quick(map="plain").fit(x, y, sample_weight=np.arange(400) % 4).held_out_
    assert table.index.tolist() == [row for row in range(400) if row % 4]
    assert np.array_equal(table["label"], y[table.index])
