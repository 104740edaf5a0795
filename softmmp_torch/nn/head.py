"""What both heads share."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from softmmp_torch.optim import Result, minimize
from softmmp_torch.optim.flat_module import FlatModule

REFINE_STEPS = 100
REFINE_DEFAULTS: dict[str, dict[str, Any]] = {
    "gd": {"lr": 1.0, "adaptive": True},
    "adam": {"lr": 0.005},
    "lbfgs": {"lr": 0.005},
    "cmaes": {"sigma": 0.005},
    "hybrid": {"sigma": 0.0005, "lr": 0.005, "population": 6, "max_iter": 10},
    "cmaes_reference": {"sigma": 0.005},
}
"""Steps small enough not to undo the training."""


class Head(nn.Module, abc.ABC):
    """Takes the place of `nn.Linear` with cross-entropy. Calling it gives scores
    `[samples, classes]`."""

    RUNNING_SUMS: ClassVar[tuple[str, ...]] = ()
    """The buffers that stay in float32 when the head is cast to less. They would overflow or
    stall."""

    @abc.abstractmethod
    def loss(self, features: Tensor, labels: Tensor) -> Tensor:
        """A scalar to minimise. In training mode the head also takes note of the batch.

        `labels` are as for `cross_entropy`: class numbers `[samples]`, of which -100 is ignored, or
        probabilities `[samples, classes]`.
        """

    @abc.abstractmethod
    def assess(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The scores, and a confidence in [0, 1] for rejection."""

    def refine(
        self,
        features: Tensor,
        labels: Tensor,
        method: Any = "hybrid",
        max_iter: int | None = None,
        **options: Any,
    ) -> Result:
        """Lower the loss on frozen `features` with one of our optimizers, and keep the best
        parameters.

        `method`, `max_iter` and `options` are those of `minimize`. By default it takes 100 steps,
        or 10 generations of the hybrid, each of which has six steps of L-BFGS.
        """
        flat = FlatModule(self)
        features = features.detach()

        def losses(x: Tensor) -> Tensor:
            call = flat.call_batched if x.requires_grad else flat.call_each
            return call(lambda head: head.loss(features, labels), x[0])[None]

        usual = REFINE_DEFAULTS.get(method, {}) if isinstance(method, str) else {}
        options = {"max_iter": REFINE_STEPS} | usual | options
        options |= {} if max_iter is None else {"max_iter": max_iter}
        was_training = self.training
        best = flat.read()
        try:
            self.eval()
            result = minimize(losses, best, method, **options)
            best = result.x
        finally:
            self.train(was_training)
            flat.write(best)
        return result

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Convert the tensors for `half`, `to` and their like, but keep `RUNNING_SUMS` wide."""
        sums = {name: each for name, each in self.named_buffers() if name in self.RUNNING_SUMS}
        super()._apply(fn, recurse)
        for name, before in sums.items():
            if (after := self.get_buffer(name)).element_size() < 4:
                setattr(self, name, before.to(after.device, torch.float32))
        return self


def across_ranks(sums: Tensor) -> Tensor:
    """Add up a batch's statistics at once, as `DistributedDataParallel` overwrites buffers with
    rank 0's."""
    together = torch.distributed.is_available() and torch.distributed.is_initialized()
    return _SumOverRanks.apply(sums) if together else sums


class _SumOverRanks(torch.autograd.Function):
    """Every rank's loss depends on every rank's share, so the gradients are summed too."""

    @staticmethod
    def forward(context: Any, share: Tensor) -> Tensor:
        total = share.clone(memory_format=torch.contiguous_format)
        torch.distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _SumOverRanks.apply(gradient)
