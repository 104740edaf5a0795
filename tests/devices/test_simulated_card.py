from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from softmmp_torch import GradientFeatures, SoftMMPClassifier, devices, distributed, linalg, load


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x + torch.ones(3),
        lambda x: x.numpy(),
        lambda x: torch.rand(3, device=x.device, generator=torch.Generator()),
        lambda x: torch.ones(3)[x.long()],
        lambda x: x.long().bincount(x),
    ],
)
def test_the_card_catches_planted_faults(fault, card):
    with pytest.raises(AssertionError):
        fault(torch.ones(3).to("cuda"))


@pytest.mark.parametrize("kind", ["table", "images"])
def test_a_whole_fit_resumes_saves_and_predicts(kind, quick, blobs, digits, card):
    x, y = blobs if kind == "table" else (digits[0][:200], digits[1][:200])
    checkpoints = []

    def keep(progress):
        checkpoints.append({name: tensor.cpu().clone() for name, tensor in progress.checkpoint.items()})

    model = quick(device="cuda", n_distortions=1).fit(x, y, callback=keep)
    assert card.uploads
    assert model.score(x, y) > 0.8
    resumed = quick(device="cuda", n_distortions=1).fit(x, y, resume=checkpoints[1])
    np.testing.assert_array_equal(resumed.predict_proba(x), model.predict_proba(x))
    model.save("model")
    on_cpu = load("model").set_params(device="cpu")
    np.testing.assert_allclose(on_cpu.confidence(x), model.explain(x, 0.9).confidence, atol=1e-3)


@pytest.mark.parametrize(
    "settings",
    [
        {"covariance": "full"},
        {"n_components": "autoclass", "validation_fraction": 0},
        {"class_weight": "balanced", "map": "mixed"},
    ],
    ids=str,
)
def test_other_kinds_of_start(settings, blobs, card):
    model = SoftMMPClassifier(max_iter=2, device="cuda", random_state=0, **settings).fit(*blobs)
    assert model.score(*blobs) > 0.8
    assert model.column_importance(blobs[0]).max() > 0.05


def test_transfers_do_not_grow_with_the_images_or_the_calls(quick, digits, card):
    model = quick(device="cuda", n_distortions=0).fit(digits[0][:100], digits[1][:100] % 3)
    model.predict(digits[0][:2])
    card.uploads = 0
    model.predict(list(digits[0][:200]))
    assert card.uploads <= 3
    np.testing.assert_allclose(
        *(GradientFeatures(device=d).transform(digits[0][:9]) for d in ("cuda", "cpu"))
    )


@pytest.mark.parametrize("optimizer", ["hybrid", "cmaes", "adam", "gd"])
def test_a_round_never_waits_for_the_card(optimizer, blobs, card):
    trainer = SoftMMPClassifier(optimizer, n_components=2, map="plain", device="cuda").make_trainer(*blobs)
    generator = devices.seeded(0, "round", "cuda")
    review = trainer.review(state := trainer.init(), generator)
    card.reads = 0
    assert trainer.advance(state, review, generator, 0, 3).x.is_cuda
    assert card.reads == 0


def test_a_default_generation_takes_few_operations(digits, torch_kernel):
    class Count(TorchDispatchMode):
        operations = 0

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            self.operations += not (operation.is_view or "_unsafe_view" in str(operation))
            return operation(*args, **kwargs or {})

    model = SoftMMPClassifier(n_components=3, validation_fraction=0, kernel="float32", random_state=0)
    trainer, generator = model.make_trainer(digits[0][:100], digits[1][:100]), torch.Generator()
    evaluator = trainer.review(state := trainer.init(), generator).objective
    state = trainer.optimizer.step(evaluator, state, generator, 1)  # It also prepares the round.
    with Count() as count:
        trainer.optimizer.step(evaluator, state, generator, 2)
    assert 50 < count.operations <= 236


@pytest.mark.parametrize("setting", ["device", "dtype", "autocast", "inference", "tf32"])
def test_the_callers_settings_change_nothing(setting, quick, blobs, request):
    usual = quick().fit(*blobs).predict_proba(blobs[0])
    if setting == "dtype":
        request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
        torch.set_default_dtype(torch.float64)
    if setting == "tf32":
        request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
        torch.set_float32_matmul_precision("medium")
    contexts = {
        "device": torch.device("meta"),
        "autocast": torch.autocast("cpu"),
        "inference": torch.inference_mode(),
    }
    with contexts.get(setting, torch.no_grad()):
        np.testing.assert_array_equal(quick().fit(*blobs).predict_proba(blobs[0]), usual)


def test_auto_passes_over_a_card_that_torch_cannot_run(monkeypatch):
    def fail(*arguments, **options):
        raise RuntimeError("CUDA error: no kernel image is available")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 63)
    monkeypatch.setattr(torch, "ones", fail)
    with pytest.warns(UserWarning, match="no kernel image"):
        assert devices.resolve_device("auto").type == "cpu"


def test_a_full_card_gets_advice(quick, blobs):
    def fill(progress):
        raise torch.OutOfMemoryError

    with pytest.raises(MemoryError, match="device=cpu"):
        quick().fit(*blobs, callback=fill)


def test_eigh_gets_batches_that_cusolver_takes(card, monkeypatch):
    batches, eigh = [], torch.linalg.eigh
    monkeypatch.setattr(torch.linalg, "eigh", lambda m: batches.append((len(m), m.is_cuda)) or eigh(m))
    for count, size in (33_000, 2), (3, 40):
        assert linalg.eigh(torch.eye(size).repeat(count, 1, 1).to("cuda"))[1].is_cuda
    assert batches == [(16_384, True), (16_384, True), (232, True), (3, False)]


def fit_as_rank(rank, x, y):
    torch.distributed.init_process_group(
        "gloo", init_method=f"file://{Path('store').absolute()}", rank=rank, world_size=2
    )
    distributed._rank, distributed._ranks = rank, 2
    SoftMMPClassifier(max_iter=2, validation_fraction=0.5, device="cuda", random_state=0).fit(x, y).save(
        f"rank{rank}"
    )


def test_two_ranks_fit_the_default_model(blobs, card):
    torch.multiprocessing.start_processes(fit_as_rank, blobs, 2, start_method="fork")
    np.testing.assert_allclose(*(load(f"rank{rank}").predict_proba(blobs[0]) for rank in (0, 1)), atol=1e-4)


def test_a_table_with_gaps_many_categories_a_metric_and_the_network_map(blobs, card):
    table = pd.DataFrame(blobs[0]).assign(shop=[f"s{n % 100}" for n in range(300)]).rename(columns=str)
    settings = {"max_iter": 2, "validation_fraction": 0.5, "map": "network", "metric": "f1_macro"}
    model = SoftMMPClassifier(device="cuda", random_state=0, **settings).fit(table, blobs[1])
    table.loc[:9, "0"] = None
    assert model.recalibrate(table, blobs[1]).predict_set(table, 0.1)[range(300), blobs[1]].mean() > 0.85
    assert not model.drift(table).alarm


def test_a_backbones_convolutions_leave_tf32_on_a_card(card):
    with devices.exact_convolutions(torch.ones(1).to("cuda")):
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"
