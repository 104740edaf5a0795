"""Knowledge distillation (Hinton and others, 2015): a small model learns a large one's probabilities.

The student is a linear map under a small network. Both train together by Adam, all folds in one batch.
Validation chooses how the budget is divided between them.
"""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from softmmp_torch import distributed
from softmmp_torch.data.folds import Folds
from softmmp_torch.decisions.decision import Decision
from softmmp_torch.decisions.familiarity import GeometrySize
from softmmp_torch.devices import seeded
from softmmp_torch.linalg import class_means, eigh, pooled_covariance, principal_axes
from softmmp_torch.maps.base import FoldMaps, Map, MapData, MapProgress
from softmmp_torch.maps.batches import OneCycleAdam, shuffled
from softmmp_torch.maps.pca import PlainMap, Projection, normalised
from softmmp_torch.states import Tensors, count_numbers
from softmmp_torch.storage.checkpoint import Setup
from softmmp_torch.training.racing import contenders
from softmmp_torch.training.rounds import Progress
from softmmp_torch.training.transfer import TransferSet

NETWORK_SHARE = 0.75
"""The map's and the network's share of the budget above the smallest model. Familiarity has the rest."""
STUDENT_FEATURES, CANDIDATES = 16, 3
"""With few classes, this many features are tried; then half as many, and so on."""
BATCH_SIZE, MIN_STEPS, EPOCHS = 128, 500, 5
MAP_LR_SCALE = 4.0
"""The map's weights move at this times the learning rate, over the root of the count of columns."""
LDA_RIDGE, LDA_COLUMNS = 0.1, 256
TRIAL_SHARE, REVIEWS = 0.2, 10
Report = Callable[[int, int, dict[str, float]], None]


class StudentNetwork(nn.Module, abc.ABC):
    """Every fold's small network, as one batch."""

    LEARNING_RATE: ClassVar[float]

    @abc.abstractmethod
    def forward(self, z: Tensor) -> Tensor:
        """From `[folds, features, samples]` to the logits `[folds, classes, samples]`."""

    @abc.abstractmethod
    def start(self, folds: Folds) -> Tensors:
        """This network as the start of the classifier's rounds."""


class Size(NamedTuple):
    """One size of a student."""

    features: int
    parameters: int
    """The count of numbers in the network's state dict."""
    build: Callable[[Tensor, Tensor, torch.Generator], StudentNetwork]
    """From the transfer set's features `[folds, rows, features]` and its targets."""


Sizes = Callable[[MapData, int], list[Size]]
"""The sizes that a student's network may have on so many features, the smallest first."""


class TeachingReport:
    """Tells `map_callback` of both stages. A fit stopped in the teaching resumes from the teacher's end."""

    def __init__(self, callback: Callable[[MapProgress], None] | None) -> None:
        self.callback = callback or (lambda progress: None)

    def of_teacher(self, progress: Progress) -> None:
        self.last = last = progress.checkpoint
        self.callback(MapProgress(progress.iteration, progress.max_iter, progress.scalars, last, "teacher"))

    def of_student(self, step: int, steps: int, scalars: dict[str, float]) -> None:
        self.callback(MapProgress(step, steps, scalars, self.last, "student"))


def affordable_sizes(sizes_of: Sizes, data: MapData, decision: Decision, budget: int | None) -> list[Size]:
    """A few ways to spend a budget, if there is one: for each count of features, the largest that fits."""
    if budget is None:
        return []
    scaling, shape = data.scalings[0], (data.features.shape[2], data.folds.n_classes)
    columns = scaling.n_outputs
    fixed = count_numbers(scaling, decision) + GeometrySize(1, 1).within(0, *shape).parameters(*shape)

    def cost(size: Size) -> int:
        return (columns + 1) * size.features + size.parameters

    if budget < (least := fixed + cost(sizes_of(data, 1)[0])):
        raise ValueError(
            f"max_parameters={budget} is too small for {columns:,} features and {data.folds.n_classes:,} "
            f"classes. The least that would do is {least}."
        )
    room = least - fixed + NETWORK_SHARE * (budget - least)
    most = min(data.n_features, max(STUDENT_FEATURES, 2 * min(columns, data.folds.n_classes)))
    most = max(count for count in range(1, most + 1) if cost(sizes_of(data, count)[0]) <= room)
    counts = dict.fromkeys(max(1, most >> halvings) for halvings in range(CANDIDATES))
    return [[size for size in sizes_of(data, count) if cost(size) <= room][-1] for count in counts]


class Student(nn.Module):
    """The map and the network. The map starts as linear discriminant analysis of the teacher's labels."""

    def __init__(self, distillation: "Distillation", size: Size) -> None:
        super().__init__()
        transfer, generator = distillation.transfer, seeded(distillation.seed, "student")
        x, targets = transfer.x, transfer.targets
        matrices = []
        for fold, (whitening, axes) in enumerate(distillation.discriminants):
            # More features than columns let diagonal components lie aslant.
            more = torch.randn(len(axes), max(0, size.features - len(axes)), generator=generator).to(x)
            axes = torch.cat([axes[:, : size.features], functional.normalize(more, dim=0)], dim=1)
            matrices.append(normalised(whitening @ axes, x[fold], targets[fold].argmax(1)).matrix)
        self.lr_scale = MAP_LR_SCALE * x.shape[2] ** -0.5
        self.weights = nn.Parameter(torch.stack(matrices) / self.lr_scale)
        made_up = slice(transfer.n_made_up)
        self.network = size.build(x[:, made_up] @ self.matrices, targets[:, made_up], generator)

    @property
    def matrices(self) -> Tensor:
        return self.weights * self.lr_scale

    def forward(self, x: Tensor) -> Tensor:
        """From standardised rows `[folds, samples, columns]` to the logits `[folds, classes, samples]`."""
        return self.network(self.matrices.mT @ x.mT)


