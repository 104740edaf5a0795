"""A user's program that follows the docs. What it uses is guaranteed to keep working."""

import csv
import json
import pickle
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_digits, load_iris
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from softmmp_torch import (
    ECOCClassifier,
    GradientFeatures,
    PretrainedFeatures,
    RawPixels,
    SoftMMPClassifier,
    TableEncoder,
    load,
)
from softmmp_torch.cli import main
from softmmp_torch.ecoc import make_code
from softmmp_torch.features.tables import COLUMN_KINDS, Column, ColumnKind, register_column_kind
from softmmp_torch.maps import MAPS, Map, MapData, register_map
from softmmp_torch.nn import DiagonalMixture, ECOCHead, PseudoProbability, SoftMMPHead, SoftMMPLoss
from softmmp_torch.optim import AskTell, Optimizer, Result, State, Stop, gradient, minimize

SHARED = {
    "check_every": 2,
    "patience": 80,
    "keep": "best",
    "validation_fraction": 0.5,
    "scaling": "auto",
    "n_features": 20,
    "n_distortions": 1,
}
OF_SOFTMMP = {
    "n_components": 2,
    "covariance": "diagonal",
    "variance_floor": 0.25,
    "n_restarts": 1,
    "priors": "uniform",
    "kappa": "auto",
    "beta": "auto",
    "omega": 0.01,
    "rival_weight": 1.0,
    "beta_penalty": 0.01,
    "start_penalty": 1e-5,
    "damping": 0.5,
    "scaled_search": True,
    "data_selection": True,
    "compile": False,
    "cuda_graph": False,
}
OF_ECOC = {
    "code": "learned",
    "start_code": "random",
    "n_bits": 10,
    "hidden": 8,
    "decoding": "hamming",
    "network": "mlp",
    "code_objective": "em",
    "regularization": 0.8,
    "flip_threshold": 0.0,
    "variance": 1.5,
    "code_share": 0.5,
    "epoch_size": 2000,
    "batch_size": 64,
    "weight_decay": 1e-5,
}
OF_HYBRID = {
    "sigma": 0.004,
    "population": 6,
    "covariance": "full",
    "constants": "paper",
    "decompose_every": 5,
    "tol": 0,
    "shift": "adam",
    "lr": 0.02,
    "shift_in_paths": True,
}


def test_every_setting_of_both_classifiers():
    images, labels = load_digits().images[:200], load_digits().target[:200]
    common = SHARED | {
        "max_iter": 4,
        "features": GradientFeatures(3, True, 0.05, None, "cpu"),
        "device": "cpu",
        "random_state": 0,
    }
    for model in (
        SoftMMPClassifier("hybrid", optimizer_options=OF_HYBRID, **OF_SOFTMMP, **common),
        ECOCClassifier(**OF_ECOC, **common),
    ):
        seen = []
        model.fit(
            images,
            labels,
            np.ones(200),
            callback=lambda p, seen=seen: seen.append(
                (
                    p.iteration,
                    p.last,
                    p.scalars["error/val"],
                    {n: t.clone() for n, t in p.checkpoint.items()},
                )
            ),
        )
        model.save("model.safetensors")
        probabilities, confidence = load("model.safetensors").assess(images)
        assert model.score(images, labels) > 0.98
        assert np.array_equal(
            model.classes_[probabilities.argmax(1)],
            model.predict(model.features_.transform(images)),
        )
        assert np.array_equal(confidence, pickle.loads(pickle.dumps(model)).confidence(images))
        assert np.mean(confidence >= model.reject_threshold(max_error=0.3)) > 0.95
        assert model.n_iter_ == model.history_[-1]["iteration"] >= model.best_iteration_
        assert model.validation_.error <= 0.03
        assert 10_000 < model.multiply_adds() < 100_000
        assert np.array_equal(
            model.fit(images, labels, np.ones(200), resume=seen[1][3]).predict_proba(images),
            probabilities,
        )
    assert model.code_.shape == (10, model.structure_["n_bits"])
    pipeline = make_pipeline(
        GradientFeatures(image_shape=(8, 8)), SoftMMPClassifier("gd", max_iter=1, scaling="shared")
    )
    assert pipeline.fit(images.reshape(200, 64), labels)[-1].pseudo_proba(
        pipeline[0].transform(images)
    ).shape == (200, 10)


