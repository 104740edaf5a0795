"""Why a sample is rejected, and which columns a model goes by."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from softmmp_torch.decisions.chain import REASONS, Chain, RejectRule
from softmmp_torch.decisions.drift import DriftMonitor
from softmmp_torch.linalg import sum_by

MAX_PREDICTIONS = 20_000
"""The most predictions that measure the importance of all the columns."""


@dataclass(frozen=True)
class Explanation:
    """What `explain` says of each sample."""

    probabilities: np.ndarray
    confidence: np.ndarray
    reason: np.ndarray
    """"" if accepted, else "ambiguous" or "unfamiliar"."""
    column: np.ndarray
    """For an unfamiliar row of a table, the column most to blame; else ""."""
    label: np.ndarray
    """The label that `predict` gives; or with `max_miss`, the one class that is left, if one is."""
    sets: np.ndarray | None
    """With `max_miss`, the sets that `predict_set` gives."""
    unknown_words: list[list[str]]
    """Where that column is a text, its words that training did not have."""


class Verdicts(NamedTuple):
    """An `Explanation` in numbers, as tensors or as arrays."""

    probabilities: Any
    confidence: Any
    reason: Any
    culprit: Any
    """The number of the column most to blame, or -1."""
    label: Any
    sets: Any
    """`[samples, classes]`; or without a rule for sets, `[samples, 0]`."""


def judge_block(
    rule: RejectRule, columns: Tensor, monitor: DriftMonitor | None, chain: Chain, x: Tensor
) -> Verdicts:
    """Judge the features `x` by `rule`. In a table, `columns` numbers each feature's column."""
    label, probabilities, confidence, familiarity = answer = chain(x)
    if monitor:
        monitor.update(chain.for_drift(x), familiarity)
    reason, sets = chain.judge(answer, rule)

    culprit = torch.full_like(label, -1)
    unfamiliar = reason == REASONS.index("unfamiliar")
    if len(columns) and unfamiliar.any():
        blame = chain.blame(x[unfamiliar], probabilities[unfamiliar].argmax(1))
        culprit[unfamiliar] = _most_to_blame(blame, columns)

    if sets is None:
        return Verdicts(probabilities, confidence, reason, culprit, label, probabilities[:, :0])
    label = torch.where(reason > 0, label, sets.byte().argmax(1))
    confidence = chain.confidences(answer).gather(1, label[:, None])[:, 0]
    return Verdicts(probabilities, confidence, reason, culprit, label, sets)


def _most_to_blame(blame: Tensor, columns: Tensor) -> Tensor:
    """From the blame of each feature, each sample's worst column, or -1 if none has any."""
    by_column = sum_by(blame.T, columns.to(blame.device), int(columns.max()) + 1).T
    return by_column.argmax(1).where(by_column.any(1), -1)


def permutation_importance(chain: Chain, x: Tensor, sources: list[str]) -> pd.Series:
    """For each column, the probability that moves to other classes when it is shuffled among the
    rows."""
    columns = pd.Series(sources).groupby(sources, sort=False).indices
    x = x[: max(32, MAX_PREDICTIONS // len(columns))]
    usual = chain.log_proba(x).exp()
    effects = {}
    for name, features in columns.items():
        shuffled = x.clone()
        shuffled[:, features] = x[:, features].roll(1, 0)
        effects[name] = float((chain.log_proba(shuffled).exp() - usual).relu().sum(1).mean())
    return pd.Series(effects).sort_values(ascending=False, kind="stable")
