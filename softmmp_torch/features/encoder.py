"""The first link of a model's chain. An encoder knows the input's form, and makes features of
it."""

import enum
import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin
from torch import Tensor, nn

from softmmp_torch.checks import warn
from softmmp_torch.devices import resolve_device
from softmmp_torch.features.layout import Layout


class NeedsOwnCode(ValueError):
    """A model cannot be loaded without the user's own transformer or module."""


class Role(enum.IntEnum):
    """What an encoder tells the later links about one of its features."""

    VALUE = 0
    """A measure. Its missing values are imputed."""
    MARKED = 1
    """A measure whose missing values another feature marks, so the network has learned what they
    mean."""
    AUXILIARY = 2
    """The network sees it, but it can make no input unfamiliar: a missing mark, or a part of a
    date."""
    CODE = 3
    """A category's number, or -1. Each fold replaces it by what its own labels say of that
    category."""
    EMBEDDING = 4
    """A coordinate of an embedding. All features of this role share their units."""
    N_GRAM = 5
    """A dimension of a text's n-grams. Nearly all are zero, and scaling leaves them so."""
    NOVELTY = 6
    """The share of a text's n-grams that training did not have. Only familiarity sees it."""


@dataclass(frozen=True)
class Graph:
    module: nn.Module
    description: dict[str, Any]
    """How to feed it, for the file's metadata."""
    sample: Callable[[Tensor], tuple[Tensor, Tensor]]
    """From plausible features: inputs for the module, and the features that the encoder makes of
    those."""
    free_axes: dict[int, Any] = field(default_factory=dict)
    """The input's axes of any length besides the batch's, as `torch.export.Dim`s."""


class Encoder(TransformerMixin, BaseEstimator):
    """A scikit-learn transformer that answers with tensors, and can be saved as plain data.

    It never sees the labels. If it learns from single samples, as a vocabulary does, it has its own
    `encode_training`.
    """

    KIND: ClassVar[str]
    """The encoder's name in model files."""
    distorts: ClassVar[bool] = False
    """Whether `expand` makes copies."""

    layout_: Layout | None = None
    """The layout of the training table, if the input was one."""
    pickle_digest_: str | None = None
    """The digest of the file in which a run has saved `users_code`."""

    @property
    def in_colour(self) -> bool:
        """Whether image files should be read in colour for it."""
        return False

    @property
    def users_code(self) -> Any:
        """The object of the user's that `load` must be given again, or None."""
        return None

    @property
    def is_users_own(self) -> bool:
        """Whether its class is the user's, which a model file can only name."""
        return False

    @property
    def shared_units(self) -> bool:
        """Whether all the features are measured alike, so that their sizes may be compared."""
        return False

    def fit(self, X: Any, y: Any = None) -> Self:
        self.layout_ = Layout.of(X) if len(getattr(X, "shape", ())) == 2 else None
        return self

    def expand(
        self, X: Any, copies: int, generator: torch.Generator, device: torch.device
    ) -> Tensor:
        """`[augmentations, samples, features]`: of `X`, then of any distorted copies that it
        makes."""
        raise NotImplementedError

    def encode(self, X: Any, device: torch.device) -> Tensor:
        """The features `[samples, features]` of `X`, for a prediction."""
        return self.expand(X, 0, torch.Generator(), device)[0]

    def encode_training(
        self, X: Any, copies: int, generator: torch.Generator, device: torch.device
    ) -> Any:
        """What `expand` gives, or `SparseFeatures` in its place; and the features of each sample of
        `fit` had it been left out, or None if those are the same."""
        return self.expand(X, copies, generator, device), None

    def encode_slices(self, X: Any, step: int, device: torch.device) -> Iterator[Tensor]:
        """`encode`, for `step` samples at a time."""
        return iter(self.encode(X, device).split(step))

    def transform(self, X: Any) -> np.ndarray:
        device = resolve_device(getattr(self, "device", "cpu"))
        return self.expand(X, 0, torch.Generator(), device)[0].cpu().numpy()

    def values_needed(self, X: Any, copies: int) -> int:
        """The size of what `expand` would return, or 0 where that is not known beforehand."""
        return 0

    def sources(self) -> list[str] | None:
        """For each feature, the user's column that it comes from."""
        return None

    def roles(self) -> list[Role] | None:
        """A role for each feature, or None if they are all plain measures."""
        return None

    def remarks(self, X: Any) -> Counter[tuple[str, str]]:
        """Count the cells of `X` that the model cannot take in full, by a remark and a column."""
        return Counter()

    def row_keys(self, X: Any) -> np.ndarray:
        """`[samples]`: a hash of each sample, which is the same on any device and from any kind of
        file."""
        rows = as_numpy(self._aligned(X))
        if isinstance(rows, pd.DataFrame):
            return hash_rows(rows.to_numpy())
        return hash_rows((row.toarray() for row in rows.tocsr()) if sparse.issparse(rows) else rows)

    def in_date_order(self, X: Any) -> bool:
        """Whether the samples are in the order of a date."""
        return False

    def unknown_words(self, X: Any, columns: np.ndarray) -> list[list[str]]:
        """For each row, the words that training did not have, in the column that `columns` names
        for it."""
        return [[] for _ in columns]

    def graph(self) -> "Graph":
        """The encoder's work as a module with one float32 input, for export."""
        raise ValueError(
            "An encoder of your own cannot be exported. Apply it yourself, "
            "and train on its features."
        )

    def plain_parameters(self) -> dict[str, Any]:
        return {
            name: "auto" if name == "device" else v
            for name, v in self.get_params(deep=False).items()
        }

    def to_plain(self) -> dict[str, Any]:
        """All that the encoder knows, for JSON."""
        plain = {
            "kind": self.KIND,
            "parameters": {},
            "layout": self.layout_ and asdict(self.layout_),
            "pickle_digest": self.pickle_digest_,
        }
        return plain | (
            {"name": self.name} if self.is_users_own else {"parameters": self.plain_parameters()}
        )

    @property
    def name(self) -> str:
        return type(self).__qualname__

    def restore(self, plain: dict[str, Any], own: Any = None) -> Self:
        """Take up what `to_plain` gave. `own` is what the user handed to `load`."""
        self.layout_ = plain["layout"] and Layout(**plain["layout"])
        self.pickle_digest_ = plain.get("pickle_digest")
        return self

    def _aligned(self, X: Any) -> Any:
        return self.layout_.select(X) if self.layout_ and isinstance(X, pd.DataFrame) else X


