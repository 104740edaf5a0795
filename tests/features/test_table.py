import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from softmmp_torch import GradientFeatures, TableEncoder, load
from softmmp_torch.checks import DataWarning

RNG = np.random.default_rng(0)
MEASURES = (3000 + 1000 * RNG.random(60)).round(1)


def kind_of(cells, name="x"):
    return (
        TableEncoder().fit(pd.DataFrame({name: cells, "other": RNG.random(len(cells))})).columns_[0]
    )


@pytest.fixture
def mixed():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=300)
    colour = np.where(rng.random(300) < 0.9, np.array(["red", "blue"])[y], "green")
    size = np.where(rng.random(300) < 0.1, np.nan, rng.normal(size=300) + y)
    return pd.DataFrame({"Colour": colour, "size": size, "ripe": rng.random(300) < 0.5}), y


def test_categories_are_encoded_as_by_scikit_learn(mixed):
    wanted = OneHotEncoder(sparse_output=False).fit_transform(mixed[0][["Colour"]])
    np.testing.assert_array_equal(TableEncoder().fit_transform(mixed[0])[:, :3], wanted)


@pytest.mark.parametrize(
    "respell",
    [
        lambda f: f.convert_dtypes(),
        lambda f: f.astype({"Colour": "category"}),
        lambda f: f.astype(object),
        lambda f: f.assign(size=f["size"].map(lambda v: "?" if np.isnan(v) else f" {v!r}")),
        lambda f: f.assign(ripe=f["ripe"].map({True: "TRUE", False: "false"})),
        lambda f: f[["ripe", "size", "Colour"]].rename(columns=str.upper).assign(extra="x"),
        lambda f: f.to_numpy(),
    ],
)
def test_every_spelling_of_a_table_gives_the_same_features(respell, mixed):
    encoder = TableEncoder().fit(mixed[0])
    np.testing.assert_array_equal(encoder.transform(respell(mixed[0])), encoder.transform(mixed[0]))


@pytest.mark.parametrize("spell", ["{:,.1f}", "${:,.2f}", "{} mm", "{}%", "{:_.1f}"])
def test_numbers_in_another_spelling_are_read_rightly(spell):
    cells = pd.DataFrame({"x": [spell.format(value).replace("_", " ") for value in MEASURES]})
    np.testing.assert_allclose(TableEncoder().fit_transform(cells)[:, 0], MEASURES)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([*MEASURES[:9], "about 3", *MEASURES], "row 9, column 'x': 'about 3' is not a number"),
        ([1, 2, 3] * 40 + ["tow"], "'tow' is not a number"),
        ([f"{v:,.0f}" for v in MEASURES], "thousands or decimals"),
        ([f"{v:,.0f} €".replace(",", ".") for v in MEASURES] + ["212 €"], "thousands or decimals"),
        (["8.766", "212", "1.250", "3.100"], "--decimal"),
        ([f"{day:02}.01.2024" for day in range(1, 7)], "day or the month"),
        (
            [f"{v} {'mm' if i % 3 else 'cm'}" for i, v in enumerate(MEASURES)],
            "not in the column's unit, 'mm'",
        ),
    ],
)
def test_doubtful_numbers_are_refused_by_name_and_never_become_categories(cells, message):
    with pytest.raises(ValueError, match=message):
        TableEncoder().fit_transform(pd.DataFrame({"x": cells}))


@pytest.mark.parametrize(
    "values", [["2", "3", "4", "5more"], ["1st", "2nd", "3rd"], ["10-19", "20-29"]]
)
def test_codes_are_categories(values):
    assert kind_of(values * 20).categories == sorted(values)


@pytest.mark.parametrize(
    ("name", "cells", "reason"),
    [
        ("n", RNG.permutation(60) + 151, "numbers the rows"),
        ("PassengerId", RNG.integers(10**6, size=60), "by its name"),
        ("name", [f"Person {i}" for i in range(60)], "--text or --categorical"),
        (
            "ticket",
            [f"{i}" if i % 3 else f"PC {i}" for i in range(900, 1500, 10)],
            "--text or --categorical",
        ),
        ("nothing", [None] * 60, "empty"),
    ],
)
def test_what_cannot_be_used_is_left_out_with_the_reason(name, cells, reason):
    with pytest.warns(DataWarning, match=f"'{name}'.*{reason}"):
        assert kind_of(cells, name).NAME == "unused"


