from dataclasses import replace

import numpy as np
import torch

from softmmp_torch.devices import seeded
from softmmp_torch.states import count_numbers
from softmmp_torch.training import geometries
from softmmp_torch.training.geometries import FoldGeometries


def fit(examples, maps, room=None):
    return FoldGeometries(examples, maps, None, seeded(0, "geometry"), room)


def test_the_models_geometry_never_sees_the_rows_that_set_its_scale(blobs, mapped):
    examples, maps = mapped(*blobs)
    usual = fit(examples, maps)
    is_held_out = maps.folds.held_out_by == usual.model_fold
    moved, others_moved = (
        fit(replace(examples, features=examples.features + 50 * rows[:, None]), maps).of_model
        for rows in (is_held_out, ~is_held_out)
    )
    torch.testing.assert_close(moved.state_dict(), usual.of_model.state_dict(), rtol=0, atol=0)
    assert (others_moved.scaling.middles - moved.scaling.middles).min() > 49


def test_the_models_geometry_is_of_the_fold_that_holds_out_the_most_groups(blobs, mapped):
    groups = np.r_[np.zeros(70), 1:231]
    examples, maps = mapped(*blobs, None, groups, validation_fraction=0.5)
    of_large_group = int(maps.folds.held_out_by[0])
    assert {fit(examples, maps).model_fold, of_large_group} == {1, 2}


def test_a_class_of_two_is_whole_in_every_folds_geometry(blobs, mapped):
    x, y = blobs[0].copy(), np.r_[3, 3, blobs[1][2:]]
    x[:2] += 30
    examples, maps = mapped(x, y, validation_fraction=0.5)
    usual = fit(examples, maps)
    (held_out,) = (maps.folds.held_out_by[:2] == usual.model_fold).nonzero()[:, 0]
    features = examples.features.clone()
    features[0, held_out] += 1
    moved = fit(replace(examples, features=features), maps)
    assert not torch.equal(moved.of_model.means[3], usual.of_model.means[3])


def test_a_geometry_keeps_within_its_room(mapped):
    y = np.arange(400) % 2
    examples, maps = mapped(np.random.default_rng(0).normal(size=(400, 30)) + y[:, None], y)
    sizes = [count_numbers(fit(examples, maps, room).of_model) for room in (1000, 2000, None)]
    assert sizes[0] <= 1000 < sizes[1] <= 2000 < sizes[2]


def test_each_folds_distances_are_brought_to_the_shipped_folds_centre_and_spread():
    folds, noise = torch.arange(3000) % 3, torch.randn(3000, 2)
    centres, spreads = torch.tensor([[5.0, 6, 4], [0.5, 1, 2]])
    distances = torch.stack([centres[folds] + spreads[folds] * noise[:, 0], noise[:, 1]], dim=1)
    aligned = geometries._as_in_fold(2, distances, folds, folds >= 0)
    torch.testing.assert_close(aligned[:, 0], 4 + 2 * noise[:, 0], atol=0.5, rtol=0)
    # Folds that differ only by chance are left as they are.
    torch.testing.assert_close(aligned[:, 1], noise[:, 1], atol=0.15, rtol=0)
