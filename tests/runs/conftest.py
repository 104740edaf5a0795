from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from softmmp_torch.runs.monitor import Monitor


@pytest.fixture
def shards():
    """Writes a folder of unequal files that are sorted by label, with a category that comes
    late."""

    def write(kind):
        rng = np.random.default_rng(0)
        table = pd.DataFrame(rng.normal(size=(6000, 2)), columns=["a", "b"]).assign(shop="early")
        table["label"] = np.where(table["a"] * table["b"] > 0, "same", "other")
        table.loc[:29, "a"], table.loc[:29, "label"] = 9 + rng.random(30), "rare"
        table = table.sort_values("label", ignore_index=True)
        table.loc[5500:, "shop"] = "late"
        Path("shards").mkdir()
        for number, (first, last) in enumerate([(0, 200), (200, 4000), (4000, 6000)]):
            part = table[first:last][table.columns[:: 1 if number < 2 else -1]]
            options = {"row_group_size": 1000} if kind == "parquet" else {}
            getattr(part, f"to_{kind}")(f"shards/{number}.{kind}", index=False, **options)
        Path("shards/_SUCCESS").touch()
        return table

    return write


@pytest.fixture
def interrupt_once(monkeypatch):
    """Arranges for the next run to be interrupted, once it has reported a given iteration."""
    report = Monitor.__call__

    def arrange(iteration):
        def interrupting(monitor, progress):
            report(monitor, progress)
            if progress.iteration == iteration:
                monkeypatch.setattr(Monitor, "__call__", report)
                raise KeyboardInterrupt

        monkeypatch.setattr(Monitor, "__call__", interrupting)

    return arrange
