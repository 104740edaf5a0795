"""Predict and reject with only onnxruntime and NumPy.

softmmp export runs/penguins --max-error 0.02 --out model.onnx
python examples/predict_with_onnx.py model.onnx new.csv
"""

import csv
import hashlib
import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime

MISSING = {"", "?", "NA", "NaN"}
REASONS = "", "ambiguous", "unfamiliar"
BOOLEANS = {"true": "1", "false": "0"}


def hashed(cell: str, salt: str, buckets: int) -> str:
    """Return the entry that stands for a rare category, whose name the model does not hold."""
    digest = hashlib.sha256(f"{salt}{cell}".encode()).digest()
    return f"#{salt}:{int.from_bytes(digest[:8]) % buckets}"


def number(cell: str, categories: list[str] | None, hashes: dict | None) -> float:
    """A category goes in as its place in the model's list, or as -1 if it is not there."""
    plain = BOOLEANS.get(cell.lower(), cell)
    if categories is None or (cell in MISSING and cell not in categories):
        return np.nan if cell in MISSING else float(plain)
    # pandas writes 3.0 for 3 in a column with missing values.
    value = plain.removesuffix(".0")
    spellings = [cell, value, hashed(value, **hashes)] if hashes else [cell, value]
    return next((categories.index(each) for each in spellings if each in categories), -1)


def encode(table: str, about: dict) -> np.ndarray:
    """For columns of plain numbers and of categories. The metadata's `units` name any others."""
    with Path(table).open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    categories = about["categories"]
    hashes = about.get("hashes", {})
    return np.array(
        [
            [number(row[n].strip(), categories.get(n), hashes.get(n)) for n in about["columns"]]
            for row in rows
        ]
    )


def predict(model: str, table: str) -> list[tuple[object, str]]:
    """Each row's label and "", or None and the reason for "I don't know"."""
    session = onnxruntime.InferenceSession(model)
    about = {
        key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()
    }
    dtype = np.float64 if session.get_inputs()[0].type == "tensor(double)" else np.float32
    labels, reasons = session.run(
        ["label", "reason"], {"input": encode(table, about).astype(dtype)}
    )
    pairs = zip(labels, reasons, strict=True)
    return [
        (None if reason else about["labels"][label], REASONS[reason]) for label, reason in pairs
    ]


if __name__ == "__main__":
    for label, reason in predict(*sys.argv[1:]):
        print(reason or label)
