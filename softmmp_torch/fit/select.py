"""The second stage: fit the maps, and let one search choose a map and the head's start."""

import logging
from dataclasses import dataclass, field, replace
from typing import Any

from softmmp_torch import distributed
from softmmp_torch.checks import warn
from softmmp_torch.data import leaks
from softmmp_torch.fit.family import Family
from softmmp_torch.fit.prepare import Prepared
from softmmp_torch.maps import MAPS
from softmmp_torch.maps.base import FoldMaps, Map, MapData
from softmmp_torch.progress import Callback
from softmmp_torch.states import Tensors
from softmmp_torch.training.search import search

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Selected:
    """What the head's training starts from."""

    maps: FoldMaps
    start: Tensors
    """The head's own start: the EM fits, or the first code."""
    distillation: dict[str, Any] | None = None
    """For a student, the record of its teaching."""
    trials: dict[str, float] = field(default_factory=dict)
    """The validation score of each candidate that was tried."""


def select(
    prepared: Prepared,
    family: Family,
    callback: Callback | None = None,
    resume: Tensors | None = None,
) -> Selected:
    """Choose by validation. `callback` and `resume` are for the networks that a map may train."""
    data = replace(prepared.data, callback=callback, resume=resume, head_grows=family.GROWS)
    settings = prepared.settings
    fitted = [_fit(kind, data) for kind in _kinds(settings.map, data)]
    _warn_of_near_duplicates(data)
    outcome = search(family.candidates(fitted, prepared.seed, settings.rule), settings.rule)
    for name, score in outcome.trials.items():
        log.debug("Tried %s: validation Brier score %.5f", name, score)
    return Selected(*outcome.winner, trials=outcome.trials)


def _kinds(name: str, data: MapData) -> list[type[Map]]:
    """Return the map of this name; or for "auto", those that suit the data, the usual one first."""
    if name != "auto":
        return [MAPS[name]]
    kinds = [kind for kind in MAPS.values() if kind.suits(data)]
    return kinds if data.folds.n_folds > 1 else kinds[:1]


def _fit(kind: type[Map], data: MapData) -> FoldMaps:
    fitted = kind.fit(data)
    return replace(fitted, maps=list(map(distributed.broadcast, fitted.maps)))


def _warn_of_near_duplicates(data: MapData) -> None:
    if data.folds.n_folds == 1:
        return
    trained, trained_labels = data.training_set(1)
    asked = data.held_out_rows(leaks.MAX_ASKED)
    held_out = data.scaled(1, asked, 1)[0]
    labels = data.folds.labels[asked]
    share = leaks.share_of_near_duplicates(held_out, labels, trained, trained_labels)
    if share > leaks.MAX_NEAR_DUPLICATES:
        warn(
            f"{share:.0%} of the held-out samples have a near-duplicate in training, so validation "
            "may look too good. If samples share a source, name it with groups (--groups)."
        )
