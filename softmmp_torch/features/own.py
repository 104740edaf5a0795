"""Encoders round the user's own code: a transformer, or a frozen `nn.Module`.

A model file only names that code's class. The user hands the object to `load` again.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.utils import get_tags
from torch import Tensor

from softmmp_torch.checks import MAX_COLUMNS, MAX_VALUES, check_limit, first_line
from softmmp_torch.features.cache import weights_digest
from softmmp_torch.features.encoder import Encoder, as_numpy, as_tensor
from softmmp_torch.features.images.gradient import are_images
from softmmp_torch.features.images.levels import has_levels, in_eight_bits
from softmmp_torch.features.images.pretrained import as_picture, run_backbone
from softmmp_torch.features.tables.encoder import TableEncoder
from softmmp_torch.nn.tiling import slices
from softmmp_torch.own_code import deep_copy

BATCH_SIZE = 64


class WrappedTransformer(Encoder):
    """A user's own transformer.

    Args:
        transformer: Anything with `transform`. It is fitted once, without the labels.
        columns: For a table whose cells are a file's text: it decides which columns are numbers,
            and which are left out.
    """

    KIND = "own"

    width_ = 0

    def __init__(self, transformer: Any, columns: TableEncoder | None = None) -> None:
        self.transformer = transformer
        self.columns = columns

    def fit(self, X: Any, y: Any = None) -> Self:
        super().fit(X)
        self.transformer = deep_copy(self.transformer)
        if self.columns is not None:
            self.columns = copy.copy(self.columns).detect(X)
            self.layout_ = self.columns.layout_
        if hasattr(self.transformer, "fit"):
            given = self._as_given(X)
            with self._blaming():
                self.transformer.fit(_copy_of(given))
        return self

    def expand(
        self, X: Any, copies: int, generator: torch.Generator, device: torch.device
    ) -> Tensor:
        return self._checked(self._made_of(X, copies, generator, device), device)

    def encode_slices(self, X: Any, step: int, device: torch.device) -> Iterator[Tensor]:
        made = self._made_of(X, 0, torch.Generator(), device)
        if not sparse.issparse(made):
            return iter(self._checked(made, device)[0].split(step))
        matrix = made.tocsr()
        parts = (as_tensor(matrix[rows]) for rows in slices(matrix.shape[0], step))
        return (self._checked(part[None], device)[0] for part in parts)

    def _made_of(
        self, X: Any, copies: int, generator: torch.Generator, device: torch.device
    ) -> Any:
        """Run the user's code. A sparse matrix stays one, and all else becomes a tensor."""
        given = self._as_given(X)
        with self._blaming():
            made = self._features(given, copies, generator, device)
            return made if sparse.issparse(made) else as_tensor(made)

    def _checked(self, features: Any, device: torch.device) -> Tensor:
        """Return what the user's code made as `[augmentations, samples, features]`."""
        if sparse.issparse(features):
            features = as_tensor(densified(features, f"the features of {self.name}"))[None]
        if features.ndim != 3 or features.isinf().any():
            raise ValueError(
                f"{self.name} must give finite features in the shape [samples, features]."
            )
        self.width_ = features.shape[2]
        return features.to(device)

    def _features(
        self, X: Any, copies: int, generator: torch.Generator, device: torch.device
    ) -> Any:
        if writes_expand(self.transformer):
            return self.transformer.expand(_copy_of(X), copies, generator, device)
        features = self.transformer.transform(_copy_of(X))
        return features if sparse.issparse(features) else as_tensor(features)[None]

    def _as_given(self, X: Any) -> Any:
        """`X` as the transformer gets it."""
        if self.columns is not None:
            return self.columns.typed(X)
        X = self._aligned(X)
        if self.layout_ and self.layout_.names and isinstance(X, pd.DataFrame):
            return X.set_axis(self.layout_.names, axis=1)
        if are_images(X) and _takes_only_rows(self.transformer):
            rows = [np.ravel(as_numpy(image)) for image in X]
            if len(set(map(len, rows))) > 1:
                raise ValueError(f"{self.name} takes rows of pixels, so the images need one size.")
            return np.stack(rows)
        return X

    @contextmanager
    def _blaming(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError, RuntimeError) as error:
            raise ValueError(f"{self.name} failed on this data: {first_line(error)}") from error

    def row_keys(self, X: Any) -> np.ndarray:
        return super().row_keys(X) if self.columns is None else self.columns.row_keys(X)

    def in_date_order(self, X: Any) -> bool:
        return self.columns is not None and self.columns.in_date_order(X)

    @property
    def in_colour(self) -> bool:
        return getattr(self.transformer, "in_colour", False)

    @property
    def shared_units(self) -> bool:
        return getattr(self.transformer, "shared_units", False)

    @property
    def name(self) -> str:
        return type(self.transformer).__qualname__

    @property
    def is_users_own(self) -> bool:
        return True

    @property
    def users_code(self) -> Any:
        return self.transformer

    def to_plain(self) -> dict[str, Any]:
        columns = None if self.columns is None else self.columns.to_plain()
        return super().to_plain() | {"width": self.width_, "table": columns}

    def restore(self, plain: dict[str, Any], own: Any = None) -> Self:
        self.width_ = plain.get("width", 0)
        super().restore(plain)
        if table := plain.get("table"):
            self.columns = TableEncoder(**table["parameters"]).restore(table)
        return self

    def sources(self) -> list[str] | None:
        """The columns of a `TableEncoder` whose `transform` was replaced, if it gives as many
        features."""
        sources = self.transformer.sources() if isinstance(self.transformer, Encoder) else None
        return sources if sources and len(sources) == self.width_ else None


