"""`ModuleOptimizer` on the networks that users bring."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from softmmp_torch.nn import SoftMMPHead
from softmmp_torch.optim import ModuleOptimizer, flat_module

X = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > X[:, 1]).long()
METHODS = "hybrid", "cmaes", "adam", "gd", "cmaes_reference", torch.optim.RMSprop


def network():
    layers = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout(0.3), nn.Linear(4, 2)
    return nn.Sequential(*layers)


def loss(model):
    return cross_entropy(model(X), Y)


def without_dropout(model):
    twin = copy.deepcopy(model)
    twin[3].eval()
    return loss(twin)


def errors(model):
    return (model(X).argmax(1) != Y).sum()


def test_adam_is_torchs_with_its_dropout_and_its_batch_statistics():
    ours = network()
    theirs = copy.deepcopy(ours)
    optimizer, adam = ModuleOptimizer(ours, "adam"), torch.optim.Adam(theirs.parameters())
    for step in range(5):
        torch.manual_seed(step)
        got = optimizer.step(loss)
        torch.manual_seed(step)
        adam.zero_grad()
        (wanted := loss(theirs)).backward()
        adam.step()
        torch.testing.assert_close(got, wanted.detach())
    torch.testing.assert_close(ours[4].state_dict(), theirs[4].state_dict())
    torch.testing.assert_close(ours[1].running_var, theirs[1].running_var)


@pytest.mark.parametrize("method", METHODS)
def test_each_method_learns_resumes_exactly_and_shows_batchnorm_each_batch_once(method):
    model = network()
    before = without_dropout(model)
    optimizer = ModuleOptimizer(model, method)
    for _ in range(25):
        optimizer.step(loss)
    assert model[1].num_batches_tracked == 25
    assert without_dropout(model) < before

    torch.save(optimizer.state_dict(), "optimizer.pt")
    twin = network()
    resumed = ModuleOptimizer(twin, method, seed=5)
    resumed.load_state_dict(torch.load("optimizer.pt"))
    twin.load_state_dict(model.state_dict())
    for each in optimizer, resumed:
        torch.manual_seed(1)
        for _ in range(3):
            each.step(loss)
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert resumed.figures() == optimizer.figures()


@pytest.mark.parametrize("way", ["batch", "chunks", "loop"])
def test_all_offspring_see_one_dropout(way, monkeypatch):
    if way == "chunks":
        monkeypatch.setattr(flat_module, "CHUNK_BYTES", 20_000)
    model, calls = network(), []

    def closure(model):
        calls.append(1)
        return loss(model).item() if way == "loop" else loss(model)

    flat = flat_module.FlatModule(model)
    for _ in range(2):  # The first call also finds out how to call.
        calls.clear()
        losses = flat.call_each(closure, flat.read().expand(8, -1))
    torch.testing.assert_close(losses, losses[:1].expand(8))
    assert len(calls) in {"batch": [1], "chunks": range(2, 8), "loop": [8]}[way]
    assert model[1].num_batches_tracked == 0


def test_frozen_parameters_stay_and_tied_ones_stay_tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 2))
    model[2].weight = model[0].weight
    model[3].requires_grad_(False)
    before, optimizer = copy.deepcopy(model), ModuleOptimizer(model, lr=0.03)
    for _ in range(30):
        optimizer.step(loss)
    assert optimizer.search.x.shape == (1, 16 + 4 + 4)
    assert model[2].weight is model[0].weight
    assert torch.equal(model[3].weight, before[3].weight)
    assert loss(model) < loss(before) - 0.1


def test_the_fitness_ranks_and_the_loss_gives_the_gradient():
    model = nn.Linear(1, 2, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = ModuleOptimizer(model, lr=0.05, sigma=0.01)
    for _ in range(100):
        optimizer.step(
            lambda model: (model.weight[0] - 1).square().sum(),
            fitness=lambda model: (model.weight[1] + 1).abs().sum().detach(),
        )
    assert model.weight.flatten().tolist() == pytest.approx([1, -1], abs=0.2)


def test_small_steps_add_up_in_bfloat16_and_the_users_own_changes_count():
    model = nn.Linear(1, 1, bias=False).bfloat16()
    optimizer = ModuleOptimizer(model, "adam")
    nn.init.constant_(model.weight, 4)
    for _ in range(100):
        optimizer.step(lambda model: model.weight.sum())
    assert model.weight.item() == pytest.approx(3.9, abs=0.02)


def test_a_head_in_bfloat16_is_refined():
    head = SoftMMPHead(4, 2).bfloat16()
    head.loss(X, Y)
    before = head.eval().loss(X, Y)
    head.refine(X, Y, "adam", max_iter=30)
    assert head.loss(X, Y) < before - 0.02


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="the module itself"):
        ModuleOptimizer(network().parameters())
    with pytest.raises(ValueError, match="one number"):
        ModuleOptimizer(network()).step(lambda model: model(X))
    with pytest.raises(ValueError, match="no gradient"):
        ModuleOptimizer(network()).step(errors)
    with pytest.raises(ValueError, match="another module"):
        ModuleOptimizer(network()).load_state_dict(ModuleOptimizer(nn.Linear(1, 1)).state_dict())


@pytest.mark.parametrize("method", ["hybrid", "adam", "cmaes"])
def test_a_parameter_that_the_closure_holds_itself_counts(method):
    model = nn.Linear(4, 2)
    weight, twin = model.weight, copy.deepcopy(model)
    holding, asking = ModuleOptimizer(model, method), ModuleOptimizer(twin, method)
    for _ in range(10):
        holding.step(lambda model: loss(model) + 10 * weight.square().sum())
        asking.step(lambda model: loss(model) + 10 * model.weight.square().sum())
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("options", [{}, {"sparse": True}, {"max_norm": 100}])
def test_the_hybrid_leaves_alone_what_the_loss_does_not_read(options):
    words = nn.Embedding(6, 2, padding_idx=0, **options)
    model = nn.ModuleDict({"words": words, "unused": nn.Linear(2, 2)})
    before, optimizer = copy.deepcopy(model), ModuleOptimizer(model)
    for _ in range(5):
        optimizer.step(lambda model: model["words"](torch.arange(3)).sum())
    assert (words.weight != before["words"].weight).any(1).nonzero()[:, 0].tolist() == [1, 2]
    assert torch.equal(model["unused"].weight, before["unused"].weight)


def test_a_loss_may_take_gradients_itself():
    def slope_error(model):
        x = X[:, :1].clone().requires_grad_()
        (slopes,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return (slopes - 2).square().mean()

    model = nn.Linear(1, 1)
    optimizer = ModuleOptimizer(model, lr=0.1)
    for _ in range(80):
        optimizer.step(slope_error)
    assert model.weight.item() == pytest.approx(2, abs=0.1)


def test_a_closure_that_fails_leaves_the_parameters_as_they_were():
    model = nn.Linear(4, 2)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ZeroDivisionError):
        ModuleOptimizer(model).step(lambda model: 1 / 0)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
