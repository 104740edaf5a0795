"""The fastest peer: evosax's CMA-ES, vmapped over the classes and jitted, with the fitness as one
product."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import torch
from evosax.algorithms import CMA_ES, Sep_CMA_ES

from scripts.helpers.workloads import OFFSPRING, evaluator_of, offspring
from softmmp_torch.softmmp.trainer import SoftMMPTrainer


def generations_of(trainer: SoftMMPTrainer, full: bool, count: int) -> Callable[[], object]:
    """`count` generations in one compiled loop, on the problem of `trainer`. That must have Eq. 6
    alone."""
    space, (components, features) = trainer.space, trainer.space.shape
    z = ((trainer.x - space.frames.centres[:, None]) @ space.frames.axes[:, 0]).mT
    own = trainer.labels == torch.arange(len(z))[:, None]
    weights = torch.where(own, 1 / own.sum(1, keepdim=True), 1 / (~own).sum(1, keepdim=True))
    parts = (
        space.origin,
        space.units,
        space.pivot.flatten(),
        torch.cat([z * z, z], dim=1),
        own,
        weights,
    )
    problems = tuple(jnp.asarray(part.numpy()) for part in parts)

    def fitness(x: jax.Array, problem: tuple[jax.Array, ...]) -> jax.Array:
        origin, units, pivot, lifted, own, weights = problem
        ends = np.cumsum([1, 1, 1, 1, components, components * features])
        level, log_beta, high, low, logits, means, logs = jnp.split(
            origin + units * x, ends, axis=1
        )
        means, variances = (
            means.reshape(-1, features),
            jnp.exp(logs).reshape(-1, features) + space.floor,
        )
        spread = (jnp.log(2 * np.pi * variances) + means**2 / variances).sum(1)
        terms = jnp.concatenate([-0.5 / variances, means / variances], axis=1) @ lifted
        terms += (jax.nn.log_softmax(logits).ravel() - spread / 2)[:, None]
        log_p = jax.nn.logsumexp(terms.reshape(len(x), components, -1), axis=1)
        f = 1 - jnp.exp(-jnp.exp(level + jnp.exp(log_beta) * (log_p - pivot)))
        high, low = jax.nn.sigmoid(high), jax.nn.sigmoid(low)
        shortfall = jnp.maximum(jnp.where(own, high - f, f - low), 0)
        return 0.01 * (1 - high + low)[:, 0] ** 2 + 0.99 * shortfall**2 @ weights

    points = offspring(trainer, OFFSPRING)  # Both sides must solve the same problem.
    np.testing.assert_allclose(
        jax.vmap(fitness)(points.numpy(), problems), evaluator_of(trainer)(points), rtol=5e-3
    )

    start = jnp.zeros(space.origin.shape[1])
    strategy = (CMA_ES if full else Sep_CMA_ES)(population_size=OFFSPRING, solution=start)
    settings = strategy.default_params.replace(std_init=0.04)

    def search(key: jax.Array, problem: tuple[jax.Array, ...]) -> jax.Array:
        def generation(state: object, key: jax.Array) -> tuple[object, None]:
            x, state = strategy.ask(key, state, settings)
            return strategy.tell(key, x, fitness(x, problem), state, settings)[0], None

        return jax.lax.scan(
            generation, strategy.init(key, start, settings), jax.random.split(key, count)
        )[0].mean

    searches, keys = jax.jit(jax.vmap(search)), jax.random.split(jax.random.key(0), len(z))
    return lambda: searches(keys, problems).block_until_ready()
