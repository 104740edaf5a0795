import re
from pathlib import Path

import pytest

from softmmp_torch.runs.config import dotted
from softmmp_torch.runs.launch import compose

ROOT = Path(__file__).parents[1]


def test_the_python_page_runs():
    names = {}
    exec(
        "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text("utf-8"), re.S)),
        names,
    )
    assert names["accepted"].mean() > 0.5
    assert names["result"].fun.max() < 1e-6


@pytest.mark.parametrize("choice", ["model=softmmp", "model=ecoc", "optimizer=gd"])
def test_every_setting_is_documented(choice):
    page = (ROOT / "docs/settings.md").read_text("utf-8")
    assert not [
        name for name in dotted(compose([choice])) if not re.search(rf"[`.]{name.split('.')[-1]}`", page)
    ]
