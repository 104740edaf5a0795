"""Each row and cell of a file is read as written, or the message says why not."""

import csv
import datetime
import io
import json
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

from softmmp_torch import TableEncoder
from softmmp_torch.features.tables.encoder import BadCells
from softmmp_torch.readers.reading import read_blocks, read_labelled
from softmmp_torch.readers.samples import Query

FRAME = pd.DataFrame(
    {"a": np.arange(30) / 4, "b": np.arange(30) % 7, "label": ["x", "y", "z"] * 10}
)
QUICK = "model.map=plain", "max_iter=1", "model.n_components=1"


def read(*names, **query):
    return read_labelled(list(map(Path, names)), Query(**query))


def with_strays(delimiter, first, last):
    texts = [f"note {row}" for row in range(30)]
    texts[first], texts[last] = '"open', 'closed"'
    rows = [f"{text}{delimiter}{label}" for text, label in zip(texts, FRAME.label, strict=True)]
    Path("t.csv").write_text("\n".join([f"text{delimiter}label", *rows]) + "\n")
    return texts


@pytest.mark.parametrize(("first", "last"), [(3, 12), (3, 4), (0, 5), (12, 3), (28, 29)])
def test_stray_quotation_marks_between_tabs_are_characters(first, last):
    texts = with_strays("\t", first, last)
    assert read("t.csv").x["text"].tolist() == texts


@pytest.mark.parametrize("delimiter", [",", ";"])
@pytest.mark.parametrize("last", [4, 12])
def test_stray_quotation_marks_elsewhere_are_refused_with_both_lines(delimiter, last):
    with_strays(delimiter, 3, last)
    with pytest.raises(ValueError, match=f"row 5: a quotation mark .* row {last + 2} closes"):
        read("t.csv")


@pytest.mark.parametrize("delimiter", [",", "\t"])
@pytest.mark.parametrize("columns", [["text", "label"], ["label", "text"], ["label", "text", "a"]])
def test_properly_quoted_cells_of_several_lines_stay_whole(delimiter, columns):
    texts = [
        "Dear Ann, hello\nregards, Bob",
        "It cost $1,200\nToo much",
        'a, "b"\nc, d\n\ne, f',
    ] * 10
    FRAME.assign(text=texts)[columns].to_csv("t.csv", sep=delimiter, index=False)
    assert read("t.csv").x["text"].tolist() == texts


@pytest.mark.parametrize("name", ["t.csv", "t.tsv", "t.xlsx", "t.parquet", "t.jsonl"])
def test_a_row_of_empty_cells_is_predicted_in_every_format(name):
    FRAME.to_csv("train.csv", index=False)
    layout = read("train.csv").layout
    later = FRAME[["a", "b"]].mask(FRAME.index.to_series().isin([0, 7]), axis=0)
    {
        "t.csv": lambda: later.to_csv(name, index=False),
        "t.tsv": lambda: later.to_csv(name, index=False, sep="\t"),
        "t.xlsx": lambda: later.to_excel(name, index=False),
        "t.parquet": lambda: later.to_parquet(name),
        "t.jsonl": lambda: later.to_json(name, orient="records", lines=True),
    }[name]()
    (block,) = read_blocks(Path(name), Query(labelled=False, layout=layout))
    assert block.x.isna().all(axis=1).tolist() == later.isna().all(axis=1).tolist()


def test_several_files_are_one_table_whatever_their_formats_and_column_orders():
    Path("folder").mkdir()
    FRAME[:10].to_csv("a.csv", index=False)
    FRAME[10:20][["label", "b", "a"]].to_excel("b.xlsx", index=False)
    FRAME[20:].to_parquet("folder/c.parquet")
    samples = read("a.csv", "b.xlsx", "folder", "a.csv")
    assert samples.x.astype(float).to_numpy().tolist() == FRAME[["a", "b"]].to_numpy().tolist()
    assert samples.y.tolist() == FRAME.label.tolist()
    FRAME.assign(c=1).to_csv("wider.csv", index=False)
    with pytest.raises(ValueError, match="only one has 'c'"):
        read("a.csv", "wider.csv")


def test_several_arrays_are_joined_if_they_are_alike():
    for name, width in ("a", 2), ("b", 2), ("c", 3):
        np.savez(name, x=np.ones((4, width)), y=np.arange(4) % 2)
    assert read("a.npz", "b.npz").x.shape == (8, 2)
    with pytest.raises(ValueError, match=r"c\.npz cannot be read together with a\.npz"):
        read("a.npz", "c.npz")


