import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.utils.class_weight import compute_sample_weight

from softmmp_torch import SoftMMPClassifier, TableEncoder
from softmmp_torch.data.duplicates import Twins
from softmmp_torch.data.inputs import Decided, Inputs
from softmmp_torch.data.relations import Relations
from softmmp_torch.fit.prepare import prepare


def model(**settings):
    return SoftMMPClassifier(device="cpu", **settings)


def test_each_fold_holds_out_its_share_of_each_class(prepared_for, blobs):
    folds = prepared_for(model(), *blobs).data.folds
    assert pd.crosstab(folds.held_out_by.numpy(), blobs[1]).to_numpy().tolist() == [[20] * 3] * 5


def test_rows_of_no_weight_are_left_out_and_the_rest_keep_their_positions(prepared_for, blobs):
    x, y = blobs
    weights = np.arange(300) % 3
    examples = prepared_for(model(), x, np.array(["b", "a", "c"])[y], weights).examples
    kept = np.flatnonzero(weights)
    assert examples.rows.tolist() == kept.tolist()
    assert examples.classes.tolist() == ["a", "b", "c"]
    assert examples.labels.tolist() == np.array([1, 0, 2])[y[kept]].tolist()
    np.testing.assert_allclose(examples.weights, weights[kept] / 2)
    np.testing.assert_allclose(examples.features[0], x[kept], rtol=1e-6)


@pytest.mark.parametrize("class_weight", ["balanced", {0: 3, 2: 0.5}], ids=str)
def test_the_class_weights_are_scikit_learns(class_weight, prepared_for, blobs):
    y = np.repeat([0, 1, 2], [200, 70, 30])
    prepared = prepared_for(model(class_weight=class_weight), blobs[0], y)
    wanted = compute_sample_weight(class_weight, y)
    wanted = wanted / wanted.max()
    np.testing.assert_allclose(prepared.data.folds.sample_weights, wanted, rtol=1e-5)
    np.testing.assert_allclose(prepared.decision.log_class_weights.exp()[y], wanted, rtol=1e-5)


def test_groups_that_share_a_copied_row_are_held_out_together(prepared_for, blobs):
    x, y = (np.concatenate([part, part[:100:10]]) for part in blobs)
    groups = np.r_[np.arange(300) // 10, 10:20]  # A row of group n is in group n + 10 too.
    folds = prepared_for(model(), x, y, None, groups).data.folds
    by_group = pd.Series(folds.held_out_by).groupby(groups)
    assert (by_group.nunique() == 1).all()
    assert by_group.first()[:10].tolist() == by_group.first()[10:20].tolist()
    assert folds.n_folds == 6


def test_what_is_decided_is_not_decided_again(blobs):
    x, y = pd.DataFrame(blobs[0], columns=list("abcd")), blobs[1]
    encoder = TableEncoder().fit(x[["a", "b", "c"]])
    pairs = np.arange(300) // 2
    relations = Relations(Twins(pairs, by_chance=False), np.zeros(300, bool), "It was said")
    held_out_by = torch.arange(300) // 100 + 1
    decided = Decided(5, encoder, relations, held_out_by, secret=17)
    prepared = prepare(Inputs.read(x, y), model().fit_settings(), decided)
    assert (prepared.seed, prepared.data.secret, prepared.examples.series) == (5, 17, "It was said")
    assert prepared.data.features.shape == (1, 300, 3)
    assert prepared.data.units.tolist() == pairs.tolist()
    assert torch.equal(prepared.data.folds.held_out_by, held_out_by)


def test_the_seed_draws_the_folds_and_the_data_gives_the_secret(blobs):
    x, y = blobs
    first, again, reseeded, other = (
        prepare(Inputs.read(rows, y), model().fit_settings(), Decided(seed)).data
        for rows, seed in [(x, 0), (x, 0), (x, 1), (-x, 0)]
    )
    assert torch.equal(first.folds.held_out_by, again.folds.held_out_by)
    assert not torch.equal(first.folds.held_out_by, reseeded.folds.held_out_by)
    assert first.secret == reseeded.secret != other.secret