@dataclass
class Distillation:
    """Trains students on one transfer set, which it standardises in place."""

    data: MapData
    transfer: TransferSet
    seed: int

    def __post_init__(self) -> None:
        x, folds = self.transfer.x, self.data.folds
        self.centres = x.mean(1, keepdim=True)
        self.scales = torch.stack([self.data.standardising_scales(rows) for rows in x])[:, None]
        x.sub_(self.centres).mul_(self.scales)
        self.discriminants = list(map(_discriminants, x, self.transfer.targets))
        self.steps = max(MIN_STEPS, EPOCHS * x.shape[1] // BATCH_SIZE)
        self.unseen = [
            (self.data.scaled(fold, folds.held_out_by == fold, 1)[0] - self.centres[fold]) * self.scales[fold]
            for fold in range(folds.n_folds)
        ]

    @torch.no_grad()
    def run(self, sizes: Sequence[Size], report: Report) -> Setup:
        """The students' maps, their networks as a start, and their validation errors before and after."""

        def tried(size: Size) -> float:
            student = Student(self, size)
            self._train(student, int(TRIAL_SHARE * self.steps))
            return self._validate(student)["brier/val"]

        size = contenders(sizes, tried)[0] if self.data.folds.n_folds > 1 else sizes[len(sizes) // 2]
        student = Student(self, size)
        report(0, self.steps, before := self._validate(student))
        after = self._train(student, self.steps, report)
        student = distributed.broadcast(student.requires_grad_(False))
        chosen = self._maps(student)
        errors = {"start_error": before["error/val"], "taught_error": after["error/val"]} if before else {}
        return Setup(chosen, student.network.start(chosen.folds), self.transfer.of_teacher | errors)

    def _train(self, student: Student, steps: int, report: Report | None = None) -> dict[str, float]:
        x, targets, scalars = self.transfer.x, self.transfer.targets, {}
        adam = OneCycleAdam(list(student.parameters()), steps, student.network.LEARNING_RATE)
        for step, rows in enumerate(shuffled(x.shape[1], BATCH_SIZE, self.seed, 0, steps), start=1):
            rows = distributed.shard(rows).to(x.device)
            with torch.enable_grad():
                log_proba = student(x.index_select(1, rows)).log_softmax(1)
                loss = (log_proba * targets.index_select(1, rows).mT).sum() / -BATCH_SIZE
            adam.step(loss, step)
            if report and (step % (steps // REVIEWS) == 0 or step == steps):
                scalars = self._validate(student) | {"student/loss": float(loss) / len(x)}
                report(step, steps, scalars)
        return scalars

    def _validate(self, student: Student) -> dict[str, float]:
        folds = self.data.folds
        if folds.n_folds == 1:
            return {}
        padded = nn.utils.rnn.pad_sequence(self.unseen, batch_first=True)
        logits = torch.cat([student(part) for part in padded.split(8 * BATCH_SIZE, dim=1)], dim=2)
        scores = torch.cat([own.T[: len(x)] for own, x in zip(logits, self.unseen, strict=True)])
        return distributed.broadcast(folds.validate(scores))

    def _maps(self, student: Student) -> FoldMaps:
        """The maps on unstandardised columns. Made-up rows follow each sample, as its distorted copies do."""
        matrices = student.matrices * self.scales.mT
        maps: list[Map] = [
            PlainMap(scaling=scaling, projection=Projection(matrix=matrix, shift=centre[0] @ matrix))
            for scaling, matrix, centre in zip(self.data.scalings, matrices, self.centres, strict=True)
        ]
        chosen, z = FoldMaps(maps, self.data), self.transfer.x @ student.matrices
        places = self.transfer.places_by_label(self.data.folds, seeded(self.seed, "copies"))
        made_up = torch.stack([own[rows] for own, rows in zip(z, places, strict=True)])
        return replace(chosen, made_up=made_up.where(places[..., None] >= 0, chosen.folds.x[:, :1]))


def _discriminants(x: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """For centred rows: a whitening; and in its space the axes that part the classes, then the widest."""
    x, labels = x[:: 1 + len(x) // 20_000], targets[:: 1 + len(x) // 20_000].argmax(1)
    principal = principal_axes(x, LDA_COLUMNS)
    variances, axes = pooled_covariance(x @ principal, labels)
    whitening = principal @ axes / (variances + LDA_RIDGE * variances.mean() + 1e-6).sqrt()
    white = x @ whitening
    means = class_means(white, labels, targets.shape[1])[labels]
    _, axes = eigh(means.T @ means + 0.01 * white.T @ white)
    return distributed.broadcast(whitening), distributed.broadcast(axes.flip(1))
