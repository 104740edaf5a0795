"""Time one default fit with whichever softmmp_torch is on the path. It uses only released names."""

import json
import sys
import time

import numpy as np

from softmmp_torch import SoftMMPClassifier

if __name__ == "__main__":
    data, model = np.load(sys.argv[1]), SoftMMPClassifier(device="cpu", **json.loads(sys.argv[2]))
    x, y, started = data["x"], data["y"], time.perf_counter()
    model.fit(x, y)
    print(
        json.dumps([time.perf_counter() - started, 100 * (1 - model.score(data["test_x"], data["test_y"]))])
    )
