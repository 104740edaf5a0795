import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from softmmp_torch import load
from softmmp_torch.reports import figures

QUICK = "max_iter=2", "model.map=plain", "model.validation_fraction=0.5"
pytestmark = pytest.mark.usefixtures("no_pictures")
OF_CODE = figures.of_code


def test_the_readmes_first_run_lowers_the_validation_error_and_says_by_how_much(softmmp):
    (arguments,) = re.findall(
        r"^ARGS \?= (.*)", (Path(__file__).parents[2] / "Makefile").read_text(), re.M
    )
    summary = softmmp("train", *arguments.split(), "--out", "run")[1]
    start, end = map(
        float,
        re.search(r"hybrid took the validation error from (\S+)% to (\S+)%", summary).groups(),
    )
    assert end < start == pytest.approx(100 * load("run").history_[0]["error/val"], abs=0.005)


def test_a_sweep_counts_its_runs_says_things_once_and_ends_with_a_table(softmmp, table):
    _, output, errors = softmmp(
        "train", "--data", table, *QUICK, "-m", "optimizer=gd,adam", "--out", "sweep"
    )
    assert re.findall(r"^(\d of 2): optimizer=(\w+)", output, re.M) == [
        ("1 of 2", "gd"),
        ("2 of 2", "adam"),
    ]
    assert re.search(r"^optimizer +runs", output, re.M)
    assert errors.count("The label is column") == 1
    assert "The label is column" in Path("sweep/1_optimizer=adam/train.log").read_text()


def test_the_flips_are_counted_and_marked(softmmp):
    x = np.random.default_rng(0).normal(size=(400, 6)) + 3 * np.eye(6)[np.arange(400) % 6]
    np.savez("six.npz", x=x, y=np.arange(400) % 6)
    settings = (
        "model=ecoc",
        "model.start_code=one_per_class",
        "model.keep=last",
        "model.regularization=5",
    )
    summary = softmmp(
        "train", "--data", "six.npz", *QUICK, *settings, "max_iter=6", "--out", "run"
    )[1]
    model, first = load("run"), 2 * np.eye(6) - 1
    flips, least = (
        (model.code_ != first).sum(),
        (6 - model.code_ @ model.code_.T)[np.triu_indices(6, 1)].min() // 2,
    )
    assert flips > 0
    assert f"{flips} flipped; least distance 2 before, {least} after" in summary
    assert json.loads(Path("run/metrics.json").read_text())["code"]["flips"] == flips
    model.first_code_, matrices = (
        first,
        dict.fromkeys(["code_distances", "bit_error_correlations"], torch.eye(6)),
    )
    marks = (
        OF_CODE(matrices | {"code": torch.tensor(model.code_)}, model)["code"]
        .axes[0]
        .collections[0]
    )
    assert marks.get_offsets()[:, ::-1].tolist() == np.argwhere(model.code_ != first).tolist()


def test_mistakes_show_the_text_and_the_values_that_mattered(softmmp):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(300, 7)).round(3), columns=[*"abcdef", "confidence"])
    y = (table["confidence"] + rng.normal(0, 0.7, 300) > 0).to_numpy()
    words = np.where(y ^ (rng.random(300) < 0.2), "good fine nice", "bad poor weak")
    table.assign(note="=so " + words, label=y).to_csv("notes.csv", index=False)
    softmmp("train", "--data", "notes.csv", "--text", "note", *QUICK, "--out", "run")
    mistakes = pd.read_csv("run/mistakes.csv")
    rows = mistakes["input"].str.rpartition(":")[2].astype(int) - 2
    assert (len(mistakes) > 0, mistakes.shape[1]) == (True, 4 + 5)
    assert mistakes["input_confidence"].tolist() == table["confidence"][rows].tolist()
    assert mistakes["note"].tolist() == [f"'=so {each}" for each in words[rows]]
