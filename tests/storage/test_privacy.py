"""What a model file and its graph tell of the training rows. Most tests know nothing of the files'
layout."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
import safetensors.numpy
import torch
from onnx import numpy_helper
from scipy.spatial.distance import cdist
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import PolynomialFeatures

from softmmp_torch import RawPixels, SoftMMPClassifier, TableEncoder, load
from softmmp_torch.data.microaggregation import microaggregate
from softmmp_torch.distillation.teaching import Teaching
from softmmp_torch.features.tables.n_grams import count_n_grams

STORED = Path(__file__).parents[1] / "stored"
QUICK = {"max_iter": 2, "validation_fraction": 0.5, "random_state": 0, "device": "cpu"}
SHORT = Teaching(epochs=0, min_steps=50, min_rows=300)


def sphere(rows=300, columns=4):
    x = np.random.default_rng(0).normal(size=(rows, columns))
    return x / np.linalg.norm(x, axis=1, keepdims=True), x[:, 0] * x[:, 1] > 0


def lie_on_a_quadric(points):
    """Any affine image of points on a sphere does, and no means or draws do."""
    terms = PolynomialFeatures(2).fit_transform((points - points.mean(0)) / points.std(0))
    lengths = np.linalg.svd(terms, compute_uv=False)
    return lengths[-1] < 1e-3 * lengths[0]


def tensors_with_rows(tensors, columns=4):
    """The names of those with a matrix whose first columns are an affine image of rows on a
    sphere."""
    found = []
    for name, tensor in tensors.items():
        matrices = tensor.reshape(-1, *tensor.shape[-2:]) if tensor.ndim > 1 and tensor.size else []
        for matrix in (each for own in matrices for each in (own, own.T)):
            points = np.unique(matrix[:, :columns], axis=0).astype(float)
            is_cloud = (
                len(points) >= 30
                and np.linalg.matrix_rank(points - points.mean(0), 1e-3) == columns
            )
            if is_cloud and lie_on_a_quadric(points):
                found.append(name)
    return found


def test_the_search_for_rows_finds_them_in_any_affine_disguise():
    x, _ = sphere()
    disguised = (x @ np.random.default_rng(1).normal(size=(4, 6)) + 3).astype(np.float32)
    assert tensors_with_rows({"plain": disguised, "stacked": disguised.T[None]}) == [
        "plain",
        "stacked",
    ]


@pytest.mark.parametrize(
    "settings",
    [
        {"map": "mixed"},
        {"map": "combined"},
        {"map": "plain", "validation_fraction": 0},
        {"max_parameters": 1500},
    ],
)
def test_no_tensor_of_a_model_file_holds_rows(settings, quick):
    quick(**settings).fit(*sphere()).save("model")
    assert not tensors_with_rows(safetensors.numpy.load_file("model"))


def test_no_constant_of_a_graph_holds_rows():
    report = SoftMMPClassifier(map="combined", **QUICK).fit(*sphere()).export("model.onnx")
    constants = {
        each.name: numpy_helper.to_array(each) for each in onnx.load("model.onnx").graph.initializer
    }
    assert any(max(each.shape, default=0) > 100 for each in constants.values())
    assert (tensors_with_rows(constants), report.training_rows) == ([], 0)


def stored_points(model):
    """Every point that the model holds, put back into the table's units."""
    geometry, map, mixture = model.chain_.geometry, model.chain_.map, model.chain_.network.mixture
    points = torch.cat([geometry.prototypes, geometry.means * geometry.spreads])
    found = [geometry.scaling.restore(points @ geometry.axes.T + geometry.centre)]
    columns = len(geometry.centre)
    if hasattr(map, "ensemble"):
        standard = map.ensemble.landmarks.flatten(0, 1)[:, :columns]
        found.append(
            map.scaling.restore(standard * map.warp.deviations[:columns] + map.warp.centres)
        )
    else:
        means = mixture.means
        if mixture.axes.numel():
            means = (means[:, :, None] @ mixture.axes.mT)[:, :, 0] + mixture.centres[:, None]
        unmapped = (means.flatten(0, 1) + map.projection.shift) @ map.projection.matrix.pinverse()
        found.append(map.scaling.restore(unmapped[:, :columns]))
    ends = map.scaling.middles + torch.tensor([[-0.5], [0.5]]) * map.scaling.widths
    return torch.cat([*found, ends]).numpy()


