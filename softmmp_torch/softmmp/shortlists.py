"""Which (class, sample) pairs a validation step looks at.

With few classes it is all of them. But that work grows with the square of the class count, and
nearly all of it goes into samples that a class could never be mistaken for. So with many classes,
each watches a fixed shortlist: its own samples, and those for which it starts as a near rival.
"""

from functools import cached_property

import torch
from torch import Tensor

from softmmp_torch import distributed
from softmmp_torch.nn.mixture import Frames, count_statistics
from softmmp_torch.nn.tiling import slices, tile_shape
from softmmp_torch.softmmp.evaluator.densities import densities_of_turned, fold_densities
from softmmp_torch.softmmp.space import Candidates

NEAR_RIVALS = 32
"""A shortlist is as long as this many average classes."""
MAX_TURNED_FLOATS = 2**27
"""The most that validation steps keep of the samples in each class's axes: 512 MiB."""
UNLISTED_SCORE = -1e6
"""Stands in for the score of a pair that is on no shortlist."""


def shortlist_length(labels: Tensor) -> int:
    """The length of a shortlist: all the samples, unless it would save at least half the work."""
    sizes = labels.bincount()
    length = max(NEAR_RIVALS * len(labels) // len(sizes), 2 * int(sizes.max()))
    return length if 2 * length <= len(labels) else len(labels)


def top_two(scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For `[classes, samples]`: each sample's best score, its second best, and the winning
    class."""
    first, winner = scores.max(0)
    return first, scores.scatter(0, winner[None], -torch.inf).amax(0), winner


class AllPairs:
    def __init__(self, frames: Frames, x: Tensor) -> None:
        """`x` is `[folds, samples, features]`."""
        self.frames = frames
        self.x = x
        self.length = x.shape[1]

    def samples(self, classes: slice) -> Tensor:
        """`[1, 1, samples]`: the same for every class."""
        return torch.arange(self.length, device=self.x.device)[None, None]

    def scores(self, model: Candidates) -> Tensor:
        """`[problems, 1, samples]`."""
        if not (
            self.frames.shared
            and 0 < self.frames.centres.numel() * self.length <= MAX_TURNED_FLOATS
        ):
            return model.scores(fold_densities(self.frames, model.coefficients, self.x))
        densities = torch.cat(
            [densities_of_turned(model.coefficients[rows], z) for rows, z in self._turned]
        )
        return model.scores(distributed.unshard(densities, self.length))

    @cached_property
    def _turned(self) -> list[tuple[slice, Tensor]]:
        """This process's samples in each class's axes, a few classes at a time. That is most of a
        validation step."""
        classes = len(self.frames.centres) // len(self.x)
        tiles = []
        height, _ = tile_shape(self.length, self.x.shape[2], self.x.device)
        for fold, x in enumerate(distributed.shard(self.x.mT)):
            for rows in slices((fold + 1) * classes, height, fold * classes):
                tiles.append((rows, self.frames[rows].turn(x[None])))
        return tiles


class Shortlists:
    """The classes' shortlists, drawn up from the first fold's models in `start` and shared by all
    folds."""

    def __init__(
        self, frames: Frames, x: Tensor, labels: Tensor, start: Candidates, length: int
    ) -> None:
        self.frames = frames
        self.x = x
        self.length = length
        classes = slice(int(labels.max()) + 1)
        scores = AllPairs(frames[classes], x[:1]).scores(start[classes])[:, 0]
        # Nearness is measured from each sample's best rivals, so that every sample keeps a few.
        first, second, _ = top_two(scores.scatter_(0, labels[None], -torch.inf))
        nearness = scores.sub_((first + second) / 2).scatter_(0, labels[None], torch.inf)
        self.lists = nearness.topk(length).indices

    def samples(self, classes: slice) -> Tensor:
        """`[classes, 1, length]`."""
        return self.lists[classes, None]

    def scores(self, model: Candidates) -> Tensor:
        """`[problems, 1, samples]`, computed on the shortlists alone."""
        lists = self.lists.repeat(len(model.means) // len(self.lists), 1)
        if self.frames.rotates:
            own = self._densities(model.coefficients, distributed.shard(lists))
            densities = distributed.unshard(own, self.length)
        else:  # One product gives all the pairs, in less time than it takes to gather those listed.
            densities = fold_densities(self.frames, model.coefficients, self.x).gather(
                2, lists[:, None]
            )
        unlisted = densities.new_full((len(lists), 1, self.x.shape[1]), UNLISTED_SCORE)
        return unlisted.scatter_(2, lists[:, None], model.scores(densities))

    def _densities(self, coefficients: Tensor, lists: Tensor) -> Tensor:
        n_statistics = count_statistics(self.x.shape[2], full=not self.frames.shared)
        height, width = tile_shape(self.length, n_statistics, self.x.device)
        rows = []
        folds = torch.arange(len(lists), device=lists.device)[:, None] // len(self.lists)
        for tile in slices(len(lists), height):
            frames = self.frames[tile]
            expressed = frames.express(coefficients[tile])
            parts = (self.x[folds[tile], part].mT for part in lists[tile].split(width, dim=1))
            if frames.shared:
                pieces = [densities_of_turned(expressed, frames.turn(x)) for x in parts]
            else:
                pieces = [frames.evaluate(expressed, x) for x in parts]
            rows.append(torch.cat(pieces, dim=2))
        return torch.cat(rows)
