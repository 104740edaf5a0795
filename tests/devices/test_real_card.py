"""The paths that only a real card can check. `make gpu` runs them."""

import numpy as np
import pytest
import torch

from softmmp_torch import GradientFeatures, SoftMMPClassifier, load
from softmmp_torch.optim import minimize

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")


@pytest.mark.parametrize(
    "options",
    [
        {"cuda_graph": True},
        {"compile": True},
        {"kernel": "bfloat16"},
        {"kernel": "triton"},
        {"cuda_graph": True, "compile": True},
        {"cuda_graph": True, "kernel": "triton"},
    ],
    ids=str,
)
@pytest.mark.parametrize("covariance", ["diagonal", "full"])
def test_the_fast_paths_on_the_gpu_train_like_the_plain_one(options, covariance, blobs):
    search = {"covariance": covariance, "decompose_every": 4}
    settings = {
        "optimizer_options": search,
        "n_components": 2,
        "max_iter": 12,
        "check_every": 6,
        "keep": "last",
    }
    plain, fast = (
        SoftMMPClassifier(**settings, **o, device="cuda", random_state=0).fit(*blobs)
        for o in ({"kernel": "float32"}, options)
    )
    np.testing.assert_allclose(fast.pseudo_proba(blobs[0]), plain.pseudo_proba(blobs[0]), atol=5e-3)


@pytest.mark.parametrize("method", ["gd", "adam", "cmaes", "hybrid", "cmaes_reference"])
def test_minimize_on_the_gpu(method):
    options = {"lr": 0.1} if method == "gd" else {}
    result = minimize(
        lambda x: x.square().sum(2), torch.ones(3, 5, device="cuda"), method, max_iter=400, **options
    )
    assert result.x.is_cuda
    assert result.fun.max() < 1e-3


def test_features_on_the_gpu_equal_the_cpus(digits):
    on_gpu, on_cpu = (GradientFeatures(device=device).transform(digits[0]) for device in ("cuda", "cpu"))
    np.testing.assert_allclose(on_gpu, on_cpu, atol=5e-3)


def test_a_model_trained_on_the_gpu_predicts_alike_on_the_cpu(quick, digits):
    model = quick(device="cuda").fit(*digits)
    model.save("model")
    on_cpu = load("model").set_params(device="cpu")
    assert on_cpu.score(*digits) > 0.95
    np.testing.assert_allclose(on_cpu.confidence(digits[0]), model.confidence(digits[0]), atol=5e-3)
