"""The stages of an end-to-end fit: prepare the inputs, train, embed, and calibrate.

One network is trained, without the samples that one fold holds out. Its embeddings then take the
place of the features, so the usual last stage calibrates it on samples that it never saw.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from softmmp_torch import distributed
from softmmp_torch.custom.encoder import TrainedModule
from softmmp_torch.custom.family import EndToEnd
from softmmp_torch.custom.inputs import GivenTensors, Pictures
from softmmp_torch.custom.trainer import FOLD
from softmmp_torch.data.folds import Folds
from softmmp_torch.data.inputs import Inputs
from softmmp_torch.data.streaming import Stream
from softmmp_torch.decisions.drift import fit_drift_reference
from softmmp_torch.features.encoder import Encoder, Role
from softmmp_torch.features.images.gradient import are_images
from softmmp_torch.fit.calibrate import Fitted, calibrate
from softmmp_torch.fit.pipeline import Pipeline
from softmmp_torch.fit.prepare import Prepared
from softmmp_torch.fit.select import Selected
from softmmp_torch.fit.train import Trained, run_rounds
from softmmp_torch.maps.base import FoldMaps, Map
from softmmp_torch.maps.identity import IdentityMap
from softmmp_torch.states import group


@dataclass(frozen=True)
class EndToEndPipeline(Pipeline):
    """One fit of a module and its head."""

    family: EndToEnd

    def run(self, inputs: Inputs, stream: Stream | None = None) -> Fitted:
        if distributed.world_size() > 1:
            raise ValueError("model=custom trains in one process. Start it without torchrun.")
        prepared = _with_one_held_out_fold(self._prepare(inputs, stream))
        prepared = _with_valid_indices(prepared)
        self.checkpoint.check_features(prepared.data)
        encoder = _encoder_for(prepared, self.family.module)
        folds = _with_module_inputs(prepared, encoder)

        trainer = self.family.trainer(folds, {}, prepared.seed)
        resume = self.checkpoint.restore_rounds if self.checkpoint.rounds else None
        recording = self.checkpoint.recording(self.callback)
        rounds, n_iter = run_rounds(prepared, trainer, folds, self.schedule, recording, resume)

        encoder.transformer = trainer.module.body.eval()
        encoder.transformer.load_state_dict(group(rounds.kept.model, "body"))
        network = self.family.load_network(*trainer.network(rounds.kept.model, FOLD))
        network.to(folds.x.device)  # A checkpoint's kept iterate is on the CPU.
        embedded = _embedded(prepared, encoder)
        encoder.transformer.cpu()
        maps: list[Map] = [IdentityMap(scaling=embedded.data.scalings[FOLD])] * folds.n_folds
        selected = Selected(FoldMaps(maps, embedded.data), start={})
        iterations = n_iter, int(rounds.kept.iteration)
        trained = Trained(selected, [network] * folds.n_folds, *rounds.records(), *iterations)
        return _with_drift_of_held_out(calibrate(embedded, trained))

    def _unfitted_encoder(self, inputs: Inputs) -> Encoder:
        X = inputs.X
        if isinstance(X, Tensor) or (are_images(X) and isinstance(X[0], Tensor)):
            return GivenTensors()
        return Pictures() if are_images(X) else super()._unfitted_encoder(inputs)


def _with_one_held_out_fold(prepared: Prepared) -> Prepared:
    """Train on the samples of the further folds, as each would cost a whole network."""
    folds = prepared.data.folds
    if folds.n_folds <= FOLD:
        raise ValueError("The samples are too few to hold some out, which calibration needs.")
    held_out_by = folds.held_out_by.where(folds.held_out_by == FOLD, -1)
    data = replace(prepared.data, folds=replace(folds, held_out_by=held_out_by), _results={})
    return replace(prepared, data=data)


def _with_valid_indices(prepared: Prepared) -> Prepared:
    """Keep the noise that hides a lone subject from pushing an index out of the data's range."""
    if not getattr(prepared.encoder, "are_indices_", False):
        return prepared
    examples = prepared.examples
    features = examples.features.clamp(*examples.as_fresh.aminmax())
    data = replace(prepared.data, features=features)
    return replace(prepared, examples=replace(examples, features=features), data=data)


def _encoder_for(prepared: Prepared, module: torch.nn.Module) -> TrainedModule:
    """Decide how the module gets its inputs. A table's columns are standardised."""
    encoder = TrainedModule(module)
    encoder.inputs_ = prepared.encoder
    if not isinstance(prepared.encoder, GivenTensors | Pictures):
        data = prepared.data
        encoder.scaling_ = data.scalings[FOLD]
        encoder.scales_ = data.standardising_scales(data.training_set(FOLD)[0])
    return encoder


def _with_module_inputs(prepared: Prepared, encoder: TrainedModule) -> Folds:
    """Return the folds with the module's inputs, in which a target encoding is cross-fitted."""
    data = prepared.data
    if encoder.scaling_ is None:
        x = encoder.as_batch(data.features[0])
    else:
        x = torch.cat([data.scaled(FOLD, rows, 1)[0] for rows in data.blocks()]) * encoder.scales_
    if not x.isfinite().all():
        raise ValueError("Some of the module's inputs are not finite numbers.")
    return data.folds.with_features(x.expand(data.folds.n_folds, 1, *x.shape))


def _embedded(prepared: Prepared, encoder: TrainedModule) -> Prepared:
    """Put the trained module's embeddings in the place of the features."""

    def embeddings_of(features: Any) -> Tensor:
        return torch.cat([encoder.embeddings(features[rows]) for rows in prepared.data.blocks()])

    examples = prepared.examples
    features = embeddings_of(examples.features[0])[None]
    if not features.isfinite().all():
        raise ValueError("The module gives embeddings that are not finite, even before training.")
    fresh = None if examples.fresh_features is None else embeddings_of(examples.fresh_features)
    roles = examples.roles.new_full(features.shape[2:], Role.EMBEDDING)
    examples = replace(examples, features=features, fresh_features=fresh, roles=roles, sources=None)
    data = replace(prepared.data, features=features, roles=roles, shared_units=True, _results={})
    return replace(prepared, encoder=encoder, examples=examples, data=data)


def _with_drift_of_held_out(fitted: Fitted) -> Fitted:
    """Measure drift from the held-out samples. Those that were trained on lie tighter than any
    fresh batch, which would then seem to have drifted."""
    examples = fitted.prepared.examples
    is_held_out = fitted.prepared.data.folds.held_out_by == FOLD
    unseen = replace(examples, weights=examples.weights * is_held_out)
    return replace(fitted, drift_reference=fit_drift_reference(unseen, fitted.chain.for_drift))