class FrozenModule(WrappedTransformer):
    """An `nn.Module` that gets tensors, or a table's rows, as they are and a batch at a time.

    Later pictures become tensors as by torchvision's `ToTensor`, if the training tensors were such.
    """

    KIND = "module"

    shape_: list[int]
    were_pictures_: bool

    def fit(self, X: Any, y: Any = None) -> Self:
        super().fit(X)
        self.transformer.eval()
        self.shape_ = list(np.shape(X[0])) if are_images(X) else []
        self.were_pictures_ = len(self.shape_) == 3 and all(map(_is_from_to_tensor, X))
        return self

    def _features(
        self, X: Any, copies: int, generator: torch.Generator, device: torch.device
    ) -> Any:
        module = self.transformer.to(device)
        if isinstance(X, pd.DataFrame):
            X = X.to_numpy(np.float32)
        embeddings = []
        with torch.no_grad():
            for rows in slices(len(X), BATCH_SIZE):
                batch = torch.stack([self._as_tensor(sample) for sample in X[rows]])
                embeddings.append(run_backbone(module, batch.to(device)))
        return torch.cat(embeddings)[None]

    def _as_tensor(self, sample: Any) -> Tensor:
        if isinstance(sample, Tensor):
            return sample.float() if sample.is_floating_point() else sample
        array = np.array(sample, np.float32)
        if not self.shape_ or list(array.shape) == self.shape_:
            return torch.from_numpy(array)
        if not self.were_pictures_:
            raise ValueError(
                f"It was trained on tensors of the shape {self.shape_}, "
                "so give it a Dataset with the same transform."
            )
        if has_levels(sample):
            rgb = np.array(as_picture(in_eight_bits(sample)), np.float32)
            array = rgb[..., : self.shape_[0]] / np.float32(255)
        channels_first = torch.from_numpy(np.atleast_3d(array)).permute(2, 0, 1)
        if list(channels_first.shape) != self.shape_:
            raise ValueError(
                f"It was trained on the shape {self.shape_}, but an image has "
                f"{list(channels_first.shape)}."
            )
        return channels_first / 255 if channels_first.max() > 1 else channels_first

    @property
    def in_colour(self) -> bool:
        return self.shape_[:1] == [3]

    @property
    def shared_units(self) -> bool:
        return True

    def to_plain(self) -> dict[str, Any]:
        digest = weights_digest(self.transformer)
        inputs = {"shape": self.shape_, "were_pictures": self.were_pictures_}
        return super().to_plain() | inputs | {"digest": digest}

    def restore(self, plain: dict[str, Any], own: Any = None) -> Self:
        if weights_digest(self.transformer) != plain["digest"]:
            raise ValueError(f"This {self.name} has other weights than the model was trained on.")
        self.transformer = deep_copy(self.transformer).eval()
        self.shape_ = plain["shape"]
        self.were_pictures_ = plain["were_pictures"]
        return super().restore(plain)


def densified(matrix: Any, name: str) -> np.ndarray:
    """Make a sparse matrix dense, unless it is past the limits on size."""
    rows, columns = matrix.shape
    check_limit(f"columns in {name}", columns, MAX_COLUMNS)
    check_limit(f"values, zeros included, in {name}", rows * columns, MAX_VALUES)
    return matrix.toarray()


def writes_expand(transformer: Any) -> bool:
    """A subclass may have replaced `expand` or `transform`. The one that it wrote last counts."""
    authors = (
        vars(c) for c in type(transformer).__mro__ if vars(c).keys() & {"expand", "transform"}
    )
    return "expand" in next(authors, {})


def _copy_of(X: Any) -> Any:
    """A copy for a transformer, which may work in place."""
    return X.detach().clone() if isinstance(X, Tensor) else copy.deepcopy(X)


def _takes_only_rows(transformer: Any) -> bool:
    """Whether it is one of scikit-learn's that refuse more than two axes, or begins with such."""
    if isinstance(transformer, Pipeline):
        return _takes_only_rows(transformer[0])
    if isinstance(transformer, FeatureUnion):
        return all(_takes_only_rows(part) for _, part in transformer.transformer_list)
    home = getattr(getattr(transformer, "transform", None), "__module__", "")
    if not home.startswith("sklearn."):
        return False
    tags = get_tags(transformer)
    return not (tags.no_validation or tags.input_tags.three_d_array)


def _is_from_to_tensor(image: Tensor) -> bool:
    """Whether all its values are bytes over 255."""
    levels = 255 * image.float()
    return bool((levels - levels.round().clamp(0, 255)).abs().max() < 1e-3)
