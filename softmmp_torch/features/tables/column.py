"""A table's column, and what a kind of column is: it owns its detection, parsing, features and
summary."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from pyarrow import compute
from torch import Tensor, nn

from softmmp_torch.features.encoder import Role
from softmmp_torch.features.tables.cells import (
    LETTERED_MISSING,
    MISSING,
    MISSING_AMONG_NUMBERS,
    Reading,
    as_text,
    is_number_type,
    read_number,
)

Parsed = tuple[np.ndarray, dict[int, str]]
"""A float for each cell, with NaN for a missing one; and what is wrong with the bad cells, by
position."""

DIGIT = re.compile(r"\d")
AMBIGUOUS_PER_PROOF = 20
"""With more ambiguous cells than this for each that proves a decimal mark, those may be typing
mistakes."""


@dataclass
class Table:
    columns: list["Column"] = field(default_factory=list)
    stated_decimal: str | None = None
    """The user's own word on the decimal mark."""
    groups: np.ndarray | None = None
    """The number of each training row's group, if the user has named groups."""

    def add(self, name: str, cells: pd.Series) -> "Column":
        self.columns.append(Column(name, cells, self))
        return self.columns[-1]

    @cached_property
    def row_numbers(self) -> np.ndarray:
        """A number for each row that equal rows share."""
        places = pd.DataFrame({i: column.distinct[0] for i, column in enumerate(self.columns)})
        return pd.util.hash_pandas_object(places, index=False).to_numpy()

    @cached_property
    def decimal(self) -> str | None:
        """The decimal mark, if some columns show it and none shows the other."""
        marks = {column.decimal for column in self.columns} - {None}
        return marks.pop() if len(marks) == 1 else None


@dataclass(frozen=True, eq=False)
class Column:
    """A named column of a table. Its properties look at each distinct cell once."""

    name: str
    cells: pd.Series
    table: Table = field(default_factory=Table, repr=False)

    @property
    def is_declared_category(self) -> bool:
        return isinstance(self.cells.dtype, pd.CategoricalDtype)

    @cached_property
    def distinct(self) -> tuple[np.ndarray, list[Any]]:
        """Each row's place in a list of the distinct cells, and that list. Its last, "", is the
        missing."""
        try:
            places, cells = self.cells.array.factorize()
        except (TypeError, NotImplementedError):  # Lists and the like have no hash.
            places, cells = self.cells.map(str).array.factorize()
        values = np.asarray(cells)
        return places % (len(cells) + 1), [
            *(values if values.dtype.kind == "f" else cells.tolist()),
            "",
        ]

    @cached_property
    def counts(self) -> Counter[Any]:
        """How often each cell occurs, missing ones aside."""
        places, cells = self.distinct
        missing = MISSING_AMONG_NUMBERS
        # Far from any number, .c and .h are the suffixes of files.
        if not any(DIGIT.search(as_text(cell)) for cell in cells):
            missing = missing - LETTERED_MISSING
        pairs = zip(cells, np.bincount(places).tolist(), strict=False)
        return Counter({cell: n for cell, n in pairs if as_text(cell).lower() not in missing})

    @cached_property
    def first(self) -> Any:
        """The first cell that is not missing, or None."""
        return next(iter(self.cells[self.cells.notna()][:1]), None)

    @cached_property
    def array(self) -> pa.ChunkedArray | None:
        """The cells in Arrow, if they have one type. Text is `large_string`."""
        try:
            array = pa.array(self.cells, from_pandas=True)
        except (pa.ArrowException, UnicodeError, OverflowError, TypeError, ValueError):
            return None
        array = array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])
        kind = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
        return array.cast(
            pa.large_string() if kind in (pa.string(), pa.string_view(), pa.null()) else kind
        )

    @property
    def is_text(self) -> bool:
        return self.array is not None and self.array.type == pa.large_string()

    @cached_property
    def is_binary(self) -> bool:
        """Whether the cells are bytes that are no text. Some writers store text as bytes too."""
        if not isinstance(self.first, bytes):
            return False
        return any("\N{REPLACEMENT CHARACTER}" in as_text(cell) for cell in self.counts)

    @cached_property
    def plain(self) -> np.ndarray | None:
        """The numbers, if the cells are typed as numbers, or are text that can be read in one way
        only."""
        if self.cells.dtype.kind in "biuf":
            return self.cells.to_numpy(np.float64, na_value=np.nan)
        if (texts := self.array) is None or not (self.is_text or is_number_type(texts.type)):
            return None
        # A decimal's digits give the nearest float, and Arrow's division does not.
        if not self.is_text:
            exact = texts.cast(pa.string()) if pa.types.is_decimal(texts.type) else texts
            return exact.cast(pa.float64(), safe=False).to_numpy()
        if _as_floats(first := texts[:100]) is None or (numbers := _as_floats(texts)) is None:
            return None
        proofs = (
            compute.match_substring_regex(first, r"\.(\d\d?|\d{4,})$|^-?0\.")
            .to_pylist()
            .count(True)
        )
        unmarked = proofs < 2 and not compute.any(compute.match_substring(texts, ".")).as_py()
        return numbers if proofs >= 2 or unmarked else None

    @cached_property
    def readings(self) -> dict[Any, Reading]:
        """The reading of each distinct cell that is a number."""
        readings = {cell: read_number(cell) for cell in self.counts}
        return {cell: reading for cell, reading in readings.items() if reading}

    @cached_property
    def marks(self) -> Counter[str]:
        """How many cells have each `Reading.mark`."""
        marks = Counter[str]()
        for cell, reading in self.readings.items():
            marks[reading.mark] += self.counts[cell]
        return marks

    @cached_property
    def decimal(self) -> str | None:
        """The decimal mark that the column's own text clearly shows."""
        if self.plain is not None:
            return "." if self.is_text and (np.modf(self.plain)[0] > 0).any() else None
        mark, other = sorted(".,", key=self.marks.__getitem__, reverse=True)
        proofs = self.marks[mark]
        ambiguous = self.marks["?"]
        enough = proofs >= max(
            min(2, ambiguous), ambiguous / AMBIGUOUS_PER_PROOF, self.marks[other] + 1
        )
        return mark if enough and 2 * self.marks.total() > self.counts.total() else None

    def parse_each(self, parse: Callable[[Any], float]) -> Parsed:
        """Parse the column by a parser of one cell, which raises a `ValueError` for a bad one."""
        places, cells = self.distinct
        numbers = np.full(len(cells), np.nan)
        complaints = {}
        for place, cell in enumerate(cells):
            try:
                numbers[place] = parse(cell)
            except ValueError as error:
                complaints[place] = str(error)
        wrong = np.flatnonzero(np.isin(places, list(complaints))).tolist() if complaints else []
        return numbers[places], {row: complaints[places[row]] for row in wrong}


