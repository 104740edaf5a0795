"""Weka's ARFF: a header that declares the columns, then the rows.

SciPy's and liac-arff's readers lack instance weights, and cells that only spaces or tabs part.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from softmmp_torch.data.grid import Grid, Row

TOKEN = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|%.*|[{},]|[^\s{},%]+""")
ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}


class Arff(Grid):
    def __init__(self, path: Path, lines: Iterator[str]) -> None:
        tokens = (
            (number, [t for t in TOKEN.findall(text) if t[0] != "%"]) for number, text in enumerate(lines, 1)
        )
        filled = (line for line in tokens if line[1])
        header = itertools.takewhile(
            lambda words: words[0].lower() != "@data", (words for _, words in filled)
        )
        attributes = [words[1:] for words in header if words[0].lower() == "@attribute" and len(words) > 2]
        self.kinds = [words[1].lower() for words in attributes]
        # A sparse row leaves out zeros, which for a category means its first value.
        self.zeros = [words[2] if words[1] == "{" else "0" for words in attributes]
        names = [(0, [_unquoted(words[0]) for words in attributes])] if attributes else []
        super().__init__(path, itertools.chain(names, itertools.starmap(self._row, filled)))

    def column(self, position: int, cells: Sequence[Any]) -> Any:
        texts = super().column(position, cells)
        if self.kinds[position] == "{":
            return texts.astype("category")
        numbers = pd.to_numeric(texts, errors="coerce")
        is_numeric = self.kinds[position] in ("numeric", "real", "integer")
        return numbers if is_numeric and numbers.count() == texts.count() else texts

    def _row(self, number: int, words: list[str]) -> Row:
        if words[-3::2] == ["{", "}"] and len(words) > 3:
            self.weights[number], words = float(words[-2]), words[:-3]
        values = [word for word in words if word not in "{},"]
        if words[0] == "{":
            given = dict(zip(map(int, values[::2]), values[1::2], strict=True))
            values = [given.get(place, zero) for place, zero in enumerate(self.zeros)]
        elif len(values) != len(self.zeros):  # Some cells are empty, or have spaces and no quotes.
            cells = itertools.groupby(
                zip(itertools.accumulate(w == "," for w in words), words, strict=True), lambda p: p[0]
            )
            parted = [" ".join(word for _, word in cell if word != ",") for _, cell in cells]
            values = parted if len(parted) >= len(self.zeros) else values
        return number, [None if value == "?" else _unquoted(value) for value in values]


def _unquoted(word: str) -> str:
    if len(word) < 2 or word[0] not in "'\"" or word[-1] != word[0]:
        return word
    return re.sub(r"\\(.)", lambda match: ESCAPES.get(match[1], match[1]), word[1:-1])
