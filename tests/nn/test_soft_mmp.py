import math

import pytest
import torch
from torch import nn

from softmmp_torch.nn import DiagonalMixture, PseudoProbability, SoftMMPLoss


def test_the_pseudo_probability_is_equation_1():
    f = PseudoProbability(1, kappa=10, beta=0.5)(torch.tensor([[math.log(0.01)]]))
    assert f.item() == pytest.approx(1 - math.exp(-10 * 0.01**0.5))


def test_extreme_densities_give_finite_values_and_gradients():
    log_density = torch.tensor([[-1e30], [1e30]], requires_grad=True)
    f = PseudoProbability(1)(log_density)
    f.sum().backward()
    assert f.flatten().tolist() == pytest.approx([0, 1])
    assert log_density.grad.isfinite().all()


def test_the_loss_is_equations_3_to_6():
    f, labels = torch.rand(30, 3), torch.arange(30) % 3
    wanted = []
    for k in range(3):
        own = [max(0, 0.8 - v) ** 2 for v in f[labels == k, k].tolist()]
        others = [max(0, v - 0.3) ** 2 for v in f[labels != k, k].tolist()]
        wanted.append(
            0.1 * (1 - 0.5) ** 2 + 0.9 * (sum(own) / len(own) + sum(others) / len(others))
        )
    got = SoftMMPLoss(3, omega=0.1, high=0.8, low=0.3).per_class(f, labels)
    assert got.tolist() == pytest.approx(wanted)


def test_the_loss_has_the_right_gradients_even_with_a_class_absent():
    loss, pseudo = SoftMMPLoss(3).double(), PseudoProbability(3, kappa=1, beta=1).double()

    def objective(log_density, high, low):
        targets = {"high_logit": high, "low_logit": low}
        return torch.func.functional_call(loss, targets, (pseudo(log_density), torch.arange(8) % 2))

    log_density = torch.randn(8, 3).double().requires_grad_()
    assert torch.autograd.gradcheck(objective, (log_density, loss.high_logit, loss.low_logit))


def test_the_modules_train_a_users_network(blobs):
    x, y = torch.tensor(blobs[0]).float() / 5, torch.tensor(blobs[1])
    network = nn.Sequential(
        nn.Linear(4, 4), DiagonalMixture(3, 3, 4), PseudoProbability(3, beta=0.3)
    )
    loss = SoftMMPLoss(3)
    optimizer = torch.optim.Adam([*network.parameters(), *loss.parameters()], lr=0.05)
    for _ in range(150):
        optimizer.zero_grad()
        loss(network(x), y).backward()
        optimizer.step()
    assert (network(x).argmax(1) == y).float().mean() > 0.85
