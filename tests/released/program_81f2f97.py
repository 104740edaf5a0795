"""A user's program, written against commit 81f2f97. It must run unchanged for good."""

import csv
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import load_iris

from softmmp_torch import ECOCClassifier, SoftMMPClassifier, TableEncoder, load
from softmmp_torch.cli import main
from softmmp_torch.features.tables import Column, ColumnKind, register_column_kind
from softmmp_torch.maps import Map, MapData, register_map
from softmmp_torch.optim import Result, Stop, minimize

QUICK = {"max_iter": 2, "validation_fraction": 0.5, "random_state": 0}


def flowers():
    x, y = load_iris(return_X_y=True, as_frame=True)
    notes = [f"seen near the {'old' if n % 2 else 'new'} gate {n % 70}" for n in range(150)]
    return x.assign(seen=pd.date_range("2024-01-01", periods=150, freq="7h"), note=notes), y


def classifiers():
    x, y = flowers()
    x, rounds, steps = x.drop(columns="note"), [], []
    settings = {"map": "network", "metric": "f1_macro", "kernel": "bfloat16", "n_features": "auto", **QUICK}
    model = SoftMMPClassifier(**settings, max_evaluations=1000, max_seconds=600)

    def keep(kept):
        return lambda p: kept.append((p, {name: t.clone() for name, t in p.checkpoint.items()}))

    model.fit(x, y, callback=keep(rounds), map_callback=keep(steps))
    assert steps[-1][0].step == steps[-1][0].steps and "map/loss" in steps[0][0].scalars
    assert rounds[-1][0].last and len(rounds[-1][0].generations["generation/best"]) == len(
        rounds[-1][0].steps
    )
    for _, checkpoint in steps[-2], rounds[0]:
        resumed = SoftMMPClassifier(**model.get_params()).fit(x, y, resume=checkpoint)
        assert np.array_equal(resumed.predict(x), model.predict(x))
    assert model.spent_[-1]["evaluations"] > 0 and model.metric_history_
    assert model.predict_set(x, max_miss={0: 0.2}, certainty=0.9).shape == (150, 3)
    assert model.explain(x, max_miss=0.2).sets.shape == (150, 3)
    assert len(model.held_out_) == 150 and 0 <= model.validation_.error < 0.3
    drift = model.drift(x.assign(**{"petal width (cm)": 9.0}))
    assert drift.alarm and "petal width (cm)" in drift.columns
    later = x.assign(**{"petal width (cm)": x["petal width (cm)"] + 0.01})
    assert model.recalibrate(later, y, groups=np.arange(150) // 2).score(x, y) > 0.8
    assert model.predict(x[:2].to_dict("records")).tolist() == [0, 0]
    costly = ECOCClassifier(costs={1: {2: 5}}, map="plain", hidden=4, **QUICK).fit(x, y)
    costly.save("model.safetensors")
    assert np.array_equal(load("model.safetensors").predict(x), costly.predict(x))


def encoders():
    x, y = flowers()
    encoder = TableEncoder((), (), ["note"], None, "point", None).fit(x)
    assert "Text: 'note'" in encoder.summary() and "Dates (hour, weekday): 'seen'" in encoder.summary()
    assert encoder.transform(x).shape[0] == 150
    texts = ["yes please do", "no not now"] * 20
    assert SoftMMPClassifier(**QUICK).fit(texts, [1, 0] * 20).predict(["yes please"]).tolist() == [1]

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
            return cls() if column.name == "stars of 81f2f97" else None

        def parse(self, column):
            return column.cells.str.len().to_numpy(float), {}

    rated = pd.DataFrame({"stars of 81f2f97": ["*" * (1 + k) for k in y], "size": x.iloc[:, 0]})
    assert SoftMMPClassifier(map="halving", **QUICK).fit(rated, y).score(rated, y) > 0.9


def optimizers():
    units = torch.tensor([1e-3, 1.0, 1e3], dtype=torch.float64)
    x0 = torch.zeros(2, 3, dtype=torch.float64)
    result = minimize(lambda x: (x / units - 1).square().sum(2), x0, sigma=units, max_iter=300)
    assert result.fun.max() < 1e-8 and result.reasons == (Stop.CONVERGED,) * 2
    assert Result(x0, x0[:, 0], 1, result.reasons, 5).evaluations == 5


def commands():
    x, y = flowers()
    x.assign(key=np.arange(150), kind=y).to_csv("flowers.csv", index=False)
    Path("costs.csv").write_text("true,0,1,2\n1,1,0,4\n")
    files = ["--data", "flowers.csv", "--label", "kind"]
    columns = ["--text", "note", "--decimal", "point", "--ignore", "key", "--costs", "costs.csv"]
    quick = ["max_evaluations=30", "data.max_rows=null", "model.validation_fraction=0.5", "model.map=plain"]
    assert main(["train", *files, *columns, *quick, "--max-miss", "0.2", "--out", "runs/one"]) == 0
    assert main(["train", "--show", "-m", "experiment=optimizer_study", "max_seconds=3", "seed=0,1"]) == 0
    assert main(["train", "--show", "experiment=optimizer_study_ecoc"]) == 0
    x.assign(**{"petal width (cm)": x["petal width (cm)"] + 0.01}, kind=y).to_csv("later.csv", index=False)
    assert (
        main(["calibrate", "runs/one", "--data", "later.csv", "--label", "kind", "--out", "new.safetensors"])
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


if __name__ == "__main__":
    for part in classifiers, encoders, optimizers, commands:
        part()
