"""The order of a fit's stages, and resuming. No stage knows of the checkpoint.

prepare -> select -> train -> calibrate
                       +-> distil -> train -> calibrate     (with max_parameters)
"""

from dataclasses import dataclass, replace

from softmmp_torch.data.inputs import Decided, Inputs, fit_encoder
from softmmp_torch.data.streaming import Stream
from softmmp_torch.distillation.sizes import plan_student
from softmmp_torch.features import choose_encoder
from softmmp_torch.features.encoder import Encoder
from softmmp_torch.fit.calibrate import Fitted, calibrate
from softmmp_torch.fit.distil import distil
from softmmp_torch.fit.family import Family
from softmmp_torch.fit.prepare import Prepared, Settings, prepare
from softmmp_torch.fit.select import Selected, select
from softmmp_torch.fit.train import Trained, train
from softmmp_torch.progress import Callback, Progress
from softmmp_torch.storage.checkpoint import Checkpoint
from softmmp_torch.training.rounds import Schedule


@dataclass(frozen=True)
class Pipeline:
    """One fit. A stage's result is read from the checkpoint if that has it, and else put there."""

    settings: Settings
    family: Family
    schedule: Schedule
    checkpoint: Checkpoint
    callback: Callback | None = None
    """Follows the training of the final head."""
    map_callback: Callback | None = None
    """Follows all the training before that."""

    def run(self, inputs: Inputs, stream: Stream | None = None) -> Fitted:
        """Take the inputs through every stage."""
        prepared = self._prepare(inputs, stream)
        plan = None
        if budget := self.settings.max_parameters:  # One that is too small is refused at once.
            plan = plan_student(self.family.student_sizes, prepared.data, prepared.decision, budget)

        selected = self._select(prepared)
        if plan and selected.distillation is None:
            teacher = self._train(prepared, selected, self._report_teacher)
            selected = distil(prepared, teacher, plan, self.checkpoint.recording(self.map_callback))
            self.checkpoint.forget_rounds()  # They were the teacher's.
        trained = self._train(prepared, selected, self.callback)
        return calibrate(prepared, trained, self.checkpoint.streamed.get("streamed"))

    def _unfitted_encoder(self, inputs: Inputs) -> Encoder:
        return choose_encoder(self.settings.features, inputs.X)

    def _prepare(self, inputs: Inputs, stream: Stream | None) -> Prepared:
        unfitted = self._unfitted_encoder(inputs)
        fraction = self.settings.validation_fraction
        decided = self.checkpoint.restore_decided(inputs, unfitted, fraction)
        encoder = decided.encoder or fit_encoder(unfitted, inputs)
        prepared = prepare(inputs, self.settings, replace(decided, encoder=encoder), stream)
        data = prepared.data
        relations = prepared.examples.relations
        self.checkpoint.record_decided(
            Decided(prepared.seed, prepared.encoder, relations, data.folds.held_out_by, data.secret)
        )
        return prepared

    def _select(self, prepared: Prepared) -> Selected:
        if saved := self.checkpoint.restore_setup(prepared.data):
            return Selected(*saved)
        callback = self.checkpoint.recording(self.map_callback)
        return select(prepared, self.family, callback, self.checkpoint.network_map)

    def _train(self, prepared: Prepared, selected: Selected, callback: Callback | None) -> Trained:
        checkpoint = self.checkpoint
        checkpoint.record_setup(selected.maps, selected.start, selected.distillation)
        resume = checkpoint.restore_rounds if checkpoint.rounds else None
        recording = checkpoint.recording(callback)
        return train(prepared, selected, self.family, self.schedule, recording, resume)

    def _report_teacher(self, progress: Progress) -> None:
        if self.map_callback:
            self.map_callback(replace(progress, stage="teacher"))
