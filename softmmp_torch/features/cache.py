"""Embeddings on disk, by a digest of the network and of its input. Runs may share the file at once."""

import hashlib
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import numpy as np
from torch import nn

from softmmp_torch.checks import warn


def weights_digest(network: nn.Module, settings: str = "", without: str | None = None) -> str:
    digest = hashlib.sha256(settings.encode())
    for name, tensor in network.state_dict().items():
        if not (without and without in name):
            digest.update(tensor.cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()


class EmbeddingCache:
    """Embeddings by their keys. Without a folder that can be used, the cache keeps nothing."""

    def __init__(self, folder: str | None) -> None:
        self.folder, self.database = folder, sqlite3.connect(":memory:")
        self.usable = folder is not None

    def __enter__(self) -> Self:
        if self.folder:
            with self._optional():
                (folder := Path(self.folder).expanduser()).mkdir(parents=True, exist_ok=True)
                self.database = sqlite3.connect(folder / "embeddings.sqlite", timeout=60)
                self.database.execute(
                    "CREATE TABLE IF NOT EXISTS embeddings (key BLOB PRIMARY KEY, value BLOB)"
                )
        return self

    def __exit__(self, *exception: object) -> None:
        self.database.close()

    def get(self, keys: list[bytes]) -> dict[bytes, np.ndarray]:
        found = {}
        with self._optional():
            for key in keys if self.usable else ():
                for (value,) in self.database.execute("SELECT value FROM embeddings WHERE key = ?", [key]):
                    found[key] = np.frombuffer(value, "<f4")
        return found

    def put(self, embeddings: dict[bytes, np.ndarray]) -> dict[bytes, np.ndarray]:
        if self.usable:
            rows = [(key, value.astype("<f4").tobytes()) for key, value in embeddings.items()]
            with self._optional(), self.database:
                self.database.executemany("INSERT OR IGNORE INTO embeddings VALUES (?, ?)", rows)
        return embeddings

    @contextmanager
    def _optional(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            warn(f"Going on without the cache in {self.folder}: {error}.")
            self.usable = False
