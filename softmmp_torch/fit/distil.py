"""The stage of a fit with `max_parameters`: the trained model teaches a small one."""

from softmmp_torch.distillation.sizes import StudentPlan
from softmmp_torch.distillation.teaching import Distillation
from softmmp_torch.distillation.transfer import make_transfer_set
from softmmp_torch.fit.prepare import Prepared
from softmmp_torch.fit.select import Selected
from softmmp_torch.fit.train import Trained
from softmmp_torch.progress import Callback


def distil(
    prepared: Prepared, teacher: Trained, plan: StudentPlan, callback: Callback | None = None
) -> Selected:
    """Teach a student, which then is the start of a second training."""
    maps = teacher.selected.maps
    seed = prepared.seed
    teaching = prepared.settings.teaching
    transfer = make_transfer_set(
        prepared.examples, maps, teacher.networks, prepared.decision, teaching.min_rows, seed
    )
    distillation = Distillation(maps.data, transfer, plan, teaching, seed)
    return Selected(*distillation.run(prepared.settings.rule, callback))
