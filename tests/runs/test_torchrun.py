"""Real processes under torchrun, talking over loopback."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from datetime import timedelta
from multiprocessing.context import ForkProcess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.distributed import run as torchrun

from softmmp_torch import SoftMMPClassifier, load

LOOPBACK = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
TWO_RANKS = "--nproc-per-node=2", *LOOPBACK
pytestmark = pytest.mark.usefixtures("no_pictures")
linux_only = pytest.mark.skipif(
    sys.platform != "linux", reason="forks, and finds the ranks through /proc"
)


def forked_torchrun(options, *arguments):
    """torchrun's own agent, whose ranks are forks too. Each of the three would spend seconds on
    imports."""

    def run():
        with Path("errors.txt").open("a", buffering=1) as sys.stderr:
            script = "--start-method=fork", "--run-path", "main.py"
            torchrun.main([*options, *script, "train", *map(str, arguments)])

    Path("main.py").write_text(
        "import sys, softmmp_torch.cli as cli\nif cli.main(sys.argv[1:]): sys.exit(1)"
    )
    (process := ForkProcess(target=run)).start()
    return process


def wait_for(line, log, process):
    while process.is_alive() and not (log.exists() and line in log.read_text()):
        time.sleep(0.005)


def last_rank(launcher):
    tasks = Path(f"/proc/{launcher.pid}/task").iterdir()
    return max(int(pid) for task in tasks for pid in (task / "children").read_text().split())


def exit_code(process):
    process.join(100)
    return process.exitcode


def assert_same_model(x):
    together, alone = load("together"), load("alone")
    assert together.structure_ == alone.structure_
    np.testing.assert_allclose(together.confidence(x), alone.confidence(x), atol=1e-3)
    objectives = ([row["objective/mean"] for row in model.history_] for model in (together, alone))
    np.testing.assert_allclose(*objectives, rtol=1e-3)


def test_two_processes_give_the_mixtures_of_one(softmmp, table, blobs):
    arguments = (
        "--data",
        table,
        "device=cpu",
        "max_iter=2",  # Each L-BFGS step magnifies the rounding of the ranks' sums.
        "model.check_every=1",
        "model.keep=last",
    )
    softmmp("train", *arguments, "--out", "alone")
    command = (
        sys.executable,
        "-m",
        "torch.distributed.run",
        *TWO_RANKS,
        "-m",
        "softmmp_torch",
        "train",
    )
    ended = subprocess.run(
        [*command, *arguments, "--out", "together"], capture_output=True, text=True
    )
    assert (ended.returncode, "Warning" in ended.stderr) == (0, False), ended.stderr
    assert_same_model(blobs[0])
    assert ended.stdout.count("Run folder") == 1
    assert len(list(Path("together").glob("events.*"))) == 1
    assert sorted(path.name for path in Path().iterdir()) == ["alone", "table.csv", "together"]


@linux_only
def test_a_killed_rank_ends_the_job_which_resumes_to_the_code_of_one_process(softmmp, table, blobs):
    # The last batch of each epoch has one sample, so one rank gets none.
    settings = (
        "model=ecoc",
        "model.hidden=4",
        "model.batch_size=32",
        "model.epoch_size=97",
        "optimizer=gd",
    )
    arguments = (
        "--data",
        table,
        *settings,
        "device=cpu",
        "max_iter=24",
        "model.map=plain",
        "model.validation_fraction=0.5",
        "optimizer.lr=0.02",
        "model.keep=last",
        "checkpoint_seconds=0",
    )
    softmmp("train", *arguments, "--out", "alone")
    process, log = (
        forked_torchrun(TWO_RANKS, *arguments, "--out", "together"),
        Path("together/train.log"),
    )
    wait_for("Iteration 5:", log, process)
    os.kill(last_rank(process), signal.SIGKILL)
    assert exit_code(process) == 1
    assert "softmmp train --resume together" in Path("errors.txt").read_text()
    assert not Path("together/metrics.json").exists()

    assert exit_code(forked_torchrun(TWO_RANKS, "--resume", "together")) == 0
    assert "Resuming at iteration" in log.read_text()
    assert_same_model(blobs[0])
    assert np.array_equal(load("together").code_, load("alone").code_)


@linux_only
def test_two_nodes_read_their_own_shards_and_one_process_resumes_their_run(softmmp, shards):
    table = shards("parquet")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    node = "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    settings = (
        "data.max_rows=1000",
        "data.root=scratch",
        "max_iter=0",
        "model.map=network",
        "checkpoint_seconds=0",
    )
    train, log = (
        ("--data", "shards", "--out", "run", "device=cpu", *settings),
        Path("run/train.log"),
    )
    agents = [forked_torchrun([*node, f"--node-rank={rank}"], *train) for rank in (0, 1)]
    wait_for("Map step 50:", log, agents[0])
    os.kill(last_rank(agents[1]), signal.SIGKILL)
    assert list(map(exit_code, agents)) == [1, 1]
    assert "Resuming the network map" in softmmp("train", "--resume", "run")[2]
    assert len(set(re.findall(r"map trains on ([\d,]+) rows", log.read_text()))) == 1
    assert load("run").score(table, table["label"]) > 0.9


def fit_on_rank_zero_alone(rank, x, y):
    store = f"file://{Path('store').absolute()}"
    torch.distributed.init_process_group(
        "gloo", store, timedelta(seconds=20), world_size=2, rank=rank
    )
    if rank == 0:
        SoftMMPClassifier(map="network", max_iter=0, validation_fraction=0).fit(x, y).save("model")
    torch.distributed.barrier()


def test_a_fit_leaves_the_users_own_process_group_alone(blobs):
    torch.multiprocessing.start_processes(fit_on_rank_zero_alone, blobs, 2, start_method="fork")
    assert load("model").score(*blobs) > 0.8
