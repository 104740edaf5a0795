from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

from softmmp_torch import TableEncoder
from softmmp_torch.readers import tables
from softmmp_torch.readers.reading import read_blocks, read_labelled
from softmmp_torch.readers.samples import Query

CLEAN = "width,height,kind\n1.5,-2,007\n3,0.25,NA\n1.125,6e3,é\n7,8,007\n"
X = [[1.5, -2], [3, 0.25], [1.125, 6000], [7, 8]]
Y = ["007", "NA", "é", "007"]
BODY = CLEAN.partition("\n")[2]
UCI = Path(__file__).parents[3] / "shared" / "data" / "uci"


def read(text, name="table.csv", **query):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_labelled([Path(name)], Query(**query))


def values(samples):
    return TableEncoder().fit_transform(samples.x).tolist()


SAME = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": "\n".join(
        '"' + line.replace(",", '","').replace(".", ",") + '"' for line in CLEAN.split()
    ),
    "aligned with spaces": CLEAN.replace(",", "   ").replace("\n", " \n  "),
    "padded": CLEAN.replace(",", " ,  "),
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "title rows": "Flowers, 2024\nMeasured in May\n\n" + CLEAN,
    "padded title": "Flowers,,\n,,\n" + CLEAN,
    "blank rows": CLEAN.replace("\n", "\n\n,,\n"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "Excel's hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "savetxt": "# " + CLEAN,
    "row numbers": "".join(
        f"{n},{line}\n" for n, line in zip(["", *range(4)], CLEAN.split(), strict=True)
    ),
    "true minus": CLEAN.replace("-", "\N{MINUS SIGN}"),
}


@pytest.mark.parametrize("form", SAME)
@pytest.mark.parametrize("label", ["kind", "-1"])
def test_files_as_people_save_them_read_like_the_clean_one(form, label):
    samples = read(SAME[form], label=label)
    assert (values(samples), samples.y.tolist(), samples.layout.names) == (
        X,
        Y,
        ["width", "height"],
    )


