"""Tables as warehouses and data frames write them."""

import datetime
import json
from decimal import Decimal
from pathlib import Path

import duckdb
import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.exceptions import NotFittedError

from softmmp_torch import TableEncoder, load
from softmmp_torch.features.tables.encoder import BadCells
from softmmp_torch.readers.reading import read_blocks, read_labelled
from softmmp_torch.readers.samples import Query

QUICK = (
    "--label",
    "label",
    "max_iter=0",
    "model.map=plain",
    "model.validation_fraction=0.5",
    "--out",
    "run",
)


def read(path, **query):
    return read_labelled([Path(path)], Query(**{"label": "label"} | query))


def kinds(**columns):
    return TableEncoder().fit(pd.DataFrame(columns).assign(x=0.5)).summary()[0]


@pytest.fixture
def sales():
    rng, rows = np.random.default_rng(0), 120
    return pd.DataFrame(
        {
            "size": np.where(np.arange(rows) % 9, rng.normal(size=rows).round(3), np.nan),
            "count": pd.array(rng.integers(9, size=rows), "Int64").take(
                np.arange(rows) - 1, allow_fill=True
            ),
            "price": [Decimal(int(cents)).scaleb(-2) for cents in rng.integers(100, 9999, rows)],
            "shop": rng.choice(["a, b", 'the "c"', "é"], rows),
            "paid": rng.random(rows) < 0.5,
            "day": [
                datetime.date(2024, 1, 1) + datetime.timedelta(int(n))
                for n in rng.integers(400, size=rows)
            ],
            "at": pd.Timestamp("2024-01-01")
            + pd.to_timedelta(rng.integers(9000, size=rows), "min"),
            "label": np.arange(rows) % 2,
        }
    )


def test_every_writer_and_format_gives_the_same_features(sales):
    arrow = pa.Table.from_pandas(sales).replace_schema_metadata()
    sales.to_csv("pandas.csv", index=False)
    sales.to_csv("pandas.csv.xz", index=False)
    sales.to_parquet("pandas.parquet")
    sales.astype({"price": float}).to_json(
        "pandas.jsonl", orient="records", lines=True, date_format="iso"
    )
    for form, suffix in ("csv", "csv"), ("parquet", "pq"), ("ndjson", "ndjson"):
        getattr(pl.from_arrow(arrow), f"write_{form}")(f"polars.{suffix}")
    for suffix in "csv", "csv.zst", "parquet", "json":
        duckdb.sql(f"copy (select * from arrow) to 'duckdb.{suffix}'")
    Path("duckdb.parquet").rename("no_suffix")
    wanted = TableEncoder().fit_transform(sales.drop(columns="label"))
    for file in Path().iterdir():
        samples = read(file)
        assert samples.y.tolist() == sales["label"].astype(str).tolist(), file
        np.testing.assert_allclose(
            TableEncoder().fit_transform(samples.x), wanted, atol=1e-9, err_msg=str(file)
        )
    for frame in arrow, pl.from_arrow(arrow), arrow.to_pandas(types_mapper=pd.ArrowDtype):
        np.testing.assert_allclose(TableEncoder().fit_transform(frame)[:, :-1], wanted, atol=1e-9)


@pytest.mark.parametrize(("form", "most"), [("parquet", "null"), ("parquet", 200), ("csv", 200)])
@pytest.mark.usefixtures("no_pictures")
def test_partitions_are_columns_and_the_label_may_be_one(form, most, softmmp):
    table = pd.DataFrame({"x": np.linspace(0, 1, 400).round(3), "region": ["no rth/é", None] * 200})
    table["label"] = np.where(table["region"].isna(), "no", "yes")
    duckdb.from_df(table).create_view("sales", replace=True)
    duckdb.sql(f"copy sales to 't' (format {form}, partition_by (region, label))")
    status, _, errors = softmmp(
        "train", "--data", "t", f"data.max_rows={most}", "data.root=scratch", *QUICK
    )
    assert status == 0, errors
    assert load("run").score(table, table["label"]) == 1
    (file,) = Path("t").glob("*/label=yes/*")
    assert softmmp("predict", "run", file)[1].count(",yes,") == 200


def test_headerless_partitions_keep_their_column():
    for key in "ab":
        Path(f"t/region={key}").mkdir(parents=True)
        Path(f"t/region={key}/0.csv").write_text("1.5,0\n2.5,1\n")
    trained = read("t", label="1")
    assert trained.x.to_numpy().tolist() == [["1.5", "a"], ["2.5", "a"], ["1.5", "b"], ["2.5", "b"]]
    assert read("t/region=b/0.csv", label=None, layout=trained.layout).x.iloc[0].tolist() == [
        "1.5",
        "b",
    ]


def test_no_file_is_passed_over_in_silence(caplog):
    Path("t").mkdir()
    part = pd.DataFrame({"x": [1.5, 2.5], "label": [0, 1]})
    part.to_csv("t/a.csv.xz", index=False)
    part.assign(label=[1, None]).to_parquet("t/b.pq")
    for name in "notes.txt", "_SUCCESS", "._a.csv":
        Path("t", name).write_text("x")
    assert read("t").y.tolist() == ["0", "1", "1"]  # The missing label made the last a float.
    assert "Passed over 1 file, such as t/notes.txt" in caplog.text


