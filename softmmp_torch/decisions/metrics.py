"""The measures that a user is judged by, and the search for the class offsets that serve one best.

A metric is a function of confusion matrices `[..., true, predicted]`, for which higher is better.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from softmmp_torch.checks import check_number
from softmmp_torch.linalg import sum_by
from softmmp_torch.nn.tiling import tile_shape
from softmmp_torch.optim import minimize
from softmmp_torch.readers.labels import class_number

Metric = Callable[[Tensor], Tensor]

SEARCHES, POPULATION, GENERATIONS = 3, 24, 50
"""A metric is a step function with many equal peaks, so the mean of a few searches is steadier than
one."""
LABEL_SHARE = 0.2
"""In the search, a sample counts so much by its label, and the rest by its probabilities."""


def accuracy(confusion: Tensor) -> Tensor:
    return _right(confusion).sum(-1) / confusion.sum((-2, -1))


def balanced_accuracy(confusion: Tensor) -> Tensor:
    """The mean recall of the classes that occur."""
    return (_right(confusion) / confusion.sum(-1)).nanmean(-1)


def f1_macro(confusion: Tensor) -> Tensor:
    return (2 * _right(confusion) / (confusion.sum(-1) + confusion.sum(-2))).nanmean(-1)


def mcc(confusion: Tensor) -> Tensor:
    """Matthews' correlation coefficient, in Gorodkin's form for several classes."""
    true, predicted = _shares(confusion)
    spreads = (1 - true.square().sum(-1)) * (1 - predicted.square().sum(-1))
    above_chance = accuracy(confusion) - (true * predicted).sum(-1)
    return torch.where(spreads > 1e-12, above_chance / spreads.sqrt(), 0)


def quadratic_kappa(confusion: Tensor) -> Tensor:
    """Cohen's kappa with quadratic weights, for classes that are grades in their sorted order."""
    grades = torch.arange(confusion.shape[-1], device=confusion.device)
    distances = (grades[:, None] - grades).square().to(confusion.dtype)
    true, predicted = _shares(confusion)
    observed = (confusion * distances).sum((-2, -1)) / confusion.sum((-2, -1))
    return (1 - observed / (true @ distances * predicted).sum(-1)).nan_to_num(0.0)


def _right(confusion: Tensor) -> Tensor:
    return confusion.diagonal(dim1=-2, dim2=-1)


def _shares(confusion: Tensor) -> tuple[Tensor, Tensor]:
    total = confusion.sum((-2, -1))[..., None]
    return confusion.sum(-1) / total, confusion.sum(-2) / total


METRICS: dict[str, Metric] = {
    f.__name__: f for f in (balanced_accuracy, f1_macro, mcc, quadratic_kappa)
}


def apply_metric(metric: Metric, confusion: Tensor) -> Tensor:
    """`metric(confusion)`, with a clear error for a user's function that does not keep the batch
    axes."""
    advice = (
        "metric must map a tensor of confusion matrices [..., true, "
        "predicted] to their scores [...]"
    )
    try:
        scores = torch.as_tensor(metric(confusion)).to(confusion)
    except (TypeError, IndexError, RuntimeError, ValueError) as error:
        raise ValueError(f"{advice}, but it raised: {error}") from error
    if scores.shape != confusion.shape[:-2]:
        raise ValueError(f"{advice}; it mapped {list(confusion.shape)} to {list(scores.shape)}.")
    return scores


def confusion_matrices(truth: Tensor, predicted: Tensor) -> Tensor:
    """`[..., true, predicted]`, from each sample's weight on each class and from labels
    `[..., samples]`."""
    classes = truth.shape[1]
    flat = predicted.reshape(-1, len(truth))
    sums = torch.stack([sum_by(truth, labels, classes) for labels in flat])
    return sums.mT.reshape(*predicted.shape[:-1], classes, classes)


def tune_offsets(
    metric: Metric, log_proba: Tensor, labels: Tensor, weights: Tensor, seed: int
) -> tuple[Tensor, list[float]]:
    """The offsets by CMA-ES, and the metric of the samples' labels after each generation.

    One more coordinate moves all the offsets along the log of the classes' shares. Most metrics ask
    mainly for that, and with many classes the search would not find the direction by itself.
    """
    samples, classes = log_proba.shape
    weights = weights[:, None] / weights.mean()
    hard = functional.one_hot(labels, classes) * weights
    soft = (log_proba.exp() * weights).lerp(hard, LABEL_SHARE)
    rarity = -soft.sum(0).clamp(min=1e-6).log()
    one_each = torch.eye(classes, device=labels.device) / classes**0.5
    basis = torch.cat([one_each, (rarity - rarity.mean())[None]])
    step, _ = tile_shape(samples, classes, labels.device)

    def score(truth: Tensor, x: Tensor) -> Tensor:
        parts = ((log_proba + offsets[:, None]).argmax(2) for offsets in (x @ basis).split(step))
        return torch.cat([apply_metric(metric, confusion_matrices(truth, part)) for part in parts])

    means: list[Tensor] = []
    minimize(
        lambda x: -score(soft, x.flatten(0, 1)).view(x.shape[:2]),
        log_proba.new_zeros(SEARCHES, len(basis)),
        max_iter=GENERATIONS,
        seed=seed,
        check_every=1,
        callback=lambda generation, state: means.append(state.x.mean(0)),
        population=POPULATION,
        covariance="diagonal",
    )
    return means[-1] @ basis, score(hard, torch.stack(means)).tolist()


def check_costs(costs: Any) -> None:
    if not isinstance(costs, Mapping) or not all(
        isinstance(row, Mapping) for row in costs.values()
    ):
        raise ValueError(f"costs must be a dict of dicts, costs[true][predicted]; got {costs!r}.")
    for row in costs.values():
        for cost in row.values():
            check_number("Each cost", cost, min=-1e30, max=1e30)


def cost_matrix(costs: Mapping[Any, Mapping[Any, float]], classes: np.ndarray) -> Tensor:
    """`[true, predicted]`. Where `costs` is silent, a mistake costs 1 and a right answer 0."""
    matrix = 1 - torch.eye(len(classes))
    for true, row in costs.items():
        place = class_number(true, classes, "costs")
        for predicted, cost in row.items():
            matrix[place, class_number(predicted, classes, "costs")] = float(cost)
    return matrix