def test_the_commands_read_every_data_flag(softmmp):
    FRAME[:18].to_csv("a.csv", index=False)
    FRAME[18:].to_csv("b.csv", index=False)
    both = "--data", "a.csv", "--data", "b.csv"
    assert softmmp("train", *both, "--out", "run", "data.test_fraction=0", *QUICK)[0] == 0
    assert json.loads(Path("run/metrics.json").read_text())["train_samples"] == 30
    assert json.loads(softmmp("evaluate", "run", *both, "--json")[1])["samples"] == 30


def test_no_other_flag_loses_a_value_in_silence(softmmp, capsys):
    with pytest.raises(SystemExit):
        softmmp("train", "--label", "a", "--label", "b")
    assert "--label takes one value, but got a and b" in capsys.readouterr().err
    assert "two rates for 'x'" in softmmp("train", "--max-miss", "x=0.1", "--max-miss", "x=0.2")[2]
    assert "seed=1 has no effect" in softmmp("train", "--show", "seed=1", "seed=2")[2]


@pytest.mark.parametrize(
    "key", ["data.anything", "anything", "model.anything", "optimizer.anything"]
)
def test_an_unknown_key_is_refused(key, softmmp):
    status, _, errors = softmmp("train", "--show", f"+{key}=1")
    assert (status, "anything" in errors) == (1, True)


def test_a_key_of_ones_own_may_feed_an_interpolation(softmmp):
    assert "seed: 7" in softmmp("train", "--show", "+trial=7", "seed=${trial}")[1]


def test_an_override_that_cannot_apply_is_named(softmmp):
    FRAME[:24].to_csv("a.csv", index=False)
    FRAME[24:].to_csv("b.csv", index=False)
    files = "--data", "a.csv", "--test-data", "b.csv"
    errors = softmmp("train", *files, "features.grid=3", "data.test_fraction=0.3", *QUICK)[2]
    assert errors.count("has no effect") == 2
    assert "features.grid has no effect" in errors


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_neither_a_link_nor_a_plot_changes_a_folder_of_tables(link):
    Path("folder/plots").mkdir(parents=True)
    FRAME.to_parquet("folder/part.parquet")
    getattr(Path("folder/latest.parquet"), link)(Path("folder/part.parquet").absolute())
    for name in "plot.png", "plots/a.png", "plots/b.png":
        Image.new("L", (8, 8)).save(Path("folder", name))
    assert read("folder").y.tolist() == FRAME.label.tolist()


def test_a_link_to_a_class_of_images_is_no_class_and_an_index_is_no_table():
    for name in "cat/1.png", "cat/2.png", "dog/1.png", "dog/2.png":
        Path("pets", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8)).save(Path("pets", name))
    Path("pets/best").symlink_to("dog")
    FRAME.to_csv("pets/index.csv")
    assert read("pets").y.tolist() == ["cat", "cat", "dog", "dog"]


def test_merged_cells_count_for_all_that_they_span():
    frame = FRAME.sort_values("label").assign(site=np.repeat(["north", "south"], 15))
    frame.set_index(["site", "label", "a"]).to_excel("t.xlsx")
    samples = read("t.xlsx")
    assert (samples.x["site"].tolist(), samples.y.tolist()) == (
        frame.site.tolist(),
        frame.label.tolist(),
    )

    FRAME.to_excel("t.xlsx", index=False, startrow=2)
    book = openpyxl.load_workbook("t.xlsx")
    book.active["A1"] = "A title"
    book.active.merge_cells("A1:C2")
    book.active.merge_cells("A5:B6")
    book.save("t.xlsx")
    assert read("t.xlsx").x.to_numpy()[:4].tolist() == [
        [0, 0],
        [0.25, 0.25],
        [0.25, 0.25],
        [0.75, 3],
    ]


def rewrite(path, change):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in parts.items():
            archive.writestr(change(name), change(text))


def store_for_formulas(value):
    rewrite(
        "t.xlsx",
        lambda text: text.replace("<v />", value).replace("<v></v>", value).replace("<v/>", value),
    )


@pytest.mark.parametrize("stored", ["", "<v>0</v>"])
def test_a_formula_without_a_value_is_refused_where_it_is_used(stored):
    FRAME.assign(c=[f"=A{row + 2}*2" for row in range(30)]).to_excel(
        "t.xlsx", index=False, engine="openpyxl"
    )
    store_for_formulas(stored)
    with pytest.raises(ValueError, match="cell D2 has a formula, but no stored value"):
        read("t.xlsx")
    assert len(read("t.xlsx", ignore=["c"])) == 30


