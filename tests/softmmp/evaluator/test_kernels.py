import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numba
import numpy as np
import pytest
import torch
from numba.core import caching
from scipy.stats import kendalltau
from torch.distributions import Independent, Normal

from softmmp_torch import SoftMMPClassifier
from softmmp_torch.nn.mixture import ABSENT, Frames, diagonal_coefficients, turned_log_density
from softmmp_torch.softmmp.evaluator import kernels, numba_kernel, numba_loops
from softmmp_torch.softmmp.evaluator.base import Evaluator
from softmmp_torch.softmmp.evaluator.densities import densities


def random_problem(seed):
    """Ragged sizes, shared axes or not, mirrored pairs or not, near the targets and far from
    them."""
    torch.manual_seed(seed)
    components, features, samples, moves = (
        int(torch.randint(1, most, ())) for most in (5, 22, 400, 36)
    )
    candidates, sets = moves + seed % 3 * moves // 2, components if seed % 2 else 1
    rows = torch.randn(3, components, 1 + moves, 2 * features + 1) * 10.0 ** (seed % 4 - 2)
    offsets = torch.randn(3, components, candidates)
    offsets[0, 1:2] = ABSENT
    pairs = torch.rand(3, 4, samples)
    pairs[:, 0] = (pairs[:, 0] - 0.3).sign()
    pairs[:, 3] *= seed % 5 / 2
    pairs[2, 2:, samples // 3 :] = 0  # Padding
    batch = kernels.SampleBatch.of(pairs, [torch.randn(3, sets, features, samples)])
    return kernels.CandidateBatch(rows, offsets, torch.rand(3, candidates, 4)), batch


def in_numba(batch):
    z = batch.lifted[:, :, batch.lifted.shape[2] // 2 : -1]
    return numba_kernel.NumbaEvaluator(None, None, numba_kernel.Chunks.of(batch.pairs, z.split(2)))


KERNELS = {
    "numba": lambda candidates, batch: in_numba(batch).losses(candidates),
    "numba in bfloat16": lambda c, batch: in_numba(batch).losses(c, rounds=True),
    "bfloat16": lambda c, batch: kernels.in_bfloat16(
        c, replace(batch, rounded=batch.lifted.bfloat16())
    ),
}


def check(kernel, seeds, tolerance):
    for seed in seeds:
        candidates, batch = random_problem(seed)
        candidates.rows[1, 0, 1] = torch.nan  # A broken offspring must come last.
        plain = kernels.plain(candidates, batch)
        torch.testing.assert_close(
            kernel(candidates, batch), plain, rtol=tolerance, atol=tolerance / 10, equal_nan=True
        )
        assert 1 <= plain.isnan().sum() <= 2


@pytest.mark.parametrize(
    ("name", "tolerance"), [("numba", 1e-4), ("numba in bfloat16", 0.05), ("bfloat16", 0.05)]
)
def test_each_kernel_equals_the_plain_one(name, tolerance):
    check(KERNELS[name], range(40), tolerance)


def test_the_compiled_gradient_equals_the_plain_one():
    for seed in range(40):
        (rows, offsets, scalars), batch = random_problem(seed)
        centre = kernels.CandidateBatch(rows[:, :, :1], offsets[..., :0], scalars[:, :1])
        plain = kernels.gradient_sums(centre, batch)
        assert (in_numba(batch).gradient_sums(centre) - plain).norm() < 1e-4 * plain.norm()


@pytest.mark.parametrize("has_openmp", [True, False])
def test_the_count_of_threads_changes_no_bit(has_openmp, monkeypatch):
    problems = list(map(random_problem, range(10)))
    alone = [KERNELS["numba"](*problem) for problem in problems]
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(numba_kernel, "MIN_TASK", 1)
    if not has_openmp:
        monkeypatch.setattr(numba_kernel, "_OPENMP_PARALLEL", None)
    # OpenMP's threads end with this one, and later tests can fork.
    with ThreadPoolExecutor(1) as pool:
        together = pool.submit(
            lambda: [KERNELS["numba"](*problem) for problem in problems]
        ).result()
    assert all(map(torch.equal, together, alone))


@pytest.mark.parametrize("seed", range(6))
def test_the_kernels_densities_are_those_of_torchs_mixtures(seed):
    torch.manual_seed(seed)
    components, features, samples = (int(torch.randint(1, most, ())) for most in (9, 12, 400))
    sets = components if seed % 2 else 1
    axes = torch.linalg.qr(torch.randn(3, sets, features, features)).Q
    frames = Frames(torch.randn(3, features), axes)
    logits = torch.randn(3, 7, components)
    means = torch.randn(3, 7, components, features)
    variances = torch.rand_like(means) + 0.3
    x = torch.randn(samples, features)

    z = torch.einsum("nmf,msfg->nmsg", x[:, None] - frames.centres, axes)[:, :, None]
    normals = Independent(Normal(means, variances.sqrt()), 1)
    wanted = (normals.log_prob(z) + logits.log_softmax(2)).logsumexp(3).permute(1, 2, 0)
    coefficients = diagonal_coefficients(logits, means, variances)
    plain = turned_log_density(coefficients, frames.turn(x.T[None]))
    for got in densities(frames, coefficients, x), plain:
        torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)


def test_a_process_that_was_dealt_no_samples_adds_nothing():
    candidates, batch = random_problem(0)
    for kernel in kernels.plain, KERNELS["numba"]:
        assert not kernel(candidates, batch[:, :0]).any()


def doubled(x: np.float32):
    return 2 * x


@pytest.mark.parametrize("fault", ["*.nbi", "*.nbc", "full disk"])
def test_a_cache_is_only_a_cache(fault, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    compile_now = numba_loops._compiled
    with monkeypatch.context() as patch:
        if fault == "full disk":
            patch.setattr(caching.IndexDataCacheFile, "_save_data", full)
        else:
            compile_now(doubled)
            (file,) = tmp_path.rglob(fault)
            file.write_bytes(file.read_bytes()[:40])
        assert compile_now(doubled)(np.float32(2)) == 4
    compile_now(doubled)
    assert compile_now(doubled).stats.cache_hits  # It has mended itself.


def test_the_product_is_right_with_the_block_for_avx_512(monkeypatch):
    monkeypatch.setattr(numba_loops, "WIDTH", 64)
    multiply = numba.extending.intrinsic(numba_loops._multiply.__wrapped__)
    product, rng = numba.njit(lambda *arrays: multiply(*arrays)), np.random.default_rng(0)
    z = rng.standard_normal((5, numba_loops.CHUNK), np.float32)
    for height in range(1, 7):
        rows, terms = (
            rng.standard_normal((height, 11), np.float32),
            np.empty((height, z.shape[1]), np.float32),
        )
        product(rows, z, terms, z)
        np.testing.assert_allclose(terms, rows @ np.vstack([z * z, z, z[:1] ** 0]), atol=1e-4)


def test_the_triton_kernel_does_too():
    """In a process of its own, as Triton chooses its interpreter on import."""
    pytest.importorskip("triton")
    subprocess.run(
        [sys.executable, __file__], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True
    )


@pytest.mark.parametrize(("backend", "generation"), [("cuda", 80), ("cuda", 90), ("hip", "gfx90a")])
def test_the_triton_kernel_compiles_for_tensor_cores(backend, generation, tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    from softmmp_torch.softmmp.evaluator.triton_kernel import BLOCKS, fitness, precision_for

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
    target = triton.backends.compiler.GPUTarget(
        backend, generation, 32 if backend == "cuda" else 64
    )
    code = triton.compile(source, target).asm["ptx" if backend == "cuda" else "amdgcn"]
    assert str(generation) in code
    assert ("mma" if backend == "cuda" else "mfma") in code


@pytest.mark.parametrize("covariance", ["diagonal", "full"])
@pytest.mark.parametrize(("steps", "sigma"), [(0, 0.04), (0, 0.5), (0, 0.004), (100, 0.004)])
def test_bfloat16_ranks_the_offspring_as_float64_does(covariance, steps, sigma, digits):
    """At the start of a search, and after `steps`."""
    settings = {
        "n_components": 2,
        "n_features": 20,
        "n_restarts": 1,
        "validation_fraction": 0,
        "random_state": 0,
    }
    model = SoftMMPClassifier(
        "adam", kernel="bfloat16", covariance=covariance, device="cpu", **settings
    )
    trainer = model.make_trainer(digits[0][:300].reshape(300, -1), digits[1][:300] % 4)
    validation = trainer.validate(state := trainer.init(), generator := torch.Generator())
    for done in range(0, steps, 20):
        validation = trainer.validate(state, generator)
        state = trainer.advance(state, validation, generator, range(done, done + 20), done + 20)
    moves = sigma * torch.randn(4, 12, state.x.shape[1])

    def exactly(candidates, batch):
        wide = kernels.CandidateBatch(*(part.double() for part in candidates))
        return kernels.plain(wide, replace(batch, lifted=batch.lifted.double()))

    coarse, exact = (
        Evaluator(
            trainer.space, trainer.loss, validation.objective.samples.joined(), kernel
        ).mirrored(state.x, moves, 23)
        for kernel in (KERNELS["bfloat16"], exactly)
    )
    compiled = validation.objective.mirrored(state.x, moves, 23)
    for losses in coarse, compiled:
        assert min(kendalltau(*pair).statistic for pair in zip(losses, exact, strict=True)) > 0.96
    unrounded = replace(validation.objective, rounds_moves=False).mirrored(state.x, moves, 23)
    assert torch.equal(compiled, unrounded) != numba_loops.HAS_BFLOAT16


if __name__ == "__main__":
    from softmmp_torch.softmmp.evaluator.triton_kernel import fused

    check(fused, range(6), 1e-3)
