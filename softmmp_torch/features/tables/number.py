"""Columns of numbers. Their spelling is decided once, in training."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from softmmp_torch.features.encoder import Role
from softmmp_torch.features.tables.cells import (
    MISSING_AMONG_NUMBERS,
    Percent,
    as_text,
    beyond,
    same_unit,
)
from softmmp_torch.features.tables.column import Column, ColumnKind, Parsed, feature_sources
from softmmp_torch.states import FittedModule

MAX_CODES = 10
"""So few distinct values may be codes, even if most of them are numbers: 2, 3, 4 and "5 or
more"."""
MAX_TYPO_SHARE, MAX_STRAY_SHARE = 0.01, 0.05
"""The share of words that still count as mistakes: among a few distinct numbers, and among many."""
MIN_MARKED_COUNT, MIN_MARKED_SHARE = 10, 0.05
"""From this many missing values on, or this share, a network can learn what they mean."""
OTHER_MARK = {".": ",", ",": "."}
MARK_NAMES = {".": "point", ",": "comma"}


@dataclass(frozen=True)
class Number(ColumnKind):
    NAME = "number"

    unit: str = ""
    grouped: bool = False
    """Whether the other mark stands between thousands."""
    marks_missing: bool = False
    """Whether a second feature marks the missing values."""
    decimal: str | None = None
    """The decimal mark, unless training left it open."""
    table_decimal: str | None = None
    whole: bool = False
    bare: bool = True
    """Whether some cells lack the unit."""

    @classmethod
    def detect(cls, column: Column) -> Self | None:
        is_number = not column.is_declared_category and (
            column.plain is not None or holds_numbers(column)
        )
        return cls.fit(column) if is_number else None

    @classmethod
    def fit(cls, column: Column) -> Self:
        table = column.table
        values = column.plain
        decimal = table.stated_decimal or column.decimal or table.decimal
        if values is not None:
            whole = not (np.modf(values)[0] != 0)[~np.isnan(values)].any()
            missing = can_learn_missing(int(np.isnan(values).sum()), len(values))
            grouped = bool(table.stated_decimal)
            return cls("", grouped, missing, decimal if whole else ".", table.decimal, whole)
        if decimal is None and column.marks["?"]:
            if cell := _ambiguous_cell(column):
                raise ValueError(
                    f"In column {column.name!r}, the mark in {cell!r} may stand for thousands or "
                    "decimals. "
                    "Say which is the decimal mark: --decimal point or --decimal comma."
                )
            decimal = "."
        units = _units(column)
        usual = max(units, key=units.__getitem__, default="")
        unit = next((r.unit for r in column.readings.values() if same_unit(r.unit) == usual), "")
        grouped = bool(decimal and (table.stated_decimal or _groups_thousands(column, decimal)))
        missing = can_learn_missing(len(column.cells) - column.marks.total(), len(column.cells))
        values_read = (
            (r.with_comma if decimal == "," else r.with_point) for r in column.readings.values()
        )
        whole = all(value is None or value.is_integer() for value in values_read)
        return cls(unit, grouped, missing, decimal, table.decimal, whole, bare="" in units)

    @property
    def roles(self) -> list[Role]:
        return [Role.MARKED, Role.AUXILIARY] if self.marks_missing else [Role.VALUE]

    @property
    def suffixes(self) -> list[str]:
        return ["", "_missing"][: self.width]

    def parse(self, column: Column) -> Parsed:
        if column.plain is not None and (self.bare or self.unit != "%"):
            return column.plain, {}
        decimal, trusted = self._spelling_of(column)
        grouped = (
            self.grouped
            or decimal != self.decimal
            or _groups_thousands(column, decimal, proven=True)
        )

        def parse(cell: Any) -> float:
            text = as_text(cell)
            reading = column.readings.get(cell)
            if text.lower() in MISSING_AMONG_NUMBERS:
                return np.nan
            if isinstance(cell, Percent) and not self.unit:
                return cell.share
            if reading is None or (reading.unit and not self.unit):
                raise ValueError(f"{text[:40]!r} is not a number")
            if reading.unit and same_unit(reading.unit) != same_unit(self.unit):
                raise ValueError(f"{text!r} is not in the column's unit, {self.unit!r}")
            if (value := reading.with_point if decimal == "." else reading.with_comma) is None:
                raise ValueError(
                    f"{text!r} is no number with the column's decimal {MARK_NAMES[decimal]}"
                )
            if reading.mark == "?" and not (trusted and (grouped or decimal in text)):
                raise ValueError(f"the mark in {text!r} may stand for thousands or decimals")
            if self.unit == "%" and not (self.bare or reading.unit) and 0 < abs(value) <= 1:
                raise ValueError(
                    f"{text!r} may be a share, but the column is in percent. Add the % sign"
                )
            return beyond(value, reading.side) if reading.side else value

        return column.parse_each(parse)

    def _spelling_of(self, column: Column) -> tuple[str, bool]:
        """The decimal mark of a later column, and whether it is sure enough to read ambiguous cells
        by."""
        marks = column.marks
        table = column.table
        if self.decimal is None:
            found = column.decimal or (table.decimal if marks["?"] or marks[","] else None)
            return found or ".", bool(found) or not _ambiguous_cell(column)
        other = OTHER_MARK[self.decimal]
        # Another spelling throughout.
        if marks[other] >= max(2, marks["?"], 10 * marks[self.decimal]):
            return other, True
        if marks[other] > max(1, marks[self.decimal]):
            return self.decimal, False
        respelled = (
            marks["?"] and not marks[self.decimal] and table.decimal == other != self.table_decimal
        )
        return self.decimal, not respelled

    @classmethod
    def module(cls, columns: Sequence[Self]) -> nn.Module:
        sources, places = feature_sources(columns)
        return WithMissingMarks(sources=sources, is_mark=places.bool())

    def invert(self, features: Tensor) -> Tensor:
        numbers = features[:, 0].round() if self.whole else features[:, 0]
        return numbers.masked_fill((features[:, -1] > 0.5) & self.marks_missing, torch.nan)

    def metadata(self) -> dict[str, Any]:
        return {"units": self.unit} if self.unit else {}

    def summary(self) -> str:
        title = f"Numbers in {self.unit}" if self.unit else "Numbers"
        return f"{title} with missing values" if self.marks_missing else title


