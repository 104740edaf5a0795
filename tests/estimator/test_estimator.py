import copy
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from softmmp_torch import ECOCClassifier, GradientFeatures, TableEncoder, load
from softmmp_torch.devices import default_torch_state
from softmmp_torch.maps.recipes import NetworkRecipe
from softmmp_torch.softmmp.classifier import SoftMMPClassifier

EXPECTED_FAILURES = {
    f"check_sample_weight_equivalence_on_{kind}_data": (
        "The folds, the starts and the batches are drawn over rows, so a repeated row and a row "
        "of weight 2 give statistically equal but not identical fits."
    )
    for kind in ("dense", "sparse")
}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_scikit_learns_estimator_checks(quick):
    model = quick(patience=5)  # One check asks for 1,000 iterations.
    if model.KIND == "ecoc":  # The maps are the same for both, and take most of the time.
        model.set_params(map="plain", epoch_size=300)
    check_estimator(model, expected_failed_checks=EXPECTED_FAILURES)


def test_arrays_frames_and_tensors_give_one_model(quick, blobs):
    x, y = blobs
    wanted = quick().fit(x, y).predict_proba(x)
    frame, tensor = pd.DataFrame(x, columns=list("abcd")), torch.tensor(x, requires_grad=True)
    np.testing.assert_array_equal(quick().fit(frame, pd.Series(y)).predict_proba(frame), wanted)
    np.testing.assert_array_equal(
        quick().fit(tensor, torch.tensor(y)).predict_proba(tensor), wanted
    )


def test_grid_search_over_a_pipeline_and_pickle(quick, digits):
    images, labels = digits[0][:300], digits[1][:300]
    pipeline = make_pipeline(GradientFeatures(), quick(n_features=20, map="plain"))
    search = GridSearchCV(pipeline, {"gradientfeatures__grid": [1, 5]}, cv=2).fit(images, labels)
    assert search.best_params_ == {"gradientfeatures__grid": 5}
    assert np.array_equal(
        pickle.loads(pickle.dumps(search)).predict(images), search.predict(images)
    )


def test_a_seed_fixes_the_model_and_the_global_state_is_untouched(quick, digits):
    images, labels = digits[0][:100], digits[1][:100]
    torch_state, numpy_state = torch.get_rng_state(), np.random.get_state()[1].copy()
    first, again, other = (
        quick(random_state=s, n_features=10).fit(images, labels).predict_proba(images)
        for s in (1, 1, None)
    )
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert torch.equal(torch_state, torch.get_rng_state())
    assert (numpy_state == np.random.get_state()[1]).all()


def test_torchs_default_precision_has_no_say(quick, digits):
    images, labels = digits[0][:100], digits[1][:100]
    wanted = quick(n_features=10).fit(images, labels).predict_proba(images)
    torch.set_default_dtype(torch.float64)
    try:
        got = quick(n_features=10).fit(images, labels).predict_proba(images)
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_sample_weights_decide_between_conflicting_labels(quick):
    x = np.tile(np.random.default_rng(0).normal(size=(100, 2)), (2, 1))
    y = np.repeat([0, 1], 100)
    for favoured in 0, 1:
        model = quick().fit(x, y, sample_weight=np.where(y == favoured, 20, 1))
        assert (model.predict(x) == favoured).mean() > 0.95


def test_a_weight_of_zero_removes_the_sample(quick, blobs):
    x, y = blobs
    weighted = quick().fit(x, y, sample_weight=np.arange(len(y)) < 200)
    np.testing.assert_array_equal(
        weighted.predict_proba(x), quick().fit(x[:200], y[:200]).predict_proba(x)
    )


@pytest.mark.parametrize(
    ("option", "less", "more", "measure"),
    [
        ("n_features", 5, 10, lambda folds: folds.x.shape[3]),
        (
            "scaling",
            "columns",
            "shared",
            lambda folds: folds.x[0, 0, :, 0].var() / folds.x[0, 0].var(0).sum(),
        ),
        ("n_distortions", 0, 2, lambda folds: folds.x.shape[1]),
        ("validation_fraction", 0, 0.5, lambda folds: len(folds.held_out)),
    ],
)
def test_each_shared_option_moves_its_measure_the_right_way(
    option, less, more, measure, quick, blobs, digits
):
    x, y = (
        (blobs[0] * [9, 1, 1, 1], blobs[1])
        if option == "scaling"
        else (digits[0][:100], digits[1][:100])
    )
    trainers = (
        quick(**{"n_features": 10, "map": "plain", option: v}).make_trainer(x, y)
        for v in (less, more)
    )
    low, high = (measure(trainer.folds) for trainer in trainers)
    assert low < high


def test_patience_that_cannot_work_is_warned_of(quick, blobs):
    with pytest.warns(UserWarning, match="patience has no effect"):
        quick(keep="last", patience=1, map="plain").fit(*blobs)


