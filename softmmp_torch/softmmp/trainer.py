"""Soft-MMP's rounds: score all the data, select from it, and let the optimizer work on that."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from softmmp_torch.learning.folds import Folds
from softmmp_torch.learning.rounds import Review
from softmmp_torch.nn.mixture import diagonal_coefficients, log_density
from softmmp_torch.nn.soft_mmp import balanced_weights
from softmmp_torch.nn.tiling import slices
from softmmp_torch.optim.base import Optimizer, State
from softmmp_torch.optim.loop import advance
from softmmp_torch.softmmp.evaluator import Evaluator, Loss, Pairs
from softmmp_torch.softmmp.selection import select
from softmmp_torch.softmmp.space import Candidates, SearchSpace
from softmmp_torch.softmmp.start import Mixtures

WORK = 125_000_000
"""The multiply-adds for each offspring that data selection aims at, unless the classes are large."""
LEAST_ROOM = 512
LIFTED_FLOATS = 2**29
"""The most statistics kept for the evaluator: 2 GiB."""
BLOCK_PAIRS = 2**20


def first_scale(start: Mixtures, floor: float, folds: Folds) -> tuple[Tensor, Tensor]:
    """Every problem's first log β, and its pivot: the log-density at which f should be ½.

    The pivot lies midway between the median own-class and the median best-rival log-density, and the
    score differs by 2 between those. A fold's classes share both, so step 0 is the EM classifier.
    """
    stride = max(1, len(folds.labels) // 5000)
    x, labels = folds.x[-1, ::stride], folds.labels[::stride]
    coefficients = diagonal_coefficients(start.logits, start.means, start.variances + floor)
    densities = log_density(start.frames, coefficients[:, None], x).view(folds.n_folds, -1, len(x))
    index = labels.expand(folds.n_folds, 1, -1)
    own = densities.gather(1, index)[:, 0].median(1).values
    rival = densities.scatter(1, index, -torch.inf).amax(1).median(1).values
    beta, pivot = 2 / (own - rival).clamp(min=1), (own + rival) / 2
    return beta.log().repeat_interleave(folds.n_classes), pivot.repeat_interleave(folds.n_classes)


@dataclass
class SoftMMPTrainer:
    folds: Folds
    space: SearchSpace
    loss: Loss
    optimizer: Optimizer
    data_selection: bool

    def __post_init__(self) -> None:
        self.x = self.folds.x.flatten(0, 1)
        per_sample = len(self.space.origin) * self.space.frames.n_statistics
        self.room = len(self.x)
        if self.data_selection:
            affordable = WORK // (per_sample * self.space.shape[0])
            quarter_class = min(len(self.x) // (4 * self.folds.n_classes), LIFTED_FLOATS // per_sample)
            self.room = min(self.room, max(LEAST_ROOM, affordable, quarter_class))
        if per_sample * self.room > LIFTED_FLOATS:
            advice = "Lower n_features" if self.data_selection else "Turn on data_selection"
            raise ValueError(
                f"The evaluator would need {per_sample * self.room / 2**28:.1f} GiB, "
                f"over the limit of {LIFTED_FLOATS // 2**28} GiB. {advice}."
            )

    def init(self) -> State:
        return self.optimizer.init(torch.zeros_like(self.space.origin), self.space.free)

    def review(self, state: State, generator: torch.Generator) -> Review:
        folds, x = self.folds, state.x[:, None]
        model = self.space.decode(x)
        densities = log_density(self.space.frames, model.coefficients(), self.x)
        scores = densities.mul_(model.log_beta.exp()).add_(model.log_kappa)

        objectives, chosen, selected = [], [], []
        for rows, pairs in self._all_pairs(scores):
            tile = scores[rows], pairs, model.high[rows], model.low[rows]
            objectives.append(self.loss.of_pairs(*tile).sum((1, 2)))
            if self.data_selection:
                indices, pairs = select(*tile, self.loss, self.room, generator)
            else:
                indices = torch.arange(len(self.x), device=x.device).expand(len(pairs.sign), -1)
            chosen.append(indices)
            selected.append(vars(pairs).values())
        pairs = Pairs(*map(torch.cat, zip(*selected, strict=True)))
        self.evaluator = self._prepare(torch.cat(chosen), pairs)

        objective = torch.cat(objectives) + self.loss.of_model(self.space, x, model)[:, 0]
        by_fold = scores.view(folds.n_folds, folds.n_classes, -1)[..., : len(folds.labels)].mT
        return self._report(state, model, by_fold, objective[: folds.n_classes])

    def advance(self, state: State, generator: torch.Generator, done: int, until: int) -> State:
        return advance(self.optimizer, self.evaluator, state, generator, done, until)

    def model(self, state: State) -> Tensor:
        return state.x

    def network(self, model: Tensor, fold: int) -> dict[str, Tensor]:
        classes = slice(fold * self.folds.n_classes, (fold + 1) * self.folds.n_classes)
        decoded, frames = self.space.decode(model[:, None]), self.space.frames[classes]
        return {
            "mixture.logits": decoded.logits[classes, 0],
            "mixture.means": decoded.means[classes, 0],
            "mixture.log_variances": decoded.log_variances[classes, 0],
            "mixture.centres": frames.centres,
            "mixture.axes": frames.axes,
            "mixture.variance_floor": model.new_tensor(decoded.floor),
            "pseudo.log_kappa": decoded.log_kappa[classes, 0, 0],
            "pseudo.log_beta": decoded.log_beta[classes, 0, 0],
        }

    def _all_pairs(self, scores: Tensor) -> Iterator[tuple[slice, Pairs]]:
        """Every problem's pairs with every sample, a few problems at a time."""
        n_classes, versions = self.folds.n_classes, len(self.folds.x)
        labels = self.folds.labels.repeat(versions)
        for fold, weights in enumerate(self.folds.weights.repeat(1, versions)):
            problems = range(fold * n_classes, (fold + 1) * n_classes)
            (first, second), (winner, _) = scores[problems.start : problems.stop, 0].topk(2, dim=0)
            rival_weights = weights * (n_classes / weights.sum())
            for block in slices(n_classes, max(1, BLOCK_PAIRS // len(labels))):
                classes = torch.arange(n_classes, device=labels.device)[block, None, None]
                own = labels == classes
                pairs = Pairs(
                    sign=2.0 * own - 1,
                    weights=balanced_weights(own, weights),
                    rivals=torch.where(winner == classes, second, first),
                    rival_weights=rival_weights.expand_as(own),
                )
                yield slice(problems[block].start, problems[block].stop), pairs

    def _prepare(self, chosen: Tensor, pairs: Pairs) -> Evaluator:
        """Lift the chosen samples, leaving out the padding that all problems end with."""
        used = 1 + int((pairs.weights > 0).any(0)[0].cumsum(0).argmax())
        frames = self.space.frames
        lifted = self.x.new_empty(len(chosen), frames.n_statistics, used)
        for rows in slices(len(chosen), max(1, BLOCK_PAIRS // lifted[0].numel())):
            lifted[rows] = frames[rows].lift(self.x[chosen[rows, :used]].mT.contiguous())
        return Evaluator(self.space, self.loss, pairs[slice(None), slice(used)], lifted)

    def _report(self, state: State, model: Candidates, scores: Tensor, objective: Tensor) -> Review:
        classes = slice(self.folds.n_classes)
        selected = (self.evaluator.pairs.weights[classes] > 0).sum() / self.folds.n_classes
        scalars = {
            "soft_target/high": float(model.high[classes].mean()),
            "soft_target/low": float(model.low[classes].mean()),
            "selected_share": float(selected) / len(self.x),
        }
        if (sigma := getattr(state, "sigma", None)) is not None:
            scalars["sigma"] = float(sigma[classes].mean())
        stopped = bool(state.stopped.all())
        per_class = {"objective_per_class": objective}
        return Review(scores, float(objective.mean()), stopped, scalars, per_class)
