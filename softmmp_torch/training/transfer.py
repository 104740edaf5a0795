"""The transfer set of knowledge distillation: real and made-up rows, with the teacher's probabilities.

Rows are made up much as in MUNGE (Bucilă, Caruana and Niculescu-Mizil, 2006), from a real row and one of its
neighbours. A fold's rows come from its own training samples, and are labelled by its own teacher. So nothing
of a held-out sample reaches the student that predicts it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from softmmp_torch.data.folds import Folds, resample
from softmmp_torch.data.inputs import TrainingData
from softmmp_torch.decisions.chain import Network
from softmmp_torch.decisions.decision import Decision
from softmmp_torch.linalg import matmul
from softmmp_torch.maps.base import FoldMaps, MapData
from softmmp_torch.nn.tiling import in_tiles
from softmmp_torch.training.validation import held_out_scores

MADE_UP_PER_REAL = 4
MIN_ROWS = 1500
"""Fewer real rows are repeated, so that enough are made up."""
MAX_ROWS, MAX_VALUES = 100_000, 2**27
"""The most rows of a fold, and the most values of all folds."""
NEIGHBOURS, NEIGHBOUR_POOL = 10, 4000
FAR_SHARE = 0.2
"""The share of the rows that are made with any other row. They teach the teacher's doubt between classes."""
Teacher = Callable[[int, Tensor], Tensor]
"""From a fold and its scaled rows to the probabilities `[rows, classes]`."""


@dataclass(frozen=True)
class TransferSet:
    x: Tensor
    """`[folds, rows, columns]`, scaled. The made-up rows come first."""
    targets: Tensor
    """`[folds, rows, classes]`."""
    n_made_up: int

    def like_samples(self, folds: Folds, generator: torch.Generator) -> Tensor:
        """`[folds, copies, samples]`: for each sample, made-up rows that the teacher gives its label.

        The place is -1 where it gives that label to none.
        """
        shape, places = (
            (max(1, min(MADE_UP_PER_REAL, self.n_made_up // len(folds.labels))), len(folds.labels)),
            [],
        )
        for labels in self.targets[:, : self.n_made_up].argmax(2):
            sizes = labels.bincount(minlength=folds.n_classes)
            size, draws = (
                sizes[folds.labels],
                torch.randint(2**31, shape, generator=generator).to(labels.device),
            )
            place = (sizes.cumsum(0) - sizes)[folds.labels] + draws % size.clamp(min=1)
            places.append(labels.argsort(stable=True)[place.clamp(max=len(labels) - 1)].where(size > 0, -1))
        return torch.stack(places)


def make_teacher(
    examples: TrainingData, fitted: FoldMaps, networks: Sequence[Network], decision: Decision
) -> tuple[Teacher, dict[str, Any]]:
    """The folds' models, calibrated if they can be. Also their map's name and their validation error."""
    folds, found = fitted.folds, dict[str, Any](teacher_map=fitted.maps[0].NAME)
    if folds.n_folds > 1:
        scores, rows = held_out_scores(examples, fitted, networks), folds.held_out
        labels, weights = examples.labels[rows].cpu(), examples.weights[rows].cpu()
        decision = decision.calibrated(scores, labels, weights)
        found["teacher_error"] = folds.validate(decision(scores).to(rows.device))["error/val"]
    else:  # The scores have the class weights in them already.
        decision = Decision.neutral(folds.n_classes)
    decision.to(folds.labels.device)

    def teach(fold: int, scaled: Tensor) -> Tensor:
        return decision(networks[fold](fitted.maps[fold].transform(scaled))).exp()

    return teach, found


def make_transfer_set(
    data: MapData, sources: list[str] | None, teacher: Teacher, generator: torch.Generator
) -> TransferSet:
    """`sources` names the user's column of each feature. A column's features are swapped together."""
    folds, (augmentations, samples, width) = data.folds, data.features.shape
    columns = torch.from_numpy(pd.Index(sources or range(width)).factorize()[0]).to(folds.labels.device)
    encoding = data.scalings[0].targets
    columns = torch.cat([columns, columns[encoding.columns].repeat_interleave(encoding.table.shape[1])])
    most = min(MAX_ROWS, MAX_VALUES // (folds.n_folds * max(len(columns), folds.n_classes)))
    n_real = min(max(MIN_ROWS, samples), max(1, most // (augmentations + MADE_UP_PER_REAL)))

    x, targets = [], []
    for fold, rows in enumerate(data.rows):
        rows, drawn = rows[resample(folds.weights[fold, rows], n_real)].unique(return_inverse=True)
        real = data.scaled(fold, rows, augmentations).flatten(0, 1)
        drawn = torch.cat([drawn + copy * len(rows) for copy in range(augmentations)])
        bases = torch.randperm(MADE_UP_PER_REAL * len(drawn), generator=generator)[
            : MADE_UP_PER_REAL * n_real
        ]
        made_up = _make_up(real, drawn[bases.to(drawn.device) % len(drawn)], columns, generator)
        x.append(torch.cat([made_up, real[drawn]]))
        targets.append(torch.cat([teacher(fold, made_up), teacher(fold, real)[drawn]]))
    return TransferSet(torch.stack(x), torch.stack(targets), len(made_up))


def _make_up(real: Tensor, bases: Tensor, columns: Tensor, generator: torch.Generator) -> Tensor:
    """Each base row takes up to half its columns from a neighbour, and goes up to half way in the rest.

    A feature of two values, such as a category's, only ever has one of them.
    """
    pool = real[torch.randperm(len(real), generator=generator)[:NEIGHBOUR_POOL].to(real.device)]
    count, squares = min(NEIGHBOURS + 1, len(pool)), pool.square().sum(1)
    nearest = in_tiles(
        lambda rows: matmul(rows, 2 * pool.T).sub_(squares).topk(count).indices, real, len(pool)
    )
    ranks = torch.randint(min(1, count - 1), count, (len(bases),), generator=generator).to(real.device)
    anywhere = torch.randint(len(pool), (len(bases),), generator=generator).to(real.device)
    is_far = torch.arange(len(bases), device=real.device) < FAR_SHARE * len(bases)  # The bases are shuffled.
    partners = pool[anywhere.where(is_far, nearest[bases, ranks])]
    shares = torch.rand(2, len(bases), 1, generator=generator).to(real.device) / 2
    swapped = torch.rand(len(bases), int(columns.max()) + 1, generator=generator).to(real.device) < shares[0]
    low, high = real.aminmax(dim=0)
    continuous = ((real > low) & (real < high)).any(0)
    return real[bases].lerp_(partners, torch.where(swapped[:, columns], 1, shares[1] * continuous))
