"""The generated tables that the stored runs and models of versions 2 to 5 were trained on."""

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


def ledger(rows=160):
    """With columns that version 3 took for other kinds than they are, and some that it had
    right."""
    rng = np.random.default_rng(1)
    y = np.arange(rows) % 2
    hours = rng.integers(0, 60, rows) * 24 + 3 + 9 * y + rng.integers(0, 9, rows)
    moments = pd.Timestamp("2024-01-01", tz="Asia/Tokyo") + pd.to_timedelta(hours, "h")
    return pd.DataFrame(
        {
            "size": np.where(rng.random(rows) < 0.03, np.nan, (rng.normal(size=rows) + y).round(2)),
            "value_at_risk": rng.integers(10**9, 15 * 10**8, rows),
            "created_at": 1_704_067_200 + 3600 * hours,
            "booked": moments,
            "due": (moments + pd.Timedelta(days=9)).strftime("%d/%m/%y"),
            "payee": [f"{['ALDI', 'SHELL'][k]}{rng.integers(10**4, 10**5)}" for k in y],
            "shop": [f"s{n}" for n in rng.integers(0, 40, rows) * 2 + y],
            "kind": np.array(["food", "fuel"])[y],
        }
    )


def reviews(rows=60):
    rng = np.random.default_rng(2)
    words = np.array([["good", "fine", "ok", "so"], ["bad", "poor", "ok", "so"]])
    texts = [" ".join(rng.choice(words[n % 2], 5)) for n in range(rows)]
    return pd.DataFrame({"text": texts, "kind": np.arange(rows) % 2})


def points(rows=1200):
    x = np.random.default_rng(3).normal(size=(rows, 2)).round(3)
    return pd.DataFrame(x, columns=["a", "b"]).assign(kind=np.where(x.prod(1) > 0, "same", "other"))


def members(rows=160):
    """With rare names among few and among many categories, and a class of one row."""
    rng = np.random.default_rng(4)
    y = np.where(np.arange(rows) == 7, 2, np.arange(rows) % 2)
    teams = np.char.add("team", (rng.integers(0, 2, rows) * 2 + y).astype(str))
    people = np.char.add("person", (np.arange(rows) // 2).astype(str))
    return pd.DataFrame(
        {
            "size": np.where(
                rng.random(rows) < 0.03, np.nan, (rng.normal(size=rows) + 2 * y).round(2)
            ),
            "age": rng.integers(20, 70, rows),
            "contact": np.where(rng.random(rows) < 0.3, teams, people),
            "town": [f"town{int(n)}" for n in 14 ** rng.random(rows)],
            "kind": np.array(["basic", "gold", "founder"])[y],
        }
    )


def transfers(rows=40):
    """Texts with accounts' numbers, each of which two texts have."""
    words = ["rent", "food"]
    texts = [
        f"{words[n % 2]} {['to', 'for'][n % 4 // 2]} {77700 + n // 4} paid" for n in range(rows)
    ]
    return pd.DataFrame({"text": texts, "kind": np.array(words)[np.arange(rows) % 2]})


def readings(rows=240):
    """A series: each row is much like the one before."""
    rng = np.random.default_rng(5)
    y = np.arange(rows) // 10 % 2
    x = np.cumsum(rng.normal(size=(rows, 3)), axis=0) / 4 + y[:, None]
    return pd.DataFrame(x.round(3), columns=list("abc")).assign(kind=np.array(["off", "on"])[y])
