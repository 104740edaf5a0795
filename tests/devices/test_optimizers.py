"""The masks and the row numbers of `minimize` and `ModuleOptimizer` must keep to one device."""

import pytest
import torch

from softmmp_torch.optim import ModuleOptimizer, minimize


@pytest.mark.parametrize("restarts", ["auto", 2])
def test_the_hybrid_restarts_and_drops_problems_on_the_gpu(restarts, gpu):
    def bowls(x, powers):
        return (x - 1).abs().pow(powers[:, None]).sum(2)

    powers = torch.tensor([[2.0], [8.0]], device=gpu)
    x0 = torch.zeros(2, 2, device=gpu)
    settings = {"bounds": (-2, 2), "restarts": restarts, "tol": 1e-3, "check_every": 2}
    result = minimize(bowls, x0, "hybrid", args=(powers,), max_iter=12, **settings)
    assert result.x.device == x0.device
    assert result.history.fun[-1].max() < 1e-2


def test_a_layer_without_a_gradient_is_trained_on_the_gpu(gpu):
    model = torch.nn.ModuleList([torch.nn.Linear(3, 3), torch.nn.Linear(3, 1)]).to(gpu)
    x = torch.randn(32, 3).to(gpu)
    before = model[0].weight.detach().clone()
    optimizer = ModuleOptimizer(model)
    for _ in range(3):
        optimizer.step(lambda model: (model[1](model[0](x).sign()) - x[:, :1]).square().mean())
    assert (model[0].weight - before).abs().max() > 0.05
