"""Tables as people have them, from the file to the prediction."""

import io
import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from softmmp_torch import load
from softmmp_torch.runs import monitor

TABLES = Path(__file__).parents[3] / "shared" / "data" / "tables"
STORED = Path(__file__).parents[1] / "stored"
QUICK = "max_iter=0", "model.validation_fraction=0.5", "--out", "run"


def interrupted(function):
    def call(*arguments):
        function(*arguments)
        raise KeyboardInterrupt

    return call


def predictions(softmmp, *arguments):
    status, output, errors = softmmp("predict", "run", *arguments)
    return status, pd.read_csv(io.StringIO(output), dtype=str, keep_default_na=False), errors


@pytest.fixture
def frame(blobs):
    x, y = blobs
    colour = np.array(["red", "blue", None])[np.arange(300) % 7 % 3]
    return pd.DataFrame(x.round(3), columns=list("abcd")).assign(
        Id=range(300), colour=colour, kind=y
    )


@pytest.mark.skipif(not TABLES.is_dir(), reason="the tables are not beside the project")
@pytest.mark.parametrize(
    ("name", "label"),
    [("titanic.csv", "survived"), ("german.csv", "20"), ("horse-colic.csv", "27")],
)
@pytest.mark.usefixtures("no_pictures")
def test_a_real_file_and_its_frame_get_the_same_labels(name, label, softmmp):
    status, _, errors = softmmp("train", "--data", TABLES / name, "--label", label, *QUICK)
    assert status == 0
    assert ("given away" in errors) == (name == "titanic.csv")
    frame = pd.read_csv(TABLES / name, header=None if label.isdigit() else 0)
    labels = load("run").predict(frame)
    assert predictions(softmmp, TABLES / name)[1]["label"].tolist() == labels.astype(str).tolist()
    assert (labels == frame[int(label) if label.isdigit() else label]).mean() > 0.7


@pytest.mark.usefixtures("no_pictures")
def test_the_run_tells_what_it_made_of_the_columns_and_can_be_overruled(frame, softmmp):
    frame.assign(zip=[10115, 20095] * 150).to_csv("t.csv", index=False)
    errors = softmmp("train", "--data", "t.csv", "--label", "kind", "--categorical", "7", *QUICK)[2]
    assert "Categories: 'colour', 'zip'" in errors
    assert (
        errors.count("Left out (IDs, by its name; --numeric brings it back): 'Id'")
        == errors.count("'Id'")
        == 1
    )
    shutil.rmtree("run")
    assert (
        "'d', 'Id'"
        in softmmp("train", "--data", "t.csv", "--label", "kind", "--numeric", "id", *QUICK)[2]
    )


@pytest.mark.parametrize("total", ["{sums},,,", "{sums},Total,,"])
@pytest.mark.usefixtures("no_pictures")
def test_a_bad_row_costs_that_row_and_totals_get_no_label(total, frame, softmmp):
    frame.to_csv("t.csv", index=False)
    softmmp("train", "--data", "t.csv", "--label", "kind", *QUICK)
    header, *rows = Path("t.csv").read_text().splitlines()[:9]
    sums = ",".join(map(str, frame[list("abcd")][:8].sum()))
    Path("sums.csv").write_text("\n".join([header.upper(), *rows, total.format(sums=sums)]))
    status, got, errors = predictions(softmmp, "sums.csv")
    assert (status, len(got), "row 10 seems to hold totals" in errors) == (0, 8, True)

    rows[1], rows[3], rows[5] = "oops" + rows[1], rows[3] + ",1,2", '"' + rows[5]
    Path("bad.csv").write_text("\n".join([header, *rows]))
    status, rest, errors = predictions(softmmp, "bad.csv")
    assert (status, rest["confidence"].astype(float).tolist()) == (
        1,
        pytest.approx(got["confidence"].astype(float).drop([1, 3, 5]).tolist()),
    )
    assert all(f"bad.csv, row {number}" in errors for number in (3, 5, 7))


@pytest.mark.usefixtures("no_pictures")
def test_test_labels_with_a_full_stop_are_matched_with_a_warning(frame, softmmp):
    frame = frame.assign(kind=np.array(["low", "mid", "high"])[frame["kind"]])
    frame[:200].to_csv("a.csv", index=False)
    frame.assign(kind=frame["kind"] + ".")[200:].to_csv("b.csv", index=False)
    assert (
        "'low.' as 'low'"
        in softmmp("train", "--data", "a.csv", "--test-data", "b.csv", "--label", "kind", *QUICK)[2]
    )
    assert json.loads(Path("run/metrics.json").read_text())["test_error"] < 0.2


