"""The container of models and checkpoints: tensors and one JSON header, as safetensors, with a
checksum."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

FORMAT_VERSION = 6


@contextmanager
def replacing(path: Path, mode: str = "wb") -> Iterator[IO[Any]]:
    """Open a file that takes the place of `path` only once it is completely on disk. Text is
    UTF-8."""
    options: Any = (
        {} if "b" in mode else {"encoding": "utf-8", "errors": "backslashreplace", "newline": ""}
    )
    if path.exists() and not path.is_file():  # A pipe or a device, which must stay one.
        with path.open(mode, **options) as file:
            yield file
        return
    target = path.resolve()
    partial = target.with_name(f".{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open(mode, **options) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        if error.filename in (None, str(partial)):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        partial.unlink(missing_ok=True)


class Archive(NamedTuple):
    header: dict[str, Any]
    tensors: dict[str, Tensor]
    version: int


def write_archive(
    path: Path, kind: str, header: dict[str, Any], tensors: Mapping[str, Tensor]
) -> None:
    """Write a model or a checkpoint, atomically and with every tensor on the CPU."""
    layout = torch.contiguous_format  # `contiguous()` would leave a lone value's odd stride.
    owned = {name: t.to("cpu", copy=True, memory_format=layout) for name, t in tensors.items()}
    content = json.dumps(header, default=_to_plain)
    envelope = {"kind": kind, "version": FORMAT_VERSION, "sha256": _digest(content, owned)}
    metadata = {"softmmp": json.dumps(envelope | {"content": content})}
    with replacing(path) as file:
        file.write(safetensors.torch.save(owned, metadata))


def read_archive(path: Path, kind: str) -> Archive:
    """Undo `write_archive`, or say what is wrong with the file."""
    path.open("rb").close()  # The system's own message for a missing or forbidden file.
    try:
        with safetensors.safe_open(path, "pt") as file:
            envelope = json.loads((file.metadata() or {})["softmmp"])
            if envelope["kind"] != kind:
                raise KeyError(kind)
            if envelope["version"] > FORMAT_VERSION:
                raise ValueError(
                    f"{path} has format version {envelope['version']}, "
                    "and this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade softmmp-torch."
                )
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        intact = envelope["sha256"] == _digest(envelope["content"], tensors)
    except safetensors.SafetensorError:
        raise ValueError(f"{path} is cut short, or is not a softmmp {kind} file.") from None
    except (KeyError, TypeError, json.JSONDecodeError):
        raise ValueError(f"{path} is a safetensors file, but not a softmmp {kind}.") from None
    if not intact:
        raise ValueError(f"{path} is damaged: its contents do not match its checksum.")
    return Archive(json.loads(envelope["content"]), tensors, envelope["version"])


def _to_plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else list(value)


def _digest(content: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(content.encode())
    for name in sorted(tensors):
        digest.update(tensors[name].flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def without_tensors(value: Any, tensors: dict[str, Tensor]) -> Any:
    """An encoder's plain data for JSON. Each tensor in it moves to `tensors`, and leaves its
    name."""

    def move(tensor: Tensor) -> dict[str, str]:
        name = f"encoder.{len(tensors)}"
        tensors[name] = tensor
        return {"tensor": name}

    return tree_map_only(Tensor, move, value)


def with_tensors(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Undo `without_tensors`."""

    def is_name(part: Any) -> bool:
        return isinstance(part, dict) and part.keys() == {"tensor"}

    return tree_map_only(dict, lambda name: tensors[name["tensor"]], value, is_name)
