"""Checks of settings and of the limits on data, with messages that say what is allowed; and
warnings."""

import importlib
import math
import warnings
from collections.abc import Collection, Sequence
from numbers import Integral, Real
from typing import Any

# The largest data that training accepts. Each limit is checked before memory is allocated for it.
MAX_VALUES = 1_000_000_000
"""Samples × columns, distorted copies included."""
MAX_PAIRS = 250_000_000
"""Samples × classes, distorted copies included."""
MAX_COLUMNS = 100_000
MAX_CLASSES = 2000
MAX_FEATURES = 1024
"""Principal components kept."""

MIN_SUBJECTS = 10
"""A model holds no spread of fewer subjects than this, and no mean but that of a whole class."""


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def check_number(
    name: str,
    value: Any,
    *,
    integer: bool = False,
    above: float = -math.inf,
    min: float = -math.inf,
    max: float = math.inf,
    allow: Collection[str | None] = (),
) -> None:
    """Accept a finite number within the bounds, or one of the other values that `allow` lists."""
    if isinstance(value, str | None) and value in allow:
        return
    is_number = isinstance(value, Integral if integer else Real) and not isinstance(value, bool)
    if is_number and above < value < math.inf and min <= value <= max:
        return
    bounds = {"above": above, "at least": min, "at most": max}
    limits = " and ".join(f"{word} {at:g}" for word, at in bounds.items() if math.isfinite(at))
    others = "".join(f"{word!r} or " for word in allow)
    raise ValueError(
        f"{name} must be {others}{'a whole' if integer else 'a'} number, {limits}; got {value!r}."
    )


class DataWarning(UserWarning):
    """Something about the data that does not stop the work, but may spoil its result."""


def warn(message: str) -> None:
    warnings.warn(message, DataWarning, stacklevel=2)


def listed(names: Sequence[Any]) -> str:
    """Names for a message: quoted, and with a count of those that do not fit."""
    return ", ".join(map(repr, names[:12])) + (
        f" and {len(names) - 12} more" if len(names) > 12 else ""
    )


class MissingExtra(ImportError):
    """An optional dependency is not installed."""


def require(module: str, purpose: str, command: str) -> Any:
    """Import an optional dependency, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"{purpose} needs the package {error.name}. To install it: {command}"
        ) from None


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def check_limit(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise ValueError(f"There are {count:,} {what}, over the limit of {limit:,}.")
