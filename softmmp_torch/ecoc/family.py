"""ECOC as a `Family`: its first code, its trainer and its head."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from softmmp_torch.data.folds import Folds
from softmmp_torch.decisions.chain import Network
from softmmp_torch.devices import seeded
from softmmp_torch.distillation.sizes import Size
from softmmp_torch.ecoc.designs import code_from_means, make_code
from softmmp_torch.ecoc.networks import Madalines, Perceptrons, StudentPerceptrons
from softmmp_torch.ecoc.trainer import ECOCTrainer, Plan, whitened_means
from softmmp_torch.fit.family import Family, Pace
from softmmp_torch.maps.base import FoldMaps, MapData
from softmmp_torch.nn.code_learning import CodeLearning
from softmmp_torch.nn.codes import check_code
from softmmp_torch.nn.ecoc_head import ECOCHead
from softmmp_torch.nn.tiling import in_tiles
from softmmp_torch.optim.cmaes import CMAES
from softmmp_torch.optim.reference import ReferenceCMAES
from softmmp_torch.states import Tensors
from softmmp_torch.training.search import Candidate, Rule

PACE = Pace(max_iter=30, check_every=1, patience=5)
MAX_WEIGHTS = 20_000_000
"""Bits × hidden units × features."""
TRIAL_EPOCHS = 6
"""Fewer would favour the map that leaves the head least to learn."""
MIN_STUDENT_HIDDEN = 4
MIN_BATCHES = 20
"""A small data set is repeated until an epoch has this many batches."""


class ECOCNetwork(Network):
    def __init__(self, head: ECOCHead) -> None:
        super().__init__()
        self.head = head
        self.n_classes = len(head.code)

    def forward(self, z: Tensor) -> Tensor:
        return in_tiles(self.head, z, self.head.biases.numel())

    def settings(self) -> dict[str, Any]:
        return {"decoding": self.head.decoding, "hard": self.head.hard}

    def multiply_adds(self) -> int:
        return self.head.weights.numel() + self.head.out_weights.numel() + self.head.code.numel()


@dataclass(frozen=True)
class ECOC(Family):
    """The fields are the settings of `ECOCClassifier`, which describes them."""

    GROWS = False

    code: Any
    start_code: Any
    n_bits: int | None
    hidden: int
    decoding: str
    network: str
    code_objective: str
    regularization: float
    flip_threshold: float
    variance: float
    code_share: float
    epoch_size: int | None
    batch_size: int
    weight_decay: float

    def usual_pace(self) -> Pace:
        return PACE

    def candidates(
        self, fitted: list[FoldMaps], seed: int, rule: Rule
    ) -> list[list[Candidate[tuple[FoldMaps, Tensors]]]]:
        """Offer each map with its first code, scored after a short training."""
        return [[self._candidate(maps, seed)] for maps in fitted]

    def _candidate(self, maps: FoldMaps, seed: int) -> Candidate[tuple[FoldMaps, Tensors]]:
        start = {"code": self._first_code(self.n_bits, seed, whitened_means(maps.folds))}
        validate = partial(self._try, maps.folds, start, seed)
        return Candidate(maps.maps[0].NAME, validate, lambda: (maps, start))

    def _try(self, folds: Folds, start: Tensors, seed: int) -> float:
        """Return the validation score after a few epochs with the code held fixed."""
        trainer = replace(self, code_share=0).trainer(folds, start, seed)
        generator = seeded(seed, "trial", folds.x.device)
        state = trainer.init()
        validation = trainer.validate(state, generator)
        state = trainer.advance(state, validation, generator, range(TRIAL_EPOCHS), TRIAL_EPOCHS)
        scores = trainer.validate(state, generator).scores
        return folds.validate(folds.out_of_fold(scores))["brier/val"]

    def _first_code(self, n_bits: int | None, seed: int, means: Tensor) -> Tensor:
        """The code to start from, given the classes' means `[classes, features]`."""
        if isinstance(design := self._design, str):
            if design == "class_means":
                return code_from_means(means, n_bits, seed)
            return make_code(design, len(means), n_bits, seed)
        code = check_code(design)
        if len(code) != len(means):
            raise ValueError(
                f"The code has {len(code)} rows, but the data has {len(means)} classes."
            )
        if n_bits not in (None, code.shape[1]):
            raise ValueError(f"The code has {code.shape[1]} columns, but n_bits is {n_bits}.")
        return code

    def student_sizes(self, data: MapData, features: int) -> list[Size]:
        """The code grows first, from the fewest bits that tell the classes apart, and then the
        networks."""
        classes = data.folds.n_classes
        fewest = (classes - 1).bit_length()
        lengths = list(range(fewest, 8 * fewest + 1))
        if not isinstance(self._design, str):
            lengths = [self.n_bits or check_code(self._design).shape[1]]
        elif self.n_bits or self._design == "one_per_class":
            lengths = [self.n_bits or classes]

        def size(bits: int, hidden: int) -> Size:
            build = partial(
                StudentPerceptrons, partial(self._first_code, bits, 0), hidden, self.decoding
            )
            return Size(features, bits * (hidden * (features + 2) + 1 + classes), build)

        first = min(self.hidden, MIN_STUDENT_HIDDEN)
        wider = [size(lengths[-1], hidden) for hidden in range(first + 1, self.hidden + 1)]
        return [size(bits, first) for bits in lengths] + wider

    def attributes(self, folds: Folds, start: Tensors) -> dict[str, Any]:
        structure = {"n_bits": start["code"].shape[1]}
        if "parameters" in start:
            structure["hidden"] = self._hidden(folds, start)
        return {"structure_": structure, "first_code_": start["code"].cpu().long().numpy()}

    def _hidden(self, folds: Folds, start: Tensors) -> int:
        """The hidden units of each bit's network: a student's own, or else the setting."""
        if "parameters" not in start:
            return self.hidden
        return start["parameters"].shape[1] // (folds.x.shape[3] + 2)

    def trainer(self, folds: Folds, start: Tensors, seed: int) -> ECOCTrainer:
        code = start["code"]
        taught = start.get("parameters")
        samples, features = folds.x.shape[2:]
        hidden = self._hidden(folds, start)
        if (weights := code.shape[1] * hidden * features) > MAX_WEIGHTS:
            raise ValueError(
                f"The networks would have {weights:,} weights, over the limit of {MAX_WEIGHTS:,}. "
                "Lower n_bits, hidden or n_features."
            )
        batch_size = min(self.batch_size, self.epoch_size or samples)
        plan = Plan(
            epoch_size=self.epoch_size or max(samples, MIN_BATCHES * batch_size),
            batch_size=batch_size,
            code_share=self.code_share if self._learns_code else 0,
            learning=self.code_learning(),
            decoding=self.decoding,
        )
        optimizer = self.optimizer
        device = folds.x.device
        networks: Perceptrons | Madalines = Perceptrons(
            features, hidden, self.weight_decay, optimizer
        )
        if self.network == "madaline":
            networks = Madalines(
                features, hidden, optimizer, by_rule=type(optimizer) not in (CMAES, ReferenceCMAES)
            )
        return ECOCTrainer(
            folds, code.to(device), networks, plan, seeded(seed, "start", device), taught
        )

    def code_learning(self) -> CodeLearning:
        return CodeLearning(
            self.code_objective, self.regularization, self.flip_threshold, self.variance
        )

    @property
    def _design(self) -> Any:
        return self.start_code if self._learns_code else self.code

    @property
    def _learns_code(self) -> bool:
        return isinstance(self.code, str) and self.code == "learned"

    def empty_network(
        self, tensors: Mapping[str, Tensor], settings: Mapping[str, Any]
    ) -> ECOCNetwork:
        _, hidden, features = tensors["head.weights"].shape
        return ECOCNetwork(ECOCHead(features, tensors["head.code"], hidden, **settings))
