"""Columns of categories: one-hot encoded, and where they are many, target encoded too."""

import hashlib
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from softmmp_torch.checks import MIN_SUBJECTS
from softmmp_torch.features.encoder import Role
from softmmp_torch.features.tables.cells import BOOLEANS, MISSING, as_text, one_spelling, value_key
from softmmp_torch.features.tables.column import Column, ColumnKind, Parsed, feature_sources
from softmmp_torch.features.tables.number import MAX_CODES, can_learn_missing
from softmmp_torch.states import FittedModule

MAX_ONE_HOT = 64
MIN_ONE_HOT_SHARE = 0.01
"""Of more categories than `MAX_ONE_HOT`, only those with this share of the rows get a feature
each."""
MAX_CATEGORIES = 50_000
MIN_NAMED = 5
"""A category needs so many subjects to be named. A rarer one may be a person's, and would stand in
the model file beside that person's label."""
MIN_CODE_SHARE = 0.05
"""Among a few codes, a value of this share of the subjects is not rare, however few those are."""
MIN_SHARED = 2
"""A rare value of so many subjects keeps its effect under a short hash. One subject's is lost."""
BUCKETS_PER_HASH = 256
"""One unseen value in so many passes for a hashed one. So a hash cannot confirm a guess."""
UNSEEN = -1