@pytest.mark.parametrize(
    ("name", "sign"), [("Delta", "_delta_log/0.json"), ("Iceberg", "metadata/1.metadata.json")]
)
def test_a_table_with_removed_files_is_refused(name, sign, sales):
    for file in Path("t", sign), Path("t/data/0.parquet"):
        file.parent.mkdir(parents=True)
        sales.to_parquet(file)
    for folder in "t", "t/data":
        with pytest.raises(ValueError, match=name):
            read(folder)


@pytest.mark.parametrize("form", ["parquet", "jsonl", "frame"])
def test_a_list_is_an_embedding_and_a_struct_its_fields(form):
    vectors = np.random.default_rng(0).normal(size=(30, 3)).round(3)
    table = pd.DataFrame(
        {
            "v": [None, *vectors[1:].tolist()],
            "user": [{"age": 1.5 * n, "home": {"town": "ab"[n % 2]}} for n in range(30)],
            "tags": [["a", "b"][: n % 3] for n in range(30)],
            "visits": [[1] * (1 + n % 3) for n in range(30)],
            "label": np.arange(30) % 2,
        }
    )
    table.to_parquet("t.parquet")
    table.to_json("t.jsonl", orient="records", lines=True)
    x = table.drop(columns="label") if form == "frame" else read(f"t.{form}").x
    with pytest.warns(
        UserWarning, match="'tags' .lists of other things.*'visits' .lists that have no one length"
    ):
        features = (encoder := TableEncoder().set_output(transform="pandas")).fit_transform(x)
    assert list(features)[:6] == [
        "v[0]",
        "v[1]",
        "v[2]",
        "user.age",
        "user.home.town_a",
        "user.home.town_b",
    ]
    np.testing.assert_array_equal(features.iloc[:, :3], [[np.nan] * 3, *vectors[1:]])
    with pytest.raises(BadCells) as error:
        encoder.transform(table[:3].assign(v=[[1, 2, 3], [1, 2], "word"]))
    assert error.value.faults == {
        1: "column 'v': it has 2 numbers, and not 3",
        2: "column 'v': it is no list of numbers",
    }


def test_an_embedding_in_a_csv_file_is_one_too():
    pd.DataFrame({"v": [[0.5, -1], [2, 3e-9], "NA", []], "label": [0, 1] * 2}).to_csv(
        "t.csv", index=False
    )
    assert (
        TableEncoder().fit_transform(read("t.csv").x)[:2].tolist()
        == np.float32([[0.5, -1], [2, 3e-9]]).tolist()
    )


def test_a_bad_line_of_json_costs_itself_and_a_key_may_come_late():
    records = [json.dumps({"x": n, "x.unit": "m", "label": n % 2}) for n in range(300)]
    Path("t.jsonl").write_text("\n".join([*records, "{oops", "", '{"late": 1, "label": 0}']))
    (block,) = read_blocks(Path("t.jsonl"), Query())
    assert (list(block.x), block.names[-1]) == (["x", "x.unit", "late"], "t.jsonl:303")
    assert block.faults == ["t.jsonl, row 301: it is no JSON object."]


def test_a_decimal_is_a_number_beside_decimal_commas():
    table = pd.DataFrame({"rate": [Decimal("1.250"), Decimal("2.500")], "size": ["1,5", "2,25"]})
    assert TableEncoder().fit_transform(table).tolist() == [[1.25, 1.5], [2.5, 2.25]]


MOMENTS = pd.Series(pd.date_range("2024-03-20", periods=60, freq="7h", tz="Europe/Berlin"))


@pytest.mark.parametrize("train", [MOMENTS, MOMENTS.dt.tz_convert("Asia/Tokyo").astype(str)])
def test_the_same_instants_give_the_hours_of_the_training_zone(train):
    encoder = TableEncoder().fit(train.to_frame("when"))
    hours = pd.to_datetime(train).dt.hour
    utc = MOMENTS.dt.tz_convert("UTC")
    for later in train, utc, utc.dt.strftime("%Y-%m-%dT%H:%M:%SZ"), MOMENTS.astype(str):
        np.testing.assert_allclose(
            encoder.transform(later.to_frame("when"))[:, 0], np.sin(hours * np.pi / 12), atol=1e-5
        )
    with pytest.raises(BadCells, match="no time zone that training had"):
        encoder.transform(utc.dt.tz_localize(None).to_frame("when"))


def test_several_offsets_keep_their_own_clocks_and_a_new_one_is_refused():
    encoder = TableEncoder().fit(texts := MOMENTS.astype(str).to_frame("when"))
    for later in texts, MOMENTS.to_frame("when"):
        np.testing.assert_allclose(
            encoder.transform(later)[:, 0], np.sin(MOMENTS.dt.hour * np.pi / 12), atol=1e-5
        )
    with pytest.raises(BadCells, match=r"\+01:00, \+02:00"):
        encoder.transform(MOMENTS.dt.tz_convert("UTC").to_frame("when"))


