"""Each column is read as it was in training; and text, dates and many categories are learned
from."""

import numpy as np
import pandas as pd
import pytest
from sklearn.preprocessing import TargetEncoder

from softmmp_torch import SoftMMPClassifier, TableEncoder, load
from softmmp_torch.features.tables import text
from softmmp_torch.features.tables.encoder import BadCells

ENGLISH, GERMAN, DOLLARS = (
    ["1,200.5", "3.25", "4.5"],
    ["6.026,00", "3,5"],
    ["$51,523", "$6,468", "$950"],
)
QUICK = {"max_iter": 0, "validation_fraction": 0.5, "random_state": 0}


def later(trained, cells, **settings):
    """The numbers that a later column is read as, with None for a row that is refused."""
    encoder, table = (
        TableEncoder(**settings).fit(pd.DataFrame({"x": trained})),
        pd.DataFrame({"x": cells}),
    )
    try:
        return encoder.parse(table)[:, 0].tolist()
    except BadCells as error:
        rest = iter(
            later(trained, table["x"].drop(error.faults), **settings)
            if len(error.faults) < len(cells)
            else ()
        )
        return [None if row in error.faults else next(rest) for row in range(len(cells))]


@pytest.mark.parametrize(
    ("trained", "cells", "wanted"),
    [
        (DOLLARS, ["$80,000", "$12,50", "$65,500"], [80_000, None, 65_500]),
        (ENGLISH, ["80,000", "12,50", "65,500"], [80_000, None, 65_500]),
        (GERMAN, ["7.500", "8.200"], [7500, 8200]),
        (GERMAN, ["7.5", "8.25", "1,200"], [7.5, 8.25, 1200]),
        (ENGLISH, ["1,5", "2,25", "7.500"], [1.5, 2.25, 7500]),
        (ENGLISH, ["1,5", "2,25", "7.500", "8.200", "9.100"], [None] * 5),
        (["3,5", "4,25"], ["7.500", "2,5"], [None, 2.5]),
        (["12", "1500"], ["1,500", "3"], [None, 3]),
        (["62%", "86%"], ["90%", "0.9", "90"], [90, None, 90]),
        (["($2,819)", "$792"], ["($5)", "-$1,000.50"], [-5, -1000.5]),
        (["₹867", "₹4756"], ["₹1,23,456"], [123_456]),
        (["1 month", "3 months", "6 months"], ["1 month", "2 weeks"], [1, None]),
        (["69 m2", "74 m2"], ["80 m2"], [80]),
        (pd.to_timedelta([1, 2], "h"), ["1 days 00:00:30"], [86_430]),
        ([True, None, "0", 1], ["FALSE", "1"], [0, 1]),
        (
            ["13/01/1970", "02/03/1970"],
            ["03/01/1970", "01/14/1970", "1970-01-02 12:00"],
            [2, None, 1.5],
        ),
        (["1970-01-13", "1970-03-02"], ["03/01/1970", "Jan 5, 1970"], [None, 4]),
    ],
)
def test_a_later_column_is_read_rightly_or_not_at_all(trained, cells, wanted):
    assert later(trained, cells) == wanted


def test_an_open_decimal_mark_is_settled_by_other_columns_or_by_the_user():
    table = pd.DataFrame({"x": ["8.766", "212", "1.250", "3.100"], "y": ["1,5", "2,25", "3", "4"]})
    assert (
        TableEncoder().fit_transform(table)[0, 0]
        == later(table["x"], ["8.766"], decimal="comma")[0]
        == 8766
    )
    with pytest.raises(BadCells, match="thousands or decimals"):
        TableEncoder().fit(pd.DataFrame({"x": [1.5, 2], "y": [0.5, 1]})).transform(
            table[2:].assign(y=["1,5", "2,5"])
        )


@pytest.mark.parametrize(
    ("trained", "cells", "wanted"),
    [
        (["250.0", "250.00", "0E1", "0E2"], ["250.00", "0E2", "250.000"], [3, 1, -1]),
        (["01", "1", "true", "1.0", "b"], ["1", "true", "01", "1.0", "b"], [1, 1, 0, 1, 2]),
        (
            ["MALE", "FEMALE"],
            ["male", "\uff2d\uff21\uff2c\uff25", "fe male", "other"],
            [1, 1, 0, -1],
        ),
        (["a", "A", "b"], ["A", "\uff21", "B"], [0, -1, 2]),
        (["02101", "10115"], [2101.0, 10115.0], [0, 1]),
        ([1, 2], ["2.0", "1"], [1, 0]),
    ],
)
def test_a_category_is_its_text_or_the_one_that_it_must_mean(trained, cells, wanted):
    assert later(trained, cells, categorical=["x"]) == wanted


