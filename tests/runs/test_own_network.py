"""`model=custom`: a network of one's own, trained end to end from the command line."""

import json
import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from PIL import Image
from torch import nn

from softmmp_torch import load
from softmmp_torch.custom.classifier import CustomClassifier

pytestmark = pytest.mark.usefixtures("no_pictures", "mine")
ROOT = Path(__file__).parents[2]
MINE = """
import torch
from sklearn.datasets import load_iris
from torch import nn


def flowers():
    x, y = load_iris(return_X_y=True)
    return torch.utils.data.TensorDataset(torch.tensor(x - x.mean(0)).float(), torch.tensor(y))


def tokens():
    x = torch.randint(12, (200, 4))
    x[0] = torch.tensor([0, 11, 0, 11])
    y = x[:, 0] % 2
    y[0] = 2  # A class of one row gets noise.
    return x, y


def tiny(width=6):
    return nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.1))


def embedding():
    return nn.Sequential(nn.Embedding(12, 8), nn.Flatten())


class Broken(nn.Module):
    def forward(self, x):
        return x.nothing
"""
TINY = "data=custom", "data._target_=mine.flowers", "model=custom", "model._target_=mine.tiny"
SMALL = "model=custom", "model._target_=examples.own_network.small"


@pytest.fixture
def mine(monkeypatch):
    Path("mine.py").write_text(MINE)
    monkeypatch.syspath_prepend(ROOT)
    sys.modules.pop("mine", None)
    yield
    sys.modules.pop("mine", None)


def metrics_of(folder):
    return json.loads(Path(folder, "metrics.json").read_text())


def loaded(folder):
    return load(folder, features=pickle.loads(Path(folder, "features.pickle").read_bytes()))


@pytest.mark.parametrize("head", ["softmmp", "ecoc", "linear"])
def test_the_defaults_have_under_three_percent_error_on_the_digits(softmmp, head):
    assert softmmp("train", *SMALL, f"model.head={head}", "--out", "run")[0] == 0
    metrics = metrics_of("run")
    assert metrics["test_error"] < 0.03
    assert (metrics["train_samples"], metrics["val_samples"]) == (958, 240)
    model = loaded("run")
    assert head in type(model.chain_.network.head).__name__.lower()
    noise = np.random.default_rng(0).uniform(0, 16, (100, 8, 8))
    assert np.median(model.familiarity(noise)) < 0.02


def test_the_held_out_rows_are_never_trained_on_and_are_scored_by_the_saved_network():
    trained = set()

    class Recorder(nn.Linear):
        def forward(self, x):
            trained.update(x[:, 0].tolist() if self.training else [])
            return super().forward(x)

    x = torch.randn(300, 4)
    model = CustomClassifier(module=Recorder(4, 5), max_iter=2, random_state=0)
    held_out = model.fit(x, x[:, 1] > 0).held_out_
    assert len(held_out) == 60
    assert trained == set(np.delete(x[:, 0].numpy(), held_out.index).tolist())
    highest = model.predict_proba(x[held_out.index]).max(1)
    np.testing.assert_allclose(highest, held_out["prediction_probability"], atol=1e-4)


def test_fresh_rows_do_not_drift_from_a_network_that_has_memorised_its_own():
    x = torch.randn(1200, 60)
    y = torch.arange(1200) % 2
    module = nn.Sequential(nn.Linear(60, 64), nn.ReLU(), nn.Linear(64, 2))
    model = CustomClassifier(module=module, keep="last", max_iter=10, random_state=0)
    model.fit(x[:500], y[:500])
    assert not model.drift(x[500:]).alarm
    assert model.drift(3 * x[500:]).alarm


def test_a_modules_own_loss_term_is_minimised_too(blobs):
    class Anchored(nn.Linear):
        def extra_loss(self, inputs, embeddings, labels):
            return 10 * (embeddings[:, 0].mean() - 1).square()

    x = torch.tensor(blobs[0] / 5).float()
    options = {"max_iter": 8, "keep": "last", "optimizer_options": {"lr": 0.05}}
    model = CustomClassifier(module=Anchored(4, 5), random_state=0, **options).fit(x, blobs[1])
    assert model.features_(x)[:, 0].mean().item() == pytest.approx(1, abs=0.1)


def test_class_weights_steer_the_batches():
    seen = []

    class Counter(nn.Linear):
        def extra_loss(self, inputs, embeddings, labels):
            seen.extend(labels.tolist() if self.training else [])
            return embeddings.new_zeros(())

    model = CustomClassifier(module=Counter(2, 2), max_iter=1, class_weight={1: 3}, random_state=0)
    model.fit(torch.randn(200, 2), torch.arange(200) % 2)
    assert np.mean(seen) == pytest.approx(0.75, abs=0.03)


def test_the_ecoc_heads_codewords_move(digits):
    flips = []
    module = nn.Sequential(nn.Flatten(), nn.Linear(64, 3))
    model = CustomClassifier(module=module, head="ecoc", max_iter=8, keep="last", random_state=0)
    model.fit(*digits, callback=lambda progress: flips.append(progress.scalars["code/flips"]))
    assert flips[0] == 0 < flips[4] == flips[-1]


