import runpy
from pathlib import Path

import pytest


@pytest.mark.parametrize("part", ["classifiers", "optimizers", "modules", "commands"])
def test_a_program_written_against_the_first_release_runs(part):
    runpy.run_path(str(Path(__file__).with_name("program.py")))[part]()
