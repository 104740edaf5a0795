import numpy as np
import pytest
import torch
from cmaes import CMA

from softmmp_torch.optim import minimize
from softmmp_torch.optim.cmaes import CMAES, both_signs
from softmmp_torch.optim.covariance import FullCovariance
from softmmp_torch.optim.rates import learning_rates
from softmmp_torch.optim.trace import Trace

N = 8
TARGET = 1e-8
ROTATION = torch.linalg.qr(torch.randn(N, N, generator=torch.Generator().manual_seed(0)).double()).Q


def sphere(x):
    return (x - 1).square().sum(-1)


def ellipsoid(x):
    return ((x - 1) @ ROTATION * torch.logspace(0, 3, N)).square().sum(-1)


def rosenbrock(x):
    return (100 * (x[..., 1:] - x[..., :-1] ** 2) ** 2 + (1 - x[..., :-1]) ** 2).sum(-1)


def our_generations(fn, **options):
    reached = torch.full((7,), torch.inf)

    def note(generation, state):
        reached[(fn(state.x) < TARGET) & reached.isinf()] = generation
        return reached.isfinite().sum() > 3

    minimize(
        fn,
        torch.zeros(7, N).double(),
        max_iter=3000,
        tol=0,
        check_every=1,
        callback=note,
        **options,
    )
    return reached.median()


def package_generations(fn, seed):
    strategy = CMA(np.zeros(N), 0.5, seed=seed)
    while fn(torch.from_numpy(strategy.mean)) >= TARGET and strategy.generation < 1500:
        points = np.stack([strategy.ask() for _ in range(strategy.population_size)])
        strategy.tell(list(zip(points, fn(torch.from_numpy(points)).tolist(), strict=True)))
    return strategy.generation


@pytest.mark.parametrize("fn", [sphere, ellipsoid, rosenbrock])
def test_evaluations_to_target_rival_the_cmaes_package(fn):
    theirs = np.median([package_generations(fn, seed) for seed in range(3)])  # Equal populations.
    assert our_generations(fn, constants="paper") <= 2 * theirs
    assert our_generations(fn, constants="current") <= 1.2 * theirs


def test_the_reference_optimizer_carries_the_packages_state_between_generations():
    fitness = []

    def recorded(x):
        if x.shape[1] > 1:
            fitness.append((x[0].numpy().copy(), ellipsoid(x)[0].tolist()))
        return ellipsoid(x)

    states = []
    start = torch.zeros(1, N).double()
    minimize(
        recorded, start, "cmaes_reference", max_iter=30, callback=lambda _, s: states.append(s)
    )
    unbroken = CMA(np.zeros(N), 0.5)
    for points, losses in fitness:
        unbroken.tell(list(zip(points, losses, strict=True)))
    np.testing.assert_allclose(states[-1].x[0], unbroken.mean, rtol=1e-6)


def test_the_papers_constants_are_table_4s():
    s, mu = 607, 11
    u = np.log(mu + 1) - np.log(np.arange(1, mu + 1))
    mu_eff = u.sum() ** 2 / (u**2).sum()
    c_cov = 2 / (s + 2**0.5) ** 2 / mu_eff + (1 - 1 / mu_eff) * (2 * mu_eff - 1) / (
        (s + 2) ** 2 + mu_eff
    )
    free = torch.ones(2, 1000).double()
    free[1, s:] = 0  # The rates follow the searched parameters, not the padding.
    rates = learning_rates(free, 23, paper=True, diagonal=False)
    np.testing.assert_allclose(rates.weights[:mu], u / u.sum())
    got = [float(r[1]) for r in (rates.c_1, rates.c_mu, rates.c_c, rates.c_sigma)]
    wanted = [
        c_cov / mu_eff,
        c_cov * (1 - 1 / mu_eff),
        4 / (s + 4),
        (mu_eff + 2) / (s + mu_eff + 3),
    ]
    np.testing.assert_allclose(got, wanted)