def _as_floats(texts: pa.ChunkedArray) -> np.ndarray | None:
    # Looking for the marks of missing values takes as long as the parsing.
    for marks in (
        [],
        sorted(MISSING),
    ):
        if marks:
            texts = compute.if_else(
                compute.is_in(texts, pa.array(marks, pa.large_string())), None, texts
            )
        with suppress(pa.ArrowInvalid):
            return texts.cast(pa.float64()).to_numpy()
    return None


@dataclass(frozen=True)
class ColumnKind:
    """A frozen dataclass whose fields are plain data or tensors, so that a model file can hold it.

    Cells become features in two steps. `parse` makes one number of each cell, which is also what
    the ONNX graph takes. `module` makes the features of those numbers, in Python and in the graph
    alike.
    """

    NAME: ClassVar[str]
    """The kind's name in model files."""

    @classmethod
    def detect(cls, column: Column) -> Self | None:
        """The fitted kind, if the column is of this kind."""
        raise NotImplementedError

    @classmethod
    def fit(cls, column: Column) -> Self:
        """The fitted kind, for a column that the user says is of this kind."""
        raise NotImplementedError

    @property
    def roles(self) -> list[Role]:
        """A role for each of the column's features."""
        return [Role.VALUE]

    @property
    def width(self) -> int:
        return len(self.roles)

    @property
    def suffixes(self) -> list[str]:
        """What follows the column's name in the name of each feature."""
        return [""] if self.width == 1 else [f"[{place}]" for place in range(self.width)]

    @property
    def inputs(self) -> int:
        """How many numbers `parse` makes of a cell."""
        return 1

    def parse(self, column: Column) -> Parsed:
        raise NotImplementedError

    def remarks(self, column: Column) -> dict[str, int]:
        """What a user should be told of these cells, and of how many of them."""
        return {}

    @classmethod
    def module(cls, columns: Sequence[Self]) -> nn.Module:
        """One module for a table's columns of this kind, from `[rows, inputs]` to
        `[rows, features]`."""
        return nn.Identity()

    def invert(self, features: Tensor) -> Tensor:
        """Numbers as `parse` gives them, which have about these features. Export checks its graph
        on them."""
        return features[:, 0]

    def metadata(self) -> dict[str, Any]:
        """What a user of the ONNX graph must know to parse a cell."""
        return {}

    def summary(self) -> str:
        return self.NAME.capitalize()


def feature_sources(columns: Sequence[ColumnKind]) -> tuple[Tensor, Tensor]:
    """For each feature of these columns: its column, and its place among that column's features."""
    pairs = [(column, place) for column, kind in enumerate(columns) for place in range(kind.width)]
    return torch.tensor(pairs, device="cpu").T.unbind()  # type: ignore[return-value]