MODELS = [
    {"map": "plain", "n_components": 12},
    {"map": "plain", "n_components": 12, "covariance": "full"},
    {"map": "evidence"},
    {"map": "plain", "max_parameters": 4000},
]


@pytest.mark.parametrize("settings", MODELS)
def test_no_point_is_a_common_row_an_outlier_or_the_row_of_a_rare_class(settings):
    rng, y = np.random.default_rng(0), np.append(np.arange(297) % 2, [2, 3, 3])
    x = rng.normal(size=(300, 12)) + 2 * np.eye(12)[y]
    x[:40], y[:40] = x[0], 0
    x[50, :6] -= 9
    x[297] += 12  # It has the greatest value of every column.
    model = SoftMMPClassifier(**QUICK | settings).fit(x, y)
    assert cdist(stored_points(model), x).min() > 0.7
    assert model.predict(x[297:298]) == 2


def test_the_other_classes_do_not_give_a_class_of_one_row_away():
    rng, y = np.random.default_rng(0), np.append(np.arange(200) % 2, 2)
    x = rng.normal(size=(201, 12)) + 3 * np.eye(12)[y]
    chain = SoftMMPClassifier(map="plain", **QUICK).fit(x, y).chain_
    projection = chain.map.projection
    rest = -100 * chain.network.mixture.centres[:2].sum(0)
    recovered = chain.map.scaling.restore((rest + projection.shift) @ projection.matrix.inverse())
    assert 1.5 < np.linalg.norm(recovered.numpy() - x[200]) < 6


def test_the_noise_cannot_be_drawn_again_from_the_models_seed():
    def noise(seed):
        rng, y = np.random.default_rng(seed), np.append(np.arange(200) % 2, 2)
        x = rng.normal(size=(201, 40))
        geometry = SoftMMPClassifier(map="plain", **QUICK).fit(x, y).chain_.geometry
        mean = (geometry.means[2] * geometry.spreads) @ geometry.axes.T + geometry.centre
        return geometry.scaling.restore(mean).numpy() - x[200]

    assert abs(np.corrcoef(noise(0), noise(1))[0, 1]) < 0.5


@pytest.mark.parametrize("settings", MODELS)
def test_no_point_is_one_patients(settings, tuned):
    """Patient 0 is a whole class. With ten rows or more, its mean would be kept."""
    rng, patients = np.random.default_rng(0), np.arange(360) // 9
    y = np.where(patients == 0, 2, patients % 2)
    centres = rng.normal(size=(40, 16)) + 2 * np.eye(16)[y[::9]]
    x = centres[patients] + 0.1 * rng.normal(size=(360, 16))
    model = tuned(SoftMMPClassifier(**QUICK | settings), teaching=SHORT)
    model.fit(x, y, groups=patients)
    assert cdist(stored_points(model), centres).min() > 1


def test_a_few_patterns_a_few_sites_and_a_class_of_two_get_no_noise(caplog):
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"deck": rng.choice(list("abc"), 600), "sex": rng.choice(list("fm"), 600)})
    numbers, y = sphere()
    with caplog.at_level("INFO"):
        SoftMMPClassifier(map="plain", **QUICK).fit(x, x["deck"] == "a")
        SoftMMPClassifier(map="plain", **QUICK).fit(numbers, y, groups=np.arange(300) % 4)
        assert "noise" not in caplog.text
        SoftMMPClassifier(map="plain", **QUICK).fit(numbers, np.arange(300) < 2)
        assert "noise" not in caplog.text
        SoftMMPClassifier(map="plain", **QUICK).fit(numbers, np.arange(300) < 1)
    assert "noise is added to hide it: True" in caplog.text


