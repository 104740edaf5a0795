import runpy
from pathlib import Path

import pytest

PARTS = {
    "82a5111": ("classifiers", "optimizers", "modules", "commands"),
    "1384954": ("classifiers", "encoders", "optimizers", "modules", "commands"),
    "81f2f97": ("classifiers", "encoders", "optimizers", "commands"),
}


@pytest.mark.parametrize(("release", "part"), [(release, p) for release in PARTS for p in PARTS[release]])
def test_a_program_written_against_a_release_runs(release, part):
    runpy.run_path(str(Path(__file__).with_name(f"program_{release}.py")))[part]()
