"""Pseudo-inputs: synthetic points that serve a kernel as its landmarks, in the place of training
rows.

They are drawn from the Gaussians of clusters of rows, each within one class.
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
    count: int,
    noise: np.random.Generator,
) -> Tensor:
    """Draw `count` points like the rows `[samples, columns]`.

    `scales` weigh the columns in the distance between rows.
    """
    # The clustering is many small steps that each need the last one's result, which suits the CPU.
    labels = labels.cpu()
    subjects = subjects.cpu()
    order = torch.from_numpy(noise.permutation(len(x)))
    # Each class brings enough subjects for one cluster, however rare it is.
    firsts = order[is_first(pair_numbers(labels[order], subjects[order]))]
    required = firsts[ranks_in_class(labels[firsts]) < MIN_SUBJECTS]
    rows = torch.cat([order[:count], required])
    rows = rows[is_first(rows)]

    chosen = x[rows].cpu()
    members = microaggregate(chosen * scales.cpu(), labels[rows], subjects[rows], CLUSTER_SIZE)
    sources = members[torch.arange(count) % len(rows)]
    return Clusters.of(members, subjects[rows], noise).draw(chosen, sources, noise).to(x.device)