def test_each_method_of_minimize():
    for method in "cmaes", "hybrid", "adam", "gd", "cmaes_reference":
        result = minimize(
            lambda x: (x - 1).square().sum(2),
            torch.zeros(2, 3),
            method,
            max_iter=300,
            seed=1,
            check_every=5,
        )
        assert (
            isinstance(result, Result)
            and result.x.shape == (2, 3)
            and result.fun.max() < 1e-5
            and result.iterations <= 300
        )
    assert minimize(lambda x: x.square().sum(2), torch.ones(1, 2).double(), restarts=2).reasons == (
        Stop.CONVERGED,
    )


def test_the_loose_modules():
    embeddings, targets = torch.randn(32, 16), torch.arange(32) % 10
    mixture = DiagonalMixture(n_classes=10, n_components=2, n_features=16)
    SoftMMPLoss(10)(PseudoProbability(10)(mixture(embeddings)), targets).backward()
    head = ECOCHead(16, make_code("hadamard", n_classes=10), 4, "likelihood", False)
    head.loss(embeddings, targets).backward()
    assert mixture.means.grad.any() and head.weights.grad.any()
    assert [part.shape for part in head.assess(embeddings)] == [(32, 10), (32,)]
    assert head.state_dict().keys() == {"weights", "biases", "out_weights", "out_biases", "code"}


def test_training_resuming_and_predicting_by_command():
    iris = load_iris(as_frame=True)
    frame = iris.data.assign(note=0, kind=iris.target_names[iris.target])
    frame.to_csv("iris.csv", index=False)
    frame[::5].to_csv("test.csv", index=False)
    files = ["--data", "iris.csv", "--test-data", "test.csv", "--label", "kind", "--ignore", "note"]
    run = [
        "seed=1",
        "device=cpu",
        "max_iter=2",
        "checkpoint_seconds=1",
        "data.test_fraction=0.2",
        "data.per_class=40",
        "data.download=false",
    ]
    run += [
        "features=gradient",
        "features.grid=5",
        "features.deslant=true",
        "features.distortion=0.06",
        "features.image_shape=null",
    ]
    for name, model, optimizer in (
        ("softmmp", OF_SOFTMMP, OF_HYBRID),
        ("ecoc", OF_ECOC | {"n_bits": 3}, {"lr": 0.01}),
    ):
        settings = [f"model.{k}={v}" for k, v in (SHARED | model).items()] + [
            f"optimizer.{k}={v}" for k, v in optimizer.items()
        ]
        assert (
            main(["train", *files, "--out", f"runs/{name}", f"model={name}", *run, *settings]) == 0
        )
    assert (
        main(["train", *files, "--out", "runs/sweep", "-m", "optimizer=gd,cmaes", "max_iter=1"])
        == 0
    )
    assert (
        main(
            [
                "train",
                "--show",
                "experiment=paper_softmmp",
                "features=raw",
                "data=usps",
                "preset.sigma=0.1",
            ]
        )
        == 0
    )
    assert main(["train", "--resume", "runs/ecoc"]) == main(["compare", "runs"]) == 0
    assert (
        main(
            [
                "evaluate",
                "runs/ecoc",
                "--data",
                "iris.csv",
                "--label",
                "kind",
                "--json",
                "--figures",
                "pictures",
            ]
        )
        == 0
    )
    assert (
        main(
            [
                "predict",
                "runs/softmmp",
                "iris.csv",
                "--out",
                "out.csv",
                "--top-k",
                "1",
                "--max-error",
                "0.2",
            ]
        )
        == 0
    )
    header = next(csv.reader(Path("out.csv").read_text().splitlines()))
    assert header[:5] == ["input", "label", "confidence", "top1", "top1_probability"]
    assert (pd.read_csv("out.csv")["top1"] == load("runs/softmmp").predict(frame)).all()
    assert json.loads(Path("runs/softmmp/metrics.json").read_text())["test_error"] < 0.1


QUICK = {"max_iter": 2, "validation_fraction": 0.5, "random_state": 0}


def flowers():
    x, y = load_iris(return_X_y=True, as_frame=True)
    return x.assign(site=np.where(np.arange(150) % 2, "north", "south"), bed=np.arange(150) % 3), y


