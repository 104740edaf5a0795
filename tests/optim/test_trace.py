import pytest
import torch

from softmmp_torch.optim.choice import make_optimizer
from softmmp_torch.optim.trace import Trace


def run(name, steps, **options):
    """On a narrow valley. Returns the trace's reading, the last state, and the losses of each
    call."""
    x0, free, seen = torch.ones(2, 5), torch.tensor([[1.0, 1, 1, 1, 0]] * 2), []

    def objective(x):
        seen.append((x * torch.tensor([1, 1, 1, 30, 0])).square().sum(2))
        return seen[-1]

    optimizer = make_optimizer(name, **options)
    trace = Trace(optimizer, range(steps), 1)
    traced = trace.advance(objective, trace.init(x0, free), torch.Generator().manual_seed(0))
    plain, generator = optimizer.init(x0, free), torch.Generator().manual_seed(0)
    for iteration in range(1, steps + 1):
        plain = optimizer.step(objective, plain, generator, iteration)
    assert torch.equal(traced.x, plain.x)
    return *trace.read(), traced, seen


@pytest.mark.parametrize("covariance", ["diagonal", "full"])
def test_it_shows_the_offspring_and_the_shape_that_was_learned(covariance):
    evaluations, columns, state, seen = run("cmaes", 60, population=9, covariance=covariance, tol=0)
    assert evaluations == 60 * 9
    assert columns["best"] == pytest.approx([float(losses[0].min()) for losses in seen[:60]])
    assert columns["median"] == pytest.approx([float(losses[0].median()) for losses in seen[:60]])
    assert columns["sigma"][-1] == state.sigma[0]
    assert columns["spread"][0] < 2 < 15 < columns["spread"][-1] < 70
    assert "shift" not in columns


@pytest.mark.parametrize(("shift", "points"), [("adam", 7), ("lbfgs", 12)])
def test_it_tells_the_hybrids_two_moves_apart(shift, points):
    evaluations, columns, _, _ = run("hybrid", 1, population=6, sigma=1e-3, lr=0.1, shift=shift)
    assert evaluations == points
    # Each of the four first moves by lr, or by up to twice that after a line search.
    assert 0.199 < columns["shift"][0] < (0.201 if shift == "adam" else 0.401)
    assert 0 < columns["selected_step"][0] < 0.01
