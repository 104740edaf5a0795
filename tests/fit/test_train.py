import numpy as np
import pytest
import torch

from softmmp_torch.fit.train import train
from softmmp_torch.training.rounds import Budget, Schedule


def test_the_networks_are_each_folds_at_the_iterate_that_is_kept(quick, blobs, trained_for):
    wild = {"optimizer": "adam", "optimizer_options": {"lr": 3.0}, "check_every": 1}
    _, trained = trained_for(quick(map="plain", max_iter=20, patience=2, **wild), *blobs)
    folds = trained.selected.maps.folds
    scores = torch.stack([each(z[0]) for each, z in zip(trained.networks, folds.x, strict=True)])
    briers = [row["brier/val"] for row in trained.history]
    assert trained.best_iteration == np.nanargmin(briers) < trained.n_iter
    kept = trained.history[trained.best_iteration]
    assert folds.validate(folds.out_of_fold(scores)) == pytest.approx(
        {name: kept[name] for name in ("error/val", "brier/val")}, abs=1e-4
    )
    assert (scores[0].argmax(1) != folds.labels).float().mean() == pytest.approx(
        kept["error/train"]
    )


def test_the_schedule_sets_the_validation_steps_and_the_start_is_left_as_it_was(
    quick, blobs, trained_for
):
    model, seen = quick(map="plain", max_iter=0), []
    prepared, untrained = trained_for(model, *blobs)
    selected = untrained.selected
    start = {name: tensor.clone() for name, tensor in selected.start.items()}
    schedule = Schedule(Budget(5), check_every=2, patience=None, keep_best=False)
    trained = train(prepared, selected, model.family(), schedule, seen.append)
    assert [(p.iteration, p.last) for p in seen] == [(0, False), (2, False), (4, False), (5, True)]
    assert [row["iteration"] for row in trained.history] == [0, 2, 4, 5]
    assert (trained.n_iter, trained.best_iteration, len(trained.spent)) == (5, 5, 4)
    assert trained.history[-1]["objective/mean"] < trained.history[0]["objective/mean"]
    torch.testing.assert_close(selected.start, start, rtol=0, atol=0)
