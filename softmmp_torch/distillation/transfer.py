"""The transfer set of knowledge distillation: real and synthetic rows, with the teacher's
probabilities.

Rows are made up much as in MUNGE (Bucilă, Caruana and Niculescu-Mizil, 2006), from a real row and
one of its neighbours. A fold's rows come from its own training samples, and are labelled by its own
teacher. So nothing of a held-out sample reaches the student that predicts it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from softmmp_torch.data.folds import Folds, resample
from softmmp_torch.data.inputs import TrainingData
from softmmp_torch.decisions.chain import Network
from softmmp_torch.decisions.decision import Decision
from softmmp_torch.devices import seeded
from softmmp_torch.linalg import matmul
from softmmp_torch.maps.base import FoldMaps
from softmmp_torch.nn.tiling import in_tiles
from softmmp_torch.training.validation import Unseen, held_out_scores

SYNTHETIC_PER_REAL = 4
MAX_ROWS, MAX_VALUES = 100_000, 2**27
"""The most rows of a fold, and the most values of all folds."""
NEIGHBOURS, NEIGHBOUR_POOL = 10, 4000
FAR_SHARE = 0.2
"""The share of the rows that are made with any other row. They teach the teacher's doubt between
classes."""


@dataclass(frozen=True)
class TransferSet:
    x: Tensor
    """`[folds, rows, columns]`, scaled. The synthetic rows come first."""
    targets: Tensor
    """`[folds, rows, classes]`."""
    n_synthetic: int
    of_teacher: dict[str, Any]
    """The name of the teacher's map, and its validation error."""

    def places_by_label(self, folds: Folds, generator: torch.Generator) -> Tensor:
        """`[folds, copies, samples]`: for each sample, the places in `x` of synthetic rows with its
        label.

        The place is -1 where the teacher gives that label to none.
        """
        copies = max(1, min(SYNTHETIC_PER_REAL, self.n_synthetic // len(folds.labels)))
        places = []
        for labels in self.targets[:, : self.n_synthetic].argmax(2):
            sizes = labels.bincount(minlength=folds.n_classes)
            size = sizes[folds.labels]
            first = (sizes.cumsum(0) - sizes)[folds.labels]
            draws = torch.randint(2**31, (copies, len(size)), generator=generator).to(labels.device)
            place = (first + draws % size.clamp(min=1)).clamp(max=len(labels) - 1)
            places.append(labels.argsort(stable=True)[place].where(size > 0, -1))
        return torch.stack(places)


def make_transfer_set(
    examples: TrainingData,
    fitted: FoldMaps,
    networks: Sequence[Network],
    decision: Decision,
    min_rows: int,
    seed: int,
) -> TransferSet:
    """Each fold's teacher is its map, its network and the decision, which is calibrated if it can
    be."""
    data = fitted.data
    folds = fitted.folds
    generator = seeded(seed, "transfer")
    of_teacher: dict[str, Any] = {"teacher_map": fitted.maps[0].NAME}
    if folds.n_folds > 1:
        scores = held_out_scores(examples, fitted, networks)
        rows = folds.held_out
        decision = Unseen(examples, rows.cpu(), scores, torch.empty(0)).calibrated(decision)
        of_teacher["teacher_error"] = folds.validate(decision(scores).to(rows.device))["error/val"]
    else:  # The scores have the class weights in them already.
        decision = Decision.neutral(folds.n_classes)
    decision.to(folds.labels.device)

    # The features that come from one of the user's columns are swapped together.
    augmentations, samples, width = data.features.shape
    encoding = data.scalings[0].targets
    columns = torch.from_numpy(pd.Index(examples.sources or range(width)).factorize()[0]).to(
        folds.x.device
    )
    columns = torch.cat(
        [columns, columns[encoding.columns].repeat_interleave(encoding.table.shape[1])]
    )
    most = min(MAX_ROWS, MAX_VALUES // (folds.n_folds * max(len(columns), folds.n_classes)))
    n_real = min(max(min_rows, samples), max(1, most // (augmentations + SYNTHETIC_PER_REAL)))
    n_synthetic = SYNTHETIC_PER_REAL * n_real

    x = []
    targets = []
    for fold, (rows, map, network) in enumerate(zip(data.rows, fitted.maps, networks, strict=True)):
        rows, drawn = rows[resample(folds.weights[fold, rows], n_real)].unique(return_inverse=True)
        real = data.scaled(fold, rows, augmentations).flatten(0, 1)
        drawn = torch.cat([drawn + copy * len(rows) for copy in range(augmentations)])
        bases = torch.randperm(SYNTHETIC_PER_REAL * len(drawn), generator=generator)[:n_synthetic]
        synthetic = _synthesise(
            real, drawn[bases.to(drawn.device) % len(drawn)], columns, generator
        )
        of_synthetic, of_real = (
            decision(network(map.transform(each))).exp() for each in (synthetic, real)
        )
        x.append(torch.cat([synthetic, real[drawn]]))
        targets.append(torch.cat([of_synthetic, of_real[drawn]]))
    return TransferSet(torch.stack(x), torch.stack(targets), n_synthetic, of_teacher)


def _synthesise(real: Tensor, bases: Tensor, columns: Tensor, generator: torch.Generator) -> Tensor:
    """Each base row takes up to half its columns from a neighbour, and goes up to half way in the
    rest.

    A feature of two values, such as a category's, only ever has one of them.
    """
    pool = real[torch.randperm(len(real), generator=generator)[:NEIGHBOUR_POOL].to(real.device)]
    count = min(NEIGHBOURS + 1, len(pool))
    squares = pool.square().sum(1)
    nearest = in_tiles(
        lambda x: matmul(x, 2 * pool.T).sub_(squares).topk(count).indices, real, len(pool)
    )
    ranks = torch.randint(min(1, count - 1), count, (len(bases),), generator=generator).to(
        real.device
    )
    anywhere = torch.randint(len(pool), (len(bases),), generator=generator).to(real.device)
    # The bases are shuffled.
    is_far = torch.arange(len(bases), device=real.device) < FAR_SHARE * len(bases)
    partners = pool[anywhere.where(is_far, nearest[bases, ranks])]
    shares = torch.rand(2, len(bases), 1, generator=generator).to(real.device) / 2
    swapped = (
        torch.rand(len(bases), int(columns.max()) + 1, generator=generator).to(real.device)
        < shares[0]
    )
    low, high = real.aminmax(dim=0)
    continuous = ((real > low) & (real < high)).any(0)
    return real[bases].lerp_(partners, torch.where(swapped[:, columns], 1, shares[1] * continuous))
