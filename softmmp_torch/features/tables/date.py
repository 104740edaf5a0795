"""Dates and times. They give the hour, the weekday and the season, each as a point on a circle."""

import datetime
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from dateutil import parser
from torch import Tensor, nn

from softmmp_torch.features.encoder import Role
from softmmp_torch.features.tables.cells import MISSING_AMONG_NUMBERS, as_text
from softmmp_torch.features.tables.column import Column, ColumnKind, Parsed, feature_sources
from softmmp_torch.features.tables.number import can_learn_missing
from softmmp_torch.states import FittedModule

PERIODS = {"hour": 1.0, "weekday": 7.0, "season": 365.2425}
"""The length of each cycle, in days."""
MIN_COVERED = 0.8
"""The share of a cycle that training must span. Less would teach a trend, which later dates would
extend."""
MIN_DATE_SHARE = 0.9
MIN_CHANGES, IN_ORDER = 10, 0.75
"""Dates are in order if, of enough changes, those of one way outnumber the others by this share."""
EPOCH = datetime.datetime(1970, 1, 1)
MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
CLOCK = r"\d\d?:\d\d(:\d\d([.,]\d+)?)?\s?([ap]m)?\s?(z|utc|gmt)?"
DAY_AND_MONTH = re.compile(r"(?:[A-Za-z]{3,9},? )?(\d\d?)([-/.])(\d\d?)\2(?:\d{4}|\d\d)\b")
TIMESTAMP = re.compile(
    rf"(?i){CLOCK}|([a-z]{{3,9}},? )?(\d{{4}}[-/.]\d\d?[-/.]\d\d?"
    r"|\d\d?[-/.]\d\d?[-/.](\d{4}|\d\d)"
    rf"|\d\d?\.?[- ]{MONTH}[- ](\d{{4}}|\d\d)|{MONTH} \d\d?,? \d{{4}})"
    rf"(,?[ t]{CLOCK}\s?([-+]\d\d:?(\d\d)?)?)?"
)
TIME_NAME = re.compile(
    r"(?i)(.*[\W_])?(time|timestamp|date|datetime|epoch)([\W_].*)?|.+[\W_]at([\W_](utc|[mun]?s))?"
)
OFFSET = re.compile(
    r"(?i):\d\d\S*?\s?(?:[ap]m\s?)?(z|utc|gmt|(?:utc|gmt)?\s?([-+])(\d\d):?(\d\d)?)$"
)
VERSION = re.compile(r"(\d\.\d\d?|\d\d?\.\d)\.\d\d")
"""Such as 1.1.10, which is a date only if other cells show that the day comes first."""
SHORT_DATE = re.compile(r"(\d\d)([-/.])(0[1-9]|1[0-2])\2(0[1-9]|[12]\d|3[01])\b")
"""Such as 24-02-10, which may start with the year."""
UNITS_PER_DAY = 86_400 * 1000 ** np.arange(4)
"""Unix time is in seconds, milliseconds, microseconds or nanoseconds. Until 2243, its size tells
which."""
UNIX_DAYS = 7305, 25_567
"""From 1990 to 2040. A column is Unix time only if all its numbers fall in these days."""
LATER_UNIX_DAYS = 3652, 47_482
"""From 1980 to 2100. Excel's day numbers and such digits as 20240131 are earlier than that in any
unit."""


