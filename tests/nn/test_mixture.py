import pytest
import torch
from torch import distributions

from softmmp_torch.nn import DiagonalMixture, tiling


def random_mixture(rotate_components):
    mixture = DiagonalMixture(
        3, 4, 5, variance_floor=0.2, rotate_components=rotate_components
    ).double()
    with torch.no_grad():
        for tensor in mixture.logits, mixture.log_variances, mixture.centres:
            tensor.normal_()
        mixture.axes.copy_(torch.linalg.qr(torch.randn_like(mixture.axes)).Q)
    return mixture


@pytest.mark.parametrize("rotate_components", [False, True])
@pytest.mark.parametrize("tile", [2**19, 1])
def test_the_density_equals_torch_distributions(rotate_components, tile, monkeypatch):
    monkeypatch.setattr(tiling, "CPU_TILE", tile)
    m, x = random_mixture(rotate_components), 2 * torch.randn(600, 5).double()
    means = m.centres[:, None] + (m.axes @ m.means[..., None])[..., 0]
    covariances = m.axes @ (m.log_variances.exp() + m.variance_floor).diag_embed() @ m.axes.mT
    reference = distributions.MixtureSameFamily(
        distributions.Categorical(logits=m.logits),
        distributions.MultivariateNormal(means, covariances),
    )
    torch.testing.assert_close(m(x), reference.log_prob(x[:, None]))


@pytest.mark.parametrize("rotate_components", [False, True])
def test_gradients_reach_the_inputs_and_the_parameters(rotate_components):
    mixture = random_mixture(rotate_components)
    names, parameters = zip(*mixture.named_parameters(), strict=True)

    def density(x, *values):
        return torch.func.functional_call(mixture, dict(zip(names, values, strict=True)), x)

    assert torch.autograd.gradcheck(
        density, (torch.randn(4, 5).double().requires_grad_(), *parameters)
    )


def test_float32_holds_far_from_the_origin():
    mixture = random_mixture(False)
    mixture.centres += 1000
    x = 1000 + torch.randn(20, 5)
    exact = mixture(x.double())
    torch.testing.assert_close(mixture.float()(x).double(), exact, atol=2e-3, rtol=0)


@pytest.mark.parametrize("rotate_components", [False, True])
def test_kept_coefficients_follow_every_change_of_the_weights(rotate_components):
    mixture, x = random_mixture(rotate_components), torch.randn(3, 5).double()
    for tensor in mixture.state_dict().values():
        with torch.inference_mode():
            mixture(x)
        tensor.data.mul_(0.9)
        with torch.inference_mode():
            kept = mixture(x)
        torch.testing.assert_close(kept, mixture(x))


def test_empty_frames_are_the_identity():
    mixture, x = DiagonalMixture(3, 4, 5), torch.randn(7, 5)
    wanted = mixture(x)
    mixture.centres, mixture.axes = torch.zeros(3, 0), torch.zeros(3, 1, 0, 0)
    torch.testing.assert_close(mixture(x), wanted)
