import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.mixture import GaussianMixture

from softmmp_torch.linalg import k_means
from softmmp_torch.nn.mixture import ABSENT, statistics
from softmmp_torch.softmmp.em import cheeseman_stutz, choose_counts, fit_mixtures, maximize, tally


def clusters(count, samples=240):
    z = torch.randn(3, samples) + 12 * torch.eye(3)[:, torch.arange(samples) % count]
    return z - z.mean(1, keepdim=True)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("full", [False, True])
def test_em_follows_scikit_learn_step_for_step(full):
    z = torch.stack([clusters(2), clusters(3)]).double() / 4
    responsibilities = (3 * z[:, None]).softmax(2)
    first = maximize(tally(statistics(z, full=full), responsibilities), 3, full=full)
    ours = fit_mixtures(z, responsibilities, floor=0.1, full=full, iterations=5)
    floor = 0.1 * (torch.eye(3) if full else 1)
    for m in range(2):
        covariances = first.covariances[m, 0] + floor
        theirs = GaussianMixture(
            3,
            covariance_type="full" if full else "diag",
            reg_covar=0.1,
            max_iter=5,
            tol=0,
            weights_init=first.logits[m, 0].exp().numpy(),
            means_init=first.means[m, 0].numpy(),
            precisions_init=(covariances.inverse() if full else 1 / covariances).numpy(),
        ).fit(z[m].T.numpy())
        np.testing.assert_allclose(ours.means[m, 0], theirs.means_, atol=1e-3)
        np.testing.assert_allclose(ours.covariances[m, 0] + floor, theirs.covariances_, atol=1e-3)
        np.testing.assert_allclose(ours.logits[m, 0].exp(), theirs.weights_, atol=1e-3)


def test_a_weight_counts_like_a_repeated_sample():
    z, counts = clusters(2, 40)[None], torch.randint(3, (40,))
    responsibilities = z[:, None].softmax(2)
    options = {"floor": 0.1, "full": False, "iterations": 3}
    weighted = fit_mixtures(z, responsibilities * counts, **options)
    repeated = fit_mixtures(
        z.repeat_interleave(counts, 2), responsibilities.repeat_interleave(counts, 3), **options
    )
    torch.testing.assert_close(weighted.means, repeated.means, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("full", [False, True])
def test_empty_and_collapsed_components_are_dropped_without_nan(full):
    z = torch.tensor([[[1.0, 1, 1, 5, 5, 5]] * 2])
    start = k_means(z, torch.ones(1, 6), torch.tensor([5]), 1, 5, torch.Generator())
    estimate = fit_mixtures(z, start, floor=0.1, full=full, iterations=3)
    assert (estimate.logits > ABSENT).sum() == 2
    assert estimate.coefficients(0.1).isfinite().all()


def test_autoclass_finds_each_mixtures_own_count():
    z = torch.stack([clusters(1), clusters(3), clusters(2)])
    assert choose_counts(z, torch.ones(3, 240), 0.1, 12, torch.Generator()).tolist() == [1, 3, 2]


def test_the_evidence_of_one_component_is_the_chain_of_its_predictive_densities():
    x = np.random.default_rng(0).normal(size=12)
    mean, strength, shape, scale, wanted = 0.0, 1.0, 0.5, np.mean(x**2) / 2, 0.0
    for value in x:
        wanted += stats.t.logpdf(
            value, 2 * shape, mean, np.sqrt(scale * (strength + 1) / (shape * strength))
        )
        scale += strength * (value - mean) ** 2 / (2 * (strength + 1))
        mean, strength, shape = (
            (strength * mean + value) / (strength + 1),
            strength + 1,
            shape + 0.5,
        )
    ones = torch.ones(1, 12).double()
    assert cheeseman_stutz(
        torch.tensor(x)[None, None], ones, ones[None, None], 0.0
    ).item() == pytest.approx(wanted)
