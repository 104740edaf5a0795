"""Steps replayed as a CUDA graph, which spares the launch of each of their many small kernels.

A graph reads and writes fixed addresses. So each step here copies its result back over the state.
"""

import functools
from collections.abc import Callable

import torch

from softmmp_torch.optim.base import Objective, Optimizer, State
from softmmp_torch.states import flatten, unflatten


def replay(
    optimizer: Optimizer,
    objective: Objective,
    state: State,
    generator: torch.Generator,
    done: int,
    until: int,
) -> State:
    """Like `advance`. The first routine step is captured, and the later ones repeat it."""
    state = unflatten(state, flatten(state, "state"), "state")  # A copy, in which no two tensors are one.
    slots = flatten(state, "state")

    def step(iteration: int) -> None:
        after = flatten(optimizer.step(objective, state, generator, iteration), "state")
        # Cloned first, as one slot's new value may be the tensor in another.
        changed = {name: tensor.clone() for name, tensor in after.items() if tensor is not slots[name]}
        for name, tensor in changed.items():
            slots[name].copy_(tensor)

    again = None
    for iteration in range(done + 1, until + 1):
        if not state.is_routine(iteration):
            step(iteration)
        elif again is None:
            again = capture(functools.partial(step, iteration), generator)
        else:
            again()
    return state


def capture(work: Callable[[], None], generator: torch.Generator) -> Callable[[], None]:
    """Do `work` once, which warms it up, and return a function that does it again."""
    with torch.cuda.device(generator.device):
        main, side = torch.cuda.current_stream(), _side_stream(torch.cuda.current_device())
        side.wait_stream(main)
        with torch.cuda.stream(side):
            work()
        main.wait_stream(side)

        graph = torch.cuda.CUDAGraph()
        if hasattr(graph, "register_generator_state"):  # Later releases of torch need no telling.
            graph.register_generator_state(generator)
        with torch.cuda.graph(graph, stream=side):
            work()  # Recorded, not run.
    return graph.replay


@functools.cache
def _side_stream(device: int) -> torch.cuda.Stream:
    """One for each card, since every stream gets a cuBLAS workspace of its own."""
    return torch.cuda.Stream(device)
