import runpy
from pathlib import Path


def test_the_head_trains_on_a_cnn():
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "cnn_with_ecoc_head.py"))
    assert example["main"]() < 0.04
