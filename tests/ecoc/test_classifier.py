import numpy as np
import pytest
import torch
from sklearn.datasets import make_blobs

from softmmp_torch import ECOCClassifier
from softmmp_torch.nn.codes import check_code, pair_distances

BASE = {
    "max_iter": 4,
    "hidden": 5,
    "n_bits": 6,
    "batch_size": 64,
    "validation_fraction": 0,
    "map": "plain",
    "random_state": 0,
}


@pytest.fixture(scope="module")
def pixels(digits):
    return digits[0][:500].reshape(-1, 64), digits[1][:500]


@pytest.mark.parametrize("optimizer", ["gd", "adam", "cmaes", "hybrid", "cmaes_reference"])
def test_every_optimizer_trains_the_bits(optimizer, blobs):
    model = ECOCClassifier(optimizer=optimizer, **BASE | {"n_bits": 3, "max_iter": 8}).fit(*blobs)
    assert model.score(*blobs) > 0.75


def measures(x, y, **settings):
    """What each option should move."""
    seen, crowded = [], {"start_code": "one_per_class", "n_bits": 10, "code_objective": "em"}
    model = ECOCClassifier(**BASE | crowded | settings).fit(x, y, callback=seen.append)
    head, z = model.chain_.network.head, model.chain_.map(torch.tensor(x).float())
    assert np.array_equal(model.predict_proba(x).argmax(1), model.predict(x))
    return {
        "flips": sum(progress.scalars["code/flips"] for progress in seen),
        "first distance": seen[0].scalars["code/least_distance"],
        "work": model.multiply_adds(),
        "fall of the objective": seen[0].scalars["objective/mean"]
        - seen[-1].scalars["objective/mean"],
        "saturation": head.outputs(z).abs().mean(),
        "weights": head.weights.norm(),
        "steps": seen[-1].checkpoint.get("state.search.steps"),
        "agreement with Hamming": (
            head(z).ceil() == (head.outputs(z).sign() @ head.code.T - len(head.code.T)) / 2
        )
        .float()
        .mean(),
        "spread of scores": head(z).std(),
        "E": seen[-1].scalars["code/E"],
    }


@pytest.mark.parametrize(
    ("less", "more", "measure"),
    [
        ({"code": "random"}, {}, "flips"),
        ({}, {"start_code": "hadamard"}, "first distance"),
        ({"code": "random", "n_bits": 6}, {"code": "random", "n_bits": 7}, "work"),
        ({"hidden": 3}, {}, "work"),
        ({}, {"decoding": "hamming"}, "agreement with Hamming"),
        ({}, {"decoding": "likelihood"}, "spread of scores"),
        ({}, {"network": "madaline"}, "saturation"),
        ({}, {"code_objective": "empirical"}, "E"),
        ({"regularization": 0}, {"regularization": 3}, "flips"),
        ({"flip_threshold": 10}, {}, "flips"),
        ({"variance": 3}, {}, "E"),
        ({"code_share": 0.25}, {"code_share": 0.75}, "flips"),
        ({"optimizer_options": {"lr": 0.001}}, {}, "fall of the objective"),
        ({"epoch_size": 100}, {}, "steps"),
        ({"epoch_size": 640}, {"epoch_size": 640, "batch_size": 32}, "steps"),
        ({"weight_decay": 0.01}, {}, "weights"),
    ],
    ids=str,
)
def test_each_option_moves_its_measure_the_right_way(less, more, measure, pixels):
    assert measures(*pixels, **less)[measure] < measures(*pixels, **more)[measure]


def test_a_crowded_code_spreads_out_as_far_as_regularization_asks(pixels):
    settings = BASE | {"start_code": "one_per_class", "n_bits": 10, "max_iter": 8}
    codes = (
        ECOCClassifier(**settings, regularization=weight).fit(*pixels).code_ for weight in (0, 0.8)
    )
    crowded, spread = (pair_distances(check_code(code)).mean() for code in codes)
    assert spread > crowded + 1


@pytest.mark.parametrize("settings", [{}, {"network": "madaline", "code_objective": "empirical"}])
def test_a_one_per_class_start_grows_apart(settings, pixels):
    settings = (
        BASE
        | {"start_code": "one_per_class", "n_bits": 10, "max_iter": 18, "epoch_size": 500}
        | settings
    )
    model = ECOCClassifier(**settings).fit(*pixels)
    assert pair_distances(check_code(model.code_)).min() >= 3
    assert model.score(*pixels) > 0.9


def test_a_class_of_one_sample_in_a_hundred_is_learned():
    x, y = make_blobs([2000, 20], centers=[[0, 0, 0], [3, 3, 3]], random_state=0)
    model = ECOCClassifier(validation_fraction=0, random_state=0).fit(x, y)
    assert model.predict([[0, 0, 0], [3, 3, 3]]).tolist() == [0, 1]


def test_the_users_own_code_is_kept_or_refused(blobs):
    code = [[1, 1], [1, -1], [-1, 1]]
    assert ECOCClassifier(code, **BASE | {"n_bits": None}).fit(*blobs).code_.tolist() == code
    with pytest.raises(ValueError, match="2 columns, but n_bits is 6"):
        ECOCClassifier(code, **BASE).fit(*blobs)
    with pytest.raises(ValueError, match="2 rows, but the data has 3 classes"):
        ECOCClassifier(code[1:]).fit(*blobs)


@pytest.mark.parametrize(("classes", "bits", "least_accuracy"), [(2, 1, 0.99), (1000, 24, 0.3)])
def test_from_two_classes_to_a_thousand(classes, bits, least_accuracy):
    x, y = make_blobs([3 if classes > 2 else 50] * classes, 32, cluster_std=0.5, random_state=0)
    settings = BASE | {
        "n_bits": bits,
        "hidden": 32,
        "max_iter": 12,
        "check_every": 12,
        "code_share": 0.2,
    }
    model = ECOCClassifier(**settings).fit(x, y)
    assert check_code(model.code_).shape == (classes, bits)
    assert model.score(x, y) > least_accuracy


def test_a_rare_class_is_shown_more_often():
    x, y = make_blobs([1000, 2], centers=[[0, 0], [3, 3]], random_state=0)
    trainer = ECOCClassifier(validation_fraction=0, random_state=0).make_trainer(x, y)
    assert trainer.folds.labels[trainer.shown].bincount().tolist() == [1000, 26]


def test_hard_thresholds_learn_under_cmaes_and_refuse_a_gradient(blobs):
    settings = {
        "network": "madaline",
        "hidden": 3,
        "map": "plain",
        "max_iter": 3,
        "validation_fraction": 0,
    }
    model = ECOCClassifier(optimizer="cmaes", random_state=0, **settings).fit(*blobs)
    assert model.history_[-1]["error/train"] < 0.25 < model.history_[0]["error/train"]
    # The rule would take one for each of the 60 batches.
    assert model.spent_[-1]["evaluations"] >= 4 * 60
    with pytest.raises(ValueError, match="no gradient"):
        ECOCClassifier(optimizer="hybrid", **settings).fit(*blobs)
