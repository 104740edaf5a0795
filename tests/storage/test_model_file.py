import errno
import json
import os
import pickle
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch

from softmmp_torch import GradientFeatures, SoftMMPClassifier, load
from softmmp_torch.storage import archive

STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize(
    "labels", [["007", "NA", "é"], [3, 5, -1], [1.0, 2.0, 4.0], [True, False, True]]
)
def test_a_model_comes_back_whole(labels, quick, blobs, tmp_path):
    x, y = pd.DataFrame(blobs[0], columns=["a", "${b}", "é", "1"]), np.array(labels)[blobs[1]]
    model = quick(optimizer_options={"lr": 0.02}).fit(x, y)
    model.save("model.safetensors")
    loaded = load(tmp_path)
    np.testing.assert_array_equal(loaded.predict(x), model.predict(x), strict=True)
    np.testing.assert_array_equal(loaded.predict_proba(x), model.predict_proba(x))
    assert loaded.get_params() == model.get_params() | {"device": "auto"}
    assert loaded.reject_threshold(0.1) == model.reject_threshold(0.1)
    # With seconds, no two files would be equal.
    assert vars(loaded).keys() == vars(model).keys() - {
        "spent_",
        "first_code_",
    }


def test_the_image_features_travel_with_the_model(quick, digits):
    images, labels = digits[0][:80], digits[1][:80]
    model = quick(features=GradientFeatures(grid=3), validation_fraction=0).fit(images, labels)
    model.save("digits")
    np.testing.assert_array_equal(load("digits").confidence(images), model.confidence(images))


@pytest.mark.parametrize("name", json.loads((STORED / "answers.json").read_text()))
def test_files_of_every_format_version_still_give_their_answers(name):
    answers = json.loads((STORED / "answers.json").read_text())[name]
    proba, confidence = load(STORED / name).assess(np.array(answers["inputs"]))
    np.testing.assert_allclose(proba, answers["proba"], atol=1e-4)
    np.testing.assert_allclose(confidence, answers["confidence"], atol=1e-4)
    load(STORED / name).save("again")
    for model in load(STORED / name), load("again"):
        assert model.predict(np.array(answers["inputs"])).tolist() == answers["labels"]
        np.testing.assert_array_equal(model.confidence(np.array(answers["inputs"])), confidence)
        assert answers["threshold"] is None or model.reject_threshold(0.2) == pytest.approx(
            answers["threshold"], rel=1e-9
        )


@pytest.mark.parametrize("name", json.loads((STORED / "table_answers.json").read_text()))
def test_stored_models_of_tables_keep_their_answers_and_their_guarantees(name):
    answers = json.loads((STORED / "table_answers.json").read_text())[name]
    table = runpy.run_path(str(STORED / "tables.py"))[answers["table"]]()
    x, y = table.drop(columns="kind"), table["kind"]
    load(STORED / f"{name}.safetensors").save("again")
    for model in load(STORED / f"{name}.safetensors"), load("again"):
        proba, confidence = model.assess(x[:8])
        np.testing.assert_allclose(proba, answers["proba"], atol=1e-4)
        np.testing.assert_allclose(confidence, answers["confidence"], atol=1e-4)
        assert model.predict(x[:8]).tolist() == answers["labels"]
        assert model.reject_threshold(0.2) == pytest.approx(answers["threshold"], rel=1e-9)
        assert model.predict_set(x[:8], 0.2).tolist() == answers["sets"]
        assert [model.drift(rows).alarm for rows in (x, x[y == y[0]])] == answers["drift"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda whole: whole[:-9], "cut short"),
        (lambda whole: b"", "cut short"),
        (lambda whole: pickle.dumps({}), "not a softmmp model"),
        (lambda whole: safetensors.torch.save({"w": torch.ones(1)}), "not a softmmp model"),
        (lambda whole: whole[:-50] + bytes([whole[-50] ^ 1]) + whole[-49:], "damaged"),
        (lambda whole: whole.replace(b'version\\": 1', b'version\\": 9'), "Upgrade"),
    ],
)
def test_a_bad_file_is_refused_clearly(spoil, message):
    Path("bad").write_bytes(spoil((STORED / "v1-softmmp.safetensors").read_bytes()))
    with pytest.raises(ValueError, match=message):
        load("bad")


def test_a_full_disk_leaves_the_old_file(monkeypatch, tmp_path):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    archive.write_archive(Path("file"), "checkpoint", {"n": 1}, {})
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space left on device: 'file'"):
        archive.write_archive(Path("file"), "checkpoint", {"n": 2}, {})
    assert archive.read_archive(Path("file"), "checkpoint")[0] == {"n": 1}
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.parametrize("kind", ["datetime64[D]", "datetime64[ns]"])
def test_dates_may_be_labels(kind, blobs):
    x, y = blobs
    labels = (y + 20_000).astype("datetime64[D]").astype(kind)
    model = SoftMMPClassifier(map="plain", max_iter=0, validation_fraction=0.5).fit(x, labels)
    model.save("model")
    np.testing.assert_array_equal(load("model").predict(x), model.predict(x), strict=True)
