import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "curves.md"


def test_the_guide_to_curves_finds_the_true_frequencies():
    program = "\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.S))
    names = {}
    exec(program.replace("1000", "100"), names)
    errors = (names["result"].x - names["truth"])[:, 2].abs()
    assert (errors < 0.5).sum() >= 98
    assert names["doubtful"].sum() <= 2
    assert 10 < names["enough"] < 800