def test_every_optimizer_trains_the_network_and_compare_lists_them(softmmp):
    names = "gd,adam,lbfgs,cmaes,hybrid,cmaes_reference,torch,custom"
    module = "model._target_=torch.nn.Linear", "+model.in_features=4", "+model.out_features=3"
    options = *module, "max_iter=2", "model.head=linear", f"optimizer={names}"
    assert softmmp("train", "-m", *TINY[:-1], *options, "--out", "sweep")[0] == 0
    for folder in Path("sweep").glob("*_optimizer=*"):
        assert metrics_of(folder)["objective"] < metrics_of(folder)["objective_start"], folder
    hybrid = yaml.safe_load(Path("sweep/4_optimizer=hybrid/config.yaml").read_text())
    assert hybrid["optimizer"]["sigma"] is None  # It follows from the module's size.
    assert loaded("sweep/6_optimizer=torch").optimizer == "torch.optim.adamw.AdamW"
    softmmp("compare", "sweep", "--out", "table.csv")
    assert pd.read_csv("table.csv")["optimizer"].tolist() == names.split(",")


@pytest.mark.parametrize("choice", ["model.head=ecoc", "optimizer=hybrid"])
def test_a_resumed_run_ends_as_the_unbroken_one(softmmp, interrupt_once, choice):
    command = "train", *TINY, choice, "max_iter=4", "model.keep=last", "checkpoint_seconds=0"
    softmmp(*command, "--out", "whole")
    interrupt_once(1)
    assert softmmp(*command, "--out", "broken")[0] == 130
    config = Path("broken/config.yaml")
    before = config.read_text()
    config.write_text(before.replace("  head:", "  width: 7\n  head:"))
    assert "changed after the checkpoint" in softmmp("train", "--resume", "broken")[2]
    config.write_text(before)
    assert "Resuming at iteration 1." in softmmp("train", "--resume", "broken")[2]
    x = torch.randn(20, 4)
    np.testing.assert_array_equal(*(loaded(run).predict_proba(x) for run in ("whole", "broken")))


def test_the_seed_decides_the_first_weights(softmmp):
    softmmp("train", "-m", *TINY, "max_iter=0", "seed=0,1", "--out", "sweep")
    first, second = (loaded(run).features_[0].weight for run in Path("sweep").glob("*_seed=*"))
    assert not torch.equal(first, second)


def test_a_budget_ends_the_run_after_whole_epochs_of_enough_steps(softmmp):
    softmmp("train", *TINY, "max_evaluations=50", "--out", "run")
    assert (metrics_of("run")["iterations"], metrics_of("run")["evaluations"]) == (3, 48)


def test_whole_numbers_reach_an_embedding(softmmp):
    data = "data=custom", "data._target_=mine.tokens"
    softmmp("train", *data, "model=custom", "model._target_=mine.embedding", "--out", "run")
    assert metrics_of("run")["test_error"] < 0.1


def test_a_table_with_categories_and_missing_values_predicts_only_with_its_code(softmmp):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"size": 1e6 + 1e3 * rng.normal(size=300)})
    table["colour"] = rng.choice(["red", "green"], 300)
    table["other"] = np.where(rng.random(300) < 0.2, np.nan, rng.random(300))
    table["kind"] = np.where((table["size"] > 1e6) == (table["colour"] == "red"), "yes", "no")
    table[:240].to_csv("train.csv", index=False)
    table[240:][["kind", "other", "colour", "size"]].to_csv("later.csv", index=False)
    model = "model=custom", "model._target_=examples.own_network.perceptron"
    softmmp("train", "--data", "train.csv", "--label", "kind", *model, "max_iter=8", "--out", "run")

    status, _, errors = softmmp("predict", "run", "later.csv")
    assert status == 1
    assert "--features run/features.pickle" in errors
    code = "--features", "run/features.pickle"
    softmmp("predict", "run", "later.csv", *code, "--out", "labels.csv")
    error = np.mean(pd.read_csv("labels.csv")["label"].to_numpy() != table["kind"][240:].to_numpy())
    assert error < 0.15
    report = softmmp("evaluate", "run", "--data", "later.csv", "--json", *code)[1]
    assert json.loads(report)["error"] == pytest.approx(error)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_folder_of_images_keeps_its_channels(softmmp, channels):
    rng = np.random.default_rng(0)
    for number in range(60):
        pixels = rng.integers(100, size=(6, 6, channels), dtype=np.uint8)
        pixels[..., 0] += np.uint8(150 * (number % 2))
        folder = Path("images", ["dull", "bright"][number % 2])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.squeeze()).save(folder / f"{number}.png")
    Image.new("L", (7, 7)).save("large.png")
    options = f"+model.channels={channels}", "+model.width=2", "max_iter=3"
    assert softmmp("train", "--data", "images", *SMALL, *options, "--out", "run")[0] == 0
    inputs = "images/dull/0.png", "large.png", "images/bright/1.png"
    _, output, errors = softmmp("predict", "run", *inputs, "--features", "run/features.pickle")
    assert [line.split(",")[1] for line in output.splitlines()[1:]] == ["dull", "bright"]
    assert "large.png: The module takes images of one size" in errors


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model._target_=mine.Broken", "failed on a batch [64, 4]: 'Tensor' object has no"),
        ("model._target_=mine.flowers", "must give an nn.Module"),
        ("model.width=3", "as in +model.width="),
        ("model.head=cosine", "head must be one of"),
        ("model.validation_fraction=0", "validation_fraction must be a number, above 0"),
        ("features=gradient", "would have no effect"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_folder(softmmp, override, message):
    status, _, errors = softmmp("train", *TINY, override, "--out", "run")
    assert status == 1
    assert message in errors.splitlines()[-1]
    assert not Path("run").exists()
