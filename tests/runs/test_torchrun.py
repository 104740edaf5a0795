"""Real processes under torchrun, talking over loopback."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch

from softmmp_torch import SoftMMPClassifier, load

TORCHRUN = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"
LOOPBACK = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"


def start(*arguments):
    command = [*TORCHRUN, *LOOPBACK, "-m", "softmmp_torch", "train", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(*arguments):
    output, errors = (process := start(*arguments)).communicate(timeout=200)
    assert (process.returncode, "Warning" in errors) == (0, False), errors
    return output


def assert_same_model(x):
    together, alone = load("together"), load("alone")
    assert together.structure_ == alone.structure_
    np.testing.assert_allclose(together.confidence(x), alone.confidence(x), atol=1e-3)
    objectives = ([row["objective/mean"] for row in model.history_] for model in (together, alone))
    np.testing.assert_allclose(*objectives, rtol=1e-3)


def test_two_processes_give_the_mixtures_of_one(softmmp, table, blobs):
    arguments = "--data", table, "device=cpu", "max_iter=6", "model.check_every=3", "model.keep=last"
    softmmp("train", *arguments, "--out", "alone")
    output = finish(*arguments, "--out", "together")
    assert_same_model(blobs[0])
    assert output.count("Run folder") == 1
    assert len(list(Path("together").glob("events.*"))) == 1
    assert sorted(path.name for path in Path().iterdir()) == ["alone", "table.csv", "together"]


@pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks through /proc")
def test_a_killed_rank_ends_the_job_which_resumes_to_the_code_of_one_process(softmmp, table, blobs):
    # The last batch of each epoch has one sample, so one rank gets none.
    settings = "model=ecoc", "model.hidden=4", "model.batch_size=32", "model.epoch_size=97", "optimizer=gd"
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
    process, log = start(*arguments, "--out", "together"), Path("together/train.log")
    while process.poll() is None and not (log.exists() and "Iteration 5:" in log.read_text()):
        time.sleep(0.005)
    os.kill(rank_one(process.pid), signal.SIGKILL)
    errors = process.communicate(timeout=60)[1]
    assert process.returncode != 0
    assert "softmmp train --resume together" in errors
    assert not Path("together/metrics.json").exists()

    finish("--resume", "together")
    assert "Resuming at iteration" in log.read_text()
    assert_same_model(blobs[0])
    assert np.array_equal(load("together").code_, load("alone").code_)


def rank_one(launcher):
    children = (
        int(pid)
        for task in Path(f"/proc/{launcher}/task").iterdir()
        for pid in (task / "children").read_text().split()
    )
    return next(pid for pid in children if b"\0RANK=1\0" in Path(f"/proc/{pid}/environ").read_bytes())


def test_two_nodes_read_their_own_shards_and_one_process_resumes_their_run(softmmp, shards):
    table = shards("parquet")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    node = *TORCHRUN[:3], "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    settings = (
        "data.max_rows=1000",
        "data.root=scratch",
        "max_iter=0",
        "model.map=network",
        "checkpoint_seconds=0",
    )
    train = "-m", "softmmp_torch", "train", "--data", "shards", "--out", "run", "device=cpu", *settings
    agents = [
        subprocess.Popen([*node, f"--node-rank={rank}", *train], stderr=subprocess.DEVNULL) for rank in (0, 1)
    ]
    log = Path("run/train.log")
    while agents[0].poll() is None and not (log.exists() and "Map step 100:" in log.read_text()):
        time.sleep(0.005)
    os.kill(rank_one(agents[1].pid), signal.SIGKILL)
    assert [agent.wait(60) for agent in agents] == [1, 1]
    assert "Resuming the network map" in softmmp("train", "--resume", "run")[2]
    assert len(set(re.findall(r"map trains on ([\d,]+) rows", log.read_text()))) == 1
    assert load("run").score(table, table["label"]) > 0.9


def fit_on_rank_zero_alone(rank, x, y):
    store = f"file://{Path('store').absolute()}"
    torch.distributed.init_process_group("gloo", store, timedelta(seconds=20), world_size=2, rank=rank)
    if rank == 0:
        SoftMMPClassifier(map="network", max_iter=0, validation_fraction=0).fit(x, y).save("model")
    torch.distributed.barrier()


def test_a_fit_leaves_the_users_own_process_group_alone(blobs):
    torch.multiprocessing.start_processes(fit_on_rank_zero_alone, blobs, 2, start_method="fork")
    assert load("model").score(*blobs) > 0.8
