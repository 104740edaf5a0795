"""How earlier versions chose each column's kind. Their checkpoints do not hold that choice."""

import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd

from softmmp_torch.features.tables.category import Category, value_text
from softmmp_torch.features.tables.cells import BOOLEANS, Percent, as_text
from softmmp_torch.features.tables.column import Column, ColumnKind
from softmmp_torch.features.tables.date import MONTH
from softmmp_torch.features.tables.number import Number, holds_numbers
from softmmp_torch.features.tables.unused import Unused

ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|uid|index|idx|row|no|nr|key)\.?|unnamed: 0|id[\W_].*)|.*[a-z]I[dD]")
TIME_NAME = re.compile(r"(?i).*(time|date|epoch|_at$).*")
TIMESTAMP = re.compile(
    rf"(?i)(\w{{3,9}},? )?(\d{{1,4}}[-/.]\d\d?[-/.]\d{{2,4}}|\d{{4}}[-/]\d\d?[-/]\d|\d\d?:\d\d"
    rf"|\d\d?[- ]{MONTH}[- ]\d\d|{MONTH} \d\d?,? \d{{4}}).*"
)
NO_NUMBER = re.compile(r"[(₹]|[a-z]\d$|days? ")


def kind_in_version_1(column: Column, wanted: type[ColumnKind] | None) -> ColumnKind:
    return _number(column)


def kind_in_version_2(column: Column, wanted: type[ColumnKind] | None) -> ColumnKind:
    if wanted or column.is_declared_category:
        return _number(column) if wanted is Number else _category(column)
    if column.plain is not None:
        return Unused("IDs, dates or nothing") if _is_no_measure(column) else _number(column)
    texts, total = Counter({as_text(cell): n for cell, n in column.counts.items()}), column.counts.total()
    if 10 * sum(n for text, n in texts.items() if TIMESTAMP.fullmatch(text)) > 9 * total:
        return Unused("dates or times")
    is_boolean = all(text.lower() in BOOLEANS for text in texts) and total < len(column.cells)
    if (
        holds_numbers(column)
        and not is_boolean
        and 2 * sum(map(bool, map(NO_NUMBER.search, texts))) < len(texts)
    ):
        numbers = Column(column.name, pd.Series(_number(column).parse(column)[0]))
        is_bare = not any(reading.unit for reading in column.readings.values())
        return Unused("IDs or dates") if is_bare and _is_no_measure(numbers) else _number(column)
    if len(texts) > max(20, total / 2) or len(texts) == total >= 10 or not total:
        return Unused("IDs, free text or nothing")
    return _category(column)


def _number(column: Column) -> Number:
    kind = Number.fit(
        replace(column, table=replace(column.table, stated_decimal=column.table.decimal or "."))
    )
    if column.plain is None and any(isinstance(cell, Percent) for cell in column.counts):
        kind = replace(kind, unit="")
    return replace(kind, gaps=bool(np.isnan(kind.parse(column)[0]).any()))


def _category(column: Column) -> Category:
    places, cells = column.distinct
    counts = Counter(np.array([value_text(as_text(cell)) for cell in cells], dtype=object)[places])
    return Category(sorted(sorted(counts, key=lambda name: (-counts[name], name))[:64]), by_value=True)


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
