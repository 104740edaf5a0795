import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from scipy.stats import kendalltau

from softmmp_torch import SoftMMPClassifier
from softmmp_torch.softmmp import kernels

INTERPRETED = """
import torch
from sklearn.datasets import load_digits
from softmmp_torch import SoftMMPClassifier

x, y = load_digits(n_class=3, return_X_y=True)
for covariance, components, features, samples, offspring in [
    ("diagonal", 3, 21, 150, 35), ("diagonal", 1, 2, 37, 1), ("full", 2, 5, 129, 10)
]:
    model = SoftMMPClassifier(
        kernel="triton", covariance=covariance, n_components=components, n_features=features, n_restarts=1,
        validation_fraction=0, data_selection=False, random_state=0, device="cpu",
    )
    trainer = model.make_trainer(x[:samples], y[:samples])
    evaluator = trainer.review(trainer.init(), torch.Generator()).objective
    for sigma in 0.004, 0.5:
        points = sigma * torch.randn(3, offspring, trainer.space.origin.shape[1])
        plain = evaluator(points.clone().requires_grad_())
        torch.testing.assert_close(evaluator(points), plain, rtol=1e-3, atol=1e-6)
"""


def test_the_triton_kernel_equals_the_plain_one_on_ragged_sizes():
    """In a process of its own, as Triton chooses its interpreter on import."""
    pytest.importorskip("triton")
    subprocess.run(
        [sys.executable, "-c", INTERPRETED], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True
    )


@pytest.mark.parametrize(("backend", "generation"), [("cuda", 80), ("cuda", 90), ("hip", "gfx90a")])
def test_the_triton_kernel_compiles_for_tensor_cores(backend, generation, tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    from softmmp_torch.softmmp.triton_kernel import BLOCKS, fitness, precision_for

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = BLOCKS | {"components": 3, "statistics": 201, "sets": 1, "PRECISION": precision_for(backend)}
    kinds = dict.fromkeys(constants, "constexpr") | {"population": "i32", "samples": "i32"}
    source = triton.compiler.ASTSource(
        fitness, {n: kinds.get(n, "*fp32") for n in fitness.arg_names}, constants
    )
    target = triton.backends.compiler.GPUTarget(backend, generation, 32 if backend == "cuda" else 64)
    code = triton.compile(source, target).asm["ptx" if backend == "cuda" else "amdgcn"]
    assert str(generation) in code
    assert ("mma" if backend == "cuda" else "mfma") in code


@pytest.mark.parametrize("covariance", ["diagonal", "full"])
@pytest.mark.parametrize(("steps", "sigma"), [(0, 0.04), (0, 0.5), (0, 0.004), (100, 0.004)])
def test_bfloat16_ranks_the_offspring_as_float64_does(covariance, steps, sigma, digits):
    """After `steps`, the search has also moved a whole round away from its base."""
    settings = {
        "n_components": 2,
        "n_features": 20,
        "n_restarts": 1,
        "validation_fraction": 0,
        "random_state": 0,
    }
    model = SoftMMPClassifier("adam", kernel="bfloat16", covariance=covariance, device="cpu", **settings)
    trainer = model.make_trainer(digits[0][:300].reshape(300, -1), digits[1][:300] % 4)
    review = trainer.review(state := trainer.init(), generator := torch.Generator())
    for done in range(0, steps, 20):
        review = trainer.review(state, generator)
        state = trainer.advance(state, review, generator, done, done + 20)
    points = state.x[:, None] + sigma * torch.randn(4, 23, state.x.shape[1])

    def exactly(tile, sheet):
        return kernels.plain(
            kernels.CandidateBatch(*(t.double() for t in tile)), replace(sheet, lifted=sheet.lifted.double())
        )

    pairs = zip(review.objective(points), replace(review.objective, kernel=exactly)(points), strict=True)
    assert min(kendalltau(coarse, exact).statistic for coarse, exact in pairs) > 0.96
