import pickle

import numpy as np
import pytest
import torch

from softmmp_torch.optim import AskTell, Stop, minimize

METHODS = {
    "gd": {"lr": 0.2},
    "adam": {"lr": 0.05},
    "lbfgs": {},
    "cmaes": {},
    "hybrid": {"shift": "gd", "lr": 0.1},
    "cmaes_reference": {},
}
CENTRES = torch.tensor([[1.0, -2.0, 0.5, 3.0], [0.0, 1.0, 1.0, -1.0]], dtype=torch.float64)
START = torch.zeros_like(CENTRES)


def bowls(x):
    return (x - CENTRES[:, None]).square().sum(2)


@pytest.mark.parametrize("method", METHODS)
def test_each_problem_reaches_its_own_minimum(method):
    result = minimize(bowls, START, method, max_iter=400, **METHODS[method])
    torch.testing.assert_close(result.x, CENTRES, atol=1e-3, rtol=0)
    torch.testing.assert_close(result.fun, bowls(result.x[:, None])[:, 0])


@pytest.mark.parametrize(
    ("method", "options"),
    [*METHODS.items(), ("hybrid", {"shift_in_paths": True}), ("cmaes", {"covariance": "diagonal"})],
)
def test_padding_is_never_searched(method, options):
    free = torch.tensor([[True] * 4, [True, False, True, False]])
    result = minimize(bowls, START, method, max_iter=300, free=free, **options)
    assert (result.x[~free] == 0).all()
    torch.testing.assert_close(result.x[free], CENTRES[free], atol=0.02, rtol=0)


@pytest.mark.parametrize("method", ["cmaes", "cmaes_reference"])
def test_a_problem_stops_on_its_own_and_stays(method):
    def one_is_nearly_flat(x):
        return bowls(x) * torch.tensor([[1e-9], [1.0]])

    seen = []
    result = minimize(
        one_is_nearly_flat,
        START,
        method,
        max_iter=20,
        tol=1e-6,
        callback=lambda _, state: seen.append(state.x[0]),
    )
    assert result.reasons == (Stop.CONVERGED, Stop.UNFINISHED)
    assert torch.equal(seen[1], seen[2])


def test_the_search_ends_when_all_have_converged():
    assert minimize(bowls, START, tol=1e-4, max_iter=1000).iterations < 100


@pytest.mark.parametrize("method", METHODS)
def test_one_problem_of_nan_spares_the_others(method):
    result = minimize(
        lambda x: bowls(x) * torch.tensor([[torch.nan], [1.0]]),
        START,
        method,
        max_iter=300,
        **METHODS[method],
    )
    assert result.reasons[0] is Stop.NOT_FINITE
    assert result.x.isfinite().all()
    assert result.fun[1] < 1e-5


