import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("kind", ["softmmp", "ecoc"])
def test_either_head_trains_on_a_torchvision_network(kind):
    assert runpy.run_path(str(EXAMPLES / "network_with_head.py"))["main"](kind, epochs=2) < 0.2
    assert list(Path("runs", f"{kind}_head").glob("events.*"))
