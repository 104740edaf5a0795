"""A user's program, written against the first release (commit 82a5111). It must run unchanged for good."""

import csv
import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import load_digits, load_iris
from sklearn.pipeline import make_pipeline

from softmmp_torch import ECOCClassifier, GradientFeatures, SoftMMPClassifier, load
from softmmp_torch.cli import main
from softmmp_torch.ecoc import make_code
from softmmp_torch.nn import DiagonalMixture, ECOCHead, PseudoProbability, SoftMMPLoss
from softmmp_torch.optim import Result, Stop, minimize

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


def classifiers():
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
                (p.iteration, p.last, p.scalars["error/val"], {n: t.clone() for n, t in p.checkpoint.items()})
            ),
        )
        model.save("model.safetensors")
        probabilities, confidence = load("model.safetensors").assess(images)
        assert model.score(images, labels) > 0.8
        assert np.array_equal(
            model.classes_[probabilities.argmax(1)], model.predict(model.features_.transform(images))
        )
        assert np.array_equal(confidence, pickle.loads(pickle.dumps(model)).confidence(images))
        assert np.mean(confidence >= model.reject_threshold(max_error=0.3)) > 0.5
        assert model.n_iter_ == model.history_[-1]["iteration"] >= model.best_iteration_
        assert model.validation_.error < 0.5 < model.multiply_adds()
        assert np.array_equal(
            model.fit(images, labels, np.ones(200), resume=seen[1][3]).predict_proba(images), probabilities
        )
    assert model.code_.shape == (10, model.structure_["n_bits"])
    pipeline = make_pipeline(
        GradientFeatures(image_shape=(8, 8)), SoftMMPClassifier("gd", max_iter=1, scaling="shared")
    )
    assert pipeline.fit(images.reshape(200, 64), labels)[-1].pseudo_proba(
        pipeline[0].transform(images)
    ).shape == (200, 10)


def optimizers():
    for method in "cmaes", "hybrid", "adam", "gd", "cmaes_reference":
        result = minimize(
            lambda x: (x - 1).square().sum(2), torch.zeros(2, 3), method, max_iter=300, seed=1, check_every=5
        )
        assert (
            isinstance(result, Result)
            and result.x.shape == (2, 3)
            and result.fun.max() < 0.1
            and result.iterations <= 300
        )
    assert minimize(lambda x: x.square().sum(2), torch.ones(1, 2).double(), restarts=2).reasons == (
        Stop.CONVERGED,
    )


def modules():
    embeddings, targets = torch.randn(32, 16), torch.arange(32) % 10
    mixture = DiagonalMixture(n_classes=10, n_components=2, n_features=16)
    SoftMMPLoss(10)(PseudoProbability(10)(mixture(embeddings)), targets).backward()
    head = ECOCHead(16, make_code("hadamard", n_classes=10), 4, "likelihood", False)
    head.loss(embeddings, targets).backward()
    assert mixture.means.grad.any() and head.weights.grad.any()
    assert [part.shape for part in head.assess(embeddings)] == [(32, 10), (32,)]
    assert head.state_dict().keys() == {"weights", "biases", "out_weights", "out_biases", "code"}


def commands():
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
        assert main(["train", *files, "--out", f"runs/{name}", f"model={name}", *run, *settings]) == 0
    assert main(["train", *files, "--out", "runs/sweep", "-m", "optimizer=gd,cmaes", "max_iter=1"]) == 0
    assert (
        main(["train", "--show", "experiment=paper_softmmp", "features=raw", "data=usps", "preset.sigma=0.1"])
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
            ["predict", "runs/softmmp", "iris.csv", "--out", "out.csv", "--top-k", "1", "--max-error", "0.2"]
        )
        == 0
    )
    header = next(csv.reader(Path("out.csv").read_text().splitlines()))
    assert header[:5] == ["input", "label", "confidence", "top1", "top1_probability"]
    assert (pd.read_csv("out.csv")["top1"] == load("runs/softmmp").predict(frame)).all()
    assert json.loads(Path("runs/softmmp/metrics.json").read_text())["test_error"] < 0.1


if __name__ == "__main__":
    for part in classifiers, optimizers, modules, commands:
        part()
