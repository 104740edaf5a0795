from dataclasses import replace

import pytest

from softmmp_torch.data.inputs import Decided, Inputs
from softmmp_torch.fit.prepare import prepare
from softmmp_torch.fit.select import select
from softmmp_torch.fit.train import train


@pytest.fixture(scope="session")
def prepared_for():
    """Runs the first stage with a model's settings, and any other `values` for them."""

    def run(model, *inputs, **values):
        return prepare(Inputs.read(*inputs), replace(model.fit_settings(), **values), Decided(0))

    return run


@pytest.fixture(scope="session")
def trained_for(prepared_for):
    """Runs the first three stages, and returns the records of the first and the last."""

    def run(model, *inputs, **values):
        prepared = prepared_for(model, *inputs, **values)
        selected = select(prepared, model.family())
        return prepared, train(prepared, selected, model.family(), model.schedule())

    return run
