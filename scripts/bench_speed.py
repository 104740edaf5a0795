"""The reference generation beside the peer stack: pycma, with one offspring evaluated at a time.

The reference is 10 classes × 23 offspring, 3 components in 100 features (607 parameters a class),
4,000 generated samples, float32, and the paper's objective.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import cma
import numpy as np
import torch
from common import print_table
from torch import Tensor, distributions

from softmmp_torch import GradientFeatures, SoftMMPClassifier
from softmmp_torch.devices import resolve_device
from softmmp_torch.learning.folds import make_folds
from softmmp_torch.softmmp.trainer import SoftMMPTrainer

CLASSES, OFFSPRING, COMPONENTS, FEATURES, SAMPLES = 10, 23, 3, 100, 4000
PAPER_LOSS: dict[str, Any] = {"rival_weight": 0, "beta_penalty": 0, "start_penalty": 0}


def milliseconds(work: Callable[[], Any], repeats: int, device: torch.device) -> float:
    """The median, after one warm-up."""
    times = []
    for _ in range(1 + repeats):
        started = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times[1:])


def make_trainer(device: torch.device, **settings: Any) -> SoftMMPTrainer:
    generator = torch.Generator().manual_seed(0)
    clusters = torch.arange(SAMPLES) % (CLASSES * COMPONENTS)
    centres = 0.5 * torch.randn(CLASSES * COMPONENTS, FEATURES, generator=generator)
    x = (centres[clusters] + torch.randn(SAMPLES, FEATURES, generator=generator)).to(device)
    folds = make_folds(x[None], (clusters % CLASSES).to(device), x.new_ones(SAMPLES), 0, generator)
    model = SoftMMPClassifier(n_components=COMPONENTS, **PAPER_LOSS, **settings)
    return model._make_trainer(folds, model._find_start(folds, seed=0), seed=0)


def generation_time(trainer: SoftMMPTrainer, rounds: int, length: int) -> float:
    """The mean over a run of `rounds` reviews, each followed by `length` generations."""
    generator = torch.Generator(trainer.x.device).manual_seed(0)

    def run() -> None:
        state = trainer.init()
        for done in range(0, rounds * length, length):
            trainer.review(state, generator)
            state = trainer.advance(state, generator, done, done + length)

    return milliseconds(run, 3, trainer.x.device) / (rounds * length)


def plain_fitness(theta: Tensor, z: Tensor, own: Tensor, floor: float) -> float:
    """Eq. 6 for one offspring, as a user would write it."""
    scalars, logits, means, log_variances = theta.split([4, COMPONENTS, *[COMPONENTS * FEATURES] * 2])
    normal = distributions.Normal(
        means.view(COMPONENTS, -1), (log_variances.exp() + floor).sqrt().view(COMPONENTS, -1)
    )
    mixture = distributions.MixtureSameFamily(
        distributions.Categorical(logits=logits), distributions.Independent(normal, 1)
    )
    f = 1 - torch.exp(-torch.exp(scalars[0] + scalars[1].exp() * mixture.log_prob(z)))
    high, low = scalars[2:].sigmoid()
    loss = (high - f[own]).relu().square().mean() + (f[~own] - low).relu().square().mean()
    return float(0.01 * (1 - high + low) ** 2 + 0.99 * loss)


def peer_time(trainer: SoftMMPTrainer, generations: int) -> float:
    space, device = trainer.space, trainer.x.device
    rotated = (trainer.x - space.frames.centres[:, None]) @ space.frames.axes[:, 0]
    options = {"popsize": OFFSPRING, "seed": 1, "verbose": -9}
    strategies = [cma.CMAEvolutionStrategy(start.tolist(), 0.02, options) for start in space.origin]

    def run() -> None:
        for _ in range(generations):
            for k, strategy in enumerate(strategies):
                offspring, own = strategy.ask(), trainer.folds.labels == k
                thetas = torch.from_numpy(np.array(offspring)).to(trainer.x)
                strategy.tell(offspring, [plain_fitness(t, rotated[k], own, space.floor) for t in thetas])

    return milliseconds(run, 3, device) / generations


def main(device: torch.device) -> None:
    full = {"covariance": "full", "decompose_every": 50, "population": OFFSPRING}
    reference = make_trainer(device, optimizer="cmaes", optimizer_options=full, data_selection=False)
    times = {
        "Reference generation, full C decomposed every 50": generation_time(reference, 1, 50),
        "Default hybrid with data selection, over 200 generations": generation_time(
            make_trainer(device), 10, 20
        ),
    }
    points = 0.02 * torch.randn(CLASSES, OFFSPRING, reference.space.origin.shape[1], device=device)
    rows = torch.randn(CLASSES, OFFSPRING * COMPONENTS, 2 * FEATURES + 1, device=device)
    product = rows @ reference.evaluator.lifted
    times["Population fitness alone"] = milliseconds(lambda: reference.evaluator(points), 30, device)
    times["Its bare matrix product"] = milliseconds(
        lambda: torch.bmm(rows, reference.evaluator.lifted, out=product), 30, device
    )
    peer = peer_time(reference, 4)
    table = [[name, f"{ms:.1f}", f"{peer / ms:.1f}×"] for name, ms in ({"Peer stack": peer} | times).items()]
    print_table(
        f"On {device}, with {torch.get_num_threads()} threads",
        ["Work", "ms", "Against the peer stack"],
        table,
    )

    images, features = (torch.rand(20_000, 28, 28, device=device), GradientFeatures(device=str(device)))
    rate = 1000 * len(images) / milliseconds(lambda: features.transform(images), 3, device)
    print(f"\ne-grg: {rate:,.0f} images a second")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", type=resolve_device)
    main(parser.parse_args().device)
