"""`ModuleOptimizer` on the networks that users bring."""

import copy
import pickle
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler

from softmmp_torch.nn import SoftMMPHead
from softmmp_torch.optim import ModuleOptimizer, flat_module

X = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > X[:, 1]).long()
pytestmark = pytest.mark.filterwarnings("ignore:The offspring are evaluated one by one")
METHODS = "hybrid", "cmaes", "lbfgs", "adam", "gd", "cmaes_reference", torch.optim.RMSprop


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


@pytest.mark.parametrize("options", [{"lr": 0.1}, {"method": "cmaes"}], ids=str)
def test_a_loss_may_take_gradients_itself(options):
    def slope_error(model):
        x = X[:, :1].clone().requires_grad_()
        (slopes,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return (slopes - 2).square().mean()

    model = nn.Linear(1, 1)
    optimizer = ModuleOptimizer(model, **options)
    for _ in range(80):
        optimizer.step(slope_error)
    assert model.weight.item() == pytest.approx(2, abs=0.1)


def test_a_closure_that_fails_leaves_the_parameters_as_they_were():
    model = nn.Linear(4, 2)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ZeroDivisionError):
        ModuleOptimizer(model).step(lambda model: 1 / 0)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def trained(model, steps, closure=loss, **options):
    optimizer = ModuleOptimizer(model, **options)
    for _ in range(steps):
        optimizer.step(closure)
    return optimizer


def vector(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_a_fitness_may_hand_the_outputs_to_numpy():
    model = nn.Linear(4, 2)
    before = errors(model)
    trained(
        model, 20, lambda model: (model(X).numpy().argmax(1) != Y.numpy()).mean(), method="cmaes"
    )
    assert errors(model) < before


def test_one_layer_under_two_names_trains_as_one_that_is_called_twice():
    block, head = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), nn.Linear(4, 2)
    once = copy.deepcopy(nn.ModuleList([block, head]))
    twice, weight = nn.Sequential(block, block, head), block[0].weight
    trained(twice, 5)
    trained(once, 5, lambda model: cross_entropy(model[1](model[0](model[0](X))), Y))
    assert block[0].weight is weight
    torch.testing.assert_close(block.state_dict(), once[0].state_dict())


@pytest.mark.parametrize("method", ["hybrid", "cmaes"])
@pytest.mark.parametrize("as_number", [float, torch.as_tensor])
def test_autocast_round_a_step_equals_autocast_in_the_closure(method, as_number):
    def fitness(model):
        assert torch.is_autocast_enabled("cpu")
        return as_number(loss(model))

    outer = nn.Linear(4, 2)
    inner = copy.deepcopy(outer)
    around, within = ModuleOptimizer(outer, method), ModuleOptimizer(inner, method)
    cast = torch.autocast("cpu")
    with torch.autocast("cpu"):
        for _ in range(5):
            around.step(loss, fitness)
    for _ in range(5):
        within.step(cast(loss), cast(fitness))
    assert around.figures()["generation/best"] < around.figures()["generation/median"]
    assert around.flat.can_batch == (as_number is torch.as_tensor)
    assert torch.equal(vector(outer), vector(inner))


def train_on_a_rank(rank, method):
    torch.distributed.init_process_group(
        "gloo", "file://" + str(Path.cwd() / "store"), rank=rank, world_size=2
    )
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Linear(4, 2))
    trained(model, 5, lambda m: cross_entropy(m(X[rank::2]), Y[rank::2]), method=method, seed=rank)
    normalising = DistributedDataParallel(network())
    trained(normalising, 2, lambda m: cross_entropy(m(X[rank::2]), Y[rank::2]), method=method)
    torch.save((vector(model), normalising.state_dict()), f"{rank}.pt")


@pytest.mark.parametrize("method", ["hybrid", "cmaes"])
def test_two_ranks_stay_alike_and_train_as_one_process_on_all_the_data(method):
    torch.multiprocessing.start_processes(train_on_a_rank, (method,), 2, start_method="fork")
    first, second = torch.load("0.pt"), torch.load("1.pt")
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.manual_seed(0)
    trained(alone := nn.Linear(4, 2), 5, method=method)
    torch.testing.assert_close(first[0], vector(alone))


@pytest.mark.parametrize("method", [*METHODS, torch.optim.AdamW])
def test_a_layer_stays_while_it_is_frozen_and_padding_always(method):
    model = nn.Sequential(nn.Embedding(3, 2, padding_idx=0), nn.Linear(2, 2))
    nn.init.ones_(model[0].weight[:1])
    words = Y + (X[:, 2] > 0)
    optimizer = ModuleOptimizer(model, method)

    def moves_the_head():
        before = vector(model[1])
        for _ in range(3):
            optimizer.step(word_loss, fitness=word_loss)
        return not torch.equal(vector(model[1]), before)

    def word_loss(model):
        return cross_entropy(model(words), Y)

    assert moves_the_head()
    model[1].requires_grad_(False)
    assert not moves_the_head()
    model[1].requires_grad_(True)
    assert moves_the_head()
    assert model[0].weight[0].tolist() == [1, 1]


