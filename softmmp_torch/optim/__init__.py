"""Optimizers that solve a batch of independent problems at once."""

from softmmp_torch.optim.base import Optimizer, State, gradient
from softmmp_torch.optim.minimizing import AskTell, Result, Stop, minimize

__all__ = ["AskTell", "Optimizer", "Result", "State", "Stop", "gradient", "minimize"]