class WithMissingMarks(FittedModule):
    sources: Tensor
    """`[features]`: the column of each."""
    is_mark: Tensor

    def forward(self, numbers: Tensor) -> Tensor:
        x = numbers[:, self.sources]
        return torch.where(self.is_mark, x.isnan().to(x.dtype), x)


def can_learn_missing(missing: int, rows: int) -> bool:
    return missing >= min(MIN_MARKED_COUNT, max(1, MIN_MARKED_SHARE * rows))


def holds_numbers(column: Column) -> bool:
    """Whether the cells that are no numbers, or have another unit, must be mistakes."""
    total = column.counts.total()
    units = _units(column)
    strays = total - units.total()
    # Seats: 13B.
    if 2 * strays >= total or sum(len(unit) == 1 and unit.isupper() for unit in units) > 1:
        return False
    measured = sum(not reading.side for reading in column.readings.values())
    # Bands: <18 and >=18.
    if 2 * measured < len(column.readings) <= MAX_CODES and _has_both_sides(column):
        return False
    # Many kinds of words or of units make codes, such as tickets.
    if measured > MAX_CODES:
        words = len(column.counts) - len(column.readings)
        return (words <= MAX_CODES or strays <= MAX_STRAY_SHARE * total) and len(
            units
        ) <= MAX_CODES // 2
    return total - max(units.values()) <= max(1, MAX_TYPO_SHARE * total)


def _has_both_sides(column: Column) -> bool:
    return {-1, 1} <= {reading.side for reading in column.readings.values()}


def _units(column: Column) -> Counter[str]:
    units = Counter[str]()
    for cell, reading in column.readings.items():
        units[same_unit(reading.unit)] += column.counts[cell]
    return units


def _groups_thousands(column: Column, decimal: str, proven: bool = False) -> bool:
    marks = (decimal,) if proven else (decimal, "?")
    return any(
        r.mark in marks and OTHER_MARK[decimal] in as_text(c) for c, r in column.readings.items()
    )


def _ambiguous_cell(column: Column) -> str | None:
    """A cell that a decimal point does not explain: 1,234; or 8.766 in euros, or beside whole
    numbers."""
    ambiguous = {
        as_text(cell): reading for cell, reading in column.readings.items() if reading.mark == "?"
    }
    whole = [r.with_point or 0 for r in column.readings.values() if not r.mark]
    beside_whole = len(ambiguous) > 2 and 0 < max(map(abs, whole), default=0) < 1000
    for text, reading in ambiguous.items():
        if "," in text or (not column.marks["."] and (beside_whole or "€" in reading.unit)):
            return text
    return None
