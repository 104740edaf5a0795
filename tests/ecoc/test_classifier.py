import numpy as np
import pytest
from sklearn.datasets import make_blobs

from softmmp_torch import ECOCClassifier
from softmmp_torch.nn.codes import check_code, pair_distances

BASE = {
    "max_iter": 4,
    "hidden": 5,
    "n_bits": 6,
    "batch_size": 64,
    "validation_fraction": 0,
    "random_state": 0,
}


@pytest.fixture(scope="module")
def pixels(digits):
    return digits[0][:500].reshape(-1, 64), digits[1][:500]


@pytest.mark.parametrize("optimizer", ["gd", "adam", "cmaes", "hybrid", "cmaes_reference"])
def test_every_optimizer_trains_the_bits(optimizer, blobs):
    model = ECOCClassifier(optimizer=optimizer, **BASE | {"n_bits": 3, "max_iter": 8}).fit(*blobs)
    assert model.score(*blobs) > 0.75


@pytest.mark.parametrize(
    "option",
    [
        {"code": "random"},
        {"start_code": "hadamard"},
        {"n_bits": 7},
        {"hidden": 3},
        {"decoding": "hamming"},
        {"decoding": "likelihood"},
        {"network": "madaline"},
        {"code_objective": "empirical"},
        {"regularization": 0},
        {"flip_threshold": 10},
        {"variance": 3},
        {"code_share": 0.25},
        {"optimizer_options": {"lr": 0.1}},
        {"epoch_size": 100},
        {"batch_size": 32},
        {"weight_decay": 0.01},
    ],
    ids=str,
)
def test_each_option_has_an_effect(option, pixels):
    base = BASE | {"regularization": 3, "code_objective": "em"}
    plain, changed = (ECOCClassifier(**base | o).fit(*pixels) for o in ({}, option))
    proba = changed.predict_proba(pixels[0])
    assert not np.array_equal(plain.predict_proba(pixels[0]), proba)
    assert np.array_equal(proba.argmax(1), changed.predict(pixels[0]))


def test_a_crowded_code_spreads_out_as_far_as_regularization_asks(pixels):
    settings = BASE | {"start_code": "one_per_class", "n_bits": 10, "max_iter": 8}
    codes = (ECOCClassifier(**settings, regularization=weight).fit(*pixels).code_ for weight in (0, 0.8))
    crowded, spread = (pair_distances(check_code(code)).mean() for code in codes)
    assert spread > crowded + 1


@pytest.mark.parametrize("settings", [{}, {"network": "madaline", "code_objective": "empirical"}])
def test_a_one_per_class_start_grows_apart(settings, pixels):
    settings = (
        BASE | {"start_code": "one_per_class", "n_bits": 10, "max_iter": 18, "epoch_size": 500} | settings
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
    settings = BASE | {"n_bits": bits, "hidden": 32, "max_iter": 12, "check_every": 12, "code_share": 0.2}
    model = ECOCClassifier(**settings).fit(x, y)
    assert check_code(model.code_).shape == (classes, bits)
    assert model.score(x, y) > least_accuracy
