"""What a table's cell says: nothing, a text, or a number in one of its spellings."""

import datetime
import re
import string
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

MISSING = {"", "?", "NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NaN", "nan", "NULL", "null", "None"}
"""pandas' and ARFF's marks for a missing value. A file and its DataFrame must agree on these."""
LETTERED_MISSING = {f".{letter}" for letter in string.ascii_lowercase + "_"}
"""Stata's and SAS's further missing values, which SAS writes in capitals."""
MISSING_AMONG_NUMBERS = set(map(str.lower, MISSING)) | LETTERED_MISSING
MISSING_AMONG_NUMBERS |= {"-", "--", "\N{EN DASH}", ".", "n.a.", "missing", "unknown"}
"""Among numbers, these mark a missing value too, in any case. Among categories they are values."""
BOOLEANS = {"true": 1.0, "false": 0.0}

CURRENCY = r"[$¢-¥฿\u20a0-\u20c0]"
NUMBER = re.compile(
    rf"(?P<open>\()?(?P<sign>[-+]?)(?P<before>[A-Z]{{0,2}}{CURRENCY}|USD|EUR|GBP|CHF)?\s?(?P<late_sign>[-+]?)"
    r"(?P<digits>[.,]?\d+(?:[.,'\u2019\s]\d+)*\.?)(?P<exponent>[eE][-+]?\d+)?"
    rf"\s?(?P<after>(?:[^\W\d]|[%°]|{CURRENCY})(?:[^\W\d]|[/²³]){{0,9}}(?:(?<=[mt])[23])?\.?)?(?(open)\))"
)
"""With marks between its thousands, a decimal comma, a currency, a unit, or an accountant's
brackets."""
CENSORED = re.compile(r"(?:(?P<below><=?|≤)|>=?|≥)\s*(?P<limit>[^<>≤≥]+)")
"""A value that is only known to lie beyond a limit, such as a laboratory's `<0.5`."""
WHOLE = re.compile(r"\d*|[1-9]\d{0,2}(?:\D\d{2,3})*\D\d{3}")
WHOLE_AS_FLOAT = re.compile(r"(0|-?[1-9]\d*)\.0")
DURATION = re.compile(r"-?\d+ days?(,? \+?\d+:\d\d:\d\d(\.\d+)?)")
"""A duration as pandas writes a timedelta."""


@dataclass(frozen=True)
class Percent:
    """A workbook's cell that holds a share, and shows it in percent."""

    share: float

    def __str__(self) -> str:
        return f"{100 * self.share:.15g}%"


class Reading(NamedTuple):
    """A cell's value with each decimal mark, or None where it cannot have that mark."""

    with_point: float | None
    with_comma: float | None
    unit: str = ""
    side: int = 0
    """For a censored value, -1 or 1: it lies below or above this number."""

    @property
    def mark(self) -> str:
        """The decimal mark that it proves; "" if either gives one value, and "?" if they give
        two."""
        if self.with_point is None or self.with_comma is None:
            return "," if self.with_point is None else "."
        return "" if self.with_point == self.with_comma else "?"


def as_text(cell: Any) -> str:
    """A whole number that became a float, because another was missing, is written as it was."""
    if (
        isinstance(cell, float | np.floating)
        and float(cell).is_integer()
        and abs(float(cell)) < 2**63
    ):
        return str(int(cell))
    return (cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)).strip()


def value_key(cell: Any) -> str:
    """What the spellings of one value share, in a label, a group or a category alike.

    A whole number becomes 17.0 wherever its column has a missing value, and tools write booleans in
    several ways. An accent may be composed or not. Any other difference counts: 007 is not 7, and
    250.00 is not 250.0.
    """
    text = unicodedata.normalize("NFC", as_text(cell))
    if text.lower() in BOOLEANS:
        return f"{BOOLEANS[text.lower()]:g}"
    whole = WHOLE_AS_FLOAT.fullmatch(text)
    return whole[1] if whole else text


def value_keys(cells: Any) -> np.ndarray:
    """The `value_key` of each cell."""
    places, distinct = pd.factorize(cells)
    return np.array(list(map(value_key, distinct)), dtype=object)[places]


def one_spelling(texts: Sequence[str]) -> list[str]:
    """The texts, with each value in the shortest spelling that any of them has for it."""
    keys = list(map(value_key, texts))
    spellings: dict[str, str] = {}
    for _, text, key in sorted(zip(map(len, texts), texts, keys, strict=True)):
        spellings.setdefault(key, text)
    return [spellings[key] for key in keys]


def read_number(cell: Any) -> Reading | None:
    if isinstance(cell, Percent):
        return Reading(100 * cell.share, 100 * cell.share, "%")
    if isinstance(cell, datetime.timedelta | np.timedelta64):
        cell = pd.Timedelta(cell).total_seconds()
    if isinstance(cell, Real | Decimal):
        return Reading(float(cell), float(cell))
    text = as_text(cell).replace("\N{MINUS SIGN}", "-")
    if text.lower() in BOOLEANS or text.lower().lstrip("+-") in ("inf", "infinity"):
        return read_number(BOOLEANS[text.lower()] if text.lower() in BOOLEANS else float(text))
    if censored := CENSORED.fullmatch(text):
        limit = read_number(censored["limit"])
        return limit and limit._replace(side=-1 if censored["below"] else 1)
    if not (match := NUMBER.fullmatch(text)):
        return read_number(pd.Timedelta(text)) if DURATION.fullmatch(text) else None
    sign = "-" if match["open"] or "-" in match["sign"] + match["late_sign"] else ""
    point, comma = (_value(sign, match["digits"], mark, match["exponent"] or "") for mark in ".,")
    if point is not None and point != comma and match["before"] in ("$", "£", "¥", "₹"):
        comma = None  # Who writes these before a number has a decimal point.
    unit = (match["before"] or "") + (match["after"] or "")
    return None if point is None and comma is None else Reading(point, comma, unit)


def _value(sign: str, digits: str, mark: str, exponent: str) -> float | None:
    whole, _, fraction = digits.partition(mark)
    if (fraction and not fraction.isdecimal()) or not WHOLE.fullmatch(whole):
        return None
    return float(f"{sign}{''.join(filter(str.isdecimal, whole))}.{fraction}{exponent}")


def beyond(limit: float, side: int) -> float:
    """Return the number that stands for a censored value: half a last digit past its limit.

    So it is in order with the measured values, and is no outlier on any scale.

    >>> beyond(0.5, -1), beyond(90.0, 1)
    (0.45, 90.5)
    """
    decimals = np.format_float_positional(limit).partition(".")[2]
    return limit + side * 10.0 ** -len(decimals) / 2


def same_unit(unit: str) -> str:
    """One name for "month" and "months"."""
    return unit.rstrip(".").removesuffix("s") if len(unit) > 2 else unit


def looks_numeric(cell: Any) -> bool:
    """Whether it is a number with at most a sign for a unit, which no header would be."""
    if not isinstance(cell, str):
        return isinstance(cell, Real | Decimal | Percent)
    match = NUMBER.fullmatch(cell.replace("\N{MINUS SIGN}", "-"))
    return match is not None and not any(map(str.isalpha, match["after"] or ""))


def looks_censored(cell: Any) -> bool:
    """Tell whether a cell is such as `<0.5`, with a limit that `looks_numeric`."""
    match = CENSORED.fullmatch(cell) if isinstance(cell, str) else None
    return match is not None and looks_numeric(match["limit"])


def is_number_type(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
