import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA

from softmmp_torch.linalg import matmul
from softmmp_torch.maps import pca
from softmmp_torch.maps.pca import PlainMap
from softmmp_torch.maps.scaling import fit_scaling

LABELS = torch.arange(200) % 2


def fit_projection(x, labels, n_features, shared_units):
    scaling = fit_scaling(x, labels, shared_units)
    return PlainMap(scaling=scaling, projection=pca.fit_projection(scaling(x), labels, n_features))


@pytest.mark.parametrize("columns", [10, 1100])
def test_it_is_pca_of_range_scaled_columns_with_unit_class_variance(columns):
    x = (torch.randn(200, 3) * torch.tensor([9, 3, 1])) @ torch.randn(
        3, columns
    ) + 0.01 * torch.randn(200, columns)
    z = fit_projection(x, LABELS, 3, shared_units=False)(x).numpy()
    # A range ends a whole number of mean deviations from the mean, so that no end is a cell.
    centred = (x.double() - x.double().mean(0)).numpy()
    steps = np.abs(centred).mean(0)
    widths = steps * (np.ceil(centred.max(0) / steps) + np.ceil(-centred.min(0) / steps))
    reference = PCA(3).fit_transform(centred / widths)
    np.testing.assert_allclose(np.abs(z) / z.std(), np.abs(reference) / reference.std(), atol=2e-3)
    assert np.mean([z[::2].var(0), z[1::2].var(0)]) == pytest.approx(1, rel=1e-3)


def test_one_wild_value_does_not_squash_its_column():
    x = torch.rand(200, 2)
    x[0, 0] = 1e9
    z = fit_projection(x, LABELS, 2, shared_units=False)(x)[1:]
    smaller, larger = torch.linalg.eigvalsh(z.T.cov())
    assert larger < 2 * smaller


def test_a_mostly_zero_column_keeps_its_range():
    x = torch.rand(200, 2) * 1e-3
    x[:12, 0] = torch.linspace(0.2, 1, 12)
    mean_deviation = (x[:, 0] - x[:, 0].mean()).abs().mean()
    assert 0.999 < fit_scaling(x, LABELS, shared_units=False).widths[0] < 1 + 2 * mean_deviation


@pytest.mark.parametrize(
    "labels",
    [torch.arange(40_000) % 4, torch.tensor([0] * 3000 + [1] * 10 + [2] * 10)],
    ids=["rows in a cycle", "rare classes"],
)
def test_far_classes_are_not_clipped_together(labels):
    x = torch.randn(len(labels), 1) + 100 * labels[:, None]
    z = fit_projection(x, labels, 1, shared_units=False)(x)
    assert torch.corrcoef(torch.cat([x, z], 1).T)[0, 1].abs() > 0.9999


@pytest.mark.parametrize("batch", [(), (1,), (2,)])
def test_the_fast_product_is_the_plain_one_in_any_layout(batch):
    a, b = torch.randn(*batch, 200, 200), torch.randn(*batch, 200, 400)
    for left, right in (a, b), (a.mT, b[..., ::2]), (a, b[..., :200].mT.contiguous().mT):
        torch.testing.assert_close(matmul(left, right), left @ right, atol=1e-3, rtol=1e-4)
