import gc
import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits, make_blobs
from threadpoolctl import threadpool_limits

from softmmp_torch import ECOCClassifier, SoftMMPClassifier
from softmmp_torch.cli import main
from softmmp_torch.distillation.teaching import Teaching
from softmmp_torch.maps.recipes import NetworkRecipe
from softmmp_torch.reports import figures

torch.set_num_threads(1)  # The tests' tensors are tiny, and threads would only wait for each other.
threadpool_limits(1)  # Those of NumPy and SciPy too, which would spin on the other worker's core.
# Compilers and exporters are imported later, and make objects by the million.
gc.set_threshold(50_000)
# The first backward pass starts a thread for each device known by then, a simulated or a compiler's
# fake one too. Autograd would then refuse to run in the processes that some tests fork.
torch.ones((), requires_grad=True).backward()


def pytest_collection_modifyitems(items):
    """The simulated GPU stays torch's accelerator for good, so its tests come last."""
    items.sort(
        key=lambda item: bool({"gpu", "simulated_gpu"} & set(getattr(item, "fixturenames", ())))
    )


def pytest_collection_finish():
    gc.freeze()  # Or every full collection walks through all that torch and the rest have imported.


@pytest.fixture(autouse=True)
def _seeded_and_elsewhere(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    # A command turns it off.
    monkeypatch.setattr(logging.getLogger("softmmp_torch"), "propagate", True)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def blobs():
    """Three classes of two overlapping clusters each."""
    x, clusters = make_blobs(300, 4, centers=6, cluster_std=2.5, random_state=0)
    return x, clusters % 3


@pytest.fixture(scope="session")
def digits():
    data = load_digits()
    return data.images, data.target


class SmallRecipes:
    def fit_settings(self):
        return replace(
            super().fit_settings(),
            networks=NetworkRecipe(hidden=16, min_steps=20),
            teaching=Teaching(epochs=0, min_steps=100, min_rows=300),
        )


class QuickSoftMMP(SmallRecipes, SoftMMPClassifier):
    pass


class QuickECOC(SmallRecipes, ECOCClassifier):
    pass


@pytest.fixture(scope="session")
def tuned():
    """Gives a like classifier that fits with other `Settings`, such as `networks=`."""

    def with_values(model, **values):
        class Tuned(type(model)):
            def fit_settings(self):
                return replace(super().fit_settings(), **values)

        return Tuned(**model.get_params(deep=False))

    return with_values


@pytest.fixture(params=["softmmp", "ecoc"])
def quick(request):
    """Builds either classifier, with settings that fit in a moment."""

    def build(**settings):
        settings = {"random_state": 0, "validation_fraction": 0.5, "device": "cpu"} | settings
        if request.param == "softmmp":
            return QuickSoftMMP(**{"max_iter": 6, "check_every": 3, "n_components": 2} | settings)
        return QuickECOC(
            **{"max_iter": 4, "hidden": 6, "batch_size": 128, "epoch_size": 640} | settings
        )

    return build


@pytest.fixture
def softmmp(capsys):
    """Runs the command in this process, and returns its exit status, output and errors."""

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def table(blobs, tmp_path):
    x, y = blobs
    labels = np.array(["007", "NA", "é"])[y]
    rows = (
        ",".join([*(f"{v:.4f}" for v in row), label]) for row, label in zip(x, labels, strict=True)
    )
    path = tmp_path / "table.csv"
    path.write_text("\n".join(["a,b,c,d,kind", *rows]) + "\n", encoding="utf-8")
    return path


@pytest.fixture
def no_pictures(monkeypatch):
    """They take longer than a quick run's training."""
    monkeypatch.setattr(figures, "of_evaluation", lambda *_: {})
    monkeypatch.setattr(figures, "of_code", lambda *_: {})
    monkeypatch.setattr(figures, "of_history", lambda *_: None)
    monkeypatch.setattr(figures, "of_columns", lambda *_: None)
    monkeypatch.setattr(figures, "save_all", lambda *_: {})
