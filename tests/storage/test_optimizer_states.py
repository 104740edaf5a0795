"""The state dicts that a released `ModuleOptimizer` gave."""

from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from softmmp_torch.optim import ModuleOptimizer
from softmmp_torch.states import group

STORED = Path(__file__).parents[1] / "stored" / "v5-module-optimizers.safetensors"
METHODS = {
    "hybrid": ("hybrid", {}),
    "hybrid_lbfgs": ("hybrid", {"shift": "lbfgs"}),
    "cmaes": ("cmaes", {}),
    "adam": ("adam", {}),
    "gd": ("gd", {}),
    "rmsprop": (torch.optim.RMSprop, {}),
}


@pytest.mark.parametrize("name", METHODS)
def test_a_stored_state_takes_the_steps_that_its_release_took(name):
    stored = safetensors.torch.load_file(STORED)
    method, options = METHODS[name]
    network = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 1))
    network.load_state_dict(group(stored, f"{name}.module"))
    optimizer = ModuleOptimizer(network, method, **options)
    optimizer.load_state_dict(group(stored, f"{name}.optimizer"))
    for _ in range(3):
        optimizer.step(lambda model: (model(stored["inputs"]) - stored["targets"]).square().mean())
    reached = nn.utils.parameters_to_vector(network.parameters())
    torch.testing.assert_close(reached, stored[f"{name}.after"], atol=1e-4, rtol=0)
