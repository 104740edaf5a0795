"""Mini-batch training of the user's module under a head. One iteration is one epoch."""

import math
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Generator, Tensor, nn

from softmmp_torch.custom.encoder import embed
from softmmp_torch.custom.heads import HeadNetwork
from softmmp_torch.data.folds import Folds, error_rate, resample
from softmmp_torch.nn import ECOCHead
from softmmp_torch.nn.tiling import BLOCK_ROWS
from softmmp_torch.optim import ModuleOptimizer
from softmmp_torch.optim.trace import Trace
from softmmp_torch.own_code import blaming, repeatably
from softmmp_torch.states import Tensors, flatten, group
from softmmp_torch.training.rounds import ValidationStep

FOLD = 1
"""The one fold that is trained. It becomes the model, so its held-out samples stay unseen."""
MIN_STEPS = 15
"""An epoch passes over scarce data several times, until it has at least so many steps."""
CODE_SHARE = 0.5
"""The codewords are learned in this first share of the epochs. The networks then settle on them."""


class HeadedModule(nn.Module):
    """The user's module and the head, as the one module that the optimizer trains."""

    def __init__(self, body: nn.Module, network: HeadNetwork) -> None:
        super().__init__()
        self.body = body
        self.network = network

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return self.loss(inputs, embed(self.body, inputs), labels)

    def loss(self, inputs: Tensor, embeddings: Tensor, labels: Tensor) -> Tensor:
        """Return the head's loss on a batch, plus the module's own term if it has one."""
        loss = self.network.head.loss(embeddings, labels)
        if extra_loss := getattr(self.body, "extra_loss", None):
            with blaming("The module's extra_loss(inputs, embeddings, labels) failed"):
                term = extra_loss(inputs, embeddings, labels)
            if not (isinstance(term, Tensor) and term.numel() == 1):
                raise ValueError("The module's extra_loss must return a tensor of one number.")
            loss = loss + term.reshape(())
        return loss


class ModuleTrainer:
    """The `Trainer` of a `HeadedModule`. Its state is the module's and the optimizer's tensors."""

    trace: Trace

    def __init__(
        self, module: HeadedModule, optimizer: ModuleOptimizer, folds: Folds, batch_size: int
    ) -> None:
        self.module = module
        self.optimizer = optimizer
        self.first_lr = self.optimizer.param_groups[0]["lr"]
        self.folds = folds
        self.inputs = folds.x[FOLD, 0]
        self.rows = folds.rows_of[0]
        self.batch_size = batch_size
        self.n_batches = math.ceil(len(self.rows) / batch_size)
        self.n_passes = math.ceil(MIN_STEPS / self.n_batches)
        head = module.network.head
        self.first_code = head.code.clone() if isinstance(head, ECOCHead) else None

    def init(self) -> Tensors:
        return self._state()

    @torch.no_grad()
    def validate(self, state: Tensors, generator: Generator) -> ValidationStep:
        module = self.module.eval()
        with blaming("The checkpoint is of another module"):
            module.load_state_dict(self.model(state))
        folds = self.folds
        with repeatably():  # A module may draw in evaluation mode too.
            blocks = self.inputs.split(self.batch_size)
            embeddings = torch.cat([embed(module.body, block) for block in blocks])
            losses = [
                module.loss(self.inputs[rows], embeddings[rows], folds.labels[rows])
                for rows in self._batches(generator)
            ]
        scores = torch.cat([module.network(block) for block in embeddings.split(BLOCK_ROWS)])

        scalars = {"error/train": float(error_rate(scores, folds.labels, folds.weights[FOLD]))}
        if self.first_code is not None:
            code = module.network.get_buffer("head.code")
            scalars["code/flips"] = float((code != self.first_code).sum())
        objective = float(torch.stack(losses).mean())
        stopped = not math.isfinite(objective)
        return ValidationStep(
            scores.expand(folds.n_folds, -1, -1), objective, stopped, scalars=scalars
        )

    def advance(
        self,
        state: Tensors,
        validation: ValidationStep,
        generator: Generator,
        steps: range,
        total: int,
    ) -> Tensors:
        self.optimizer.load_state_dict(group(state, "optimizer"))
        self.module.train()
        length = self.n_passes * self.n_batches
        numbers = range(steps.start * length, steps.stop * length)
        self.trace = Trace(self.optimizer.method, numbers, problems=1)
        seed = int(torch.randint(2**31, (), generator=generator, device=generator.device))
        head = self.module.network.head
        with repeatably(seed):  # So that a resumed run has the same dropout.
            for epoch in steps:
                passes = (self._batches(generator) for _ in range(self.n_passes))
                for place, rows in enumerate(chain.from_iterable(passes)):
                    self._step(rows, share_done=(epoch + place / length) / total)
                if isinstance(head, ECOCHead) and epoch < CODE_SHARE * total:
                    head.update_code()
        return self._state()

    def model(self, state: Tensors) -> Tensors:
        return group(state, "module")

    def network(self, model: Tensors, fold: int) -> tuple[Tensors, dict[str, Any]]:
        return group(model, "network"), self.module.network.settings()

    def _batches(self, generator: Generator) -> tuple[Tensor, ...]:
        """Draw the batches of one pass, in which each sample occurs in proportion to its weight."""
        shuffle = partial(torch.randperm, len(self.rows), generator=generator)
        rows = self.rows[shuffle(device=self.rows.device)]
        drawn = rows[resample(self.folds.sample_weights[rows])]
        return drawn[shuffle(device=rows.device)].tensor_split(self.n_batches)

    def _step(self, rows: Tensor, share_done: float) -> None:
        """Take one step, whose size falls along a cosine to 0 at the end of the budget."""
        decay = (1 + math.cos(math.pi * share_done)) / 2
        self.optimizer.param_groups[0]["lr"] = self.first_lr * decay
        inputs = self.inputs[rows]
        labels = self.folds.labels[rows]
        self.optimizer.step(lambda module: module(inputs, labels))
        figures = self.optimizer.figures()
        row = {tag.removeprefix("generation/"): torch.tensor([v]) for tag, v in figures.items()}
        self.trace.rows.append(row)

    def _state(self) -> Tensors:
        weights = flatten(dict(self.module.state_dict()), "module")
        copies = {name: tensor.clone() for name, tensor in weights.items()}
        return copies | flatten(self.optimizer.state_dict(), "optimizer")