@dataclass(frozen=True)
class Category(ColumnKind):
    """A category is its value's text. "" stands for the missing, if there were enough to learn
    from."""

    NAME = "category"

    categories: list[str]
    """Each has a feature. One more stands for all others."""
    rare: list[str] = field(default_factory=list)
    """Known through the target encoding alone. The commonest come first."""
    min_rows: int = 1
    """The rows that a category needed to get a feature."""
    has_unnamed: bool = False
    """Whether some values were too rare to be named."""
    salt: str = ""
    buckets: int = 0
    """If above 0, the rare values stand in the lists as their `hashed_name`."""

    @classmethod
    def detect(cls, column: Column) -> Self:
        return cls.fit(column)

    @classmethod
    def fit(cls, column: Column) -> Self:
        counts = cls.count_rows(column, _names(column))
        owners = subjects_of(column)
        subjects = _count_owners(column, owners)
        needed = float(MIN_NAMED)
        if len(counts) <= MAX_CODES:
            needed = min(needed, MIN_CODE_SHARE * len(np.unique(owners)))
        copied = _of_one_copied_row(column, counts)
        is_named = {name: subjects[name] >= needed and name not in copied for name in counts}
        kept = Counter({name: n for name, n in counts.items() if is_named[name] or not name})
        if len(kept) == len(counts):
            return cls.of_counts(kept, len(column.cells))

        shared = [name for name in counts if name not in kept and subjects[name] >= MIN_SHARED]
        buckets = BUCKETS_PER_HASH * len(shared)
        salt = _salt_apart(shared, salt_of(column), buckets)
        for name in shared:
            kept[hashed_name(name, salt, buckets)] += counts[name]
        kind = cls.of_counts(kept, len(column.cells))
        min_rows = max(kind.min_rows, MIN_SHARED)
        return replace(kind, min_rows=min_rows, has_unnamed=True, salt=salt, buckets=buckets)

    @staticmethod
    def count_rows(column: Column, names: list[str]) -> dict[str, int]:
        """The rows of each category, given the category of each distinct cell."""
        places, _ = column.distinct
        counts = Counter[str]()
        for name, count in zip(names, np.bincount(places).tolist(), strict=False):
            counts[name] += count
        if not can_learn_missing(counts[""], len(places)):
            del counts[""]
        return counts

    @classmethod
    def of_counts(cls, counts: dict[str, int], rows: int) -> Self:
        """The kind that names these categories, of a column of so many rows."""
        names = sorted(counts, key=lambda name: (-counts[name], name))[:MAX_CATEGORIES]
        if len(names) <= MAX_ONE_HOT:
            return cls(sorted(names))
        min_rows = math.ceil(MIN_ONE_HOT_SHARE * rows)
        common = min(MAX_ONE_HOT, sum(counts[name] >= min_rows for name in names))
        return cls(sorted(names[:common]), names[common:], min_rows=min_rows if common else 1)

    @property
    def roles(self) -> list[Role]:
        return [Role.VALUE] * (len(self.categories) + 1) + ([Role.CODE] if self.rare else [])

    def parse(self, column: Column) -> Parsed:
        return column.parse_each(self._place)

    @property
    def suffixes(self) -> list[str]:
        return [*(f"_{name}" for name in self.categories), "[other]", "[number]"][: self.width]

    def leave_out(self, features: Tensor, places: np.ndarray) -> None:
        """In some training rows' features, make a category rare if it is common only by that one
        row.

        `places` is what `parse` gave for all the training rows.
        """
        one_hot = features[:, : len(self.categories)]
        other = features[:, len(self.categories)]
        counts = np.bincount(places[places >= 0].astype(int), minlength=len(self.categories))
        borderline = torch.from_numpy(counts[: len(self.categories)] == self.min_rows) & (
            self.min_rows > 1
        )
        other += one_hot[:, borderline].sum(1)
        one_hot[:, borderline] *= 0

    def remarks(self, column: Column) -> dict[str, int]:
        places, _ = self.parse(column)
        seen = "saw seldom or never" if self.has_unnamed else "never saw"
        return {f"Some cells hold values that training {seen}": int((places == UNSEEN).sum())}

    def _place(self, cell: Any) -> float:
        text = as_text(cell)
        if text in self._places:
            return self._places[text]
        if text in MISSING:
            return self._missing
        if (key := value_key(text)) in self._by_key:
            return self._by_key[key]
        loose = _loose(text)
        # It may have lost its leading zeros.
        if not isinstance(cell, str) and loose not in self._alike:
            place = self._padded.get(loose, UNSEEN)
        else:
            place = self._alike.get(loose, UNSEEN)
        if place == UNSEEN and self.buckets:
            return self._places.get(hashed_name(text, self.salt, self.buckets), UNSEEN)
        return place

    @cached_property
    def _places(self) -> dict[str, int]:
        return {category: place for place, category in enumerate(self.categories + self.rare)}

    @cached_property
    def _by_key(self) -> dict[str, int]:
        return _unique_places(list(map(value_key, self._places)))

    @cached_property
    def _alike(self) -> dict[str, int]:
        return _unique_places(list(map(_loose, self._places)))

    @cached_property
    def _padded(self) -> dict[str, int]:
        return _unique_places([value_text(category) for category in self._places])

    @property
    def _missing(self) -> float:
        return self._places.get("", np.nan)

    @classmethod
    def module(cls, columns: Sequence[Self]) -> nn.Module:
        sources, places = feature_sources(columns)
        counts, missing = torch.tensor(
            [(len(c.categories), c._missing) for c in columns], device="cpu"
        ).T
        return OneHot(sources=sources, places=places, missing=missing, counts=counts)

    def invert(self, features: Tensor) -> Tensor:
        places = features[:, : len(self.categories) + 1].argmax(1)
        others = (
            len(self.categories) + torch.arange(len(places)) % len(self.rare)
            if self.rare
            else UNSEEN
        )
        return torch.where(places < len(self.categories), places, others).double()

    def metadata(self) -> dict[str, Any]:
        hashes = {"hashes": {"salt": self.salt, "buckets": self.buckets}} if self.buckets else {}
        return {"categories": self.categories + self.rare} | hashes

    def summary(self) -> str:
        title = "Many categories" if self.rare else "Categories"
        return f"{title}, the rarest unnamed" if self.has_unnamed else title


class OneHot(FittedModule):
    """One-hot encodes each category's place in its list. A missing value with no place stays
    missing."""

    sources: Tensor
    """`[features]`: the column of each."""
    places: Tensor
    missing: Tensor
    """`[columns]`: the place that NaN stands for."""
    counts: Tensor

    def forward(self, numbers: Tensor) -> Tensor:
        x = torch.where(numbers.isnan(), self.missing.to(numbers.dtype), numbers)[:, self.sources]
        counts = self.counts.to(x.dtype)[self.sources]
        is_other = (x < 0) | (x >= counts) | (x != x.round())
        flags = (torch.where(is_other, counts, x) == self.places).to(x.dtype)
        return torch.where(x.isnan() | (self.places > counts), x, flags)


