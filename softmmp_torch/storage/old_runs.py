"""How earlier releases read, split and encoded their data.

Their checkpoints lack some of what they decided, so that is decided again here, in their way.
"""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from numpy import ndarray
from pyarrow import parquet
from torch import Tensor

from softmmp_torch.checks import warn
from softmmp_torch.data.duplicates import find_twins, number_rows
from softmmp_torch.data.folds import hold_out
from softmmp_torch.data.inputs import Decided, Inputs, fit_encoder
from softmmp_torch.data.leaks import join_units
from softmmp_torch.data.relations import Relations
from softmmp_torch.data.series import find_series
from softmmp_torch.data.splits import Split, hold_out_for_testing, hold_out_small_units
from softmmp_torch.data.survey import comparable_rows
from softmmp_torch.devices import seeded
from softmmp_torch.features.encoder import Encoder
from softmmp_torch.features.images.gradient import GradientFeatures
from softmmp_torch.features.images.pretrained import PretrainedFeatures
from softmmp_torch.features.sparse import SparseFeatures, select, to_sparse
from softmmp_torch.features.tables.encoder import TableEncoder
from softmmp_torch.maps.base import FoldMaps, Map
from softmmp_torch.maps.evidence import EvidenceMap
from softmmp_torch.maps.feature_weights import fit_ensemble
from softmmp_torch.maps.linear import LinearMap, choose_ramps
from softmmp_torch.nn.tiling import BLOCK_ROWS
from softmmp_torch.readers.images import SUFFIXES, is_litter
from softmmp_torch.readers.labels import typed
from softmmp_torch.readers.reading import join, read_blocks
from softmmp_torch.readers.samples import Query, Samples
from softmmp_torch.readers.shards import Shards
from softmmp_torch.readers.typed import is_parquet
from softmmp_torch.states import Tensors
from softmmp_torch.storage.old_columns import (
    kind_in_version_2,
    kind_in_version_3,
    kind_in_version_4,
    number_in_version_2,
    typed_cells_as_text,
)
from softmmp_torch.storage.old_encoders import SquareCropFeatures
from softmmp_torch.storage.reading import Reader

TRAIN_ERROR = 2
"""The column of the training error in the rounds' history."""
ERROR_TOLERANCE = 0.02
TABLES_OF_VERSION_3 = tuple(
    f"{a}{b}" for a in (".parquet", ".csv", ".tsv") for b in ("", ".gz", ".bz2")
)
IMAGES_OF_VERSION_1 = (
    ".png",
    ".jpg",
    ".jpeg",
    ".bmp",
    ".tif",
    ".tiff",
    ".gif",
    ".webp",
    ".pgm",
    ".pbm",
)


class ShardsOfVersion3(Shards):
    @property
    def width(self) -> int:
        return self.heads[self.files[0]].width


class Version5(Reader):
    """Version 5 recorded all but the rows' relations, and took no row for an interpolated one."""

    def split(
        self, samples: Samples, labels: ndarray, columns: TableEncoder | None, fraction: float
    ) -> Split:
        """Draw a run's test split again."""
        if columns is not None:
            with warnings.catch_warnings(action="ignore"):
                self.detect_columns(columns, samples.x)
        duplicates = _find_duplicates(comparable_rows(samples, columns))
        left_out = self.choose_test(labels, duplicates, samples.groups, fraction)
        return Split(left_out, np.zeros_like(left_out))

    def complete(
        self, decided: Decided, inputs: Inputs, unfitted: Encoder, fraction: float | None
    ) -> Decided:
        """Add what the checkpoint lacks. With a `fraction`, it had come as far as its folds."""
        encoder = decided.encoder or self.fit_encoder(unfitted, inputs)
        held_out_by = decided.held_out_by
        if held_out_by is None and fraction is not None:
            held_out_by = _folds_of_version_1(inputs.labels, fraction, decided.seed)
        relations = decided.relations or self.find_relations(encoder, inputs)
        return replace(decided, encoder=encoder, relations=relations, held_out_by=held_out_by)

    def find_relations(self, encoder: Encoder, inputs: Inputs) -> Relations:
        blocks = encoder.encode_slices(inputs.X, BLOCK_ROWS, torch.device("cpu"))
        x = SparseFeatures.of(list(map(to_sparse, blocks)), torch.device("cpu"), np.arange(0))
        x = select(x, torch.from_numpy(inputs.rows))
        series = None
        if inputs.groups is None:
            series = find_series(x, inputs.labels, encoder.in_date_order(inputs.X), encoder.roles())
        twins = find_twins(x.fingerprints(), inputs.labels)
        return Relations(twins, np.zeros(len(x), bool), series)

    def detect_columns(self, encoder: TableEncoder, X: Any) -> TableEncoder:
        return encoder.detect(X)

    def fit_encoder(self, encoder: Encoder, inputs: Inputs) -> Encoder:
        return fit_encoder(encoder, inputs)

    def choose_test(
        self, labels: ndarray, duplicates: ndarray, groups: Any, fraction: float
    ) -> ndarray:
        return hold_out_small_units(labels, duplicates, groups, fraction)


