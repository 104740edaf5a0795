"""Rows that depend on their neighbours are found, and kept together; merely sorted ones are not."""

import itertools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.signal import lfilter

from softmmp_torch import SoftMMPClassifier, TableEncoder, load
from softmmp_torch.data import streaming
from softmmp_torch.data.series import design_effect, find_series

QUICK = {"max_iter": 0, "n_components": 1, "map": "evidence", "random_state": 0}
OVERRIDES = "max_iter=0", "model.n_components=1"
pytestmark = pytest.mark.usefixtures("no_pictures")


def sensors(rows=800, columns=6, seed=0):
    """Slow readings, and labels of pure noise that last for 20 rows."""
    rng = np.random.default_rng(seed)
    x = lfilter([0.3], [1, -0.95], rng.normal(size=(rows, columns)), axis=0)
    return x, rng.integers(2, size=rows // 20).repeat(20)


def independent(rows=600):
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=rows)
    size = rng.normal(size=(rows, 1)) + y[:, None]
    x = np.hstack([size + 0.3 * rng.normal(size=(rows, 3)), rng.integers(3, size=(rows, 3))])
    return x, y


def test_noise_in_a_series_gets_no_fine_figure_and_no_guarantee():
    x, y = sensors(seed=3)
    assert y.mean() == 0.525  # So a guess errs on 47.5%.
    model = SoftMMPClassifier(**QUICK).fit(x, y)
    assert model.validation_.error > 0.38
    with pytest.raises(ValueError, match="cannot be guaranteed"):
        model.reject_threshold(0.2, certainty=0.9)
    overruled = SoftMMPClassifier(**QUICK).fit(x, y, groups=np.arange(800))
    assert overruled.validation_.error < 0.2


