"""`SoftMMPClassifier`: the EM start and its discriminative training, as an estimator."""

import os
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np

from softmmp_torch.checks import check_choice, check_number
from softmmp_torch.estimator.classifier import Classifier
from softmmp_torch.fit.prepare import Settings
from softmmp_torch.nn.soft_mmp import pseudo_probability
from softmmp_torch.softmmp.family import SoftMMP


@dataclass(eq=False, repr=False)
class SoftMMPClassifier(Classifier):
    """A Gaussian mixture for each class, trained by Soft-MMP (Chen, Liu and Jia, 2009).

    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> model = SoftMMPClassifier(max_iter=20, random_state=0).fit(X, y)
    >>> model.predict([[5.0, 3.5, 1.4, 0.2]]).tolist()
    [0]
    >>> bool(model.confidence([[1.0, 9.0, 1.0, 9.0]]) < 0.01)  # like no iris at all
    True

    Args:
        optimizer: "hybrid", "cmaes", "adam", "gd" or "cmaes_reference"; a class of
            `torch.optim`; or an `Optimizer` of your own.
        optimizer_options: Its settings, such as `{"sigma": 0.02}`, laid over `OPTIMIZER_DEFAULTS`.
        max_iter: The most steps or generations. None is 30 for the hybrid, and 200 for most others;
            0 gives the EM start.
        n_components: A count for all classes, "autoclass" for each class's most probable count, or
            "auto" for whichever of these validates best.
        covariance: "diagonal" in each class's own axes, "full", or "auto" to validate both.
        variance_floor: τ, as a share of the mean variance within a class, or "auto" to validate it.
        n_restarts: EM fits averaged into each mixture. "auto" is 4 with full covariances, else 1.
        priors: "empirical" weighs the classes by their sizes at the start, "uniform" does not.
        kappa: The first κ of the pseudo-probability 1 - exp(-κ·p^β) of a density p (Eq. 1), or
            "auto" to fit it to the data.
        beta: The first β, likewise.
        omega: ω of Eq. 6: the weight of keeping the two soft targets far apart.
        rival_weight: The weight of the term that compares a class with its best rival.
        beta_penalty: Holds log β near its start, so that the classes' scores stay comparable.
        start_penalty: Holds the mixtures near the EM start.
        damping: The share of each round's move that is taken back. Two rivals mend the same
            mistake in a round, each unaware of the other, and would overshoot.
        scaled_search: Whether the search's coordinates are scaled to have like effects.
        data_selection: Whether a round skips the samples that are well past their targets.
        kernel: How a GPU evaluates offspring: in "float32", as "auto" does; as differences in
            "bfloat16"; or fused by "triton". A CPU that has AVX-512's bfloat16 uses it for
            "bfloat16", and for "auto" from 50 features on.
        compile: Whether `torch.compile` fuses each whole step. Compiling takes a while, so it suits
            long runs.
        cuda_graph: Whether steps are replayed as a CUDA graph. Not yet run on a real GPU.
        check_every: Iterations between validation steps, which validate and select anew. "auto"
            suits the optimizer, as for `patience`.

    The other arguments, and the fitted attributes, are described in `Classifier`.
    """

    KIND = "softmmp"
    FAMILY = SoftMMP
    OPTIMIZER_DEFAULTS: ClassVar = {
        "gd": {"lr": 30.0, "adaptive": True},
        "adam": {"lr": 0.02},
        "lbfgs": {"lr": 0.02},
        "cmaes": {"sigma": 0.04, "covariance": "diagonal"},
        "hybrid": {
            "sigma": 0.004,
            "covariance": "diagonal",
            "lr": 0.02,
            "population": 10,
            "lbfgs_steps": 3,
        },
        "cmaes_reference": {"sigma": 0.04},
    }

    optimizer: Any = "hybrid"
    _: KW_ONLY
    n_components: int | str = "auto"
    covariance: str = "auto"
    variance_floor: float | str = "auto"
    n_restarts: int | str = "auto"
    priors: str = "empirical"
    kappa: float | str = "auto"
    beta: float | str = "auto"
    omega: float = 0.01
    rival_weight: float = 1.0
    beta_penalty: float = 0.01
    start_penalty: float = 1e-5
    damping: float = 0.5
    scaled_search: bool = True
    data_selection: bool = True
    kernel: str = "auto"
    compile: bool = False
    cuda_graph: bool = False
    check_every: int | str = "auto"
    patience: int | str | None = "auto"

    def pseudo_proba(self, X: Any) -> np.ndarray:
        """Eq. 1 for each class. The values lie in [0, 1] and need not sum to 1: all may be low."""
        return self._answer(X, lambda chain, x: [pseudo_probability(chain.scores(x).double())])[0]

    def check_settings(self) -> None:
        super().check_settings()
        check_number(
            "n_components",
            self.n_components,
            integer=True,
            min=1,
            max=256,
            allow=("auto", "autoclass"),
        )
        check_number("n_restarts", self.n_restarts, integer=True, min=1, max=32, allow=("auto",))
        check_number("variance_floor", self.variance_floor, min=1e-4, max=1e4, allow=("auto",))
        check_number("kappa", self.kappa, above=0, allow=("auto",))
        check_number("beta", self.beta, above=0, allow=("auto",))
        check_number("damping", self.damping, min=0, max=0.99)
        check_number("omega", self.omega, min=0, max=1)
        for name in "rival_weight", "beta_penalty", "start_penalty":
            check_number(name, getattr(self, name), min=0)
        check_choice("covariance", self.covariance, ("auto", "diagonal", "full"))
        check_choice("kernel", self.kernel, ("auto", "float32", "bfloat16", "triton"))
        check_choice("priors", self.priors, ("empirical", "uniform"))
        for name in "scaled_search", "data_selection", "compile", "cuda_graph":
            check_choice(name, getattr(self, name), (False, True))

    def fit_settings(self) -> Settings:
        settings = super().fit_settings()
        # Not in `check_settings`: a launcher may check them on a machine without the job's GPU.
        if settings.device.type != "cuda":
            self._refuse_what_needs_a_gpu()
        return settings

    def _refuse_what_needs_a_gpu(self) -> None:
        if self.cuda_graph:
            raise ValueError("cuda_graph needs a GPU.")
        if self.kernel == "triton" and os.environ.get("TRITON_INTERPRET") != "1":
            raise ValueError("kernel='triton' needs a GPU.")
