"""Our optimizers' settings as a parameter group, which the schedulers of `torch.optim` change."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from softmmp_torch.checks import check_number
from softmmp_torch.optim.base import Optimizer
from softmmp_torch.optim.descent import Adam, FromTorch, GradientDescent
from softmmp_torch.optim.hybrid import Hybrid
from softmmp_torch.optim.quasi_newton import QuasiNewton


@dataclass(frozen=True)
class _CycledAdam(Adam):
    """`OneCycleLR` and `CyclicLR` also change Adam's momentum, which is no option of ours."""

    betas: tuple[float, float] = Adam.betas  # type: ignore[misc]


@dataclass(frozen=True)
class _CycledHybrid(Hybrid):
    betas: tuple[float, float] = Adam.betas

    def descent(self) -> Adam:
        return _CycledAdam(self.lr, self.betas)


def group_defaults(optimizer: Optimizer) -> dict[str, Any]:
    """Return the settings that a scheduler may change. Without an `lr`, a method gets one of 1."""
    if isinstance(optimizer, FromTorch):
        return optimizer.factory([torch.zeros(2, 2)], **optimizer.options).defaults
    settings = {"lr": getattr(optimizer, "lr", 1.0)}
    if type(optimizer) is Adam or (type(optimizer) is Hybrid and optimizer.shift == "adam"):
        settings["betas"] = Adam.betas
    return settings


def scheduled(
    optimizer: Optimizer, defaults: Mapping[str, Any], group: Mapping[str, Any]
) -> tuple[Optimizer, float]:
    """Return the optimizer with the group's settings, and the share of its step to take.

    An `lr` below the first one shortens the whole step, so that selection's noise fades with it.
    """
    changed = {name: group[name] for name in defaults if group.get(name) != defaults[name]}
    if not changed:
        return optimizer, 1.0
    if isinstance(optimizer, FromTorch):
        return replace(optimizer, options=optimizer.options | changed), 1.0
    lr = float(group["lr"])
    check_number("lr", lr, min=0)
    share = lr / defaults["lr"]
    if share > 1 and type(optimizer) in (Adam, GradientDescent, Hybrid, QuasiNewton):
        optimizer = replace(optimizer, lr=lr)  # type: ignore[type-var]
        share = 1.0
    if "betas" in changed:
        cycled = _CycledHybrid if isinstance(optimizer, Hybrid) else _CycledAdam
        optimizer = cycled(**vars(optimizer), betas=tuple(group["betas"]))
    return optimizer, share
