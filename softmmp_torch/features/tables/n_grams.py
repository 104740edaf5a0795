"""The hashing trick for text: count words, pairs of words, and runs of 3 to 5 characters.

All the texts are joined into one array of code points, so no Python loop visits an n-gram. Model
files hold these hashes, so they must never change.
"""

import re
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse

BUCKET_BITS = 20
BUCKETS = 2**BUCKET_BITS
FAMILIES = 2
"""Words and their pairs have the first `BUCKETS` columns, and runs of characters the next."""
RUN_LENGTHS = 3, 4, 5
SPACE = ord(" ")
GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)

Found = Iterator[tuple[np.ndarray, np.ndarray]]
"""Some n-grams at a time: the places where they start, and their hashes."""


def count_n_grams(texts: Sequence[str]) -> sparse.csr_array:
    """`[texts, FAMILIES · BUCKETS]`: how often each text has the n-grams of each bucket."""
    padded = [f" {text.lower()} " for text in texts]
    joined = "".join(padded)
    owners = np.repeat(np.arange(len(padded), dtype=np.int32), list(map(len, padded)))
    rows = []
    columns = []
    for family, found in enumerate([_words(joined, owners), _runs(joined)]):
        for starts, hashes in found:
            buckets = _mixed(hashes) >> np.uint64(64 - BUCKET_BITS)
            rows.append(owners[starts])
            columns.append(family * BUCKETS + buckets.astype(np.int32))
    cells = np.concatenate(rows), np.concatenate(columns)
    ones = np.ones(len(cells[0]), np.float32)
    return sparse.csr_array((ones, cells), (len(padded), FAMILIES * BUCKETS))


def _words(joined: str, owners: np.ndarray) -> Found:
    """The words, and the pairs of neighbours within a text. `owners` has each character's text."""
    codes = _code_points(re.sub(r"[^\w ]", " ", joined))
    letters = np.flatnonzero(codes != SPACE)
    is_first = codes[letters - 1] == SPACE
    starts = letters[is_first]
    places_in_word = (letters - starts[is_first.cumsum() - 1]).astype(np.uint64)
    terms = _mixed(codes[letters] + (places_in_word << np.uint64(32)))
    words = np.add.reduceat(terms, np.flatnonzero(is_first))
    yield starts, words

    in_one_text = owners[starts[:-1]] == owners[starts[1:]]
    pairs = words[:-1] * GOLDEN_RATIO + words[1:]
    yield starts[:-1][in_one_text], pairs[in_one_text]


def _runs(joined: str) -> Found:
    """The runs of characters that have no white space, but at their ends."""
    codes = _code_points(re.sub(r"[^\S ]", " ", joined))
    starts = np.arange(len(codes) - 1)
    hashes = codes[:-1] * GOLDEN_RATIO + codes[1:]
    for length in RUN_LENGTHS:
        goes_on = codes[starts + length - 2] != SPACE
        starts = starts[goes_on]
        hashes = hashes[goes_on] * GOLDEN_RATIO + codes[starts + length - 1]
        yield starts, hashes


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4").astype(np.uint64)


def _mixed(numbers: np.ndarray) -> np.ndarray:
    """Multiply and shift, so that every bit of a number has a say in every bit of its hash."""
    for _ in range(2):
        numbers = numbers * GOLDEN_RATIO
        numbers ^= numbers >> np.uint64(32)
    return numbers
