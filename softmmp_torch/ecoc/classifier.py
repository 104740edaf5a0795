"""`ECOCClassifier`: parallel small networks and a learned code, as an estimator."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np

from softmmp_torch.checks import check_choice, check_number
from softmmp_torch.ecoc.designs import DESIGNS, MAX_BITS
from softmmp_torch.ecoc.family import ECOC, PACE
from softmmp_torch.estimator.classifier import Classifier
from softmmp_torch.nn.code_learning import CodeLearning
from softmmp_torch.nn.codes import DECODINGS, check_code

STARTS = "class_means", *DESIGNS
SEARCHES = "cmaes", "cmaes_reference"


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
        check_every: Epochs between validation steps.

    After a fit, `first_code_` is the code that it started from. A model file does not keep that.
    The other arguments, and the fitted attributes besides `code_`, are described in `Classifier`.
    """

    KIND = "ecoc"
    FAMILY = ECOC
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
        CodeLearning(self.code_objective, self.regularization, self.flip_threshold, self.variance)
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
