"""Generated work for the speed benchmarks, and their stopwatch.

The reference generation is 10 classes × 23 offspring, 3 components in 100 features (607 parameters
a class), 4,000 samples, float32, and the paper's objective.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from softmmp_torch import SoftMMPClassifier
from softmmp_torch.softmmp.evaluator.base import Evaluator
from softmmp_torch.softmmp.trainer import SoftMMPTrainer

OFFSPRING = 23
REFERENCE: dict[str, Any] = {
    "optimizer": "cmaes",
    "optimizer_options": {"covariance": "full", "decompose_every": 50, "population": OFFSPRING},
    "data_selection": False,
}
PAPER_LOSS: dict[str, Any] = {"rival_weight": 0, "beta_penalty": 0, "start_penalty": 0}


def side_by_side(works: dict[Any, Callable[[], Any]], repeats: int) -> dict[Any, float]:
    """Median milliseconds after one warm-up. The works take turns, so a busy spell slows all
    alike."""
    times: dict[Any, list[float]] = {name: [] for name in works}
    for _ in range(1 + repeats):
        for name, work in works.items():
            started = time.perf_counter()
            work()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            times[name].append(time.perf_counter() - started)
    return {name: 1000 * statistics.median(seconds[1:]) for name, seconds in times.items()}


def milliseconds(work: Callable[[], Any], repeats: int = 3) -> float:
    return side_by_side({"only": work}, repeats)["only"]


def clusters(
    samples: int = 4000, classes: int = 10, features: int = 100, each: int = 3, spread: float = 0.5
) -> tuple[Tensor, Tensor]:
    """Samples and labels: `each` round clusters for each class."""
    generator = torch.Generator().manual_seed(0)
    cluster = torch.arange(samples) % (classes * each)
    centres = spread * torch.randn(classes * each, features, generator=generator)
    return centres[cluster] + torch.randn(samples, features, generator=generator), cluster % classes


def make_trainer(x: Any, labels: Any, device: str = "cpu", **settings: Any) -> SoftMMPTrainer:
    """A trainer at its EM start, without validation folds."""
    usual = {
        "n_components": 3,
        "validation_fraction": 0,
        "map": "plain",
        "scaling": "shared",
        "random_state": 0,
    }
    return SoftMMPClassifier(device=device, **usual | PAPER_LOSS | settings).make_trainer(x, labels)


def evaluator_of(trainer: SoftMMPTrainer) -> Evaluator:
    return trainer.validate(trainer.init(), torch.Generator(trainer.x.device)).objective


def generations_of(trainer: SoftMMPTrainer, count: int) -> Callable[[], Any]:
    """One round of `count` generations, without the validation step before it."""
    generator = torch.Generator(trainer.x.device).manual_seed(0)
    validation = trainer.validate(trainer.init(), generator)
    return lambda: trainer.advance(trainer.init(), validation, generator, range(count), count)


def generation_time(trainer: SoftMMPTrainer, count: int, repeats: int = 3) -> float:
    return milliseconds(generations_of(trainer, count), repeats) / count


def offspring(trainer: SoftMMPTrainer, population: int) -> Tensor:
    problems, size = trainer.space.origin.shape
    noise = torch.randn(problems, population, size, generator=torch.Generator().manual_seed(0))
    return 0.02 * noise.to(trainer.x)
