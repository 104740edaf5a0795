import json
import pickle
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy import sparse
from sklearn.datasets import load_wine
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset

from softmmp_torch import SoftMMPClassifier, load
from softmmp_torch.features import own
from softmmp_torch.readers.images import read_image
from softmmp_torch.runs.monitor import Monitor
from softmmp_torch.runs.targets import custom_features

pytestmark = pytest.mark.usefixtures("no_pictures")
QUICK = "max_iter=2", "model.map=plain", "model.validation_fraction=0.5"
SETTINGS = {"max_iter": 0, "map": "plain", "validation_fraction": 0.5, "random_state": 0}
WINES = "data=custom", "data._target_=mine.Wines"
PCA = "features=custom", "features._target_=sklearn.decomposition.PCA"
MINE = """
import csv
import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_digits, load_wine
from sklearn.preprocessing import FunctionTransformer
from torch import nn

class Wines(torch.utils.data.Dataset):
    def __init__(self, rows=178, skip=0):
        x, y = load_wine(return_X_y=True)
        order = np.random.permutation(178)[skip : skip + rows]
        self.items = list(zip(torch.tensor(x[order]), y[order]))
    def __len__(self): return len(self.items)
    def __getitem__(self, index): return self.items[index]

class Digits(torch.utils.data.Dataset):
    def __init__(self, root, transform=None, download=False):
        assert download and root.endswith("sets")
        self.digits, self.transform = load_digits(n_class=3), transform or (lambda image: image)
    def __len__(self): return 150
    def __getitem__(self, index):
        image = Image.fromarray((15 * self.digits.images[index]).astype("uint8"))
        return self.transform(image), self.digits.target[index]

class Backbone(nn.Sequential):
    def __init__(self, channels=1):
        pooling = nn.AdaptiveAvgPool2d(4)
        super().__init__(nn.Conv2d(channels, 2, 3), nn.Dropout(), pooling, nn.Flatten())

def pair(path): return load_wine(return_X_y=True, as_frame=True)
def records():
    with open("table.csv", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return rows, [row.pop("kind") for row in rows]

class Keeper:
    def fit(self, table): self.table = table
    def transform(self, table): return table.to_numpy(float)

class Halving:
    def __init__(self, start): self.start = start
    def __call__(self, step): return self.start / 2**step

class Scheduled(torch.optim.SGD):
    def __init__(self, parameters, schedule): super().__init__(parameters, lr=schedule(1))

def loader(): return torch.utils.data.DataLoader(Wines(), 16, shuffle=True)
def three(): return 3
def unsaveable(): return FunctionTransformer(lambda x: x)
"""


@pytest.fixture(autouse=True)
def _own_module():
    Path("mine.py").write_text(MINE)
    yield
    sys.modules.pop("mine", None)


def metrics(folder):
    return json.loads(Path(folder, "metrics.json").read_text())


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def test_a_dataset_gives_the_model_and_the_answers_of_its_arrays():
    x, y = load_wine(return_X_y=True)
    wanted = SoftMMPClassifier(**SETTINGS).fit(x, y)
    pairs = TensorDataset(torch.tensor(x), torch.tensor(y))
    model = SoftMMPClassifier(**SETTINGS).fit(pairs)
    for given in pairs, TensorDataset(torch.tensor(x)), Stream(list(x)):
        np.testing.assert_array_equal(model.predict_proba(given), wanted.predict_proba(x))
        np.testing.assert_array_equal(model.predict(given), wanted.predict(x))
    assert model.score(pairs) == wanted.score(x, y)
    with pytest.raises(ValueError, match="3 parts"):
        model.predict(TensorDataset(*pairs.tensors, pairs.tensors[1]))


def test_a_dataset_may_hold_pictures_of_any_size_tensors_of_one_channel_or_records(digits):
    images, y = digits[0][:90], digits[1][:90] % 2
    pictures = [Image.fromarray((15 * image).astype("uint8")) for image in images]
    pictures[1] = pictures[1].resize((12, 16))
    records = [{"size": torch.tensor(k + n / 500), "ward": "AB"[k]} for n, k in enumerate(y)]
    for inputs in pictures, torch.tensor(images)[:, None], records:
        dataset = Stream(list(zip(inputs, np.array(["even", "odd"])[y], strict=True)))
        assert SoftMMPClassifier(**SETTINGS).fit(dataset).score(dataset) > 0.9


