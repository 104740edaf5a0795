"""What the host may have set up, or may lack."""

from pathlib import Path

import numpy as np
import pytest
import torch

from softmmp_torch import devices

USUAL = {}


@pytest.mark.parametrize("setting", ["device", "dtype", "autocast", "inference", "tf32"])
def test_the_callers_settings_change_nothing(setting, quick, blobs, request):
    if (kind := quick().KIND) not in USUAL:
        USUAL[kind] = quick().fit(*blobs).predict_proba(blobs[0])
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
        np.testing.assert_array_equal(quick().fit(*blobs).predict_proba(blobs[0]), USUAL[kind])


def test_auto_passes_over_a_gpu_that_torch_cannot_run(monkeypatch):
    def fail(*arguments, **options):
        raise RuntimeError("CUDA error: no kernel image is available")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 63)
    monkeypatch.setattr(torch, "ones", fail)
    with pytest.warns(UserWarning, match="no kernel image"):
        assert devices.resolve_device("auto").type == "cpu"


@pytest.mark.parametrize("name", ["mps", "mps:0"])
def test_apples_mps_is_refused_in_a_line(name, quick, blobs, softmmp, table):
    with pytest.raises(ValueError, match="MPS lacks"):
        quick(device=name).fit(*blobs)
    status, _, errors = softmmp("train", "--data", table, f"device={name}", "--out", "run")
    (line,) = errors.splitlines()
    assert line.endswith("A fit needs float64, which Apple's MPS lacks. Use device=cpu.")
    assert (status, Path("run").exists()) == (1, False)


def test_a_full_gpu_gets_advice(quick, blobs):
    def fill(progress):
        raise torch.OutOfMemoryError

    with pytest.raises(MemoryError, match="device=cpu"):
        quick().fit(*blobs, callback=fill)


@pytest.mark.parametrize("interface", ["older", "newer"])
def test_tf32_can_be_read_inside_a_fit_and_is_put_back(interface, request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    if interface == "older":
        torch.set_float32_matmul_precision("high")
    else:
        torch.backends.cuda.matmul.fp32_precision = "tf32"
    with devices.default_torch_state():
        assert not torch.backends.cuda.matmul.allow_tf32
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    assert interface == "newer" or torch.get_float32_matmul_precision() == "high"
