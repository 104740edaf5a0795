"""Rows that a model was trained on are not taken for fresh ones, and the run's figures are what
they say."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from softmmp_torch import SoftMMPClassifier, load
from softmmp_torch.checks import DataWarning
from softmmp_torch.data.seen_rows import SeenRows

QUICK = {
    "map": "plain",
    "n_components": 1,
    "max_iter": 0,
    "validation_fraction": 0.5,
    "random_state": 0,
}
OVERRIDES = "max_iter=0", "model.n_components=1", "model.validation_fraction=0.5"
pytestmark = pytest.mark.usefixtures("no_pictures")


def table(rows, seed):
    rng = np.random.default_rng(seed)
    y = rng.integers(2, size=rows)
    x = pd.DataFrame(rng.normal(size=(rows, 4)) + y[:, None]).round(3).add_prefix("x")
    return x.assign(colour=rng.choice(["red", "blue"], rows), label=y)


def few_values(rows, seed):
    rng = np.random.default_rng(seed)
    x = pd.DataFrame(
        {"age": rng.normal(40, 12, rows).round(), "deck": rng.choice(list("abcd"), rows)}
    )
    return x.assign(
        sex=rng.choice(list("fm"), rows), label=(x["age"] > rng.normal(40, 9, rows)).astype(int)
    )


def parts(frame):
    return frame.drop(columns="label"), frame["label"]


def test_the_filter_tells_little_of_a_row_and_much_of_a_batch():
    trained, fresh = np.random.default_rng(0).integers(2**63, size=(2, 4000), dtype=np.uint64)
    seen = SeenRows.of(trained, by_chance=False)
    mixed = seen.overlap(np.concatenate([trained[:1000], fresh[:3000]]))
    assert mixed.share == pytest.approx(0.25, abs=0.04)
    assert mixed.suspects[:1000].all()
    assert mixed.suspects[1000:].mean() == pytest.approx(0.5, abs=0.03)
    assert (seen.overlap(trained[:1]).share, seen.overlap(trained[:20]).share) == (0, 1)
    assert not any(seen.overlap(batch).share for batch in fresh.reshape(40, -1))


@pytest.mark.parametrize("copies", [1, 3])
def test_recalibration_refuses_training_rows_and_leaves_them_out_of_a_mixture(copies):
    old, new = table(400, 0), table(400, 1)
    SoftMMPClassifier(**QUICK).fit(*parts(pd.concat([old] * copies))).save("model")
    model = load("model")
    with pytest.raises(ValueError, match="trained on about 100%"):
        model.recalibrate(*parts(old[old.columns[::-1]].astype({"x0": "float32"})))
    with pytest.warns(DataWarning, match="surely new"):
        used = model.recalibrate(*parts(pd.concat([old, new]))).held_out_.index
    assert used.min() >= 400
    assert len(used) == pytest.approx(200, abs=40)
    assert len(model.recalibrate(*parts(new)).held_out_) == 400


def test_images_and_texts_are_known_too(digits):
    texts = [f"{['pay', 'play'][n % 2]} item {n} of box {n % 7}" for n in range(100)]
    for x, y in (digits[0][:200], digits[1][:200] % 2), (texts, np.arange(100) % 2):
        model = SoftMMPClassifier(n_distortions=0, **QUICK).fit(x, y)
        with pytest.raises(ValueError, match="trained on"):
            model.recalibrate(list(x), y)


@pytest.mark.parametrize("rows", [300, 3000])
def test_rows_that_repeat_by_chance_are_neither_refused_nor_left_out(rows, softmmp):
    few_values(rows, 0).to_csv("train.csv", index=False)
    few_values(500, 1).to_csv("test.csv", index=False)
    softmmp("train", "--data", "train.csv", "--test-data", "test.csv", "--out", "run", *OVERRIDES)
    assert json.loads(Path("run/metrics.json").read_text())["train_samples"] == rows
    assert len(load("run").recalibrate(*parts(few_values(500, 2))).held_out_) == 500


@pytest.mark.parametrize("data", ["ds", "all.parquet"])
def test_test_rows_are_not_trained_on(data, softmmp):
    Path("ds").mkdir()
    train, test = table(300, 0), table(200, 1)
    train.to_csv("ds/train.csv", index=False)
    test.to_csv("ds/test.csv", index=False)
    pd.concat([test, train]).to_parquet("all.parquet", index=False)
    errors = softmmp(
        "train", "--data", data, "--test-data", "ds/test.csv", "--out", "run", *OVERRIDES
    )[2]
    assert "200 of the 500 samples are in --test-data too" in errors
    assert "trained on" not in softmmp("evaluate", "run", "--data", "ds/test.csv")[2]
    assert "trained on about 100%" in softmmp("evaluate", "run", "--data", "ds/train.csv")[2]
    status, _, errors = softmmp("calibrate", "run", "--data", "ds/train.csv", "--out", "new")
    assert (status, "flatter" in errors, Path("new").exists()) == (1, True, False)
    assert "none is left" in softmmp("train", "--data", data, "--test-data", data)[2]


def test_a_stream_gives_the_network_no_test_row(softmmp):
    table(2000, 0).to_parquet("all.parquet")
    table(2000, 0)[:500].to_csv("test.csv", index=False)
    settings = "data.max_rows=800", "data.root=.", "model.map=network", *OVERRIDES
    errors = softmmp("train", "--data", "all.parquet", "--test-data", "test.csv", *settings)[2]
    assert "trains on 1,500 rows" in errors


@pytest.mark.parametrize("spell", [float, lambda n: f"{n}.0"])
def test_a_group_a_label_and_a_category_are_the_same_in_every_files_spelling(spell, softmmp):
    rng, patients = np.random.default_rng(0), np.arange(240) // 4
    centres, labels = rng.normal(size=(60, 5)), rng.integers(2, size=60)
    Path("ds").mkdir()
    for name, write, label in ("a", int, int), ("b", spell, bool):
        x = pd.DataFrame(centres[patients] + 0.1 * rng.normal(size=(240, 5))).add_prefix("m")
        others = {"patient": patients, "ward": rng.integers(3, size=240)}
        x = x.assign(**{key: list(map(write, values)) for key, values in others.items()})
        x.assign(label=labels[patients].astype(label)).to_csv(f"ds/{name}.csv", index=False)
    softmmp(
        "train",
        "--data",
        "ds",
        "--groups",
        "patient",
        "--categorical",
        "ward",
        "--out",
        "run",
        *OVERRIDES,
    )
    model = load("run")
    assert (model.classes_.tolist(), model.encoder_.columns_[-1].categories) == (
        [0, 1],
        ["0", "1", "2"],
    )
    assert model.validation_.groups.bincount().unique().tolist() == [8]
    assert json.loads(softmmp("evaluate", "run", "--data", "ds", "--json")[1])["classes"] == [
        "0",
        "1",
    ]


@pytest.mark.parametrize("setting", ["model.map=evidence", "model.class_weight={0:9,1:1}"])
def test_the_summarys_training_error_is_the_saved_models(setting, softmmp):
    table(300, 0).to_csv("t.csv", index=False)
    softmmp("train", "--data", "t.csv", "--out", "run", "data.test_fraction=0", setting, *OVERRIDES)
    measured = json.loads(softmmp("evaluate", "run", "--data", "t.csv", "--json")[1])["error"]
    assert json.loads(Path("run/metrics.json").read_text())["train_error"] == pytest.approx(
        measured
    )


LEAKS = {
    "a date of one class": lambda y, rng: pd.Series(
        pd.Timestamp("2024") + pd.to_timedelta(rng.integers(500, size=len(y)), "D")
    ).where(y == 1),
    "a remark of one class": lambda y, rng: np.where(
        y == 2, rng.choice(["late", "lost"], len(y)), None
    ),
    "many sub-codes": lambda y, rng: [
        f"{k}-{n}x" for k, n in zip(y, rng.integers(40, size=len(y)), strict=True)
    ],
    "numbered sub-codes": lambda y, rng: 3 * rng.integers(20, size=len(y)) + y,
    "a measure": lambda y, rng: y + rng.random(len(y)),
}


@pytest.mark.parametrize("kind", LEAKS)
def test_a_column_that_gives_the_label_away_is_named(kind):
    rng, y = np.random.default_rng(0), np.arange(600) // 200
    x = (
        table(600, 0)
        .drop(columns="label")
        .assign(sometimes=np.where(rng.random(600) < 0.3, 1.5, np.nan))
    )
    with pytest.warns(DataWarning, match="alone: 'leak'. Leave"):
        SoftMMPClassifier(**QUICK).fit(x.assign(leak=LEAKS[kind](y, rng)), y)


def test_an_arrays_column_is_named_by_its_place_and_copies_give_nothing_away(recwarn):
    x, y = np.random.default_rng(0).normal(size=(100, 300)), np.arange(100) % 2
    SoftMMPClassifier(**QUICK).fit(np.tile(x, (6, 1)), np.tile(y, 6))
    assert not recwarn
    x[:, 17] = y
    with pytest.warns(DataWarning, match="alone: '17'"):
        SoftMMPClassifier(**QUICK).fit(x, y)


@pytest.mark.parametrize("names_groups", [True, False])
def test_a_run_says_if_its_test_data_has_the_groups_that_it_trains_on(softmmp, blobs, names_groups):
    table = pd.DataFrame(blobs[0]).add_prefix("x").assign(who=np.arange(300) // 10, label=blobs[1])
    table[:195].to_csv("train.csv", index=False)
    table[195:].drop(columns=[] if names_groups else "who").to_csv("test.csv", index=False)
    files = "--data", "train.csv", "--test-data", "test.csv", "--groups", "who"
    status, _, errors = softmmp("train", *files, "max_iter=0", "model.map=plain")
    assert (status, "5 of the 105 test samples are of groups" in errors) == (0, names_groups)
