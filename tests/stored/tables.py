"""The generated table that the stored version 2 run and model were trained on."""

import numpy as np
import pandas as pd


def orders(rows=160):
    rng = np.random.default_rng(0)
    y = np.arange(rows) % 3
    return pd.DataFrame(
        {
            "Id": np.arange(rows),
            "size": (rng.normal(size=rows) + 2 * y).round(2),
            "price": [f"${v:,.2f}" for v in 1500 + 400 * rng.normal(size=rows) + 500 * (y == 1)],
            "age": np.where(rng.random(rows) < 0.1, np.nan, rng.integers(20, 70, rows)),
            "code": rng.choice(["01", "2", "10", "x", "y", "z"], rows),
            "paid": rng.choice(["True", "False", ""], rows),
            "when": pd.date_range("2024-01-01", periods=rows).strftime("%Y-%m-%d"),
            "note": [f"order number {i} came by post" for i in range(rows)],
            "kind": np.array(["low", "mid", "top"])[y],
        }
    )
