import json
from pathlib import Path

import pytest

from softmmp_torch.reports.summary import summarise
from softmmp_torch.storage.folders import read_config

pytestmark = pytest.mark.usefixtures("no_pictures")


@pytest.fixture
def run(softmmp, table):
    softmmp("train", "--data", table, "model.map=plain", "max_iter=0", "--out", "run")
    return read_config(Path("run")), json.loads(Path("run/metrics.json").read_text())


def rows(config, metrics):
    lines = summarise(config, metrics, Path("run")).splitlines()[1:]
    return {line[:15].strip(): line[15:] for line in lines}


def test_the_summary_has_the_errors_and_the_trainings_gain_in_points(run):
    config, metrics = run
    metrics |= {"train_error": 0.01, "val_error": 0.025, "test_error": None, "best_iteration": 4}
    metrics |= {"val_error_start": 0.05, "val_error_uncalibrated": 0.03, "iterations": 6}
    summary = rows(config, metrics)
    assert summary["Error"] == "training 1.00%, validation 2.50%, test -"
    assert summary["Training"].endswith("from 5.00% to 3.00% (-2.00 points)")


def test_the_summary_says_which_maps_saw_a_whole_stream(run):
    config, metrics = run

    def saw_only_the_sample(name):
        streamed = metrics | {"streamed_rows": 9000, "structure": {"map": name}}
        return "saw only the sample" in rows(config, streamed)["Rows"]

    names = "network", "combined", "mixed", "plain"
    assert list(filter(saw_only_the_sample, names)) == ["mixed", "plain"]
