import numpy as np
import pytest
import torch

from softmmp_torch import SoftMMPClassifier
from softmmp_torch.distillation.sizes import plan_student
from softmmp_torch.distillation.transfer import make_transfer_set
from softmmp_torch.fit.calibrate import calibrate
from softmmp_torch.fit.distil import distil
from softmmp_torch.training.validation import Unseen, held_out_scores

TEACHER = SoftMMPClassifier(
    map="plain", n_components=1, max_iter=0, validation_fraction=0.5, device="cpu"
)


def transfer_set(prepared, teacher):
    maps, networks = teacher.selected.maps, teacher.networks
    return make_transfer_set(prepared.examples, maps, networks, prepared.decision, 300, seed=0)


def scores_in_fold(teacher, fold, scaled):
    return teacher.networks[fold](teacher.selected.maps.maps[fold].transform(scaled))


def test_a_student_is_a_start_with_a_linear_map_and_a_record(quick, blobs, trained_for):
    model, seen = quick(map="plain", max_parameters=600), []
    prepared, teacher = trained_for(model, *blobs)
    plan = plan_student(model.family().student_sizes, prepared.data, prepared.decision, 600)
    student = distil(prepared, teacher, plan, seen.append)
    record = student.distillation
    assert [each.NAME for each in student.maps.maps] == ["linear"] * 3
    assert [(p.stage, p.iteration) for p in seen] == [("student", n) for n in range(0, 101, 10)]
    assert record["teacher_map"] == "plain"
    assert record["teacher_error"] == pytest.approx(calibrate(prepared, teacher).held_out.error)
    assert record["start_error"] == seen[0].scalars["error/val"]
    assert record["taught_error"] == seen[-1].scalars["error/val"]
    assert record["taught_error"] == pytest.approx(record["teacher_error"], abs=0.02)


def test_nothing_of_a_held_out_row_reaches_its_folds_transfer_set(blobs, trained_for):
    prepared, teacher = trained_for(TEACHER, np.c_[blobs[0], np.arange(300.0)], blobs[1])
    decision = calibrate(prepared, teacher).chain.decision
    data = prepared.data
    data.features[0, data.folds.held_out_by == 1, 4] = 1e6  # It would show in any row it touched.
    rows = transfer_set(prepared, teacher)
    largest = rows.x[..., 4].amax(1)
    assert largest[1] <= 0.51 < 3 < largest[0]
    own, other = (decision(scores_in_fold(teacher, fold, rows.x[1])).exp() for fold in (1, 2))
    assert (rows.targets[1] - own).abs().max() < 1e-3 < (rows.targets[1] - other).abs().max()


def test_the_teachers_calibration_takes_a_series_design_effect(trained_for):
    rng = np.random.default_rng(0)
    y = np.arange(1000) // 20 % 2
    x = (rng.normal(size=(50, 3)).repeat(20, 0) + y[:, None]) + 0.1 * rng.normal(size=(1000, 3))
    prepared, teacher = trained_for(TEACHER, x, y)
    examples, maps = prepared.examples, teacher.selected.maps
    held_out = held_out_scores(examples, maps, teacher.networks)
    unseen = Unseen(examples, maps.folds.held_out, held_out, torch.empty(0))
    assert unseen.design_effect >= 10  # The mistakes come in bursts of 20.

    rows = transfer_set(prepared, teacher)
    scores = scores_in_fold(teacher, 0, rows.x[0])
    of_series, of_independent = (
        prepared.decision.calibrated(
            held_out, unseen.labels, unseen.weights, examples.class_sizes, effect
        )(scores).exp()
        for effect in (unseen.design_effect, 1)
    )
    torch.testing.assert_close(rows.targets[0], of_series, atol=1e-4, rtol=0)
    assert (rows.targets[0] - of_independent).abs().max() > 0.01
