"""`minimize`'s L-BFGS, its fresh starts, its `args`, its budgets and its history."""

import pickle
import time

import pytest
import torch
from scipy import optimize
from scipy.stats import qmc

from softmmp_torch.optim import AskTell, Stop, minimize
from softmmp_torch.optim.domain import Domain
from softmmp_torch.optim.minimizing import Budget, Minimization
from softmmp_torch.optim.search import Search

STOPPING = "cmaes", "lbfgs", "hybrid"


def rosenbrock(x):
    return (100 * (x[..., 1:] - x[..., :-1] ** 2) ** 2 + (1 - x[..., :-1]) ** 2).sum(-1)


def rastrigin(x):
    return (x**2 + 10 * (1 - (2 * torch.pi * x).cos())).sum(2)


def two_wells(x, centres):
    """A shallow well at 0, and a deeper one at each problem's centre."""
    return x.square().sum(2).minimum((x - centres[:, None]).square().sum(2) - 1)


def recorded(function, calls):
    return lambda x, *args: calls.append(x.detach().clone()) or function(x, *args)


def test_lbfgs_needs_about_as_few_evaluations_as_scipys():
    x0 = torch.full((1, 20), -1.0, dtype=torch.float64)
    theirs = optimize.minimize(optimize.rosen, x0[0], jac=optimize.rosen_der, method="L-BFGS-B")
    history = minimize(rosenbrock, x0, "lbfgs", check_every=1).history
    assert history.evaluations[history.fun[:, 0] <= theirs.fun][0] < 1.3 * theirs.nfev


def test_more_memory_solves_an_ill_conditioned_problem_sooner():
    stretch = torch.linalg.qr(torch.randn(10, 10)).Q.double() * torch.logspace(0, 3, 10)
    short, usual = (
        minimize(lambda x: (x @ stretch).square().sum(2), stretch[:1], "lbfgs", max_iter=120, **o)
        for o in ({"memory": 2}, {})
    )
    assert usual.fun < 1e-10 < 1e-4 < short.fun


def test_the_slope_of_the_bounds_is_that_of_their_map():
    domain = Domain.of(torch.zeros(1, 3).double(), None, ([-1, -1, -torch.inf], [1, torch.inf, 2]))
    x = torch.linspace(-7.01, 7, 600).double().view(1, 3, -1).mT.flip(2).requires_grad_()
    x = torch.cat([x, -x, x.roll(1, 2)], dim=1).detach().requires_grad_()
    (slopes,) = torch.autograd.grad(domain.inside(x).sum(), x)
    differences = (domain.inside(x.detach() + 1e-7) - domain.inside(x.detach() - 1e-7)) / 2e-7
    torch.testing.assert_close(slopes, differences, atol=1e-5, rtol=0)


@pytest.mark.parametrize("method", [*STOPPING, "adam", "gd", "cmaes_reference", torch.optim.SGD])
def test_a_count_of_restarts_fills_the_box_and_the_first_is_x0(method):
    calls, x0 = [], torch.tensor([[0.5, 12.0, 7]])
    bounds = torch.tensor([0, 10, 0]), torch.tensor([1, 30, 9])
    settings = {"bounds": bounds, "free": torch.tensor([True, True, False]), "max_iter": 1}
    minimize(recorded(rastrigin, calls), x0, method, restarts=64, **settings)
    starts = calls[0][0]
    torch.testing.assert_close(starts[0], x0[0])
    assert (starts[:, 2] == 7).all()
    in_square = qmc.scale(starts[:, :2], [0, 10], [1, 30], reverse=True)
    assert qmc.discrepancy(in_square) < 1e-3  # Independent draws have about 6e-3.


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("lbfgs", {"bounds": (-8, 8)}),
        ("lbfgs", {}),
        ("hybrid", {"bounds": (-8, None)}),
        ("gd", {"bounds": (-8, 8), "lr": 0.4}),
    ],
    ids=str,
)
def test_fresh_starts_find_the_deeper_well_of_each_problem(method, options):
    centres = torch.tensor([[6.0, 0], [-4, 5], [0, -6]])
    settings = {"args": (centres,), "restarts": "auto", "max_evaluations": 700} | options
    result = minimize(two_wells, 0 * centres, method, **settings)
    torch.testing.assert_close(result.x, centres, atol=0.01, rtol=0)
    assert result.evaluations > 650
    if method != "hybrid":  # The mean is that of the best search, and not of the latest.
        torch.testing.assert_close(result.mean, centres, atol=0.01, rtol=0)


