"""The largest data that training accepts. Each limit is checked before memory is allocated for it."""

MAX_VALUES = 1_000_000_000
"""Samples × columns, distorted copies included."""
MAX_PAIRS = 250_000_000
"""Samples × classes, distorted copies included."""
MAX_COLUMNS = 100_000
MAX_CLASSES = 2000
MAX_FEATURES = 1024
"""Principal components kept."""


def check_limit(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise ValueError(f"There are {count:,} {what}, over the limit of {limit:,}.")
