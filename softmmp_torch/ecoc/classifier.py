"""`ECOCClassifier`: parallel small networks and a learned code, as an estimator."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from softmmp_torch.checks import check_choice, check_number
from softmmp_torch.data.folds import Folds
from softmmp_torch.decisions.chain import Network
from softmmp_torch.devices import seeded
from softmmp_torch.distillation.sizes import Size
from softmmp_torch.ecoc.designs import DESIGNS, MAX_BITS, code_from_means, make_code
from softmmp_torch.ecoc.networks import Madalines, Perceptrons, StudentPerceptrons
from softmmp_torch.ecoc.trainer import ECOCTrainer, Plan, whitened_means
from softmmp_torch.estimator.classifier import Classifier, Pace
from softmmp_torch.maps.base import FoldMaps, MapData
from softmmp_torch.nn.code_learning import CodeLearning
from softmmp_torch.nn.codes import DECODINGS, check_code
from softmmp_torch.nn.ecoc_head import ECOCHead
from softmmp_torch.nn.tiling import in_tiles
from softmmp_torch.training.racing import contenders, margin_for_training, trial

STARTS = "class_means", *DESIGNS
SEARCHES = "cmaes", "cmaes_reference"
PACE = Pace(max_iter=30, check_every=1, patience=5)
MAX_WEIGHTS = 20_000_000
"""Bits × hidden units × features."""
TRIAL_EPOCHS, FINALIST_EPOCHS = 2, 6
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


@dataclass(eq=False, repr=False)
class ECOCClassifier(Classifier):
    """One small network for each bit of a code that is learned with them (Utschick and Nossek).

    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> model = ECOCClassifier(n_bits=6, hidden=5, max_iter=5, random_state=0).fit(X, y)
    >>> model.code_.shape, model.predict([[5.0, 3.5, 1.4, 0.2]]).tolist()
    ((3, 6), [0])

    Args:
        code: "learned", or a fixed code: "class_means", "one_per_class", "random", "hadamard",
            or a matrix `[classes, bits]` of -1 and +1, its rows in the order of the sorted labels.
        start_code: Where a learned code starts: any of the fixed codes.
        n_bits: The code's length. None takes the design's own; for "random", 8·⌈log₂ classes⌉.
        hidden: Hidden units for each bit.
        decoding: "euclidean" (Eq. 2), "hamming" or "likelihood".
        network: "mlp", or "madaline" for the paper's hard thresholds. Those learn by their own
            rule, unless the optimizer is "cmaes".
        code_objective: What the code step weighs. "margin" sets each bit's mean margin against the
            nearest codewords; "em" (Eq. 5) and "empirical" (Eq. 18) are the paper's, against
            Eq. 11.
        regularization: λ of Eq. 12, the pull towards distant codewords, as for ten classes.
        flip_threshold: The pseudo-gradient that a bit needs to flip.
        variance: Of the outputs around a codeword, in the E-step.
        code_share: The share of the epochs in which the code may change.
        optimizer: "adam", "gd", "cmaes", "hybrid" or "cmaes_reference"; a class of
            `torch.optim`; or an `Optimizer` of your own.
        optimizer_options: Its settings, such as `{"lr": 0.003}`, laid over `OPTIMIZER_DEFAULTS`.
        max_iter: The epochs. None takes `PACE`'s.
        epoch_size: The samples shown in an epoch. None is all, repeated to fill 20 batches.
        batch_size: The samples of one optimizer step.
        weight_decay: The weight of the parameters' squared length in the objective.
        check_every: Epochs between reviews.

    After a fit, `first_code_` is the code that it started from. A model file does not keep that.
    The other arguments, and the fitted attributes besides `code_`, are described in `Classifier`.
    """

    KIND = "ecoc"
    OPTIMIZER_DEFAULTS: ClassVar = {
        "gd": {"lr": 0.2},
        "adam": {"lr": 0.01},
        "lbfgs": {"lr": 0.01},
        "cmaes": {"sigma": 0.02, "covariance": "diagonal"},
        "hybrid": {
            "sigma": 0.001,
            "covariance": "diagonal",
            "shift": "adam",
            "lr": 0.01,
            "population": 6,
        },
        "cmaes_reference": {"sigma": 0.02},
    }

    code: Any = "learned"
    _: KW_ONLY
    start_code: Any = "class_means"
    n_bits: int | None = None
    hidden: int = 32
    decoding: str = "euclidean"
    network: str = "mlp"
    code_objective: str = CodeLearning.code_objective
    regularization: float = CodeLearning.regularization
    flip_threshold: float = CodeLearning.flip_threshold
    variance: float = CodeLearning.variance
    code_share: float = 0.5
    optimizer: Any = "adam"
    epoch_size: int | None = None
    batch_size: int = 256
    weight_decay: float = 1e-5
    check_every: int | str = PACE.check_every
    patience: int | str | None = PACE.patience

    @property
    def code_(self) -> np.ndarray:
        """The fitted code `[classes, bits]` of -1 and +1, with rows in the order of `classes_`."""
        return self.chain_.network.state_dict()["head.code"].long().numpy()

    @property
    def has_optimizer(self) -> bool:
        return self.network != "madaline" or self.optimizer in SEARCHES

    def check_settings(self) -> None:
        super().check_settings()
        for name, words in ("code", ("learned", *STARTS)), ("start_code", STARTS):
            if isinstance(value := getattr(self, name), str):
                check_choice(name, value, words)
            else:
                check_code(value)
        check_number("n_bits", self.n_bits, integer=True, min=1, max=MAX_BITS, allow=[None])
        check_number("hidden", self.hidden, integer=True, min=1)
        check_number("epoch_size", self.epoch_size, integer=True, min=1, max=1e8, allow=[None])
        check_number("batch_size", self.batch_size, integer=True, min=1, max=1e6)
        self._code_learning()
        check_number("code_share", self.code_share, min=0, max=1)
        check_number("weight_decay", self.weight_decay, min=0)
        check_choice("decoding", self.decoding, DECODINGS)
        check_choice("network", self.network, ("mlp", "madaline"))
        if self.network == "madaline" and self.hidden % 2 == 0:
            raise ValueError("A Madaline's neurons vote, so hidden must be odd.")
        if not self.has_optimizer and (self.optimizer != "adam" or self.optimizer_options):
            raise ValueError(
                "Madalines have no gradient: they learn by their own rule, or by 'cmaes'. "
                "For another optimizer, use network='mlp'."
            )
        if self.network == "madaline" and self.max_parameters is not None:
            raise ValueError(
                "Madalines have no gradient to teach a map through, so they take no max_parameters."
            )

    def _usual_pace(self) -> Pace:
        return PACE

    def _find_start(
        self, candidates: list[FoldMaps], seed: int
    ) -> tuple[FoldMaps, dict[str, Tensor]]:
        """Each map gets a short training, whose steps shrink as in a whole one. Finalists get a
        longer."""
        entrants = [
            each for each in candidates if each.maps[0].NAME != "pooled" or len(candidates) < 3
        ]
        starts = [
            {"code": self._first_code(self.n_bits, seed, whitened_means(e.folds))} for e in entrants
        ]

        def tried(place: int, epochs: int) -> float:
            trainer = self._make_trainer(entrants[place].folds, starts[place], seed)
            trainer.plan = replace(trainer.plan, code_share=0)
            return min(trial(trainer, entrants[place].folds, epochs, seed))

        def margin(rival: int, leader: int) -> float:
            return margin_for_training(entrants[rival], entrants[leader])

        finalists = contenders(range(len(entrants)), partial(tried, epochs=TRIAL_EPOCHS), margin)
        (best,) = contenders(finalists, partial(tried, epochs=FINALIST_EPOCHS))
        return entrants[best], starts[best]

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

    def _student_sizes(self, data: MapData, features: int) -> list[Size]:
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

    def _record_start(self, folds: Folds, start: Mapping[str, Tensor]) -> None:
        self.first_code_ = start["code"].cpu().long().numpy()
        self.structure_ = {"n_bits": start["code"].shape[1]}
        if "parameters" in start:
            self.structure_["hidden"] = self._hidden(folds, start)

    def _hidden(self, folds: Folds, start: Mapping[str, Tensor]) -> int:
        """The hidden units of each bit's network: a student's own, or else the setting."""
        if "parameters" not in start:
            return self.hidden
        return start["parameters"].shape[1] // (folds.x.shape[3] + 2)

    def _make_trainer(self, folds: Folds, start: Mapping[str, Tensor], seed: int) -> ECOCTrainer:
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
            epochs=self.iterations() or 1,
            epoch_size=self.epoch_size or max(samples, MIN_BATCHES * batch_size),
            batch_size=batch_size,
            code_share=self.code_share if self._learns_code else 0,
            learning=self._code_learning(),
            decoding=self.decoding,
        )
        optimizer = self.make_optimizer()
        device = folds.x.device
        networks: Perceptrons | Madalines = Perceptrons(
            features, hidden, self.weight_decay, optimizer
        )
        if self.network == "madaline":
            networks = Madalines(features, hidden, optimizer, by_rule=not self.has_optimizer)
        return ECOCTrainer(
            folds, code.to(device), networks, plan, seeded(seed, "start", device), taught
        )

    def _code_learning(self) -> CodeLearning:
        return CodeLearning(
            self.code_objective, self.regularization, self.flip_threshold, self.variance
        )

    @property
    def _design(self) -> Any:
        return self.start_code if self._learns_code else self.code

    @property
    def _learns_code(self) -> bool:
        return isinstance(self.code, str) and self.code == "learned"

    def _empty_network(
        self, tensors: Mapping[str, Tensor], settings: Mapping[str, Any]
    ) -> ECOCNetwork:
        _, hidden, features = tensors["head.weights"].shape
        return ECOCNetwork(ECOCHead(features, tensors["head.code"], hidden, **settings))
