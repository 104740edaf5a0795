"""A table's encoding as a module. Each column comes as one number: a category as its place in a list."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from softmmp_torch.features.encoder import Graph
from softmmp_torch.features.tables.kinds import Treatment

NUMBER, GAP, CATEGORY, OTHER = range(4)


class TableModule(nn.Module):
    columns: Tensor
    """`[features]`: the input column of each."""
    roles: Tensor
    places: Tensor
    """A category's place in its list; for `OTHER`, that list's length."""
    gaps: Tensor
    """`[columns]`: what NaN stands for."""

    def __init__(self, treatments: list[Treatment]) -> None:
        super().__init__()
        features, gaps = [], []
        for column, each in enumerate(treatments):
            if each.kind == "number":
                features += [(column, role, 0) for role in (NUMBER, GAP)[: each.width]]
                gaps.append(np.nan)
            else:
                features += [(column, CATEGORY, place) for place in range(len(each.categories))]
                features.append((column, OTHER, len(each.categories)))
                gaps.append(each.categories.index("") if "" in each.categories else -1)
        for name, values in zip(("columns", "roles", "places"), torch.tensor(features).T, strict=True):
            self.register_buffer(name, values.contiguous())
        self.register_buffer("gaps", torch.tensor(gaps, dtype=torch.float32))

    def forward(self, input: Tensor) -> Tensor:
        x = torch.where(input.isnan(), self.gaps, input)[:, self.columns]
        unlisted = (x < 0) | (x >= self.places) | (x != x.round())
        flags = (
            ((self.roles == GAP) & x.isnan())
            | ((self.roles == CATEGORY) & (x == self.places))
            | ((self.roles == OTHER) & unlisted)
        )
        return torch.where(self.roles == NUMBER, x, flags.to(x.dtype))


def table_graph(names: list[str], treatments: list[Treatment]) -> Graph:
    """For the columns in use."""

    def sample(features: Tensor) -> tuple[Tensor, Any]:
        inputs, cells = [], {}
        for column, (each, part) in enumerate(
            zip(treatments, features.split([t.width for t in treatments], 1), strict=True)
        ):
            if each.kind == "number":
                inputs.append(
                    torch.where(part[:, -1] > 0.5, torch.nan, part[:, 0]) if each.gaps else part[:, 0]
                )
                cells[column] = inputs[-1].numpy()
            else:
                inputs.append(part.argmax(1).float())
                cells[column] = np.array([*each.categories, "\N{REPLACEMENT CHARACTER}"], dtype=object)[
                    part.argmax(1).numpy()
                ]
        return torch.stack(inputs, dim=1), pd.DataFrame(cells)

    categories = {
        name: each.categories for name, each in zip(names, treatments, strict=True) if each.kind == "category"
    }
    return Graph(TableModule(treatments), {"columns": names, "categories": categories}, sample)