def test_a_module_is_frozen_and_only_its_own_weights_load():
    x, y = load_wine(return_X_y=True)
    module = nn.Sequential(nn.BatchNorm1d(13), nn.Dropout(), nn.Linear(13, 9))
    before = pickle.loads(pickle.dumps(module)).eval()
    model = SoftMMPClassifier(features=module, **SETTINGS).fit(x, y)
    wanted = before(torch.tensor(x).float()).detach().numpy()
    np.testing.assert_allclose(model.encoder_.transform(x), wanted, atol=1e-4)
    assert module.training
    model.save("model")
    np.testing.assert_array_equal(load("model", features=module).confidence(x), model.confidence(x))
    nn.init.zeros_(module[2].bias)
    with pytest.raises(ValueError, match="other weights"):
        load("model", features=module)


def test_a_run_takes_a_dataset_a_test_set_and_a_pair(softmmp):
    test = "data.test._target_=mine.Wines", "+data.test.skip=100"
    _, _, errors = softmmp("train", *WINES, "+data.rows=110", *test, *QUICK, "--out", "a")
    assert "10 of the 110 samples" in errors
    assert (metrics("a")["train_samples"], metrics("a")["test_samples"]) == (100, 78)
    softmmp("train", "data=custom", "data._target_=mine.pair", "+data.path=x", *QUICK, "--out", "b")
    assert (metrics("b")["test_samples"], "proline" in metrics("b")["columns"]) == (36, True)


def test_a_sweep_of_own_code_resumes_and_is_compared(softmmp, monkeypatch):
    features = *PCA, "+features.n_components=2,6", "+features.svd_solver=randomized"
    sweep = "train", "-m", *WINES, *features, *QUICK, "checkpoint_seconds=0", "--out"
    softmmp(*sweep, "whole")
    report = Monitor.__call__

    def interrupted(self, progress):
        report(self, progress)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Monitor, "__call__", interrupted)
        assert softmmp(*sweep, "cut${short}")[0] == 130
    assert softmmp("train", "--resume", "cut${short}")[0] == 0
    for job in Path("whole").glob("*/metrics.json"):
        resumed = metrics(Path("cut${short}", job.parent.name))
        assert resumed["test_log_loss"] == metrics(job.parent)["test_log_loss"]
    assert re.search(r"features.n_components.*\n.*\n2 .*\n6 ", softmmp("compare", "whole")[1])


def test_a_transformer_gets_a_files_numbers_and_its_pickle_is_opened_only_when_named(
    softmmp, blobs, monkeypatch
):
    table = pd.DataFrame(blobs[0].round(2), columns=list("abcd")).assign(label=blobs[1])
    table.insert(0, "id", range(300))
    table.to_csv("table.csv", index=False, sep=";", decimal=",")
    for count in 2, 3:
        features = *PCA, f"+features.n_components={count}"
        softmmp("train", "--data", "table.csv", *features, *QUICK, "--out", f"run {count}")
    pca = pickle.loads(Path("run 3/features.pickle").read_bytes())
    assert pca.feature_names_in_.tolist() == list("abcd")
    np.testing.assert_allclose(pca.mean_, blobs[0].mean(0), atol=0.5)

    with monkeypatch.context() as patch:
        patch.setattr(pickle, "loads", pytest.fail)
        status, _, refusal = softmmp("predict", "run 3", "table.csv")
        wrong = softmmp("predict", "run 3", "table.csv", "--features", "run 2/features.pickle")
    assert (status, wrong[0], "was not trained with" in wrong[2]) == (1, 1, True)
    advice = shlex.split(refusal.partition("name it: ")[2])
    lines = softmmp("predict", "run 3", "table.csv", *advice)[1].splitlines()[1:]
    wanted = load("run 3", features=pca).predict(table)
    assert [int(line.split(",")[1]) for line in lines] == wanted.tolist()

    table[list("abcd")] += 0.03
    table.to_csv("later.csv", index=False)
    both = "--features", "run 2/features.pickle", *advice
    assert softmmp("compare", "run 2", "run 3", "--data", "later.csv", *both)[0] == 0


def test_a_transformer_gets_the_same_table_from_a_file_and_from_own_code(softmmp, table):
    features = "features=custom", "features._target_=mine.Keeper", *QUICK
    softmmp("train", "--data", table, *features, "--out", "a")
    softmmp("train", "data=custom", "data._target_=mine.records", *features, "--out", "b")
    kept = (pickle.loads(Path(run, "features.pickle").read_bytes()).table for run in "ab")
    pd.testing.assert_frame_equal(*(each.reset_index(drop=True) for each in kept))


