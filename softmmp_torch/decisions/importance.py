"""Which of a table's columns a model relies on."""

from collections.abc import Callable

import pandas as pd
import torch
from torch import Tensor

MAX_PREDICTIONS = 20_000
"""For all the columns together."""


def permutation_importance(
    probabilities: Callable[[Tensor], Tensor], x: Tensor, sources: list[str]
) -> pd.Series:
    """For each column, the probability that moves to other classes when it is shuffled among the rows."""
    columns = pd.Series(sources).groupby(sources, sort=False).indices
    rows = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    x = x[rows[: min(1000, max(32, MAX_PREDICTIONS // len(columns)))].to(x.device)]
    usual, effects = probabilities(x), {}
    for name, features in columns.items():
        shuffled = x.clone()
        shuffled[:, features] = x[:, features].roll(1, 0)
        effects[name] = float((probabilities(shuffled) - usual).relu().sum(1).mean())
    return pd.Series(effects).sort_values(ascending=False, kind="stable")
