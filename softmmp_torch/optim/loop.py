"""The one loop that drives every optimizer."""

import torch

from softmmp_torch.optim.base import Objective, Optimizer, State


def advance(
    optimizer: Optimizer,
    objective: Objective,
    state: State,
    generator: torch.Generator,
    done: int,
    until: int,
) -> State:
    """Take the steps after number `done`, up to number `until`, without waiting for the device."""
    for iteration in range(done + 1, until + 1):
        state = optimizer.step(objective, state, generator, iteration)
    return state