def test_a_run_takes_a_loader(softmmp):
    softmmp("train", "data=custom", "data._target_=mine.loader", *QUICK, "--out", "run")
    assert metrics("run")["train_samples"] + metrics("run")["test_samples"] == 178


def test_a_list_becomes_a_tuple_where_the_target_takes_one():
    scaler = {"_target_": "sklearn.preprocessing.RobustScaler", "quantile_range": [10, 90]}
    patches = {"_target_": "sklearn.feature_extraction.image.PatchExtractor", "patch_size": [2, 2]}
    pipeline = {"_target_": "sklearn.pipeline.Pipeline", "steps": [["scaler", scaler]]}
    assert custom_features(scaler).quantile_range == (10, 90)
    assert custom_features(patches).patch_size == (2, 2)
    assert custom_features(pipeline).fit(np.arange(11.0)[:, None])[0].scale_ == 8


def test_a_target_among_an_optimizers_settings_is_built(softmmp, table):
    train = "train", "--data", table, "optimizer=torch", *QUICK
    schedule = "+optimizer.schedule._target_=mine.Halving", "+optimizer.schedule.start=0.5"
    softmmp(*train, "optimizer._target_=mine.Scheduled", *schedule, "--out", "a")
    softmmp(*train, "optimizer._target_=torch.optim.SGD", "optimizer.lr=0.25", "--out", "b")
    assert load("a").history_ == load("b").history_
    assert "_target_: mine.Halving" in Path("a/config.yaml").read_text()


@pytest.mark.parametrize(("rows", "columns"), [(300, 2**20), (20_000, 2**16)])
def test_wide_sparse_features_are_refused_while_they_are_sparse(rows, columns, monkeypatch):
    monkeypatch.setattr(sparse.csr_array, "toarray", pytest.fail)
    features = FunctionTransformer(lambda x: sparse.csr_array((len(x), columns)))
    with pytest.raises(ValueError, match="in the features of FunctionTransformer, over the limit"):
        SoftMMPClassifier(features=features).fit(np.zeros((rows, 1)), np.arange(rows) % 2)


def test_sparse_features_are_made_dense_a_slice_at_a_time(blobs, monkeypatch):
    encoder = own.WrappedTransformer(FunctionTransformer(sparse.coo_array)).fit(blobs[0])
    monkeypatch.setattr(own, "MAX_VALUES", 400)  # The whole would be refused.
    parts = encoder.encode_slices(blobs[0], 100, torch.device("cpu"))
    np.testing.assert_array_equal(torch.cat(list(parts)), blobs[0])


def test_a_table_past_max_rows_is_held_whole_for_a_transformer(softmmp, table):
    train = "train", "--data", table, *PCA, "data.max_rows=100", *QUICK
    softmmp(*train, "--out", "run")
    assert (metrics("run")["train_samples"], metrics("run")["streamed_rows"]) == (240, None)
    assert "--text-model cannot apply" in softmmp(*train, "--text-model", "any")[2]


def test_a_transformer_of_rows_gets_images_flat(softmmp):
    softmmp("train", *PCA, "+features.n_components=8", "data.per_class=20", *QUICK, "--out", "run")
    assert metrics("run")["test_error"] < 0.25


@pytest.mark.parametrize("as_tensors", [True, False])
def test_a_backbone_trained_on_a_dataset_reads_image_files(as_tensors, softmmp, digits):
    data = "data=custom", "data._target_=mine.Digits", "data.root=sets"
    features = "features=custom", "features._target_=mine.Backbone"
    to_tensor = "+data.transform._target_=torchvision.transforms.ToTensor"
    extra = to_tensor if as_tensors else "+features.channels=3"
    assert softmmp("train", *data, *features, extra, *QUICK, "--out", "run")[0] == 0
    for row in np.flatnonzero(digits[1] < 3)[200:240]:
        Path(f"images/{digits[1][row]}").mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray((15 * digits[0][row]).astype("uint8"))
        picture.save(f"images/{digits[1][row]}/{row}.png")
    named = "--features", "run/features.pickle"
    report = json.loads(softmmp("evaluate", "run", "--data", "images", "--json", *named)[1])
    assert report["error"] < 0.3


