"""A bounded sample of a table that is too large for memory, in one pass over its files."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from softmmp_torch import distributed
from softmmp_torch.checks import MAX_CLASSES, check_limit
from softmmp_torch.data.reading import join
from softmmp_torch.data.samples import Samples
from softmmp_torch.data.shards import Shards

MAX_SAMPLE_VALUES = 20_000_000
RARE_ROWS = 2000
"""Each class keeps so many rows, or all that it has, as long as that at most doubles the sample."""


@dataclass(frozen=True)
class Sample:
    samples: Samples
    """Their weights undo the favour shown to rare classes."""
    is_uniform: np.ndarray
    """Those that any class would have had in it."""
    counts: pd.Series
    """Of all the rows, by label."""


def draw_sample(shards: Shards, size: int) -> Sample:
    """The rows whose position has the lowest hash, so the sample is the same with any number of ranks."""
    size = max(1, min(size, MAX_SAMPLE_VALUES // shards.head.width))
    held, counts, bars = list[Samples](), pd.Series(dtype=float), pd.Series(dtype=np.uint64)
    for file, block in shards.blocks():
        counts = counts.add(pd.Series(block.y).value_counts(), fill_value=0)
        check_limit("classes (does --label name the right column?)", len(counts), MAX_CLASSES)
        block = replace(block, names=np.uint64(file << 40) + block.names.astype(np.uint64))
        highest = bars.reindex(block.y, fill_value=np.iinfo(np.uint64).max).to_numpy(np.uint64)
        held.append(block[pd.util.hash_array(block.names) <= highest])
        if sum(map(len, held)) > 3 * size:
            kept, _, bars = _lowest(join(held), size, len(counts))
            held = [kept]
    everyone = distributed.gather(([_lowest(join(held), size, len(counts))[0]] if held else [], counts))
    counts = pd.concat([each for _, each in everyone]).groupby(level=0).sum().astype(int)
    samples, is_uniform, _ = _lowest(
        join([part for parts, _ in everyone for part in parts]), size, len(counts)
    )
    shares = (counts / pd.Series(samples.y).value_counts())[samples.y].to_numpy()
    names = [f"{shards.files[place >> 40]}:{place % 2**40}" for place in samples.names.tolist()]
    weights = None if is_uniform.all() else shares / shares.max()
    return Sample(replace(samples, names=np.array(names, dtype=object), weights=weights), is_uniform, counts)


def _lowest(samples: Samples, size: int, classes: int) -> tuple[Samples, np.ndarray, pd.Series]:
    """In the order of the files; which are among the lowest of all; and each class's highest hash of use."""
    samples = samples[np.argsort(samples.names)]
    hashes, quota = pd.Series(pd.util.hash_array(samples.names)), max(1, min(RARE_ROWS, size // classes))
    is_uniform, by_class = hashes.rank() <= size, hashes.groupby(samples.y)
    kept = (is_uniform | (by_class.rank() <= quota)).to_numpy()
    bars = hashes[kept].groupby(np.asarray(samples.y)[kept]).max()[by_class.size() >= quota]
    bars = bars.clip(lower=hashes[is_uniform].max()) if len(samples) >= size else bars[:0]
    return samples[kept], is_uniform.to_numpy()[kept], bars
