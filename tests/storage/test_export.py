import json
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from softmmp_torch import ECOCClassifier, SoftMMPClassifier, TableEncoder, load
from softmmp_torch.decisions.chain import RejectRule
from softmmp_torch.readers.reading import read_labelled
from softmmp_torch.readers.samples import Query
from softmmp_torch.storage import onnx as export

onnxruntime = pytest.importorskip("onnxruntime")
EXAMPLE = Path(__file__).parents[2] / "examples" / "predict_with_onnx.py"
TABLES = Path(__file__).parents[3] / "shared" / "data" / "tables"
SOME_TABLES = "adult-train.csv.gz", "anneal.arff", "diamonds.csv.gz", "german.csv", "penguins.csv"
QUICK = {"max_iter": 2, "validation_fraction": 0.5, "random_state": 0}


def assert_agrees(model, inputs, same, more=()):
    session = onnxruntime.InferenceSession("model.onnx")
    assert [output.name for output in session.get_outputs()] == [
        "label",
        "probabilities",
        "confidence",
        *more,
    ]
    labels = np.array(json.loads(session.get_modelmeta().custom_metadata_map["labels"]))
    nothing = session.run(None, {"input": inputs[:0].astype(np.float32)})
    assert [len(output) for output in nothing] == [0] * (3 + len(more))
    for size in 1, 50:
        label, *got = session.run(None, {"input": inputs[:size].astype(np.float32)})
        assert np.array_equal(labels[label], model.predict(same[:size]))
        for mine, wanted in zip(got[:2], model.assess(same[:size]), strict=True):
            np.testing.assert_allclose(mine, wanted, atol=1e-3)


def test_a_table_with_words_and_missing_values_predicts_and_rejects_without_torch(blobs, softmmp):
    x, y = blobs
    frame = pd.DataFrame(x.round(2), columns=list("abcd")).assign(
        colour=np.array(["red", "blue", None])[np.arange(300) % 7 % 3]
    )
    frame.loc[::9, "b"] = np.nan
    model = SoftMMPClassifier(map="mixed", covariance="full", n_components=2, **QUICK).fit(
        frame, np.array(["p", "q", "r"])[y]
    )
    model.save("model")
    flags = "--max-error", 0.02, "--max-miss", 0.1, "--max-miss", "q=0.2"
    printed = softmmp("export", "model", "--out", "model.onnx", *flags)[1]
    assert "Checked in onnxruntime" in printed
    assert "training rows" not in printed
    assert b"softmmp_torch/" not in Path("model.onnx").read_bytes()

    frame.loc[0, "colour"], frame.loc[1, "a"] = "mauve", np.nan
    inputs = frame.assign(colour=frame["colour"].map({"blue": 1, "red": 2, "mauve": -1})).to_numpy(
        np.float32
    )
    assert_agrees(model, inputs, frame, ["reason", "candidates"])
    (sets,) = onnxruntime.InferenceSession("model.onnx").run(["candidates"], {"input": inputs})
    assert sets.dtype == bool
    assert np.array_equal(sets, model.predict_set(frame, {None: 0.1, "q": 0.2}))
    frame.to_csv("new.csv", index=False)
    wanted = model.explain(frame, model.reject_threshold(0.02))
    labels, reasons = zip(
        *runpy.run_path(str(EXAMPLE))["predict"]("model.onnx", "new.csv"), strict=True
    )
    assert list(labels) == np.where(wanted.reason == "", wanted.label, None).tolist()
    assert list(reasons) == wanted.reason.tolist()
    assert set(reasons) == {"", "ambiguous", "unfamiliar"}


def test_the_check_finds_a_wrong_reason_or_set(blobs):
    model = SoftMMPClassifier(map="plain", **QUICK).fit(*blobs)
    rules = {"reason": RejectRule(0.9), "candidates": model._rule_of_sets(0.1, None)}
    module, inputs, wanted = export.to_module(model, rules)
    reason, sets = (each.numpy() for each in module(inputs)[3:])
    for got, alike in (
        ([reason, sets], True),
        ([reason * 0, sets], False),
        ([reason, sets[::-1]], False),
    ):
        assert export._judges_alike(got, model.chain_, wanted, rules) == alike
    with pytest.raises(ValueError, match="goes with"):
        model.export("model.onnx", certainty=0.9)