@pytest.mark.parametrize("trained", [1, 1000, 10**9])
def test_unix_time_is_read_in_any_unit(trained):
    seconds = pd.DataFrame({"created_at": 1_700_000_000 + 25_200 * np.arange(60)})
    encoder = TableEncoder().fit(seconds * trained)
    wanted = np.sin(seconds["created_at"] % 86_400 / 43_200 * np.pi)
    for later in seconds, seconds * 1000, (seconds * 10**6).astype(str):
        np.testing.assert_allclose(encoder.transform(later)[:, 0], wanted, atol=1e-5)


def test_a_year_that_may_come_first_is_refused_and_days_that_vary_are_not():
    days = pd.date_range("2024-01-01", periods=90)
    with pytest.raises(ValueError, match="the year or the day"):
        kinds(when=days.strftime("%y-%m-%d"))
    with pytest.raises(BadCells, match="the year or the day"):
        TableEncoder().fit(days.to_frame(name="when")).transform(
            pd.DataFrame({"when": ["24-02-10"]})
        )
    assert (
        kinds(when=days.strftime("%d-%m-%y"))
        == kinds(when=days.to_period("D"))
        == "Dates (weekday): 'when'"
    )


NUMBERS = np.random.default_rng(0).integers(10**9, 2 * 10**9, 100)


@pytest.mark.parametrize(
    ("name", "cells", "kind"),
    [
        ("value_at_risk", NUMBERS, "Numbers"),
        ("seen_at_utc", NUMBERS, "Dates"),
        ("version", ["1.1.10", "1.2.11", "2.10.12"], "Categories"),
        ("due", ["1.1.24", "28.2.24", "15.3.24"], "Dates"),
        ("payee", [f"{['ALDI', 'SHELL', 'ESSO'][n % 3]}{n}" for n in NUMBERS], "Text"),
        ("order", [f"ORDER{n}" for n in NUMBERS], "Left out (IDs"),
        ("hash", [f"{n:x}" for n in NUMBERS], "Left out (IDs"),
        ("khmer", ["".join(chr(0x1780 + int(d)) for d in str(n)) for n in NUMBERS], "Text"),
        (
            "burmese",
            ["".join(chr(0x1000 + int(d)) + "\u102c" for d in str(n)) for n in NUMBERS],
            "Text",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("ignore:Left out")
def test_guesses_do_not_overreach(name, cells, kind):
    assert kinds(**{name: cells}).startswith(kind)


def test_padding_as_wide_as_a_percent_sign_is_no_percent():
    sheet = (book := openpyxl.Workbook()).active
    for row in ("x", "label"), (0.5, 0), (1.5, 1):
        sheet.append(row)
        sheet.cell(sheet.max_row, 1).number_format = "0.0_%"
    book.save("t.xlsx")
    assert TableEncoder().fit_transform(read("t.xlsx").x).tolist() == [[0.5], [1.5]]


def test_a_long_cell_is_read_and_its_cut_is_told():
    Path("t.csv").write_text('note,label\n"' + 'so, ""long"" ' * 20_000 + '\n.",0\nshort one,1\n')
    samples = read("t.csv")
    assert (samples.names.tolist(), len(samples.x["note"].iloc[0])) == (
        ["t.csv:2", "t.csv:4"],
        220_002,
    )
    with pytest.warns(UserWarning, match="cut after 10,000 characters: 1 in 'note'"):
        TableEncoder(text=["note"]).fit(samples.x)


def test_an_unfitted_encoder_says_so(sales):
    for ask in TableEncoder().transform, TableEncoder().get_feature_names_out:
        with pytest.raises(NotFittedError):
            ask(sales)
    encoder = TableEncoder().fit(sales)
    names = encoder.get_feature_names_out().tolist()
    assert len(set(names)) == encoder.width
    assert names[:2] == ["size", "size_missing"] and "at_hour_cos" in names


def test_a_cells_zone_does_not_depend_on_its_neighbours_or_its_spelling():
    moments = [
        pd.Timestamp(f"2024-01-0{n + 1} 10:00{offset}")
        for n, offset in enumerate(["+09:00", "-05:00"] * 2)
    ]
    features = TableEncoder().fit_transform(pd.DataFrame({"when": moments}))
    np.testing.assert_allclose(features[:, 0], np.sin(10 * np.pi / 12), atol=1e-5)
    in_utc = TableEncoder().fit(MOMENTS.dt.tz_convert("UTC").to_frame("when"))
    later = pd.DataFrame({"when": ["2024-01-05 10:30 GMT+02:00", "2024-01-05T08:30Z"]})
    np.testing.assert_array_equal(*in_utc.transform(later))


def test_a_position_counts_the_files_own_columns_and_a_json_file_beside_them_is_no_shard():
    Path("day=1/t/region=a").mkdir(parents=True)
    Path("day=1/t/region=a/0.csv").write_text("x,y\n1.5,0\n2.5,1\n")
    Path("day=1/t/info.json").write_text("{\n}")
    for label in "-1", None:
        samples = read("day=1/t", label=label)
        assert (list(samples.x), samples.y.tolist()) == (["x", "region"], ["0", "1"])