@pytest.mark.parametrize("channels", [1, 3])
def test_a_backbone_of_8_bit_tensors_reads_a_16_bit_file(channels):
    pixels = np.arange(16, dtype=np.uint16).reshape(4, 4)
    tensors = torch.tensor(pixels / 255).expand(2, channels, 4, 4)
    encoder = own.FrozenModule(nn.Flatten()).fit(tensors)
    Image.fromarray(257 * pixels).save("deep.png")
    features = encoder.transform([read_image(Path("deep.png"), encoder.in_colour)])
    np.testing.assert_allclose(features[0], tensors[0].flatten(), atol=1e-6)


def test_files_are_refused_by_a_backbone_that_saw_normalised_tensors(digits):
    tensors = torch.tensor(digits[0][:60, None]) / 8 - 1
    model = SoftMMPClassifier(features=nn.Flatten(), **SETTINGS).fit(tensors, digits[1][:60] % 2)
    with pytest.raises(ValueError, match="same transform"):
        model.predict(digits[0][:5])


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("data=custom", "data._target_=my_package"),
        ("data=custom data._target_=mine.Beers", "mine.Beers cannot be imported"),
        ("data=custom data._target_=mine.three", "mine.three failed: It must give a Dataset"),
        ("data=custom data._target_=mine.Wines +data.row=3", "mine.Wines failed.*'row'"),
        ("data=custom data._target_=mine.Wines data.rows=3", "takes a plus"),
        ("data=custom data._target_=mine:Wines", r"data._target_=mine\.Wines"),
        ("optimizer=torch +optimizer.lr2._target_=mine:three", r"lr2._target_=mine\.three"),
        ("+model.foo=3", r"no setting 'foo'\. --show lists those it has\.$"),
        ("+model.n_bits=3", "belongs to model=ecoc"),
        ("data._target_=mine.Wines", "goes with data=custom"),
        ("+features._target_=mine.Backbone", "goes with features=custom"),
        ("features=custom features._target_=mine.three", "mine.three must give a transformer"),
        ("features=custom features._target_=mine.unsaveable", "cannot be saved"),
        ("features=custom features._target_=mine.Backbone", r"batch \[32, 3, 224, 224\]"),
    ],
)
def test_a_wrong_target_gets_one_line(overrides, words, softmmp):
    status, _, errors = softmmp("train", *overrides.split())
    assert (status, errors.count("\n")) == (1, 1)
    assert re.search(words, errors)
    assert not list(Path().glob("runs/*"))


def test_the_refusal_of_a_label_that_hydra_cannot_spell_shows_a_way_that_works(softmmp, blobs):
    labels = np.where(blobs[1] > 0, "<=50K", ">50K")
    pd.DataFrame(blobs[0]).add_prefix("x").assign(label=labels).to_csv("t.csv", index=False)
    train = "train", "--data", "t.csv", *QUICK, "--out", "run"
    refusal = softmmp(*train, "+model.class_weight={>50K:3}")[2]
    assert softmmp(*train, *shlex.split(refusal.rpartition("labels: ")[2]))[0] == 0
    weights = load("run").chain_.decision.log_class_weights.exp()
    assert (weights[1] / weights[0]).item() == pytest.approx(3)


def test_a_transformer_that_works_in_place_leaves_the_data_alone():
    x, y = load_wine(return_X_y=True)
    model = SoftMMPClassifier(features=StandardScaler(copy=False), **SETTINGS).fit(x, y)
    assert model.score(x, y) > 0.9
    np.testing.assert_array_equal(x, load_wine().data)


def test_image_folders_agree_on_their_classes_by_name(softmmp, digits):
    pytest.importorskip("torchvision")
    for number, (image, label) in enumerate(zip(*digits, strict=True)):
        if label < 3 and number < 600:
            folder = Path("test" if label and number % 2 else "train", "abc"[label])
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray((15 * image).astype("uint8")).save(folder / f"{number}.png")
    target = "torchvision.datasets.ImageFolder"
    train = "data=custom", f"data._target_={target}", "data.root=train"
    test = f"data.test._target_={target}", "+data.test.root=test"
    grey = "transform._target_=torchvision.transforms.Grayscale"
    softmmp("train", *train, *test, f"+data.{grey}", f"+data.test.{grey}", *QUICK, "--out", "run")
    assert load("run").classes_.tolist() == ["a", "b", "c"]
    assert metrics("run")["test_error"] < 0.1
