"""The files of laboratories, of SAS, Stata and R, and of surveys."""

import csv
import io
import json
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from softmmp_torch import SoftMMPClassifier, TableEncoder, load
from softmmp_torch.checks import DataWarning
from softmmp_torch.readers.dialects import has_row_names
from softmmp_torch.readers.reading import read_blocks, read_labelled
from softmmp_torch.readers.samples import Query

FRAME = pd.DataFrame({"a": np.arange(30) / 4, "b": np.arange(30) % 7, "kind": ["x", "y", "z"] * 10})
QUICK = "model.map=plain", "max_iter=1", "model.n_components=1"
SETTINGS = {"max_iter": 0, "map": "plain", "validation_fraction": 0.5, "random_state": 0}
COMPOSED = "café"
DECOMPOSED = unicodedata.normalize("NFD", COMPOSED)


def read(name, **query):
    return read_labelled([Path(name)], Query(**query))


def encoded(cells, later=None):
    encoder = TableEncoder().fit(pd.DataFrame({"c": cells}))
    return encoder.summary()[0], encoder.parse(pd.DataFrame({"c": later or cells}))[:, 0]


@pytest.fixture
def train(softmmp, no_pictures):
    """Trains without pictures, and returns the model and what the run said."""

    def run(*arguments):
        status, _, errors = softmmp("train", *arguments, *QUICK, "--out", "run")
        assert status == 0, errors
        return load("run"), errors

    return run


@pytest.mark.parametrize(
    ("cells", "wanted"),
    [
        (["<0.5", "0.5", "< 12", "12", "90", ">90"], [0.45, 0.5, 11.5, 12, 90, 90.5]),
        (["<0,50", "0,5", "≤1,25", "1,25", "7", ">=7"], [0.45, 0.5, 1.245, 1.25, 7, 7.5]),
        (["<-20 °C", "-20 °C", "<0 °C", "3 °C"], [-20.5, -20, -0.5, 3]),
        (["<0.1", "<0.2", "<0.3", "0.7"], [0.05, 0.15, 0.25, 0.7]),
    ],
)
def test_a_censored_value_lies_just_beyond_its_limit(cells, wanted):
    np.testing.assert_allclose(encoded(cells * 5, cells)[1], wanted)


def test_a_censored_value_is_read_where_training_had_none():
    assert encoded([0.5, 1.5, 2.5], ["<0.5", ">2.5"])[1].tolist() == [0.45, 2.55]


@pytest.mark.parametrize(
    "values",
    [
        ["<18", "18-64", ">64"],
        ["<=50K", ">50K"],
        ["0", "<100", ">=100"],
        ["<1", *map(str, range(1, 11)), "10+"],
        [".c", ".h", ".o"],
    ],
)
def test_bands_and_suffixes_stay_categories(values):
    assert encoded(values * 10)[0].startswith("Categories")


@pytest.mark.parametrize("header", ["", "lead,mercury,kind\n"])
def test_censored_cells_are_taken_for_no_header_and_no_label(header):
    rows = [f"{'<0.5' if n % 3 < 2 else n / 4},<0.1,{n % 2}" for n in range(30)]
    Path("t.csv").write_text(header + "\n".join(rows))
    assert read("t.csv").y.tolist() == ["0", "1"] * 15


def test_bands_may_name_columns_and_classes():
    FRAME.set_axis(["<18", ">64", "kind"], axis=1).to_csv("t.csv", index=False)
    assert read("t.csv").layout.names == ["<18", ">64"]
    bands = FRAME.assign(kind=["<30", ">30", "NO"] * 10)
    bands[["kind", "a", "b"]].to_csv("t.csv", index=False)
    assert read("t.csv").layout.label_name == "kind"


def test_statas_and_sass_marks_are_missing_numbers_and_dates():
    numbers = encoded(["1.5", ".", ".a", ".Z", "._", "2.5"] * 5)[1]
    np.testing.assert_array_equal(numbers[:6], [1.5, *[np.nan] * 4, 2.5])
    days = encoded(["1970-01-01", ".b", "1970-01-31"] * 5)[1]
    np.testing.assert_array_equal(days[:3], [0, np.nan, 30])


