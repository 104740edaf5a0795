"""Deciding once, from the training table, what each column is: a number, a category or of no use."""

import re
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from pandas.api import types

from softmmp_torch.features.tables import cells

MAX_CATEGORIES = 64
"""A column's rarer values share one feature with those that training never saw."""
FEW = 10
"""So few distinct values may be codes, even if most of them are numbers: 2, 3, 4 and "5 or more"."""
MIN_ROWS = 20
"""In fewer rows, values may all differ by chance."""

ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|uid|index|idx|row|no|nr|key)\.?|unnamed: 0|id[\W_].*)|.*[a-z]I[dD]")
TIME_NAME = re.compile(r"(?i).*(time|date|epoch|_at$).*")
MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
TIMESTAMP = re.compile(
    rf"(?i)(\w{{3,9}},? )?(\d{{1,4}}[-/.]\d\d?[-/.]\d{{2,4}}|\d{{4}}[-/]\d\d?[-/]\d|\d\d?:\d\d"
    rf"|\d\d?[- ]{MONTH}[- ]\d\d|{MONTH} \d\d?,? \d{{4}}).*"
)


@dataclass(frozen=True)
class Treatment:
    """What becomes of one column."""

    kind: str
    """"number", "category" or "unused"."""
    reason: str = ""
    """Why it is unused."""
    unit: str = ""
    grouped: bool = False
    """Whether commas stand between thousands."""
    gaps: bool = False
    """Whether training saw gaps among the numbers. If so, a second feature marks them."""
    categories: list[str] = field(default_factory=list)

    @property
    def width(self) -> int:
        return {"number": 1 + self.gaps, "category": len(self.categories) + 1, "unused": 0}[self.kind]


def judge(column: pd.Series, name: str, wanted: str | None) -> Treatment:
    """The treatment of `column`. `wanted` is the user's own choice of its kind."""
    if wanted == "category" or (not wanted and isinstance(column.dtype, pd.CategoricalDtype)):
        return _category(column)
    if types.is_numeric_dtype(column):
        reason = None if wanted else _why_not_a_measure(column.dropna().to_numpy(float), name)
        return Treatment("unused", reason) if reason else Treatment("number", gaps=bool(column.hasnans))

    places, texts = cells.distinct_cells(column)
    counts: Counter[str] = Counter()
    for text, count in zip(
        texts, np.bincount(places % len(texts), minlength=len(texts)).tolist(), strict=True
    ):
        counts[text] += count
    filled = Counter({t: n for t, n in counts.items() if t.lower() not in cells.GAPS_AMONG_NUMBERS})
    gaps, total = filled.total() < len(column), filled.total()
    if not wanted and 10 * sum(n for t, n in filled.items() if TIMESTAMP.fullmatch(t)) > 9 * total:
        return Treatment("unused", "dates or times")

    units = {text: unit for text in filled if (unit := cells.unit_of(text)) is not None}
    if wanted or _holds_numbers(filled, units):
        bare = [number for text in units if (number := cells.plain_number(text)) is not None]
        if not wanted and len(bare) == total and (reason := _why_not_a_measure(np.array(bare), name)):
            return Treatment("unused", reason)
        by_unit = Counter(unit for text, unit in units.items() for _ in range(min(filled[text], 100)))
        unit = by_unit.most_common(1)[0][0] if units else ""
        return Treatment("number", unit=unit, grouped=any(map(cells.groups_thousands, units)), gaps=gaps)
    if len(filled) > max(MIN_ROWS, total / 2) or len(filled) == total >= FEW:
        return Treatment("unused", "IDs or free text, as most of its values differ")
    return _category(column) if total else Treatment("unused", "empty")


def _holds_numbers(filled: Counter[str], units: dict[str, str]) -> bool:
    """Whether the cells that are no numbers, or have another unit, must be mistakes."""
    total, words = filled.total(), filled.keys() - units.keys()
    strays, kinds = sum(filled[word] for word in words), len(set(units.values()))
    if 2 * strays >= total:
        return False
    if len(units) > FEW:  # Many kinds of words or of units make codes, such as tickets or seats.
        return (len(words) <= FEW or strays <= total / 20) and kinds <= FEW // 2
    usual = Counter(units.values()).most_common(1)[0][0]
    strays += sum(filled[text] for text, unit in units.items() if unit != usual)
    return strays <= max(1, total / 100)


def _why_not_a_measure(values: np.ndarray, name: str) -> str | None:
    if not len(values):
        return "empty"
    if len(values) < MIN_ROWS or not np.isfinite(values).all() or (values != values.round()).any():
        return None
    distinct = len(pd.unique(values))
    if TIME_NAME.fullmatch(name) and values.min() > 1e8:
        return "dates or times"
    if ID_NAME.fullmatch(name) and distinct > 0.8 * len(values):
        return "IDs, by its name"
    if distinct == len(values) and np.mean(np.diff(np.sort(values)) == 1) > 0.5:
        return "IDs, as it numbers the rows"
    return None


def _category(column: pd.Series) -> Treatment:
    places, texts = cells.distinct_cells(column)
    counts = pd.Series([cells.as_category(text) for text in texts]).iloc[places].value_counts()
    commonest = sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))[:MAX_CATEGORIES]
    return Treatment("category", categories=sorted(str(value) for value, _ in commonest))