def hash_rows(rows: Iterable[Any]) -> np.ndarray:
    """64 bits for each row. Numbers count as far as float32 holds them, and all else by its
    text."""
    is_matrix = isinstance(rows, np.ndarray) and rows.dtype.kind in "biuf"
    contents = _comparable(rows) if is_matrix else map(_comparable, rows)
    return np.frombuffer(
        b"".join(hashlib.blake2b(each, digest_size=8).digest() for each in contents), "<u8"
    )


def _comparable(values: Any) -> Any:
    """The values in one spelling, as a buffer."""
    array = np.asarray(as_numpy(values))
    if array.dtype.kind not in "biuf":
        return str(array.tolist()).encode(errors="replace")
    with np.errstate(over="ignore"):
        numbers = array.astype("<f4", order="C")
    numbers += 0  # So that -0 is 0.
    numbers[np.isnan(numbers)] = np.nan
    return numbers


def warn_of(remarks: Counter[tuple[str, str]]) -> None:
    for remark in dict.fromkeys(remark for remark, _ in remarks):
        counts = [
            f"{count:,} in {name!r}"
            for (own, name), count in remarks.most_common()
            if own == remark
        ]
        warn(f"{remark}: {', '.join(counts[:12])}.")


def as_tensor(values: Any) -> Tensor:
    """The values as a tensor: in float64 if that is what they are, and else in float32."""
    if not isinstance(values, Tensor):
        array = values.toarray() if sparse.issparse(values) else np.asarray(values)
        dtype = np.float64 if array.dtype == np.float64 else np.float32
        values = torch.from_numpy(np.require(array, dtype, ["C", "W"]))
    return values.detach() if values.dtype == torch.float64 else values.detach().float()


def as_numpy(values: Any) -> Any:
    """A tensor as an array, and anything else as it is."""
    if not isinstance(values, Tensor):
        return values
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