@pytest.mark.parametrize(
    ("labels", "wanted"),
    [
        (". 0 1", "0 1"),
        (".a .B no yes", "no yes"),
        (". -1 1", "-1 1"),
        (". , word name", ", . name word"),
        (".c .h .py none", ".c .h .py none"),
        (".c .h", ".c .h"),
    ],
)
def test_a_missing_label_is_no_class_even_where_it_is_sorted_first(labels, wanted):
    y = np.repeat(labels.split(), 250)
    pd.DataFrame({"a": np.arange(len(y)) / 4, "kind": y}).to_csv("t.csv", index=False)
    samples = read("t.csv")
    assert sorted(set(samples.y)) == wanted.split()
    assert samples.y.tolist() == y[samples.x.index - 2].tolist()


@pytest.mark.parametrize("max_rows", [100, 1000])
def test_missing_labels_are_left_out_of_training_and_of_every_test(max_rows, train, softmmp):
    for seed, name in enumerate(["t.csv", "test.csv"]):
        a = np.random.default_rng(seed).normal(size=300)
        y = np.where(np.arange(300) % 3, (a > 0).astype(int).astype(str), ".")
        pd.DataFrame({"a": a, "kind": y}).to_csv(name, index=False)
    model, _ = train("--data", "t.csv", "--test-data", "test.csv", f"data.max_rows={max_rows}")
    assert model.classes_.tolist() == [0, 1]
    assert json.loads(Path("run/metrics.json").read_text())["test_samples"] == 200
    Path("later.csv").write_text("a,kind\n2.5,1\n1.5,.\n3.5,1\n")
    report = json.loads(softmmp("evaluate", "run", "--data", "later.csv", "--json")[1])
    assert (report["samples"], report["error"]) == (2, 0)


def test_a_models_own_class_is_no_missing_label():
    FRAME.assign(kind=[".", "y", "z"] * 10).to_csv("t.csv", index=False)
    assert len(read("t.csv", classes=[",", ".", "y", "z"])) == 30


def test_python_is_told_of_a_label_that_may_be_missing(blobs):
    with pytest.warns(DataWarning, match="SAS"):
        SoftMMPClassifier(**SETTINGS).fit(blobs[0], np.array(["0", "1", "."])[blobs[1]])


def write_table(frame, separator, quoting=csv.QUOTE_NONNUMERIC):
    frame.to_csv("r.txt", sep=separator, index_label=False, quoting=quoting)


@pytest.mark.parametrize("separator", [" ", "\t", ",", ";", "|"])
@pytest.mark.parametrize("row_names", [range(1, 31), [f"gene{n}" for n in range(30)]])
@pytest.mark.parametrize("label", [None, "kind"])
def test_rs_row_names_need_no_header(separator, row_names, label):
    words = pd.DataFrame({"a": FRAME.kind, "b": ["u", "v"] * 15, "kind": FRAME.b})
    for frame in FRAME, words.rename(columns={} if label else {"kind": "label"}):
        frame.to_csv("clean.csv", index=False)
        clean = read("clean.csv", label=label)
        for quoting in csv.QUOTE_NONNUMERIC, csv.QUOTE_MINIMAL:
            write_table(frame.set_axis(row_names), separator, quoting)
            samples = read("r.txt", label=label)
            pd.testing.assert_frame_equal(samples.x, clean.x)
            assert samples.y.tolist() == clean.y.tolist()


@pytest.mark.parametrize("rows", [2, 30])
@pytest.mark.parametrize("columns", [["a"], ["b", "a"]])
def test_rs_tables_are_predicted(rows, columns):
    FRAME[[*columns, "kind"]].to_csv("clean.csv", index=False)
    write_table(FRAME[columns][:rows].set_axis(range(1, rows + 1)), "\t")
    (block,) = read_blocks(Path("r.txt"), Query(False, layout=read("clean.csv").layout))
    assert block.x["a"].astype(float).tolist() == FRAME.a[:rows].tolist()


@pytest.mark.parametrize("cells", ["hello,world well,yes no,thanks", "1,5 2,7 12,1"])
def test_the_commas_of_a_lone_column_part_no_row_names(cells):
    rows = [line.split(",") for line in ["a", *cells.split()]]
    assert not has_row_names(list(enumerate(rows)))


