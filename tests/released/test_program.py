import runpy
from pathlib import Path

import pytest

PARTS = "classifiers", "optimizers", "modules", "commands"


@pytest.mark.parametrize(
    ("release", "part"), [*(("82a5111", p) for p in PARTS), *(("1384954", p) for p in (*PARTS, "encoders"))]
)
def test_a_program_written_against_a_release_runs(release, part):
    runpy.run_path(str(Path(__file__).with_name(f"program_{release}.py")))[part]()
