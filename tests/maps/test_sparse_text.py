import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse

from softmmp_torch import SoftMMPClassifier, TableEncoder
from softmmp_torch.features.sparse import SparseFeatures, column_variances, to_sparse
from softmmp_torch.features.tables import encoder, text
from softmmp_torch.linalg import principal_axes
from softmmp_torch.maps.one_cycle import orthogonalised
from softmmp_torch.maps.perceptron import Product
from softmmp_torch.nn import tiling

CPU = torch.device("cpu")
QUICK = {"max_iter": 0, "validation_fraction": 0.5, "random_state": 0}


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    monkeypatch.setattr(text, "MAX_DIMENSIONS", 256)
    monkeypatch.setattr(encoder, "BLOCK_VALUES", 30_000)


def tickets(rows=500):
    """The label is whether the text's topic agrees with the sign of the amount."""
    rng = np.random.default_rng(0)
    words = np.array(["".join(word) for word in rng.choice(list("abcdefghij"), (60, 5))]).reshape(
        2, 30
    )
    topics, amounts = (
        rng.integers(2, size=rows),
        rng.choice([-1, 1], rows) * rng.uniform(1, 2, rows),
    )
    table = {
        "amount": np.where(np.arange(rows) % 50 == 0, np.nan, 1e9 + amounts),
        "text": [" ".join(rng.choice(words[topic], 6)) for topic in topics],
        "shop": [f"s{n}" for n in rng.integers(90, size=rows)],
    }
    return pd.DataFrame(table), topics == (amounts > 0)


def test_sparse_features_read_as_the_dense_ones_do():
    x, _ = tickets()
    x.loc[1], x.loc[2] = x.loc[0], x.loc[3].replace({x.loc[3, "text"]: x.loc[4, "text"]})
    fitted = TableEncoder().fit(x)
    held, dense = (
        fitted.encode_training(x, 0, torch.Generator(), CPU)[0],
        fitted.encode(x, CPU)[None],
    )
    assert isinstance(held, SparseFeatures)
    rows = torch.tensor([7, 0, 499, 7])
    for read in (
        lambda f: f[:1, rows],
        lambda f: f[0, 3:200],
        lambda f: f[0][:, rows % 200],
        lambda f: f[0][::9],
    ):
        torch.testing.assert_close(read(held), read(dense), equal_nan=True, rtol=0, atol=0)
    assert len(np.unique(held.fingerprints(), axis=0)) == len(x) - 1


def test_the_sparse_first_layer_has_the_dense_ones_values_and_gradient():
    x, weights = (
        torch.randn(3, 9, 20) * (torch.rand(3, 9, 20) < 0.2),
        torch.randn(3, 20, 4, requires_grad=True),
    )
    blocks, direction = (
        sparse.block_diag([to_sparse(each) for each in x], "csr"),
        torch.randn(3, 9, 4),
    )
    ours, plain = Product.apply(blocks, weights), x @ weights
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(
        *(torch.autograd.grad(each, weights, direction) for each in (ours, plain))
    )
    x.requires_grad_()
    pair = Product.apply(x, weights), x @ weights
    torch.testing.assert_close(
        *(torch.autograd.grad(each, [x, weights], direction) for each in pair)
    )


@pytest.mark.filterwarnings("ignore:Some cells")
def test_text_beside_other_columns_is_never_dense_whole(monkeypatch):
    (x, y), sizes, read = tickets(1500), [], SparseFeatures.__getitem__

    def watched(self, index):
        sizes.append(part.numel() if torch.is_tensor(part := read(self, index)) else 0)
        return part

    monkeypatch.setattr(SparseFeatures, "__getitem__", watched)
    monkeypatch.setattr(tiling.part_size, "__defaults__", (150_000,))
    for name in "maps.base.CPU_TILE", "decisions.drift.MAX_REFERENCE_VALUES":
        monkeypatch.setattr(f"softmmp_torch.{name}", 150_000)
    for name in "data.inputs", "training.geometries":
        monkeypatch.setattr(f"softmmp_torch.{name}.BLOCK_ROWS", 400)
    weights = np.arange(1200) % 100 > 0
    model = SoftMMPClassifier(map="network", **QUICK).fit(x[:1200], y[:1200], weights)
    # A scaled part also has the column of the shop's target encoding.
    assert 0 < max(sizes) <= 151_000 < 1200 * model.encoder_.width / 2
    assert model.score(x[1200:], y[1200:]) > 0.85


@pytest.mark.parametrize(("classes", "rotated"), [(5, True), (70, False)])
def test_many_classes_behind_the_network_map_get_no_rotations(classes, rotated):
    y = np.arange(1400) % classes
    x = np.random.default_rng(0).normal(size=(1400, 70)) + 6 * np.eye(70)[y]
    model = SoftMMPClassifier(map="network", **QUICK | {"max_iter": 1}).fit(x[:1050], y[:1050])
    assert bool(model.chain_.network.mixture.axes.numel()) == rotated
    assert model.score(x[1050:], y[1050:]) > 0.9


@pytest.mark.filterwarnings("ignore:Some cells")
def test_sparse_features_are_scaled_and_mapped_as_dense_ones_are():
    x, y = tickets(900)
    model = SoftMMPClassifier(map="network", **QUICK).fit(x, y)
    held = model.encoder_.encode_training(x, 0, torch.Generator(), CPU)[0][0]
    map = model.chain_.map
    ours = map.scaling.in_blocks(held)
    dense = map.scaling.in_blocks(held[:])
    assert isinstance(ours, SparseFeatures)
    assert len(map.perceptrons.ramps.columns[0]) > 0 < len(map.scaling.targets.columns)
    torch.testing.assert_close(ours[:], dense)
    torch.testing.assert_close(map.transform(ours), map.transform(dense), rtol=1e-4, atol=1e-4)
    alone = np.vstack([model.predict_proba(x[row : row + 1]) for row in range(48, 53)])
    np.testing.assert_allclose(model.predict_proba(x)[48:53], alone, atol=1e-5)
    torch.testing.assert_close(ours.aminmax(0), tuple(dense.aminmax(dim=0)))
    torch.testing.assert_close(column_variances(ours), dense.var(0, correction=0))


@pytest.mark.parametrize("is_sparse", [False, True])
def test_the_principal_axes_of_wide_data_are_those_of_its_svd(is_sparse):
    torch.manual_seed(0)
    x = torch.rand(300, 1100) * (torch.rand(300, 1100) < 0.02)
    x[:, :3] = 5 + torch.randn(300, 3) * torch.tensor([3, 2, 1])
    given = SparseFeatures(to_sparse(x), CPU, np.arange(3)) if is_sparse else x
    wanted = torch.linalg.svd(x - x.mean(0), full_matrices=False).Vh[:3]
    cosines = (wanted @ principal_axes(given, 3)).abs()
    torch.testing.assert_close(cosines, torch.eye(3), rtol=0, atol=1e-3)


def test_muon_keeps_a_matrixs_singular_vectors_and_levels_its_singular_values():
    torch.manual_seed(0)
    left = torch.linalg.qr(torch.randn(2, 30, 4)).Q
    right = torch.linalg.qr(torch.randn(2, 4, 4)).Q
    matrices = left * torch.tensor([50, 20, 5, 2]) @ right
    for levelled in orthogonalised(matrices), orthogonalised(matrices.mT).mT:
        values = left.mT @ levelled @ right.mT
        assert (values - torch.eye(4)).abs().max() < 0.35
        assert values.triu(1).abs().max() < 1e-3
