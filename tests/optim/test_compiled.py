"""The traced step, run as it is. The real compiler takes half a minute, so `make bench` checks its
result."""

import itertools
import math
import runpy
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from softmmp_torch import SoftMMPClassifier
from softmmp_torch.optim import State, gradient
from softmmp_torch.optim.compiled import Replay
from softmmp_torch.states import flatten

Antithetic = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "own_optimizer.py"))[
    "Antithetic"
]


class Descent:
    def __init__(self, rate):
        self.rate = rate

    def init(self, x0, free):
        return State(x0, free, x0.new_zeros(len(x0), dtype=torch.bool))

    def step(self, objective, state, generator, iteration):
        return replace(state, x=state.x - self.rate(iteration) * gradient(objective, state.x))


@pytest.fixture
def graphs(monkeypatch):
    """The code of each graph that `torch.compile` is given."""
    found = []
    monkeypatch.setattr(
        torch, "compile", lambda forward, **_: found.append(forward.__self__.code) or forward
    )
    return found


def rounds(optimizer, options, compile, blobs):
    """Three rounds, over which data selection drops samples. Returns the last state and the last
    curves."""
    x, y = blobs
    settings = {"n_components": 2, "validation_fraction": 0, "random_state": 0, "compile": compile}
    model = SoftMMPClassifier(optimizer, optimizer_options=options, map="plain", **settings)
    trainer, shares = model.make_trainer(x + 6 * np.eye(4)[y], y), set()
    first = state = trainer.init()
    for done in 0, 5, 10:
        validation = trainer.validate(state, generator := torch.Generator().manual_seed(done))
        state = trainer.advance(state, validation, generator, range(done, done + 5), done + 5)
        shares.add(validation.scalars["selected_share"])
    assert len(shares) > 1
    assert not first.x.any()  # An earlier iterate may be the one that is kept.
    return flatten(state, ""), trainer.trace.read()


@pytest.mark.parametrize(
    ("optimizer", "options", "is_whole"),
    [
        ("gd", {}, True),
        ("adam", {}, True),
        ("cmaes", {"constants": "paper"}, True),
        ("hybrid", {}, True),
        (
            "hybrid",
            {"covariance": "full", "decompose_every": 4, "shift": "gd", "shift_in_paths": True},
            True,
        ),
        (Antithetic, {}, True),
        (Descent(lambda iteration: 3 / iteration), {}, True),
        (Descent(lambda iteration: 3 / math.sqrt(iteration)), {}, False),
        (Descent(lambda iteration: 3 if iteration < 8 else 0.1), {}, False),
        (torch.optim.Adam, {"lr": 0.02}, False),
        ("cmaes_reference", {}, False),
    ],
)
def test_one_graph_takes_the_steps_that_python_would(optimizer, options, is_whole, blobs, graphs):
    plain, compiled = (rounds(optimizer, options, compile, blobs) for compile in (False, True))
    torch.testing.assert_close(compiled, plain, rtol=1e-4, atol=1e-6)
    (code,) = graphs
    assert "softmmp.numba_" in code
    assert ("evaluations" in code or "new_full" in code) == is_whole


def test_a_step_with_a_memory_of_its_own_is_not_frozen_into_a_graph(blobs, graphs):
    calls = itertools.count(1)
    rounds(Descent(lambda _: 3 / next(calls)), {}, True, blobs)
    assert next(calls) > 15


def test_torch_takes_the_graph_in_one_piece(blobs, monkeypatch):
    compile = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, options, **how: compile(f, backend="aot_eager", **how)
    )
    plain, compiled = (rounds("adam", {}, each, blobs) for each in (False, True))
    torch.testing.assert_close(compiled, plain, rtol=1e-4, atol=1e-6)


def test_a_cuda_graph_without_a_gpu_is_refused(blobs):
    with pytest.raises(ValueError, match="cuda_graph needs"):
        SoftMMPClassifier(cuda_graph=True, device="cpu").fit(*blobs)


class StandInGraph(TorchDispatchMode):
    """Replays the operations that it saw on the same tensors, as a CUDA graph does."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.calls.append(
            (operation, args, kwargs or {}, result := operation(*args, **kwargs or {}))
        )
        return result

    def replay(self):
        for operation, args, kwargs, result in self.calls:
            result.copy_(operation(*args, **kwargs))


def test_a_replay_takes_each_step_once_on_the_fixed_tensors_themselves(monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", StandInGraph)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, stream: graph)
    monkeypatch.setattr(torch.cuda, "Stream", lambda: None)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    total, sample = torch.zeros(()), torch.ones(())
    step = Replay(lambda total, sample, draw: total.add_(sample * draw) + 0, [total, sample])
    first = step(torch.tensor(2.0))
    sample.fill_(10)
    assert [first, step(torch.tensor(3.0)), total] == [2, 32, 32]
