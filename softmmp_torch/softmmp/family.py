"""Soft-MMP as a `Family`: its EM start, its trainer and its head."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from softmmp_torch.data.folds import Folds
from softmmp_torch.decisions.chain import Network
from softmmp_torch.devices import seeded
from softmmp_torch.distillation.sizes import Size
from softmmp_torch.fit.family import Family, Pace
from softmmp_torch.maps.base import FoldMaps, MapData
from softmmp_torch.nn.mixture import DiagonalMixture, Frames
from softmmp_torch.nn.soft_mmp import PseudoProbability
from softmmp_torch.optim.compiled import CompiledSteps
from softmmp_torch.optim.hybrid import Hybrid
from softmmp_torch.optim.quasi_newton import QuasiNewton
from softmmp_torch.optim.reference import ReferenceCMAES
from softmmp_torch.softmmp.loss import Loss
from softmmp_torch.softmmp.space import SearchSpace
from softmmp_torch.softmmp.start import Mixtures
from softmmp_torch.softmmp.structure import Request, Structures
from softmmp_torch.softmmp.student import student_sizes
from softmmp_torch.softmmp.trainer import SoftMMPTrainer
from softmmp_torch.states import Tensors
from softmmp_torch.training.search import Candidate, Rule

PACE = Pace(max_iter=200, check_every=20, patience=40)
QUICK_PACE = Pace(max_iter=30, check_every=2, patience=4)
"""The pace with the hybrid's L-BFGS shift. That gets as far in two generations as Adam in twenty
steps, and overfits as soon."""
MAX_FULL = 64
"""The most features for covariance="full", whose statistics grow with their square."""


class SoftMMPNetwork(Network):
    def __init__(self, classes: int, components: int, features: int, frames: Frames) -> None:
        super().__init__()
        self.mixture = DiagonalMixture(classes, components, features)
        self.mixture.centres = frames.centres
        self.mixture.axes = frames.axes
        self.pseudo = PseudoProbability(classes)
        self.n_classes = classes

    def forward(self, z: Tensor) -> Tensor:
        return self.pseudo.score(self.mixture(z))

    def multiply_adds(self) -> int:
        classes, components, features = self.mixture.means.shape
        _, sets, turned, _ = self.mixture.axes.shape
        if sets == 1:
            return classes * (turned * (turned + 1) + components * (2 * features + 1))
        products = features * (features + 1) // 2
        return classes * (products + components * (products + features + 1))


@dataclass(frozen=True)
class SoftMMP(Family):
    """The fields are the settings of `SoftMMPClassifier`, which describes them."""

    n_components: int | str
    covariance: str
    variance_floor: float | str
    n_restarts: int | str
    priors: str
    kappa: float | str
    beta: float | str
    omega: float
    rival_weight: float
    beta_penalty: float
    start_penalty: float
    damping: float
    scaled_search: bool
    data_selection: bool
    kernel: str
    compile: bool
    cuda_graph: bool

    def usual_pace(self) -> Pace:
        optimizer = self.optimizer
        if isinstance(optimizer, Hybrid) and optimizer.shift == "lbfgs":
            return QUICK_PACE
        if isinstance(
            optimizer, QuasiNewton
        ):  # As many steps as the hybrid's three to an iteration.
            return Pace(max_iter=90, check_every=6, patience=12)
        return PACE._replace(max_iter=100) if isinstance(optimizer, ReferenceCMAES) else PACE

    def candidates(
        self, fitted: list[FoldMaps], seed: int, rule: Rule
    ) -> list[list[Candidate[tuple[FoldMaps, Tensors]]]]:
        """Offer ever more components on each map, scored as EM fits them."""
        if self.covariance == "full":
            fitted = [maps for maps in fitted if maps.folds.x.shape[-1] <= MAX_FULL]
            if not fitted:
                raise ValueError(f"covariance='full' needs n_features of at most {MAX_FULL}.")
        request = Request(
            self.n_components,
            self.covariance,
            self.variance_floor,
            self.n_restarts,
            self.priors,
            scale=(self.kappa, self.beta),
        )
        generator = seeded(seed, "start", fitted[0].folds.labels.device)
        by_map = (Structures(request, maps, rule, generator).ladders() for maps in fitted)
        return [ladder for ladders in by_map for ladder in ladders]

    def student_sizes(self, data: MapData, features: int) -> list[Size]:
        return student_sizes(data, self.n_components, (self.kappa, self.beta), features)

    def attributes(self, folds: Folds, start: Tensors) -> dict[str, Any]:
        frames = Frames(start["centres"], start["axes"])
        structure = {
            "n_components": start["counts"].tolist(),
            "n_restarts": start["means"].shape[1] // int(start["counts"].max()),
            "covariance": "diagonal" if frames.shared else "full",
            "variance_floor": float(start["floor"]),
        }
        return {"structure_": structure}

    def trainer(self, folds: Folds, start: Tensors, seed: int) -> SoftMMPTrainer:
        frames = Frames(start["centres"], start["axes"])
        floor = float(start["floor"])
        fits = Mixtures(frames, start["logits"], start["means"], start["variances"])
        scale = start["log_kappa"], start["log_beta"], start["pivot"]
        space = SearchSpace(fits, floor, *scale, self.scaled_search)
        loss = Loss(self.omega, self.rival_weight, self.beta_penalty, self.start_penalty)
        compiled = None
        if self.compile or self.cuda_graph:
            compiled = CompiledSteps(self.compile, self.cuda_graph)
        optimizer = self.optimizer
        return SoftMMPTrainer(
            folds, space, loss, optimizer, self.data_selection, self.damping, self.kernel, compiled
        )

    def empty_network(
        self, tensors: Mapping[str, Tensor], settings: Mapping[str, Any]
    ) -> SoftMMPNetwork:
        classes, components, features = tensors["mixture.means"].shape
        frames = Frames(tensors["mixture.centres"], tensors["mixture.axes"])
        return SoftMMPNetwork(classes, components, features, frames)
