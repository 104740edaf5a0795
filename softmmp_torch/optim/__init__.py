"""Optimizers that solve a batch of independent problems at once."""

from softmmp_torch.optim.base import Optimizer, State, gradient
from softmmp_torch.optim.minimizing import AskTell, minimize
from softmmp_torch.optim.modules import ModuleOptimizer
from softmmp_torch.optim.result import Result, Stop

__all__ = [
    "AskTell",
    "ModuleOptimizer",
    "Optimizer",
    "Result",
    "State",
    "Stop",
    "gradient",
    "minimize",
]