@pytest.mark.parametrize("method", ["cmaes", "hybrid", "cmaes_reference"])
def test_a_seed_fixes_the_result_and_the_global_state_is_untouched(method):
    torch_state, numpy_state = torch.get_rng_state(), np.random.get_state()[1].copy()
    first, again, other = (
        minimize(bowls, START, method, max_iter=10, seed=seed).mean for seed in (1, 1, 2)
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(torch_state, torch.get_rng_state())
    assert (numpy_state == np.random.get_state()[1]).all()


def test_restarts_escape_local_minima_of_the_right_problem():
    def rastrigin(x):
        z = x - CENTRES[:, None, :2]
        return (z**2 + 10 * (1 - torch.cos(2 * torch.pi * z))).sum(2)

    once, often = (
        minimize(rastrigin, START[:, :2] + 4, sigma=3, max_iter=150, restarts=n) for n in (1, 100)
    )
    assert once.fun.max() > 0.5
    torch.testing.assert_close(often.x, CENTRES[:, :2], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "option",
    [
        {"sigma": 0.1},
        {"population": 20},
        {"covariance": "diagonal"},
        {"constants": "paper"},
        {"decompose_every": 5},
        {"tol": 10.0},
        {"shift": "gd"},
        {"lr": 0.1},
        {"memory": 1},
        {"lbfgs_steps": 2},
        {"shift_in_paths": True},
    ],
    ids=str,
)
def test_each_option_has_an_effect(option):
    def points(**options):
        seen = []
        minimize(
            lambda x: seen.append(x) or bowls(x.sinh()), START, "hybrid", max_iter=10, **options
        )
        return torch.cat(seen, dim=1).detach()

    assert not torch.equal(points(), points(**option))


def test_an_adaptive_step_survives_a_step_size_that_is_far_too_large():
    constant, adaptive = (
        minimize(bowls, START, "gd", lr=50, adaptive=a, max_iter=50) for a in (False, True)
    )
    assert constant.fun.min() > 1
    assert adaptive.fun.max() < 1e-9


def test_adam_equals_torchs():
    x = START.clone().requires_grad_()
    reference = torch.optim.Adam([x], lr=0.01)
    for _ in range(20):
        reference.zero_grad()
        bowls(x[:, None]).sum().backward()
        reference.step()
    torch.testing.assert_close(minimize(bowls, START, "adam", lr=0.01, max_iter=20).x, x.detach())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "cma"}, "one of 'gd'"),
        ({"method": "gd", "sigma": 1}, "option of gd"),
        ({"method": "lbfgs", "memory": 0}, "memory must be"),
        ({"method": "lbfgs", "restarts": "ipop"}, "needs the method"),
        ({"max_seconds": 0}, "max_seconds must be"),
        ({"args": CENTRES}, r"args=\(data,\)"),
        ({"args": (CENTRES, torch.ones(3))}, r"args\[1\] must be a tensor with a row for each"),
        ({"sigma": 0}, "sigma must be a number, above 0"),
        ({"x0": torch.zeros(4)}, r"\[problems, parameters\]"),
        ({"fn": lambda x: x.sum()}, "fn must map"),
        ({"fn": lambda x: bowls(x).detach(), "method": "hybrid"}, "no gradient"),
        ({"x0": torch.zeros(2, 100_000), "covariance": "full"}, "GiB"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        minimize(**{"fn": bowls, "x0": START} | arguments)


def test_a_huge_problem_takes_the_diagonal_model_by_itself():
    result = minimize(lambda x: x.square().sum(2), torch.ones(1, 100_000), sigma=0.01, max_iter=5)
    assert result.fun < 100_000


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("low", "high"), [(-0.3, 0.7), (None, 0.7), (torch.tensor([0.0, -9, 0, -torch.inf]), None)]
)
def test_the_objective_is_never_called_outside_the_bounds(method, low, high):
    def guarded(x):
        assert torch.equal(x, x.clamp(low, high))
        return bowls(x)

    result = minimize(
        guarded,
        START,
        method,
        bounds=(low, high),
        max_iter=300,
        **METHODS[method] | ({"lr": 0.01} if method in ("gd", "hybrid") else {}),
    )
    torch.testing.assert_close(
        result.fun,
        bowls(CENTRES.clamp(low, high)[:, None])[:, 0],
        atol=0.3 if method in ("adam", "gd") else 1e-4,
        rtol=0,
    )


def test_ipop_finds_what_one_run_misses_within_its_budget():
    calls = []

    def rastrigin(x):
        calls.append(x.shape[1])
        return (x**2 + 10 * (1 - torch.cos(2 * torch.pi * x))).sum(2)

    start = torch.full((1, 3), 3.0).double()
    assert minimize(rastrigin, start, sigma=2, bounds=(-5, 5), max_iter=100).fun > 0.5
    calls.clear()
    result = minimize(
        rastrigin, start, sigma=2, restarts="ipop", max_evaluations=15_000, bounds=(-5, 5)
    )
    assert result.fun < 1e-8
    assert 14_000 < sum(calls) == result.evaluations <= 15_000
    assert {7, 14, 28} <= set(calls)


def test_ask_and_tell_is_minimize_even_through_a_pickle():
    search = AskTell(START, seed=3, sigma=0.3)
    for _ in range(20):
        points = search.ask()
        search = pickle.loads(pickle.dumps(search))
        search.tell(bowls(points).numpy())
    seen = []
    minimize(
        lambda x: seen.append(x) or bowls(x), START, seed=3, sigma=0.3, max_iter=21, check_every=21
    )
    assert torch.equal(search.ask(), [x for x in seen if x.shape[1] > 1][20])


@pytest.mark.parametrize("method", ["hybrid", "adam", "gd"])
def test_a_gradient_whose_entries_share_their_memory(method):
    assert minimize(lambda x: (x.sum(2) - 1) ** 2, torch.zeros(1, 3), method).fun < 1e-6


def test_a_flat_landscape_is_searched_more_widely_or_named():
    assert minimize(lambda x: (x - 1e8).square().sum(2), torch.zeros(1, 3)).x.tolist() == [
        pytest.approx([1e8] * 3, rel=1e-5)
    ]
    flat = minimize(lambda x: 0 * x.sum(2), torch.zeros(1, 3))
    assert (flat.reasons, flat.x.tolist()) == ((Stop.FLAT,), [[0, 0, 0]])