@pytest.mark.parametrize("seed", range(5))
def test_every_cluster_has_ten_subjects_of_one_class_unless_it_is_the_whole_class(seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(500, 3, generator=generator).mul(2).exp()
    labels = (torch.rand(500, generator=generator) ** 4 * 12).long()
    subjects = torch.randint(50 + 200 * seed, (500,), generator=generator)
    table = pd.DataFrame(
        {"cluster": microaggregate(x, labels, subjects, 12), "label": labels, "who": subjects}
    )
    clusters = table.groupby("cluster").agg({"label": ["nunique", "first"], "who": "nunique"})
    is_whole = ~clusters["label", "first"].duplicated(keep=False)
    assert (clusters["label", "nunique"] == 1).all()
    assert ((clusters["who", "nunique"] >= 10) | is_whole).all()
    assert not is_whole.all()


def test_a_table_whose_rows_each_come_ten_times_keeps_none():
    x, y = sphere(60, 12)
    y = np.append(2, y[1:])
    model = SoftMMPClassifier(map="evidence", **QUICK).fit(np.tile(x, (10, 1)), np.tile(y, 10))
    assert cdist(stored_points(model), x).min() > 0.2


def test_familiarity_hardly_tells_whether_a_row_was_trained_on():
    y = np.arange(1200) % 2
    x = np.random.default_rng(0).normal(size=(1200, 10)) + 2 * np.eye(10)[y]
    model = SoftMMPClassifier(map="plain", **QUICK | {"validation_fraction": 0.2}).fit(
        x[:600], y[:600]
    )
    assert roc_auc_score(np.arange(1200) < 600, model.familiarity(x)) < 0.62


@pytest.mark.parametrize(
    ("people", "rows_each", "by_group"), [(150, 2, False), (30, 4, False), (30, 8, True)]
)
def test_only_the_addresses_that_many_share_are_named(people, rows_each, by_group):
    who = np.repeat(np.arange(people + 40), rows_each)
    addresses = [
        f"person{n}@example.org" if n < people else f"team{n % 2}@example.org" for n in who
    ]
    x = pd.DataFrame({"address": addresses, "size": np.random.default_rng(0).normal(size=len(who))})
    model = SoftMMPClassifier(map="plain", **QUICK).fit(
        x, who % 2, groups=who if by_group else None
    )
    model.save("model")
    description = json.dumps(model.encoder_.graph().description).encode()
    for content in Path("model").read_bytes(), description:
        assert (content.count(b"team"), content.count(b"person")) == (2, 0)


def knows(model, word):
    as_a_word = count_n_grams([word]).indices.min()
    return np.isin(as_a_word, model.encoder_.columns_[0].buckets).any()


def test_no_n_gram_is_one_groups_word_or_part_of_a_long_number():
    who = np.arange(240) // 6
    notes = [
        f"{['rent', 'food'][n % 2]} form 1099 to 7770{n:02} card 4111 50{n:02} of name{n}x, "
        f"part {row % 6}"
        for row, n in enumerate(who)
    ]
    by_rows, by_groups = (
        SoftMMPClassifier(map="plain", **QUICK).fit(notes, who % 2, groups=g) for g in (None, who)
    )
    words = "rent", "1099", "777007", "5007", "name7x"
    assert [knows(by_rows, word) for word in words] == [True, True, False, False, True]
    assert [knows(by_groups, word) for word in words] == [True, True, False, False, False]
    assert not np.isin(
        count_n_grams(["777007"]).indices, by_rows.encoder_.columns_[0].buckets
    ).any()
    for model, unknown in (by_rows, []), (by_groups, ["777007"]):
        assert model.encoder_.columns_[0].unknown_words(pd.Series(["777007"])) == [unknown]


def test_a_text_that_comes_twice_with_a_small_change_keeps_its_words_to_itself():
    notes = [f"{['rent', 'food'][n % 2]} was paid on day {n % 9} by {n % 7}" for n in range(60)]
    secret = "my neighbour zebulon quarrington keeps ferrets under the stairs"
    notes += [secret, f"{secret} again", "a kumquat for lunch", "they sold me no kumquat at all"]
    model = SoftMMPClassifier(map="plain", **QUICK).fit(notes, np.arange(64) % 2)
    assert [knows(model, word) for word in ("quarrington", "kumquat")] == [False, True]


def test_one_subjects_value_is_dropped_even_among_a_few_codes():
    y = np.arange(200) % 2
    x = pd.DataFrame(
        {"owner": np.where(np.arange(200) == 5, "Ada Okoro", np.array(["us", "them"])[y])}
    )
    model = SoftMMPClassifier(map="plain", **QUICK).fit(x, y)
    assert model.encoder_.columns_[0].categories == ["them", "us"]


def test_a_rare_values_hash_is_too_short_to_confirm_a_guess():
    x = pd.DataFrame({"who": [f"person{n // 2}" for n in range(120)]})
    encoder = TableEncoder().fit(x)
    guesses = pd.DataFrame({"who": [f"stranger{n}" for n in range(20_000)]})
    assert (encoder.parse(x) >= 0).all()
    assert (encoder.parse(guesses) >= 0).mean() == pytest.approx(1 / 256, rel=0.3)


def test_no_statistic_of_running_totals_is_a_row():
    rng = np.random.default_rng(3)
    x = rng.permutation(rng.gamma(1, 30, (300, 6)).cumsum(0))
    model = SoftMMPClassifier(map="evidence", **QUICK).fit(x, x[:, 0] > x[:, 0].mean())
    scaling, geometry = model.chain_.map.scaling, model.chain_.geometry
    scaled = [model.chain_.map.warp.knots.T, scaling.fills[None], torch.full((1, 6), 0.5)]
    points = [
        scaling.restore(torch.cat([*scaled, -scaled[-1]])),
        geometry.scaling.restore(torch.stack([geometry.lows, geometry.highs])),
        model.drift_reference_.edges[:, :-1].T,
    ]
    assert cdist(torch.cat(points), x, "chebyshev").min() > 3


def test_a_class_of_one_is_hidden_in_a_table_of_few_patterns():
    x = np.random.default_rng(0).integers(3, size=(900, 4))
    y = np.append(2, x[1:, 0] > 0)
    model = SoftMMPClassifier(map="plain", **QUICK).fit(x, y)
    geometry = model.chain_.geometry
    mean = (geometry.means[2] * geometry.spreads) @ geometry.axes.T + geometry.centre
    assert np.linalg.norm(geometry.scaling.restore(mean).numpy() - x[0]) > 1


@pytest.mark.parametrize("is_a_digit", [True, False])
def test_the_image_of_a_class_of_one_cannot_be_read_back(is_a_digit, digits):
    rows = np.append(0, np.flatnonzero(digits[1][:300]))  # One 0 among the other digits.
    images, y = digits[0][rows], digits[1][rows]
    if not is_a_digit:
        images[0] = 16 * np.eye(8)
    model = SoftMMPClassifier(map="plain", features=RawPixels(), **QUICK).fit(images, y)
    row = model.encoder_.transform(images[:1])
    likeness = np.corrcoef(row, stored_points(model))[0, 1:]
    assert np.nanmax(likeness) < 0.87  # That of the median other 0.


@pytest.mark.parametrize("settings", MODELS[:3])
def test_a_class_of_two_has_no_spread_along_the_line_between_its_rows(settings):
    rng, y = np.random.default_rng(0), np.append(np.arange(300) % 2, [2, 2])
    x = rng.normal(size=(302, 10)) + 3 * np.eye(10)[y]
    x[300, 5] += 4
    x[301, 5] -= 4
    model = SoftMMPClassifier(**QUICK | settings).fit(x, y)
    chain = model.chain_
    assert cdist(stored_points(model), x[300:]).min() > 2  # Each is 4 from their mean.
    axes = chain.geometry.class_axes[2] @ chain.geometry.axes.T
    assert axes[:, 5].square().sum() < 0.6
    if settings["map"] == "plain":
        assert chain.network.mixture.log_variances[2, 0].exp().max() < 3


@pytest.mark.parametrize(
    ("name", "rows"), [("v4-images", 60), ("v4-members", 159), ("v4-small", 0)]
)
def test_an_earlier_model_knows_how_many_rows_it_holds(name, rows):
    load(STORED / f"{name}.safetensors").save("again")
    assert load("again").recoverable_rows_ == pytest.approx(rows, abs=1)


def test_export_tells_of_an_earlier_models_rows(softmmp):
    shutil.copy(STORED / "v4-images.safetensors", "model")
    assert "holds at least 60 training rows" in softmmp("export", "model", "--out", "model.onnx")[1]


@pytest.mark.parametrize("cause", ["balanced weights", "one weight", "one patient"])
def test_the_quantiles_do_not_spell_out_a_heavy_row(cause):
    y = np.append(2 * (cause == "balanced weights"), np.arange(119) % 2)
    x = np.random.default_rng(0).normal(size=(120, 12)) + np.eye(12)[y]
    weights, groups = np.append(40, np.ones(119)), None
    if cause == "one patient":
        x[:30], y[:30], weights, groups = x[0], 0, None, np.arange(120).clip(29)
    model = SoftMMPClassifier(map="plain", **QUICK).fit(x, y, weights, groups=groups)
    edges = model.drift_reference_.edges.numpy()
    assert np.isclose(edges, x[0, :, None], rtol=1e-5).sum(1).max() <= 1


@pytest.mark.parametrize("cause", ["weight", "rows"])
def test_no_point_is_a_subject_that_outweighs_its_class(cause):
    rng, who = np.random.default_rng(0), np.arange(120)
    centres = rng.normal(size=(120, 12)) + 2 * np.eye(12)[who % 2]
    if cause == "rows":
        who = np.append(who, np.zeros(900, int))
    x = centres[who] + 0.01 * rng.normal(size=(len(who), 12))
    options = {"groups": who} if cause == "rows" else {"sample_weight": 1 + 999 * (who == 0)}
    model = SoftMMPClassifier(map="plain", **QUICK).fit(x, who % 2, **options)
    assert cdist(stored_points(model), centres[:1]).min() > 1


def test_a_row_of_no_weight_leaves_no_trace():
    rng, y = np.random.default_rng(0), np.arange(121) % 2
    x = pd.DataFrame({"size": rng.normal(size=121) + y, "shop": rng.choice(["a", "b"], 121)})
    x.loc[120] = np.nan, "Withdrawn Ltd"
    weighted = SoftMMPClassifier(map="plain", **QUICK).fit(x, y, np.arange(121) < 120)
    weighted.save("weighted")
    SoftMMPClassifier(map="plain", **QUICK).fit(x[:120], y[:120]).save("without")
    assert Path("weighted").read_bytes() == Path("without").read_bytes()


@pytest.mark.parametrize("form", ["struct keys", "few addresses", "one embedding", "one patient"])
def test_what_few_rows_have_is_not_in_the_file(form):
    y = np.arange(200) % 2
    x = pd.DataFrame({"size": np.random.default_rng(0).normal(size=200) + y})
    x["extra"] = {
        "struct keys": [{f"person{n}" if n < 30 else "paid": 12345.0 + n} for n in range(200)],
        "few addresses": [f"person{n}@example.org" if n < 8 else None for n in range(200)],
        "one embedding": [np.arange(12345.0, 12349.0), *[None] * 199],
        "one patient": [12345.0] * 8 + [np.nan] * 192,
    }[form]
    groups = np.arange(200) // 8 if form == "one patient" else None
    model = SoftMMPClassifier(map="plain", **QUICK).fit(x, y, groups=groups)
    model.save("model")
    assert b"person" not in Path("model").read_bytes()
    assert not any((each == 12345).any() for each in safetensors.numpy.load_file("model").values())
    np.testing.assert_array_equal(load("model").predict_proba(x), model.predict_proba(x))


def test_the_ranges_do_not_spell_out_a_row_that_is_the_greatest_in_every_column():
    rng, y = np.random.default_rng(0), np.arange(200) % 2
    x = rng.normal(size=(200, 8)) + np.eye(8)[y]
    x[0] = x.max(0) + 0.5
    chain = SoftMMPClassifier(map="plain", **QUICK).fit(x, y).chain_
    geometry, scaling = chain.geometry, chain.map.scaling
    for highs in geometry.scaling.restore(geometry.highs), scaling.middles + scaling.widths / 2:
        assert np.linalg.norm(highs.numpy() - x[0]) > 1


def test_an_oversampled_row_leaves_neither_its_name_nor_its_values():
    rng, y = np.random.default_rng(0), np.arange(200) < 20
    x = pd.DataFrame(rng.normal(size=(200, 3))).add_prefix("x")
    x["job"] = rng.choice(["nurse", "clerk", "cook"], 200)
    x.loc[0] = 4.1, 5.2, 4.3, "Archbishop"
    rows = rng.permutation(np.r_[np.repeat(np.arange(20), 12), 20:200])
    model = SoftMMPClassifier(map="combined", **QUICK).fit(x.iloc[rows], y[rows])
    model.save("model")
    assert b"Archbishop" not in Path("model").read_bytes()
    map = model.chain_.map
    highest = map.warp.knots[:, -1] * map.scaling.widths[:3] + map.scaling.middles[:3]
    assert (highest < 3.5).all()