@pytest.mark.parametrize("kind", ["mixed", "network"])
def test_no_map_tells_apart_the_sines_of_hours_that_differ_only_by_rounding(kind):
    rng = np.random.default_rng(0)
    hours = rng.integers(24 * 700, size=400)
    frame = pd.DataFrame(
        {"day": pd.Timestamp("2023") + pd.to_timedelta(hours, "h"), "size": rng.random(400)}
    )
    model = SoftMMPClassifier(map=kind, **QUICK).fit(
        frame, (hours % 24 < 6) ^ (rng.random(400) < 0.2)
    )
    features = model.encoder_.encode(frame, torch.device("cpu")).float()
    usual, rounded = (model.chain_(features + noise).probabilities for noise in (0, 3e-7))
    assert (usual - rounded).abs().max() < 1e-3


def test_images_of_any_small_size(digits):
    images, labels = digits[0][:100], digits[1][:100]
    model = ECOCClassifier(hidden=4, n_features=20, n_distortions=0, **QUICK).fit(images, labels)
    model.export("model.onnx")
    for x in images, 16 - np.pad(np.kron(images, np.ones((3, 2))), ((0, 0), (1, 4), (2, 2))):
        assert_agrees(model, x, x)
    assert np.array_equal(model.to_module()(torch.tensor(images).float())[0], model.predict(images))


def test_a_version_1_model_exports_and_a_graph_that_disagrees_is_not_written(blobs, monkeypatch):
    model = load(Path(__file__).parents[1] / "stored" / "v1-softmmp.safetensors")
    programs, trace = [], export._trace
    monkeypatch.setattr(export, "_trace", lambda *own: programs.append(trace(*own)) or programs[0])
    model.export("model.onnx")
    x = blobs[0][:, : model.n_features_in_]
    assert_agrees(model, x, x)
    model.chain_.decision.biases[0] += 0.1
    monkeypatch.setattr(export, "_trace", lambda *_: programs[0])  # Tracing takes seconds.
    with pytest.raises(ValueError, match="was not written"):
        model.export("other.onnx")
    assert not Path("other.onnx").exists()


@pytest.mark.parametrize(("fraction", "wanted"), [(True, "float64"), (False, "float32")])
def test_a_column_that_float32_cannot_carry_takes_float64(fraction, wanted):
    rng = np.random.default_rng(0)
    days, shops = (
        rng.random(300) if fraction else rng.integers(60, size=300),
        rng.integers(100, size=300),
    )
    frame = pd.DataFrame({"julian": 2_460_000 + days, "shop": [f"s{n}" for n in shops]})
    frame["when"] = pd.Timestamp("2024") + pd.to_timedelta(rng.integers(400, size=300), "D")
    model = SoftMMPClassifier(map="plain", **QUICK).fit(frame, days > days.mean())
    module, inputs = model.to_module(), model.encoder_.parse(frame).astype(wanted)
    assert np.array_equal(module(torch.from_numpy(inputs))[0], model.predict(frame))
    if fraction:
        assert model.export("model.onnx").input_type == wanted
        (label,) = onnxruntime.InferenceSession("model.onnx").run(["label"], {"input": inputs})
        assert np.array_equal(label, model.predict(frame))


def test_donors_that_tie_for_a_missing_value_are_the_same_in_float32():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"size": rng.normal(size=400), "age": rng.integers(20, 30, size=400)})
    model = SoftMMPClassifier(map="plain", **QUICK).fit(frame, frame["size"] > 0)
    later = frame.assign(size=np.nan)
    confidence = model.to_module()(torch.from_numpy(model.encoder_.parse(later)).float())[2]
    assert confidence.numpy() == pytest.approx(model.confidence(later), abs=1e-4)


def test_too_large_a_graph_is_refused_before_it_is_traced(monkeypatch):
    monkeypatch.setattr(export, "MAX_BYTES", 10)
    monkeypatch.setattr(export, "_trace", None)
    with pytest.raises(ValueError, match="holds at most 2"):
        load(Path(__file__).parents[1] / "stored" / "v1-softmmp.safetensors").export("model.onnx")


@pytest.mark.parametrize("file", [None, *SOME_TABLES])
def test_the_example_feeds_the_graph_what_the_model_sees(file):
    if file and not (TABLES / file).exists():
        pytest.skip("the tables are not beside the project")
    table = pd.DataFrame({"paid": [True, False, None] * 9, "zip": ["02101", "10115", "2101"] * 9})
    if file:
        table = read_labelled([TABLES / file], Query(label="-1")).x[:2000].rename(columns=str)
    encoder = TableEncoder(categorical=[] if file else ["zip"]).fit(table)
    table.to_csv("new.csv", index=False)
    graph = encoder.graph()
    inputs = runpy.run_path(str(EXAMPLE))["encode"]("new.csv", graph.description)
    np.testing.assert_allclose(graph.module(torch.from_numpy(inputs)), encoder.transform(table))
    assert file or inputs[:2].tolist() == [[1, 0], [0, 1]]