@dataclass(frozen=True)
class Date(ColumnKind):
    """A cell is parsed to the days since 1970, on the clock that training had."""

    NAME = "date"

    cycles: list[str]
    day_first: bool | None = None
    """Whether the day comes first in a spelling such as 01/02/2024, if training had that
    spelling."""
    per_day: int | None = None
    """The unit of Unix time in training, if the column is such."""
    marks_missing: bool = False
    zone: str | None = None
    """The one time zone that training had. Later times are converted to it."""
    offsets: list[str] | None = None
    """Where training had several offsets from UTC, each cell stays on its own clock. A new one is
    refused."""

    @classmethod
    def detect(cls, column: Column) -> Self | None:
        if column.plain is not None:
            unit = unix_unit(column.plain) if TIME_NAME.fullmatch(column.name) else None
            return cls([], per_day=unit, zone="UTC")._with_cycles(column) if unit else None
        if column.is_declared_category:
            return None
        if _moments(column) is not None:
            return cls(
                [], zone=getattr(getattr(column.array, "type", None), "tz", None)
            )._with_cycles(column)
        texts = [as_text(cell) for cell in column.counts]
        dates = sum(
            count for cell, count in column.counts.items() if TIMESTAMP.fullmatch(as_text(cell))
        )
        if dates <= MIN_DATE_SHARE * column.counts.total():
            return None
        orders = _orders(column)
        if any(map(VERSION.fullmatch, texts)) and (orders[False] or not orders[True]):
            return None
        in_doubt = (
            "the day or the month" if orders[None] and not (orders[True] or orders[False]) else None
        )
        if doubt := "the year or the day" if cls.may_start_with_year(texts) else in_doubt:
            example = next(filter(DAY_AND_MONTH.match, texts))
            raise ValueError(
                f"In column {column.name!r}, {example!r} may start with {doubt}. "
                "Write the dates as 2024-01-31, or give the column to --ignore."
            )
        kind = cls([], orders[True] >= orders[False] if orders else None)
        offsets = sorted(set(map(_offset, filter(TIMESTAMP.fullmatch, texts))))
        if len(offsets) > 1:
            return replace(kind, offsets=offsets)._with_cycles(column)
        return replace(kind, zone=offsets[0] or None)._with_cycles(column)

    @staticmethod
    def may_start_with_year(texts: list[str]) -> bool:
        """Whether all can, and their first number does not vary far more than their last, as days
        would."""
        matches = [SHORT_DATE.match(text) for text in texts if DAY_AND_MONTH.match(text)]
        firsts, lasts = ({match[place] for match in matches if match} for place in (1, 4))
        return bool(matches) and all(matches) and len(firsts) < 2 * len(lasts)

    def _with_cycles(self, column: Column) -> Self | None:
        days, _ = self.parse(column)
        known = days[~np.isnan(days)]
        span = np.ptp(known) + 1 if known.size else 0
        cycles = [name for name, period in PERIODS.items() if span >= MIN_COVERED * period]
        # Without a time of day there is no hour.
        cycles = cycles if (known % 1).any() else cycles[1:]
        missing = can_learn_missing(len(days) - len(known), len(days))
        return replace(self, cycles=cycles, marks_missing=missing) if cycles else None

    @property
    def roles(self) -> list[Role]:
        return [Role.AUXILIARY] * (2 * len(self.cycles) + self.marks_missing)

    @property
    def suffixes(self) -> list[str]:
        waves = [f"_{cycle}_{wave}" for cycle in self.cycles for wave in ("sin", "cos")]
        return waves + ["_missing"] * self.marks_missing

    def parse(self, column: Column) -> Parsed:
        if self.per_day and column.plain is not None:
            days = self.unix_days(column.plain)
            wrong = np.flatnonzero(_is_implausible(days)).tolist()
            return days, {row: _no_unix_time(column.plain[row]) for row in wrong}
        moments = _moments(column)
        if (
            moments is not None
            and not self.offsets
            and (moments.dt.tz or not self.zone or self.per_day)
        ):
            if self.zone and moments.dt.tz:
                moments = moments.dt.tz_convert(self.zone)
            days = (moments.dt.tz_localize(None) - EPOCH) / pd.Timedelta(days=1)
            return days.to_numpy(float, na_value=np.nan), {}
        orders = _orders(column)
        day_first = self.day_first
        # Another spelling.
        if day_first is None or orders[not day_first] > max(1, orders[day_first]):
            proven = [order for order in (True, False) if orders[order]]
            day_first = proven[0] if len(proven) == 1 else None
        year_in_doubt = self.day_first is None and self.may_start_with_year(
            list(map(as_text, column.counts))
        )
        return column.parse_each(lambda cell: self._days(as_text(cell), day_first, year_in_doubt))

    def unix_days(self, times: Any) -> Any:
        return times / UNITS_PER_DAY[np.searchsorted(100_000 * UNITS_PER_DAY[:-1], np.abs(times))]

    def _days(self, text: str, day_first: bool | None, year_in_doubt: bool) -> float:
        if text.lower() in MISSING_AMONG_NUMBERS:
            return np.nan
        if self.per_day and text.isdecimal():
            if _is_implausible(days := self.unix_days(float(text))):
                raise ValueError(_no_unix_time(float(text)))
            return days
        if numbers := DAY_AND_MONTH.match(text):
            if year_in_doubt:
                raise ValueError(f"{text!r} may start with the year or the day")
            order = _order(numbers)
            if order is None and day_first is None and int(numbers[1]) != int(numbers[3]):
                raise ValueError(f"{text!r} may start with the day or the month")
            if None not in (order, day_first) and order != day_first:
                raise ValueError(
                    f"{text!r} does not start with the {'day' if day_first else 'month'}"
                )
        try:
            if not TIMESTAMP.fullmatch(text):
                raise ValueError
            moment = _moment(text, bool(numbers and (day_first or order)))
        except (ValueError, OverflowError):
            raise ValueError(f"{text[:40]!r} is not a date or a time") from None
        if self.zone and moment.tzinfo:
            moment = pd.Timestamp(moment).tz_convert(self.zone).to_pydatetime()
        elif (self.zone and not self.per_day) or (
            self.offsets and _offset(text) not in self.offsets
        ):
            had = self.zone or ", ".join(filter(None, self.offsets or ()))
            raise ValueError(
                f"{text!r} has no time zone that training had ({had}), so its hour cannot be told"
            )
        return (moment.replace(tzinfo=None) - EPOCH) / datetime.timedelta(days=1)

    @classmethod
    def module(cls, columns: Sequence[Self]) -> nn.Module:
        sources, places = feature_sources(columns)
        days: list[float] = []
        for column in columns:
            days += [PERIODS[cycle] for cycle in column.cycles for _ in ("sin", "cos")]
            days += [0.0] if column.marks_missing else []
        periods = torch.tensor(days, dtype=torch.float64, device="cpu")
        return Circles(sources=sources, periods=periods, turns=places % 2 / 4)

    def invert(self, features: Tensor) -> Tensor:
        days = torch.linspace(*UNIX_DAYS, len(features), dtype=torch.float64)
        return days if "hour" in self.cycles else days.round()

    def metadata(self) -> dict[str, Any]:
        return {"units": "days since 1970-01-01"} | ({"zones": self.zone} if self.zone else {})

    def summary(self) -> str:
        return f"Dates ({', '.join(self.cycles)})"


