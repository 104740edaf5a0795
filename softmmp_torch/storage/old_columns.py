"""How earlier versions read cells, and chose the columns' kinds, which their checkpoints do not
hold."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from softmmp_torch.features.cache import weights_digest
from softmmp_torch.features.encoder import Role
from softmmp_torch.features.tables import COLUMN_KINDS, fit_kind
from softmmp_torch.features.tables.category import UNSEEN, Category, value_text
from softmmp_torch.features.tables.cells import BOOLEANS, MISSING, Percent, as_text
from softmmp_torch.features.tables.column import Column, ColumnKind, Parsed
from softmmp_torch.features.tables.date import MONTH, UNITS_PER_DAY, Date, unix_unit
from softmmp_torch.features.tables.n_grams import BUCKETS, count_n_grams
from softmmp_torch.features.tables.number import Number, holds_numbers
from softmmp_torch.features.tables.text import LONG_NUMBER, MIN_WORDS, Text
from softmmp_torch.features.tables.unused import Unused

ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|uid|index|idx|row|no|nr|key)\.?|unnamed: 0|id[\W_].*)|.*[a-z]I[dD]"
)
TIME_NAME = re.compile(r"(?i).*(time|date|epoch|_at$).*")
TIMESTAMP = re.compile(
    rf"(?i)(\w{{3,9}},? )?(\d{{1,4}}[-/.]\d\d?[-/.]\d{{2,4}}|\d{{4}}[-/]\d\d?[-/]\d|\d\d?:\d\d"
    rf"|\d\d?[- ]{MONTH}[- ]\d\d|{MONTH} \d\d?,? \d{{4}}).*"
)
TIME_NAME_OF_VERSION_3 = re.compile(
    r"(?i)(.*[\W_])?(time|timestamp|date|datetime|epoch|at)([\W_].*)?"
)
WORD_OF_VERSION_3 = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]{2}|[^\W\d_]+(?!\w)")
NO_NUMBER = re.compile(r"[(₹]|[a-z]\d$|days? ")


class CategoryOfVersion2(Category):
    """Version 2 took all spellings of a number for one category, and a new missing value for
    unseen."""

    NAME = "category of version 2"

    def _place(self, cell: Any) -> float:
        text = value_text(as_text(cell))
        return self._places.get(text, self._missing if text in MISSING else UNSEEN)

    @property
    def _missing(self) -> float:
        return self._places.get("", UNSEEN)


class NumberOfVersion3(Number):
    """Version 3 read a typed decimal as text, so that beside decimal commas, 1.250 was 1250."""

    NAME = "number of version 3"

    def parse(self, column: Column) -> Parsed:
        return super().parse(replace(column, cells=typed_cells_as_text(column.cells)))


class DateOfVersion3(Date):
    """Version 3 kept every cell on its own clock, and all Unix time in one unit."""

    NAME = "date of version 3"

    @staticmethod
    def may_start_with_year(texts: list[str]) -> bool:
        return False

    def unix_days(self, times: Any) -> Any:
        return times / self.per_day


class TextOfVersion5(Text):
    """Version 5 left long numbers out."""

    NAME = "text of version 5"

    def count(self, texts: Iterable[str]) -> sparse.csr_array:
        return count_n_grams([LONG_NUMBER.sub(" ", text) for text in texts])


class TextOfVersion4(Text):
    """Version 4 hashed its n-grams by scikit-learn, long numbers too, and had no share of unknown
    ones."""

    NAME = "text of version 4"

    def count(self, texts: Iterable[str]) -> sparse.csr_array:
        from sklearn.feature_extraction.text import HashingVectorizer

        usual = {"n_features": BUCKETS, "alternate_sign": False, "norm": None, "dtype": np.float32}
        words = HashingVectorizer(**usual, ngram_range=(1, 2), token_pattern=r"\w+")
        runs = HashingVectorizer(**usual, ngram_range=(3, 5), analyzer="char_wb")
        return sparse.csr_array(sparse.hstack([words.transform(texts), runs.transform(texts)]))

    def may_know(self, counts: sparse.csr_array, column: Column) -> np.ndarray:
        return np.bincount(counts.indices, minlength=counts.shape[1]) > 1

    @property
    def roles(self) -> list[Role]:
        return super().roles[: self.dimensions]


class TextOfVersion3(TextOfVersion4):
    """Version 3's digest covers the pooler. A random one, whose biases are all 0, leaves nothing to
    check."""

    NAME = "text of version 3"

    @property
    def roles(self) -> list[Role]:
        """Its n-grams were scaled as an embedding is."""
        return [Role.EMBEDDING] * self.dimensions

    def was_trained_on(self, network: Any, digest: str) -> bool:
        biases = [
            bias
            for name, bias in network.state_dict().items()
            if name.endswith("pooler.dense.bias")
        ]
        return any(not bias.any() for bias in biases) or self.digest == weights_digest(network)


# After `Category`, which takes any column: so files can name them, but no new column gets one.
COLUMN_KINDS.extend([CategoryOfVersion2, NumberOfVersion3, DateOfVersion3])
COLUMN_KINDS.extend([TextOfVersion3, TextOfVersion4, TextOfVersion5])


def typed_cells_as_text(cells: pd.Series) -> pd.Series:
    is_typed = isinstance(Column("", cells).first, Decimal | list | np.ndarray | dict)
    return cells.astype(object).map(str, na_action="ignore") if is_typed else cells


def kind_in_version_4(column: Column, wanted: type[ColumnKind] | None) -> ColumnKind:
    return _as_in_version_4(fit_kind(column, wanted), column)


def _as_in_version_4(kind: ColumnKind, column: Column) -> ColumnKind:
    if type(kind) is Category:
        missing = {""} if column.is_declared_category else MISSING
        names = ["" if text in missing else text for text in map(as_text, column.distinct[1])]
        kind = Category.of_counts(Category.count_rows(column, names), len(column.cells))
        return replace(kind, rare=sorted(kind.rare))
    return TextOfVersion4() if type(kind) is Text else kind


def kind_in_version_3(column: Column, wanted: type[ColumnKind] | None) -> ColumnKind:
    return _as_in_version_4(_detect_in_version_3(column, wanted), column)


def _detect_in_version_3(column: Column, wanted: type[ColumnKind] | None) -> ColumnKind:
    if wanted:
        return (NumberOfVersion3 if wanted is Number else wanted).fit(column)
    if isinstance(column.first, int) and column.cells.dtype == object and column.plain is not None:
        return Number.fit(column)  # Whole numbers with a missing one were no times and no IDs.
    if column.plain is not None and TIME_NAME_OF_VERSION_3.fullmatch(column.name):
        # It took more names for those of Unix time, but knew only seconds and milliseconds.
        is_known = (unix_unit(column.plain) or np.inf) <= UNITS_PER_DAY[1]
        date = DateOfVersion3.detect(replace(column, name="time")) if is_known else None
        return date or Unused.detect(column) or Number.fit(column)
    texts = list(map(as_text, column.counts)) if column.plain is None else []
    words = [len(WORD_OF_VERSION_3.findall(text)) for text in texts[:: 1 + len(texts) // 500]]
    text = [Text] if words and np.mean(words) >= MIN_WORDS else []
    own = [kind for kind in COLUMN_KINDS if not kind.__module__.startswith("softmmp_torch.")]
    kinds: list[Any] = [*own, DateOfVersion3, *text, Unused, NumberOfVersion3, Category]
    return next(filter(None, (kind.detect(column) for kind in kinds)))


def kind_in_version_2(column: Column, wanted: type[ColumnKind] | None) -> ColumnKind:
    if wanted or column.is_declared_category:
        return number_in_version_2(column) if wanted is Number else _category(column)
    if column.plain is not None:
        return (
            Unused("IDs, dates or nothing")
            if _is_no_measure(column)
            else number_in_version_2(column)
        )
    texts = Counter({as_text(cell): n for cell, n in column.counts.items()})
    total = column.counts.total()
    if 10 * sum(n for text, n in texts.items() if TIMESTAMP.fullmatch(text)) > 9 * total:
        return Unused("dates or times")
    is_boolean = all(text.lower() in BOOLEANS for text in texts) and total < len(column.cells)
    was_readable = 2 * sum(map(bool, map(NO_NUMBER.search, texts))) < len(texts)
    if holds_numbers(column) and was_readable and not is_boolean:
        numbers = Column(column.name, pd.Series(number_in_version_2(column).parse(column)[0]))
        is_bare = not any(reading.unit for reading in column.readings.values())
        return (
            Unused("IDs or dates")
            if is_bare and _is_no_measure(numbers)
            else number_in_version_2(column)
        )
    if len(texts) > max(20, total / 2) or len(texts) == total >= 10 or not total:
        return Unused("IDs, free text or nothing")
    return _category(column)


def number_in_version_2(column: Column) -> Number:
    table = replace(column.table, stated_decimal=column.table.decimal or ".")
    kind = Number.fit(replace(column, table=table))
    if column.plain is None and any(isinstance(cell, Percent) for cell in column.counts):
        kind = replace(kind, unit="")
    return replace(kind, marks_missing=bool(np.isnan(kind.parse(column)[0]).any()))


def _category(column: Column) -> Category:
    places, cells = column.distinct
    counts = Counter(np.array([value_text(as_text(cell)) for cell in cells], dtype=object)[places])
    commonest = sorted(counts, key=lambda name: (-counts[name], name))[:64]
    return CategoryOfVersion2(sorted(commonest))


def _is_no_measure(column: Column) -> bool:
    values = pd.Series(column.plain).dropna().to_numpy()
    if len(values) < 20 or not np.isfinite(values).all() or (values != values.round()).any():
        return not len(values)
    distinct = len(pd.unique(values))
    return bool(
        (TIME_NAME.fullmatch(column.name) and values.min() > 1e8)
        or (ID_NAME.fullmatch(column.name) and distinct > 0.8 * len(values))
        or (distinct == len(values) and np.mean(np.diff(np.sort(values)) == 1) > 0.5)
    )
