"""Which stages run, afresh and after a resume; and what is decided only once."""

from collections import Counter

import pandas as pd
import pytest
import torch

from softmmp_torch import TableEncoder
from softmmp_torch.data import inputs, relations, survey
from softmmp_torch.data.inputs import Inputs
from softmmp_torch.fit import pipeline
from softmmp_torch.storage.checkpoint import Checkpoint


@pytest.fixture
def calls_of(monkeypatch):
    """Gives a list, to which each call of these `(owner, name)` functions adds the name."""

    def watch(*functions):
        calls = []

        def noting(name, function):
            return lambda *args, **kwargs: calls.append(name) or function(*args, **kwargs)

        for owner, name in functions:
            monkeypatch.setattr(owner, name, noting(name, getattr(owner, name)))
        return calls

    return watch


@pytest.fixture
def stages(calls_of):
    names = "prepare", "select", "train", "distil", "calibrate"
    return calls_of(*((pipeline, name) for name in names))


@pytest.fixture
def decisions(calls_of):
    return calls_of(
        (TableEncoder, "detect"),
        (relations, "find_twins"),
        (survey, "find_series"),
        (inputs, "find_series"),
    )


def run(model, data, checkpoint, callback=None):
    parts = model.fit_settings(), model.family(), model.schedule()
    return pipeline.Pipeline(*parts, checkpoint, callback, callback).run(Inputs.read(*data))


def test_a_resumed_fit_runs_only_the_stages_that_are_left(quick, blobs, stages):
    model, saved = quick(map="combined", max_parameters=600), {}

    def keep(progress):
        saved[progress.stage] = {name: t.clone() for name, t in progress.checkpoint.items()}

    whole = run(model, blobs, Checkpoint(0), keep)
    everything = ["prepare", "select", "train", "distil", "train", "calibrate"]
    assert stages == everything
    left = {
        "map": everything,
        "teacher": ["prepare", "train", "distil", "train", "calibrate"],
        "student": ["prepare", "train", "distil", "train", "calibrate"],
        "classifier": ["prepare", "train", "calibrate"],
    }
    assert list(saved) == list(left)
    for stage, tensors in saved.items():
        stages.clear()
        resumed = run(model, blobs, Checkpoint.of(tensors))
        assert stages == left[stage]
        assert resumed.trained.history == whole.trained.history
        states = (each.chain.state_dict() for each in (resumed, whole))
        torch.testing.assert_close(*states, rtol=0, atol=0)


def test_a_budget_that_is_too_small_is_refused_before_any_training(quick, blobs, stages):
    with pytest.raises(ValueError, match="too small"):
        run(quick(max_parameters=10), blobs, Checkpoint(0))
    assert stages == ["prepare"]


def test_a_fit_decides_its_columns_twins_and_series_once_however_often_it_resumes(
    quick, blobs, decisions
):
    data, checkpoint = (pd.DataFrame(blobs[0]).add_prefix("x"), blobs[1]), Checkpoint(0)
    for _ in range(2):
        run(quick(map="plain"), data, checkpoint)
    assert Counter(decisions) == {"detect": 1, "find_twins": 1, "find_series": 1}


@pytest.mark.usefixtures("no_pictures")
@pytest.mark.parametrize("test_data", [[], ["--test-data", "test.csv"]], ids=["split", "given"])
def test_a_run_decides_its_columns_twins_and_series_once(test_data, table, softmmp, decisions):
    pd.read_csv(table, keep_default_na=False)[:30].to_csv("test.csv", index=False)
    status = softmmp("train", "--data", table, *test_data, "model.map=plain", "max_iter=0")[0]
    assert (status, Counter(decisions)) == (0, {"detect": 1, "find_twins": 1, "find_series": 1})
