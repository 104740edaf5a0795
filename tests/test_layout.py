"""The layout that CONTRIBUTING.md describes."""

import graphlib
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import softmmp_torch
from softmmp_torch import load
from softmmp_torch.features.tables import registry as kinds
from softmmp_torch.maps import registry as maps

SOURCE, PAGE = Path(softmmp_torch.__file__).parent, Path(__file__).parents[1] / "CONTRIBUTING.md"


def test_imports_go_one_way():
    graph = {}
    for file in SOURCE.rglob("*.py"):
        home = file.relative_to(SOURCE).parts[0].removesuffix(".py")
        used = re.findall(r"^\s*from softmmp_torch(?:\.| import )(\w+)", file.read_text("utf-8"), re.M)
        graph.setdefault(home, set()).update(set(used) - {home})
    order = list(graphlib.TopologicalSorter(graph).static_order())  # It raises on a circle.
    assert order.index("maps") < order.index("training") < order.index("runs")


def test_only_storage_knows_of_format_versions():
    knowing = [f for f in SOURCE.rglob("*.py") if re.search(r"(?i)version[ _]?\d", f.read_text("utf-8"))]
    assert {file.parent.name for file in knowing} == {"storage"}


def test_a_map_and_a_column_kind_from_outside_train_resume_and_load(quick):
    rng = np.random.default_rng(0)
    top, bottom = rng.integers(1, 200, (2, 300))
    x = pd.DataFrame(
        {"share": [f"{a} of {b}" for a, b in zip(top, bottom, strict=True)], "noise": rng.random(300)}
    )
    before, checkpoints = list(kinds.COLUMN_KINDS), []
    try:
        exec(
            "\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.S)),
            {"__name__": "__main__"},
        )
        model = quick(map="standard").fit(
            x, top > bottom, callback=lambda p: checkpoints.append(p.checkpoint)
        )
        assert model.encoder_.summary()[0] == "Ratio: 'share'"
        assert model.score(x, top > bottom) > 0.9
        model.save("model")
        for each in load("model"), quick(map="standard").fit(x, top > bottom, resume=checkpoints[-1]):
            assert type(each.chain_.map).__name__ == "StandardMap"
            np.testing.assert_array_equal(each.confidence(x), model.confidence(x))
    finally:
        kinds.COLUMN_KINDS[:] = before
        maps.MAPS.pop("standard", None)
    with pytest.raises(ValueError, match="not registered"):
        load("model")
