"""The measure that a run is judged by: the error, the user's metric, or the mean cost."""

from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

from softmmp_torch.data.streams import open_text
from softmmp_torch.decisions.metrics import METRICS, accuracy, apply_metric
from softmmp_torch.training.estimator import Classifier


def measure_name(model: Classifier) -> str:
    if len(model.chain_.decision.costs):
        return "cost"
    metric = model.metric
    return getattr(metric, "__name__", "metric") if callable(metric) else metric.removeprefix("function ")


def measures(model: Classifier, confusion: Tensor) -> dict[str, float]:
    """The named measures and the model's own, of a matrix whose first rows are the model's classes."""
    confusion, classes = confusion.double(), len(model.classes_)
    values = {"error": 1 - accuracy(confusion)} | {
        name: metric(confusion) for name, metric in METRICS.items()
    }
    if len(costs := model.chain_.decision.costs):
        unknown = confusion[classes:].sum()  # Like any mistake that the costs do not name, these cost 1.
        values["cost"] = ((confusion[:classes, :classes] * costs).sum() + unknown) / confusion.sum()
    elif callable(model.metric):
        values[measure_name(model)] = apply_metric(model.metric, confusion[None, :classes, :classes])[0]
    return {name: float(value) for name, value in values.items()}


def validation_measures(model: Classifier) -> dict[str, float]:
    held_out, classes = model.validation_, len(model.classes_)
    if held_out is None or held_out.labels is None or held_out.predicted is None:
        return {}
    cells = held_out.labels * classes + held_out.predicted
    confusion = torch.bincount(cells, held_out.weights, classes**2).view(classes, classes)
    return measures(model, confusion) | {"error": held_out.error}


def as_loss(name: str, value: float) -> float:
    """For a sweeper, which minimises."""
    return value if name in ("error", "cost") else 1 - value


def read_costs(path: Path) -> dict[str, dict[str, float]]:
    """A matrix with the true labels down its first column, and the predicted ones along its header."""
    form = "It needs a header of the predicted labels, and a row that starts with each true label."
    try:
        with open_text(path) as file:
            table = pd.read_csv(
                file, sep=None, engine="python", header=None, dtype=str, keep_default_na=False
            )
    except Exception as error:  # pandas and csv have errors of many kinds.
        raise ValueError(
            f"Cannot read the costs in {path}: {getattr(error, 'strerror', None) or error}."
        ) from None
    (_, *predicted), *rows = table.fillna("").map(str.strip).to_numpy().tolist()
    costs: dict[str, dict[str, float]] = {}
    for true, *cells in filter(any, rows):
        for label, cell in zip(predicted, cells, strict=True):
            if cell and (not true or not label or label in costs.setdefault(true, {})):
                raise ValueError(f"In {path}, the cost {cell!r} has no labels, or those of another. {form}")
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
