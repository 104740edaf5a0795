import re
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image
from sklearn.datasets import load_digits

from softmmp_torch.loading import CLASSIFIERS
from softmmp_torch.optim.choice import OPTIMIZERS
from softmmp_torch.runs.launch import compose
from softmmp_torch.storage.folders import dotted

ROOT = Path(__file__).parents[1]


def run_examples(page):
    names = {}
    exec(
        "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S)), names
    )
    return names


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_runs():
    names = run_examples("README.md")
    assert (names["labels"] == names["new_y"])[names["sure"]].mean() > 0.9


def test_the_pages_examples_run():
    names = run_examples("docs/python.md")
    assert names["accepted"].mean() > 0.5
    assert names["result"].fun.max() < 1e-6
    assert names["confidence"].shape == (32,)


def test_the_experiment_file_on_the_commands_page_works(softmmp):
    Path("conf/experiment").mkdir(parents=True)
    (text,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/commands.md").read_text("utf-8"), re.S)
    Path("conf/experiment/wide.yaml").write_text(text)
    shown = yaml.safe_load(softmmp("train", "--config-dir", "conf", "experiment=wide", "--show")[1])
    assert shown["optimizer"]["sigma"] == 0.02


def documented_defaults():
    """By the table's first heading, the setting, what it is of, and the heading of the value's
    column."""
    defaults = {}
    for table in re.findall(r"(?:^\|.*\n)+", (ROOT / "docs/settings.md").read_text("utf-8"), re.M):
        header, _, *rows = (
            [cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table.splitlines()
        )
        for row in rows:
            cells = dict(zip(header[1:], row[1:], strict=True))
            for owner in cells.pop("Of", "").split(", "):
                defaults |= {
                    (header[0], row[0], owner, c): yaml.safe_load(v)
                    for c, v in cells.items()
                    if c != "Meaning"
                }
    return defaults


def actual_defaults():
    def group(choice, prefix):
        return {name: value for name, value in compose([choice])[prefix].items() if name != "name"}

    run = (
        pair
        for pair in dotted(compose([])).items()
        if not re.match(r"(model|optimizer|features)\.", pair[0])
    )
    defaults = {("Override", name, "", "Default"): value for name, value in run}
    root = "Override", "data.root", "", "Default"
    defaults[root] = f"~/{Path(defaults[root]).relative_to(Path.home()).as_posix()}"
    for kind in "gradient", "raw", "pretrained":
        defaults |= {
            ("features.", n, kind, "Default"): v
            for n, v in group(f"features={kind}", "features").items()
        }
    for name, optimizer in OPTIMIZERS.items():
        defaults |= {("optimizer.", n, name, "minimize"): v for n, v in asdict(optimizer()).items()}
    for title, kind in ("Soft-MMP", "softmmp"), ("ECOC", "ecoc"):
        defaults |= {
            ("model.", n, "", title): v for n, v in group(f"model={kind}", "model").items()
        }
        for name in OPTIMIZERS:
            model = CLASSIFIERS[kind](optimizer=name)
            defaults |= {
                ("optimizer.", n, name, title): v for n, v in asdict(model.make_optimizer()).items()
            }
            defaults["Iterations", "max_iter", name, title] = model.iterations()
    return defaults


def test_the_settings_page_has_every_setting_with_its_default_and_no_other():
    assert documented_defaults() == actual_defaults()


def test_the_guide_to_modules_runs():
    names = run_examples("docs/modules.md")
    assert names["costs"][names["y"], names["model"](names["x"]).argmax(1)].mean() < 0.3
    assert {"generation/sigma", "generation/shift", "generation/loss"} <= names["figures"].keys()


def test_the_guide_to_own_code_trains_a_torchvision_set_through_its_backbone(softmmp, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setattr("softmmp_torch.reports.figures.save_all", lambda *_: {})
    digits = load_digits()
    Path("MNIST/raw").mkdir(parents=True)
    for part, rows in ("train", slice(300)), ("t10k", slice(300, 400)):
        images = (15 * digits.images[rows]).astype("u1").repeat(2, 1).repeat(2, 2)
        for name, array in ("images", images), ("labels", digits.target[rows].astype("u1")):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            Path(f"MNIST/raw/{part}-{name}-idx{array.ndim}-ubyte").write_bytes(
                header + array.tobytes()
            )
    Image.fromarray(images[0]).save("digit.png")

    page = (ROOT / "docs/own_code.md").read_text("utf-8").replace("\\\n", "")
    commands = re.findall(r"^softmmp ((?:train --out|predict) runs/own .*)", page, re.M)
    train, predict = map(str.split, commands)
    assert softmmp(*train, "data.root=.", "max_iter=0", "model.map=plain")[0] == 0
    assert softmmp(*predict)[1].splitlines()[1].startswith(f"digit.png,{digits.target[300]},")
