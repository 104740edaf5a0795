"""Numbers as people write them in tables. What could mean two things is refused, never guessed."""

import math
import re
from collections.abc import Iterable
from typing import Any

GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
WITH_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
NUMERIC = re.compile(r"[-+−]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")


def looks_numeric(cell: Any) -> bool:
    return bool(NUMERIC.fullmatch(cell)) if isinstance(cell, str) else parse(cell, False) is not None


def uses_decimal_commas(cells: Iterable[Any]) -> bool:
    """Whether some comma can only be a decimal mark."""
    return any(isinstance(c, str) and WITH_COMMA.fullmatch(c) and not GROUPED.fullmatch(c) for c in cells)


def parse(cell: Any, decimal_commas: bool) -> float | None:
    """The cell's value, or None if it has no single finite one."""
    if isinstance(cell, str):
        if decimal_commas and "." in cell:
            return None
        cell = cell.replace("\N{MINUS SIGN}", "-").replace(",", "." if decimal_commas else ",")
    try:
        value = float(cell)
    except (TypeError, ValueError):
        return None
    return value if math.isfinite(value) else None


def complaint(cell: Any, decimal_commas: bool) -> str:
    """Why `parse` refused the cell, and what to do about it."""
    if cell == "":
        return "the cell is empty. Fill it in, or remove the row"
    if isinstance(cell, str) and looks_numeric(cell):
        if decimal_commas and "." in cell:
            return f"{cell!r} has a point, but other cells have decimal commas. Save it with one mark only"
        if "," in cell:
            return f"the comma in {cell!r} may mark thousands or decimals. Save it without commas"
    return f"{str(cell)[:40]!r} is not a finite number. A column that is no feature needs --label or --ignore"