def test_freezing_most_of_a_network_does_not_shrink_the_search():
    model = nn.Sequential(nn.Linear(4, 50), nn.Linear(50, 2))
    optimizer = ModuleOptimizer(model, "cmaes")
    model[0].requires_grad_(False)
    model[1].weight.requires_grad_(False)
    for _ in range(40):
        optimizer.step(lambda model: (model[1].bias - 3).square().sum())
    assert model[1].bias.tolist() == pytest.approx([3, 3], abs=0.1)


SCHEDULERS = {
    "warm-up from 0": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: step / 3),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10),
}


@pytest.mark.parametrize("schedule", SCHEDULERS.values(), ids=SCHEDULERS)
@pytest.mark.parametrize("method", ["adam", torch.optim.Adam, "hybrid"])
def test_a_scheduler_has_the_effect_that_it_has_on_torchs_adam(schedule, method):
    ours = nn.Linear(4, 2)
    theirs = copy.deepcopy(ours)
    optimizer = ModuleOptimizer(
        ours, method, lr=0.03, **{"sigma": 1e-9} if method == "hybrid" else {}
    )
    adam = torch.optim.Adam(theirs.parameters(), lr=0.03)
    schedulers = schedule(optimizer), schedule(adam)
    for _ in range(8):
        optimizer.step(loss)
        adam.zero_grad()
        loss(theirs).backward()
        adam.step()
        for scheduler in schedulers:
            scheduler.step()
    torch.testing.assert_close(vector(ours), vector(theirs))


@pytest.mark.parametrize("method", METHODS)
def test_an_lr_of_0_stops_every_method_and_is_saved(method):
    model = nn.Linear(4, 2)
    optimizer = trained(model, 2, method=method)
    lr_scheduler.LambdaLR(optimizer, lambda _: 0)
    resumed = ModuleOptimizer(model, method)
    resumed.load_state_dict(pickle.loads(pickle.dumps(optimizer)).state_dict())
    before = vector(model)
    resumed.step(loss)
    assert torch.equal(vector(model), before)


@pytest.mark.parametrize("step", [torch.sign, torch.round, lambda x: (x > 0).float()])
def test_the_hybrid_trains_a_layer_whose_gradient_is_0(step):
    start = nn.Sequential(nn.Linear(4, 2), Apply(step), nn.Linear(2, 2), Apply(lambda x: x))
    start[3].unused = nn.Parameter(torch.ones(3))
    model, by_adam = copy.deepcopy(start), copy.deepcopy(start)
    trained(by_adam, 100, method="adam", lr=0.03)
    optimizer = trained(model, 45, lr=0.03)
    twin = copy.deepcopy(model)
    resumed = ModuleOptimizer(twin, lr=0.03)
    resumed.load_state_dict(optimizer.state_dict())
    for _ in range(55):
        optimizer.step(loss)
        resumed.step(loss)
    assert loss(model) < loss(by_adam) / 2
    assert model[3].unused.tolist() == [1, 1, 1]
    assert torch.equal(vector(twin), vector(model))


def test_a_layer_that_loses_its_gradient_later_goes_on_learning():
    model = nn.Sequential(nn.Linear(4, 2), Apply(torch.tanh), nn.Linear(2, 2))
    optimizer = trained(model, 2, lr=0.03)
    model[1].function = torch.sign
    for _ in range(100):
        optimizer.step(loss)
    assert errors(model) <= 4


def test_a_loss_that_is_flat_for_now_does_not_scramble_the_network():
    model = nn.Linear(4, 1)
    model.unused = nn.Parameter(torch.zeros(1))
    nn.init.constant_(model.weight, 3)
    before, targets = vector(model), model(X).detach()
    trained(model, 12, lambda model: ((model(X) - targets).abs() - 1).relu().mean())
    assert (vector(model) - before).norm() < 0.3


def test_a_transformer_in_evaluation_mode_is_batched_and_an_rnn_is_announced():
    sequences = X.view(8, 8, 4)
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
    with warnings.catch_warnings(record=True, action="always") as caught:
        trained(layer, 2, lambda model: model(sequences)[..., 0].mean(), method="cmaes")
    # Torch says so if it loops over the offspring within one operation.
    assert not any("one by one" in str(w) or "encoder_layer" in str(w) for w in caught)
    assert torch.backends.mha.get_fastpath_enabled()
    with pytest.warns(UserWarning, match="one by one") as caught:
        trained(nn.LSTM(4, 2), 3, lambda model: model(sequences)[0].square().mean())
    assert len(caught) == 1
