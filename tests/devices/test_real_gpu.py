"""The paths that only a real GPU can check. `make gpu` runs them."""

import numpy as np
import pytest
import torch

from softmmp_torch import GradientFeatures, SoftMMPClassifier

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize(
    "options",
    [
        {"cuda_graph": True},
        {"kernel": "bfloat16"},
        {"kernel": "triton"},
        {"cuda_graph": True, "compile": True, "kernel": "triton"},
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


def test_features_on_the_gpu_equal_the_cpus(digits):
    on_gpu, on_cpu = (
        GradientFeatures(device=device).transform(digits[0]) for device in ("cuda", "cpu")
    )
    np.testing.assert_allclose(on_gpu, on_cpu, atol=5e-3)
