"""The modules inside a user's own training."""

import copy
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from softmmp_torch.ecoc import make_code
from softmmp_torch.nn import DiagonalMixture, ECOCHead, PseudoProbability, SoftMMPHead, SoftMMPLoss
from softmmp_torch.nn.codes import pair_distances
from softmmp_torch.states import group


class Loose(nn.Module):
    def __init__(self):
        super().__init__()
        self.mixture, self.pseudo, self.objective = (
            DiagonalMixture(4, 2, 6),
            PseudoProbability(4, 1, 0.1),
            SoftMMPLoss(4),
        )

    def forward(self, x):
        return self.pseudo(self.mixture(x))

    def loss(self, x, labels):
        return self.objective(self(x), labels)


HEADS = {
    "softmmp": lambda: SoftMMPHead(6, 4, n_components=2),
    "ecoc": lambda: ECOCHead(6, make_code("one_per_class", 4), hidden=8, learn_code=True),
    "loose": Loose,
}


class Network(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.backbone, self.head = nn.Linear(6, 6), HEADS[kind]()

    def forward(self, x, labels=None):
        return (
            self.head(self.backbone(x))
            if labels is None
            else self.head.loss(self.backbone(x), labels)
        )


def batch(samples=200, classes=4):
    labels = torch.arange(samples) % classes
    return torch.randn(samples, max(6, classes)) + 3 * torch.eye(max(6, classes))[labels], labels


@pytest.mark.parametrize("kind", HEADS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_changes_little(kind, dtype):
    plain, (x, labels) = Network(kind), batch()
    mixed = copy.deepcopy(plain)
    with torch.autocast("cpu", dtype):
        loss = mixed(30 * x, labels)
    loss.backward()
    assert loss.item() == pytest.approx(plain(30 * x, labels).item(), rel=0.02)
    assert all(p.grad.isfinite().all() for p in mixed.parameters())


@pytest.mark.parametrize("kind", HEADS)
def test_the_loss_compiles_whole_and_the_scores_export_for_any_batch(kind):
    plain, (x, labels) = Network(kind), batch()
    twin = copy.deepcopy(plain)
    for network in plain, torch.compile(twin, fullgraph=True, backend="aot_eager"):
        network(x, labels).backward()
    torch.testing.assert_close(twin.state_dict(), plain.state_dict())
    torch.testing.assert_close(twin.backbone.weight.grad, plain.backbone.weight.grad)
    exported = torch.export.export(
        plain.eval(), (x[:5],), dynamic_shapes=({0: torch.export.Dim("batch")},)
    ).module()
    for rows in x[:1], x:
        torch.testing.assert_close(exported(rows), plain(rows))


def train_together(rank, networks, x, labels):
    torch.distributed.init_process_group(
        "gloo", init_method=f"file://{Path('store').absolute()}", rank=rank, world_size=2
    )
    for kind, network in networks.items():
        together = nn.parallel.DistributedDataParallel(copy.deepcopy(network))
        for rows in torch.arange(len(x)).split(40):
            together(x[rows.chunk(2)[rank]], labels[rows.chunk(2)[rank]]).backward()
        torch.save(
            (together.module.state_dict(), together.module.backbone.weight.grad), f"{kind}{rank}"
        )


def test_two_ranks_learn_what_one_does():
    networks, (x, labels) = {kind: Network(kind) for kind in HEADS}, batch()
    torch.multiprocessing.start_processes(
        train_together, (networks, x, labels), 2, start_method="fork"
    )
    for kind, network in networks.items():
        for rows in torch.arange(len(x)).split(40):
            network(x[rows], labels[rows]).backward()
        for rank in 0, 1:
            wanted = network.state_dict(), network.backbone.weight.grad
            torch.testing.assert_close(torch.load(f"{kind}{rank}"), wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_the_mixtures_start_from_the_first_batch_whatever_its_scale(scale):
    head, (x, labels) = SoftMMPHead(6, 4), batch()
    head.loss(scale * (x + 5), labels)
    scores, confidence = head.assess(scale * torch.cat([x + 5, x + 15]))
    assert (scores[:200].argmax(1) == labels).float().mean() > 0.9
    assert confidence[200:].max() < confidence[:200].min()


def test_the_code_grows_apart_and_its_statistics_survive_a_state_dict():
    def make():
        return ECOCHead(10, make_code("one_per_class", 10), hidden=8, learn_code=True)

    head, (x, labels) = make(), batch(1000, 10)
    optimizer = torch.optim.Adam(head.parameters(), lr=0.02)
    for epoch in range(16):
        for rows in torch.arange(1000).split(100):
            optimizer.zero_grad()
            head.loss(x[rows], labels[rows]).backward()
            optimizer.step()
        if epoch < 10:
            (twin := make()).load_state_dict(head.state_dict())
            assert head.update_code() == twin.update_code()
            assert torch.equal(head.code, twin.code)
    assert pair_distances(head.code).mean() > 4
    assert (head(x).argmax(1) == labels).float().mean() > 0.85


@pytest.mark.parametrize("kind", ["softmmp", "ecoc"])
@pytest.mark.parametrize("method", ["hybrid", "cmaes", "adam", "gd"])
def test_refining_lowers_the_loss_in_place(kind, method):
    head, (x, labels) = HEADS[kind](), batch()
    head.loss(x, labels)
    before = head.eval().loss(x, labels)
    result = head.refine(x, labels, method, max_iter=10)
    assert head.loss(x, labels).item() == pytest.approx(result.fun.item())
    assert result.fun < before


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("v2-softmmp", SoftMMPHead(5, 3, 2)),
        ("v3-ecoc", ECOCHead(5, make_code("one_per_class", 3), hidden=2, learn_code=True)),
        ("v4-softmmp", SoftMMPHead(5, 3, 2)),
        ("v4-ecoc", ECOCHead(5, make_code("one_per_class", 3), hidden=2, learn_code=True)),
        ("v5-softmmp", SoftMMPHead(5, 3, 2)),
        ("v5-ecoc", ECOCHead(5, make_code("one_per_class", 3), hidden=2, learn_code=True)),
    ],
)
def test_a_state_dict_of_a_released_head_gives_its_answers(name, head):
    stored = safetensors.torch.load_file(
        Path(__file__).parents[1] / "stored" / f"{name}-head.safetensors"
    )
    head.load_state_dict(group(stored, "state"))
    wanted = stored["scores"], stored["confidence"]
    torch.testing.assert_close(head.assess(stored["inputs"]), wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("value", [1e4, 1e20, torch.inf])
@pytest.mark.parametrize("size", [1, 32])
def test_one_wild_row_leaves_the_head_as_it_was(value, size):
    head, (x, labels) = SoftMMPHead(6, 4), batch()
    head.loss(x, labels)
    wild = x[:size].index_fill(0, torch.tensor(0), value)
    head.loss(wild, labels[:size])
    assert (head(x).argmax(1) == labels).float().mean() > 0.9
    assert head.assess(wild)[1][0] < 1e-6


def test_the_backbone_gets_no_push_to_shift_or_stretch_its_output():
    head, (x, labels) = SoftMMPHead(6, 4), batch()
    head.loss(x.requires_grad_(), labels).backward()
    assert x.grad.sum(0).norm() < 0.01 * x.grad.abs().sum(0).norm()
    assert (x.grad * x).sum().abs() < 0.01 * (x.grad * x).abs().sum()


def test_stacked_heads_are_independent():
    (x, labels), weights = batch(), (torch.rand(2, 200) < 0.8).float()
    together = SoftMMPHead(6, 4).stacked(2).loss(torch.stack([x, 3 * x]), labels, weights)
    apart = [
        SoftMMPHead(6, 4).loss(each, labels, own)
        for each, own in zip([x, 3 * x], weights, strict=True)
    ]
    torch.testing.assert_close(together, torch.stack(apart))
