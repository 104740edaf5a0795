"""The hybrid's quasi-Newton shift, and the truth of what `minimize` answers."""

import math

import numpy as np
import pytest
import torch
from scipy.optimize import LbfgsInvHessProduct

from softmmp_torch.optim import AskTell, Stop, minimize
from softmmp_torch.optim.quasi_newton import QuasiNewton, inverse_hessian_times

METHODS = "cmaes", "hybrid", "lbfgs", "adam", "gd"


def rosenbrock(x):
    return (100 * (x[..., 1:] - x[..., :-1] ** 2) ** 2 + (1 - x[..., :-1]) ** 2).sum(2)


def rastrigin(x):
    return (x**2 + 10 * (1 - (2 * math.pi * x).cos())).sum(2)


def test_the_direction_is_scipys_and_unused_pairs_do_not_count():
    root = torch.randn(6, 6).double()
    moves, grad = torch.randn(1, 4, 6).double(), torch.randn(1, 6).double()
    changes = moves @ (root @ root.T)
    wanted = LbfgsInvHessProduct(moves[0].numpy(), changes[0].numpy()).matvec(grad[0].numpy())
    padded = (torch.cat([each[:, :2], 0 * each, each[:, 2:]], 1) for each in (moves, changes))
    np.testing.assert_allclose(
        inverse_hessian_times(grad, *padded, torch.ones_like(grad))[0], wanted
    )


@pytest.mark.parametrize("lr", [1e-5, 1e-2, 10])
def test_the_shift_needs_no_step_size(lr):
    x0 = torch.zeros(2, 8, dtype=torch.float64)
    assert minimize(rosenbrock, x0, "hybrid", max_iter=150, lr=lr).fun.max() < 1e-8


def test_lr_is_the_first_steps_length():
    def slope(x):
        return x.sum(2)

    x0 = torch.zeros(1, 3)
    first_trial = minimize(slope, x0, "lbfgs", max_iter=2, lr=0.1).x
    torch.testing.assert_close(first_trial, torch.full((1, 3), -0.1))
    shift = QuasiNewton(lr=0.1)
    doubled = shift.step(slope, shift.init(x0, torch.ones_like(x0)), torch.Generator(), 1).x
    torch.testing.assert_close(doubled, torch.full((1, 3), -0.2), rtol=0.02, atol=0)


def test_the_hybrid_leaves_local_minima_as_cmaes_does():
    x0 = torch.full((16, 10), 4.2, dtype=torch.float64)
    hybrid, cmaes, adam = (
        minimize(rastrigin, x0, method, max_iter=120, **options).fun.mean()
        for method, options in [("hybrid", {"sigma": 2}), ("cmaes", {"sigma": 2}), ("adam", {})]
    )
    assert hybrid < min(cmaes, adam / 5)


def test_one_problem_does_not_steer_another():
    def with_neighbour(factor):
        factors = torch.tensor([[1], [factor]])
        x0 = torch.zeros(2, 5)
        return minimize(lambda x: factors * rosenbrock(x), x0, "hybrid", max_iter=20).x[0]

    assert torch.equal(with_neighbour(1e6), with_neighbour(torch.nan))


@pytest.mark.parametrize("method", METHODS)
def test_an_objective_may_change_its_argument(method):
    def spoiling(x):
        x -= torch.tensor([3.0, -1])
        return x.square().sum(2)

    options = {"lr": 0.1} if method == "adam" else {}
    result = minimize(spoiling, torch.zeros(1, 2), method, max_iter=300, **options)
    torch.testing.assert_close(result.x, torch.tensor([[3.0, -1]]), atol=1e-2, rtol=0)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("budget", [{"max_iter": 40}, {"max_evaluations": 400}], ids=str)
def test_on_a_noisy_objective_fun_is_true_of_x(method, budget):
    def noisy(x):
        return (x - 1).square().sum(2) + torch.randn(x.shape[:2])

    result = minimize(noisy, torch.zeros(20, 4), method, **budget)
    errors = result.fun - (result.x - 1).square().sum(1)
    assert errors.mean().abs() < 0.15
    assert errors.abs().max() < 0.7
    assert result.evaluations <= budget.get("max_evaluations", math.inf)


@pytest.mark.parametrize("method", ["cmaes", "hybrid", "lbfgs"])
def test_variables_of_unlike_scales_are_solved_in_float32(method):
    scales = torch.tensor([1, 1e-6, 100])
    result = minimize(lambda x: (x / scales - 1).square().sum(2), torch.zeros(4, 3), method)
    assert result.fun.max() < 1e-6


@pytest.mark.parametrize("method", ["adam", "hybrid"])
def test_a_search_in_bfloat16_moves(method):
    def bowl(x):
        assert x.dtype == torch.bfloat16
        return (x - 5).square().sum(2)

    result = minimize(bowl, torch.full((1, 3), 4, dtype=torch.bfloat16), method, max_iter=300)
    assert result.x.dtype == torch.bfloat16
    assert (result.x - 5).abs().max() < 0.1


@pytest.mark.parametrize("method", ["adam", "gd", torch.optim.SGD])
def test_a_nan_gradient_is_named(method):
    x0 = torch.tensor([[0.0, 0], [3, 3]])
    result = minimize(lambda x: x.square().sum(2).sqrt() - x[..., 0] / 2, x0, method, max_iter=5)
    assert result.reasons == (Stop.NO_GRADIENT, Stop.UNFINISHED)


@pytest.mark.parametrize(
    ("bounds", "x0", "wanted"),
    [
        ([(0, 1), (-5, 5)], [0.5, 0], [1, 5]),
        ([(0, 1), (None, 2), (-1, None)], [0.5, 0, 0], [1, 2, 9]),
        (([0, -5], [1, 5]), [0.5, 0], [1, 5]),
        ((torch.tensor([-5, 1]), torch.tensor([0, 5])), [-1, 2.0], [0, 5]),
    ],
)
def test_bounds_are_read_as_they_were_meant(bounds, x0, wanted):
    result = minimize(lambda x: (x - 9).square().sum(2), torch.tensor([x0]).double(), bounds=bounds)
    assert result.x[0].tolist() == pytest.approx(wanted, abs=1e-3)


def test_bounds_that_could_mean_two_things_are_refused():
    with pytest.raises(ValueError, match="a pair for each variable"):
        minimize(rosenbrock, torch.tensor([[0.0, 3]]), bounds=[(-5, 1), (0, 5)])


def test_ask_and_tell_names_its_one_method():
    with pytest.raises(ValueError, match="CMA-ES alone"):
        AskTell(torch.zeros(1, 2), method="hybrid")
