import json

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest
from sklearn.metrics import balanced_accuracy_score

from softmmp_torch import SoftMMPClassifier

QUICK = {"map": "plain", "n_components": 1, "max_iter": 0, "validation_fraction": 0.5, "random_state": 0}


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
    assert (status, report["fixed"], report["broken"]) == (0, (was & ~now).sum(), (now & ~was).sum())
    assert report["broken_rows"][0] == f"later.csv:{np.argmax(now & ~was) + 2}"
    differences = now.astype(float) - was
    margin = 1.96 * differences.std() / 30
    assert report["interval"] == pytest.approx(differences.mean() + np.array([-margin, margin]), abs=1e-3)
    (owls,) = (each for each in report["worse_classes"] if each["clear"])
    assert (owls["label"], report["removed_classes"]) == ("owl", ["owl"])
    assert owls["p_value"] == pytest.approx(binomtest(0, owls["broken"], alternative="less").pvalue, abs=0)
    sure = [each.confidence(later) >= each.reject_threshold(0.1) for each in (old, new)]
    assert report["accepted"]["newly_rejected"] == (sure[0] & ~sure[1]).sum()

    for pair, wanted, verdict in (
        ("old new", 1, "is worse"),
        ("new old", 0, "is better"),
        ("old old", 0, "not clearly"),
    ):
        status, printed, _ = softmmp("compare", *pair.split(), *flags, "--fail-if-worse")
        assert (status, verdict in printed) == (wanted, True)


def test_the_new_models_own_measure_decides(softmmp):
    (x, y), (later, truth) = (draw(seed, [0.9, 0.05, 0.05]) for seed in (0, 1))
    later.assign(kind=truth).to_csv("later.csv", index=False)
    models = save("old", x, y), save("new", x, y, metric="balanced_accuracy")
    status, printed, _ = softmmp("compare", "old", "new", "--data", "later.csv", "--json", "--fail-if-worse")
    report = json.loads(printed)
    assert (status, report["interval"][0] > 0) == (0, True)
    wanted = [balanced_accuracy_score(truth, model.predict(later)) for model in models]
    assert [report["measure"]["old"], report["measure"]["new"]] == pytest.approx(wanted)


@pytest.mark.parametrize("arguments", ["a b", "a --data b", ". --json", "a b --data b --out c.csv"])
def test_the_two_kinds_of_comparison_are_not_mixed(arguments, softmmp, tmp_path):
    (tmp_path / "a").touch()
    status, _, error = softmmp("compare", *arguments.split())
    assert (status, "OLD" in error) == (1, True)
