"""The end-to-end fit of a network must keep to one device."""

import numpy as np
import pytest
from torch import nn

from softmmp_torch import load
from softmmp_torch.custom.classifier import CustomClassifier


@pytest.mark.parametrize("head", ["linear", "ecoc"])
def test_a_network_trains_resumes_and_loads_on_the_gpu(head, blobs, gpu):
    x, y = blobs
    settings = {"head": head, "max_iter": 1, "device": "cuda", "random_state": 0}
    model = CustomClassifier(module=nn.Linear(4, 4), optimizer_options={"lr": 0.05}, **settings)
    checkpoints = []
    probabilities = model.fit(x, y, callback=checkpoints.append).predict_proba(x)
    assert model.score(x, y) > 0.5
    model.fit(x, y, resume={name: t.cpu() for name, t in checkpoints[-1].checkpoint.items()})
    model.save("model")
    loaded = load("model", features=model.features_)
    np.testing.assert_allclose(loaded.predict_proba(x), probabilities, atol=1e-3)