def test_spaces_at_the_ends_of_rs_lines_are_no_cells():
    write_table(FRAME, " ")
    Path("r.txt").write_text(Path("r.txt").read_text().replace("\n", "  \n"))
    assert read("r.txt").layout.names == ["a", "b"]


def test_a_lost_name_and_a_last_separator_are_no_row_names():
    Path("t.csv").write_text("a,kind\n" + FRAME.to_csv(index=False, header=False))
    with pytest.raises(ValueError, match="has 2 cells, but most rows have 3"):
        read("t.csv")
    Path("t.csv").write_text("n,kind\n" + "".join(f"{n},{n % 2},\n" for n in range(30)))
    assert read("t.csv").x["n"].tolist() == list(map(str, range(30)))


@pytest.mark.parametrize(
    ("name", "header"), [("t.csv", [0, 1]), ("t.tsv", [0, 1]), ("t.csv", [1]), ("t.xlsx", [0])]
)
@pytest.mark.parametrize("label", [None, "Q2"])
def test_a_qualtrics_export_has_one_header(name, header, label):
    names = ["StartDate", "Q1", "Q2"]
    questions = ["Start Date", "How glad,\nall in all?", "Again?"]
    ids = [json.dumps({"ImportId": each}) for each in names]
    body = [[f"2024-03-{1 + n:02} 10:00:00", str(n % 5), "xy"[n % 2]] for n in range(30)]
    frame = pd.DataFrame([[questions, ids][row] for row in header] + body, columns=names)
    if name == "t.xlsx":
        frame.to_excel(name, index=False)
    else:
        frame.to_csv(name, index=False, sep="\t" if name == "t.tsv" else ",")
    samples = read(name, label=label)
    assert samples.layout.names == names[:2]
    assert samples.x.assign(y=samples.y).to_numpy().tolist() == body


@pytest.mark.parametrize("separator", [",", "\t", ";"])
@pytest.mark.parametrize("columns", [["text"], ["text", "note"], ["note", "text"]])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_cell_may_start_with_a_line_break(separator, columns, ending):
    texts = ["my card", f"{ending}has not come{ending}", f"{ending}{ending}at all", "lost it"]
    pd.DataFrame({"text": texts, "label": list("xyxy")}).to_csv("train.csv", index=False)
    frame = pd.DataFrame({"text": texts, "note": ""})[columns]
    frame.to_csv("t.csv", index=False, sep=separator, lineterminator=ending)
    (block,) = read_blocks(Path("t.csv"), Query(False, layout=read("train.csv").layout))
    assert (block.x["text"].tolist(), block.faults) == ([text.strip() for text in texts], [])


def test_a_date_may_be_the_only_feature(train, softmmp):
    days = np.random.default_rng(0).permutation(pd.date_range("2024-01-01", periods=200))
    table = pd.DataFrame({"day": days})
    table.assign(label=table.day.dt.day_of_week > 4).to_csv("t.csv", index=False)
    train("--data", "t.csv")
    Path("later.csv").write_text("day\n2024-03-06\n2024-03-10\n")
    answers = pd.read_csv(io.StringIO(softmmp("predict", "run", "later.csv")[1]))
    assert answers.label.tolist() == [False, True]


def test_an_accent_is_one_label_however_it_is_encoded(blobs):
    x, y = blobs
    mixed = np.array([COMPOSED, DECOMPOSED, "tea"])[y]
    pd.DataFrame(x).add_prefix("x").assign(label=mixed).to_csv("t.csv", index=False)
    np.savez("t.npz", x=x, y=mixed)
    for name in "t.csv", "t.npz":
        assert set(read(name).y) == {COMPOSED, "tea"}
    model = SoftMMPClassifier(**SETTINGS).fit(x, mixed)
    assert model.classes_.tolist() == [COMPOSED, "tea"]
    decomposed = np.where(y < 2, DECOMPOSED, "tea")
    assert model.score(x, decomposed) == model.score(x, np.where(y < 2, COMPOSED, "tea"))
    assert model.fit(x, decomposed).classes_.tolist() == [DECOMPOSED, "tea"]


def test_an_accent_is_one_category_however_it_is_encoded():
    assert encoded([COMPOSED, DECOMPOSED, "tea"] * 5)[1][:3].tolist() == [0, 0, 1]