def test_a_table_its_maps_and_its_reasons():
    x, y = flowers()
    for kind in "plain", "pooled", "mixed", "evidence":
        encoder = TableEncoder(["bed"], [0])
        model = SoftMMPClassifier(
            map=kind, features=encoder, class_weight={0: 2}, kernel="float32", **QUICK
        )
        model.fit(x, y, groups=np.arange(150) // 2)
        assert model.structure_["map"] == kind
        assert model.score(x, y) > 0.96
    threshold = model.reject_threshold(0.3, certainty=0.9)
    verdicts = model.explain(x.assign(site="moon")[:1], threshold)
    assert (verdicts.reason.tolist(), verdicts.column.tolist()) == (["unfamiliar"], ["site"])
    assert verdicts.probabilities.shape == (1, 3) and verdicts.confidence < threshold
    assert 0.45 < model.familiarity(x).mean() < 0.62
    assert model.column_importance(x).index[0].startswith("petal")
    assert "Categories: 'site', 'bed'" in model.encoder_.summary()
    assert model.feature_names_in_.tolist() == list(x)
    answer = model.chain_(torch.tensor(model.encoder_.transform(x)).float())
    label, probabilities, confidence, familiarity = answer
    assert np.array_equal(label, model.predict(x)) and answer.confidence is confidence
    assert probabilities.shape == (150, 3) and familiarity.shape == (150,)
    assert len(model.to_module()(torch.ones(2, 6))) == 3
    held_out = model.validation_
    assert len(held_out.confidence) == len(held_out.wrong) == len(held_out.weights) == 150


def test_image_encoders_travel_with_the_model():
    images, labels = load_digits().images[:90], load_digits().target[:90] % 2
    profiles = FunctionTransformer(lambda images: images.sum(1))
    backbone = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(3), torch.nn.Flatten())
    for features, own in (
        (GradientFeatures(clean_paper=False), None),
        (RawPixels(), None),
        (profiles, profiles),
        (PretrainedFeatures(backbone, 16, 64, None, "cpu"), backbone),
    ):
        model = ECOCClassifier(
            features=features, map="plain", hidden=4, code_objective="margin", **QUICK
        )
        model.fit(images, labels).save("model.safetensors")
        assert np.allclose(
            load("model.safetensors", own).confidence(images), model.confidence(images)
        )


class Descent:
    def init(self, x0, free):
        return State(x0, free, torch.zeros(len(x0), dtype=torch.bool))

    def step(self, objective, state, generator, iteration):
        return State(state.x - 0.1 * gradient(objective, state.x), state.free, state.stopped)


def test_own_optimizers_bounds_and_ask_tell():
    def bowl(x):
        return (x - 1).square().sum(2)

    x0 = torch.zeros(2, 3, dtype=torch.float64)
    assert isinstance(Descent(), Optimizer)
    for method in Descent, torch.optim.RMSprop:
        assert minimize(bowl, x0, method, max_iter=300).fun.max() < 0.1
    result = minimize(bowl, x0, bounds=(-5, 5), restarts="ipop", max_evaluations=1500, sigma=0.5)
    assert result.evaluations <= 1500 and result.fun.max() < 1e-6
    assert minimize(lambda x: 0 * bowl(x), x0).reasons == (Stop.FLAT,) * 2
    search = AskTell(x0, seed=1, bounds=(None, 0.5), free=torch.tensor([True, True, False]))
    while not search.done:
        search.tell(bowl(search.ask()))
        search = pickle.loads(pickle.dumps(search))
    assert search.result().x.round(decimals=2).tolist() == [[0.5, 0.5, 0]] * 2


def test_the_heads():
    labels = torch.arange(60) % 3
    embeddings = torch.randn(60, 8) + 4 * torch.eye(8)[labels]
    coded = ECOCHead(8, make_code("random", 3), learn_code=True, regularization=0.5)
    for head in SoftMMPHead(in_features=8, n_classes=3, n_components=2), coded:
        head.loss(embeddings, labels).backward()
        head.refine(embeddings, labels, "adam", max_iter=30, lr=0.05)
        scores, confidence = head.assess(embeddings)
        assert (scores.argmax(1) == labels).float().mean() > 0.9 and confidence.shape == (60,)
    before = coded.code.clone()
    assert coded.update_code() == (coded.code != before).sum()
    assert not coded.statistics.any()


