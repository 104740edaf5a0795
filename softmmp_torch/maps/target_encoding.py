"""Target encoding (Micci-Barreca, 2001): a category becomes the class frequencies among its
samples."""

import torch
from torch import Tensor
from torch.nn import functional

from softmmp_torch.devices import make_generator
from softmmp_torch.linalg import sum_by
from softmmp_torch.states import FittedModule

PRIOR_SAMPLES = 2.0
"""A category's frequencies are shrunk towards the overall ones as if by so many samples."""
MAX_OUTPUTS = 16
"""With more classes, the frequencies are projected at random."""
PARTS = 5


class TargetEncoding(FittedModule):
    columns: Tensor
    """The features that are categories' numbers."""
    starts: Tensor
    """Each column's first row in `table`, and the end. A column's first row is for unseen
    categories."""
    table: Tensor

    @classmethod
    def none(cls) -> "TargetEncoding":
        return cls(
            columns=torch.zeros(0).long(), starts=torch.zeros(1).long(), table=torch.zeros(0, 1)
        )

    def places(self, x: Tensor) -> Tensor:
        places = (x[:, self.columns].nan_to_num(-1.0).clamp(-1, 2**24) + 1).long() + self.starts[
            :-1
        ]
        return torch.where(places < self.starts[1:], places, self.starts[:-1])

    def forward(self, x: Tensor) -> Tensor:
        return self.table[self.places(x)].flatten(1)


def fit_target_encoding(
    x: Tensor, labels: Tensor, weights: Tensor, columns: Tensor, most: int
) -> TargetEncoding:
    """Fit on the samples with a weight above 0. The others only tell how many categories there are.

    The table has about `most` numbers at most. A column's last categories then count as unseen.
    """
    classes = int(labels.max()) + 1
    outputs = torch.eye(classes)[:, (classes == 2) :]
    if classes > MAX_OUTPUTS:
        outputs = torch.randn(classes, MAX_OUTPUTS, generator=make_generator(0)) / MAX_OUTPUTS**0.5
    sizes = x[:, columns].nan_to_num(-1.0).amax(0).long() + 2
    most_each = max(1, most // (len(columns) * outputs.shape[1]))
    starts = functional.pad(sizes.clamp(max=most_each).cumsum(0), (1, 0))
    targets = outputs.to(x.device)[labels]
    weights = (weights / weights[weights > 0].mean())[:, None]
    targets -= (targets * weights).sum(0) / weights.sum()
    encoding = TargetEncoding(columns=columns, starts=starts, table=targets[:0])
    sums = targets.new_zeros(int(starts[-1]), targets.shape[1] + 1)
    for places in encoding.places(x).T:
        sums += sum_by(functional.pad(targets, (0, 1), value=1.0) * weights, places, len(sums))
    sums[starts[:-1]] = 0
    return encoding.replace(table=sums[:, :-1] / (sums[:, -1:] + PRIOR_SAMPLES))


def cross_fit(
    x: Tensor, labels: Tensor, weights: Tensor, columns: Tensor, most: int, units: Tensor
) -> Tensor:
    """Each training sample's encoding by the other parts of the data, so without its own label."""
    encoded = fit_target_encoding(x, labels, weights, columns, most)(x)
    by_unit = torch.randint(PARTS, (len(units),), generator=torch.Generator().manual_seed(0))
    parts = by_unit.to(x.device)[units]
    for part in range(PARTS):
        if (weights * (parts != part)).any():
            own = (parts == part) & (weights > 0)
            of_others = fit_target_encoding(x, labels, weights * (parts != part), columns, most)
            encoded[own] = of_others(x)[own]
    return encoded
