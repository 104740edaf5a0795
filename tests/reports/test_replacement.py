import json

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest
from sklearn.metrics import balanced_accuracy_score

from softmmp_torch import SoftMMPClassifier

QUICK = {
    "map": "plain",
    "n_components": 1,
    "max_iter": 0,
    "validation_fraction": 0.5,
    "random_state": 0,
}


def draw(seed, shares=None):
    rng = np.random.default_rng(seed)
    y = rng.choice(3, 900, p=shares)
    x = pd.DataFrame(rng.normal(size=(900, 3)) + 2.5 * np.eye(3)[y], columns=list("abc"))
    return x, np.array(["cat", "dog", "owl"])[y]


def save(name, x, y, **settings):
    (model := SoftMMPClassifier(**QUICK | settings).fit(x, y)).save(name)
    return model


def test_a_new_model_that_lacks_a_class_and_a_column_is_worse(softmmp):
    (x, y), (later, truth) = draw(0), draw(1)
    later.assign(kind=truth).to_csv("later.csv", index=False)
    old, new = save("old", x, y), save("new", x[y != "owl"][["b", "a"]], y[y != "owl"])
    flags = "--data", "later.csv", "--label", "kind", "--max-error", 0.1
    status, printed, _ = softmmp("compare", "old", "new", *flags, "--json")
    report, was, now = json.loads(printed), old.predict(later) != truth, new.predict(later) != truth
    assert (status, report["fixed"], report["broken"]) == (
        0,
        (was & ~now).sum(),
        (now & ~was).sum(),
    )
    assert report["broken_rows"][0] == f"later.csv:{np.argmax(now & ~was) + 2}"
    differences = now.astype(float) - was
    margin = 1.96 * differences.std() / 30
    assert report["interval"] == pytest.approx(
        differences.mean() + np.array([-margin, margin]), abs=1e-3
    )
    (owls,) = (each for each in report["worse_classes"] if each["clear"])
    assert (owls["label"], report["removed_classes"]) == ("owl", ["owl"])
    assert owls["p_value"] == pytest.approx(
        binomtest(0, owls["broken"], alternative="less").pvalue, abs=0
    )
    sure = [each.confidence(later) >= each.reject_threshold(0.1) for each in (old, new)]
    assert report["accepted"]["newly_rejected"] == (sure[0] & ~sure[1]).sum()

    for pair, wanted, verdict in (
        ("old new", 1, "is worse"),
        ("new old", 0, "is better"),
        ("old old", 0, "not clearly"),
    ):
        status, printed, _ = softmmp("compare", *pair.split(), *flags, "--fail-if-worse")
        assert (status, verdict in printed) == (wanted, True)


def compared(softmmp, *arguments):
    status, printed, _ = softmmp(
        "compare", *arguments, "--data", "later.csv", "--json", "--fail-if-worse"
    )
    return status, json.loads(printed)


def test_worse_by_either_models_measure_is_worse(softmmp):
    (x, y), (later, truth) = (draw(seed, [0.9, 0.05, 0.05]) for seed in (0, 1))
    later.assign(kind=truth).to_csv("later.csv", index=False)
    models = save("usual", x, y), save("fair", x, y, metric="balanced_accuracy")
    wanted = [balanced_accuracy_score(truth, model.predict(later)) for model in models]
    status, report = compared(softmmp, "fair", "usual")
    assert (status, report["interval"][1] < 0, report["measure"]["name"]) == (
        1,
        True,
        "balanced_accuracy",
    )
    assert [report["measure"]["new"], report["measure"]["old"]] == pytest.approx(wanted)
    status, report = compared(softmmp, "usual", "fair")
    verdicts = {each["name"]: each["verdict"] for each in report["measures"]}
    assert (status, verdicts) == (1, {"balanced_accuracy": "better", "error": "worse"})


def test_a_model_that_lacks_the_dearest_class_is_worse_by_its_costs(softmmp):
    (x, y), (later, truth) = (draw(seed, [0.45, 0.45, 0.1]) for seed in (0, 1))
    later.assign(kind=truth).to_csv("later.csv", index=False)
    old = save("old", x, y, costs={"owl": {"cat": 20, "dog": 20}, "cat": {"dog": 3}})
    new = save("new", x[y != "owl"], y[y != "owl"], costs={"cat": {"dog": 3}})
    status, report = compared(softmmp, "old", "new")
    assert (status, report["lost_classes"]) == (1, ["owl"])
    (by_old,) = (each for each in report["measures"] if each["of"] == "old")
    for name, model in ("old", old), ("new", new):
        labels = model.predict(later)
        costs = np.select([truth == "owl", (truth == "cat") & (labels == "dog")], [20, 3], 1)
        assert by_old[name] == pytest.approx((costs * (labels != truth)).mean())


@pytest.mark.usefixtures("no_pictures")
def test_models_of_different_label_columns_are_refused(softmmp):
    for name, seed in ("t.csv", 0), ("later.csv", 1):
        x, _ = draw(seed)
        x.assign(churn=x["a"] > x["b"], fraud=x["c"] > x["b"]).to_csv(name, index=False)
    for label, other in ("churn", "fraud"), ("fraud", "churn"):
        flags = "--label", label, "--ignore", other, "--out", label
        softmmp(
            "train",
            "--data",
            "t.csv",
            *flags,
            "max_iter=0",
            "model.map=plain",
            "model.n_components=1",
        )
    status, _, errors = softmmp("compare", "churn", "fraud", "--data", "later.csv")
    assert (status, "different label columns ('churn', 'fraud')" in errors) == (1, True)


def test_rows_that_either_model_was_trained_on_are_left_out(softmmp):
    draws = [draw(seed) for seed in range(3)]
    save("old", *draws[0]), save("new", *draws[1], map="evidence")
    pd.concat(x.assign(kind=y) for x, y in draws[1:]).to_csv("later.csv", index=False)
    _, printed, errors = softmmp("compare", "old", "new", "--data", "later.csv", "--json")
    report = json.loads(printed)
    assert "The new model was trained on about" in errors
    assert report["samples"] == pytest.approx(450, abs=60)
    assert (
        min(int(row.partition(":")[2]) for row in report["fixed_rows"] + report["broken_rows"])
        > 901
    )
    draws[0][0].assign(kind=draws[0][1]).to_csv("later.csv", index=False)
    assert softmmp("compare", "old", "new", "--data", "later.csv")[0] == 1


@pytest.mark.parametrize("arguments", ["a b", "a --data b", ". --json", "a b --data b --out c.csv"])
def test_the_two_kinds_of_comparison_are_not_mixed(arguments, softmmp, tmp_path):
    (tmp_path / "a").touch()
    status, _, error = softmmp("compare", *arguments.split())
    assert (status, "OLD" in error) == (1, True)