def test_the_folds_hold_out_whole_blocks_and_every_class():
    x, y = sensors(900)
    y[512:532] = 2
    folds = SoftMMPClassifier(**QUICK).make_trainer(x, y).folds
    by_block = pd.Series(folds.held_out_by)[y < 2].groupby(np.flatnonzero(y < 2) // 30)
    assert (by_block.nunique() == 1).all()
    assert sorted(set(folds.held_out_by[y == 2].tolist())) == [1, 2, 3, 4, 5]
    assert ((folds.weights == 0).sum(0) == 1).all()


@pytest.mark.parametrize("among_noise", [0, 10])
def test_a_series_is_found_beside_a_counter_and_among_columns_of_noise(among_noise):
    x, y = sensors(columns=2)
    noise = np.random.default_rng(1).normal(size=(800, among_noise))
    assert find_series(np.hstack([x, noise]), y, False)
    assert find_series(np.column_stack([np.arange(800), x]), y, False)


@pytest.mark.parametrize(
    "keys", [[], ["label"], [0], ["label", 1], [3, 4, 5], [3, 0], [5, "label", 2]]
)
@pytest.mark.parametrize("ascending", [True, False])
def test_a_file_that_is_only_sorted_is_no_series(keys, ascending):
    x, y = independent()
    table = pd.DataFrame(x).assign(label=y).sort_values(keys, ascending=ascending)
    assert not find_series(table.drop(columns="label").to_numpy(), table["label"].to_numpy(), False)


@pytest.mark.parametrize("follow", [np.positive, np.square, np.sin])
def test_columns_that_follow_the_sort_key_closely_make_no_series(follow):
    rng = np.random.default_rng(0)
    key = np.sort(rng.normal(size=1000))[:, None]
    x = np.hstack([key, follow(2 * key) + 0.2 * rng.normal(size=(1000, 3))])
    assert not find_series(x, rng.integers(2, size=1000), False)


def test_all_combinations_in_order_and_copies_side_by_side_are_no_series():
    table = pd.DataFrame(itertools.product(["low", "mid", "high"], repeat=6))
    assert not find_series(
        TableEncoder().fit_transform(table), (table[5] == "mid").to_numpy(int), False
    )
    x, y = independent()
    assert not find_series(x.repeat(4, axis=0), y.repeat(4), False)


def test_independent_rows_in_the_order_of_their_dates_are_kept_in_blocks_and_lose_nothing():
    x, y = independent()
    table = (
        pd.DataFrame(x).add_prefix("x").assign(day=pd.date_range("2024", periods=600, freq="31h"))
    )
    order = np.random.default_rng(0).permutation(600)
    folds = SoftMMPClassifier(**QUICK).make_trainer(table, y).folds
    assert not folds.held_out_by.view(30, 20).diff().any()
    assert (folds.weights > 0).sum(1).tolist() == [600] + [480] * 5
    in_order, shuffled = (
        SoftMMPClassifier(**QUICK).fit(table.iloc[r], y[r]) for r in (slice(None), order)
    )
    assert in_order.validation_.error == pytest.approx(shuffled.validation_.error, abs=0.03)
    assert in_order.validation_.copies.mean() == 1


@pytest.mark.parametrize("length", [1, 10])
def test_the_design_effect_is_the_length_of_a_burst(length):
    bursts = np.random.default_rng(0).normal(size=(5000 // length, 9)).repeat(length, axis=0)
    assert design_effect(bursts) == pytest.approx(length, rel=0.3)


def test_a_run_tests_on_blocks_of_a_series_and_says_so(softmmp):
    x, y = sensors()
    pd.DataFrame(x).add_prefix("s").assign(label=y).to_csv("t.csv", index=False)
    errors = softmmp("train", "--data", "t.csv", "--out", "run", *OVERRIDES)[2]
    assert "in blocks of neighbours" in errors
    assert "holds out whole blocks" in errors
    rows = pd.read_csv("run/mistakes.csv")["input"].str.rpartition(":")[2].astype(int)
    assert ((rows - 2) * 30 // 800).nunique() <= 6
    assert len(rows) > 0.25 * 160


def test_a_videos_frames_are_split_in_blocks(softmmp):
    pixels = lfilter([0.2], [1, -0.98], np.random.default_rng(0).normal(size=(200, 8, 8)), axis=0)
    for number, frame in enumerate((128 + 40 * pixels).clip(0, 255).astype(np.uint8)):
        Path(f"frames/{number // 100}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(frame).save(f"frames/{number // 100}/{number:03}.png")
    softmmp(
        "train", "--data", "frames", "--out", "run", "features=raw", "model.map=plain", *OVERRIDES
    )
    trained = pd.read_csv("run/held_out.csv")["input"].str[-7:-4].astype(int)
    assert set((trained * 30 // 200).value_counts()) == {6, 7}


def test_a_stream_keeps_the_neighbours_of_held_out_rows_from_the_network(softmmp, monkeypatch):
    x, y = sensors(4000)
    pd.DataFrame(x).add_prefix("s").assign(label=y).to_parquet("t.parquet")
    folds, append = [], streaming.ScratchFile.append
    monkeypatch.setattr(
        streaming.ScratchFile, "append", lambda *a: (folds.extend(a[4].tolist()), append(*a))
    )
    settings = (
        "data.max_rows=2000",
        "data.root=.",
        "model.map=network",
        "model.validation_fraction=0.5",
    )
    softmmp("train", "--data", "t.parquet", "--out", "run", *settings, *OVERRIDES)
    assert (np.count_nonzero(np.diff(folds)) < 30, set(folds)) == (True, {1, 2})
    assert len(folds) == pytest.approx(3200, abs=150)
    report = json.loads(softmmp("evaluate", "run", "--data", "t.parquet", "--json")[1])
    assert report["seen_share"] == pytest.approx(0.8, abs=0.06)
    assert load("run").validation_.copies.mean() > 1


@pytest.mark.parametrize("sources", [3, 30])
@pytest.mark.parametrize("in_turn", [True, False])
def test_a_series_is_found_where_several_sensors_write_to_one_file(sources, in_turn):
    logs = [sensors(200, seed=seed) for seed in range(sources)]
    x, y = (np.concatenate(parts) for parts in zip(*logs, strict=True))
    times = np.tile(np.arange(200), sources)
    order = np.argsort(
        times + (not in_turn) * np.random.default_rng(0).random(len(y)), kind="stable"
    )
    assert find_series(x[order], y[order], False)
    assert find_series(np.column_stack([times, x])[order], y[order], False)
