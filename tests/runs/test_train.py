import errno
import json
import os
import signal
import struct
import subprocess
import sys
import time
from importlib import resources
from multiprocessing.context import ForkProcess
from pathlib import Path

import numpy as np
import pytest
import yaml
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from softmmp_torch import GradientFeatures, load
from softmmp_torch.cli import main
from softmmp_torch.loading import CLASSIFIERS
from softmmp_torch.runs.config import build_classifier, build_features
from softmmp_torch.runs.launch import Request, compose, launch
from softmmp_torch.runs.monitor import TensorBoardLogger
from softmmp_torch.storage import folders
from softmmp_torch.storage.folders import BUDGETS

CONFIGS = Path(str(resources.files("softmmp_torch.configs")))
QUICK = "max_iter=4", "model.check_every=2", "model.validation_fraction=0.5"


def events(folder):
    accumulator = EventAccumulator(str(folder), tensor_size_guidance={"scalars": 0})
    accumulator.Reload()
    return accumulator


@pytest.mark.parametrize(
    "choice",
    sorted(f"{p.parent.name}={p.stem}" for p in CONFIGS.glob("*/*.yaml")),
)
def test_every_config_builds_a_classifier(choice):
    kind = "ecoc" if "ecoc" in choice or "short_code" in choice else "softmmp"
    assert ("custom" if choice == "model=custom" else kind) == build_classifier(
        compose([choice])
    ).KIND


@pytest.mark.parametrize("kind", ["softmmp", "ecoc"])
def test_the_yaml_and_the_python_defaults_are_equal(kind):
    config = compose([f"model={kind}"])
    from_yaml, from_python = (
        build_classifier(config).set_params(features=build_features(config)).get_params(),
        CLASSIFIERS[kind](features=GradientFeatures(), random_state=0).get_params(),
    )
    assert from_yaml | {"features": None} == from_python | {"features": None}
    elsewhere = {"optimizer", "optimizer_options", "features", "device", "random_state", *BUDGETS}
    assert CLASSIFIERS[kind]().get_params().keys() - elsewhere == config["model"].keys() - {"name"}


def test_a_sweep_gives_runs_that_overlay_and_compare(softmmp, table):
    status, _, _ = softmmp(
        "train",
        *QUICK,
        "--data",
        table,
        "-m",
        "optimizer=gd,hybrid",
        "--out",
        "s=[1], é",
        "seed=0,1",
    )
    assert status == 0
    runs = sorted(path.parent for path in Path("s=[1], é").glob("*/metrics.json"))
    assert [run.name for run in runs[1:3]] == ["1_optimizer=gd_seed=1", "2_optimizer=hybrid_seed=0"]
    tags = set(events(runs[3]).Tags()["tensors"])
    assert tags >= {
        "objective/mean",
        "objective_per_class/007",
        "error/train",
        "error/val",
        "sigma",
        "soft_target/high",
    }
    assert tags >= {
        "selected_share",
        "confusion",
        "mistakes",
        "final/test_error",
        "_hparams_/session_start_info",
    }

    header, _, *rows = softmmp("compare", "s=[1], é")[1].splitlines()[:4]
    errors = [
        100 * json.loads((run / "metrics.json").read_text())["test_error"] for run in runs[:2]
    ]
    assert header.split()[:2] == ["optimizer", "runs"]
    assert [row.split()[:2] for row in rows] == [["gd", "2"], ["hybrid", "2"]]
    assert f"{sum(errors) / 2:.2f} ± {abs(errors[0] - errors[1]) / 2**0.5:.2f}" in rows[0]


def test_an_ecoc_run_has_its_own_curves_and_pictures(softmmp, table):
    status, output, _ = softmmp("train", "--data", table, "model=ecoc", *QUICK)
    (run,) = Path("runs").iterdir()
    assert status == 0
    assert str(run) in output
    pictures = {"code", "code_distances", "bit_error_correlations"}
    assert {path.stem for path in (run / "figures").iterdir()} > pictures
    assert set(events(run).Tags()["tensors"]) > pictures | {
        "code/E",
        "code/R",
        "code/flips",
        "code/least_distance",
    }
    assert yaml.safe_load((run / "config.yaml").read_text())["optimizer"] == {
        "name": "adam",
        "lr": load(run).make_optimizer().lr,
    }


@pytest.mark.parametrize(
    "overrides",
    [
        ["experiment=paper_softmmp", "max_iter=60"],
        ["experiment=paper_softmmp", "optimizer=gd", "max_iter=9"],
        ["experiment=paper_ecoc", "model.n_bits=3", "max_iter=2"],
    ],
)
def test_the_papers_settings_end_finite(overrides, softmmp, table):
    assert softmmp("train", "--data", table, "--out", "run", *overrides)[0] == 0
    metrics = json.loads(Path("run/metrics.json").read_text(), parse_constant=pytest.fail)
    assert metrics["val_error"] is None
    assert metrics["test_samples"] == 60