def test_a_tiny_validation_fraction_makes_few_folds_and_the_limits_count_them(
    quick, blobs, monkeypatch
):
    assert quick(validation_fraction=0.01, map="plain").make_trainer(*blobs).folds.n_folds == 11
    monkeypatch.setattr("softmmp_torch.fit.prepare.MAX_PAIRS", 300 * 3 * 2)
    quick(validation_fraction=0.5, map="plain").make_trainer(*blobs)
    with pytest.raises(ValueError, match="in all folds"):
        quick(validation_fraction=0.2).make_trainer(*blobs)


@pytest.mark.parametrize("change", ["load_state_dict", "data"])
def test_every_precision_sees_changed_weights(change, quick, blobs):
    x, y = blobs
    model = quick(map="plain").fit(x, y)
    before, state = model.predict_proba(x), model.chain_.state_dict()
    if change == "data":
        model.chain_.map.projection.matrix.data.neg_()
    else:
        model.chain_.load_state_dict(
            state | {"map.projection.matrix": -state["map.projection.matrix"]}
        )
    assert np.abs(model.predict_proba(x) - before).max() > 0.5
    np.testing.assert_allclose(
        model.predict_proba(x), model.predict_proba(x.astype("f4")), atol=1e-4
    )


def test_overlapping_threads_put_the_default_type_back(request):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float64)
    first, second = default_torch_state(), default_torch_state()
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert torch.get_default_dtype() == torch.float32
    second.__exit__(None, None, None)
    assert torch.get_default_dtype() == torch.float64


def test_the_best_iterate_is_kept_and_patience_ends_the_fit(quick, blobs):
    wild = {"optimizer": "adam", "optimizer_options": {"lr": 3.0}, "max_iter": 12, "check_every": 1}
    best = quick(**wild, patience=3).fit(*blobs)
    assert best.best_iteration_ == np.nanargmin([row["brier/val"] for row in best.history_])
    assert best.n_iter_ == best.best_iteration_ + 3
    assert quick(max_iter=12, keep="last").fit(*blobs).best_iteration_ == 12


def test_held_out_samples_are_really_unseen(quick):
    rng = np.random.default_rng(0)
    images, labels = rng.random((120, 8, 8)), np.arange(120) % 2
    model = quick(keep="last", map="plain").fit(images, labels)
    assert model.history_[-1]["error/train"] < 0.15
    assert model.validation_.error > 0.35


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        *((name, None) for name in ("gd", "adam", "cmaes", "hybrid", "cmaes_reference")),
        ("hybrid", {"covariance": "full", "decompose_every": 7}),
    ],
)
def test_a_resumed_fit_is_the_unbroken_one_bit_for_bit(optimizer, options, quick, blobs):
    settings = {
        "optimizer": optimizer,
        "optimizer_options": options,
        "max_iter": 4,
        "check_every": 1,
        "keep": "last",
    }
    if quick().KIND == "ecoc":
        settings |= {"n_bits": 3, "hidden": 2, "epoch_size": 128, "regularization": 3}
    checkpoints = []
    unbroken = quick(**settings).fit(
        *blobs,
        callback=lambda p: checkpoints.append({k: v.clone() for k, v in p.checkpoint.items()}),
    )
    for checkpoint in checkpoints[::2]:
        resumed = quick(**settings, random_state=None).fit(*blobs, resume=checkpoint)
        assert np.array_equal(resumed.predict_proba(blobs[0]), unbroken.predict_proba(blobs[0]))
        assert resumed.history_ == unbroken.history_


AWKWARD = {
    "constant and duplicate columns": lambda x, y: (np.c_[x, x, np.full(len(x), 0.1)], y),
    "more features than samples": lambda x, y: (
        x[:30] @ np.random.default_rng(0).normal(size=(4, 1500)),
        y[:30],
    ),
    "a class of one sample": lambda x, y: (x, np.r_[9, y[1:]]),
    "one sample in every class": lambda x, y: (x[:3], np.arange(3)),
    "1000 to 1": lambda x, y: (
        np.r_[np.tile(x[y == 0], (20, 1)), x[y == 1][:2] + 50],
        np.r_[np.zeros(2000), 1, 1],
    ),
    "huge units": lambda x, y: (x * 1e200, y),
    "tiny units": lambda x, y: (x * 1e-200, y),
    "mixed units and offsets": lambda x, y: (x * [1e9, 1e-9, 1, 1] + [0, 0, 1e9, 0], y),
    "classes that are points": lambda x, y: (np.eye(3)[y], y),
    "a column that gives the class away": lambda x, y: (np.c_[x * 1e-9, y], y),
}


@pytest.mark.parametrize("case", AWKWARD)
def test_awkward_data_fits_without_nan_or_warnings(case, quick, blobs):
    x, y = AWKWARD[case](*blobs)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", "The label is given away")
        model = quick(**{"n_components": "auto"} if quick().KIND == "softmmp" else {}).fit(x, y)
        proba, confidence = model.assess(np.r_[x, np.full_like(x[:1], 1e300)])
    assert np.allclose(proba.sum(1), 1)
    assert ((confidence >= 0) & (confidence <= 1)).all()
    least = 0.6 if len(x) == 3 else 0.7  # Each of three lone rows is trained on with noise.
    assert balanced_accuracy_score(y, model.predict(x)) > least


