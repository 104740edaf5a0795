import csv
import json
from pathlib import Path

import pandas as pd
import pytest
from scipy.stats import ttest_rel
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from softmmp_torch.runs.monitor import Monitor

STUDY = "experiment=optimizer_study", "model.validation_fraction=0.5"
pytestmark = pytest.mark.usefixtures("no_pictures")


def points(folder):
    events = EventAccumulator(str(folder)).Reload()
    tags = (tag for tag in events.Tags()["scalars"] if tag.startswith("generation/"))
    return {tag.partition("/")[2]: [(p.step, p.value) for p in events.Scalars(tag)] for tag in tags}


def test_a_study_has_one_start_one_budget_and_paired_differences(softmmp, table):
    sweep = "-m", "optimizer=adam,hybrid", "seed=0,1", "max_evaluations=90"
    assert softmmp("train", "--data", table, *STUDY, *sweep, "--out", "study")[0] == 0
    runs = sorted(path.parent for path in Path("study").glob("*/history.csv"))
    adam, _, hybrid, _ = (pd.read_csv(run / "history.csv") for run in runs)
    assert adam["objective/mean"][0] == hybrid["objective/mean"][0]
    assert adam[["iteration", "evaluations"]].values[-1].tolist() == [90, 90]
    # A generation has ten offspring, and three times a gradient and a line of five points.
    assert hybrid[["iteration", "evaluations"]].values[-1].tolist() == [3, 84]
    assert adam["seconds"].is_monotonic_increasing

    curves = points(runs[2])
    of_descent = {"shift", "gradient_norm"}
    assert curves.keys() == {"best", "median", "sigma", "spread", "selected_step", *of_descent}
    assert all([step for step, _ in curve] == [0, 1, 2] for curve in curves.values())
    assert points(runs[0]).keys() == of_descent

    assert "paired by seed" in softmmp("compare", "study", "--out", "t.csv", "--out", "t.png")[1]
    row = list(csv.DictReader(Path("t.csv").read_text().splitlines()))[1]
    results = pd.DataFrame([json.loads((run / "metrics.json").read_text()) for run in runs])
    assert (results["best_iteration"] == results["iterations"]).all()
    low, high = ttest_rel(results["objective"][2:], results["objective"][:2]).confidence_interval()
    assert float(row["objective difference"]) == pytest.approx((high + low) / 2, rel=1e-4)
    assert float(row["objective margin"]) == pytest.approx((high - low) / 2, rel=1e-4)
    gap = 100 * (results["test_error"][2:].mean() - results["test_error"][:2].mean())
    assert float(row["test error (points) difference"]) == pytest.approx(gap, abs=1e-4)


def test_the_study_of_the_wrong_model_names_the_right_one(softmmp):
    assert "optimizer_study_ecoc" in softmmp("train", STUDY[0], "model=ecoc")[2]


@pytest.mark.parametrize(("model", "folder", "steps"), [("", ".", 4), ("_ecoc", "batches", 80)])
def test_a_resumed_run_has_each_generation_once(model, folder, steps, softmmp, table, monkeypatch):
    original = Monitor._checkpoint

    def lose_the_third(self, tensors, always=False):
        if tensors["iteration"] == 3:
            monkeypatch.setattr(Monitor, "_checkpoint", original)
            raise KeyboardInterrupt
        original(self, tensors, always=True)

    monkeypatch.setattr(Monitor, "_checkpoint", lose_the_third)
    settings = STUDY[0] + model, STUDY[1], "max_iter=4", "model.check_every=1"
    assert softmmp("train", "--data", table, *settings, "--out", "run")[0] == 130
    assert softmmp("train", "--resume", "run")[0] == 0
    assert [step for step, _ in points(Path("run", folder))["shift"]] == list(range(steps))
    assert pd.read_csv("run/history.csv")["evaluations"].diff().nunique() == 1


def test_a_run_that_keeps_its_start_says_so(softmmp, table):
    arguments = "train", "--data", table, "model.map=plain", "max_iter=4", "optimizer=cmaes"
    assert "experiment=optimizer_study" in softmmp(*arguments, "optimizer.sigma=50")[1]
    assert "experiment=optimizer_study" not in softmmp(*arguments, "model.keep=last")[1]


def test_a_budget_of_seconds_ends_the_fit_and_lifts_the_default_length(quick, blobs, monkeypatch):
    clock = iter(range(10**6))
    monkeypatch.setattr(
        "softmmp_torch.training.rounds.time", type("Clock", (), {"perf_counter": clock.__next__})
    )
    model = quick(
        max_iter=None, max_seconds=5, check_every=1, keep="last", patience=None, map="plain"
    )
    assert model.iterations() is None
    assert model.fit(*blobs).n_iter_ == model.spent_[-1]["seconds"] == 5
