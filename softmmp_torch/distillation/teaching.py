"""Teaching a student its teacher's probabilities, by Adam. Validation chooses among the sizes."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from softmmp_torch import distributed
from softmmp_torch.devices import seeded
from softmmp_torch.distillation.sizes import Size, StudentPlan
from softmmp_torch.distillation.student import Discriminants, Student, find_discriminants
from softmmp_torch.distillation.transfer import TransferSet
from softmmp_torch.maps.base import FoldMaps, Map, MapData
from softmmp_torch.maps.batches import shuffled
from softmmp_torch.maps.linear import LinearMap, choose_ramps
from softmmp_torch.maps.one_cycle import OneCycle
from softmmp_torch.maps.pca import Projection
from softmmp_torch.progress import Callback, Progress, train_in_rounds
from softmmp_torch.states import Tensors
from softmmp_torch.training.search import Candidate, Rule, search

BATCH_SIZE = 128
VALIDATION_STEPS = 10


@dataclass(frozen=True)
class Teaching:
    """How much a student is taught."""

    epochs: int = 5
    min_steps: int = 500
    trial_share: float = 0.2
    """Each size is tried for this share of the steps."""
    min_rows: int = 1500
    """Fewer real rows are repeated in the transfer set, so that it has enough synthetic ones."""


class Distillation:
    """Trains students on one transfer set, with the ramps appended and all standardised."""

    def __init__(
        self, data: MapData, transfer: TransferSet, plan: StudentPlan, teaching: Teaching, seed: int
    ) -> None:
        self.data = data
        self.plan = plan
        self.teaching = teaching
        self.seed = seed
        scales = torch.stack([data.standardising_scales(rows) for rows in transfer.x])
        n_ramps = len(plan.ramps[0].columns)
        self.scales = functional.pad(scales[:, None], (0, n_ramps), value=1.0)
        x = transfer.x
        if n_ramps:
            x = torch.stack([ramps.appended(own) for ramps, own in zip(plan.ramps, x, strict=True)])
        self.centres = x.mean(1, keepdim=True)
        self.transfer = replace(transfer, x=x.sub_(self.centres).mul_(self.scales))
        self._discriminants: dict[bool, list[Discriminants]] = {}
        self.steps = max(teaching.min_steps, teaching.epochs * x.shape[1] // BATCH_SIZE)
        self.unseen = list(map(self._held_out_inputs, range(data.folds.n_folds)))

    def transfer_for(self, size: Size) -> TransferSet:
        """The transfer set, without the ramps if this size has none."""
        width = None if size.has_ramps else self.data.scalings[0].n_outputs
        return replace(self.transfer, x=self.transfer.x[..., :width].contiguous())

    def discriminants_for(self, size: Size) -> list[Discriminants]:
        if size.has_ramps not in self._discriminants:
            own = self.transfer_for(size)
            self._discriminants[size.has_ramps] = list(map(find_discriminants, own.x, own.targets))
        return self._discriminants[size.has_ramps]

    def _held_out_inputs(self, fold: int) -> Tensor:
        scaled = self.data.scaled(fold, self.data.folds.held_out_by == fold, 1)[0]
        return (self.plan.ramps[fold].appended(scaled) - self.centres[fold]) * self.scales[fold]

    @torch.no_grad()
    def run(
        self, rule: Rule, callback: Callback | None
    ) -> tuple[FoldMaps, Tensors, dict[str, Any]]:
        """The students' maps, their networks as a start, and their validation errors."""
        can_validate = self.data.folds.n_folds > 1
        sizes = self.plan.sizes
        size = self._choose_size(rule) if can_validate else sizes[min(1, len(sizes) - 1)]
        lesson = Lesson(self, size, self.steps)
        record = dict(self.transfer.of_teacher)
        if can_validate:
            record["start_error"] = self.validate(lesson.student)["error/val"]
        end = train_in_rounds(lesson, self.steps // VALIDATION_STEPS, callback)
        if can_validate:
            record["taught_error"] = end.scalars["error/val"]
        student = distributed.broadcast(lesson.student.requires_grad_(False))
        chosen = self._maps(student, size)
        return chosen, student.network.start(chosen.folds), record

    def _choose_size(self, rule: Rule) -> Size:
        """Search the sizes. The largest comes last, since it leaves the least for familiarity."""
        sizes = [*self.plan.sizes, *filter(None, [self.plan.largest])]
        return search([[self._candidate(size)] for size in sizes], rule).winner

    def _candidate(self, size: Size) -> Candidate[Size]:
        name = f"{size.features} features, {size.parameters} parameters"
        return Candidate(name, partial(self._try, size), lambda: size)

    def _try(self, size: Size) -> float:
        """The validation score of a student of this size, after a short lesson."""
        steps = int(self.teaching.trial_share * self.steps)
        end = train_in_rounds(Lesson(self, size, steps), steps, callback=None)
        return end.scalars["brier/val"]

    def validate(self, student: Student) -> dict[str, float]:
        """The student's scores on the held-out samples, named as in TensorBoard."""
        folds = self.data.folds
        if folds.n_folds == 1:
            return {}
        padded = nn.utils.rnn.pad_sequence(self.unseen, batch_first=True)
        padded = padded[..., : student.weights.shape[1]]
        logits = torch.cat([student(part) for part in padded.split(8 * BATCH_SIZE, dim=1)], dim=2)
        scores = torch.cat([own.T[: len(x)] for own, x in zip(logits, self.unseen, strict=True)])
        return distributed.broadcast(folds.validate(scores))

    def _maps(self, student: Student, size: Size) -> FoldMaps:
        """The maps on unstandardised columns. Synthetic rows follow each sample, as its distorted
        copies do."""
        width = student.weights.shape[1]
        matrices = student.matrices * self.scales.mT[:, :width]
        ramps = self.plan.ramps if size.has_ramps else choose_ramps(self.data, 0)
        maps: list[Map] = []
        for fold, matrix in enumerate(matrices):
            projection = Projection(matrix=matrix, shift=self.centres[fold, 0, :width] @ matrix)
            scaling = self.data.scalings[fold]
            maps.append(LinearMap(scaling=scaling, ramps=ramps[fold], projection=projection))
        chosen = FoldMaps(maps, self.data)
        z = self.transfer_for(size).x @ student.matrices
        places = self.transfer.places_by_label(self.data.folds, seeded(self.seed, "copies"))
        synthetic = torch.stack([own[rows] for own, rows in zip(z, places, strict=True)])
        return replace(
            chosen, synthetic=synthetic.where(places[..., None] >= 0, chosen.folds.x[:, :1])
        )


class Lesson:
    """The `Training` of one student, on the cross-entropy with its teacher's probabilities."""

    def __init__(self, distillation: Distillation, size: Size, steps: int) -> None:
        self.transfer = distillation.transfer_for(size)
        discriminants = distillation.discriminants_for(size)
        self.measure = distillation.validate
        self.steps = steps
        generator = seeded(distillation.seed, "student")
        self.student = Student(self.transfer, discriminants, size.features, size.build, generator)
        parameters = list(self.student.parameters())
        self.adam = OneCycle(parameters, steps, self.student.network.LEARNING_RATE)
        self.batches = shuffled(self.transfer.x.shape[1], BATCH_SIZE, distillation.seed, 0, steps)
        self.loss: Tensor | None = None

    def validate(self, done: int) -> Progress:
        scalars = self.measure(self.student)
        if self.loss is not None:
            scalars["student/loss"] = float(self.loss) / len(self.transfer.x)
        return Progress(done, self.steps, done == self.steps, scalars, stage="student")

    def advance(self, iterations: range) -> None:
        x = self.transfer.x
        for done, batch in zip(iterations, self.batches, strict=False):
            rows = distributed.shard(batch).to(x.device)
            targets = self.transfer.targets.index_select(1, rows).mT
            with torch.enable_grad():
                log_proba = self.student(x.index_select(1, rows)).log_softmax(1)
                self.loss = (log_proba * targets).sum() / -BATCH_SIZE
            self.adam.step(self.loss, done + 1)
