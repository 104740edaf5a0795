import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from scipy.stats import kendalltau

from softmmp_torch import SoftMMPClassifier
from softmmp_torch.nn.mixture import ABSENT
from softmmp_torch.softmmp import kernels, numba_kernel
from softmmp_torch.softmmp.evaluator import choose_kernel
from softmmp_torch.softmmp.loss import Loss, Pairs


def random_problem(seed):
    """Ragged sizes, shared axes or not, mirrored pairs or not, near the targets and far from them."""
    torch.manual_seed(seed)
    components, features, samples, moves = (int(torch.randint(1, most, ())) for most in (5, 22, 150, 36))
    candidates, sets = moves + seed % 3 * moves // 2, components if seed % 2 else 1
    rows = torch.randn(3, components, 1 + moves, 2 * features + 1) * 10.0 ** (seed % 4 - 2)
    offsets = torch.randn(3, components, candidates)
    offsets[0, 1:2] = ABSENT
    sign, weights, rivals, rival_weights = torch.rand(4, 3, 1, samples)
    pairs = Pairs((sign - 0.3).sign(), weights, rivals, rival_weights)
    lifted = torch.randn(3, sets, 2 * features + 1, samples)
    batch = kernels.SampleBatch(Loss(0.01, seed % 5 / 2, 0, 0), pairs, lifted, 0.9 * rows[:, :, :1])
    return kernels.CandidateBatch(rows, offsets, torch.rand(3, candidates, 4)), batch


def check(kernel, seeds, tolerance):
    for seed in seeds:
        candidates, batch = random_problem(seed)
        candidates.rows[1, 0, 1] = torch.nan  # A broken offspring must come last.
        plain = kernels.in_float32(candidates, batch, kernels.plain)
        torch.testing.assert_close(
            kernel(candidates, batch), plain, rtol=tolerance, atol=tolerance / 10, equal_nan=True
        )
        assert 1 <= plain.isnan().sum() <= 2


@pytest.mark.parametrize(("name", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.05)])
@pytest.mark.parametrize("threads", [1, 2])
def test_each_kernel_equals_the_plain_one(name, tolerance, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(numba_kernel, "MIN_TERMS_PER_THREAD", 1)
    check(choose_kernel(name, False, 0, torch.device("cpu")), range(40), tolerance)


def test_the_triton_kernel_does_too():
    """In a process of its own, as Triton chooses its interpreter on import."""
    pytest.importorskip("triton")
    subprocess.run([sys.executable, __file__], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.parametrize(("backend", "generation"), [("cuda", 80), ("cuda", 90), ("hip", "gfx90a")])
def test_the_triton_kernel_compiles_for_tensor_cores(backend, generation, tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    from softmmp_torch.softmmp.triton_kernel import BLOCKS, fitness, precision_for

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = BLOCKS | {
        "components": 3,
        "statistics": 201,
        "sets": 1,
        "PRECISION": precision_for(backend),
        "MARGIN": 1.0,
    }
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
    moves = sigma * torch.randn(4, 12, state.x.shape[1])

    def exactly(tile, sheet):
        return kernels.in_float32(
            kernels.CandidateBatch(*(t.double() for t in tile)), replace(sheet, lifted=sheet.lifted.double())
        )

    coarse, exact = (
        replace(review.objective, kernel=k).mirrored(state.x, moves, 23) for k in (trainer.kernel, exactly)
    )
    assert min(kendalltau(*pair).statistic for pair in zip(coarse, exact, strict=True)) > 0.96


if __name__ == "__main__":
    from softmmp_torch.softmmp.triton_kernel import fused

    check(fused, range(6), 1e-3)
