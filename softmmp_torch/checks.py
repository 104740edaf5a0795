"""Checks of settings, with messages that name the setting and what it allows."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def check_number(
    name: str,
    value: Any,
    *,
    whole: bool = False,
    above: float = -math.inf,
    least: float = -math.inf,
    most: float = math.inf,
    words: Collection[str | None] = (),
) -> None:
    """Accept a finite number within the bounds, or one of `words`."""
    if isinstance(value, str | None) and value in words:
        return
    is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if is_number and above < value < math.inf and least <= value <= most:
        return
    bounds = {"above": above, "at least": least, "at most": most}
    limits = " and ".join(f"{word} {at:g}" for word, at in bounds.items() if math.isfinite(at))
    others = "".join(f"{word!r} or " for word in words)
    raise ValueError(f"{name} must be {others}a {'whole ' * whole}number, {limits}; got {value!r}.")
