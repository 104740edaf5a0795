import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from softmmp_torch import ECOCClassifier, SoftMMPClassifier, load
from softmmp_torch.decisions.decision import Decision
from softmmp_torch.distillation import teaching, transfer
from softmmp_torch.estimator import classifier as estimator

QUICK = {"max_iter": 2, "validation_fraction": 0.5, "random_state": 0, "device": "cpu"}


@pytest.fixture(autouse=True)
def _few_steps(monkeypatch):
    monkeypatch.setattr(teaching, "EPOCHS", 0)
    monkeypatch.setattr(teaching, "MIN_STEPS", 100)
    monkeypatch.setattr("softmmp_torch.distillation.sizes.CANDIDATES", 2)
    monkeypatch.setattr(transfer, "MIN_ROWS", 300)


def count(model):
    return sum(tensor.numel() for tensor in model.chain_.state_dict().values())


def mixed_table(rows=400):
    rng, y = np.random.default_rng(0), np.arange(rows) % 3
    x = pd.DataFrame(rng.normal(size=(rows, 4)) + 3 * np.eye(4)[y]).add_prefix("x")
    x = x.mask(rng.random(x.shape) < [0, 0, 0.003, 0.2])
    return x.assign(
        colour=rng.choice(["red", "blue"], rows),
        shop=[f"s{n}" for n in rng.integers(90, size=rows)],
    ), y


@pytest.mark.filterwarnings("ignore:Some cells")
def test_the_least_budget_that_the_refusal_names_does_and_no_budget_is_exceeded(quick):
    x, y = mixed_table()
    settings = {"map": "plain", "costs": {0: {1: 3}}}
    with pytest.raises(ValueError, match="too small") as refusal:
        quick(max_parameters=50, **settings).fit(x, y)
    least = int(re.search(r"would do is (\d+)", str(refusal.value))[1])
    with pytest.raises(ValueError, match="too small"):
        quick(max_parameters=least - 1, **settings).fit(x, y)
    small, large = (
        quick(max_parameters=budget, **settings).fit(x, y) for budget in (least, 2 * least)
    )
    assert 0.9 * least < count(small) <= least < count(large) <= 2 * least
    assert count(large.recalibrate(x.assign(x0=x["x0"] + 0.01), y)) <= 2 * least
    assert large.distillation_["parameters"] == count(large)
    assert large.score(x, y) > 0.85


def test_teaching_learns_what_the_linear_start_cannot(quick, monkeypatch):
    monkeypatch.setattr(teaching, "MIN_STEPS", 400)
    x = np.random.default_rng(0).uniform(-1, 1, (900, 5))
    y = np.hypot(x[:, 0], x[:, 1]) < 0.8
    model = quick(max_parameters=1500).fit(x[:600], y[:600])
    errors = model.distillation_
    assert errors["taught_error"] < errors["start_error"] / 2
    assert model.history_[0]["error/val"] == pytest.approx(errors["taught_error"], abs=0.004)
    assert model.score(x[600:], y[600:]) > 0.85


def test_nothing_of_a_held_out_row_reaches_its_folds_transfer_set(blobs, monkeypatch):
    x, y, seen = np.column_stack([blobs[0], np.arange(300.0)]), blobs[1], []

    def watched(examples, fitted, networks, decision, seed):
        data = fitted.data
        data.features[0, data.folds.held_out_by == 1, 4] = (
            1e6  # It would show in any row that it touched.
        )
        rows = transfer.make_transfer_set(examples, fitted, networks, decision, seed)
        teachers = (networks[fold](fitted.maps[fold].transform(rows.x[1])) for fold in (1, 2))
        seen.extend([rows.x[..., 4].amax(1), rows.targets.clone(), *map(decision, teachers)])
        raise KeyboardInterrupt

    monkeypatch.setattr(estimator, "make_transfer_set", watched)
    monkeypatch.setattr(Decision, "calibrated", lambda self, *_: self)
    with pytest.raises(KeyboardInterrupt):
        SoftMMPClassifier(max_parameters=900, **QUICK).fit(x, y)
    largest, targets, own, other = seen
    assert largest[1] <= 0.51 < 3 < largest[0]
    assert (targets[1] - own.exp()).abs().max() < 1e-3 < (targets[1] - other.exp()).abs().max()


def test_a_fit_resumes_from_the_teacher_the_teaching_and_the_rounds(quick, blobs):
    settings, checkpoints = {"max_parameters": 600, "map": "plain"}, {}

    def keep(progress):
        stage = progress.stage
        checkpoints.setdefault(stage, {name: t.clone() for name, t in progress.checkpoint.items()})

    model = quick(**settings).fit(*blobs, callback=keep, map_callback=keep)
    assert list(checkpoints) == ["teacher", "student", "classifier"]
    model.save("model")
    for each in (
        load("model"),
        *(quick(**settings).fit(*blobs, resume=c) for c in checkpoints.values()),
    ):
        np.testing.assert_array_equal(each.confidence(blobs[0]), model.confidence(blobs[0]))
        assert each.distillation_ == model.distillation_
    with pytest.raises(ValueError, match="max_parameters was 600"):
        quick(map="plain").fit(*blobs, resume=checkpoints["classifier"])
    # They would not fit into the budget.
    with pytest.raises(ValueError, match="having costs was False"):
        quick(costs={0: {1: 5}}, **settings).fit(*blobs, resume=checkpoints["classifier"])


def test_images_without_validation_and_with_a_code_of_ones_own(digits):
    images, labels, code = digits[0][:300], digits[1][:300] % 3, [[1, 1], [1, -1], [-1, 1]]
    settings = QUICK | {"validation_fraction": 0, "n_distortions": 1, "max_parameters": 5000}
    model = ECOCClassifier(code, **settings).fit(images, labels)
    assert (model.code_.tolist(), count(model) <= 5000) == (code, True)
    assert model.score(digits[0][300:], digits[1][300:] % 3) > 0.75
    with pytest.raises(ValueError, match="no gradient"):
        ECOCClassifier(network="madaline", hidden=3, **settings).fit(images, labels)


def test_a_run_tells_of_the_teaching_and_is_compared_with_its_teacher(table, softmmp, monkeypatch):
    monkeypatch.setattr("softmmp_torch.reports.figures.save_all", lambda *_: {})
    usual = "train", "--data", table, "max_iter=2", "model.validation_fraction=0.5"
    summary = softmmp(*usual, "model.max_parameters=700", "--out", "small")[1]
    teacher, start, taught = re.search(
        r"teacher (\S+)%; student (\S+)% at its start, (\S+)%", summary
    ).groups()
    metrics = json.loads(Path("small/metrics.json").read_text())
    assert float(start) == pytest.approx(100 * metrics["distillation"]["start_error"], abs=0.01)
    assert float(taught) == pytest.approx(100 * metrics["distillation"]["taught_error"], abs=0.01)
    assert all(list(Path("small", stage).glob("events.*")) for stage in ("teacher", "student", "."))
    softmmp(*usual, "--out", "large")
    assert float(teacher) == pytest.approx(100 * load("large").validation_.error, abs=0.01)
    report = json.loads(softmmp("compare", "large", "small", "--data", table, "--json")[1])
    assert abs(report["difference"]) < 0.05