@pytest.mark.parametrize(
    "x", [np.ones((20, 3)), np.zeros((20, 8, 8))], ids=["constant", "blank images"]
)
def test_data_without_information_gives_finite_answers(x, quick):
    assert np.isfinite(quick().fit(x, np.arange(20) % 2).predict_proba(x)).all()


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (np.eye(4), np.zeros(4), "only one class"),
        (np.full((4, 2), np.inf), np.arange(4) % 2, "inf is beyond"),
        (np.broadcast_to(0.0, (100_000, 50_000)), np.arange(100_000) % 2, "values, over the limit"),
        (np.broadcast_to(0.0, (2, 200_000)), np.arange(2), "columns, over the limit"),
        (np.zeros((5000, 1)), np.arange(5000), "classes"),
        (np.broadcast_to(0.0, (2_000_000, 8, 8)), np.zeros(2_000_000), "distorted copies"),
    ],
    ids=range(6),
)
def test_impossible_data_is_refused_in_plain_words(x, y, message, quick):
    with pytest.raises(ValueError, match=message):
        quick().fit(x, y)


@pytest.mark.parametrize("change", ["labels", "cell", "weights", "rows", "setting"])
def test_a_checkpoint_resumes_only_its_own_fit(change, quick, blobs):
    x, y = blobs
    checkpoints = []
    quick().fit(
        x, y, callback=lambda p: checkpoints.append({k: v.clone() for k, v in p.checkpoint.items()})
    )
    others = {
        "labels": (x, (y + 1) % 3),
        "cell": (x + np.eye(300, 1), y),
        "weights": (x, y, 1 + y),
        "rows": (x[1:], y[1:]),
    }
    with pytest.raises(
        ValueError, match="n_features was 100" if change == "setting" else "data changed"
    ):
        quick(n_features=2 if change == "setting" else 100).fit(
            *others.get(change, blobs), resume=checkpoints[1]
        )


def test_a_setting_changed_after_the_fit_changes_nothing_saved_or_not(blobs):
    model = ECOCClassifier(max_iter=2, random_state=0).fit(*blobs)
    before = model.predict_proba(blobs[0])
    model.set_params(decoding="hamming", network="madaline").save("model")
    for each in model, load("model"):
        np.testing.assert_array_equal(each.predict_proba(blobs[0]), before)


def test_a_checkpoint_from_the_network_map_refuses_other_features(blobs, tuned):
    (x, y), seen = blobs, []
    model = SoftMMPClassifier(map="network", max_iter=0, validation_fraction=0.5, random_state=0)
    model = tuned(model, networks=NetworkRecipe(epochs=0, min_steps=2))
    model.fit(x, y, map_callback=lambda progress: seen.append(progress.checkpoint))
    as_of_version_3 = {
        name: t for name, t in seen[0].items() if name not in ("data.scaled", "encoder")
    }
    for other, checkpoint in (x[::-1], seen[0]), (x[:, :3], seen[0]), (x[:, :3], as_of_version_3):
        with pytest.raises(ValueError, match=r"data changed|expecting 4 features"):
            model.fit(other, y, resume=checkpoint)
    assert model.fit(x * (1 + 1e-7), y, resume=seen[0]).n_iter_ == 0


def test_a_resumed_fit_compares_its_settings_by_value(blobs):
    settings, seen = {"map": "plain", "max_iter": 0, "validation_fraction": 0.5}, []
    SoftMMPClassifier(damping=0.0, class_weight={0: 2.0, 1: 1}, **settings).fit(
        *blobs, callback=seen.append
    )
    model = SoftMMPClassifier(damping=0, class_weight={1: 1, 0: 2}, **settings)
    model.fit(*blobs, resume=seen[0].checkpoint)
    with pytest.raises(ValueError, match="class_weight was"):
        model.set_params(class_weight={0: 1, 1: 2}).fit(*blobs, resume=seen[0].checkpoint)


def test_a_resumed_fit_takes_its_columns_from_the_checkpoint(quick, blobs, monkeypatch):
    x, y = blobs
    table = (
        pd.DataFrame(x)
        .assign(note=[f"seen near the old gate {n % 70}" for n in range(300)])
        .rename(columns=str)
    )
    seen = []
    whole = quick(map="plain").fit(
        table, y, callback=lambda p: seen.append(copy.deepcopy(p.checkpoint))
    )
    monkeypatch.setattr(TableEncoder, "detect", None)
    resumed = quick(map="plain").fit(table, y, resume=seen[1])
    np.testing.assert_array_equal(resumed.predict_proba(table), whole.predict_proba(table))
    with pytest.raises(ValueError, match="settings changed"):
        quick(map="plain", features=TableEncoder(categorical=["note"])).fit(
            table, y, resume=seen[1]
        )
