"""The measure that a run is judged by: the error, the user's metric, or the mean cost."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import pandas as pd
import torch
from torch import Tensor

from softmmp_torch.decisions.metrics import METRICS, apply_metric
from softmmp_torch.estimator.classifier import Classifier
from softmmp_torch.readers.files import open_text


def measure_name(model: Classifier) -> str:
    if len(model.chain_.decision.costs):
        return "cost"
    metric = model.metric
    return (
        getattr(metric, "__name__", "metric")
        if callable(metric)
        else metric.removeprefix("function ")
    )


@dataclass(frozen=True)
class Measures:
    """How a model fares on some labelled samples. metrics.json, `evaluate` and the summary all show
    this."""

    name: str
    """The measure that the run is judged by."""
    values: dict[str, float]
    """The error, each named metric, and the model's own metric or mean cost."""
    log_loss: float
    samples: int

    @classmethod
    def of(cls, model: Classifier, confusion: Tensor, log_loss: float, samples: int) -> Self:
        """Measure a confusion matrix whose first rows are the model's classes."""
        confusion = confusion.double()
        classes = len(model.classes_)
        values = {"error": (confusion.sum() - confusion.trace()) / confusion.sum()}
        values |= {name: metric(confusion) for name, metric in METRICS.items()}
        if len(costs := model.chain_.decision.costs):
            # A mistake on a class that the model lacks costs as much as the dearest that it knows.
            all_costs = costs.max() * (1 - torch.eye(len(confusion)))
            all_costs[:classes, :classes] = costs
            values["cost"] = (confusion * all_costs).sum() / confusion.sum()
        elif callable(model.metric):
            values[measure_name(model)] = apply_metric(
                model.metric, confusion[None, :classes, :classes]
            )[0]
        return cls(
            measure_name(model), {name: float(v) for name, v in values.items()}, log_loss, samples
        )

    @property
    def loss(self) -> float:
        """The run's own measure for a sweeper, which minimises."""
        return (
            self.values[self.name] if self.name in ("error", "cost") else 1 - self.values[self.name]
        )

    def as_dict(self) -> dict[str, Any]:
        return self.values | {"log_loss": self.log_loss, "samples": self.samples}


def validation_measures(model: Classifier) -> Measures | None:
    held_out = model.validation_
    classes = len(model.classes_)
    if held_out is None:
        return None
    cells = held_out.labels * classes + held_out.predicted
    confusion = torch.bincount(cells, held_out.weights.double(), classes**2).view(classes, classes)
    return Measures.of(model, confusion, float(held_out.log_losses[1]), len(cells))


def read_costs(path: Path) -> dict[str, dict[str, float]]:
    """A matrix with the true labels down its first column, and the predicted ones along its
    header."""
    form = "It needs a header of the predicted labels, and a row that starts with each true label."
    try:
        with open_text(path) as file:
            table = pd.read_csv(
                file, sep=None, engine="python", header=None, dtype=str, na_filter=False
            )
    except Exception as error:  # pandas and csv have errors of many kinds.
        cause = getattr(error, "strerror", None) or error
        raise ValueError(f"Cannot read the costs in {path}: {cause}.") from None
    (_, *predicted), *rows = table.fillna("").map(str.strip).to_numpy().tolist()
    costs: dict[str, dict[str, float]] = {}
    for true, *cells in filter(any, rows):
        for label, cell in zip(predicted, cells, strict=True):
            if cell and (not true or not label or label in costs.setdefault(true, {})):
                raise ValueError(
                    f"In {path}, the cost {cell!r} has no labels, or those of another. {form}"
                )
            if cell:
                costs[true][label] = _cost(path, cell, form)
    if not costs:
        raise ValueError(f"{path} holds no costs. {form}")
    return costs


def _cost(path: Path, cell: str, form: str) -> float:
    whole, comma, rest = cell.partition(",")
    try:
        return float(f"{whole}.{rest}" if comma and len(rest) != 3 else cell)
    except ValueError:
        raise ValueError(f"In {path}, {cell!r} is not a plain number. {form}") from None