def _names(column: Column) -> list[str]:
    """The category of each distinct cell. Those that a file declares stand as they are."""
    texts = list(map(as_text, column.distinct[1]))
    if column.is_declared_category:
        return texts
    return one_spelling(["" if text in MISSING else text for text in texts])


def hash_cells(column: Column) -> np.ndarray:
    """A number for each row that tells only which have the same value. It is NaN for a missing
    one."""
    names = np.array(_names(column), dtype=object)
    hashes = (pd.util.hash_array(names) >> 11).astype(float)
    return np.where(names == "", np.nan, hashes)[column.distinct[0]]


def hashed_name(text: str, salt: str, buckets: int) -> str:
    """Return the stand-in for a rare value's name. Model files hold it, so it must never change."""
    return f"#{salt}:{short_hash(value_key(text), salt, buckets)}"


def short_hash(text: str, salt: str, buckets: int) -> int:
    digest = hashlib.sha256(f"{salt}{text}".encode(errors="replace")).digest()
    return int.from_bytes(digest[:8]) % buckets


def salt_of(column: Column) -> str:
    """Derive a salt from all the column's cells, so that no two tables' hashes can be matched."""
    return hashlib.sha256(hash_cells(column).tobytes()).hexdigest()[:4]


def _salt_apart(names: list[str], start: str, buckets: int) -> str:
    """Extend a salt by the hexadecimal digit under which the fewest of these names collide."""
    salts = [f"{start}{digit:x}" for digit in range(16)]
    return max(salts, key=lambda salt: len({hashed_name(name, salt, buckets) for name in names}))


def _count_owners(column: Column, owners: np.ndarray) -> dict[str, int]:
    """Count the owners that have each category, given a number for each row's owner."""
    keys, names = pd.factorize(np.array(_names(column), dtype=object))
    of_rows = keys[column.distinct[0]]
    pairs = pd.DataFrame({"key": of_rows, "owner": owners}).drop_duplicates()
    return dict(zip(names, np.bincount(pairs["key"], minlength=len(names)).tolist(), strict=True))


def _of_one_copied_row(column: Column, rows: dict[str, int]) -> set[str]:
    """Find the categories whose rows are all equal, as one subject's are after oversampling.

    `rows` counts each category's rows. If most categories are such, the table has few patterns.
    """
    variety = _count_owners(column, column.table.row_numbers)
    copied = {name for name, count in variety.items() if count == 1}
    repeated = {name for name, count in rows.items() if count > 1}
    is_usual = 2 * len(copied & repeated) >= len(repeated)
    return set() if is_usual else copied & repeated


def subjects_of(column: Column) -> np.ndarray:
    """Number each row's subject: its group, or the row itself unless there are ten groups."""
    groups = column.table.groups
    if groups is None or len(np.unique(groups)) < MIN_SUBJECTS:
        return np.arange(len(column.cells))
    return groups


def _loose(text: str) -> str:
    """The value without case, spaces and Unicode width."""
    return value_key("".join(unicodedata.normalize("NFKC", text).casefold().split()))


def _unique_places(keys: list[str]) -> dict[str, int]:
    counts = Counter(keys)
    return {key: place if counts[key] == 1 else UNSEEN for place, key in enumerate(keys)}


def value_text(text: str) -> str:
    """One spelling for each number and each boolean, and "" for a missing value."""
    if text in MISSING or text.lower() in BOOLEANS:
        return "" if text in MISSING else f"{BOOLEANS[text.lower()]:g}"
    if whole := re.fullmatch(
        r"\+?(-?)0*(\d+)(?:\.0*)?", text := text.replace("\N{MINUS SIGN}", "-")
    ):
        return whole[1] + whole[2]
    try:
        return text if "_" in text else repr(float(text))
    except ValueError:
        return text