def test_a_formulas_stored_value_is_read():
    FRAME.assign(c="=1+1").to_excel("t.xlsx", index=False, engine="openpyxl")
    store_for_formulas("<v>2</v>")
    assert read("t.xlsx").x["c"].tolist() == [2] * 30


def test_a_workbooks_styles_are_found_under_any_name():
    FRAME.assign(day=datetime.datetime(2024, 1, 31)).to_excel("t.xlsx", index=False)
    rewrite("t.xlsx", lambda text: text.replace("styles.xml", "looks.xml"))
    assert read("t.xlsx").x["day"].tolist() == [datetime.datetime(2024, 1, 31)] * 30


@pytest.mark.parametrize("as_text", [False, True])
def test_unix_time_refuses_other_numbers(as_text):
    seconds = 1_700_000_000 + 40_000 * np.arange(100)
    encoder = TableEncoder().fit(pd.DataFrame({"created_at": seconds}))
    later = [1_800_000_000, 45117, 20240131123000, 20240131, 202401311230, 0, 1_800_000_000_000]
    with pytest.raises(BadCells, match="45117 is no Unix time") as error:
        encoder.transform(
            pd.DataFrame({"created_at": [*map(str, later), "-"] if as_text else later})
        )
    assert sorted(error.value.faults) == [1, 2, 3, 4, 5]


def test_sparks_last_day_is_read_as_written():
    ends = [datetime.datetime(9999, 12, 31), datetime.datetime(1000, 1, 1)] * 15
    table = pa.table(FRAME).append_column("ends", pa.array(ends, pa.timestamp("us")))
    parquet.write_table(
        table, "t.parquet", use_deprecated_int96_timestamps=True, store_schema=False
    )
    assert read("t.parquet").x["ends"].tolist() == ends


@pytest.mark.parametrize(
    "kind", [pa.date32(), pa.timestamp("ms"), pa.timestamp("us", "Europe/Oslo")]
)
@pytest.mark.parametrize("row", [0, 290])
def test_a_date_beyond_the_calendar_is_refused_by_its_column(kind, row):
    days = np.arange(300, dtype=np.int32) + 19_000
    days[row] = 4_000_000
    dates = pa.array(days, pa.date32()).cast(pa.timestamp("ms")).cast(kind)
    table = pa.table({"ends": dates, "a": np.arange(300.0), "label": ["x", "y"] * 150})
    parquet.write_table(table, "t.parquet")
    for attempt in lambda: read("t.parquet"), lambda: TableEncoder().fit(table):
        with pytest.raises(ValueError, match=r"'ends' has a date outside the years 1 to 9999"):
            attempt()


@pytest.mark.parametrize("flags", [(), ("--categorical", "blob")])
def test_a_binary_column_costs_no_run(flags, softmmp):
    labels = np.random.default_rng(0).choice(["x", "y"], 30)
    FRAME.assign(
        blob=[b"\xff\x00", b"\xfe"] * 15, name=[b"ann", b"bob", b"cy"] * 10, label=labels
    ).to_parquet("t.parquet")
    status, _, errors = softmmp("train", "--data", "t.parquet", "--out", "run", *flags, *QUICK)
    assert (status, "could not be written" in errors, "binary data" in errors) == (
        0,
        False,
        not flags,
    )
    assert {
        row["name"] for row in csv.DictReader(io.StringIO(Path("run/mistakes.csv").read_text()))
    } <= {
        "ann",
        "bob",
        "cy",
    }


@pytest.mark.parametrize("broken", ["figures.render", "prediction._write_table"])
def test_a_report_that_fails_costs_no_fit(broken, softmmp, monkeypatch):
    monkeypatch.setattr(f"softmmp_torch.reports.{broken}", lambda *_: 1 / 0)
    FRAME.to_csv("t.csv", index=False)
    status, _, errors = softmmp("train", "--data", "t.csv", "--out", "run", *QUICK)
    assert (status, Path("run/metrics.json").exists()) == (0, True)
    assert "could not be written: division by zero" in errors


def test_a_new_key_in_each_row_is_refused_unless_it_is_not_needed():
    rows = [{"a": row, "label": "xy"[row % 2], "seen": {f"id{row}": 1}} for row in range(1000)]
    Path("t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(ValueError, match="1,002 keys"):
        read("t.jsonl")
    layout = read("t.jsonl", ignore=["seen"]).layout
    assert read("t.jsonl", layout=layout).x.shape == (1000, 1)
