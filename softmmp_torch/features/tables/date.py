"""Dates and times. They give the hour, the weekday and the season, each as a point on a circle."""

import datetime
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from dateutil import parser
from pandas.api import types
from torch import Tensor, nn

from softmmp_torch.features.encoder import Role
from softmmp_torch.features.tables.cells import GAPS_AMONG_NUMBERS, as_text
from softmmp_torch.features.tables.column import Column, ColumnKind, Parsed, feature_sources
from softmmp_torch.features.tables.number import marks_gaps
from softmmp_torch.states import FittedModule

PERIODS = {"hour": 1.0, "weekday": 7.0, "season": 365.2425}
"""In days."""
MIN_COVERED = 0.8
"""Of a period. A shorter span would teach a trend, which later dates would carry on wrongly."""
MIN_DATE_SHARE = 0.9
EPOCH = datetime.datetime(1970, 1, 1)
MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
CLOCK = r"\d\d?:\d\d(:\d\d([.,]\d+)?)?\s?([ap]m)?\s?(z|utc|gmt)?"
DAY_AND_MONTH = re.compile(r"(?:[A-Za-z]{3,9},? )?(\d\d?)([-/.])(\d\d?)\2(?:\d{4}|\d\d)\b")
TIMESTAMP = re.compile(
    rf"(?i){CLOCK}|([a-z]{{3,9}},? )?(\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d{{4}}|\d\d)"
    rf"|\d\d?\.?[- ]{MONTH}[- ](\d{{4}}|\d\d)|{MONTH} \d\d?,? \d{{4}})(,?[ t]{CLOCK}\s?([-+]\d\d:?(\d\d)?)?)?"
)
TIME_NAME = re.compile(r"(?i)(.*[\W_])?(time|timestamp|date|datetime|epoch|at)([\W_].*)?")
UNITS_PER_DAY = 86_400, 86_400_000
"""Of Unix time, in seconds and in milliseconds."""
UNIX_DAYS = 7305, 25_567
"""From 1990 to 2040."""


