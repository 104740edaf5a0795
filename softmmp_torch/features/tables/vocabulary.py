"""Which n-grams a model may know: those that are no one subject's own."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from softmmp_torch.features.tables.category import MIN_NAMED, MIN_SHARED
from softmmp_torch.features.tables.n_grams import BUCKETS

MIN_RESEMBLANCE = 0.5
"""Two texts are versions of one if this share of their words and word pairs is in both."""


def is_shared(counts: sparse.csr_array, texts: np.ndarray, subjects: np.ndarray) -> np.ndarray:
    """Tell for each bucket whether several subjects have it, in texts that are not versions of one.

    `counts` is `[distinct texts, buckets]`. `texts` and `subjects` have each row's numbers.
    Many texts that resemble each other follow a template, so a common n-gram needs no other text.
    Nor does one that as many subjects have as would give a category its name.
    """
    present = sparse.csr_array(counts > 0, dtype=np.int32)
    frequencies = np.bincount(present.indices, minlength=present.shape[1])
    is_common = frequencies >= MIN_NAMED
    originals = _number_originals(present[:, :BUCKETS], is_common[:BUCKETS])
    of_originals = _count_owners(present, np.arange(len(originals)), originals)
    of_subjects = _count_owners(present, texts, subjects)
    is_widespread = is_common | (of_subjects >= MIN_NAMED) | (of_originals >= MIN_SHARED)
    return is_widespread & (of_subjects >= MIN_SHARED)


def _count_owners(present: sparse.csr_array, texts: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Count the owners of each bucket, given pairs of a text and its owner."""
    shape = owners.max() + 1, present.shape[0]
    owned = sparse.csr_array((np.ones(len(texts), np.int32), (owners, texts)), shape)
    return np.bincount((owned @ present).indices, minlength=present.shape[1])


def _number_originals(words: sparse.csr_array, is_common: np.ndarray) -> np.ndarray:
    """Give each text a number that its other versions share.

    Only texts with a rare word in common are compared, by Jaccard's index.
    """
    rare = words[:, np.flatnonzero(~is_common)]
    first, second = sparse.triu(rare @ rare.T, 1).nonzero()
    in_both = (words[first] * words[second]).sum(1)
    sizes = words.sum(1)
    are_versions = in_both >= MIN_RESEMBLANCE * (sizes[first] + sizes[second] - in_both)
    ends = np.stack([first, second]).astype(np.int32)[:, are_versions]
    links = sparse.coo_array((np.ones(ends.shape[1]), ends), (len(sizes), len(sizes)))
    return csgraph.connected_components(links, directed=False)[1]
