import contextlib
import csv
import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from hydra._internal.hydra import Hydra
from PIL import Image

from softmmp_torch import load
from softmmp_torch.optim import minimize
from softmmp_torch.runs.monitor import Monitor

EXAMPLES = Path(__file__).parents[2] / "examples"
QUICK = "max_iter=4", "model.check_every=2", "model.validation_fraction=0.5", "model.map=plain"
pytestmark = pytest.mark.usefixtures("no_pictures")


@pytest.fixture
def interrupt(monkeypatch):
    """Makes the so-manieth validation step from now end like Ctrl-C."""

    def after(validation_steps):
        countdown, original = iter(range(validation_steps - 1, -1, -1)), Monitor.__call__

        def call(self, progress):
            original(self, progress)
            if next(countdown, None) == 0:
                raise KeyboardInterrupt

        monkeypatch.setattr(Monitor, "__call__", call)

    return after


def test_what_is_shown_is_what_each_job_uses(softmmp, table):
    arguments = "train", "--data", table, *QUICK, "-m", "optimizer=gd,cmaes"
    shown = list(yaml.safe_load_all(softmmp(*arguments, "--cfg", "job")[1]))
    assert not Path("runs").exists()
    softmmp(*arguments, "--out", "sweep")
    assert shown == [
        yaml.safe_load(file.read_text()) for file in sorted(Path("sweep").glob("*/config.yaml"))
    ]
    assert shown[1]["optimizer"]["sigma"] > 0
    assert shown[1]["data"]["name"] == "table.csv"


def test_configs_in_the_users_own_folder(softmmp):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_text(
        "# @package _global_\ndefaults:\n  - override /optimizer: cmaes\noptimizer:\n  sigma: 0.3\n"
    )
    Path("conf/study.yaml").write_text("defaults: [train, _self_]\nseed: 7\n")
    shown = yaml.safe_load(
        softmmp(
            "train", "--config-dir", "conf", "--config-name", "study", "experiment=mine", "--show"
        )[1]
    )
    assert (shown["seed"], shown["optimizer"]["sigma"]) == (7, 0.3)
    assert "conf" in softmmp("train", "--config-dir", "conf", "--info", "searchpath")[1]


def test_a_preset_with_a_mistyped_key_is_refused(softmmp):
    assert "sigmah" in softmmp("train", "+preset.sigmah=1", "--show")[2]


def test_hydras_folders_are_honoured(softmmp, table):
    softmmp("train", "--data", table, *QUICK, "hydra.run.dir=one/${seed}")
    softmmp(
        "train",
        "--data",
        table,
        *QUICK,
        "-m",
        "seed=3,4",
        "hydra.sweep.dir=many",
        "hydra.sweep.subdir=s${seed}",
    )
    assert sorted(str(path.parent) for path in Path().rglob("metrics.json")) == [
        "many/s3",
        "many/s4",
        "one/0",
    ]


def test_a_job_returns_its_validation_error(softmmp, table, monkeypatch):
    returned, original = [], Hydra.multirun
    monkeypatch.setattr(
        Hydra, "multirun", lambda *arguments: returned.extend(original(*arguments)[0])
    )
    softmmp("train", "--data", table, *QUICK, "-m", "seed=1", "--out", "sweep")
    metrics = json.loads(next(Path("sweep").rglob("metrics.json")).read_text())
    assert (
        [job.return_value for job in returned] == [metrics["val_error"]] != [metrics["test_error"]]
    )


def test_each_failed_job_tells_its_cause_whatever_the_sweeper_does(softmmp, monkeypatch):
    multirun = Hydra.multirun

    def with_a_vague_error(*arguments):
        with contextlib.suppress(ValueError):
            multirun(*arguments)
        raise ValueError("No trials are completed yet.")

    monkeypatch.setattr(Hydra, "multirun", with_a_vague_error)
    errors = softmmp("train", "-m", "optimizer=adam", "optimizer.lr=-1,-2")[2]
    assert "2 of 2: optimizer.lr=-2 failed: lr must be a number, above 0; got -2.\n" in errors


def test_an_interrupted_sweep_resumes_as_a_whole(softmmp, table, interrupt):
    arguments = "train", "--data", table, *QUICK, "checkpoint_seconds=0", "-m", "seed=0,1,2"
    softmmp(*arguments, "--out", "whole")
    interrupt(5)
    status, _, errors = softmmp(*arguments, "--out", "broken")
    assert (status, len(list(Path("broken").rglob("metrics.json")))) == (130, 1)
    assert "softmmp train --resume broken\n" in errors
    assert softmmp("train", "--resume", "broken")[0] == 0
    whole, broken = (
        [file.read_bytes() for file in sorted(Path(n).rglob("model.*"))]
        for n in ("whole", "broken")
    )
    assert len(whole) == 3
    assert whole == broken


def test_compare_writes_tables_and_curves_and_names_an_untrained_model(softmmp, table):
    softmmp(
        "train",
        "--data",
        table,
        *QUICK,
        "optimizer=cmaes",
        "-m",
        "optimizer.sigma=0.04,50",
        "--out",
        "s",
    )
    output = softmmp("compare", "s", "--out", "t.csv", "--out", "t.md", "--out", "t.png")[1]
    rows = list(csv.DictReader(Path("t.csv").read_text().splitlines()))
    assert (rows[1]["optimizer.sigma"], rows[1]["runs that kept iteration 0"]) == ("50", "1")
    assert "kept iteration 0" in output.splitlines()[3]
    assert Path("t.md").read_text().startswith("| optimizer.sigma | runs |")
    assert Image.open("t.png").width > 500


@pytest.mark.parametrize("model", ["softmmp", "ecoc"])
@pytest.mark.parametrize(
    "choice",
    [
        ("optimizer=torch", "optimizer._target_=torch.optim.RMSprop"),
        ("optimizer=custom", "optimizer._target_=own_optimizer.Antithetic"),
    ],
    ids=["torch", "own"],
)
def test_any_optimizer_trains_and_resumes_and_no_model_file_imports_it(
    model, choice, softmmp, table, interrupt, monkeypatch
):
    monkeypatch.syspath_prepend(EXAMPLES)
    arguments = "train", "--data", table, f"model={model}", *choice, *QUICK, "checkpoint_seconds=0"
    assert softmmp(*arguments, "--out", "whole")[0] == 0
    interrupt(2)
    softmmp(*arguments, "--out", "broken")
    assert softmmp("train", "--resume", "broken")[0] == 0
    assert (
        Path("broken/model.safetensors").read_bytes()
        == Path("whole/model.safetensors").read_bytes()
    )
    loaded = load("whole")
    assert loaded.history_[-1]["objective/mean"] < loaded.history_[0]["objective/mean"]
    assert loaded.optimizer.endswith(choice[1].rpartition(".")[2])  # Mere text.


def test_an_instance_of_ones_own_optimizer(quick, blobs):
    optimizer = runpy.run_path(str(EXAMPLES / "own_optimizer.py"))["Antithetic"](sigma=0.05)
    assert (
        minimize(lambda x: (x - 1).square().sum(2), torch.zeros(2, 3), optimizer).fun.max() < 0.01
    )
    objectives = [row["objective/mean"] for row in quick(optimizer=optimizer).fit(*blobs).history_]
    assert np.argmin(objectives) > 0
