"""A user's program, written against commit 1384954. It must run unchanged for good."""

import csv
import json
import pickle
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits, load_iris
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
from softmmp_torch.nn import ECOCHead, SoftMMPHead
from softmmp_torch.optim import AskTell, Optimizer, State, Stop, gradient, minimize

QUICK = {"max_iter": 2, "validation_fraction": 0.5, "random_state": 0}


def flowers():
    x, y = load_iris(return_X_y=True, as_frame=True)
    return x.assign(site=np.where(np.arange(150) % 2, "north", "south"), bed=np.arange(150) % 3), y


def classifiers():
    x, y = flowers()
    for kind in "plain", "pooled", "mixed", "evidence":
        encoder = TableEncoder(["bed"], [0])
        model = SoftMMPClassifier(map=kind, features=encoder, class_weight={0: 2}, kernel="float32", **QUICK)
        model.fit(x, y, groups=np.arange(150) // 2)
        assert model.structure_["map"] == kind
        assert model.score(x, y) > 0.8
    threshold = model.reject_threshold(0.3, certainty=0.9)
    verdicts = model.explain(x.assign(site="moon")[:1], threshold)
    assert (verdicts.reason.tolist(), verdicts.column.tolist()) == (["unfamiliar"], ["site"])
    assert verdicts.probabilities.shape == (1, 3) and verdicts.confidence < threshold
    assert 0.3 < model.familiarity(x).mean() < 0.8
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


def encoders():
    images, labels = load_digits().images[:90], load_digits().target[:90] % 2
    profiles = FunctionTransformer(lambda images: images.sum(1))
    backbone = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(3), torch.nn.Flatten())
    for features, own in (
        (GradientFeatures(clean_paper=False), None),
        (RawPixels(), None),
        (profiles, profiles),
        (PretrainedFeatures(backbone, 16, 64, None, "cpu"), backbone),
    ):
        model = ECOCClassifier(features=features, map="plain", hidden=4, code_objective="margin", **QUICK)
        model.fit(images, labels).save("model.safetensors")
        assert np.allclose(load("model.safetensors", own).confidence(images), model.confidence(images))


class Descent:
    def init(self, x0, free):
        return State(x0, free, torch.zeros(len(x0), dtype=torch.bool))

    def step(self, objective, state, generator, iteration):
        return State(state.x - 0.1 * gradient(objective, state.x), state.free, state.stopped)


def optimizers():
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


def modules():
    labels = torch.arange(60) % 3
    embeddings = torch.randn(60, 8) + 4 * torch.eye(8)[labels]
    coded = ECOCHead(8, make_code("random", 3), learn_code=True, regularization=0.5)
    for head in SoftMMPHead(in_features=8, n_classes=3, n_components=2), coded:
        head.loss(embeddings, labels).backward()
        head.refine(embeddings, labels, "adam", max_iter=30, lr=0.05)
        scores, confidence = head.assess(embeddings)
        assert (scores.argmax(1) == labels).float().mean() > 0.9 and confidence.shape == (60,)
    assert coded.update_code() >= 0


def commands():
    x, y = flowers()
    x.assign(plot=np.arange(150) // 2, kind=y).to_csv("flowers.csv", index=False)
    files = ["--data", "flowers.csv", "--label", "kind"]
    columns = ["--groups", "plot", "--categorical", "bed", "--numeric", "0"]
    settings = ["max_iter=2", "model.map=mixed", "model.class_weight=balanced", "model.kernel=auto"]
    torch_optimizer = ["optimizer=torch", "optimizer._target_=torch.optim.RMSprop"]
    assert main(["train", *files, *columns, *settings, *torch_optimizer, "--out", "runs/one"]) == 0
    assert main(["train", "--cfg", "job", "experiment=paper_softmmp_literal", "optimizer=custom"]) == 0
    assert main(["train", "--show", "features=pretrained", "features.size=64"]) == 0
    rejection = ["--max-error", "0.3", "--certainty", "0.9"]
    assert main(["evaluate", "runs/one", *files, *rejection]) == 0
    assert main(["predict", "runs/one", "flowers.csv", "--out", "out.csv", *rejection]) == 0
    header = next(csv.reader(Path("out.csv").read_text().splitlines()))
    assert header == ["input", "label", "confidence", "reason"]
    assert main(["compare", "runs", "--out", "table.csv"]) == 0
    assert "test error (%)" in Path("table.csv").read_text()
    metrics = json.loads(Path("runs/one/metrics.json").read_text())
    assert metrics["val_log_loss"] < 1 and metrics["structure"]["map"] == "mixed" and metrics["columns"]


if __name__ == "__main__":
    for part in classifiers, encoders, optimizers, modules, commands:
        part()
