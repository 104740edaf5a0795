"""`ModuleOptimizer` beside Adam and evosax. evosax comes with the extra `bench`."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch.nn import functional

from scripts.helpers.common import load_table, on_each_core, print_table, run_parts, spread
from scripts.helpers.workloads import side_by_side
from softmmp_torch.optim import ModuleOptimizer

STEPS = 300
MISS_COSTS = {"breast cancer": 10, "german": 5}
"""What a missed positive costs, where a false alarm costs 1."""
POPULATION = 16
Data = tuple[Tensor, Tensor]


def batches(data: Data, size: int, steps: int = STEPS) -> Iterator[Data]:
    for _ in range(steps):
        rows = torch.randperm(len(data[1]))[:size]
        yield data[0][rows], data[1][rows]


def train(
    model: nn.Module, data: Data, size: int, method: str, fitness: Any = None, **options: Any
) -> nn.Module:
    optimizer = ModuleOptimizer(model, method, seed=torch.initial_seed(), **options)
    for x, y in batches(data, size):
        ranks = fitness and (lambda model, x=x, y=y: fitness(model(x), y))
        optimizer.step(lambda model, x=x, y=y: functional.cross_entropy(model(x), y), ranks)
    return model.eval()


def digits(seed: int) -> tuple[Data, Data]:
    x, y = load_digits(return_X_y=True)
    x, test_x, y, test_y = train_test_split(x / 16, y, random_state=seed)
    return (torch.tensor(x).float(), torch.tensor(y)), (
        torch.tensor(test_x).float(),
        torch.tensor(test_y),
    )


def convolutional() -> nn.Module:
    layers = nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU()
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.2), nn.Linear(288, 10))


def perceptron() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 16), nn.Tanh(), nn.Linear(16, 10))


def digits_loss(build: Callable[[], nn.Module], method: str, lr: float, seed: int) -> float:
    torch.manual_seed(seed)
    data, (x, y) = digits(seed)
    return functional.cross_entropy(train(build(), data, 64, method, lr=lr)(x), y).item()


def mini_batches(root: Path) -> None:
    rows = []
    for build in perceptron, convolutional:
        for lr in 0.001, 0.01:
            cells = []
            for method in "adam", "hybrid":
                jobs = [(build, method, lr, seed) for seed in range(5)]
                cells.append(spread(on_each_core(digits_loss, jobs).values(), 3))
            rows.append([build.__name__, lr, *cells])
    title = f"Test cross-entropy on digits after {STEPS} steps, 5 seeds"
    print_table(title, ["Network", "lr", "Adam", "Hybrid"], rows)


def screening_data(name: str, root: Path, seed: int) -> tuple[Data, Data]:
    """Standardised halves, in which the rarer class is 1."""
    if name == "breast cancer":
        x, y = load_breast_cancer(return_X_y=True)
    else:
        table = load_table(name, root, seed)
        x = pd.get_dummies(pd.concat([table.x, table.test_x])).to_numpy(float)
        y = np.concatenate([table.y, table.test_y])
    y = y == pd.Series(y).value_counts().idxmin()
    x, test_x, y, test_y = train_test_split(x, y, test_size=0.5, stratify=y, random_state=seed)

    def standardised(rows: np.ndarray) -> Tensor:
        return torch.tensor((rows - x.mean(0)) / (x.std(0) + 1e-6)).float().clamp(-10, 10)

    return (standardised(x), torch.tensor(y).long()), (
        standardised(test_x),
        torch.tensor(test_y).long(),
    )


@torch.no_grad()
def screening_costs(name: str, root: Path, seed: int) -> list[float]:
    data, (test_x, test_y) = screening_data(name, root, seed)
    costs = torch.tensor([[0.0, 1], [MISS_COSTS[name], 0]])

    def cost(scores: Tensor, y: Tensor, threshold: float = 0) -> Tensor:
        return costs[y, (scores[:, 1] - scores[:, 0] > threshold).long()].mean()

    def trained(method: str, fitness: Any = None, **options: Any) -> nn.Module:
        torch.manual_seed(seed)
        return train(nn.Linear(test_x.shape[1], 2), data, 256, method, fitness, **options)

    adam = trained("adam", lr=0.01)
    threshold = min(np.linspace(-5, 5, 101), key=lambda each: cost(adam(data[0]), data[1], each))
    results = [cost(adam(test_x), test_y), cost(adam(test_x), test_y, threshold)]
    for options in {}, {"sigma": 0.05}:
        results.append(cost(trained("hybrid", cost, **options)(test_x), test_y))
    return list(map(float, results))


def costs(root: Path) -> None:
    rows = []
    for name in MISS_COSTS:
        results = on_each_core(screening_costs, [(name, root, seed) for seed in range(10)])
        rows.append([name, *(spread(column, 3) for column in np.array(list(results.values())).T)])
    header = "Data", "Adam", "Adam, tuned threshold", "Hybrid", "Hybrid, sigma=0.05"
    print_table("The mean cost of a test sample, 10 seeds", header, rows)


def generation(root: Path) -> None:
    import jax
    import jax.numpy as jnp
    from evosax.algorithms import Sep_CMA_ES

    model = perceptron()
    x, y = next(batches(digits(0)[0], 256))
    optimizer = ModuleOptimizer(model, "cmaes", population=POPULATION)
    start = [jnp.asarray(each.detach().numpy()) for each in model.parameters()]
    strategy = Sep_CMA_ES(population_size=POPULATION, solution=start)
    settings = strategy.default_params.replace(std_init=0.003)
    state = strategy.init(jax.random.key(0), start, settings)
    batch = jnp.asarray(x.numpy()), jnp.asarray(y.numpy())

    def loss(layers: list[jax.Array], x: jax.Array, y: jax.Array) -> jax.Array:
        scores = jnp.tanh(x @ layers[0].T + layers[1]) @ layers[2].T + layers[3]
        return -jax.nn.log_softmax(scores)[jnp.arange(len(y)), y].mean()

    @jax.jit
    def theirs(key: jax.Array, state: Any, x: jax.Array, y: jax.Array) -> Any:
        offspring, state = strategy.ask(key, state, settings)
        losses = jax.vmap(loss, (0, None, None))(offspring, x, y)
        return strategy.tell(key, offspring, losses, state, settings)[0]

    key = jax.random.key(1)
    works = {
        "evosax": lambda: theirs(key, state, *batch).mean.block_until_ready(),
        "ours": lambda: optimizer.step(lambda model: functional.cross_entropy(model(x), y)),
    }
    times = [f"{ms:.2f}" for ms in side_by_side(works, 200).values()]
    title = f"A generation of {POPULATION} perceptrons of 1,210 parameters, on 256 samples"
    print_table(title, ["evosax (ms)", "Ours (ms)"], [times])


if __name__ == "__main__":
    run_parts(__doc__, [mini_batches, costs, generation])