@pytest.mark.parametrize(
    ("text", "query", "message"),
    [
        (CLEAN.replace("0.25", "tall"), {}, "row 3, column 'height': 'tall' is not a number"),
        (CLEAN.replace("0.25", "inf"), {}, "row 3, column 'height'"),
        (BODY.replace("-2", "x"), {"label": "-1"}, "row 1, column 1: 'x'"),
        (CLEAN + "1,2,a,4\n", {}, "row 6: it has 4 cells"),
        ("a;b\n1,234;x\n2;y\n", {}, "thousands or decimals"),
        ("a;b\n1,5;x\n3,5;x\n2.5;y\n", {}, "row 4.*decimal comma"),
        (CLEAN.replace("NA", '"NA'), {}, "quotation marks"),
        (CLEAN.encode("cp1252"), {}, "not UTF-8"),
        (CLEAN, {"label": "species"}, "no column 'species'. The columns are 'width'"),
        (CLEAN.replace("height", "width"), {}, "share a name"),
        (CLEAN.replace("kind\n", "kind\ncm,cm,name\n"), {}, "both look like headers"),
        ("400,410,kind\n1,2,a\n3,4,a\n5,6,b\n7,8,b\n", {}, "may be a header"),
        (CLEAN + "12.625,6006.25,Total\n", {}, "no sample"),
        (
            CLEAN.replace("007", "x").replace("\n", ",note\n"),
            {},
            "'kind' and column 'note' hold text. Name the label",
        ),
        ("", {}, "no samples"),
        ("a,b\n", {}, "no samples"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(text, query, message):
    with pytest.raises(ValueError, match=message):
        values(read(text, **query))


def test_the_label_is_found_by_name_by_being_text_or_by_coming_last():
    assert read("Class,a\n1,2\n3,4\n").y.tolist() == ["1", "3"]
    assert read("x,1,2\ny,3,4\nx,5,6\n").y.tolist() == ["x", "y", "x"]
    assert read("1,2\n3,4\n").y.tolist() == ["2", "4"]
    assert read("400,410,kind\n1,2,a\n3,4,b\n", label="kind").x.to_numpy(float).tolist() == [
        [1, 2],
        [3, 4],
    ]
    assert read("id,a,b\nx1,2,0\nx2,4,1\n", ignore=["id"]).x.to_numpy(float).tolist() == [[2], [4]]


def test_a_header_of_column_numbers_is_no_sample():
    assert read("0,1,2,3\n9,8,7,0\n6,5,4,1\n").x.to_numpy(float).tolist() == [[9, 8, 7], [6, 5, 4]]


def test_parquet_and_xlsx():
    frame = pd.DataFrame(X, columns=["width", "height"], index=[9, 4, 1, 0]).assign(kind=Y)
    frame.to_parquet("table.parquet")
    frame.to_excel("table.xlsx", index=False, startrow=2, startcol=1)
    book = openpyxl.load_workbook("table.xlsx")
    book.active["A1"], book.active["D4"], book.active["D4"].number_format = "Flowers", 7, "000"
    book.save("table.xlsx")
    for name in "table.parquet", "table.xlsx":
        samples = read_labelled([Path(name)], Query())
        assert (values(samples), samples.y.tolist()) == (X, Y)


def test_a_workbooks_data_is_found_behind_a_cover_but_not_chosen_from_two():
    frame = pd.DataFrame(X, columns=["width", "height"]).assign(kind=Y)
    for name, first in (
        ("cover.xlsx", pd.DataFrame({"Flowers": ["measured in", 2024]})),
        ("two.xlsx", frame),
    ):
        with pd.ExcelWriter(name) as book:
            first.to_excel(book, sheet_name="First", index=False)
            frame.to_excel(book, sheet_name="Data", index=False)
    assert read_labelled([Path("cover.xlsx")], Query()).x.to_numpy().tolist() == X
    with pytest.raises(ValueError, match="several sheets: 'First', 'Data'"):
        read_labelled([Path("two.xlsx")], Query())


@pytest.mark.parametrize(
    "text", ["note,height,width\nhi,2,1\n", "1,2\n", "1,2,007\n", "width,height\n1,2\n"]
)
def test_later_files_match_by_name_or_else_by_position(text):
    layout = read(CLEAN).layout
    Path("new.csv").write_text(text)
    (block,) = read_blocks(Path("new.csv"), Query(labelled=False, layout=layout))
    assert values(block) == [[1, 2]]


@pytest.mark.parametrize(
    ("text", "message"),
    [("width,kind\n1,a\n", "missing here: 'height'"), ("5,2,3,4,5\n", "needs 2")],
)
def test_a_later_file_without_the_columns_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        read(text, layout=read(CLEAN).layout)


def test_a_long_table_comes_in_blocks(monkeypatch):
    monkeypatch.setattr(tables, "BLOCK_VALUES", 300)
    Path("long.csv").write_text(CLEAN + BODY * 99)
    blocks = list(read_blocks(Path("long.csv"), Query()))
    assert [len(block) for block in blocks] == [100] * 4
    assert blocks[-1].names[-1] == "long.csv:401"


@pytest.mark.skipif(not UCI.is_dir(), reason="the UCI files are not beside the project")
@pytest.mark.parametrize(
    ("name", "shape", "classes"),
    [
        ("letter-recognition.data", (20000, 16), 26),
        ("pendigits.tra", (7494, 16), 10),
        ("optdigits.tes", (1797, 64), 10),
        ("sat.trn", (4435, 36), 6),
    ],
)
def test_the_uci_files_load_as_they_are(name, shape, classes):
    samples = read_labelled([UCI / name], Query())
    assert (samples.x.shape, len(set(samples.y))) == (shape, classes)


def test_missing_values_words_and_quotes_come_through():
    samples = read('a,b,note,kind\n,2,"x, ""y""\nz",p\n?,NA,w,q\n3,4,w,\n5,6,,p\n', label="KIND")
    assert samples.names.tolist() == ["table.csv:2", "table.csv:4", "table.csv:6"]
    assert samples.x.astype(object).fillna(0).to_numpy().tolist() == [
        [0, "2", 'x, "y"\nz'],
        ["?", "NA", "w"],
        ["5", "6", 0],
    ]


@pytest.mark.parametrize("header", ["", "colour,shape,kind\n"])
def test_a_table_of_words_alone_may_have_a_header_or_none(header):
    assert len(read(header + "red,round,a\nblue,flat,b\n" * 3, label="-1")) == 6


def test_a_first_row_with_missing_values_is_no_title_and_a_mostly_empty_last_column_counts():
    samples = read("a,x,,\n" + "b,y,1,\n" * 5 + "a,y,2,7\n", label="0")
    assert samples.x.shape == (7, 3)


def test_thousands_are_read_beside_decimal_commas():
    assert values(read("a;b;kind\n3.750,0;1,5 mm;x\n2,25;2 mm;y\n", label="kind")) == [
        [3750, 1.5],
        [2.25, 2],
    ]


def test_arff():
    header = (
        "% notes\n@RELATION r\n@attribute 'a b' real\n@attribute "
        "code {1, 2}\n@attribute y{'p q',r}\n@DATA\n"
    )
    samples = read(header + "1.5, 2, 'p q'\n% more\n?,?,r\n{0 4, 2 r}\n", name="t.arff")
    assert (samples.layout.names, samples.y.tolist()) == (["a b", "code"], ["p q", "r", "r"])
    np.testing.assert_array_equal(
        values(samples), [[1.5, 0, 0, 0, 1, 0], [np.nan, 1, 1, 0, 0, 0], [4, 0, 0, 1, 0, 0]]
    )


def test_a_named_index_is_no_feature():
    pd.DataFrame(X, columns=["width", "height"], index=pd.Index([9, 4, 1, 0], name="no")).assign(
        kind=Y
    ).to_parquet("t.parquet")
    assert values(read_labelled([Path("t.parquet")], Query(label="-1"))) == X


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_too_much_is_refused_before_the_body_is_parsed(name, monkeypatch):
    frame = pd.DataFrame(X * 100).add_prefix("c").assign(kind=Y * 100)
    (frame.to_csv if name == "t.csv" else frame.to_parquet)(name, index=False)
    monkeypatch.setattr(tables, "MAX_VALUES", 700)
    monkeypatch.setattr(tables, "without_totals", None)
    with pytest.raises(ValueError, match="over the limit of 700"):
        read_labelled([Path(name)], Query())


def test_arff_as_weka_allows_it():
    header = "@relation 'r'\n@attribute a numeric % cm\n@attribute b {01,1,true,'?'}\n"
    header += '@attribute y {p,"q\'s"}\n@data\n'
    samples = read(
        header + "1,01,p % note\n2\t1\t\"q's\",{2.5}\n3 true 'q\\'s'\n4,'?',p\n5,?,p\n",
        name="t.arff",
    )
    assert samples.y.tolist() == ["p", "q's", "q's", "p", "p"]
    assert samples.weights.tolist() == [1, 2.5, 1, 1, 1]
    assert TableEncoder().fit(samples.x).columns_[1].categories == ["", "01", "1", "?", "true"]


def test_a_cell_that_shows_percent_is_that_many_percent():
    book = openpyxl.Workbook()
    for row in ["rate", "kind"], [0.9, "a"], [0.25, "b"]:
        book.active.append(row)
        book.active.cell(book.active.max_row, 1).number_format = "0%"
    book.save("t.xlsx")
    shown = read_labelled([Path("t.xlsx")], Query()).x
    for trained, wanted in (["10%", "50%"], [90, 25]), ([0.1, 0.5], [0.9, 0.25]):
        assert (
            TableEncoder().fit(pd.DataFrame({"rate": trained})).transform(shown)[:, 0].tolist()
            == wanted
        )


@pytest.mark.parametrize("last", ["Sum,55,a", "total,30,b", "Lee,40,Total"])
def test_a_word_alone_makes_no_row_of_totals(last):
    assert len(read(f"name,age,kind\nLee,30,a\nKim,41,b\nRay,28,a\n{last}\n", label="kind")) == 4


def test_parquet_and_csv_give_the_same_categories():
    codes = pd.array([1234567890123456789, 1234567890123456788, None] * 4, dtype="Int64")
    frame = pd.DataFrame(
        {"dose": np.float32([0.1, 0.3, 2] * 4), "code": codes, "label": [0, 1] * 6}
    )
    frame.to_csv("t.csv", index=False), frame.to_parquet("t.parquet")
    tables = [read_labelled([Path(name)], Query()).x for name in ("t.csv", "t.parquet")]
    for first, second in tables, tables[::-1]:
        encoder = TableEncoder(categorical=[0, 1]).fit(first)
        assert encoder.width == 8
        np.testing.assert_array_equal(encoder.transform(second), encoder.transform(first))
