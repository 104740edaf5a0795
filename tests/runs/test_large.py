"""Tables in many files, and past memory. Here "large" is a few thousand rows."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from softmmp_torch import load
from softmmp_torch.data import streaming
from softmmp_torch.data.streaming import draw_sample
from softmmp_torch.readers.samples import Query
from softmmp_torch.readers.shards import Shards, table_files
from softmmp_torch.runs.monitor import Monitor

pytestmark = pytest.mark.usefixtures("no_pictures")
LARGE = (
    "train",
    "--data",
    "shards",
    "data.max_rows=1000",
    "data.root=scratch",
    "max_iter=0",
    "model.map=network",
)


@pytest.fixture(autouse=True)
def _small_parts(monkeypatch):
    monkeypatch.setattr(streaming, "PART_VALUES", 20_000)


@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_sorted_unequal_files_train_a_model_of_all_their_rows(kind, shards, softmmp):
    table = shards(kind)
    status, output, errors = softmmp(*LARGE, "--out", "run")
    assert (status, "6,000 in all; the network map saw" in output) == (0, True), errors
    model = load("run")
    assert model.score(table, table["label"]) > 0.9
    assert "late" in model.encoder_.columns_[2].categories
    assert (model.held_out_["label"] == "rare").sum() > 20
    assert softmmp("predict", "run", "shards")[1].count("\n") == 6001
    assert not list(Path("scratch").iterdir())


def test_the_sample_keeps_the_rare_class_and_weighs_it_back(shards):
    table = shards("parquet")
    sample = draw_sample(Shards(table_files(Path("shards")), Query()), 500).samples
    assert (sample.y == "rare").sum() == 30
    shares = pd.Series(sample.weights).groupby(sample.y).sum() / sample.weights.sum()
    pd.testing.assert_series_equal(
        shares,
        table["label"].value_counts(normalize=True).sort_index(),
        check_names=False,
        check_index_type=False,
    )
    file, _, row = sample.names[-1].rpartition(":")
    assert pd.read_parquet(file)["a"][int(row) - 1] == sample.x["a"].iloc[-1]


@pytest.mark.parametrize("by", ["groups", "duplicates"])
def test_the_stream_keeps_relatives_on_their_side_of_every_split(by, softmmp):
    rng, source = np.random.default_rng(0), np.arange(6000) % 300
    x = rng.normal(size=(300, 20))[source] + (
        0.01 * rng.normal(size=(6000, 20)) if by == "groups" else 0
    )
    table = (
        pd.DataFrame(x)
        .add_prefix("c")
        .assign(label=source % 2, **{"source": source} if by == "groups" else {})
    )
    Path("shards").mkdir()
    table.to_parquet("shards/all.parquet", row_group_size=1000)
    softmmp(*LARGE, *["--groups", "source"] * (by == "groups"), "--out", "run")
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert min(metrics["val_error"], metrics["test_error"]) > 0.3 > metrics["train_error"]


@pytest.mark.parametrize("most", [1000, 100_000])
def test_a_file_with_other_columns_is_named(most, shards, softmmp):
    shards("csv").rename(columns={"b": "c"})[:9].to_csv("shards/odd.csv", index=False)
    assert "odd.csv has other columns" in softmmp(*LARGE, f"data.max_rows={most}")[2]


def test_a_small_folder_is_one_table(shards, softmmp):
    shards("csv")
    assert (
        "4,800 training" in softmmp("train", "--data", "shards", "max_iter=0", "model.map=plain")[1]
    )


def test_the_network_map_resumes_and_logs_one_curve(shards, softmmp, monkeypatch):
    def interrupted(self, progress):
        original(self, progress)
        if progress.iteration:
            raise KeyboardInterrupt

    shards("parquet")
    softmmp(*LARGE, "--out", "whole")
    with monkeypatch.context() as patch:
        original = Monitor.before_rounds
        patch.setattr(Monitor, "before_rounds", interrupted)
        assert softmmp(*LARGE, "checkpoint_seconds=0", "--out", "broken")[0] == 130
    assert "network map at step 50" in softmmp("train", "--resume", "broken")[2]
    torch.testing.assert_close(
        load("broken").chain_.state_dict(), load("whole").chain_.state_dict()
    )
    events = EventAccumulator("broken/map")
    events.Reload()
    assert [event.step for event in events.Tensors("map/loss")] == [50, 100, 110]


def test_a_stream_far_from_zero_is_learned_and_its_own_test_split_raises_no_alarm(shards, softmmp):
    table = shards("parquet")
    table[["a", "b"]] += 1e9
    table.to_parquet("far.parquet")
    command = ["far.parquet" if each == "shards" else each for each in LARGE]
    status, _, errors = softmmp(*command, "--out", "run", "--max-error", "0.05")
    assert (status, "unlike the training data" in errors) == (0, False), errors
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert metrics["test_error"] < 0.1
    expected = float(re.search(r"expect to accept ([\d.]+)%", errors)[1])
    assert 100 * metrics["accepted"]["share"] == pytest.approx(expected, abs=10)


def test_a_stream_does_not_resume_on_a_changed_row_outside_its_sample(shards, softmmp, monkeypatch):
    def interrupted(self, progress):
        original(self, progress)
        if progress.iteration:
            raise KeyboardInterrupt

    shards("parquet")
    sampled = set(draw_sample(Shards(table_files(Path("shards")), Query()), 500).samples.names)
    with monkeypatch.context() as patch:
        original = Monitor.before_rounds
        patch.setattr(Monitor, "before_rounds", interrupted)
        softmmp(*LARGE, "--out", "run")
    part = pd.read_parquet("shards/1.parquet")
    part.loc[
        next(row for row in part.index if f"shards/1.parquet:{row + 1}" not in sampled), "a"
    ] += 1
    part.to_parquet("shards/1.parquet", row_group_size=1000)
    assert "data changed" in softmmp("train", "--resume", "run")[2]


def test_a_shard_that_is_cut_short_between_the_passes_is_named(shards, softmmp, monkeypatch):
    def cut_short(self, *arguments):
        Path("shards/1.csv").write_text(
            "".join(Path("shards/1.csv").read_text().splitlines(True)[:900])
        )
        return original(self, *arguments)

    shards("csv")
    original = streaming.Stream.open
    monkeypatch.setattr(streaming.Stream, "open", cut_short)
    assert "1.csv changed while" in softmmp(*LARGE)[2]


def test_each_part_of_a_sorted_stream_has_every_class_and_no_row_is_lost(monkeypatch, tmp_path):
    monkeypatch.setattr(streaming, "PART_VALUES", 1000)
    rows = torch.arange(1000.0)
    with (tmp_path / "scratch").open("w+b") as file:
        scratch = streaming.ScratchFile(file, torch.zeros(1))
        scratch.append(rows[:, None], rows // 500, torch.ones(1000), torch.zeros(1000))
        parts = [scratch.read(part) for part in range(scratch.count)]
    assert [float(part[1].float().mean()) for part in parts] == pytest.approx([0.5] * 4, abs=0.1)
    assert torch.equal(torch.cat([part[0] for part in parts])[:, 0].sort().values, rows)
