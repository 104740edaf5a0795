import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from softmmp_torch import ECOCClassifier, SoftMMPClassifier, load
from softmmp_torch.distillation.teaching import Distillation, Teaching
from softmmp_torch.maps.binning import fit_ramps
from softmmp_torch.maps.linear import LinearMap
from softmmp_torch.maps.pca import Projection
from softmmp_torch.maps.scaling import fit_scaling
from softmmp_torch.states import count_numbers

QUICK = {"max_iter": 2, "validation_fraction": 0.5, "random_state": 0, "device": "cpu"}
SHORT = Teaching(epochs=0, min_steps=100, min_rows=300)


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


def test_teaching_learns_what_the_linear_start_cannot(quick, tuned):
    x = np.random.default_rng(0).uniform(-1, 1, (900, 5))
    y = np.hypot(x[:, 0], x[:, 1]) < 0.8
    longer = Teaching(epochs=0, min_steps=400, min_rows=300)
    model = tuned(quick(max_parameters=1500), teaching=longer).fit(x[:600], y[:600])
    errors = model.distillation_
    assert errors["taught_error"] < errors["start_error"] / 2
    assert model.history_[0]["error/val"] == pytest.approx(errors["taught_error"], abs=0.004)
    assert model.score(x[600:], y[600:]) > 0.85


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


def test_images_without_validation_and_with_a_code_of_ones_own(digits, tuned):
    images, labels, code = digits[0][:300], digits[1][:300] % 3, [[1, 1], [1, -1], [-1, 1]]
    settings = QUICK | {"validation_fraction": 0, "n_distortions": 1, "max_parameters": 5000}
    model = tuned(ECOCClassifier(code, **settings), teaching=SHORT).fit(images, labels)
    assert (model.code_.tolist(), count(model) <= 5000) == (code, True)
    assert model.score(digits[0][300:], digits[1][300:] % 3) > 0.75
    with pytest.raises(ValueError, match="no gradient"):
        ECOCClassifier(network="madaline", hidden=3, **settings).fit(images, labels)


@pytest.mark.usefixtures("no_pictures")
def test_a_run_tells_of_the_teaching_and_is_compared_with_its_teacher(table, softmmp):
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


@pytest.mark.filterwarnings("ignore:Some cells")
def test_rare_categories_and_familiarity_leave_the_classifier_its_share(quick):
    rng = np.random.default_rng(0)
    y = np.arange(3000) % 4
    x = pd.DataFrame(rng.normal(size=(3000, 4)) + 3 * np.eye(4)[y]).add_prefix("x")
    x["shop"] = [f"s{n}" for n in rng.integers(400, size=3000)]
    model = quick(max_parameters=1200, map="plain").fit(x, y)
    chain = model.chain_
    assert len(model.encoder_.columns_[-1].rare) * 4 > 1200
    assert 0 < chain.map.scaling.targets.table.numel() <= 600
    assert sum(name.endswith("widths") for name in chain.state_dict()) == 1
    assert count(model) <= 1200
    assert model.score(x, y) > 0.9


def test_familiarity_has_a_bounded_share_of_an_ample_budget(quick):
    y = np.arange(400) % 2
    x = np.random.default_rng(0).normal(size=(400, 40)) + y[:, None]
    chain = quick(max_parameters=8000, map="plain").fit(x, y).chain_
    assert 2000 < count_numbers(chain.geometry, chain.familiarity) <= 3200


def test_a_student_finds_a_narrow_band_in_a_skewed_column(quick):
    x = np.exp(3 * np.random.default_rng(0).normal(size=(900, 3)))
    y = (x[:, 0] > 0.2) & (x[:, 0] < 2)
    model = quick(max_parameters=1500).fit(x[:600], y[:600])
    assert model.score(x[600:], y[600:]) > 0.93


def test_a_linear_map_is_the_same_behind_another_scaling():
    torch.manual_seed(0)
    x = torch.randn(200, 4).double() * torch.tensor([1, 100, 1, 0]) + 1e6
    labels = (x[:, 0] > 1e6).long()
    scaling = fit_scaling(x, labels, False)
    ramps = fit_ramps(scaling.in_blocks(x), labels, torch.ones(4, dtype=torch.bool))
    projection = Projection(matrix=torch.randn(4 + len(ramps.columns), 3), shift=torch.randn(3))
    map = LinearMap(scaling=scaling, ramps=ramps, projection=projection)
    moved = map.on_scaling(fit_scaling(x[:20], labels[:20], False))
    assert not torch.equal(moved.scaling.widths, scaling.widths)
    torch.testing.assert_close(moved.double()(x), map.double()(x), rtol=0, atol=1e-3)


def test_a_student_may_give_up_its_ramps_for_components(tuned, monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(900, 6))
    y = (x[:, 0] + x[:, 1] > 0).astype(int)
    tried = []

    def fewest_ramps_win(self, size):
        tried.append(size)
        return size.has_ramps

    monkeypatch.setattr(Distillation, "_try", fewest_ramps_win)
    model = SoftMMPClassifier(max_parameters=700, map="plain", **QUICK)
    model = tuned(model, teaching=SHORT).fit(x, y)
    assert {size.has_ramps for size in tried} == {False, True}
    assert (len(model.chain_.map.ramps.columns), count(model) <= 700) == (0, True)
    assert model.score(x, y) > 0.9
