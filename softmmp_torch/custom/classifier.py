"""`CustomClassifier`: the estimator behind `model=custom`."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

from softmmp_torch.checks import check_choice, check_number
from softmmp_torch.custom.family import EndToEnd
from softmmp_torch.custom.heads import HEADS
from softmmp_torch.custom.pipeline import EndToEndPipeline
from softmmp_torch.estimator.classifier import Classifier
from softmmp_torch.optim import ModuleOptimizer
from softmmp_torch.optim.modules import DEFAULTS
from softmmp_torch.progress import Callback
from softmmp_torch.storage.checkpoint import Checkpoint


@dataclass(kw_only=True, eq=False, repr=False)
class CustomClassifier(Classifier):
    """Trains the user's module end to end under a head, on mini-batches.

    Args:
        module: An `nn.Module` from a batch of inputs to embeddings `[samples, width]`. A copy is
            trained, which is then `features_`. If it has a method
            `extra_loss(inputs, embeddings, labels)`, that is added to the head's loss.
        head: "softmmp", "ecoc" with its codewords learned, or "linear".
        batch_size: The most samples in a step.
        max_iter: The most epochs. The step size falls to 0 at the end of the budget.
        validation_fraction: The share that the network never trains on. It chooses the epoch to
            keep, and calibrates the model.

    The other arguments, and the fitted attributes, are described in `Classifier`.
    """

    KIND = "custom"
    OPTIMIZER_DEFAULTS: ClassVar = DEFAULTS | {
        "gd": {"lr": 0.1},
        "adam": {"lr": 0.003},
        "hybrid": DEFAULTS["hybrid"] | {"lr": 0.003},
    }

    module: Any = None
    head: str = "softmmp"
    batch_size: int = 64
    optimizer: Any = "adam"
    check_every: int | str = "auto"
    patience: int | str | None = "auto"
    # The module takes the place of the map, so these are no settings here.
    map: str = field(default="auto", init=False)
    max_parameters: int | None = field(default=None, init=False)
    scaling: str = field(default="auto", init=False)
    n_features: int | str | None = field(default="auto", init=False)
    n_distortions: int = field(default=0, init=False)

    def pipeline(
        self, checkpoint: Checkpoint, callback: Callback | None, map_callback: Callback | None
    ) -> EndToEndPipeline:
        stages = self.fit_settings(), self.family(), self.schedule()
        return EndToEndPipeline(*stages, checkpoint, callback)

    def family(self) -> EndToEnd:
        options = self.options_of_optimizer()
        for_module = partial(ModuleOptimizer, method=self.optimizer, **options)
        return EndToEnd(self.make_optimizer(), self.module, self.head, self.batch_size, for_module)

    def check_settings(self) -> None:
        check_number("validation_fraction", self.validation_fraction, above=0, max=0.5)
        super().check_settings()
        check_choice("head", self.head, HEADS)
        check_number("batch_size", self.batch_size, integer=True, min=1)

    def fixed_settings(self) -> dict[str, str]:
        """Leave out the module, whose weights the checkpoint must fit anyway."""
        return {name: fact for name, fact in super().fixed_settings().items() if name != "module"}