class Circles(FittedModule):
    sources: Tensor
    periods: Tensor
    """`[features]`, in days; 0 for the mark of missing values."""
    turns: Tensor
    """A quarter for the cosines."""

    def forward(self, numbers: Tensor) -> Tensor:
        days = numbers[:, self.sources]
        periods = self.periods.to(numbers.dtype)
        phases = torch.where(periods > 1, days.floor(), days) / periods.clamp(min=1)
        waves = (
            ((phases - phases.floor() + self.turns) * (2 * math.pi)).float().sin().to(days.dtype)
        )
        return torch.where(
            periods > 0, waves.masked_fill(days.isnan(), 0), days.isnan().to(days.dtype)
        )


def is_in_order(days: np.ndarray) -> bool:
    """Whether nearly every change of date goes one way. So it does where each sensor has its own
    rows."""
    steps = np.sign(np.diff(days[~np.isnan(days)]))
    changes = np.count_nonzero(steps)
    return bool(changes >= MIN_CHANGES and abs(steps.sum()) >= IN_ORDER * changes)


def unix_unit(times: np.ndarray) -> int | None:
    """The unit in which all these numbers are plausible as Unix time, if there is one."""
    days = times[~np.isnan(times), None] / UNITS_PER_DAY
    fits = UNITS_PER_DAY[((UNIX_DAYS[0] < days) & (days < UNIX_DAYS[1])).all(0)]
    return int(fits[0]) if len(fits) == 1 else None


def _is_implausible(days: Any) -> Any:
    return (days < LATER_UNIX_DAYS[0]) | (days > LATER_UNIX_DAYS[1])


def _no_unix_time(number: float) -> str:
    return f"{number:.19g} is no Unix time from 1980 to 2100, and training had Unix time here"


def _moments(column: Column) -> pd.Series | None:
    """The cells as timestamps, if they are typed as dates, or are ISO 8601 without a zone."""
    if isinstance(column.cells.dtype, pd.PeriodDtype):
        return column.cells.dt.to_timestamp()
    if (array := column.array) is None:
        return None
    if not (column.is_text or pa.types.is_timestamp(array.type) or pa.types.is_date(array.type)):
        return None
    if column.cells.dtype == object and pa.types.is_timestamp(array.type):
        return (
            None  # Each cell may have a zone of its own, and Arrow would give them all the first's.
        )
    try:
        return array.cast(
            pa.timestamp("us", getattr(array.type, "tz", None)), safe=False
        ).to_pandas()
    except pa.ArrowInvalid:
        return None


def _offset(text: str) -> str:
    """A cell's offset from UTC, as in "+09:00"; or "" if it has none."""
    found = OFFSET.search(text)
    return f"{found[2] or '+'}{found[3] or '00'}:{found[4] or '00'}" if found else ""


def _moment(text: str, day_first: bool) -> datetime.datetime:
    try:
        return datetime.datetime.fromisoformat(text)
    except ValueError:
        # dateutil takes GMT+2 for two hours behind.
        text = re.sub(r"(?i)(utc|gmt)\s?(?=[-+])", "", text)
        return parser.parse(text, default=EPOCH, dayfirst=day_first)


def _order(numbers: re.Match[str]) -> bool | None:
    """Whether the day comes first, if a number is too large for a month."""
    return True if int(numbers[1]) > 12 else False if int(numbers[3]) > 12 else None


def _orders(column: Column) -> Counter[bool | None]:
    """How many cells prove each order. Under None are those that would change with it."""
    orders = Counter[bool | None]()
    for cell, count in column.counts.items():
        if (numbers := DAY_AND_MONTH.match(as_text(cell))) and int(numbers[1]) != int(numbers[3]):
            orders[_order(numbers)] += count
    return orders
