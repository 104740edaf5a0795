from dataclasses import replace

import numba
import pytest
import torch
from torch import distributions
from torch.utils._python_dispatch import TorchDispatchMode

from softmmp_torch import SoftMMPClassifier
from softmmp_torch.nn import tiling
from softmmp_torch.optim.cmaes import both_signs
from softmmp_torch.softmmp.evaluator.base import Evaluator


def trainer_for(blobs, **settings):
    usual = {
        "n_components": 2,
        "variance_floor": 0.2,
        "covariance": "diagonal",
        "validation_fraction": 0.5,
        "map": "plain",
        "kernel": "float32",
    }
    model = SoftMMPClassifier("adam", random_state=0, **usual | settings)
    trainer = model.make_trainer(*blobs, sample_weight=torch.rand(len(blobs[1])) + 0.5)
    state = trainer.init()
    return trainer, state, trainer.validate(state, torch.Generator())


def one_at_a_time(trainer, validation, x, problem, offspring):
    fold, k = divmod(problem, 3)
    m, at = trainer.space.decode(x), (problem, offspring)
    frames, own, weights = (
        trainer.space.frames,
        trainer.folds.labels == k,
        trainer.folds.weights[fold],
    )
    z = (trainer.x[fold] - frames.centres[problem]) @ frames.axes[problem]
    normal = distributions.Normal(
        m.means[at][:, None], (m.log_variances[at].exp() + 0.2).sqrt()[:, None]
    )
    log_p = (normal.log_prob(z).sum(2) + m.logits[at].log_softmax(0)[:, None]).logsumexp(0)
    log_kappa, beta, high, low = m.scalars[at]
    score = log_kappa + beta * log_p
    f = 1 - torch.exp(-score.exp())

    def mean(values, mask):
        return (values * weights)[mask].sum() / weights[mask].sum()

    loss = mean((high - f).relu() ** 2, own) + mean((f - low).relu() ** 2, ~own)
    lead = score - validation.scores[fold][:, torch.arange(3) != k].amax(1)
    rival = 3 * mean((1 - torch.where(own, lead, -lead)).relu() ** 2, weights > 0)
    penalty = (
        0.01 * (beta.log() - trainer.space.origin[problem, 1]) ** 2
        + 1e-5 * x[at][4:].square().sum()
    )
    return 0.01 * (1 - high + low) ** 2 + 0.99 * loss + rival + penalty


