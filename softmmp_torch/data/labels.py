"""Labels as text: matching them across files, and ordering them for people."""

import re
import unicodedata
from collections import Counter
from typing import Any

import numpy as np

from softmmp_torch.limits import MOST_CLASSES, check_limit


def match_labels(labels: np.ndarray, known: np.ndarray) -> np.ndarray:
    """`labels` as text. One that the model lacks takes the spelling of the one class of equal value."""
    distinct, which = np.unique(labels.astype(str), return_inverse=True)
    check_limit("labels (does --label name the right column?)", len(distinct), MOST_CLASSES)
    spellings: dict[Any, list[str]] = {}
    for name in known.tolist():
        spellings.setdefault(_value(name), []).append(name)
    matched = [
        same[0] if len(same := spellings.get(_value(name), [])) == 1 else name for name in distinct.tolist()
    ]
    if not set(matched) & set(known.tolist()):
        raise ValueError(
            f"The data's labels ({listed(matched)}) are not the model's ({listed(known.tolist())})."
        )
    return np.array(matched)[which]


def look_alikes(labels: list[str]) -> list[str]:
    """The labels that another equals but for capitals, the encoding of accents or a number's form."""
    normal = (unicodedata.normalize("NFKC", label) for label in labels)
    # Single letters are often meant to differ by their case alone.
    keys = [_value(label.casefold() if len(label) > 1 else label) for label in normal]
    counts = Counter(keys)
    return [label for label, key in zip(labels, keys, strict=True) if counts[key] > 1]


def listed(names: list[str]) -> str:
    """Names for a message: quoted, and with a count of those that do not fit."""
    return ", ".join(map(repr, names[:12])) + (f" and {len(names) - 12} more" if len(names) > 12 else "")


def _value(label: str) -> Any:
    """7 for "7", "+7" and "7.0", which tools write for the same number. "007" is a name."""
    whole = re.fullmatch(r"([-+]?(?:0|[1-9]\d{0,18}))(\.0*)?", label)
    return int(whole[1]) if whole else label


def natural_order(label: str) -> tuple[list[Any], str]:
    """A sort key that puts "2" before "10"."""
    parts = re.split(r"(\d{1,18})", label)
    return [int(part) if odd % 2 else part for odd, part in enumerate(parts)], label
