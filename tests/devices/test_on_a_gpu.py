"""Every path on a GPU: the real one if there is one, and else the simulated one."""

import json
import runpy
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.base import clone

from softmmp_torch import ECOCClassifier, SoftMMPClassifier, devices, distributed, load
from softmmp_torch.distillation.teaching import Teaching
from softmmp_torch.features.tables.text import Text
from softmmp_torch.maps import MAPS
from softmmp_torch.maps.recipes import KernelRecipe, NetworkRecipe
from softmmp_torch.optim import minimize
from softmmp_torch.optim.choice import OPTIMIZERS

pytestmark = pytest.mark.usefixtures("gpu")
TABLES = runpy.run_path(str(Path(__file__).parents[1] / "stored" / "tables.py"))
QUICK = {"max_iter": 2, "validation_fraction": 0.5, "device": "cuda", "random_state": 0}
FAMILIES = "softmmp", "ecoc"
SHORT = {
    "networks": NetworkRecipe(hidden=16, min_steps=20),
    "kernel_ridge": KernelRecipe(usual_landmarks=50),
    "teaching": Teaching(epochs=0, min_steps=40, trial_share=0.05, min_rows=300),
}
"""Each operation is slow on the simulated GPU."""


def keeper(checkpoints):
    return lambda p: checkpoints.append(
        {name: tensor.cpu().clone() for name, tensor in p.checkpoint.items()}
    )


@pytest.mark.parametrize(
    ("quick", "kind"),
    [*product(FAMILIES, ["plain", "student"]), ("softmmp", "combined"), ("ecoc", "images")],
    indirect=["quick"],
)
def test_a_fit_resumes_from_each_stage_saves_and_predicts(kind, quick, tuned, blobs, digits):
    x, y = (digits[0][:90], digits[1][:90] % 3) if kind == "images" else blobs
    own = {"images": {"n_distortions": 1}, "student": {"map": "plain", "max_parameters": 500}}
    settings, checkpoints = QUICK | own.get(kind, {"map": kind}), []
    model = tuned(quick(**settings), **SHORT)
    model.fit(x, y, callback=keeper(checkpoints), map_callback=keeper(checkpoints))
    assert model.score(x, y) > 0.7
    for checkpoint in checkpoints[0], checkpoints[-2]:
        resumed = clone(model).fit(x, y, resume=checkpoint)
        np.testing.assert_allclose(resumed.predict_proba(x), model.predict_proba(x), atol=1e-3)
    model.save("model")
    on_cpu = load("model").set_params(device="cpu")
    np.testing.assert_allclose(on_cpu.confidence(x), model.explain(x, 0.9).confidence, atol=5e-3)


@pytest.mark.parametrize(
    "settings",
    [
        {"covariance": "full", "map": "plain", "kernel": "bfloat16"},
        {"n_components": "autoclass", "validation_fraction": 0},
        *({"class_weight": "balanced", "map": name, "n_components": 1} for name in MAPS),
        *(
            {"optimizer": each, "map": "plain", "n_components": 2}
            for each in (*OPTIMIZERS, torch.optim.Adam)
        ),
        {
            "optimizer_options": {"covariance": "full", "decompose_every": 1, "constants": "paper"},
            "map": "plain",
        },
    ],
    ids=str,
)
def test_every_start_map_and_optimizer(settings, blobs, tuned):
    model = SoftMMPClassifier(**QUICK | {"keep": "last"} | settings)
    model = tuned(model, **SHORT).fit(*blobs)
    assert model.score(*blobs) > 0.7
    assert model.column_importance(blobs[0]).max() > 0.05


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "hybrid"},
        {"network": "madaline", "hidden": 3},
        {"code_objective": "empirical"},
    ],
    ids=str,
)
def test_other_ways_to_train_a_code(settings, blobs):
    usual = {"map": "plain", "hidden": 6, "epoch_size": 200, "batch_size": 25}
    assert ECOCClassifier(**QUICK | usual | settings).fit(*blobs).score(*blobs) > 0.6