@pytest.mark.parametrize("covariance", ["diagonal", "full"])
@pytest.mark.parametrize(("in_torch", "tile"), [(False, 2**19), (True, 2**19), (True, 1)])
def test_the_batch_equals_a_plain_loss_in_value_and_gradient(
    blobs, covariance, in_torch, tile, monkeypatch
):
    monkeypatch.setattr(tiling, "CPU_TILE", tile)
    monkeypatch.setattr(numba.config, "DISABLE_JIT", in_torch)
    trainer, state, validation = trainer_for(blobs, covariance=covariance, data_selection=False)
    x = (0.3 * torch.randn(9, 2, state.x.shape[1])).requires_grad_()
    plain = torch.stack(
        [one_at_a_time(trainer, validation, x, p, o) for p in range(9) for o in range(2)]
    )
    batched = validation.objective(x).flatten()
    torch.testing.assert_close(batched, plain, rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(
        validation.objective(x.detach()).flatten(), plain, rtol=1e-4, atol=1e-6
    )
    slopes = [torch.autograd.grad(f.sum(), x)[0] for f in (batched, plain)]
    torch.testing.assert_close(*slopes, rtol=1e-3, atol=1e-5)
    torch.testing.assert_close(
        validation.objective.gradient(x.detach()[:, 0]), slopes[1][:, 0], rtol=1e-3, atol=1e-5
    )


@pytest.mark.parametrize("covariance", ["diagonal", "full"])
@pytest.mark.parametrize(("population", "sigma"), [(4, 0.01), (7, 1.0)])
def test_mirrored_offspring_are_models_of_the_space_near_their_steps(
    blobs, covariance, population, sigma
):
    trainer, state, validation = trainer_for(blobs, covariance=covariance, n_components=3)
    space, x = trainer.space, 0.3 * torch.randn_like(state.x)
    half = sigma * torch.randn(9, (population + 1) // 2, x.shape[1])
    steps, (rows, *_) = both_signs(half, population), space.mirror(x, half, population)
    coefficients = (
        (rows[:, :, :1] + both_signs(rows[:, :, 1:], population, dim=2)).transpose(1, 2).double()
    )
    squares, linear, _ = coefficients.split(4, dim=3)
    mixture = torch.cat(
        [(linear / -squares / 2).flatten(2), (-0.5 / squares - 0.2).log().flatten(2)], dim=2
    )
    size, points = mixture.shape[2], x[:, None] + steps
    points[..., -size:] = (mixture - space.origin[:, None, -size:]) / space.units[:, None, -size:]

    evaluator = replace(validation.objective, loss=replace(trainer.loss, start_penalty=0))
    torch.testing.assert_close(
        evaluator.mirrored(x, half, population), evaluator(points), rtol=1e-3, atol=1e-6
    )
    if sigma < 1:
        assert (points - x[:, None] - steps).norm() < 0.02 * steps.norm()


@pytest.mark.parametrize("covariance", ["diagonal", "full"])
@pytest.mark.parametrize(("population", "sigma"), [(4, 0.01), (7, 1.0), (30, 0.2), (9, 4.0)])
def test_the_compiled_mirror_equals_the_plain_one(blobs, covariance, population, sigma):
    keep = (blobs[1] != 0) | (torch.arange(300) < 8).numpy()  # One class has components of padding.
    _, state, validation = trainer_for(
        (blobs[0][keep], blobs[1][keep]), covariance=covariance, n_components=5
    )
    compiled, x = validation.objective, 0.3 * torch.randn_like(state.x)
    steps = sigma * torch.randn(9, (population + 1) // 2, x.shape[1])
    steps[0, 0, -1] = torch.nan
    plain = Evaluator(compiled.space, compiled.loss, compiled.samples.joined())
    wanted = plain.mirrored(x, steps, population)
    assert wanted.isnan().sum() == 2
    torch.testing.assert_close(
        compiled.mirrored(x, steps, population), wanted, rtol=1e-3, atol=0, equal_nan=True
    )


def test_the_tile_and_not_the_population_sets_the_largest_new_tensor(blobs, monkeypatch):
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    monkeypatch.setattr(tiling, "CPU_TILE", 2**17)
    monkeypatch.setattr(numba.config, "DISABLE_JIT", True)
    _, state, validation = trainer_for(
        (blobs[0].repeat(10, 0), blobs[1].repeat(10)), data_selection=False
    )
    with Sizes():
        validation.objective(torch.zeros(9, 100, state.x.shape[1]))
    assert 2**16 < max(sizes) <= 2**17  # All pairs at once would be 5.4 million.


def test_selection_shrinks_the_work_and_keeps_the_objective(blobs):
    x, y = blobs
    apart = x + 12 * torch.eye(4)[y].numpy(), y
    trainer, state, validation = trainer_for(apart)
    for done in range(0, 200, 20):
        state = trainer.advance(
            state, validation, torch.Generator(), range(done, done + 20), done + 20
        )
        validation = trainer.validate(state, torch.Generator())
    assert validation.objective.samples.z.shape[1] == 1  # One chunk of the three.
    assert validation.objective(state.x[:, None])[:3].mean().item() == pytest.approx(
        validation.objective_value, rel=1e-4
    )


def test_a_sample_of_too_many_is_unbiased(blobs):
    trainer, state, validation = trainer_for(blobs)
    trainer.capacity, estimates = 30, []
    for seed in range(100):
        validation = trainer.validate(state, torch.Generator().manual_seed(seed))
        estimates.append(validation.objective(state.x[:, None])[:3].mean())
    assert validation.objective.samples.pairs[:, :, 2].count_nonzero((1, 2)).max() == 30
    assert torch.stack(estimates).mean().item() == pytest.approx(
        validation.objective_value, rel=0.03
    )


def test_padding_is_neither_searched_nor_felt(blobs):
    x, y = blobs
    keep = (y != 0) | (torch.arange(len(y)) < 8).numpy()
    trainer, state, _ = trainer_for((x[keep], y[keep]), n_components=6)
    assert state.free[0].sum() < state.free[1].sum()
    noise = torch.randn_like(state.x) * (1 - state.free)
    before, after = (
        trainer.validate(type(state)(**vars(state) | {"x": v}), torch.Generator())
        for v in (state.x, noise)
    )
    torch.testing.assert_close(before.scores, after.scores)
