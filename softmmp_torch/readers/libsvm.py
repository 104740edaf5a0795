"""LIBSVM's sparse text format: a label, then index:value pairs."""

import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from softmmp_torch.checks import MAX_COLUMNS, MAX_VALUES, check_limit
from softmmp_torch.features.layout import Layout
from softmmp_torch.readers.files import open_text
from softmmp_torch.readers.samples import BLOCK_VALUES, Query, Samples, numbered

SparseRow = tuple[int, str, dict[int, float]]


def is_libsvm(start: bytes) -> bool:
    return bool(
        re.search(rb"(?m)^[^\s,;#]*[ \t]+(qid:\d+[ \t]+)?\d+:[-+.\deE]+([ \t]+\d+:|\s*$)", start)
    )


def read_libsvm(path: Path, query: Query) -> Iterator[Samples]:
    layout = query.layout or _measure(path)
    if not layout.from_libsvm:
        layout = _match(path, len(layout.positions))
    column_of = {index: column for column, index in enumerate(layout.positions)}
    rows = _rows(path)
    while block := list(itertools.islice(rows, max(1, BLOCK_VALUES // len(column_of)))):
        x = np.zeros((len(block), len(column_of)))
        for row, (line, label, values) in zip(x, block, strict=True):
            if query.labelled and not label:
                raise ValueError(f"{path}, line {line}: the label is missing.")
            # An index that training never saw was constant there, and so has no say.
            known = [index for index in values if index in column_of]
            row[[column_of[index] for index in known]] = [values[index] for index in known]
        lines, labels, _ = zip(*block, strict=True)
        yield Samples(
            x, np.array(labels) if query.labelled else None, numbered(path, lines), layout
        )


def _measure(path: Path, in_memory: bool = True) -> Layout:
    """The file's layout, from one pass. Indices count from 1, unless the file uses 0."""
    first = 1
    last = 1
    samples = 0
    for _, _, values in _rows(path):
        first = min(first, *values, 1)
        last = max(last, *values, 1)
        samples = samples + 1
        check_limit(f"columns in {path}", last, MAX_COLUMNS)
        if in_memory:
            check_limit(f"values in {path}", last * samples, MAX_VALUES)
    return Layout(list(range(first, last + 1)), from_libsvm=True)


def _match(path: Path, features: int) -> Layout:
    """Decide where the indices start, for a model that was not trained on LIBSVM and cannot
    know."""
    seen = _measure(path, in_memory=False).positions
    if len(seen) > features:
        raise ValueError(f"{path} has {len(seen)} features, but the model needs {features}.")
    if seen[0] == 1 and seen[-1] < features:
        raise ValueError(
            f"{path} uses neither index 0 nor {features}, "
            "so its features could count from 0 or from 1. "
            f"To say which, add 0:0 or {features}:0 to a line."
        )
    return Layout(list(range(seen[0], seen[0] + features)), from_libsvm=True)


def _rows(path: Path) -> Iterator[SparseRow]:
    with open_text(path) as file:
        for line, text in enumerate(file, start=1):
            if not (words := text.partition("#")[0].split()):
                continue
            label = "" if ":" in words[0] else words.pop(0)
            yield line, label, dict(_pair(path, line, w) for w in words if not w.startswith("qid:"))


def _pair(path: Path, line: int, word: str) -> tuple[int, float]:
    index, _, value = word.partition(":")
    try:
        if index.isdigit() and math.isfinite(number := float(value)):
            return int(index), number
    except ValueError:
        pass
    raise ValueError(f"{path}, line {line}: {word!r} is not an index:value pair of finite numbers.")
