"""Weka's ARFF: a header that declares the columns, then rows as in CSV."""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from softmmp_torch.data.delimited import Delimited, Line
from softmmp_torch.data.grid import PREVIEW, Block

QUOTED = "|".join(rf"{quote}(?:\\.|[^{quote}\\])*{quote}" for quote in "'\"")
ATTRIBUTE = re.compile(rf"(?i)@attribute\s+({QUOTED}|[^\s{{]+)\s*(\S.*)")
VALUE = rf"(?:{QUOTED}|[^,{{}}]*)"


def is_arff(path: Path) -> bool:
    return ".arff" in (suffix.lower() for suffix in path.suffixes)


class Arff(Delimited):
    def __init__(self, path: Path, lines: Iterable[Line]) -> None:
        lines = ((number, text.strip()) for number, text in lines if not text.lstrip().startswith("%"))
        header = [text for _, text in itertools.takewhile(lambda line: line[1].lower() != "@data", lines)]
        declared = [match for text in header if (match := ATTRIBUTE.fullmatch(text))]
        self.nominal = [position for position, match in enumerate(declared) if match[2].startswith("{")]
        # A sparse row leaves out zeros, which for a category means its first value.
        firsts = (re.match(rf"\{{\s*({VALUE})", match[2]) for match in declared)
        zeros = [first[1] if first else "0" for first in firsts]
        body = (
            (number, (_dense(text, zeros) if text.startswith("{") else text) + "\n") for number, text in lines
        )

        start = list(itertools.islice(body, PREVIEW))
        quote = (
            '"' if any(re.search(r'(^|[,{])\s*"', text) for text in [*header, *dict(start).values()]) else "'"
        )
        super().__init__(path, itertools.chain(start, body), delimiter=",", quotechar=quote, escapechar="\\")
        if declared:
            self.preview.insert(0, (0, [match[1].strip("'\"").replace("\\'", "'") for match in declared]))

    def blocks(
        self, first: int, width: int, rows: int, verbatim: Collection[int], used: Collection[int]
    ) -> Iterator[Block]:
        for block in super().blocks(first, width, rows, {*verbatim, *self.nominal}, used=()):
            for position in {*verbatim, *self.nominal}:
                values = block.cells[position].str.strip()
                block.cells[position] = values.mask(values == "?").astype(
                    object if position in verbatim else "category"
                )
            yield block


def _dense(text: str, zeros: list[str]) -> str:
    values = {int(place): value for place, value in re.findall(rf"(\d+)\s+({VALUE})", text)}
    return ",".join(values.get(place, zero) for place, zero in enumerate(zeros))
