"""Embeddings on disk, by a digest of the network and of its input. Runs may share the file at
once."""

import hashlib
import sqlite3
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from softmmp_torch.checks import warn


def weights_digest(network: nn.Module, settings: str = "", without: str | None = None) -> str:
    digest = hashlib.sha256(settings.encode())
    for name, tensor in network.state_dict().items():
        if not (without and without in name):
            digest.update(_as_bytes(tensor))
    return digest.hexdigest()


def _as_bytes(tensor: Any) -> bytes:
    """Return the bytes of a state dict's entry, of any type and layout."""
    if not isinstance(tensor, Tensor):  # A module's extra state, which holds no weights.
        return b""
    if tensor.layout != torch.strided:
        entries = tensor.cpu().to_sparse_coo().coalesce()
        return _as_bytes(entries.indices()) + _as_bytes(entries.values())
    return tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()


class EmbeddingCache:
    """Embeddings by a key of their input. Without a folder that can be used, the cache keeps
    nothing."""

    def __init__(self, folder: str | None, digest: str) -> None:
        self.folder = folder
        self.digest = digest.encode()

    def embed(
        self, inputs: list[Any], contents: list[bytes], network: Callable[..., Any]
    ) -> Tensor:
        """`[inputs, dimensions]`. The `network` is given only the inputs whose `contents` are
        new."""
        keys = [hashlib.sha256(self.digest + content).digest() for content in contents]
        known = dict(self._execute("SELECT key, value FROM embeddings WHERE key = ?", zip(keys)))
        if new := {key: each for key, each in zip(keys, inputs, strict=True) if key not in known}:
            values = [row.astype("<f4").tobytes() for row in network(list(new.values()))]
            made = dict(zip(new, values, strict=True))
            known |= made
            self._execute("INSERT OR IGNORE INTO embeddings VALUES (?, ?)", made.items())
        return torch.from_numpy(np.stack([np.frombuffer(known[key], "<f4") for key in keys]))

    def _execute(self, statement: str, rows: Iterable[tuple[bytes, ...]]) -> list[Any]:
        if not self.folder:
            return []
        try:
            folder = Path(self.folder).expanduser()
            folder.mkdir(parents=True, exist_ok=True)
            with (
                closing(sqlite3.connect(folder / "embeddings.sqlite", timeout=60)) as database,
                database,
            ):
                database.execute(
                    "CREATE TABLE IF NOT EXISTS embeddings (key BLOB PRIMARY KEY, value BLOB)"
                )
                return [found for row in rows for found in database.execute(statement, row)]
        except (OSError, sqlite3.Error) as error:
            warn(f"Going on without the cache in {self.folder}: {error}.")
            self.folder = None
            return []
