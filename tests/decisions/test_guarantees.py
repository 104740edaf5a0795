"""A seeded slice of scripts/benchmarks/guarantees.py, and the places where two features meet."""

import importlib
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from softmmp_torch import SoftMMPClassifier, TableEncoder, load
from softmmp_torch.checks import DataWarning
from softmmp_torch.decisions import metrics, thresholds
from softmmp_torch.estimator import predictor
from softmmp_torch.features.tables import text

PLAIN = {"map": "plain", "max_iter": 0, "n_components": 1, "n_features": 20, "variance_floor": 0.5}


@pytest.fixture
def grid(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    monkeypatch.setattr(text, "MAX_DIMENSIONS", 256)
    return importlib.import_module("scripts.benchmarks.guarantees")


def plain(**settings):
    return SoftMMPClassifier(random_state=0, **PLAIN | settings)


@pytest.mark.parametrize("kind", ["categories", "many categories", "text", "weighted", "series"])
@pytest.mark.filterwarnings("ignore")
def test_fresh_rows_get_what_was_guaranteed(kind, grid):
    # With a few categories, the share of unfamiliar rows varies from 2 to 8% with the draw.
    rngs = map(np.random.default_rng, range(4 if kind == "categories" else 2))
    draws = [
        grid.guarantees(grid.fit(kind, "Soft-MMP", rng, 0, **PLAIN), kind, rng, 1800)
        for rng in rngs
    ]
    found = pd.DataFrame(draws).mean()
    assert 0.03 < found["unfamiliar"] < 0.08
    assert found.filter(like="miss").mean() < 1.2 * grid.MAX_MISS
    assert found["alarms"] == 0


def test_a_training_text_left_out_is_what_an_encoder_of_the_others_makes_of_it():
    texts = ["red fox runs", "fox sits by", "a red hen", "old hen sits", "runs far to red"]
    left_out = TableEncoder().fit(texts).encode_training(texts, 0, None, torch.device("cpu"))[1][:]
    for row, own in enumerate(texts):
        fresh = TableEncoder().fit(texts[:row] + texts[row + 1 :]).transform([own])[0]
        np.testing.assert_allclose(
            np.sort(abs(fresh[fresh != 0])), left_out[row][left_out[row] != 0].abs().sort()[0], 1e-5
        )


def test_rows_that_are_strange_in_no_single_column_raise_the_alarm():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(1200, 1)) + 0.1 * rng.normal(size=(1200, 6)), np.arange(600) % 2
    model = plain().fit(x[:600], y)
    shuffled = model.drift(rng.permuted(x[600:], axis=0))
    assert (model.drift(x[600:]).alarm, shuffled.alarm, shuffled.columns) == (False, True, [])


def test_a_batch_of_a_few_large_groups_is_not_taken_for_drift():
    def draw(groups):
        members = np.arange(20 * groups) // 20
        return rng.normal(size=(groups, 3))[members] + 0.1 * rng.normal(
            size=(len(members), 3)
        ), members

    rng = np.random.default_rng(0)
    x, members = draw(150)
    model = plain().fit(x, x[:, 0] > 0, groups=members)
    assert not any(model.drift(draw(10)[0]).alarm for _ in range(10))
    assert model.drift(draw(100)[0] + 1).alarm


def test_a_missing_embedding_is_unfamiliar_only_where_training_had_none():
    x, y = shares(0.5, 600, 0)
    table = pd.DataFrame({"whole": list(x), "holed": [*x[:590, ::-1], *[None] * 10]})
    asked = pd.DataFrame({"whole": [np.zeros(3), None], "holed": [None, np.zeros(3)]})
    familiarity = plain().fit(table, y).familiarity(asked)
    assert familiarity[0] > 0.05 > 10 * familiarity[1]


def test_the_least_confident_share_is_one_of_the_weights():
    """The doubtful rows are a tenth of all, but weigh a thousandth."""
    held_out = plain().fit(*shares(0.5, 1000, 0)).validation_
    doubtful = torch.arange(1000) < 100
    held_out = replace(
        held_out, confidence=torch.where(doubtful, 0.6, 0.9), weights=1 - 0.99 * doubtful
    )
    assert thresholds.lowest_threshold(held_out, 2) == pytest.approx(0.9)


def test_the_offsets_serve_the_weighted_metric():
    """Weighted, the two equal classes are 9 to 1, and always naming the first is right most
    often."""
    labels, log_proba = torch.arange(200) % 2, torch.randn(200, 2).mul(0.1).log_softmax(1)
    for heavy in 0, 1:
        offsets, history = metrics.tune_offsets(
            metrics.accuracy, log_proba, labels, 1 + 8.0 * (labels == heavy), 0
        )
        assert ((log_proba + offsets).argmax(1) == heavy).all()
        assert history[-1] == pytest.approx(0.9)


def shares(rare, rows, seed):
    rng = np.random.default_rng(seed)
    y = (rng.random(rows) < rare).astype(int)
    return rng.normal(size=(rows, 3)) + np.outer(y, [2.5, 0, 0]), y


@pytest.mark.parametrize(
    "metric", ["balanced_accuracy", metrics.balanced_accuracy], ids=["name", "function"]
)
@pytest.mark.filterwarnings("ignore:The labels are chosen as before")
def test_a_metric_survives_new_shares_of_the_classes(metric):
    plain(metric=metric).fit(*shares(0.04, 1500, 0)).save("model")
    assert load("model").recalibrate(*shares(0.5, 1000, 1)).score(*shares(0.5, 3000, 2)) > 0.87


def test_too_few_rows_for_a_rate_are_warned_of():
    with pytest.warns(DataWarning, match="too few to support"):
        plain().fit(*shares(0.5, 60, 0)).reject_threshold(0.02)
    with warnings.catch_warnings(action="error"):
        plain().fit(*shares(0.5, 2000, 0)).reject_threshold(0.02)


@pytest.mark.parametrize(
    ("labels", "warned"),
    [
        ([-1, -1, 0, 1], True),
        ([-1, 0, 1, 2], True),
        ([-1, 1], False),
        ([-1, 0, 0, 1], False),
        ([-1, 1, 2], True),
        (["-1", "cat", "dog"], True),
        ([-2, -1, 0, 1, 2], False),
    ],
)
def test_a_label_that_may_mean_unlabelled_is_warned_of(labels, warned, blobs, recwarn):
    plain(validation_fraction=0).fit(blobs[0], np.resize(labels, 300))
    assert any("unlabelled" in str(each.message) for each in recwarn) == warned


def test_predictions_never_hold_more_than_a_slice_of_the_features(grid, monkeypatch):
    x, y, _ = grid.labelled("categories", np.random.default_rng(0), 400)
    x = x.join(grid.text(np.random.default_rng(0), y))
    model, sizes = plain(validation_fraction=0.5).fit(x, y), []
    whole = model.predict_proba(x)
    monkeypatch.setattr(predictor, "BLOCK_ROWS", 64)
    model.encoder_.module_.register_forward_hook(
        lambda _, __, features: sizes.append(len(features))
    )
    np.testing.assert_allclose(model.predict_proba(x), whole, atol=1e-5)
    assert (max(sizes), sum(sizes)) == (64, 400)


def test_memory_that_is_full_gets_a_message(blobs):
    with pytest.raises(MemoryError, match="Out of memory"):
        plain().fit(*blobs, callback=lambda _: torch.empty(2**60, dtype=torch.uint8))