@pytest.mark.parametrize("outside", [torch.inf, torch.nan])
def test_a_search_finds_its_way_back_into_a_small_region(outside):
    def fenced(x):
        return (x - 0.003).square().sum(2).where(x.abs().amax(2) < 0.01, outside)

    assert minimize(fenced, torch.zeros(1, 6).double(), sigma=1).fun < 1e-10


@pytest.mark.parametrize(
    "kind", [torch.optim.RMSprop, torch.optim.NAdam, torch.optim.Adagrad, torch.optim.Rprop]
)
def test_a_class_of_torch_optim_steps_as_it_does_in_torch(kind):
    x = START.clone().requires_grad_()
    reference = kind([x], lr=0.01)
    for _ in range(10):
        reference.zero_grad()
        bowls(x[:, None]).sum().backward()
        reference.step()
    torch.testing.assert_close(minimize(bowls, START, kind, lr=0.01, max_iter=10).x, x.detach())


@pytest.mark.parametrize("given", ["sigma", "bounds"])
def test_variables_of_unlike_ranges_fare_as_if_scaled_by_hand(given):
    ranges = torch.tensor([1e-3, 1.0, 2e4], dtype=torch.float64)

    def search(units):
        option = {"sigma": units / 4} if given == "sigma" else {"bounds": (0, units)}
        return minimize(
            lambda x: (x / units - 0.3).square().sum(2), 0.6 * units[None], max_iter=20, **option
        )

    assert search(ranges).fun.item() == pytest.approx(search(ranges**0).fun.item(), rel=1e-6)


@pytest.mark.parametrize("options", [{}, {"sigma": 0.5}, {"method": "adam"}], ids=str)
def test_a_start_near_a_far_wall_stays(options):
    result = minimize(lambda x: x.sum(2), torch.ones(1, 1), bounds=(0, 1e9), max_iter=0, **options)
    assert result.x.item() == pytest.approx(1, rel=1e-3)


def test_the_units_of_the_loss_do_not_decide_convergence():
    result = minimize(lambda x: 1e-15 * (x - 3).square().sum(2), torch.zeros(1, 3).double())
    assert result.reasons == (Stop.CONVERGED,)
    assert result.x[0].tolist() == pytest.approx([3] * 3, abs=1e-4)


@pytest.mark.parametrize(
    ("failing", "reason"),
    [
        (range(3, 90), Stop.CONVERGED),
        (range(999), Stop.NOT_FINITE),
        (range(3, 999), Stop.NOT_FINITE),
    ],
)
def test_a_spell_of_nan_is_outlived_or_named(failing, reason):
    search, generation = AskTell(torch.zeros(1, 3)), 0
    while not search.done and generation < 900:
        search.tell(
            (search.ask() - 3).square().sum(2) * (torch.nan if generation in failing else 1)
        )
        generation += 1
    assert (search.done, search.result().reasons) == (True, (reason,))
    assert (search.result().fun < 1e-6) == (reason == Stop.CONVERGED)


@pytest.mark.parametrize("restarts", [1, 3])
def test_on_a_noisy_objective_x_is_the_mean_and_not_the_luckiest_draw(restarts):
    def noisy(x):
        return (x - 1).square().sum(2) + torch.randn(x.shape[:2])

    result = minimize(
        noisy, torch.zeros(20, 4), max_iter=15, population=200, bounds=(-4, 4), restarts=restarts
    )
    assert torch.equal(result.x, result.mean)
    assert (result.x - 1).square().mean() < 0.05


@pytest.mark.parametrize(
    ("mean", "draw"),
    [
        (lambda x: (x - 2).square().sum(2), lambda x, m: m + x.norm(dim=2) * torch.randn_like(m)),
        (lambda x: 3 + (x - 1).square().sum(2), lambda x, m: torch.poisson(m)),
        (lambda x: 1e6 + x.square().sum(2), lambda x, m: m + torch.randn_like(m)),
    ],
)
def test_fun_is_true_of_x_though_the_noise_does_not_show_at_the_start(mean, draw):
    result = minimize(lambda x: draw(x, mean(x)), torch.zeros(30, 3).double(), max_iter=60)
    assert (result.fun - mean(result.x[:, None])[:, 0]).abs().max() < 2


def test_losses_that_tie_by_chance_are_no_convergence():
    result = minimize(lambda x: (torch.rand(x.shape[:2]) < 0.5).float(), torch.zeros(8, 2))
    assert {reason.name for reason in result.reasons} <= {"NOISY", "UNFINISHED"}
    assert (result.fun - 0.5).abs().max() < 0.3