def test_groups_and_rejection_by_command():
    x, y = flowers()
    x.assign(plot=np.arange(150) // 2, kind=y).to_csv("flowers.csv", index=False)
    files = ["--data", "flowers.csv", "--label", "kind"]
    columns = ["--groups", "plot", "--categorical", "bed", "--numeric", "0"]
    settings = ["max_iter=2", "model.map=mixed", "model.class_weight=balanced", "model.kernel=auto"]
    torch_optimizer = ["optimizer=torch", "optimizer._target_=torch.optim.RMSprop"]
    assert main(["train", *files, *columns, *settings, *torch_optimizer, "--out", "runs/one"]) == 0
    assert (
        main(["train", "--cfg", "job", "experiment=paper_softmmp_literal", "optimizer=custom"]) == 0
    )
    assert main(["train", "--show", "features=pretrained", "features.size=64"]) == 0
    rejection = ["--max-error", "0.3", "--certainty", "0.9"]
    assert main(["evaluate", "runs/one", *files, *rejection]) == 0
    assert main(["predict", "runs/one", "flowers.csv", "--out", "out.csv", *rejection]) == 0
    header = next(csv.reader(Path("out.csv").read_text().splitlines()))
    assert header == ["input", "label", "confidence", "reason"]
    assert main(["compare", "runs", "--out", "table.csv"]) == 0
    assert "test error (%)" in Path("table.csv").read_text()
    metrics = json.loads(Path("runs/one/metrics.json").read_text())
    assert (
        metrics["val_log_loss"] < 0.15
        and metrics["structure"]["map"] == "mixed"
        and metrics["columns"]
    )


def dated_flowers():
    x, y = load_iris(return_X_y=True, as_frame=True)
    notes = [f"seen near the {'old' if n % 2 else 'new'} gate {n % 70}" for n in range(150)]
    return x.assign(seen=pd.date_range("2024-01-01", periods=150, freq="7h"), note=notes), y


def test_callbacks_sets_drift_and_costs():
    x, y = dated_flowers()
    x, rounds, steps = x.drop(columns="note"), [], []
    settings = {
        "map": "network",
        "metric": "f1_macro",
        "kernel": "bfloat16",
        "n_features": "auto",
        **QUICK,
    }
    model = SoftMMPClassifier(**settings, max_evaluations=1000, max_seconds=600)

    def keep(kept):
        return lambda p: kept.append((p, {name: t.clone() for name, t in p.checkpoint.items()}))

    model.fit(x, y, callback=keep(rounds), map_callback=keep(steps))
    assert steps[-1][0].iteration == steps[-1][0].max_iter and "map/loss" in steps[-1][0].scalars
    assert rounds[-1][0].last and len(rounds[-1][0].generations["generation/best"]) == len(
        rounds[-1][0].steps
    )
    for _, checkpoint in steps[-2], rounds[0]:
        resumed = SoftMMPClassifier(**model.get_params()).fit(x, y, resume=checkpoint)
        assert np.array_equal(resumed.predict(x), model.predict(x))
    assert model.spent_[-1]["evaluations"] > 0 and model.metric_history_
    assert model.predict_set(x, max_miss={0: 0.2}, certainty=0.9).shape == (150, 3)
    assert model.explain(x, max_miss=0.2).sets.shape == (150, 3)
    assert len(model.held_out_) == 150 and 0 <= model.validation_.error < 0.06
    drift = model.drift(x.assign(**{"petal width (cm)": 9.0}))
    assert drift.alarm and "petal width (cm)" in drift.columns
    later = x.assign(**{"petal width (cm)": x["petal width (cm)"] + 0.01})
    assert model.recalibrate(later, y, groups=np.arange(150) // 2).score(x, y) > 0.96
    assert model.predict(x[:2].to_dict("records")).tolist() == [0, 0]
    costly = ECOCClassifier(costs={1: {2: 5}}, map="plain", hidden=4, **QUICK).fit(x, y)
    costly.save("model.safetensors")
    assert np.array_equal(load("model.safetensors").predict(x), costly.predict(x))


@pytest.mark.usefixtures("own_registries")
def test_text_dates_and_kinds_of_ones_own():
    x, y = dated_flowers()
    encoder = TableEncoder((), (), ["note"], None, "point", None).fit(x)
    assert (
        "Text: 'note'" in encoder.summary() and "Dates (hour, weekday): 'seen'" in encoder.summary()
    )
    assert encoder.transform(x).shape[0] == 150
    texts = ["yes please do", "no not now"] * 20
    assert SoftMMPClassifier(**QUICK).fit(texts, [1, 0] * 20).predict(["yes please"]).tolist() == [
        1
    ]

    @register_map
    class Halving(Map):
        NAME = "halving"
        factor: torch.Tensor

        @classmethod
        def suits(cls, data: MapData):
            return False

        @classmethod
        def fit_fold(cls, data, fold):
            scaled, _ = data.training_set(fold)
            return cls(scaling=data.scalings[fold], factor=0.5 / (scaled.std(0) + 1e-6))

        def transform(self, scaled):
            return scaled * self.factor

    @register_column_kind
    @dataclass(frozen=True)
    class Stars(ColumnKind):
        NAME = "stars"

        @classmethod
        def detect(cls, column: Column):
            return cls() if column.name == "stars" else None

        def parse(self, column):
            return column.cells.str.len().to_numpy(float), {}

    rated = pd.DataFrame({"stars": ["*" * (1 + k) for k in y], "size": x.iloc[:, 0]})
    assert SoftMMPClassifier(map="halving", **QUICK).fit(rated, y).score(rated, y) > 0.9


def test_a_sigma_for_each_variable():
    units = torch.tensor([1e-3, 1.0, 1e3], dtype=torch.float64)
    x0 = torch.zeros(2, 3, dtype=torch.float64)
    result = minimize(lambda x: (x / units - 1).square().sum(2), x0, sigma=units, max_iter=300)
    assert result.fun.max() < 1e-8 and result.reasons == (Stop.CONVERGED,) * 2
    assert Result(x0, x0[:, 0], 1, result.reasons, 5).evaluations == 5


def test_costs_and_calibration_by_command():
    x, y = dated_flowers()
    x.assign(key=np.arange(150), kind=y).to_csv("flowers.csv", index=False)
    Path("costs.csv").write_text("true,0,1,2\n1,1,0,4\n")
    files = ["--data", "flowers.csv", "--label", "kind"]
    columns = ["--text", "note", "--decimal", "point", "--ignore", "key", "--costs", "costs.csv"]
    quick = [
        "max_evaluations=30",
        "data.max_rows=null",
        "model.validation_fraction=0.5",
        "model.map=plain",
    ]
    assert main(["train", *files, *columns, *quick, "--max-miss", "0.2", "--out", "runs/one"]) == 0
    assert (
        main(["train", "--show", "-m", "experiment=optimizer_study", "max_seconds=3", "seed=0,1"])
        == 0
    )
    assert main(["train", "--show", "experiment=optimizer_study_ecoc"]) == 0
    x.assign(**{"petal width (cm)": x["petal width (cm)"] + 0.01}, kind=y).to_csv(
        "later.csv", index=False
    )
    assert (
        main(
            [
                "calibrate",
                "runs/one",
                "--data",
                "later.csv",
                "--label",
                "kind",
                "--out",
                "new.safetensors",
            ]
        )
        == 0
    )
    asked = ["--max-miss", "1=0.2", "--keep", "key", "--out", "out.csv"]
    assert main(["predict", "new.safetensors", "flowers.csv", *asked]) == 0
    header = next(csv.reader(Path("out.csv").read_text().splitlines()))
    assert {"input", "label", "confidence", "reason", "candidates", "key"} == set(header)
    assert main(["compare", "runs", "--out", "table.md", "--out", "curves.png"]) == 0
    metrics = json.loads(Path("runs/one/metrics.json").read_text())
    assert metrics["measure"] == "cost" and metrics["val_loss"] == metrics["val_cost"]
    assert metrics["evaluations"] <= 30 and metrics["streamed_rows"] is None and metrics["accepted"]
    assert Path("runs/one/held_out.csv").exists() and Path("runs/one/history.csv").exists()


@pytest.fixture
def own_registries(monkeypatch):
    monkeypatch.setattr("softmmp_torch.features.tables.COLUMN_KINDS", list(COLUMN_KINDS))
    yield
    MAPS.pop("halving", None)
