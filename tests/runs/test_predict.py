import csv
import io
import json
import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import confusion_matrix, log_loss

from softmmp_torch import SoftMMPClassifier, load


def rows(text):
    return list(csv.DictReader(io.StringIO(text)))


@pytest.fixture
def frame(table):
    return pd.read_csv(table, dtype={"kind": str}, keep_default_na=False)


@pytest.fixture
def model(quick, frame):
    fitted = quick(map="plain").fit(frame[list("abcd")], frame["kind"])
    fitted.save("model")
    return fitted


def test_predictions_match_columns_by_name_and_keep_the_labels(model, frame, softmmp):
    frame.assign(note="x")[["note", *"dcba"]].to_csv("new.csv", index=False)
    assert (
        softmmp(
            "predict", "model", "new.csv", "--out", "out.csv", "--top-k", "2", "--reject", "0.6"
        )[0]
        == 0
    )
    got = rows(Path("out.csv").read_text(encoding="utf-8"))
    x = frame[list("abcd")]
    wanted = np.where(model.confidence(x) >= 0.6, model.predict(x), "")
    assert list(got[0])[:4] == ["input", "label", "confidence", "top1"]
    assert [row["label"] for row in got] == wanted.tolist()
    assert set(wanted) == {"", "007", "NA", "é"}
    second = np.sort(model.predict_proba(x))[:, -2]
    np.testing.assert_allclose([float(row["top2_probability"]) for row in got], second, rtol=1e-4)


@pytest.mark.usefixtures("no_pictures")
def test_a_refitted_model_forgets_its_first_training_file(frame, table, softmmp):
    softmmp("train", "--data", table, "--out", "run", "max_iter=0")
    x = frame[list("dcba")]
    refitted = load("run").fit(x, frame["kind"])
    refitted.save("model")
    assert [row["label"] for row in rows(softmmp("predict", "model", table)[1])] == list(
        refitted.predict(x)
    )


def test_out_may_be_a_link_or_a_pipe(model, table, softmmp):
    wanted = rows(softmmp("predict", "model", table)[1])
    Path("link").symlink_to("target.csv")
    softmmp("predict", "model", table, "--out", "link")
    assert rows(Path("target.csv").read_text("utf-8")) == wanted

    os.mkfifo("pipe")
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), encoding="utf-8") as pipe:
        softmmp("predict", "model", table, "--out", "pipe")
        assert rows(pipe.read()) == wanted


def test_max_error_rejects_by_the_validation_data(model, frame, table, softmmp):
    got = rows(softmmp("predict", "model", table, "--max-error", "0.01")[1])
    rejected = model.confidence(frame[list("abcd")]) < model.reject_threshold(0.01)
    assert rejected.any()
    assert [row["label"] == "" for row in got] == rejected.tolist()


def test_the_evaluation_agrees_with_scikit_learn(model, frame, table, softmmp):
    report = json.loads(
        softmmp("evaluate", "model", "--data", table, "--json", "--figures", "pictures")[1]
    )
    x, y = frame[list("abcd")], frame["kind"]
    assert report["error"] == pytest.approx(1 - model.score(x, y))
    assert report["error_interval"][0] < report["error"] < report["error_interval"][1]
    assert (
        report["confusion"]
        == confusion_matrix(y, model.predict(x), labels=report["classes"]).tolist()
    )
    assert report["log_loss"] == pytest.approx(log_loss(y, model.predict_proba(x)), rel=1e-3)
    assert report["rejection"][-1]["error"] < report["rejection"][0]["error"] == report["error"]
    assert len(rows(Path("pictures/mistakes.csv").read_text(encoding="utf-8"))) == report["errors"]
    assert {path.name for path in Path("pictures").glob("*.png")} == {
        "confusion.png",
        "rejection.png",
        "mistakes.png",
    }
    assert f"{report['errors']} of 300" in softmmp("evaluate", "model", "--data", table)[1]


def test_a_failed_prediction_loses_no_file(model, table, softmmp):
    Path("out.csv").write_text("earlier")
    assert softmmp("predict", "model", "absent.csv", "--out", "out.csv")[0] == 1
    assert Path("out.csv").read_text() == "earlier"
    assert "would overwrite" in softmmp("predict", "model", table, "--out", table)[2]
    for name in "other.safetensors", "out.xlsx", "scan.JPG":
        assert "are CSV" in softmmp("predict", "model", table, "--out", name)[2]
    assert "--resume" in softmmp("predict", ".", table)[2]


@pytest.mark.parametrize("features", ["gradient", "raw"])
def test_from_an_image_folder_to_predictions(features, digits, softmmp):
    names = {0: "=1+1", 1: r"$\frac$ [bold]", 2: "二"}
    for number, (image, label) in enumerate(zip(digits[0][:200], digits[1][:200], strict=True)):
        if label in names:
            Path("set", names[label]).mkdir(parents=True, exist_ok=True)
            Image.fromarray((240 - 15 * image).astype("u1")).save(
                f"set/{names[label]}/{number}.png"
            )
    assert (
        softmmp("train", "--data", "set", "--out", "run", "max_iter=2", f"features={features}")[0]
        == 0
    )
    assert load("run").classes_.tolist() == sorted(names.values())
    assert load("run").predict(240 - 15 * digits[0][:3]).tolist() == list(names.values())
    assert names[1] in softmmp("evaluate", "run", "--data", "set")[1]

    Path("set/=1+1/0.png").rename("=zero.png")
    Path("broken.png").write_bytes(Path("=zero.png").read_bytes()[:60])
    status, output, errors = softmmp("predict", "run", "broken.png", "=zero.png", "set/二")
    assert status == 1
    assert "broken.png" in errors
    assert [rows(output)[0][key] for key in ("input", "label")] == ["'=zero.png", "'=1+1"]
    assert [row["label"] for row in rows(output)[1:]].count("二") >= 19


