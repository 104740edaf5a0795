"""Predict and reject with only onnxruntime and NumPy.

softmmp export runs/penguins --out model.onnx
python examples/predict_with_onnx.py model.onnx new.csv
"""

import csv
import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime

GAPS = {"", "?", "NA", "NaN"}


def number(cell: str, categories: list[str] | None) -> float:
    """A category goes in as its place in the model's list, or as -1 if it is not there."""
    if cell in GAPS:
        return np.nan
    if categories is None:
        return float({"True": 1, "False": 0}.get(cell, cell))
    return categories.index(cell) if cell in categories else -1


def predict(model: str, table: str, max_error: str = "0.02") -> list[object]:
    """Each row's label, or None for "I don't know"."""
    session = onnxruntime.InferenceSession(model)
    about = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    with Path(table).open(encoding="utf-8-sig", newline="") as file:
        rows = [
            [number(row[name], about["categories"].get(name)) for name in about["columns"]]
            for row in csv.DictReader(file)
        ]
    label, confidence = session.run(["label", "confidence"], {"input": np.array(rows, dtype=np.float32)})
    accepted = confidence >= about["thresholds"][max_error]
    return [about["labels"][k] if sure else None for k, sure in zip(label, accepted, strict=True)]


if __name__ == "__main__":
    print(*predict(*sys.argv[1:]), sep="\n")
