"""Tables whose cells have types of their own: Parquet, JSON Lines and ARFF."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from softmmp_torch.features.layout import folded
from softmmp_torch.features.tables.frames import as_frame, check_calendar, flattened
from softmmp_torch.readers.files import open_text
from softmmp_torch.readers.grid import PREVIEW, Block, Grid, Row
from softmmp_torch.readers.headers import LABEL_NAMES
from softmmp_torch.readers.samples import Query

JSON_SUFFIXES = ".jsonl", ".ndjson", ".json"
MAX_KEYS_PER_CELL = 100
"""Keys that nearly every row lacks would make a huge, empty table of a small file."""
TOKEN = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|%.*|[{},]|[^\s{},%]+""")
ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}


def is_parquet(path: Path) -> bool:
    """Tell a Parquet file by its first bytes, whatever its name. A pipe cannot be looked into."""
    if path.suffix.lower() == ".parquet" or not path.is_file():
        return path.suffix.lower() == ".parquet" and path.is_file()
    with path.open("rb") as file:
        # The magic number, and the start of a page.
        return file.read(5) in (
            b"PAR1\x15",
            b"PAR1\x19",
        )


class Parquet(Grid):
    def __init__(self, path: Path, query: Query, stack: ExitStack) -> None:
        # Spark's timestamps would be read as nanoseconds, which wrap round after the year 2262.
        options = {"buffer_size": 2**20, "pre_buffer": False, "coerce_int96_timestamp_unit": "us"}
        self.file = stack.enter_context(parquet.ParquetFile(path, **options))
        schema = self.file.schema_arrow
        self.asked = asked_for(query)
        # pandas stores its index as columns. They are no features, but may be asked for by name.
        index = (schema.pandas_metadata or {}).get("index_columns", [])
        self.stored = [
            name for name in schema.names if name not in index or folded(name) in self.asked
        ]
        empty = flattened(schema.empty_table().select(self.stored), self.asked)
        first = next(self._batches(PREVIEW, None), empty)
        check_calendar(first)
        rows = zip(*(column.to_pylist() for column in first.columns), strict=True)
        super().__init__(path, enumerate(map(list, [first.column_names, *rows])))

    def count_rows(self, most: int) -> int:
        return self.file.metadata.num_rows

    def blocks(self, first: int, width: int, size: int) -> Iterator[Block]:
        # A list's numbers count too.
        numbers = sum(
            len(cell) for _, row in self.preview[1:2] for cell in row if isinstance(cell, list)
        )
        sizes = [
            self.file.metadata.row_group(group).num_rows
            for group in range(self.file.num_row_groups)
        ]
        groups = sorted(self.row_groups or range(len(sizes)))
        ends = list(itertools.accumulate(sizes, initial=1))
        rows = itertools.chain.from_iterable(
            range(ends[group], ends[group + 1]) for group in groups
        )
        for batch in self._batches(max(1, size * width // (width + numbers)), groups):
            cells = as_frame(batch)
            cells.columns = range(width)
            cells.index = np.fromiter(rows, int, len(batch))
            yield Block(cells, cells)

    def _batches(self, size: int, groups: list[int] | None) -> Iterator[pa.Table]:
        batches = self.file.iter_batches(size, groups, self.stored, use_threads=False)
        return (flattened(pa.table(batch), self.asked) for batch in batches)


class JsonLines(Grid):
    """An object on each line. Arrow's reader would turn zoned times to UTC, and give up at a bad
    line."""

    def __init__(self, path: Path, lines: Iterator[str], query: Query) -> None:
        self.faults = {}
        asked = asked_for(query)
        has_value: dict[str, bool] = {}
        n_rows = n_cells = 0
        with open_text(path) as again:  # A key may come late.
            for _, record in self._records(again, asked):
                n_rows = n_rows + 1
                n_cells = n_cells + len(record)
                for key, value in record.items():
                    has_value[key] = has_value.get(key, False) or value is not None
        structs = {key[:dot] for key in has_value for dot, mark in enumerate(key) if mark == "."}
        # A struct that is null is no column.
        names = [key for key in has_value if has_value[key] or key not in structs]
        most_keys = MAX_KEYS_PER_CELL * n_cells / max(1, n_rows)
        # A model needs only its own.
        if len(names) > most_keys and query.layout and query.layout.names:
            names = [name for name in names if folded(name) in asked] or names
        if len(names) > most_keys:
            raise ValueError(
                f"it has {len(names):,} keys, and a row has under one in {MAX_KEYS_PER_CELL} of "
                "them. Each key is a column: make values of such keys as IDs, "
                "or give their object to --ignore"
            )
        if self.faults and not names:
            raise ValueError("it is not JSON Lines, which has one object on each line")
        rows = (
            (number, list(map(record.get, names))) for number, record in self._records(lines, asked)
        )
        super().__init__(path, itertools.chain([(0, names)] if names else [], rows))

    def _records(
        self, lines: Iterator[str], asked: set[str]
    ) -> Iterator[tuple[int, dict[str, Any]]]:
        for number, line in enumerate(lines, start=1):
            record = None
            with suppress(json.JSONDecodeError):
                record = json.loads(line)
            if isinstance(record, dict):
                yield number, dict(_fields(record, "", asked))
            elif line.strip():
                self.faults[number] = "it is no JSON object"


def _fields(record: dict[str, Any], prefix: str, asked: set[str]) -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict) and folded(prefix + key) not in asked:
            yield from _fields(value, f"{prefix}{key}.", asked)
        else:
            yield prefix + key, value


def asked_for(query: Query) -> set[str]:
    """The names of the columns that are taken as they are, though they be an index or a struct."""
    names = [query.label, query.groups, *query.ignore, *query.keep, *LABEL_NAMES]
    if query.layout:
        names += [query.layout.label_name, *(query.layout.names or ())]
    return {folded(name) for name in names if name}


class Arff(Grid):
    """Weka's format. SciPy's and liac-arff's readers lack instance weights, and cells parted by
    spaces."""

    def __init__(self, path: Path, lines: Iterator[str]) -> None:
        tokens = ([word for word in TOKEN.findall(text) if word[0] != "%"] for text in lines)
        filled = ((number, words) for number, words in enumerate(tokens, start=1) if words)
        header = itertools.takewhile(
            lambda words: words[0].lower() != "@data", (own for _, own in filled)
        )
        attributes = [
            words[1:] for words in header if words[0].lower() == "@attribute" and len(words) > 2
        ]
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
            self.weights[number] = float(words[-2])
            words = words[:-3]
        values = [word for word in words if word not in "{},"]
        if words[0] == "{":
            given = dict(zip(map(int, values[::2]), values[1::2], strict=True))
            values = [given.get(place, zero) for place, zero in enumerate(self.zeros)]
        elif len(values) != len(self.zeros):  # Some cells are empty, or have spaces and no quotes.
            places = itertools.accumulate(word == "," for word in words)
            cells = itertools.groupby(zip(places, words, strict=True), itemgetter(0))
            parted = [" ".join(word for _, word in cell if word != ",") for _, cell in cells]
            values = parted if len(parted) >= len(self.zeros) else values
        return number, [None if value == "?" else _unquoted(value) for value in values]


def _unquoted(word: str) -> str:
    if len(word) < 2 or word[0] not in "'\"" or word[-1] != word[0]:
        return word
    return re.sub(r"\\(.)", lambda match: ESCAPES.get(match[1], match[1]), word[1:-1])
