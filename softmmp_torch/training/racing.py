"""Racing (Maron and Moore, 1994): try every candidate cheaply, and go on with those that could
still win.

The maps, their structures and a student's sizes are all chosen so, by the held-out samples' Brier
score.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import TypeVar

import torch
from torch import Tensor

from softmmp_torch import distributed
from softmmp_torch.checks import MIN_SUBJECTS
from softmmp_torch.data.folds import Folds, brier_score
from softmmp_torch.devices import seeded
from softmmp_torch.linalg import class_means, pooled_covariance
from softmmp_torch.maps import MAPS
from softmmp_torch.maps.base import FoldMaps, Map, MapData
from softmmp_torch.maps.evidence import EvidenceMap
from softmmp_torch.maps.feature_weights import fit_members
from softmmp_torch.maps.network import MIN_ROWS, NetworkMap
from softmmp_torch.maps.pca import WHITENING_RIDGE, PlainMap, normalised
from softmmp_torch.nn.tiling import part_size
from softmmp_torch.training.rounds import Trainer

T = TypeVar("T")
MIN_SAMPLES_FOR_TRIALS = 3000
"""With this many samples, copies included, training gains enough to change which start is best."""
MARGIN = 1.25
"""A candidate whose score is within this factor of the best may yet overtake it."""
MAX_RIVALS = 2
PILOT_VALUES, MAX_PILOT_SHARE = 2**21, 0.25
"""The values that a map is first tried on, where those are at most this share of what it would
take."""


def contenders(
    entrants: Sequence[T],
    score: Callable[[T], float],
    margin: Callable[[T, T], float] | None = None,
) -> list[T]:
    """One heat: the leader, and the rivals whose score is within `margin(rival, leader)` times its
    own.

    A lone entrant is not tried.
    """
    if len(entrants) == 1:
        return list(entrants)
    scored = [(score(each), each) for each in entrants]
    (best, leader), *others = sorted(scored, key=itemgetter(0))
    if margin is None:
        return [leader]
    best_cases = [(own / margin(each, leader), each) for own, each in others]
    closest = sorted(best_cases, key=itemgetter(0))[:MAX_RIVALS]
    return [leader] + [each for best_case, each in closest if best_case < best]


def has_many_samples(folds: Folds) -> bool:
    return folds.x.shape[1] * len(folds.labels) >= MIN_SAMPLES_FOR_TRIALS


def margin_for_training(rival: FoldMaps, leader: FoldMaps) -> float:
    """The factor by which a rival's score may trail the leader's, and still win after training.

    A map that has learned to separate the classes leads early, and leaves training little to gain.
    Any other gains about as much as the rest, so its lead holds. The network map separates them
    too, but EM does not find the Gaussians that it was trained under, and training gains that back.
    """
    behind = rival.maps[0]
    ahead = leader.maps[0]
    catches_up = ahead.SEPARATES_CLASSES and (behind.ALIGNS_AXES or not behind.SEPARATES_CLASSES)
    return MARGIN if catches_up and has_many_samples(leader.folds) else 1


def trial(trainer: Trainer, folds: Folds, iterations: int, seed: int) -> tuple[float, float]:
    """The validation score before and after one round."""
    state = trainer.init()
    generator = seeded(seed, "trial", folds.x.device)
    before = trainer.review(state, generator)
    state = trainer.advance(state, before, generator, range(iterations), iterations)
    after = trainer.review(state, generator)
    first, second = (
        folds.validate(folds.out_of_fold(each.scores))["brier/val"] for each in (before, after)
    )
    return first, second


def fit_maps(name: str, data: MapData) -> list[FoldMaps]:
    """The map of this name; or for "auto", all that suit the data and could win."""
    kinds = [MAPS[name]] if name != "auto" else [kind for kind in MAPS.values() if kind.suits(data)]
    if name == "auto" and data.folds.n_folds == 1:
        kinds = [NetworkMap if data.stream else PlainMap]
    if NetworkMap not in kinds:
        return [_fit(kind, data) for kind in kinds]
    data = replace(data, max_kernel_rows=MIN_ROWS)  # More rows are the network map's to gain from.
    network = _fit(NetworkMap, data)  # It goes first, as it alone has checkpoints.
    rivals = [kind for kind in kinds if kind is not NetworkMap]
    rivals = _rivals_of(network, rivals, data) if rivals else []
    survivors = [kind for kind in kinds if kind is NetworkMap or kind in rivals]
    return [network if kind is NetworkMap else _fit(kind, data) for kind in survivors]


def _rivals_of(network: FoldMaps, kinds: list[type[Map]], data: MapData) -> list[type[Map]]:
    """The kinds of map that could beat the network map. They race in one validation fold alone.

    On wide data, a pilot on a few rows may rule out all of them. After that only the kernel maps
    cost enough to be raced.
    """
    to_beat = _discriminant_score(network.folds.x[1, 0], data.folds)
    if (pilot := _pilot_rows(data)) is not None:
        part = data.part(pilot)
        scaled = part.scaled(1, slice(None), 1)[0]
        mapped = (kind.fit_fold(part, 1).transform(scaled) for kind in kinds)
        if not any(_discriminant_score(z, part.folds) < MARGIN * to_beat for z in mapped):
            return []
    cheap = [kind for kind in kinds if not issubclass(kind, EvidenceMap)]
    if cheap == kinds:
        return kinds
    evidence = data.cached(fit_members, 1).evidence[:, 0].float().mean(0)
    unit = normalised(torch.eye(evidence.shape[1]).to(evidence), evidence, data.folds.labels)
    return kinds if _discriminant_score(unit(evidence), data.folds) < to_beat else cheap


def _fit(kind: type[Map], data: MapData) -> FoldMaps:
    fitted = kind.fit(data)
    return replace(fitted, maps=list(map(distributed.broadcast, fitted.maps)))


def _pilot_rows(data: MapData) -> Tensor | None:
    """Some of the first fold's training samples, and as many that it holds out; or None if all are
    quick."""
    size = max(part_size(data.features.shape[2], PILOT_VALUES), MIN_SUBJECTS * data.folds.n_classes)
    if (
        size > MAX_PILOT_SHARE * len(data.rows[1])
        or data.features.shape[2] * MIN_ROWS < PILOT_VALUES
    ):
        return None
    return torch.cat([data.rows[1][:size], data.held_out_rows(size)])


def _discriminant_score(z: Tensor, folds: Folds) -> float:
    """The first validation fold's score of its mapped samples, by linear discriminant analysis,
    which takes no training."""
    held = folds.held_out_by == 1
    trained = folds.weights[1] > 0
    variances, axes = pooled_covariance(z[trained], folds.labels[trained])
    white = z @ axes / (variances + WHITENING_RIDGE).sqrt()
    means = class_means(white[trained], folds.labels[trained], folds.n_classes)
    log_priors = folds.class_weights[1].log().float()
    scores = white[held] @ means.T - means.square().sum(1) / 2 + log_priors
    return distributed.broadcast(
        brier_score(scores, folds.labels[held], folds.sample_weights[held])
    )
