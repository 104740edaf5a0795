"""The simulated GPU itself, and what only it can count."""

import pickle

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from softmmp_torch import GradientFeatures, SoftMMPClassifier, devices, linalg
from softmmp_torch.optim import minimize

FAULTS = {
    "a constant from the CPU": lambda x: x + torch.ones(3),
    "a move by position": lambda x: x.to("cpu") * x,
    "a move by example": lambda x: x.type_as(torch.ones(1)) * x,
    "a move of a module": lambda x: torch.nn.Linear(3, 1).to(x.device).cpu()(x),
    "a move in inference mode": torch.inference_mode()(lambda x: x.to("cpu") @ x),
    "a sum kept on the CPU": lambda x: torch.zeros(()).add_(x.sum()),
    "a list of tensors": lambda x: torch.cat([x, torch.ones(3)]),
    "a tensor that another rank pickled": lambda x: x + pickle.loads(pickle.dumps(x)),
    "numpy": lambda x: x.numpy(),
    "asarray": np.asarray,
    "the CPU's generator": lambda x: torch.rand(3, device=x.device, generator=torch.Generator()),
    "the GPU's generator": lambda x: torch.randperm(3, generator=devices.seeded(0, "", x.device)),
    "an index from the GPU": lambda x: torch.ones(3)[x.long()],
    "a weighted bincount": lambda x: x.long().bincount(x),
    "an index_add of floats": lambda x: torch.zeros_like(x).index_add(0, x.long(), x),
    "a scatter_add of floats in place": lambda x: x.clone().scatter_add_(0, x.long(), x),
}
WAITS = {
    "reading through a mask": (lambda x: x[x > 0], 1),
    "writing values through a mask": (lambda x: x.index_put((x > 0,), x[:2]), 1),
    "eigh": (lambda x: torch.linalg.eigh(x.diag()), 1),
    "unique": (lambda x: x.unique(), 1),
    "a number": (lambda x: float(x.sum()), 1),
    "a list": (lambda x: x.tolist(), 1),
    "writing one number through a mask": (lambda x: x.index_put((x > 0,), x[0]), 0),
    "reading by position": (lambda x: x[x.long()], 0),
    "an index_add of whole numbers": (lambda x: x.long().index_add(0, x.long(), x.long()), 0),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_gpu_catches_planted_faults(fault, simulated_gpu):
    x = torch.tensor([1.0, 0, 2], device=simulated_gpu.device)
    assert (x * torch.tensor(2))[torch.tensor([2, 0])].tolist() == [4, 2]  # What a GPU allows.
    with pytest.raises(AssertionError, match=r"GPU|device|deterministic"):
        FAULTS[fault](x)


@pytest.mark.parametrize("case", WAITS)
def test_the_simulated_gpu_counts_each_wait_for_the_device(case, simulated_gpu):
    operation, waits = WAITS[case]
    operation(torch.tensor([1.0, 0, 2], device=simulated_gpu.device))
    assert simulated_gpu.reads == waits


def test_transfers_do_not_grow_with_the_images_or_the_calls(quick, digits, simulated_gpu):
    model = quick(device="cuda", n_distortions=0).fit(digits[0][:100], digits[1][:100] % 3)
    model.predict(digits[0][:2])
    simulated_gpu.uploads = 0
    model.predict(list(digits[0][:200]))
    assert simulated_gpu.uploads <= 3
    np.testing.assert_allclose(
        *(GradientFeatures(device=d).transform(digits[0][:9]) for d in ("cuda", "cpu"))
    )


@pytest.mark.parametrize("optimizer", ["hybrid", "cmaes", "adam", "gd"])
def test_a_round_never_waits_for_the_gpu(optimizer, blobs, simulated_gpu):
    trainer = SoftMMPClassifier(optimizer, n_components=2, map="plain", device="cuda").make_trainer(
        *blobs
    )
    generator = devices.seeded(0, "round", simulated_gpu.device)
    validation = trainer.validate(state := trainer.init(), generator)
    simulated_gpu.reads = 0
    assert trainer.advance(state, validation, generator, range(3), 3).x.is_cuda
    assert simulated_gpu.reads == 0


def test_a_default_generation_takes_few_operations(digits, simulated_gpu):
    class Count(TorchDispatchMode):
        operations = 0

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            self.operations += not (operation.is_view or "_unsafe_view" in str(operation))
            return operation(*args, **kwargs or {})

    model = SoftMMPClassifier(n_components=3, validation_fraction=0, device="cuda", random_state=0)
    trainer, generator = (
        model.make_trainer(digits[0][:100], digits[1][:100]),
        devices.seeded(0, "", simulated_gpu.device),
    )
    evaluator = trainer.validate(state := trainer.init(), generator).objective
    state = trainer.optimizer.step(evaluator, state, generator, 1)  # It also prepares the round.
    with Count() as count:
        trainer.optimizer.step(evaluator, state, generator, 2)
    assert 50 < count.operations <= 700  # With its three gradients and line searches.


def test_eigh_gets_batches_that_cusolver_takes(simulated_gpu, monkeypatch):
    batches, eigh = [], torch.linalg.eigh
    monkeypatch.setattr(
        torch.linalg, "eigh", lambda m: batches.append((len(m), m.is_cuda)) or eigh(m)
    )
    for count, size in (33_000, 2), (3, 40):
        assert linalg.eigh(torch.eye(size).repeat(count, 1, 1).to(simulated_gpu.device))[1].is_cuda
    assert batches == [(16_384, True), (16_384, True), (232, True), (3, False)]


def test_a_nan_with_its_sign_bit_set_ranks_last(simulated_gpu):
    def objective(x):
        losses = (x - 3).square().sum(2)
        return losses.where(x[..., 0] > 0, torch.tensor(torch.nan).neg())

    start = torch.full((1, 2), 0.1, device=simulated_gpu.device)
    assert minimize(objective, start, "cmaes", max_iter=60).mean.cpu().sub(3).abs().max() < 0.1
