"""The layout that CONTRIBUTING.md describes."""

import re
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from softmmp_torch import load, maps
from softmmp_torch.features import tables as kinds

PAGE = Path(__file__).parents[1] / "CONTRIBUTING.md"


def test_the_pages_table_has_the_layers_that_the_linter_holds():
    settings = tomllib.loads(PAGE.with_name("pyproject.toml").read_text("utf-8"))
    layers = [
        re.findall(r"\w+", layer)
        for layer in settings["tool"]["importlinter"]["contracts"][0]["layers"]
    ]
    table = re.search(r"^\| Where \|.*?\n\n", PAGE.read_text("utf-8"), re.M | re.S)[0]
    rows = re.findall(r"^\| (`.*?) \|", table, re.M)
    assert [re.findall(r"`(\w+)", row) for row in reversed(rows)] == layers


def test_a_map_and_a_column_kind_from_outside_train_resume_and_load(quick):
    rng = np.random.default_rng(0)
    top, bottom = rng.integers(1, 200, (2, 300))
    x = pd.DataFrame(
        {
            "share": [f"{a} of {b}" for a, b in zip(top, bottom, strict=True)],
            "noise": rng.random(300),
        }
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
        for each in (
            load("model"),
            quick(map="standard").fit(x, top > bottom, resume=checkpoints[-1]),
        ):
            assert type(each.chain_.map).__name__ == "StandardMap"
            np.testing.assert_array_equal(each.confidence(x), model.confidence(x))
    finally:
        kinds.COLUMN_KINDS[:] = before
        maps.MAPS.pop("standard", None)
    with pytest.raises(ValueError, match="not registered"):
        load("model")
