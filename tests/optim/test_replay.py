"""The replay's bookkeeping, with a tape of operations on the CPU in the place of a CUDA graph."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from softmmp_torch import SoftMMPClassifier
from softmmp_torch.optim import replay
from softmmp_torch.states import flatten


class Tape(TorchDispatchMode):
    """Like a graph, it repeats operations on the same input tensors, and no Python in between."""

    def __init__(self):
        super().__init__()
        self.calls, self.plays = [], 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation != torch.ops.aten._local_scalar_dense.default, "a graph cannot wait for a value"
        result = operation(*args, **kwargs or {})
        self.calls.append((operation, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def play(self):
        self.plays += 1
        fresh = {}
        for operation, args, kwargs, result in self.calls:
            args, kwargs = tree_map_only(torch.Tensor, lambda t: fresh.get(id(t), t), (args, kwargs))
            outputs = zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs)), strict=True)
            fresh.update((id(old), new) for old, new in outputs)


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        ("gd", {}),
        ("adam", {}),
        ("cmaes", {}),
        ("hybrid", {"shift": "gd"}),
        ("hybrid", {"covariance": "full", "decompose_every": 4, "shift_in_paths": True}),
    ],
)
def test_replayed_steps_equal_plain_ones(optimizer, options, blobs, monkeypatch, torch_kernel):
    tapes = []

    def capture(work, generator):
        with Tape() as tape:
            work()
        tapes.append(tape)
        return tape.play

    monkeypatch.setattr(replay, "capture", capture)
    model = SoftMMPClassifier(optimizer, optimizer_options=options, n_components=2, validation_fraction=0)
    trainer, ends = model.make_trainer(*blobs), []
    for trainer.cuda_graph in False, True:
        first = state = trainer.init()
        for done in 0, 7:
            review = trainer.review(state, generator := torch.Generator().manual_seed(done))
            state = trainer.advance(state, review, generator, done, done + 7)
        assert not first.x.any()  # An earlier iterate may be the one that is kept.
        ends.append(flatten(state, ""))
    torch.testing.assert_close(*ends, rtol=0, atol=0)
    assert [tape.plays for tape in tapes] == ([5, 4] if "decompose_every" in options else [6, 6])


def test_a_graph_without_a_gpu_is_refused(blobs):
    with pytest.raises(ValueError, match="cuda_graph needs"):
        SoftMMPClassifier(cuda_graph=True, device="cpu").fit(*blobs)
