"""Time whichever softmmp_torch is on the path. This uses only released names."""

import json
import sys
import time
import timeit

import numpy as np
import pandas as pd
import torch

from softmmp_torch import GradientFeatures, SoftMMPClassifier


def fit(file: str, settings: str) -> list[float]:
    """Seconds on one core, and the test error in percent."""
    data, model = pd.read_pickle(file), SoftMMPClassifier(device="cpu", **json.loads(settings))
    SoftMMPClassifier(map="plain", max_iter=1, device="cpu").fit(np.eye(8), np.arange(8) % 2)  # The imports.
    torch.set_num_threads(1)
    started = time.perf_counter()
    model.fit(data["x"], data["y"])
    return [time.perf_counter() - started, 100 * (1 - model.score(data["test_x"], data["test_y"]))]


def features() -> float:
    """Images a second."""
    images, encoder = torch.rand(20_000, 28, 28), GradientFeatures(device="cpu")
    return len(images) / min(timeit.repeat(lambda: encoder.transform(images), number=1, repeat=4))


def one_row(file: str) -> float:
    """Milliseconds."""
    table = pd.read_csv(file)
    model, row = (
        SoftMMPClassifier(random_state=0).fit(table.iloc[:, 1:], table.iloc[:, 0]),
        table.iloc[:1, 1:],
    )
    return 1000 * float(np.median(timeit.repeat(lambda: model.assess(row), number=1, repeat=300)))


if __name__ == "__main__":
    print(json.dumps({"fit": fit, "features": features, "one_row": one_row}[sys.argv[1]](*sys.argv[2:])))