class Version4(Version5):
    """Version 4 named every category, and took n-grams of any digits.

    It knew no series, trained on test rows, and told 17 from 17.0 but in the labels of several
    files.
    """

    choose_kind = staticmethod(kind_in_version_4)

    def detect_columns(self, encoder: TableEncoder, X: Any) -> TableEncoder:
        return encoder.detect(X, None, self.choose_kind)

    def fit_encoder(self, encoder: Encoder, inputs: Inputs) -> Encoder:
        if isinstance(encoder, TableEncoder) and type(encoder).fit is TableEncoder.fit:
            return self.detect_columns(encoder, inputs.X).learn(inputs.X)
        return super().fit_encoder(encoder, inputs)

    def find_relations(self, encoder: Encoder, inputs: Inputs) -> Relations:
        warn(
            "This fit began under an earlier release, so its model may name rare values and hold "
            "means of a few rows. Train it again before you share it."
        )
        return replace(super().find_relations(encoder, inputs), series=None)

    def respell(self, samples: Samples, n_files: int) -> Samples:
        spelled = self.spelled_alike(samples, n_files)
        return replace(spelled, y=typed(np.asarray(spelled.y)))

    def spelled_alike(self, samples: Samples, n_files: int) -> Samples:
        labels = pd.Series(samples.y)
        if n_files > 1 and labels.str.fullmatch(r"-?\d+").any():
            labels = labels.str.replace(r"^(-?\d+)\.0$", r"\1", regex=True)
        groups = (
            None if samples.groups is None else np.char.add("group ", samples.groups.astype(str))
        )
        return replace(samples, y=labels.to_numpy(str), groups=groups)


class Version3(Version4):
    """Version 3 knew fewer kinds of file, no partitions and no structs. It read typed cells as
    text."""

    choose_kind = staticmethod(kind_in_version_3)

    def detect_columns(self, encoder: TableEncoder, X: Any) -> TableEncoder:
        table = X.apply(typed_cells_as_text) if isinstance(X, pd.DataFrame) else X
        return super().detect_columns(encoder, table)

    def shards(self, paths: list[Path], query: Query) -> Shards | None:
        (path,) = paths
        found = [
            file
            for file in (sorted(path.glob("**/*")) if path.is_dir() else [path])
            if file.is_file()
            and not any(is_litter(part) or part[0] == "_" for part in file.relative_to(path).parts)
        ]
        files = [file for file in found if file.name.lower().endswith(TABLES_OF_VERSION_3)]
        if not files or any(file.suffix.lower() in SUFFIXES for file in found):
            return None
        whole = self.taken_whole(parquet.read_schema(files[0])) if is_parquet(files[0]) else []
        # A column that is kept is taken as it is.
        return ShardsOfVersion3(files, replace(query, keep=whole))

    def taken_whole(self, schema: pa.Schema) -> list[str]:
        """The columns to ask for by name, which the reader would otherwise flatten or leave out."""
        return [field.name for field in schema if pa.types.is_struct(field.type)]


class Version2(Version3):
    """Version 2 cropped every photograph square, and let one group be most of the test samples."""

    choose_kind = staticmethod(kind_in_version_2)

    def fit_encoder(self, encoder: Encoder, inputs: Inputs) -> Encoder:
        if isinstance(encoder, PretrainedFeatures):
            encoder = SquareCropFeatures(**encoder.get_params(deep=False))
        return super().fit_encoder(encoder, inputs)

    def choose_test(
        self, labels: ndarray, duplicates: ndarray, groups: Any, fraction: float
    ) -> ndarray:
        return hold_out_for_testing(labels, join_units(duplicates, groups), fraction)


