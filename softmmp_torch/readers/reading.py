"""One way in for all kinds of file."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from softmmp_torch.checks import MAX_VALUES, check_limit, listed
from softmmp_torch.readers.arrays import is_idx, read_idx, read_npy, read_npz
from softmmp_torch.readers.files import format_suffix, naming, open_bytes
from softmmp_torch.readers.images import SUFFIXES, ImageFiles, once_each, read_folder
from softmmp_torch.readers.labels import label_value, missing_marks, unified, with_one_accent_form
from softmmp_torch.readers.libsvm import is_libsvm, read_libsvm
from softmmp_torch.readers.samples import PER_SAMPLE, Query, Samples, numbered
from softmmp_torch.readers.shards import Shards, table_files
from softmmp_torch.readers.tables import TableFile, refuse_header_as_sample
from softmmp_torch.readers.typed import JSON_SUFFIXES, is_parquet

Reader = Callable[[Path, Query], Iterator[Samples]]

log = logging.getLogger(__name__)


def read_labelled(paths: Sequence[Path], query: Query) -> Samples:
    """All the samples of some files or folders, with one spelling for each label."""
    is_one_file = len(paths) == 1 and not paths[0].is_dir()
    shards = None if is_one_file or query.images_only else find_shards(paths, query)
    return with_unified_labels(read_as_written(paths, query, shards), query.classes)


def find_shards(paths: Sequence[Path], query: Query) -> Shards | None:
    """The one table that these files and folders make, if they are tables. A lone workbook is read
    whole."""
    files: list[Path] = []
    for path in paths:
        with naming(path):
            is_part = len(paths) > 1 and path.is_file() and _choose_reader(path) is read_table
        if not (own := [path] if is_part else table_files(path)):
            return None
        files += own
    return Shards(once_each(files), query, paths)


def with_unified_labels(samples: Samples, classes: Collection[Any] = ()) -> Samples:
    """Return the samples of a table that have a label, with one spelling for each label."""
    if not samples.layout:
        return samples
    samples = without_missing_labels(samples, classes)
    return replace(samples, y=unified(np.asarray(samples.y)))


def without_missing_labels(samples: Samples, classes: Collection[Any] = ()) -> Samples:
    """Leave out the rows of a table whose label is a missing value of SAS or Stata.

    It takes all the labels to tell, so the reader of one block cannot.
    """
    labels = np.asarray(samples.y)
    if not (isinstance(samples.x, pd.DataFrame) and (marks := missing_marks(labels, classes))):
        return samples
    is_missing = np.isin(labels, marks)
    if is_missing.all():
        raise ValueError(f"Every label is a missing value: {listed(marks)}.")
    log.warning(
        "%d rows, such as %s, are left out, as their labels mark missing values: %s. "
        "If one is a class, give it another name.",
        is_missing.sum(),
        samples.names[is_missing][0],
        listed(marks),
    )
    return samples[~is_missing]


def read_as_written(paths: Sequence[Path], query: Query, shards: Shards | None) -> Samples:
    """All the samples of some files or folders. `shards` are their files, if all are such
    tables."""
    name = " and ".join(map(str, paths))
    found: Iterator[Samples]
    if shards:
        found = (_named(shards.files[file], block) for file, block in shards.blocks())
    else:
        found = _blocks_of_each(paths, query)
    blocks = []
    values = 0
    for block in found:
        if block.faults:
            raise ValueError(block.faults[0])
        blocks.append(block)
        values += getattr(block.x, "size", 0)  # Image files are not held in memory.
        check_limit(f"values or more in {name}", values, MAX_VALUES)
    samples = join(blocks)
    if not len(samples):
        raise ValueError(f"{name} holds no labelled samples.")
    if all(path.is_file() and _choose_reader(path) is read_libsvm for path in paths):
        # Its labels are numbers, so +1, 1 and 1.0 are one class.
        samples = replace(
            samples, y=np.array([label_value(label) for label in np.asarray(samples.y)])
        )
    if query.layout is None and samples.layout and samples.layout.width:
        refuse_header_as_sample(samples)
    return replace(samples, y=with_one_accent_form(np.asarray(samples.y), query.classes))


def _blocks_of_each(paths: Sequence[Path], query: Query) -> Iterator[Samples]:
    """The samples of one path after another. All must be of the first's kind, and have its
    columns."""
    if query.label and len(paths) > 1 and any(map(holds_idx, paths)):
        raise ValueError(
            "--label names one IDX file's labels. Without it, each file finds its own by name."
        )
    first = None
    for path in once_each(list(paths)):
        for block in _blocks_of(path, query):
            first = block if first is None else first
            if _form(block) != _form(first):
                raise ValueError(
                    f"{path} cannot be read together with {paths[0]}: "
                    "they must hold one kind of sample, "
                    "with the same columns in the same order."
                )
            yield block


def _blocks_of(path: Path, query: Query) -> Iterator[Samples]:
    if not path.is_dir():
        yield from read_blocks(path, query)
    elif not query.images_only and table_files(path):
        raise ValueError(
            f"{path} is a folder of tables, and can be read together only with other tables."
        )
    elif query.label or query.ignore or query.groups:
        raise ValueError(
            f"{path} is an image folder, labelled by its sub-folders: it has no columns to name."
        )
    else:
        yield read_folder(path, query)


def _form(block: Samples) -> tuple[Any, ...]:
    """What blocks must agree on to be joined."""
    names = block.layout and block.layout.names
    return type(block.x), getattr(block.x, "shape", ())[1:], names, block.weights is None


def read_table(path: Path, query: Query) -> Iterator[Samples]:
    with TableFile(path, query, path) as table:
        yield from (_named(path, block) for block in table.blocks())


def _named(path: Path, block: Samples) -> Samples:
    return replace(block, names=numbered(path, block.names.tolist()))


def join(blocks: list[Samples]) -> Samples:
    parts = {
        name: _joined([getattr(block, name) for block in blocks]) for name in ("x", *PER_SAMPLE)
    }
    return replace(blocks[0], **parts)


def _joined(parts: list[Any]) -> Any:
    if len(parts) == 1 or parts[0] is None:
        return parts[0]
    if isinstance(parts[0], ImageFiles):
        return ImageFiles(np.concatenate([part.paths for part in parts]), parts[0].in_colour)
    if not isinstance(parts[0], pd.DataFrame):
        return np.concatenate(parts)
    parts = [part.set_axis(parts[0].columns, axis=1) for part in parts]
    # Blocks with other values would lose the type.
    declared = parts[0].select_dtypes("category").columns
    return (
        pd.concat(parts).astype(dict.fromkeys(declared, "category"))
        if len(declared)
        else pd.concat(parts)
    )


def read_blocks(path: Path, query: Query) -> Iterator[Samples]:
    """A file's samples, a bounded number at a time."""
    empty = True
    with naming(path):
        reader = _choose_reader(path)
        if (query.ignore or query.keep) and reader is not read_table:
            raise ValueError(f"{path} is not a table, so it has no columns to ignore or keep.")
        if query.groups and reader not in (read_table, read_npz):
            raise ValueError(
                f"{path} is neither a table nor an npz file, so it has no groups to name."
            )
        if query.images_only and reader in (read_table, read_libsvm):
            raise ValueError(f"{path} holds a table, but the model was trained on images.")
        for block in reader(path, query):
            empty = False
            yield block
    if empty:
        raise ValueError(f"{path} holds no samples.")


def holds_idx(path: Path) -> bool:
    return path.is_file() and _choose_reader(path) is read_idx


def _choose_reader(path: Path) -> Reader:
    suffix = path.suffix.lower()
    if is_parquet(path) or format_suffix(path) in (
        ".csv",
        ".tsv",
        ".xlsx",
        ".xlsm",
        ".arff",
        *JSON_SUFFIXES,
    ):
        return read_table
    if suffix in (".npz", ".npy"):
        return read_npz if suffix == ".npz" else read_npy
    if suffix in SUFFIXES:
        raise ValueError(f"{path} is one image. Give a folder with a sub-folder for each class.")
    if suffix in (".xls", ".ods", ".numbers"):
        raise ValueError(f"{path} is in a format that is not read. Save it as xlsx or CSV.")
    with open_bytes(path) as file:
        start = file.read(4096)
    return read_idx if is_idx(start) else read_libsvm if is_libsvm(start) else read_table
