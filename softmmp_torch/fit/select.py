"""The second stage: fit the maps, and choose one of them and the head's start."""

from dataclasses import dataclass, replace
from typing import Any

from softmmp_torch.checks import warn
from softmmp_torch.data import leaks
from softmmp_torch.fit.family import Family
from softmmp_torch.fit.prepare import Prepared
from softmmp_torch.maps.base import FoldMaps
from softmmp_torch.progress import Callback
from softmmp_torch.states import Tensors
from softmmp_torch.training.racing import fit_maps


@dataclass(frozen=True)
class Selected:
    """What the head's training starts from."""

    maps: FoldMaps
    start: Tensors
    """The head's own start: the EM fits, or the first code."""
    distillation: dict[str, Any] | None = None
    """For a student, the record of its teaching."""


def select(
    prepared: Prepared,
    family: Family,
    callback: Callback | None = None,
    resume: Tensors | None = None,
) -> Selected:
    """Choose by validation. `callback` and `resume` are for the networks that a map may train."""
    data = replace(prepared.data, callback=callback, resume=resume)
    candidates = fit_maps(prepared.settings.map, data)
    _warn_of_near_duplicates(candidates[0])
    return Selected(*family.find_start(candidates, prepared.seed))


def _warn_of_near_duplicates(maps: FoldMaps) -> None:
    share = leaks.share_of_near_duplicates(maps.folds)
    if share > leaks.MAX_NEAR_DUPLICATES:
        warn(
            f"{share:.0%} of the held-out samples have a near-duplicate in training, so validation "
            "may look too good. If samples share a source, name it with groups (--groups)."
        )
