import numpy as np
import pytest
from sklearn.feature_extraction.text import CountVectorizer

from softmmp_torch.features.tables.n_grams import BUCKETS, count_n_grams

PIECES = [*"abAB_1 .'\t\n\u00a0", "é", "ß", "İ", "東", "京", "\U0001f600", "  ", "ab", "ba"]


@pytest.mark.parametrize("seed", range(5))
def test_texts_share_as_many_n_grams_as_scikit_learn_finds(seed):
    rng = np.random.default_rng(seed)
    texts = ["".join(rng.choice(PIECES, rng.integers(12))) for _ in range(20)]
    counts = count_n_grams(texts)
    words = CountVectorizer(ngram_range=(1, 2), token_pattern=r"\w+")
    runs = CountVectorizer(ngram_range=(3, 5), analyzer="char_wb")
    for ours, vectorizer in (counts[:, :BUCKETS], words), (counts[:, BUCKETS:], runs):
        theirs = vectorizer.fit_transform(texts)
        np.testing.assert_array_equal((ours @ ours.T).toarray(), (theirs @ theirs.T).toarray())


@pytest.mark.parametrize("texts", [[""], ["", " ", "\n"]])
def test_blank_texts_have_no_n_grams(texts):
    counts = count_n_grams(texts)
    assert (counts.shape[0], counts.nnz) == (len(texts), 0)


def test_the_hashes_that_model_files_hold_stay_as_they_are():
    assert count_n_grams(["a 東京"]).indices.tolist() == [
        47375,
        403127,
        986080,
        1102923,
        1445603,
        1687521,
        2083468,
    ]