@pytest.mark.parametrize("flags", [(), ("--groups", "writer")])
@pytest.mark.usefixtures("no_pictures")
def test_duplicates_and_groups_stay_on_one_side_of_the_test_split(flags, softmmp):
    rng = np.random.default_rng(0)
    x = np.tile(rng.normal(size=(100, 8)), (3, 1)) + 1e-3 * rng.normal(size=(300, 8)) * bool(flags)
    frame = pd.DataFrame(x).add_prefix("c").assign(Id=range(300), label=np.arange(300) % 2)
    frame.assign(**{"writer": np.arange(300) % 100} if flags else {}).to_csv("t.csv", index=False)
    errors = softmmp("train", "--data", "t.csv", *flags, *QUICK, "model.n_components=40")[2]
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert ("200 samples are duplicates" in errors) != bool(flags)
    assert min(metrics["val_error"], metrics["test_error"]) > 0.25


def test_rejections_come_with_a_reason_and_evaluate_counts_them(frame, softmmp):
    frame.to_csv("t.csv", index=False)
    softmmp("train", "--data", "t.csv", "--label", "kind", *QUICK)
    frame.loc[0, "b"], frame.loc[1, "colour"] = 500, "mauve"
    frame.to_csv("new.csv", index=False)
    _, got, errors = predictions(softmmp, "new.csv", "--max-error", "0.02", "--top-k", "1")
    assert got.iloc[:2, -1].tolist() == ["unfamiliar: b", "unfamiliar: colour"]
    assert "ambiguous" in got["reason"].tolist()
    assert ((got["reason"] == "") == (got["label"] != "")).all()
    assert "expect to accept" in errors
    report = json.loads(
        softmmp("evaluate", "run", "--data", "new.csv", "--max-error", "0.02", "--json")[1]
    )
    assert report["accepted"]["share"] == (got["label"] != "").mean()
    assert report["accepted"]["error"] < report["error"]
    assert (
        "would take"
        in softmmp("predict", "run", "new.csv", "--max-error", "0.001", "--certainty", "0.95")[2]
    )


@pytest.mark.parametrize(
    ("run", "train_error"),
    [
        ("v1-softmmp", 0.025),
        ("v1-ecoc", 0.125),
        ("v2-softmmp", 0.141),
        ("v2-ecoc", 0.181),
        ("v3-softmmp", 0),
        ("v3-ecoc", 0.153),
        ("v3-network", 0),
        ("v3-stream", 0),
        ("v4-softmmp", 0.219),
        ("v4-ecoc", 0),
        ("v4-small", 0.289),
        ("v4-teacher", 0.203),
        ("v4-stream", 0),
        ("v5-softmmp", 0.203),
        ("v5-ecoc", 0),
        ("v5-series", 0.172),
        ("v5-small", 0.188),
        ("v5-teacher", 0.164),
        ("v5-stream", 0),
    ],
)
@pytest.mark.usefixtures("no_pictures")
def test_a_run_of_an_earlier_release_resumes(run, train_error, blobs, digits, softmmp, monkeypatch):
    """The errors are those with which that release finished these runs."""
    config, tables = (STORED / f"{run}-run/config.yaml").read_text(), STORED / "tables.py"
    for name in "orders", "ledger", "points", "members", "transfers", "readings":
        if f"{name}.csv" in config:
            runpy.run_path(str(tables))[name]().to_csv(f"{name}.csv", index=False)
    rows = (
        ",".join([str(i), *(f"{v:.4f}" for v in blobs[0][i]), ["1", "2", "10"][blobs[1][i]]])
        for i in range(300)
    )
    Path("table.csv").write_text("\n".join(["id,a,b,c,d,kind", *rows]) + "\n")
    np.savez("digits.npz", x=digits[0][:90], y=digits[1][:90] % 3)
    shutil.copytree(STORED / f"{run}-run", "run")
    # It must also resume from the checkpoint that it writes itself.
    with monkeypatch.context() as patch:
        patch.setattr(monitor, "write_checkpoint", interrupted(monitor.write_checkpoint))
        assert softmmp("train", "--resume", "run")[0] == 130
    status, _, errors = softmmp("train", "--resume", "run")
    place = "the network map at step" if run.endswith(("network", "stream")) else "at iteration 2"
    assert (status, f"Resuming {place}" in errors) == (0, True), errors
    assert load("run").history_[-1]["error/train"] == pytest.approx(train_error, abs=0.03)


@pytest.mark.usefixtures("no_pictures")
def test_a_run_that_only_guesses_says_so_and_an_empty_table_gets_an_empty_answer(frame, softmmp):
    frame.assign(kind=np.random.default_rng(0).integers(3, size=300)).to_csv("t.csv", index=False)
    assert "commonest class" in softmmp("train", "--data", "t.csv", "--label", "kind", *QUICK)[2]
    frame[:0].to_csv("none.csv", index=False)
    assert softmmp("predict", "run", "none.csv")[:2] == (0, "input,label,confidence\n")
    frame[:3].assign(colour="mauve").to_csv("new.csv", index=False)
    assert "never saw: 3 in 'colour'" in softmmp("predict", "run", "new.csv")[2]
