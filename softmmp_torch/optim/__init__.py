"""Optimizers that solve a batch of independent problems at once."""

from softmmp_torch.optim.loop import Result, Stop, minimize

__all__ = ["Result", "Stop", "minimize"]