def test_each_problem_begins_again_without_waiting_for_the_others():
    def one_never_settles(x):
        return torch.stack([two_wells(x[:1], torch.tensor([[6.0, 0]]))[0], torch.rand(x.shape[1])])

    search = AskTell(torch.zeros(2, 2), restarts="auto", bounds=(-8, 8), sigma=0.1)
    for _ in range(400):
        search.tell(one_never_settles(search.ask()))
    assert not search.done
    assert search.result().x[0].tolist() == pytest.approx([6, 0], abs=0.1)


def test_the_hybrid_runs_the_very_search_of_cmaes_and_gives_lbfgs_as_many_evaluations():
    def offspring(method, budget):
        calls = []
        settings = {"restarts": "auto", "bounds": (-5, 5), "population": 6}
        minimize(
            recorded(rastrigin, calls), torch.ones(3, 2), method, max_evaluations=budget, **settings
        )
        return torch.stack([each for each in calls if each.shape[1] == 6])

    alone, beside = offspring("cmaes", 700), offspring("hybrid", 1400)
    assert len(alone) <= len(beside) <= 1.1 * len(alone)
    assert torch.equal(beside[: len(alone)], alone)


def test_the_hybrid_polishes_what_cmaes_finds():
    x0 = torch.full((8, 2), 4.0).double()
    hybrid, cmaes = (
        minimize(
            lambda x: rastrigin(x) + 99 * x.square().sum(2).detach(), x0, method, max_iter=20
        ).fun
        for method in ("hybrid", "cmaes")
    )
    assert hybrid.median() < 1e-3 * cmaes.median()


def test_screened_starts_solve_more_fits_than_plain_ones_in_as_many_evaluations(monkeypatch):
    def two_tones(x):
        amplitudes, frequencies, phases = x[..., None].chunk(3, dim=2)
        angles = 2 * torch.pi * frequencies * torch.linspace(0, 1, 48) + phases
        return (amplitudes * angles.sin()).sum(2)

    def loss(x, curves):
        return (two_tones(x) - curves).square().mean(2)

    def solved():
        settings = {"bounds": (low, high), "restarts": "auto", "max_evaluations": 700}
        return (
            minimize(loss, low.expand(150, 6), "lbfgs", args=(curves,), **settings).fun < 1e-3
        ).sum()

    low, high = torch.tensor([[0.5, 0.5, 1, 1, 0, 0], [2, 2, 12, 12, 6.3, 6.3]])
    curves = two_tones(low.lerp(high, torch.rand(150, 1, 6)))
    screened = solved()
    monkeypatch.setattr("softmmp_torch.optim.starts.CANDIDATES", 0)
    assert screened > solved() + 10


def test_screening_gives_way_to_plain_starts_that_find_a_narrow_basin():
    def trap(x):
        return ((x + 2).square().sum(2) / 20 + 0.3).minimum(3 * (x - 3.5).square().sum(2))

    settings = {"bounds": (-5, 5), "restarts": "auto", "max_evaluations": 1200}
    assert (minimize(trap, torch.zeros(60, 3), "lbfgs", **settings).fun < 1e-4).sum() > 30


@pytest.mark.parametrize("restarts", [1, 3])
@pytest.mark.parametrize("method", STOPPING)
def test_finished_problems_leave_the_batch_with_their_data(method, restarts):
    def bowls(x, centres, numbers):
        if len(x) < len(hardness):
            remaining.append(numbers.tolist())
        z = x - centres[:, None]
        return z.square().sum(2) + hardness[numbers, None] * rosenbrock(z + 1)

    remaining, shown = [], []
    hardness, centres = torch.tensor([0.0, 0, 9, 0]).double(), torch.randn(4, 2).double()
    settings = {"bounds": (centres - 3, centres + 2), "restarts": restarts, "check_every": 2}
    result = minimize(
        bowls,
        centres - 2,
        method,
        args=(centres, torch.arange(4)),
        callback=lambda _, state: shown.append(state.x),
        **settings,
    )
    assert remaining.count([2]) > 3
    assert result.reasons == (Stop.CONVERGED,) * 4
    for found in result.x, result.mean, shown[-1].view(4, restarts, 2)[:, 0]:
        torch.testing.assert_close(found, centres, atol=1e-4, rtol=0)


def test_a_problem_that_left_too_early_comes_back_in_its_own_scales():
    scales = torch.tensor([[1, 1, 1], [1, 1e-6, 100], [2, 2, 2]])
    result = minimize(
        lambda x, scales: (x / scales[:, None] - 1).square().sum(2), 0 * scales, args=(scales,)
    )
    assert result.reasons == (Stop.CONVERGED,) * 3
    assert result.fun.max() < 1e-6