def test_labels_survive_an_ascii_locale_and_cannot_steer_the_terminal(table, softmmp, monkeypatch):
    table.write_text(table.read_text("utf-8").replace("NA", "\x1b[2J"), "utf-8")
    softmmp("train", "--data", table, "--out", "run", "max_iter=0")
    report = softmmp("evaluate", "run", "--data", table)[1]
    assert "\x1b" not in report
    assert r"\x1b[2J" in report
    monkeypatch.setattr(sys, "stdout", ascii_only := io.TextIOWrapper(io.BytesIO(), "ascii"))
    softmmp("predict", "run", table)
    ascii_only.flush()
    assert ",é,".encode() in ascii_only.buffer.getvalue()


@pytest.mark.usefixtures("no_pictures")
def test_a_model_from_the_command_line_matches_a_frames_columns_by_name(frame, table, softmmp):
    softmmp("train", "--data", table, "--out", "run", "max_iter=0")
    model = load("run")
    wanted = model.predict_proba(frame[list("abcd")].to_numpy())
    for x in frame[["kind", *"dcba"]], pd.DataFrame(frame[list("abcd")].to_numpy()):
        np.testing.assert_allclose(model.predict_proba(x), wanted)
    with pytest.raises(ValueError, match="missing here: 'c'"):
        model.predict(frame.rename(columns={"c": "e"}))


def test_a_headerless_table_may_leave_out_its_label_or_all_but_its_features(frame, softmmp):
    def saved(*columns):
        frame.assign(id=range(300))[list(columns)].to_csv("part.csv", header=False, index=False)
        return "part.csv"

    data = saved("id", *"ab", "kind", *"cd")
    softmmp("train", "--data", data, "--ignore", "0", "--out", "run", "max_iter=0")
    wanted = softmmp("predict", "run", data)
    assert softmmp("predict", "run", saved("id", *"abcd")) == wanted
    _, output, warning = softmmp("predict", "run", saved(*"abcd"))
    assert output == wanted[1]
    assert "the features alone" in warning


def test_an_image_model_says_that_it_needs_images(quick, digits, table, softmmp):
    model = quick(n_distortions=0).fit(digits[0][:100], digits[1][:100] % 2)
    model.save("model")
    np.save("flat.npy", digits[0][:3].reshape(3, -1))
    for arguments in ("predict", table), ("predict", "flat.npy"), ("evaluate", "--data", table):
        assert "trained on images" in softmmp(arguments[0], "model", *arguments[1:])[2]
    with pytest.raises(ValueError, match="channels"):
        model.predict(np.ones((44, 40, 3)))


@pytest.mark.usefixtures("no_pictures")
def test_a_rate_below_what_validation_can_measure_is_warned_of(table, softmmp):
    softmmp("train", "--data", table, "--out", "run", "max_iter=0")
    assert "too few" in softmmp("predict", "run", table, "--max-error", "0.001")[2]
    assert "too few" not in softmmp("predict", "run", table, "--max-error", "0.2")[2]


def test_a_clean_sheet_replaces_the_picture_of_earlier_mistakes(model, frame, table, softmmp):
    softmmp("evaluate", "model", "--data", table, "--figures", "pictures")
    earlier = Path("pictures/mistakes.png").read_bytes()
    frame.assign(kind=model.predict(frame[list("abcd")])).to_csv("easy.csv", index=False)
    softmmp("evaluate", "model", "--data", "easy.csv", "--figures", "pictures")
    assert Path("pictures/mistakes.png").read_bytes() != earlier


def test_out_may_not_be_one_of_a_folders_files(model, table, softmmp):
    Path("new").mkdir()
    Path("new/a.csv").write_bytes(table.read_bytes())
    status, _, errors = softmmp("predict", "model", "new", "--out", "new/a.csv")
    assert (status, "would overwrite" in errors) == (1, True)
    assert Path("new/a.csv").read_bytes() == table.read_bytes()


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_kept_keys_come_back_as_they_were(form, model, table, softmmp):
    keys = [" padded ", "cr\rinside", "two\r\nlines", 'a "b", c', "007"]
    rows = pd.read_csv(table, keep_default_na=False)[:5].assign(key=keys)
    rows.to_parquet("t.parquet") if form == "parquet" else rows.to_csv(
        "t.csv", index=False, lineterminator="\r\n"
    )
    assert softmmp("predict", "model", f"t.{form}", "--keep", "key", "--out", "out.csv")[0] == 0
    assert pd.read_csv("out.csv", dtype=str)["key"].tolist() == keys


def test_it_says_when_the_floor_and_not_the_rate_sets_the_threshold(model, table, softmmp):
    for rate, by_floor in (0.9, True), (0.002, False):
        assert (
            "rate alone would reject less"
            in softmmp("predict", "model", table, "--max-error", rate)[2]
        ) == by_floor


def test_one_column_of_texts_with_equally_many_words_is_not_split(softmmp):
    texts = [f"{who} {what} it" for who in "abcdefgh" for what in ("likes", "hates")]
    SoftMMPClassifier(map="plain", max_iter=0).fit(texts, ["good", "bad"] * 8).save("model")
    Path("texts.csv").write_text("text\nb hates it\nc likes it\n")
    assert pd.read_csv(io.StringIO(softmmp("predict", "model", "texts.csv")[1]))[
        "label"
    ].tolist() == [
        "bad",
        "good",
    ]
