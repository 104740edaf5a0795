import numpy as np
import pytest
from scipy.stats import ttest_rel

from softmmp_torch.reports.comparison import of_errors, over_seeds


def test_the_interval_over_seeds_is_the_paired_t_tests():
    own, other = np.random.default_rng(0).random((2, 5))
    mean, margin = over_seeds(own - other)
    wanted = ttest_rel(own, other).confidence_interval()
    assert (mean - margin, mean + margin) == pytest.approx(tuple(wanted))
    assert over_seeds([0.25]) == pytest.approx((0.25, np.nan), nan_ok=True)


def test_the_interval_of_an_error_difference_covers_the_truth_though_all_seeds_share_one_test_set():
    rng, covered, by_seeds_alone = np.random.default_rng(0), [], []
    for _ in range(100):
        # Each sample suits one side. Neither is better in all.
        leaning = rng.choice([-0.3, 0, 0.3], 300)
        wrong = rng.random((5, 2, 300)) < 0.35 + np.array([leaning, -leaning])
        mean, margin = of_errors(
            [tuple(set(np.flatnonzero(side)) for side in pair) for pair in wrong], 300
        )
        covered.append(abs(mean) <= margin)
        by_seeds_alone.append(abs(mean) <= over_seeds(-np.diff(wrong.mean(2))[:, 0]).margin)
    assert np.mean(covered) >= 0.95 > 0.85 > np.mean(by_seeds_alone)


def test_runs_that_agree_on_a_small_test_set_are_not_known_to_be_equal():
    assert of_errors([({"a"}, {"a"})] * 3, 100) == pytest.approx((0, 0.0196), abs=1e-4)
