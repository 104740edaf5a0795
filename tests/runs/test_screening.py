"""The screening job on the command line, from the file to the warning."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from softmmp_torch import load

TRAIN = (
    "train",
    "--data",
    "scans.csv",
    "--label",
    "finding",
    "--ignore",
    "id",
    "max_iter=0",
    "model.map=plain",
)
pytestmark = pytest.mark.usefixtures("no_pictures")


def scans(name, seed=0, shift=0):
    rng = np.random.default_rng(seed)
    sick = rng.random(1500) < 0.1
    table = pd.DataFrame(
        rng.normal(size=(1500, 2)) + 1.5 * sick[:, None] + [0, shift], columns=["a", "b"]
    )
    table = table.assign(
        id=[f"{i:05}" for i in range(1500)], finding=np.where(sick, "sick", "well")
    )
    table.to_csv(name, index=False)
    return table


def test_from_the_file_to_the_warning(softmmp):
    table = scans("scans.csv")
    _, output, errors = softmmp(*TRAIN, "--out", "run", "--max-error", "0.05")
    assert "accepted and wrong" in output
    assert "of 'sick' were accepted under a wrong label" in errors
    held_out = pd.read_csv("run/held_out.csv")
    assert held_out["probability"].is_monotonic_increasing
    assert (
        held_out["label"].tolist()
        == table["finding"][held_out["input"].str.extract(r"(\d+)$")[0].astype(int) - 2].tolist()
    )

    later = scans("later.csv", seed=1)
    _, output, errors = softmmp(
        "predict", "run", "later.csv", "--max-miss", "sick=0.1", "--keep", "ID"
    )
    got = pd.read_csv(io.StringIO(output), dtype=str, keep_default_na=False)
    assert "unlike" not in errors
    assert got["ID"].tolist() == later["id"].tolist()
    assert ((got["label"] != "") == got["candidates"].isin(["sick", "well"])).all()
    report = json.loads(
        softmmp("evaluate", "run", "--data", "later.csv", "--max-miss", "sick=0.1", "--json")[1]
    )
    sick = report["accepted"]["per_class"][0]
    assert sick["missed"] == pytest.approx(
        1 - got["candidates"][later["finding"] == "sick"].str.contains("sick").mean()
    )
    assert sick["right"] + sick["wrong"] + sick["rejected"] == pytest.approx(1)

    scans("moved.csv", seed=2, shift=1)
    assert "moved most are 'b'" in softmmp("predict", "run", "moved.csv")[2]
    assert (
        "would overwrite"
        in softmmp("calibrate", "run", "--data", "moved.csv", "--out", "run/model.safetensors")[2]
    )
    assert softmmp("calibrate", "run", "--data", "moved.csv", "--out", "fresh")[0] == 0
    assert "unlike" not in softmmp("predict", "fresh", "moved.csv")[2]


def test_the_summary_evaluate_and_compare_use_the_measure(softmmp):
    table = scans("scans.csv")
    Path("costs.csv").write_text("true \\ predicted,sick,well\nsick,0,5\nwell,1,0\n")
    assert "cost: validation" in softmmp(*TRAIN, "--costs", "costs.csv", "--out", "runs/a")[1]
    softmmp(*TRAIN, "model.metric=f1_macro", "--out", "runs/b")
    metrics = json.loads(Path("runs/b/metrics.json").read_text())
    assert metrics["val_loss"] == pytest.approx(1 - metrics["val_f1_macro"])
    assert {"cost", "f1_macro"} < set(softmmp("compare", "runs")[1].splitlines()[0].split())
    wrong = load("runs/a").predict(table) != table["finding"]
    report = json.loads(softmmp("evaluate", "runs/a", "--data", "scans.csv", "--json")[1])
    assert report["measures"]["cost"] == pytest.approx(
        (wrong * np.where(table["finding"] == "sick", 5, 1)).mean()
    )


@pytest.mark.parametrize("grouped", [False, True])
def test_one_common_row_or_large_group_is_not_the_whole_test_split(grouped, softmmp):
    table = scans("scans.csv")
    if grouped:
        table["id"] = np.where(table.index < 600, 0, table.index // 5)
    else:
        table.loc[:599, ["a", "b", "finding"]] = 0.0, 0.0, "well"
    table.to_csv("scans.csv", index=False)
    _, _, errors = softmmp(
        *TRAIN[:5], "--groups" if grouped else "--ignore", *TRAIN[6:], "--out", "run"
    )
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert metrics["test_samples"] == pytest.approx(300, abs=10)
    assert "near-duplicate" not in errors
    assert "unlike" not in errors
