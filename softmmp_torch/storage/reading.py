"""How a run reads its files. One that an earlier release began must go on reading them its way."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from softmmp_torch.readers.labels import typed
from softmmp_torch.readers.reading import find_shards, read_as_written, with_unified_labels
from softmmp_torch.readers.samples import Query, Samples
from softmmp_torch.readers.shards import Shards


class Reader:
    """Today's way. `old_runs` has a subclass for each earlier one."""

    def shards(self, paths: list[Path], query: Query) -> Shards | None:
        """Return the table's files, if `paths` are a table that could be streamed."""
        return find_shards(paths, query)

    def read(self, paths: list[Path], query: Query, shards: Shards | None) -> Samples:
        return read_as_written(paths, query, shards)

    def respell(self, samples: Samples, n_files: int) -> Samples:
        """Give each of a table's labels one spelling, and make numbers of those that are."""
        unified = with_unified_labels(samples)
        return replace(unified, y=typed(np.asarray(unified.y)))
