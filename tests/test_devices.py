"""Device mix-ups, caught without a card, and the same paths on a real one where there is one.

A meta tensor has no values. So code that runs on them also never waits for the device.
"""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from softmmp_torch import GradientFeatures, SoftMMPClassifier, load
from softmmp_torch.ecoc.networks import Batch, Madalines, Perceptrons
from softmmp_torch.features.directions import direction_features
from softmmp_torch.features.ink import extract_ink
from softmmp_torch.features.normalization import moment_transform, random_warp, resample
from softmmp_torch.nn.mixture import Frames
from softmmp_torch.optim import minimize
from softmmp_torch.optim.choice import make_optimizer
from softmmp_torch.optim.loop import advance
from softmmp_torch.softmmp.em import fit_mixtures, seed_responsibilities
from softmmp_torch.softmmp.evaluator import Evaluator
from softmmp_torch.softmmp.loss import Loss, Pairs
from softmmp_torch.softmmp.selection import select
from softmmp_torch.softmmp.space import SearchSpace
from softmmp_torch.softmmp.start import Mixtures

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")


class OneDevice(TorchDispatchMode):
    """Fails where CUDA would: on an operation whose tensors, scalars aside, lie on two devices."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        devices = {t.device for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor) and t.ndim}
        assert len(devices) <= 1, f"{operation} mixes devices"
        return operation(*args, **kwargs or {})


def meta(*shape):
    return torch.empty(shape, device="meta")


def test_the_guard_catches_a_mix_up():
    with OneDevice(), pytest.raises(AssertionError, match="mixes devices"):
        meta(2, 2) @ torch.ones(2, 2)


@pytest.mark.parametrize("rotations", [1, 2])
@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("gd", {}),
        ("adam", {}),
        ("cmaes", {"covariance": "diagonal"}),
        ("hybrid", {"decompose_every": 2, "shift_in_paths": True}),
    ],
)
def test_selection_and_generations_stay_on_the_device(method, options, rotations):
    with OneDevice():
        frames = Frames(meta(3, 4), meta(3, rotations, 4, 4))
        start = Mixtures(frames, meta(3, 2), meta(3, 2, 4), meta(3, 2, 4))
        space, loss = (SearchSpace(start, 0.1, meta(3), meta(3), meta(3), scaled=True), Loss(0.01, 1, 1, 1))
        everything = Pairs(*(meta(3, 1, 50) for _ in range(4)))
        _, pairs = select(meta(3, 1, 50), everything, meta(3, 1, 1), meta(3, 1, 1), loss, 20, None)
        evaluator = Evaluator(space, loss, pairs, frames.lift(meta(3, 4, 20)))
        optimizer = make_optimizer(method, **options)
        state = advance(optimizer, evaluator, optimizer.init(space.origin, space.free), None, 0, 2)
    assert state.x.is_meta


@pytest.mark.parametrize("full", [False, True])
def test_em_stays_on_the_device(full):
    with OneDevice():
        start = seed_responsibilities(meta(3, 4, 50), meta(3, 50), meta(3).long(), 2, 2, None)
        assert fit_mixtures(meta(3, 4, 50), start, floor=0.1, full=full, iterations=1).means.is_meta


def test_features_stay_on_the_device():
    with OneDevice():
        ink = extract_ink(meta(5, 20, 20))
        planes = resample(ink, moment_transform(ink, deslant=True), random_warp(ink, 0.1, torch.Generator()))
        assert direction_features(planes, 5).is_meta


def test_the_bits_networks_stay_on_the_device():
    optimizer = make_optimizer("hybrid")
    for networks, size in (Perceptrons(4, 3, 0.1, optimizer), 19), (Madalines(4, 3), 15):
        with OneDevice():
            state = optimizer.init(meta(6, size), meta(6, size))
            assert networks.learn(state, Batch(meta(1, 2, 4), meta(6, 2), meta(6, 2)), None, 0, 1.0).x.is_meta


def test_a_round_makes_its_tensors_where_the_data_is(quick, blobs):
    """Under this default, a tensor made without naming a device is a meta one, and spoils the round."""
    trainer = quick().make_trainer(*blobs)
    with torch.device("meta"), OneDevice():
        state = trainer.init()
        review = trainer.review(state, torch.Generator())
        state = trainer.advance(state, review, torch.Generator(), 0, 3)  # With ECOC's E-step and code step.
        assert trainer.review(state, torch.Generator()).scores.isfinite().all()


@needs_gpu
@pytest.mark.parametrize(
    "options", [{"cuda_graph": True}, {"compile": True}, {"cuda_graph": True, "compile": True}], ids=str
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
        SoftMMPClassifier(**settings, **o, device="cuda", random_state=0).fit(*blobs) for o in ({}, options)
    )
    np.testing.assert_allclose(fast.pseudo_proba(blobs[0]), plain.pseudo_proba(blobs[0]), atol=5e-3)


@needs_gpu
@pytest.mark.parametrize("method", ["gd", "adam", "cmaes", "hybrid", "cmaes_reference"])
def test_minimize_on_the_gpu(method):
    options = {"lr": 0.1} if method == "gd" else {}
    result = minimize(
        lambda x: x.square().sum(2), torch.ones(3, 5, device="cuda"), method, max_iter=400, **options
    )
    assert result.x.is_cuda
    assert result.fun.max() < 1e-3


@needs_gpu
def test_features_on_the_gpu_equal_the_cpus(digits):
    on_gpu, on_cpu = (GradientFeatures(device=device).transform(digits[0]) for device in ("cuda", "cpu"))
    np.testing.assert_allclose(on_gpu, on_cpu, atol=5e-3)


@needs_gpu
def test_a_model_trained_on_the_gpu_predicts_alike_on_the_cpu(quick, digits):
    model = quick(device="cuda").fit(*digits)
    model.save("model")
    on_cpu = load("model").set_params(device="cpu")
    assert on_cpu.score(*digits) > 0.95
    np.testing.assert_allclose(on_cpu.confidence(digits[0]), model.confidence(digits[0]), atol=5e-3)