@pytest.mark.parametrize(
    ("name", "cells", "kind"),
    [
        ("year", range(1960, 2020), "number"),
        ("price_index", range(100, 700, 10), "number"),
        ("lifetime_revenue", range(10**9, 10**9 + 6 * 10**7, 10**6), "number"),
        ("created_at", range(10**9, 10**9 + 6 * 10**7, 10**6), "date"),
        ("shift", ["08:00-16:00", "16:00-24:00"] * 30, "category"),
        ("seat", [f"{i % 20 + 1}{'AB'[i // 30]}" for i in range(60)], "category"),
        ("note", [f"please call me on line {i}" for i in range(60)], "text"),
    ],
)
def test_the_kind_of_a_column(name, cells, kind):
    assert kind == TableEncoder().detect(pd.DataFrame({name: cells})).columns_[0].NAME


def test_a_missing_value_costs_confidence_as_far_as_the_label_depends_on_it(quick):
    rng, y = np.random.default_rng(0), np.arange(600) % 2
    x = pd.DataFrame(
        {
            "tells": rng.normal(size=600) + 8 * y,
            "idle": rng.normal(size=600),
            "side": rng.choice(["l", "r"], 600),
        }
    )
    model = quick().fit(x, y)
    whole, *incomplete = (
        np.mean(model.confidence(x.assign(**gap)))
        for gap in ({}, {"idle": None}, {"side": None}, {"tells": None})
    )
    assert min(incomplete[:2]) > whole - 0.03 > 0.85 > 0.75 > incomplete[2] > 0.4


def test_records_an_empty_table_and_unseen_values(quick):
    x = pd.DataFrame({"age": np.arange(40) % 20 + 0.5, "ward": ["A", "B"] * 20})
    model = quick(map="plain").fit(x, x["ward"] == "B")
    assert model.predict([{"age": 3, "ward": "B"}, {"ward": "a", "extra": 1}]).tolist() == [
        True,
        False,
    ]
    assert model.predict([]).shape == model.confidence(x[:0]).shape == (0,)
    assert model.predict_set(x[:0], 0.2).shape == (0, 2)
    with pytest.warns(UserWarning, match="never saw: 2 in 'ward'"):
        model.predict(x[:3].assign(ward=["C", "A", "D"]))


def test_dates_give_the_hour_the_weekday_and_the_season_in_any_later_year():
    rng = np.random.default_rng(0)
    times = pd.Series(pd.Timestamp("2020") + pd.to_timedelta(rng.random(1500) * 730, "D"))
    times[1000:] += pd.Timedelta(days=3650)
    y = np.select(
        [times.dt.weekday > 4, times.dt.hour < 8, times.dt.month.isin([6, 7, 8])], [1, 2, 3]
    )
    x = pd.DataFrame({"when": times.dt.strftime("%d/%m/%Y %H:%M")})
    model = SoftMMPClassifier(**QUICK).fit(x[:1000], y[:1000])
    assert model.encoder_.summary() == ["Dates (hour, weekday, season): 'when'"]
    assert model.score(x[1000:], y[1000:]) > 0.9
    assert "unfamiliar" not in model.explain(x[1000:], 0.9).reason
    assert not model.drift(x[1000:][times[1000:].dt.month == 1]).alarm


@pytest.mark.parametrize("tells", [True, False])
def test_many_categories_are_learned_inside_each_fold(tells, quick):
    rng = np.random.default_rng(0)
    shops = rng.integers(300, size=3000)
    x, y = (
        pd.DataFrame({"shop": [f"s{n}" for n in shops], "noise": rng.random(3000)}),
        rng.integers(2, size=3000),
    )
    y = y[shops] if tells else y
    quick(validation_fraction=0.25, map="plain").fit(x[:2000], y[:2000]).save("model")
    model = load("model")
    assert model.validation_.error == pytest.approx(1 - model.score(x[2000:], y[2000:]), abs=0.05)
    assert model.validation_.error < 0.05 if tells else model.history_[0]["error/train"] > 0.3
    assert not tells or model.column_importance(x).index[0] == "shop"


def test_the_target_encoding_is_scikit_learns():
    rng = np.random.default_rng(0)
    x, y = (
        pd.DataFrame({"shop": rng.integers(200, size=1000).astype(str)}),
        rng.integers(2, size=1000),
    )
    model = SoftMMPClassifier(features=TableEncoder(categorical=[0]), map="plain", **QUICK).fit(
        x, y
    )
    got = model.chain_.map.scaling.targets(model.encoder_.encode(x, "cpu"))
    wanted = TargetEncoder(smooth=2.0).fit(x, y).transform(x)
    wanted[x.groupby("shop").transform("size") < 2] = y.mean()
    np.testing.assert_allclose(got + y.mean(), wanted, atol=1e-5)


