import re
from pathlib import Path

import pytest

from softmmp_torch.runs.config import dotted
from softmmp_torch.runs.launch import compose

ROOT = Path(__file__).parents[1]


def run_examples(page):
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S)), names)
    return names


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_runs():
    names = run_examples("README.md")
    assert (names["labels"] == names["new_y"])[names["sure"]].mean() > 0.9


def test_the_python_page_runs():
    names = run_examples("docs/python.md")
    assert names["accepted"].mean() > 0.5
    assert names["result"].fun.max() < 1e-6


@pytest.mark.parametrize("choice", ["model=softmmp", "model=ecoc", "optimizer=gd"])
def test_every_setting_is_documented(choice):
    page = (ROOT / "docs/settings.md").read_text("utf-8")
    assert not [
        name for name in dotted(compose([choice])) if not re.search(rf"[`.]{name.split('.')[-1]}`", page)
    ]
