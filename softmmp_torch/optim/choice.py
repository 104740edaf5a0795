"""Optimizers by name, by class or as they are given."""

from dataclasses import fields
from typing import Any

import torch

from softmmp_torch.checks import check_choice
from softmmp_torch.optim.base import Optimizer
from softmmp_torch.optim.cmaes import CMAES
from softmmp_torch.optim.descent import Adam, FromTorch, GradientDescent
from softmmp_torch.optim.hybrid import Hybrid
from softmmp_torch.optim.quasi_newton import QuasiNewton
from softmmp_torch.optim.reference import ReferenceCMAES

OPTIMIZERS: dict[str, Any] = {
    "gd": GradientDescent,
    "adam": Adam,
    "lbfgs": QuasiNewton,
    "cmaes": CMAES,
    "hybrid": Hybrid,
    "cmaes_reference": ReferenceCMAES,
}


def make_optimizer(method: Any, **options: Any) -> Optimizer:
    """Make an optimizer from a name of ours, a class of `torch.optim`, or a class or an instance of
    the protocol.

    Options that it would ignore are refused.
    """
    if isinstance(method, type) and issubclass(method, torch.optim.Optimizer):
        return FromTorch(method, options)
    if isinstance(method, type) and issubclass(method, Optimizer):
        try:
            return method(**options)
        except TypeError as error:
            raise ValueError(f"{error}.") from None
    if isinstance(method, Optimizer):
        if options:
            raise ValueError(
                f"An optimizer that is already made takes no options; got {', '.join(options)}."
            )
        return method
    if not isinstance(method, str):
        raise ValueError(
            "optimizer must be a name, a class of torch.optim, or have `init` and `step`; "
            f"got {method!r}."
        )
    check_choice("optimizer", method, OPTIMIZERS)
    for name in options:
        check_choice(f"An option of {method}", name, [f.name for f in fields(OPTIMIZERS[method])])
    return OPTIMIZERS[method](**options)


def describe(optimizer: Any) -> str:
    """Describe an optimizer by its class and its settings, the same in every process."""
    if isinstance(optimizer, type):
        return f"{optimizer.__module__}.{optimizer.__qualname__}"
    return type(optimizer).__qualname__ if " at 0x" in repr(optimizer) else str(optimizer)
