"""A torch `DataLoader`, as the items that it draws from: each once, and in a fixed order.

Shuffling would part the samples from their weights, groups and answers. `drop_last` would lose
some, and drawing with replacement would put copies on both sides of a split.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    default_collate,
)


def loader_items(loader: DataLoader[Any]) -> Iterator[Any]:
    """Yield the loader's items, as its workers and any `collate_fn` of the user's make them."""
    is_batched = loader.batch_sampler is not None
    has_own_batches = is_batched and loader.collate_fn is not default_collate
    plain_collate = list if is_batched else loader.collate_fn
    in_order = DataLoader(
        loader.dataset,
        collate_fn=loader.collate_fn if has_own_batches else plain_collate,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        generator=torch.Generator().manual_seed(0),
        **_sampling(loader),
    )
    for batch in in_order:
        if has_own_batches:
            yield from _unbatched(batch)
        else:
            yield from batch if is_batched else [batch]


def _sampling(loader: DataLoader[Any]) -> dict[str, Any]:
    """Return the keywords by which a loader draws each of this one's samples once."""
    batches: Any = loader.batch_sampler
    if isinstance(loader.dataset, IterableDataset):
        return {"batch_size": loader.batch_size}
    if batches is None:
        return {"batch_size": None, "sampler": _indices(loader.sampler)}
    if type(batches) is BatchSampler:
        return {"batch_size": batches.batch_size, "sampler": _indices(batches.sampler)}
    return {"batch_sampler": batches}


def _indices(sampler: Any) -> Any:
    """Return the indices that a random sampler draws from. Any other keeps its own order."""
    if isinstance(sampler, RandomSampler):
        return range(len(sampler.data_source))
    if isinstance(sampler, SubsetRandomSampler):
        return sampler.indices
    if isinstance(sampler, WeightedRandomSampler):
        return sampler.weights.nonzero()[:, 0].tolist()
    return sampler


def _unbatched(batch: Any) -> Iterator[tuple[Any, ...]]:
    """Split `inputs` or `(inputs, labels)` into items."""
    has_parts = isinstance(batch, tuple | list) and not isinstance(batch[0], str)
    parts = [_samples(part) for part in (batch if has_parts else [batch])]
    if len(set(map(len, parts))) > 1:
        raise ValueError("A DataLoader's batch must be inputs, or (inputs, labels) of one length.")
    return zip(*parts, strict=True)


def _samples(part: Any) -> list[Any]:
    if isinstance(part, Mapping):
        return [dict(zip(part, cells, strict=True)) for cells in zip(*part.values(), strict=True)]
    return list(part)