@pytest.mark.parametrize("method", OPTIMIZERS)
def test_minimize(method, gpu):
    x0 = torch.ones(2, 3, device=gpu)
    result = minimize(lambda x: x.square().sum(2), x0, method, max_iter=20, bounds=(-2, 2))
    assert result.x.device == x0.device
    assert result.fun.max() < 2.5


def test_a_table_of_every_kind_of_column_is_recalibrated_and_exported(tuned):
    table = TABLES["ledger"](300)
    x, y = table.drop(columns=["kind", "payee"]), table["kind"]
    model = SoftMMPClassifier(map="network", metric="f1_macro", n_components=1, **QUICK)
    model = tuned(model, **SHORT).fit(x, y)
    x = x.assign(size=x["size"] + 0.01)
    x.loc[:9, "size"] = None
    fresh = model.recalibrate(x, y)
    assert fresh.predict_set(x, 0.1)[range(300), np.arange(300) % 2].mean() > 0.85
    assert not fresh.drift(x).alarm
    module, inputs = fresh.to_module(), torch.from_numpy(fresh.encoder_.parse(x))
    assert {tensor.device.type for tensor in module.state_dict().values()} == {"cpu"}
    np.testing.assert_allclose(module(inputs)[2], fresh.confidence(x), atol=5e-3)


def test_export_writes_the_cpus_graph(blobs):
    pytest.importorskip("onnxscript")
    model = SoftMMPClassifier(map="plain", n_components=1, **QUICK).fit(*blobs)
    # The exporter has dispatch modes of its own.
    with torch.utils._python_dispatch._disable_current_modes():
        assert model.export("model.onnx").largest_difference < 1e-3


@pytest.mark.usefixtures("no_pictures")
def test_a_stream_of_text_is_embedded_on_the_gpu(gpu, softmmp, monkeypatch):
    embed, places = Text.embed, set()

    def watched(self, column, cache, device, *others):
        places.update([device.type] if self.dimensions > 1 else [])
        return embed(self, column, cache, device, *others)

    monkeypatch.setattr(Text, "embed", watched)
    TABLES["reviews"](600).to_csv("reviews.csv", index=False)
    settings = (
        "device=cuda",
        "data.max_rows=300",
        "data.root=scratch",
        "max_iter=1",
        "model.map=network",
    )
    status, _, errors = softmmp(
        "train",
        "--data",
        "reviews.csv",
        "--label",
        "kind",
        *settings,
        "model.validation_fraction=0.5",
        "--out",
        "run",
    )
    assert status == 0, errors
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert (metrics["streamed_rows"], places) == (600, {gpu.type})
    assert metrics["test_error"] < 0.2


def fit_as_rank(rank, model, x, y):
    store = f"file://{Path('store').absolute()}"
    torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    distributed._rank, distributed._ranks = rank, 2
    model.fit(x, y).save(f"rank{rank}")


@pytest.mark.parametrize(
    ("quick", "kind"),
    [("softmmp", {}), *product(FAMILIES, [{"map": "plain", "max_parameters": 500}])],
    indirect=["quick"],
    ids=str,
)
def test_two_ranks_fit_one_model(kind, quick, tuned, blobs, simulated_gpu):
    model = tuned(quick(**kind, **QUICK), **SHORT)
    torch.multiprocessing.start_processes(fit_as_rank, (model, *blobs), 2, start_method="fork")
    first, second = (load(f"rank{rank}").predict_proba(blobs[0]) for rank in (0, 1))
    np.testing.assert_allclose(first, second, atol=1e-4)
    assert (first.argmax(1) == blobs[1]).mean() > 0.7


def test_a_backbones_convolutions_leave_tf32_on_a_gpu(gpu):
    with devices.exact_convolutions(torch.ones(1, device=gpu)):
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"
