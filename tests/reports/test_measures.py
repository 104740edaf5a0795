from pathlib import Path

import pytest
import torch
from sklearn import metrics

from softmmp_torch import SoftMMPClassifier
from softmmp_torch.reports.measures import Measures, read_costs, validation_measures


def fit(x, y, weights=None, **settings):
    model = SoftMMPClassifier(map="plain", n_components=1, max_iter=0, random_state=0, **settings)
    return model.fit(x, y, weights)


def test_the_validation_measures_are_scikit_learns_of_the_held_out_rows(blobs):
    x, y = blobs
    weights = 1.0 + (x[:, 0] > 0)
    model = fit(x, y, weights, metric="f1_macro")
    held_out = model.validation_
    pair = held_out.labels, held_out.predicted
    options = {"sample_weight": weights[held_out.rows]}
    wanted = {
        "error": metrics.zero_one_loss(*pair, **options),
        "balanced_accuracy": metrics.balanced_accuracy_score(*pair, **options),
        "f1_macro": metrics.f1_score(*pair, average="macro", **options),
        "mcc": metrics.matthews_corrcoef(*pair, **options),
        "quadratic_kappa": metrics.cohen_kappa_score(*pair, weights="quadratic", **options),
    }
    measures = validation_measures(model)
    assert measures.values == pytest.approx(wanted)
    assert (measures.name, measures.samples) == ("f1_macro", 300)
    assert measures.loss == pytest.approx(1 - wanted["f1_macro"])


def test_a_mistake_on_a_class_that_the_model_lacks_costs_as_much_as_the_dearest(blobs):
    model = fit(blobs[0], blobs[1] % 2, costs={1: {0: 5}})
    confusion = torch.tensor([[10, 3, 0], [2, 4, 0], [0, 1, 0]])
    measures = Measures.of(model, confusion, log_loss=0.0, samples=20)
    assert (measures.name, measures.loss) == ("cost", pytest.approx((3 + 2 * 5 + 5) / 20))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (",a,b\na,,high\n", "'high' is not a plain number"),
        (",a,b\na,,1\na,,2\n", "has no labels, or those of another"),
        (",a,b\na,,\n", "holds no costs"),
    ],
)
def test_a_bad_cost_matrix_is_refused(text, message):
    Path("costs.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_costs(Path("costs.csv"))


@pytest.mark.parametrize(
    "text", [",a,01\na,,2.5\n01,1,\n", "\ufeffx;a;01\r\n\r\na; ;2,5\r\n01;1;\r\n;;\r\n"]
)
def test_a_cost_matrix_as_people_save_it(text):
    Path("costs.csv").write_bytes(text.encode())
    assert read_costs(Path("costs.csv")) == {"a": {"01": 2.5}, "01": {"a": 1}}
