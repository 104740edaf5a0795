"""Maps to class probabilities: small networks' alone, or their mean with the kernel's evidence.

The model's map averages all folds' networks. The head trains on out-of-fold probabilities, as in
stacking (Wolpert, 1992), or it would trust them too much. On large data, a sample that no fold
holds out has those of a network that trained on it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from softmmp_torch.devices import make_generator
from softmmp_torch.features.sparse import SparseFeatures
from softmmp_torch.maps.base import FoldMaps, Map, MapData
from softmmp_torch.maps.feature_weights import fit_ensemble, kernel_is_affordable
from softmmp_torch.maps.kernel_ridge import KernelRidgeEnsemble, Warp, evidence_of
from softmmp_torch.maps.network_training import train_networks
from softmmp_torch.maps.pca import Projection, normalised
from softmmp_torch.maps.perceptron import Perceptron
from softmmp_torch.nn.tiling import in_tiles


class NetworkMap(Map):
    """A map to the mean probabilities of a few small networks."""

    NAME = "network"
    GIVES_PROBABILITIES = TAKES_SPARSE = True

    perceptrons: Perceptron
    """Each tensor has a leading axis of networks."""
    projection: Projection

    @classmethod
    def suits(cls, data: MapData) -> bool:
        """Try the networks alone where the kernel would see only some of the rows, or none."""
        has_further_rows = len(data.folds.labels) > data.kernel_samples or bool(data.stream)
        return has_further_rows or not kernel_is_affordable(data)

    @classmethod
    def fit(cls, data: MapData) -> FoldMaps:
        networks = data.cached(train_networks)
        maps: list[Map] = []
        cross_fitted = []
        for fold, scaling in enumerate(data.scalings):
            scores = cls._training_scores(data, fold)
            rows = data.some_rows(fold)
            projection = normalised(_axes(data), scores[0, rows].float(), data.folds.labels[rows])
            cross_fitted.append(torch.stack([projection(copy.float()) for copy in scores]))
            own = networks.members(slice(fold, fold + 1)) if fold else networks
            parts = {"scaling": scaling, "perceptrons": own, "projection": projection}
            maps.append(cls(**parts | cls._further_parts(data, fold)))
        return FoldMaps(maps, data, torch.stack(cross_fitted))

    @classmethod
    def _training_scores(cls, data: MapData, fold: int) -> Tensor:
        """`[augmentations, samples, classes]`: `scores`, had the map not trained on each sample."""
        return _as_directions(_training_probabilities(data, fold))

    @classmethod
    def _further_parts(cls, data: MapData, fold: int) -> dict[str, Any]:
        return {}

    def scores(self, scaled: Any) -> Tensor:
        """`[samples, classes]`: what the projection takes."""
        return _as_directions(mean_probabilities(self.perceptrons, scaled))

    def transform(self, scaled: Any) -> Tensor:
        return self.projection(self.scores(scaled))

    def training_features(self, data: MapData, fold: int, cross_fitted: Tensor | None) -> Tensor:
        assert cross_fitted is not None
        return cross_fitted


class CombinedMap(NetworkMap):
    """A map to the mean of the networks' probabilities and the kernel's evidence.

    The two err on different samples, so their mean beats a choice between them.
    """

    NAME = "combined"
    TAKES_SPARSE = False

    warp: Warp
    ensemble: KernelRidgeEnsemble

    @classmethod
    def suits(cls, data: MapData) -> bool:
        return kernel_is_affordable(data)

    @classmethod
    def _training_scores(cls, data: MapData, fold: int) -> Tensor:
        evidence = data.cached(fit_ensemble, fold).evidence
        return (_training_probabilities(data, fold) + evidence) / 2

    @classmethod
    def _further_parts(cls, data: MapData, fold: int) -> dict[str, Any]:
        fitted = data.cached(fit_ensemble, fold)
        return {"warp": fitted.warp, "ensemble": fitted.ensemble}

    def scores(self, scaled: Any) -> Tensor:
        evidence = evidence_of(scaled, self.warp, self.ensemble)
        return (mean_probabilities(self.perceptrons, scaled) + evidence) / 2


def mean_probabilities(networks: Perceptron, scaled: Any) -> Tensor:
    """`[samples, classes]`: the mean over the networks, of rows that may be `SparseFeatures`."""
    count, inputs, width = networks.first.shape
    if isinstance(scaled, SparseFeatures):
        logits = torch.stack([networks.members(each)(scaled) for each in range(count)])
        return logits.softmax(2).mean(0)

    def of_tile(rows: Tensor) -> Tensor:
        return networks(rows.expand(count, -1, -1)).softmax(2).mean(0)

    return in_tiles(of_tile, scaled, 4 * count * (inputs + width))


def _as_directions(probabilities: Tensor) -> Tensor:
    """Scale to unit length, or every doubtful sample would lie nearest the weakest class's mean."""
    return functional.normalize(probabilities, dim=-1)


def _training_probabilities(data: MapData, fold: int) -> Tensor:
    """`[augmentations, samples, classes]`: out of fold, but for the classes that are too small."""
    probabilities = data.cached(_out_of_fold_probabilities)
    if not len(rows := data.rows_of_small_classes):
        return probabilities
    return probabilities.index_copy(1, rows, _probabilities(data, fold, rows))


def _out_of_fold_probabilities(data: MapData) -> Tensor:
    """`[augmentations, samples, classes]`, by the network that held a sample out, or fold 0's."""
    copies, samples, _ = data.features.shape
    probabilities = data.folds.sample_weights.new_empty(copies, samples, data.folds.n_classes)
    for fold, rows in enumerate(data.folds.rows_of):
        if len(rows):
            probabilities[:, rows] = _probabilities(data, fold, rows)
    return probabilities


def _probabilities(data: MapData, fold: int, rows: Tensor) -> Tensor:
    """`[augmentations, rows, classes]`, by one fold's network."""
    network = data.cached(train_networks).members(slice(fold, fold + 1))
    copies = len(data.features)
    blocks = []
    for block in rows.split(data.block_size):
        if copies == 1:
            scaled = data.scaled_rows(fold, block)
        else:
            scaled = data.scaled(fold, block, copies).flatten(0, 1)
        blocks.append(mean_probabilities(network, scaled).unflatten(0, (copies, -1)))
    return torch.cat(blocks, dim=1)


def _axes(data: MapData) -> Tensor:
    """Give each class an axis; or if they are too many, a random direction."""
    classes = data.folds.n_classes
    axes = torch.eye(classes)
    if classes > data.n_class_features:
        random = torch.randn(classes, data.n_class_features, generator=make_generator(0))
        axes = functional.normalize(random, dim=1)
    return axes.to(data.features.device)
