import matplotlib
import pandas as pd
import pytest

from softmmp_torch.reports import figures
from softmmp_torch.reports.figures import _legible


@pytest.mark.parametrize(("first", "top"), [(0.9, (2, 4)), (0.03, (3, 4))])
def test_a_start_at_chance_does_not_flatten_the_error_curve(first, top):
    rows = [
        {"iteration": n, "objective/mean": 1, "error/train": e / 2, "error/val": e}
        for n, e in enumerate([first, 0.02, 0.01])
    ]
    assert top[0] < figures.of_history(rows, 2).axes[1].get_ylim()[1] < top[1]


def test_compare_draws_the_mean_of_the_seeds_in_a_band():
    def history(seconds, objective):
        budgets = dict.fromkeys(figures.BUDGETS, seconds)
        return pd.DataFrame(budgets | {"objective/mean": objective, "error/val": 0.1})

    seeds = [history([0, 2], [4, 2]), history([0, 1, 3], [8, 5, 1])]
    axes = figures.of_runs([("adam", seeds)]).axes[2]
    (mean,) = axes.lines
    assert mean.get_xydata().tolist() == [[0, 6], [1, 4], [2, 2.5], [3, 1.5]]
    corners = axes.collections[0].get_paths()[0].vertices.tolist()
    assert [1, 3] in corners
    assert [1, 5] in corners


def test_pictures_spell_out_what_the_font_cannot_draw():
    with matplotlib.rc_context({"font.family": "DejaVu Sans"}):
        assert _legible("é八") == "éU+516B"
