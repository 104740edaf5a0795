"""Columns of text: TF-IDF of n-grams reduced by a count sketch, or a sentence embedding."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import Tensor, nn

from softmmp_torch.checks import first_line, require
from softmmp_torch.features.cache import EmbeddingCache, weights_digest
from softmmp_torch.features.encoder import Role
from softmmp_torch.features.tables.category import MAX_ONE_HOT, salt_of, short_hash, subjects_of
from softmmp_torch.features.tables.cells import MISSING, as_text
from softmmp_torch.features.tables.column import Column, ColumnKind, Parsed, feature_sources
from softmmp_torch.features.tables.n_grams import BUCKETS, FAMILIES, count_n_grams
from softmmp_torch.features.tables.number import MAX_CODES, holds_numbers
from softmmp_torch.features.tables.vocabulary import is_shared
from softmmp_torch.states import FittedModule

WORD = re.compile(r"[\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff]{2}|[^\W\d_]+(?!\w)")
"""A word. In the scripts without spaces, from Thai to Chinese, two characters count as one."""
STEM = re.compile(r"(?i)(?=.*[^\W\d_a-f])[^\W\d_]{3,}")
"""A name within a code, as in ALDI40213. The digits of a hexadecimal ID make none."""
MIN_WORDS = 2.5
"""The words that a cell needs on average, for its column to be taken for text."""
LONG_NUMBER = re.compile(r"\d(?:[-./\s]?\d){4,}")
"""Five digits or more, perhaps in blocks: an account, a card or a telephone."""
MAX_N_GRAMS = 100_000
MAX_DIMENSIONS = 4096
MAX_CHARACTERS = 10_000
"""The characters of a cell that are read."""


@dataclass(frozen=True, eq=False)
class Text(ColumnKind):
    """A column of text, as TF-IDF of n-grams or as an embedding.

    Before `learn`, its one feature is a hash, which tells only of duplicates.
    """

    NAME = "text"

    dimensions: int = 1
    model: str | None = None
    digest: str | None = None
    """A digest of that model's weights."""
    buckets: Tensor | None = None
    """The hashes of the n-grams that several training texts have."""
    idf: Tensor | None = None
    """The inverse document frequency of each of those n-grams, and last that of any other."""
    ranks: Tensor | None = None
    """Their ranks by frequency. They take the dimensions in turn, so the commonest never share
    one."""
    salt: str = ""
    """The salt of the long numbers' hashes."""

    @classmethod
    def detect(cls, column: Column) -> Self | None:
        if column.is_declared_category or column.plain is not None or column.is_binary:
            return None
        texts = list(map(as_text, column.counts))
        varied = len(texts) > MAX_ONE_HOT or len(texts) >= max(MAX_CODES, column.counts.total() / 2)
        some = texts[:: 1 + len(texts) // 500]
        if varied and np.mean([len(WORD.findall(text)) for text in some]) >= MIN_WORDS:
            return cls.fit(column)
        # Codes that hardly repeat are still text if several names in them do. An ID has one prefix,
        # or none.
        names = Counter(" ".join(STEM.findall(text)) for text in some)
        common = [count for name, count in names.items() if name and count > 2]
        is_named = len(texts) > max(MAX_CODES, column.counts.total() / 2) and len(common) > 1
        is_text = is_named and 2 * sum(common) > len(some) and not holds_numbers(column)
        return cls.fit(column) if is_text else None

    @classmethod
    def fit(cls, column: Column) -> Self:
        return cls()

    def learn(self, column: Column, model: str | None) -> Self:
        if model:
            network, digest = _load(model)
            return replace(
                self, dimensions=network.encode([""]).shape[1], model=model, digest=digest
            )
        texts = _texts(column)
        salted = replace(self, salt=salt_of(column))
        counts = salted.count(texts)
        frequencies = np.bincount(counts.indices, minlength=counts.shape[1])
        frequencies[~self.may_know(counts, column)] = 0
        known = int(np.clip(np.count_nonzero(frequencies), 1, MAX_N_GRAMS))
        buckets, ranks = torch.from_numpy(np.argsort(-frequencies, kind="stable")[:known]).sort()
        idf = np.log((1 + len(texts)) / (1 + np.append(frequencies[buckets.numpy()], 0))) + 1
        return replace(
            salted,
            dimensions=min(known, MAX_DIMENSIONS),
            buckets=buckets.int(),
            idf=torch.from_numpy(idf).float(),
            ranks=ranks.int(),
        )

    def may_know(self, counts: sparse.csr_array, column: Column) -> np.ndarray:
        """Tell for each bucket of the column's `counts` whether the vocabulary may have it."""
        return is_shared(counts, column.distinct[0], subjects_of(column))

    def count(self, texts: Sequence[str]) -> sparse.csr_array:
        """Count the texts' n-grams by bucket.

        A long number is one salted word. Its runs of digits, or its pairs, would spell it out.
        """
        counts = count_n_grams([LONG_NUMBER.sub(" ", text) for text in texts])
        numbers = [
            (row, short_hash(re.sub(r"\D", "", number), self.salt, BUCKETS))
            for row, text in enumerate(texts)
            for number in LONG_NUMBER.findall(text)
        ]
        if not numbers:
            return counts
        ones = np.ones(len(numbers), np.float32)
        return counts + sparse.csr_array((ones, tuple(np.transpose(numbers))), counts.shape)

    @property
    def roles(self) -> list[Role]:
        if self.buckets is None:
            return [Role.EMBEDDING] * self.dimensions
        return [Role.N_GRAM] * self.dimensions + [Role.NOVELTY]

    def unknown_words(self, cells: pd.Series) -> list[list[str]]:
        """Each cell's words that are no n-grams of this model, each once and in their order."""
        if self.buckets is None:
            return [[] for _ in cells]
        column = Column("", cells)
        words = [list(dict.fromkeys(re.findall(r"\w+", text))) for text in _texts(column)]
        distinct = list({word for own in words for word in own})
        counts = self.count([*distinct, ""])[:-1]
        is_known = counts[:, self.buckets[self.buckets < BUCKETS].numpy()].sum(1) > 0
        known = set(itertools.compress(distinct, is_known))
        return [
            [word for word in words[place] if word not in known] for place in column.distinct[0]
        ]

    def parse(self, column: Column) -> Parsed:
        hashes = pd.util.hash_array(np.array(_texts(column), dtype=object)) >> 11
        return hashes.astype(float)[column.distinct[0]], {}

    def remarks(self, column: Column) -> dict[str, int]:
        texts = list(map(as_text, column.distinct[1]))
        limit = MAX_CHARACTERS
        lengths = np.array(list(map(len, texts)))
        unit = "characters"
        if self.model:
            network, _ = _load(self.model)
            tokens = network.tokenizer(_texts(column), verbose=False)["input_ids"]
            limit = network.max_seq_length
            lengths = np.array(list(map(len, tokens)))
            unit = "tokens"
        is_cut = (lengths > limit)[column.distinct[0]]
        return {f"Some texts are cut after {limit:,} {unit}": int(is_cut.sum())}

    def embed(
        self, column: Column, cache: str | None, device: torch.device, left_out: Sequence[bool]
    ) -> list[Tensor]:
        """The texts' vectors `[rows, width]`, once for each of `left_out`; or none before `learn`.

        A text that is left out is encoded as if `learn` had not seen it.
        """
        places = column.distinct[0]
        texts = _texts(column)
        if self.model:
            return [self._by_model(texts, cache, device)[places]] * len(left_out)
        if self.buckets is None:
            return []
        counts = self.count(texts)
        is_single = np.bincount(places, minlength=len(texts)) == 1
        vectors = []
        for is_left_out in left_out:
            sketch, novelty = self._sketch(counts, is_left_out & is_single)
            whole = sparse.hstack([sketch, sparse.csr_array(novelty[:, None])], "csr")
            vectors.append(torch.from_numpy(whole[places, : self.width].astype("f4").toarray()))
        return vectors

    def _sketch(
        self, counts: sparse.csr_array, left_out: np.ndarray
    ) -> tuple[sparse.csr_array, np.ndarray]:
        """The texts' vectors, and the share of each one's squared length that its unknown n-grams
        took away.

        That share is NaN for an empty text.

        The training texts marked in `left_out` are taken out of the document frequencies. Otherwise
        they would know n-grams that only one other text has, and look more familiar than any fresh
        text can.
        """
        n_texts = counts.shape[0]
        idf = np.asarray(self.idf)
        places = self._places[counts.indices]
        known = places >= 0
        rows = np.repeat(np.arange(n_texts), np.diff(counts.indptr))
        weights = idf[places]
        own = left_out[rows]
        if own.any():
            frequencies = np.exp(idf[-1] - idf).round() - 1
            total = np.exp(idf[-1] - 1) - 1
            known &= ~own | (frequencies[places] > frequencies[:-1].min())
            weights = np.where(
                own, np.log(total / np.where(known, frequencies[places], 1)) + 1, weights
            )
        values = counts.data * weights
        parts = FAMILIES * rows + counts.indices // BUCKETS  # Words and characters weigh alike.
        values /= np.sqrt(FAMILIES * np.bincount(parts, values**2))[parts]
        # With random signs, those that share a dimension cancel.
        values *= 1 - 2 * (counts.indices % 2)
        cells = rows[known], np.asarray(self.ranks)[places[known]] % self.dimensions
        lengths, known_lengths = (
            np.bincount(rows, values**2 * kept, n_texts) for kept in (True, known)
        )
        novelty = 1 - known_lengths / np.where(lengths > 0, lengths, np.nan)
        return sparse.csr_array((values[known], cells), (n_texts, self.dimensions)), novelty

    @cached_property
    def _places(self) -> np.ndarray:
        """For every bucket, its place in `buckets`, or -1."""
        buckets = np.asarray(self.buckets)
        places = np.full(FAMILIES * BUCKETS, -1, np.int32)
        places[buckets] = np.arange(len(buckets))
        return places

    def _by_model(self, texts: list[str], folder: str | None, device: torch.device) -> Tensor:
        network, digest = _load(self.model)
        if not self.was_trained_on(network, digest):
            raise ValueError(
                f"The weights found for {self.model} are not those that this model was trained on."
            )
        options = {"normalize_embeddings": True, "device": str(device), "show_progress_bar": False}
        contents = [text.encode(errors="replace") for text in texts]
        return EmbeddingCache(folder, digest).embed(
            texts, contents, partial(network.encode, **options)
        )

    def was_trained_on(self, network: Any, digest: str) -> bool:
        return digest == self.digest

    @classmethod
    def module(cls, columns: Sequence[Self]) -> nn.Module:
        return Repeat(sources=feature_sources(columns)[0])

    def metadata(self) -> dict[str, Any]:
        raise ValueError(
            "A model with a text column cannot be exported, "
            "as its graph could not split text into words. "
            "Leave the column out, or embed the texts yourself and train on the embeddings."
        )

    def summary(self) -> str:
        return f"Text through {self.model}" if self.model else "Text"


class Repeat(FittedModule):
    """Repeats each text's number, to hold the places that `Text.embed` fills."""

    sources: Tensor

    def forward(self, numbers: Tensor) -> Tensor:
        return numbers.index_select(1, self.sources)


def _texts(column: Column) -> list[str]:
    return [
        "" if text in MISSING else text[:MAX_CHARACTERS]
        for text in map(as_text, column.distinct[1])
    ]


@lru_cache(2)
def _load(name: str) -> tuple[Any, str]:
    """The network and a digest of its weights. A name may come from a model file, so no code is
    fetched.

    The embeddings do not use the pooler, and where a model has none, each load makes up a random
    one.
    """
    library = require("sentence_transformers", "A text model", 'pip install ".[text]"')
    try:
        network = library.SentenceTransformer(
            name, device="cpu", model_kwargs={"use_safetensors": True}
        )
    except Exception as error:  # The hub's client has errors of many kinds.
        raise ValueError(f"Cannot get the text model {name}: {first_line(error)}") from None
    return network.float(), weights_digest(network, without="pooler.")