class Version1(Version2):
    """Version 1 left labels as text, kept a named index, and knew no duplicates or totals."""

    choose_kind = staticmethod(lambda column, wanted: number_in_version_2(column))

    def fit_encoder(self, encoder: Encoder, inputs: Inputs) -> Encoder:
        if isinstance(encoder, GradientFeatures):
            encoder.set_params(clean_paper=False)
        return super().fit_encoder(encoder, inputs)

    def choose_test(
        self, labels: ndarray, duplicates: ndarray, groups: Any, fraction: float
    ) -> ndarray:
        return hold_out_for_testing(labels, np.arange(len(labels)), fraction)

    def respell(self, samples: Samples, n_files: int) -> Samples:
        return self.spelled_alike(samples, n_files)

    def taken_whole(self, schema: pa.Schema) -> list[str]:
        return [name for name in schema.names if not name.startswith("__")]

    def read(self, paths: list[Path], query: Query, shards: Shards | None) -> Samples:
        (path,) = paths
        if not path.is_dir():
            return join(list(read_blocks(path, shards.query if shards else query)))
        samples = super().read(paths, query, None)
        is_known = [name.lower().endswith(IMAGES_OF_VERSION_1) for name in samples.x.paths]
        return samples[np.flatnonzero(is_known)]


def release(version: int) -> Version5:
    """Return the ways of the release that had this format version."""
    return (Version1, Version2, Version3, Version4, Version5)[version - 1]()


def _find_duplicates(rows: ndarray) -> ndarray:
    """Number equal rows alike, unless independent columns would repeat them about as often."""

    def collisions(numbers: ndarray) -> float:
        return float(np.square(np.bincount(numbers) / len(numbers)).sum())

    numbers = number_rows(rows)
    if 4 * numbers.max() < len(rows):
        columns = (pd.factorize(cells, use_na_sentinel=False)[0] for cells in rows.T)
        if 10 * np.prod(list(map(collisions, columns))) > collisions(numbers):
            return np.arange(len(rows))
    return numbers


def upgrade_maps(saved: FoldMaps, is_of_student: bool) -> FoldMaps:
    """A checkpoint's maps as today's. Those of this version come back as they are."""
    return _as_student(saved) if is_of_student else _without_rows(saved)


def _without_rows(saved: FoldMaps) -> FoldMaps:
    """Kernel maps with training rows for landmarks get new ensembles. Their evidence has the same
    scale, so the projections and the networks go on from where they were."""
    if not isinstance(first := saved.maps[0], EvidenceMap) or first.ensemble.landmarks.ndim == 3:
        return saved
    fitted = [fit_ensemble(saved.data, fold) for fold in range(len(saved.maps))]
    pairs = zip(saved.maps, fitted, strict=True)
    maps = [each.replace(warp=new.warp, ensemble=new.ensemble) for each, new in pairs]
    return replace(saved, maps=maps, cross_fitted=torch.stack([new.evidence for new in fitted]))


def _folds_of_version_1(labels: ndarray, fraction: float, seed: int) -> Tensor:
    """Draw the folds again as version 1 did, since its checkpoints did not keep them."""
    count = min(int(1 / fraction), int(-(-2000 // (fraction * len(labels))))) if fraction else 0
    return hold_out(torch.from_numpy(labels), fraction, count, seeded(seed, "folds"))


def _as_student(saved: FoldMaps) -> FoldMaps:
    """A student's maps as today's. Up to version 4 they were plain ones, without ramps."""
    if isinstance(saved.maps[0], LinearMap):
        return saved
    ramps = choose_ramps(saved.data, 0)
    maps: list[Map] = [
        LinearMap(**dict(plain.named_children()), ramps=own)
        for plain, own in zip(saved.maps, ramps, strict=True)
    ]
    return replace(saved, maps=maps)


def check_training_error(saved: Tensors, validated: Tensors, message: str) -> None:
    """The first versions kept no fingerprint of the features, but a repeated validation step must
    find the same training error."""
    if saved and saved["iteration"] == validated["iteration"]:
        then = saved["history"][-1, TRAIN_ERROR]
        now = validated["history"][-1, TRAIN_ERROR]
        if abs(then - now) > ERROR_TOLERANCE:
            raise ValueError(message)