def test_the_queued_update_equals_one_update_a_generation():
    model = FullCovariance.identity(torch.zeros(2, 5).double(), generations=4, vectors=3)
    plain = torch.eye(5).double().repeat(2, 1, 1)
    for generation in range(1, 9):
        decay, weights, steps = (
            torch.rand(2, 1).double() / 4,
            torch.rand(2, 3).double(),
            torch.randn(2, 3, 5).double(),
        )
        model.learn(decay, weights, steps)
        if model.is_due(generation):
            model.renew()
        plain = (1 - decay[..., None]) * plain + torch.einsum(
            "pv,pvi,pvj->pij", weights, steps, steps
        )
    torch.testing.assert_close(model.root @ model.root, plain)
    torch.testing.assert_close(model.whiten(model.color(steps)), steps)


def test_an_update_below_float32s_resolution_is_not_lost():
    model = FullCovariance.identity(torch.zeros(1, 2), generations=1, vectors=1)
    model.learn(torch.zeros(1, 1), torch.full((1, 1), 1e-9), torch.ones(1, 1, 2))
    model.renew()
    assert model.matrix[0, 0, 0] - 1 == pytest.approx(1e-9, rel=1e-3)


def test_a_negative_eigenvalue_or_an_overflow_gives_no_nan_and_spares_the_others():
    model = FullCovariance.identity(torch.zeros(3, 2), generations=1, vectors=1)
    model.learn(
        torch.zeros(3, 1),
        torch.tensor([[-2.0], [torch.inf], [3.0]]),
        torch.tensor([1.0, 0]).expand(3, 1, 2),
    )
    model.renew()
    assert model.root.isfinite().all()
    assert (model.scales > 0).all()
    torch.testing.assert_close(model.root[2], torch.tensor([2.0, 1.0]).diag())


def test_the_hybrid_needs_fewer_generations_than_cmaes():
    assert our_generations(sphere, method="hybrid", shift="gd", lr=0.2) < our_generations(sphere)


def test_a_long_shift_in_the_paths_does_not_make_sigma_run_away():
    sigmas = []
    options = {
        "shift": "gd",
        "lr": 0.1,
        "shift_in_paths": True,
        "constants": "paper",
        "sigma": 1e-6,
    }
    result = minimize(
        sphere,
        torch.full((1, 50), 100.0).double(),
        "hybrid",
        max_iter=300,
        callback=lambda _, s: sigmas.append(s.sigma),
        **options,
    )
    assert max(sigmas) < 100  # The distance to the minimum.
    assert result.fun < 1e-3


class Mirrored:
    def __init__(self, objective):
        self.objective = objective

    def mirrored(self, x, steps, population):
        return self.objective(x[:, None] + both_signs(steps, population))


@pytest.mark.parametrize("population", [9, 10])
def test_mirrored_pairs_leave_sigma_unbiased_on_noise(population):
    optimizer, generator, x0 = (
        CMAES(1.0, population, "diagonal"),
        torch.Generator(),
        torch.zeros(200, 30),
    )

    def noise(x):
        return torch.rand(x.shape[:2])

    mirrored, independent = (
        Trace(optimizer, range(40), 1)
        .advance(each, optimizer.init(x0, x0 + 1), generator)
        .sigma.log()
        .mean()
        for each in (Mirrored(noise), noise)
    )
    assert abs(mirrored - independent) < 0.1


@pytest.mark.parametrize("covariance", ["diagonal", "full"])
def test_mirrored_pairs_learn_an_ellipsoid(covariance):
    def ellipsoid(x):
        return (x * torch.logspace(0, 2, 8)).square().sum(2)

    optimizer, x0 = CMAES(covariance=covariance, tol=0), torch.ones(20, 8)
    state = Trace(optimizer, range(300), 1).advance(
        Mirrored(ellipsoid), optimizer.init(x0, x0), torch.Generator()
    )
    assert ellipsoid(state.x[:, None]).max() < 1e-6
