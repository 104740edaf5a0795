"""The last stage: join fold 0 into the chain, and calibrate it on the other folds' predictions."""

from dataclasses import dataclass

from torch import Tensor

from softmmp_torch.data.seen_rows import SeenRows
from softmmp_torch.decisions.chain import Chain
from softmmp_torch.decisions.drift import DriftReference, fit_drift_reference
from softmmp_torch.decisions.held_out import HeldOut
from softmmp_torch.devices import seeded
from softmmp_torch.distillation.sizes import room_for_familiarity
from softmmp_torch.fit.prepare import Prepared
from softmmp_torch.fit.train import Trained
from softmmp_torch.states import count_numbers
from softmmp_torch.training.validation import assemble, calibrate_chain, record_held_out


@dataclass(frozen=True)
class Fitted:
    """The model, with all that its guarantees rest on."""

    prepared: Prepared
    trained: Trained
    chain: Chain
    held_out: HeldOut | None
    metric_history: list[float]
    drift_reference: DriftReference
    seen_rows: SeenRows


def calibrate(prepared: Prepared, trained: Trained, streamed: Tensor | None = None) -> Fitted:
    """Finish the model. `streamed` is the Bloom filter of any further rows that it trained on."""
    settings = prepared.settings
    examples = prepared.examples
    maps = trained.selected.maps
    room = None
    if settings.max_parameters:
        used = count_numbers(maps.maps[0], trained.networks[0], prepared.decision)
        room = room_for_familiarity(settings.max_parameters, used)
    roles = examples.roles if prepared.encoder.roles() else None
    generator = seeded(prepared.seed, "geometry")
    chain, unseen = assemble(examples, maps, trained.networks, roles, generator, room)

    held_out = None
    metric_history = []
    if unseen:
        chain.decision = prepared.decision
        metric_history = calibrate_chain(chain, unseen, settings.metric, prepared.seed)
        held_out = record_held_out(chain, unseen, fresh=False)
    elif settings.metric != "error" or settings.costs is not None:
        raise ValueError("No sample could be held out, and metric and costs need some.")
    drift_reference = fit_drift_reference(examples, chain.for_drift)
    seen_rows = SeenRows.of(examples.keys, examples.relations.twins.by_chance, streamed)
    return Fitted(prepared, trained, chain, held_out, metric_history, drift_reference, seen_rows)
