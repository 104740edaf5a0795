"""`softmmp minimize`: an objective of one's own as a run."""

import json
import runpy
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from softmmp_torch.optim import minimize
from softmmp_torch.reports import figures
from softmmp_torch.runs.lifecycle import resume_run

pytestmark = pytest.mark.usefixtures("mine")
Coating = runpy.run_path(str(Path(__file__).parents[2] / "examples/coating.py"))["Coating"]
MINE = """
import torch


class Bowls:
    def __init__(self, noise=0):
        self.noise = noise
        self.x0 = torch.zeros(2, 3)
        self.bounds = -5, 1.5

    def __call__(self, x):
        centres = torch.tensor([1.0, 2.0])[:, None, None]
        return (x - centres).square().sum(2) - 1 + self.noise * torch.randn(x.shape[:2])


class Summed(Bowls):
    def __call__(self, x):
        return x.sum()


class OfOnePoint(Bowls):
    def __call__(self, x):
        return x[0] + x[1] + x[2]


class Detached(Bowls):
    def __call__(self, x):
        return x.detach().sum(2)


def startless():
    return lambda x: x.sum(2)
"""
BOWLS = "objective._target_=mine.Bowls"


@pytest.fixture
def mine(monkeypatch):
    Path("mine.py").write_text(MINE)
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    sys.modules.pop("mine", None)
    yield
    sys.modules.pop("mine", None)


def table_of(folder, name):
    return pd.read_csv(Path(folder, name))


def curve_of(folder):
    events = EventAccumulator(str(folder)).Reload().Scalars("objective/mean")
    return [event.step for event in events], [event.value for event in events]


def test_a_run_writes_each_problems_minimum_within_its_bounds(softmmp):
    assert softmmp("minimize", BOWLS, "optimizer=lbfgs", "--out", "run")[0] == 0
    best = table_of("run", "best.csv")
    assert best["x2"].tolist() == pytest.approx([1, 1.5], abs=1e-3)
    assert best["objective"].tolist() == pytest.approx([-1, -0.25], abs=1e-3)
    objective = json.loads(Path("run/metrics.json").read_text())["objective"]
    assert objective == pytest.approx(-0.625, abs=1e-3)
    assert resume_run(Path("run")) == objective  # What a sweeper gets.

    history = table_of("run", "history.csv")
    assert history["objective/mean"][0] == 6.5
    assert curve_of("run") == (history["iteration"].tolist(), history["objective/mean"].tolist())
    axes = figures.of_runs([("lbfgs", [history])]).axes
    assert len(axes) == 3
    assert axes[0].get_ylim()[0] < -0.625


def test_a_sweep_finds_what_the_function_finds_and_compare_shows_it(softmmp):
    target = "objective._target_=examples.coating.Coating"
    options = "optimizer=cmaes,hybrid,lbfgs", "max_evaluations=300", "seed=3", "restarts=auto"
    assert softmmp("minimize", "-m", target, *options, "--out", "sweep")[0] == 0
    assert softmmp("compare", "sweep", "--out", "table.csv", "--out", "curves.png")[0] == 0
    table = pd.read_csv("table.csv").set_index("optimizer")
    coating = Coating()
    settings = {"bounds": coating.bounds, "max_evaluations": 300, "seed": 3, "restarts": "auto"}
    for number, name in enumerate(["cmaes", "hybrid", "lbfgs"]):
        result = minimize(coating, coating.x0, name, **settings)
        best = table_of(f"sweep/{number}_optimizer={name}", "best.csv")
        assert best.filter(regex="^x").to_numpy() == pytest.approx(result.x.numpy(), rel=1e-12)
        assert table["objective"][name] == pytest.approx(result.fun.item(), rel=1e-5)
        assert table["evaluations"][name] == result.evaluations <= 300


def test_the_examples_reflectance_is_fresnels():
    coating = Coating(layers=1)
    coating.wavelengths = torch.tensor([550.0])
    bare, quarter_wave = coating(torch.tensor([[[0.0], [550 / 4 / 1.38]]]))[0].tolist()
    assert bare == pytest.approx(100 * (0.52 / 2.52) ** 2, rel=1e-4)
    assert quarter_wave == pytest.approx(100 * ((1.52 - 1.38**2) / (1.52 + 1.38**2)) ** 2, rel=1e-4)


@pytest.mark.parametrize("optimizer", ["hybrid", "torch"])
def test_a_resumed_sweep_on_a_noisy_objective_ends_as_the_unbroken_run(
    softmmp, monkeypatch, interrupt_once, optimizer
):
    command = "minimize", BOWLS, "+objective.noise=0.1", f"optimizer={optimizer}", "max_iter=45"
    softmmp(*command, "--out", "whole")
    interrupt_once(20)
    errors = softmmp(*command, "checkpoint_seconds=0", "-m", "--out", "sweep")[2]
    assert "softmmp minimize --resume sweep" in errors
    config = Path("sweep/0/config.yaml")
    before = config.read_text()
    config.write_text(before.replace("noise: 0.1", "noise: 0.2"))
    assert "changed after the checkpoint" in softmmp("minimize", "--resume", "sweep/0")[2]
    config.write_text(before)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "zeros", torch.ones)
        assert "x0 or bounds changed" in softmmp("minimize", "--resume", "sweep/0")[2]

    assert "Resuming at iteration 20." in softmmp("minimize", "--resume", "sweep")[2]
    assert Path("sweep/0/best.csv").read_text() == Path("whole/best.csv").read_text()
    assert curve_of("sweep/0") == curve_of("whole")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("objective._target_=mine.startless", "x0 is the start [problems, parameters]; but"),
        ("objective._target_=mine.Summed", "maps [2, 1, 3] to []. It must map a tensor [problems,"),
        ("objective._target_=mine.OfOnePoint", "It must map a tensor [problems, population,"),
        ("objective._target_=mine.Detached optimizer=lbfgs", "has no gradient"),
        (f"{BOWLS} objective.noise=1", "as in +objective.noise="),
        (f"{BOWLS} +device=cpu", "There is no setting 'device'"),
        ("seed=0", "Name your code"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_folder(softmmp, overrides, message):
    status, _, errors = softmmp("minimize", *overrides.split(), "--out", "run")
    assert status == 1
    assert len(errors.splitlines()) == 1
    assert message in errors
    assert not Path("run").exists()
