"""Restarts and `args` move rows of the search's state about, which must keep to one device."""

import pytest
import torch

from softmmp_torch.optim import minimize


@pytest.mark.parametrize("restarts", ["auto", 2])
def test_the_hybrid_restarts_and_drops_problems_on_the_gpu(restarts, card):
    def bowls(x, powers):
        return (x - 1).abs().pow(powers[:, None]).sum(2)

    powers = torch.tensor([[2.0], [8.0]], device=card)
    x0 = torch.zeros(2, 2, device=card)
    settings = {"bounds": (-2, 2), "restarts": restarts, "tol": 1e-3, "check_every": 2}
    result = minimize(bowls, x0, "hybrid", args=(powers,), max_iter=12, **settings)
    assert result.x.device == x0.device
    assert result.history.fun[-1].max() < 1e-2
