"""Labels as text: matching them across files, and ordering them for people."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from softmmp_torch.checks import MAX_CLASSES, check_limit, listed, warn
from softmmp_torch.features.tables.cells import (
    LETTERED_MISSING,
    looks_numeric,
    one_spelling,
    value_key,
)

SIGNS = re.compile(r"\W+|\.\w+")
"""A label of punctuation, or the suffix of a file."""

log = logging.getLogger(__name__)


def match_labels(labels: np.ndarray, known: np.ndarray) -> np.ndarray:
    """`labels` as text. One that the model lacks takes the spelling of the one class that it must
    mean."""
    distinct, which = np.unique(labels.astype(str), return_inverse=True)
    check_limit("labels (does --label name the right column?)", len(distinct), MAX_CLASSES)
    classes = known.astype(str).tolist()
    matched = _respelled(distinct.tolist(), classes, label_value)
    loosely = _respelled(
        matched, classes, lambda name: name.rstrip(". ").casefold() if name[1:] else name
    )
    if changed := [
        f"{old!r} as {new!r}" for old, new in zip(matched, loosely, strict=True) if old != new
    ]:
        log.warning(
            "Some labels match no training label as written. Reading %s.", ", ".join(changed[:12])
        )
    if not set(loosely) & set(classes):
        raise ValueError(
            f"The data's labels ({listed(loosely)}) are not the model's ({listed(classes)})."
        )
    return np.array(loosely)[which]


def _respelled(labels: list[str], classes: list[str], key: Callable[[str], Any]) -> list[str]:
    spellings: dict[Any, list[str]] = {}
    for name in classes:
        spellings.setdefault(key(name), []).append(name)
    return [same[0] if len(same := spellings.get(key(name), [])) == 1 else name for name in labels]


def find_label(label: Any, classes: np.ndarray) -> int | None:
    """The place of the class that a setting names: by its text, as overrides have it, or by
    value."""
    texts = classes.astype(str).tolist()
    if str(label) in texts:
        return texts.index(str(label))
    values = list(map(label_value, texts))
    wanted = label_value(str(label))
    return values.index(wanted) if values.count(wanted) == 1 else None


def unified(labels: np.ndarray) -> np.ndarray:
    """Labels as text, with one spelling for each value: files may differ in 1, 1.0 and True."""
    distinct, which = np.unique(labels, return_inverse=True)
    return np.array(one_spelling(distinct.tolist()))[which]


def with_one_accent_form(labels: np.ndarray, classes: Collection[Any] = ()) -> np.ndarray:
    """Give one spelling to the labels that differ only in whether their accents are composed.

    That is the spelling of the `classes`, or else the shortest. Other labels stay as they are.
    """
    if labels.dtype.kind not in "OU":
        return labels
    texts = [label for label in pd.unique(labels.ravel()) if isinstance(label, str)]
    known = [name for name in classes if isinstance(name, str)]
    spellings: dict[str, str] = {}
    for text in known + sorted(texts, key=len):
        spellings.setdefault(unicodedata.normalize("NFC", text), text)
    respelled = labels.astype(object)
    for text in set(texts).difference(known, spellings.values()):
        respelled[labels == text] = spellings[unicodedata.normalize("NFC", text)]
    return respelled if labels.dtype == object else respelled.astype(str)


def missing_marks(labels: np.ndarray, classes: Collection[Any] = ()) -> list[str]:
    """Find the labels that are SAS's or Stata's missing values: `.`, and `.a` to `.z`.

    A model's `classes` are never such. Without a model, the marks are classes if fewer than two
    others would be left, or if another is of their kind, as `,` and `.py` are.
    """
    if labels.dtype.kind not in "OU":
        return []
    texts = set(map(str, pd.unique(labels)))
    marks = {text for text in texts if text == "." or text.lower() in LETTERED_MISSING}
    if len(classes):
        return sorted(marks.difference(classes))
    others = texts - marks
    has_signs = any(SIGNS.fullmatch(text) and not looks_numeric(text) for text in others)
    return [] if has_signs or len(others) < 2 else sorted(marks)


def warn_of_missing_marks(labels: np.ndarray) -> None:
    """Warn of labels from Python that a file's reader would take for missing values."""
    if marks := missing_marks(labels):
        warn(
            f"These labels are learned as classes: {listed(marks)}. "
            "If they are SAS's or Stata's missing values, leave those samples out."
        )


def typed(labels: np.ndarray) -> np.ndarray:
    """Text as whole numbers or booleans, if that is exactly how all of it is written: 007 stays
    text."""
    distinct, which = np.unique(labels, return_inverse=True)
    texts = distinct.tolist()
    readers: list[Callable[[str], Any]] = [int, float, {"True": True, "False": False}.__getitem__]
    for read in readers:
        with suppress(ValueError, KeyError):
            values = [read(text) for text in texts]
            if list(map(str, values)) == texts and all(
                abs(v) < 2**53 and v % 1 == 0 for v in values
            ):
                return np.array(values)[which]
    return labels


def look_alikes(labels: list[str]) -> list[str]:
    """The labels that another equals but for capitals, the encoding of accents or a number's
    form."""
    normal = (unicodedata.normalize("NFKC", label) for label in labels)
    # Single letters are often meant to differ by their case alone.
    keys = [label_value(label.casefold() if len(label) > 1 else label) for label in normal]
    counts = Counter(keys)
    return [label for label, key in zip(labels, keys, strict=True) if counts[key] > 1]


def label_value(label: str) -> str:
    """A later label's `value_key`, which also forgives "+7" and "7.00" for 7. "007" is a name."""
    whole = re.fullmatch(r"([-+]?(?:0|[1-9]\d{0,18}))(\.0*)?", label)
    return str(int(whole[1])) if whole else value_key(label)


def natural_order(label: str) -> tuple[list[Any], str]:
    """A sort key that puts "2" before "10"."""
    parts = re.split(r"(\d{1,18})", label)
    return [int(part) if odd % 2 else part for odd, part in enumerate(parts)], label


def class_number(label: Any, classes: np.ndarray, setting: str) -> int:
    if (place := find_label(label, classes)) is None:
        raise ValueError(
            f"{setting} names {label!r}, but the classes are {listed(classes.tolist())}."
        )
    return place