@pytest.mark.parametrize("method", STOPPING)
def test_max_seconds_ends_the_search_and_the_history_records_it(method, monkeypatch):
    calls = []
    monkeypatch.setattr(time, "perf_counter", lambda: 0.01 * len(calls))
    result = minimize(
        recorded(rastrigin, calls), torch.ones(2, 5), method, restarts="auto", max_seconds=2
    )
    assert 200 < len(calls) < 210
    history = result.history
    assert len(history.fun) > 2
    losses = rastrigin(torch.cat(calls, dim=1)).cummin(1).values
    torch.testing.assert_close(history.fun, losses[:, history.evaluations - 1].T)
    assert [
        sum(x.shape[1] for x in calls[: round(100 * s)]) for s in history.seconds.tolist()
    ] == history.evaluations.tolist()
    torch.testing.assert_close(history.fun[-1], result.fun)


@pytest.mark.parametrize("restarts", ["auto", 2])
def test_a_search_goes_on_from_a_pickle_exactly(restarts):
    centres, budget = torch.randn(3, 2), Budget(max_iter=80)
    whole = minimize(
        two_wells, centres + 1, "hybrid", args=(centres,), restarts=restarts, max_iter=80
    )
    search = Search(Domain.of(centres + 1, None, None), "hybrid", 0, restarts, {}, can_leave=True)
    while (run := Minimization(two_wells, (centres,), search, budget)).check():
        run.advance(10)
        search = pickle.loads(pickle.dumps(search))
    resumed = run.finish()
    assert torch.equal(resumed.mean, whole.mean)
    assert torch.equal(resumed.history.fun, whole.history.fun)


@pytest.mark.parametrize("method", STOPPING)
def test_losses_that_tie_by_rounding_widen_the_search_and_are_named(method):
    def raised(by):
        return minimize(
            lambda x: by + (x - 3).square().sum(2), torch.zeros(8, 3), method, sigma=0.1
        )

    assert raised(1e8).reasons == (Stop.ROUNDING,) * 8
    assert (raised(1e8).x - 3).square().sum(1).max() <= 4  # Half the spacing of float32 there.
    assert raised(10).reasons == (Stop.CONVERGED,) * 8


def test_lbfgs_says_when_the_gradient_misleads():
    result = minimize(
        lambda x: (2 * x.detach() - x - 1).square().sum(2), torch.zeros(1, 200), "lbfgs"
    )
    assert result.reasons == (Stop.STALLED,)


def test_lbfgs_has_converged_at_a_steep_minimum_that_it_is_given():
    def steep(x):
        return 1 + 1e5 * rosenbrock(x / 3.3)

    found = minimize(steep, torch.randn(20, 2), "lbfgs").x
    assert minimize(steep, found, "lbfgs").reasons == (Stop.CONVERGED,) * 20


def test_unbounded_parameters_of_unlike_units_are_fitted_under_fresh_starts():
    def decay(x):
        amplitude, lifetime, level = x[..., None].unbind(-2)
        return amplitude * (-torch.linspace(0, 1e-3, 30) / lifetime).exp() + level

    def loss(x, curves):
        return (decay(x) - curves).square().mean(2)

    truth = torch.tensor([3e4, 2e-4, 5]) * (0.5 + torch.rand(20, 1, 3))
    curves = decay(truth) + 20 * torch.randn(20, 1, 30)
    x0 = torch.tensor([1e4, 1e-3, 0]).expand(20, 3)
    result = minimize(loss, x0, "lbfgs", args=(curves,), restarts="auto", max_evaluations=200)
    assert (result.fun <= loss(truth, curves)[:, 0]).all()


def test_a_loss_that_falls_to_minus_infinity_has_not_converged():
    assert minimize(lambda x: x.sum(2), torch.zeros(1, 3), "lbfgs").reasons == (Stop.NOT_FINITE,)


def test_autocast_reaches_the_objective_and_not_the_search():
    def bowl(x):
        assert torch.is_autocast_enabled("cpu")
        return rosenbrock(x)

    with torch.autocast("cpu"):
        cast = minimize(bowl, torch.zeros(2, 4), "hybrid", max_iter=10)
    assert torch.equal(
        cast.mean, minimize(rosenbrock, torch.zeros(2, 4), "hybrid", max_iter=10).mean
    )
