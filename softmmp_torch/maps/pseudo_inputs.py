"""Pseudo-inputs: synthetic points that serve a kernel as its landmarks, in the place of training
rows.

They are drawn from the Gaussians of clusters of the rows that matter most, so they lie about where
support vectors would.
"""

import numpy as np
import torch
from torch import Tensor

from softmmp_torch.checks import MIN_SUBJECTS
from softmmp_torch.data.microaggregation import (
    Clusters,
    is_first,
    microaggregate,
    pair_numbers,
    ranks_in_class,
)

CLUSTER_SIZE = 25
"""The subjects in a typical cluster."""


def draw_pseudo_inputs(
    x: Tensor,
    scales: Tensor,
    labels: Tensor,
    subjects: Tensor,
    importance: Tensor,
    count: int,
    noise: np.random.Generator,
) -> Tensor:
    """`count` points like the rows `[samples, columns]`, which are drawn in proportion to their
    importance.

    `scales` weigh the columns in the distance between rows.
    """
    # The clustering is many small steps that each need the last one's result, which suits the CPU.
    labels, subjects, importance = (each.cpu() for each in (labels, subjects, importance))
    priorities = importance / torch.from_numpy(1 - noise.random(len(x))).to(importance)
    order = priorities.argsort(descending=True, stable=True)
    # Each class brings enough subjects for one cluster, however little they matter.
    firsts = order[is_first(pair_numbers(labels[order], subjects[order]))]
    required = firsts[ranks_in_class(labels[firsts]) < MIN_SUBJECTS]
    rows = torch.cat([order[:count], required])
    rows = rows[is_first(rows)]

    chosen = x[rows].cpu()
    members = microaggregate(chosen * scales.cpu(), labels[rows], subjects[rows], CLUSTER_SIZE)
    sources = members[torch.arange(count) % len(rows)]
    return Clusters.of(members, subjects[rows], noise).draw(chosen, sources, noise).to(x.device)