@pytest.mark.parametrize(("sigma", "warned"), [(0.01, False), (30, True)])
@pytest.mark.usefixtures("no_pictures")
def test_a_run_that_ruins_its_start_says_so(sigma, warned, softmmp, table):
    settings = "optimizer=cmaes", f"optimizer.sigma={sigma}", "model.keep=last"
    _, _, errors = softmmp("train", "--data", table, "--out", "run", *QUICK, *settings)
    assert ("steps may be too large" in errors) == warned


@pytest.mark.usefixtures("no_pictures")
def test_python_and_the_command_line_train_the_same_model(softmmp, blobs):
    x, y = blobs
    np.savez("d.npz", x=x, y=y)
    softmmp(
        "train", "--data", "d.npz", "--out", "run", "data.test_fraction=0", "max_iter=3", "seed=5"
    )
    assert np.array_equal(
        load("run").predict_proba(x),
        CLASSIFIERS["softmmp"](max_iter=3, random_state=5).fit(x, y).predict_proba(x),
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["optimizer=cma"], "hybrid"),
        (["optimiser=gd"], "no setting 'optimiser'"),
        (["optimizer=gd", "optimizer.sigma=1"], "no setting 'optimizer.sigma'"),
        (["+model.colour=red"], "colour"),
        (["optimizer=gd,adam"], "add -m"),
        (["max_iter=many"], "max_iter must be"),
        (["table.csv"], "NAME=VALUE"),
        (["device=cuda:63"], "GPUs"),
        (["model.compile=yes"], "compile must be"),
        (["data=mnist", "data.root=no,where=${x}", "data.download=false"], "no,where=${x}"),
        (["--data", "absent.csv"], "absent.csv"),
        (["--label", "kind"], "go with --data"),
        (["--resume", "."], "not a run folder"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(arguments, message, softmmp):
    status, output, errors = softmmp("train", *arguments)
    assert (status, output, errors.count("\n")) == (1, "", 1)
    assert message in errors
    assert not list(Path().rglob("*.*"))


@pytest.mark.usefixtures("no_pictures")
def test_a_sweep_jobs_error_reaches_its_log(softmmp, table):
    assert softmmp("train", "--data", table, "--out", "sweep", "-m", "max_iter=-1,0")[0] == 1
    assert "max_iter must be" in Path("sweep/0_max_iter=-1/train.log").read_text()
    assert Path("sweep/1_max_iter=0/metrics.json").exists()


def test_no_run_is_overwritten(softmmp, table, monkeypatch):
    status, _, errors = softmmp("train", "--out", ".")
    assert status == 1
    assert "not empty" in errors
    assert table.exists()
    monkeypatch.setattr(time, "strftime", lambda style: "noon")
    assert len({folders.claim(None, "run") for _ in range(3)}) == 3


def run_in_child(command, anew):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    with Path("errors.txt").open("w") as sys.stderr:
        if anew:
            os.dup2(sys.stderr.fileno(), 2)
            os.execv(sys.executable, [sys.executable, "-m", "softmmp_torch", *command])
        status = main(command)
    os._exit(status)


@pytest.mark.usefixtures("no_pictures")
def test_a_run_that_is_killed_again_and_again_ends_as_an_unbroken_one(softmmp, table):
    arguments = (
        "--data",
        str(table),
        "max_iter=150",
        "model.map=plain",
        "model.validation_fraction=0.5",
        "model.check_every=1",
        "model.n_components=2",
        "model.keep=last",
        "checkpoint_seconds=0.2",
    )
    softmmp("train", *arguments, "--out", "whole")
    log, command = Path("broken/train.log"), ["train", *arguments, "--out", "broken"]
    for stop, iteration in (signal.SIGINT, 15), (signal.SIGTERM, 40), (signal.SIGKILL, 70):
        # A fork spares seconds of imports. But one part of the run must come from a process of its
        # own.
        process = ForkProcess(target=run_in_child, args=(command, stop == signal.SIGTERM))
        process.start()
        while process.is_alive() and not (
            log.exists() and f"Iteration {iteration}:" in log.read_text()
        ):
            time.sleep(0.005)
        os.kill(process.pid, signal.SIGSTOP)
        assert "still going" in softmmp("train", "--resume", "broken")[2]
        os.kill(process.pid, signal.SIGCONT)
        os.kill(process.pid, stop)
        process.join()
        errors = Path("errors.txt").read_text()
        assert process.exitcode == (-stop if stop == signal.SIGKILL else 128 + stop)
        assert stop == signal.SIGKILL or errors.endswith("softmmp train --resume broken\n")
        command = ["train", "--resume", "broken"]

    original = table.read_bytes()
    table.write_bytes(original + b"1,2,3,4,NA\n")
    assert "data changed" in softmmp(*command)[2]
    table.write_bytes(original)
    assert softmmp(*command)[0] == 0
    assert (
        Path("broken/model.safetensors").read_bytes()
        == Path("whole/model.safetensors").read_bytes()
    )
    assert [event.step for event in events("broken").Tensors("objective/mean")] == list(range(151))
    assert "already finished" in softmmp(*command)[1]


@pytest.mark.usefixtures("no_pictures")
def test_a_run_without_a_checkpoint_starts_over(softmmp, table):
    softmmp("train", "--data", table, *QUICK, "--out", "run")
    Path("fresh").mkdir()
    Path("run/config.yaml").rename("fresh/config.yaml")
    assert softmmp("train", "--resume", "fresh")[0] == 0
    assert (
        Path("fresh/model.safetensors").read_bytes() == Path("run/model.safetensors").read_bytes()
    )


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "softmmp_torch", "train", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--resume" in result.stdout
    assert " torch" not in result.stderr


@pytest.mark.usefixtures("no_pictures")
def test_an_idx_run_finds_its_label_file_from_another_folder(softmmp, blobs, monkeypatch):
    x, y = blobs
    Path("x.idx").write_bytes(
        struct.pack(">4B2I", 0, 0, 13, 2, *x.shape) + x.astype(">f4").tobytes()
    )
    Path("y.idx").write_bytes(struct.pack(">4BI", 0, 0, 8, 1, len(y)) + y.astype("u1").tobytes())
    softmmp("train", "--data", "x.idx", "--label", "y.idx", "--out", "run", "max_iter=0")
    monkeypatch.chdir("run")
    Path("metrics.json").unlink()
    assert softmmp("train", "--resume", ".")[0] == 0


@pytest.mark.usefixtures("no_pictures")
def test_a_feature_is_not_taken_for_the_label(softmmp):
    Path("first.csv").write_text("grape,acid\n" + "".join(f"{i % 2},{i}.5\n" for i in range(30)))
    assert "30 values in 30 rows" in softmmp("train", "--data", "first.csv")[2]
    assert softmmp("train", "--data", "first.csv", "--label", "grape", "max_iter=0")[0] == 0


def test_a_resume_within_the_second_keeps_its_curve():
    for steps in range(5), range(3, 8):
        TensorBoardLogger(Path("run"), steps[0]).log_curves({"curve": list(steps)}, steps[0])
    assert [event.step for event in events("run").Tensors("curve")] == list(range(8))


@pytest.mark.parametrize(
    ("step", "kept"),
    [
        ("builtins.print", "metrics.json"),
        ("softmmp_torch.storage.checkpoint.write_archive", "config.yaml"),
        ("softmmp_torch.runs.training.run_metrics", "model.safetensors"),
    ],
)
def test_no_failure_removes_work(step, kept, table, monkeypatch):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(step, full)
        files = {"path": str(table), "test_path": None, "label": None, "ignore": []}
        launch(Request(list(QUICK), files), Path("run"), multirun=False)
    assert Path("run", kept).exists()
    assert main(["train", "--resume", "run"]) == 0
    assert load("run").n_iter_ == 4


@pytest.mark.usefixtures("no_pictures")
def test_a_run_that_was_killed_before_its_config_can_be_given_again(softmmp, table):
    Path("run").mkdir()
    for name in "train.log", ".lock", ".0a1b.partial":
        Path("run", name).touch()
    assert "same command again" in softmmp("train", "--resume", "run")[2]
    assert softmmp("train", "--data", table, *QUICK, "--out", "run")[0] == 0


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_gets_one_line(softmmp, table, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("run").mkdir()
    Path("run/.lock").touch()
    Path("run/train.log").symlink_to("/dev/full")
    monkeypatch.setattr("os.fsync", full)
    status, _, errors = softmmp("train", "--data", table, "--out", "run")
    assert (status, errors) == (1, "softmmp: error: run/config.yaml: No space left on device.\n")


def test_another_programs_log_is_left_alone(softmmp, table):
    Path("mine").mkdir()
    Path("mine/train.log").write_text("epoch 1")
    assert "not empty" in softmmp("train", "--data", table, "--label", "no", "--out", "mine")[2]
    assert Path("mine/train.log").read_text() == "epoch 1"


@pytest.mark.usefixtures("no_pictures")
def test_a_resume_refuses_another_test_fraction(softmmp, table, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("softmmp_torch.runs.training.run_metrics", lambda *_: int("stop"))
        softmmp("train", "--data", table, *QUICK, "--out", "run")
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("test_fraction: 0.2", "test_fraction: 0.5"))
    assert "data.test_fraction was 0.2" in softmmp("train", "--resume", "run")[2]
