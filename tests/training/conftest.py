import pytest

from softmmp_torch import SoftMMPClassifier
from softmmp_torch.data.inputs import Decided, Inputs
from softmmp_torch.fit.prepare import prepare
from softmmp_torch.maps.pca import PlainMap


@pytest.fixture(scope="session")
def mapped():
    """Gives the examples of some inputs, and their folds' principal components."""

    def run(*inputs, **settings):
        settings = SoftMMPClassifier(device="cpu", **settings).fit_settings()
        prepared = prepare(Inputs.read(*inputs), settings, Decided(0))
        return prepared.examples, PlainMap.fit(prepared.data)

    return run
