from dataclasses import replace

import numpy as np
import pytest
import torch

from softmmp_torch.decisions.decision import Decision
from softmmp_torch.training.validation import Unseen, held_out_scores


def test_each_row_is_scored_by_the_map_and_the_network_of_its_own_fold(blobs, mapped):
    examples, maps = mapped(*blobs)
    folds = maps.folds
    networks = [lambda z, fold=fold: z + 100 * fold for fold in range(folds.n_folds)]
    wanted = [
        maps.maps[fold](examples.features[0, row, None].float())[0] + 100 * fold
        for row, fold in zip(folds.held_out, folds.held_out_by[folds.held_out], strict=True)
    ]
    torch.testing.assert_close(held_out_scores(examples, maps, networks), torch.stack(wanted))


def test_a_row_that_trains_with_noise_is_scored_without(mapped):
    rng = np.random.default_rng(0)
    groups = np.r_[np.zeros(8), 1:193]
    y = np.r_[np.ones(11), np.zeros(189)]  # Group 0 is most of its class.
    x = rng.normal(size=(200, 3)).astype(np.float32)
    x[:8] = x[0] + 0.01 * x[:8]
    examples, maps = mapped(x, y, None, groups)
    assert np.abs(examples.features[0, :8].numpy() - x[:8]).max() > 0.1
    folds = maps.folds
    scores = held_out_scores(examples, maps, [torch.nn.Identity()] * folds.n_folds)
    wanted = [maps.maps[f](torch.tensor(x)[folds.rows_of[f]]) for f in range(1, folds.n_folds)]
    assert 0 in folds.held_out
    torch.testing.assert_close(scores, torch.cat(wanted))


@pytest.fixture(scope="module")
def bursts(mapped):
    """Scores that are wrong for ten rows at a time, in another order than the rows."""
    rng, y = np.random.default_rng(0), np.arange(2000) % 2
    examples, _ = mapped(rng.normal(size=(2000, 2)), y)
    is_wrong = (rng.random(200) < 0.2).repeat(10)
    places = torch.from_numpy(rng.permutation(2000))
    return Unseen(examples, places, torch.eye(2)[y ^ is_wrong][places], torch.empty(0))


def in_a_series(unseen):
    relations = replace(unseen.examples.relations, series="Neighbours are alike")
    return replace(unseen, examples=replace(unseen.examples, relations=relations))


def test_only_in_a_series_does_a_burst_of_mistakes_count_once(bursts):
    assert bursts.design_effect == 1
    # It is estimated from 25 batches, so to within about a third.
    assert in_a_series(bursts).design_effect == pytest.approx(10, abs=4)


def test_the_doubt_is_the_error_rate_and_a_clean_sheet_allows_for_one_mistake(bursts):
    def doubt(unseen):
        return 1 - unseen.calibrated(Decision.neutral(2))(unseen.scores).exp().amax(1).mean()

    clean = replace(bursts, scores=torch.eye(2)[bursts.labels])
    assert doubt(clean) == pytest.approx(1 / 2002, rel=0.05)
    error = (bursts.scores.argmax(1) != bursts.labels).float().mean().item()
    assert doubt(bursts) == pytest.approx(error, abs=0.002)
