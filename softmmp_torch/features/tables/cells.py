"""What a table's cells say: a gap, a number in one of its spellings, or a category."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

GAPS = {"", "?", "NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NaN", "nan", "NULL", "null", "None"}
"""What pandas takes for a gap, and ARFF's mark. A file and its DataFrame must agree on these."""
GAPS_AMONG_NUMBERS = {gap.lower() for gap in GAPS} | {
    "-",
    "--",
    "\N{EN DASH}",
    ".",
    "n.a.",
    "missing",
    "unknown",
}
"""In any case. Among categories these are values like any other."""

SPELLED = re.compile(
    r"(?P<sign>[-+]?)(?P<before>[$€£¥]?)\s?(?P<digits>[-+]?(?:"
    r"[1-9]\d{0,2}(?:[,.'\u2019\s]\d{3})+(?:[.,]\d+)?|\d*[.,]?\d+(?:[eE][-+]?\d+)?"
    r"))\s?(?P<after>(?:[^\W\d]|[%°$€£¥])(?:[^\W\d]|[/²³]){0,9}\.?)?"
)
"""A number with marks between its thousands, a decimal comma, a currency or a unit."""
WITH_POINT = re.compile(r"[-+]?(?:[1-9]\d{0,2}(?:[,'\u2019\s]\d{3})+|\d*)(?:\.\d+)?(?:[eE][-+]?\d+)?")
AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def distinct_cells(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """The column as places in a list of texts, so that each distinct cell is looked at once."""
    try:
        places, cells = pd.factorize(column)
    except TypeError:  # Lists and the like have no hash.
        places, cells = pd.factorize(column.map(str))
    return places, [*map(_as_text, cells), ""]  # A gap's place is -1.


def _as_text(cell: Any) -> str:
    text = cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)
    return text.strip().replace("\N{MINUS SIGN}", "-")


def as_category(text: str) -> str:
    """One spelling for what tools write in several: 1 and 1.0, True and TRUE, a gap and its marks."""
    if text in GAPS:
        return ""
    if text.lower() in ("true", "false"):
        return str(int(text.lower() == "true"))
    whole = re.fullmatch(r"\+?(-?)0*(\d+)(?:\.0*)?", text)
    return whole[1] + whole[2] if whole else text if (number := plain_number(text)) is None else repr(number)


def plain_number(text: str) -> float | None:
    try:
        return None if "_" in text else float(text)
    except ValueError:
        return None


def unit_of(text: str) -> str | None:
    """What stands round a number: "" for a bare one, and None if the text is no number."""
    if plain_number(text) is not None:
        return ""
    match = SPELLED.fullmatch(text)
    return match and match["before"] + (match["after"] or "")


def groups_thousands(text: str) -> bool:
    """Whether the text shows that its column's commas stand between thousands."""
    match = SPELLED.fullmatch(text)
    if not match or "," not in match["digits"] or not WITH_POINT.fullmatch(match["digits"]):
        return False
    return not AMBIGUOUS.fullmatch(match["digits"]) or match["before"] in ("$", "£")


def as_number(text: str, unit: str, grouped: bool) -> float:
    """NaN for a gap. What is no number in this unit, or could be two, is a `ValueError` that says why."""
    if text.lower() in GAPS_AMONG_NUMBERS:
        return np.nan
    if (number := plain_number(text)) is not None:
        return number
    if text.lower() in ("true", "false"):
        return float(text.lower() == "true")
    if not (match := SPELLED.fullmatch(text)) or (unit_of(text) and not unit):
        raise ValueError(f"{text[:40]!r} is not a number")
    if unit_of(text) not in ("", unit):
        raise ValueError(f"{text!r} is not in the column's unit, {unit!r}")
    digits = match["digits"]
    if not WITH_POINT.fullmatch(digits) or (AMBIGUOUS.fullmatch(digits) and not grouped):
        raise ValueError(f"the comma in {text!r} may mark thousands or decimals")
    return float(re.sub(r"[,'\u2019\s]", "", digits)) * (-1 if match["sign"] == "-" else 1)


def parse_each(column: pd.Series, parse: Callable[[str], float]) -> tuple[np.ndarray, dict[int, str]]:
    """`ColumnKind.parse` from a parser of one text, which raises a `ValueError` for a bad one."""
    places, texts = distinct_cells(column)
    numbers, complaints = np.full(len(texts), np.nan), {}
    for place, text in enumerate(texts):
        try:
            numbers[place] = parse(text)
        except ValueError as error:
            complaints[place] = str(error)
    wrong = np.flatnonzero(np.isin(places, list(complaints))).tolist() if complaints else []
    return numbers[places], {row: complaints[places[row]] for row in wrong}