def test_the_user_can_overrule():
    table = pd.DataFrame({"id": range(30), "zip": [10115, 20095] * 15, "age": ["old", *range(29)]})
    encoder = TableEncoder(categorical=["ZIP"], numeric=[0, "age"]).fit(table)
    assert [each.NAME for each in encoder.columns_] == ["number", "category", "number"]
    assert np.isnan(encoder.transform(table)[0, 4])


def test_a_saved_model_answers_for_unseen_categories_and_missing_values(quick, mixed):
    x, y = mixed
    with pytest.warns(DataWarning, match="Left out"):
        quick().fit(x.assign(Id=range(300)), pd.Series(y, dtype="Int64")).save("model")
    model = load("model")
    assert model.score(x, y) > 0.9
    odd = pd.DataFrame({"colour": ["mauve", None], "size": [4.0, -3.0], "ripe": [None, True]})
    assert model.predict(odd).dtype == np.int64
    assert np.isfinite(model.predict_proba(odd)).all()


def test_a_sparse_matrix_gives_the_model_of_a_dense_one(quick, blobs):
    x, y = blobs[0].clip(0), blobs[1]
    many = np.tile(x, (8, 1))
    np.testing.assert_array_equal(
        quick().fit(sparse.coo_matrix(x), y).predict_proba(sparse.csc_array(many)),
        quick().fit(x, y).predict_proba(many),
    )


def test_a_column_that_gives_the_label_away_is_named(quick, mixed):
    x, y = mixed
    with pytest.warns(DataWarning, match="alone: 'alive', 'score'"):
        quick().fit(x.assign(alive=np.array(["no", "yes"])[y], score=y + RNG.random(300)), y)


def test_flattened_images_are_matched_by_their_columns_names(quick, digits):
    frame = pd.DataFrame(digits[0][:100].reshape(100, -1)).add_prefix("p")
    model = quick(features=GradientFeatures(image_shape=(8, 8)), n_features=10).fit(
        frame, digits[1][:100]
    )
    model.save("model")
    np.testing.assert_array_equal(
        load("model").confidence(frame.iloc[:, ::-1]), model.confidence(frame)
    )


class TopHalf(GradientFeatures):
    def transform(self, X):
        return np.reshape(X, (len(X), -1))[:, :32]


class Doubled(GradientFeatures):
    def expand(self, *arguments):
        return super().expand(*arguments).repeat(1, 1, 2)


@pytest.mark.parametrize(
    ("encoder", "width"), [(TopHalf(), 32), (Doubled(grid=2), 64), (StandardScaler(), 64)]
)
def test_an_encoder_of_ones_own_is_used_and_never_swapped(encoder, width, quick, digits):
    x = (
        digits[0][:100]
        if isinstance(encoder, GradientFeatures)
        else digits[0][:100].reshape(100, -1)
    )
    model = quick(features=encoder, n_features=10).fit(x, digits[1][:100])
    assert (type(model.features_), model.n_features_in_) == (type(encoder), width)
    model.save("model")
    with pytest.raises(ValueError, match=type(encoder).__name__):
        load("model")
    np.testing.assert_array_equal(
        load("model", features=model.features_).confidence(x), model.confidence(x)
    )


class Logged(TableEncoder):
    def expand(self, *arguments):
        return super().expand(*arguments).asinh()


class Halved(TableEncoder):
    def transform(self, X):
        return super().transform(X) / 2


@pytest.mark.parametrize("kind", [Logged, Halved])
def test_a_subclass_of_the_table_encoder_keeps_its_columns(kind, quick, mixed):
    model = quick(features=kind(), map="plain").fit(*mixed)
    model.save("model")
    for each in model, load("model", features=model.features_):
        assert each.column_importance(mixed[0]).index[0] == "Colour"
        np.testing.assert_array_equal(each.confidence(mixed[0]), model.confidence(mixed[0]))
