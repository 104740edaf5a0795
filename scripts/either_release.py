"""Time a fit or the features with whichever softmmp_torch is on the path. It uses only released names."""

import json
import sys
import time
import timeit

import numpy as np
import torch

from softmmp_torch import GradientFeatures, SoftMMPClassifier


def fit(file: str, settings: str) -> list[float]:
    """Seconds, and the test error in percent."""
    data, model = dict(np.load(file)), SoftMMPClassifier(device="cpu", **json.loads(settings))
    started = time.perf_counter()
    model.fit(data["x"], data["y"])
    return [time.perf_counter() - started, 100 * (1 - model.score(data["test_x"], data["test_y"]))]


def features() -> float:
    """Images a second."""
    images, encoder = torch.rand(20_000, 28, 28), GradientFeatures(device="cpu")
    return len(images) / min(timeit.repeat(lambda: encoder.transform(images), number=1, repeat=4))


if __name__ == "__main__":
    print(json.dumps({"fit": fit, "features": features}[sys.argv[1]](*sys.argv[2:])))