def tickets(rows, seed=0):
    rng, y = np.random.default_rng(seed), np.arange(rows) % 3
    topics = np.array(
        [
            ["refund", "invoice", "payment"],
            ["password", "login", "account"],
            ["parcel", "courier", "delivery"],
        ]
    )
    fillers = np.array(
        ["please", "help", "with", "my", "the", "today", "urgent", "again", "problem", "about"]
    )
    return [
        " ".join(rng.permutation([*rng.choice(topics[k], 2), *rng.choice(fillers, 4)])) for k in y
    ], y


@pytest.mark.parametrize("beside", [False, True])
def test_text_is_learned_from_and_unknown_words_are_unfamiliar(beside, quick):
    def table(texts):
        return (
            pd.DataFrame({"message": texts, "age": np.arange(len(texts)) % 7}) if beside else texts
        )

    (train, y), (test, truth) = tickets(300), tickets(90, seed=1)
    quick().fit(table(train), y).save("model")
    model = load("model")
    assert model.score(table(test), truth) > 0.95
    assert model.column_importance(table(test)).index[0] == ("message" if beside else "text")
    outliers = model.explain(
        table(["zebras graze quietly beyond wooden fjords"]), model.reject_threshold(0.05)
    )
    assert (outliers.reason[0], outliers.column[0]) == (
        "unfamiliar",
        "message" if beside else "text",
    )
    with pytest.raises(ValueError, match="text column cannot be exported"):
        model.to_module()


@pytest.mark.parametrize(
    "letters", ["abcdefghijklmnopqrstuvwxyz", "абвгдежзиклмнопрстуф", "0123456789"]
)
@pytest.mark.parametrize("classes", [2, 4])
def test_gibberish_does_not_land_on_the_class_of_short_texts(letters, classes):
    rng = np.random.default_rng(0)
    texts, y = tickets(300)
    short = [
        " ".join(rng.choice(["yes", "ok", "sure", "yeah", "fine"], rng.integers(1, 4)))
        for _ in range(100)
    ]
    model = SoftMMPClassifier(**QUICK).fit(texts + short, np.append(y % (classes - 1), [9] * 100))
    outliers = [
        " ".join("".join(rng.choice(list(letters), 6)) for _ in range(1 + n % 3))
        for n in range(200)
    ]
    threshold = model.reject_threshold(0.2)
    assert (model.explain(outliers, threshold).reason == "unfamiliar").mean() >= 0.98
    answer = model.explain(["yes", "ok sure", "Qwzx yes vbnmk jjhgf"], threshold)
    assert answer.reason.tolist() == ["", "", "unfamiliar"]
    assert answer.unknown_words == [[], [], ["Qwzx", "vbnmk", "jjhgf"]]


def test_unknown_names_are_ordinary_beside_other_columns():
    rng, y = np.random.default_rng(0), np.arange(600) % 2
    names = ["".join(rng.choice(list("abcdefghijklmnopqrstuvwxyz"), 7)) for _ in y]
    x = pd.DataFrame({"size": rng.normal(size=600) + 3 * y, "name": names})
    model = SoftMMPClassifier(features=TableEncoder(text=["name"]), **QUICK).fit(x[:300], y[:300])
    assert (model.explain(x[300:], model.reject_threshold(0.2)).reason == "").mean() > 0.9


def test_a_text_model_is_cached_and_its_weights_are_checked(monkeypatch, tmp_path):
    pytest.importorskip("sentence_transformers")
    import transformers

    words = sorted({word for line in tickets(300)[0] for word in line.split()})
    (tmp_path / "vocab.txt").write_text(
        "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])
    )
    transformers.BertTokenizer("vocab.txt").save_pretrained("tiny")
    shape = transformers.BertConfig(
        vocab_size=30,
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=8,
    )
    transformers.BertModel(shape).save_pretrained("tiny")
    encoder, (x, y) = TableEncoder(text_model=str(tmp_path / "tiny"), cache="cache"), tickets(300)
    model = SoftMMPClassifier(features=encoder, **QUICK).fit(x, y)
    model.save("model")
    assert load("model").score(*tickets(90, seed=1)) > 0.9
    monkeypatch.setattr(text._load(encoder.text_model)[0], "encode", pytest.fail)
    assert model.score(x, y) > 0.9

    text._load.cache_clear()
    transformers.BertModel(shape).save_pretrained("tiny")
    with pytest.raises(ValueError, match="not those that this model was trained on"):
        load("model").predict(x)