@dataclass(frozen=True)
class Date(ColumnKind):
    """A cell is parsed to the days since 1970, on its own clock: a time zone is not converted."""

    NAME = "date"

    cycles: list[str]
    day_first: bool | None = None
    """In a spelling such as 01/02/2024, if training had it."""
    per_day: int | None = None
    """For Unix time."""
    gaps: bool = False

    @classmethod
    def detect(cls, column: Column) -> Self | None:
        if column.plain is not None:
            days = column.plain[~np.isnan(column.plain)] if TIME_NAME.fullmatch(column.name) else np.zeros(1)
            fits = (
                u
                for u in UNITS_PER_DAY
                if days.size and UNIX_DAYS[0] < days.min() / u <= days.max() / u < UNIX_DAYS[1]
            )
            return cls([], per_day=unit)._with_cycles(column) if (unit := next(fits, None)) else None
        if not types.is_datetime64_any_dtype(column.cells):
            dates = sum(n for cell, n in column.counts.items() if TIMESTAMP.fullmatch(as_text(cell)))
            if column.is_declared_category or dates <= MIN_DATE_SHARE * column.counts.total():
                return None
        orders = _orders(column)
        if orders[None] and not (orders[True] or orders[False]):
            example = next(text for text in map(as_text, column.counts) if DAY_AND_MONTH.match(text))
            raise ValueError(
                f"In column {column.name!r}, {example!r} may start with the day or the month. "
                "Write the dates as 2024-01-31, or give the column to --ignore."
            )
        return cls([], orders[True] >= orders[False] if orders else None)._with_cycles(column)

    def _with_cycles(self, column: Column) -> Self | None:
        days, _ = self.parse(column)
        known = days[~np.isnan(days)]
        span = np.ptp(known) + 1 if known.size else 0
        cycles = [name for name, period in PERIODS.items() if span >= MIN_COVERED * period]
        cycles = cycles if (known % 1).any() else cycles[1:]
        gaps = marks_gaps(len(days) - len(known), len(days))
        return type(self)(cycles, self.day_first, self.per_day, gaps) if cycles else None

    @property
    def roles(self) -> list[Role]:
        return [Role.AUXILIARY] * (2 * len(self.cycles) + self.gaps)

    def parse(self, column: Column) -> Parsed:
        if self.per_day and column.plain is not None:
            return column.plain / self.per_day, {}
        if types.is_datetime64_any_dtype(column.cells):
            return ((column.cells.dt.tz_localize(None) - EPOCH) / pd.Timedelta(days=1)).to_numpy(
                float, na_value=np.nan
            ), {}
        orders, day_first = _orders(column), self.day_first
        if day_first is None or orders[not day_first] > max(1, orders[day_first]):  # Another spelling.
            proven = [order for order in (True, False) if orders[order]]
            day_first = proven[0] if len(proven) == 1 else None
        return column.parse_each(lambda cell: self._days(as_text(cell), day_first))

    def _days(self, text: str, day_first: bool | None) -> float:
        if text.lower() in GAPS_AMONG_NUMBERS:
            return np.nan
        if self.per_day and text.isdecimal():
            return int(text) / self.per_day
        if numbers := DAY_AND_MONTH.match(text):
            if (
                (order := _order(numbers)) is None
                and day_first is None
                and int(numbers[1]) != int(numbers[3])
            ):
                raise ValueError(f"{text!r} may start with the day or the month")
            if None not in (order, day_first) and order != day_first:
                raise ValueError(f"{text!r} does not start with the {'day' if day_first else 'month'}")
        try:
            if not TIMESTAMP.fullmatch(text):
                raise ValueError
            moment = _moment(text, bool(numbers and (day_first or order)))
        except (ValueError, OverflowError):
            raise ValueError(f"{text[:40]!r} is not a date or a time") from None
        return (moment.replace(tzinfo=None) - EPOCH) / datetime.timedelta(days=1)

    @classmethod
    def module(cls, columns: Sequence[Self]) -> nn.Module:
        sources, places = feature_sources(columns)
        periods = [
            p
            for each in columns
            for p in [*np.repeat([PERIODS[c] for c in each.cycles], 2), *[0.0] * each.gaps]
        ]
        return Circles(
            sources=sources,
            periods=torch.tensor(periods, dtype=torch.float64, device="cpu"),
            turns=places % 2 / 4,
        )

    def invert(self, features: Tensor) -> Tensor:
        days = torch.linspace(*UNIX_DAYS, len(features), dtype=torch.float64)
        return days if "hour" in self.cycles else days.round()

    def metadata(self) -> dict[str, Any]:
        return {"units": "days since 1970-01-01"}

    def summary(self) -> str:
        return f"Dates ({', '.join(self.cycles)})"


class Circles(FittedModule):
    sources: Tensor
    periods: Tensor
    """`[features]`, in days; 0 for the mark of the gaps."""
    turns: Tensor
    """A quarter for the cosines."""

    def forward(self, numbers: Tensor) -> Tensor:
        days, periods = numbers[:, self.sources], self.periods.to(numbers.dtype)
        phases = torch.where(periods > 1, days.floor(), days) / periods.clamp(min=1)
        waves = ((phases - phases.floor() + self.turns) * (2 * math.pi)).float().sin().to(days.dtype)
        return torch.where(periods > 0, waves.masked_fill(days.isnan(), 0), days.isnan().to(days.dtype))


def _moment(text: str, day_first: bool) -> datetime.datetime:
    try:
        return datetime.datetime.fromisoformat(text)
    except ValueError:
        return parser.parse(text, default=EPOCH, dayfirst=day_first, ignoretz=True)


def _order(numbers: re.Match[str]) -> bool | None:
    """Whether the day comes first, if a number is too large for a month."""
    return True if int(numbers[1]) > 12 else False if int(numbers[3]) > 12 else None


def _orders(column: Column) -> Counter[bool | None]:
    """How many cells prove each order. Under None are those that would change with it."""
    orders = Counter[bool | None]()
    for cell, count in ({} if types.is_datetime64_any_dtype(column.cells) else column.counts).items():
        if (numbers := DAY_AND_MONTH.match(as_text(cell))) and int(numbers[1]) != int(numbers[3]):
            orders[_order(numbers)] += count
    return orders
