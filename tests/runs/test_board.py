import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from softmmp_torch import SoftMMPClassifier, load
from softmmp_torch.runs.board import hyperparameters
from softmmp_torch.runs.config import resolve
from softmmp_torch.runs.launch import compose

pytestmark = pytest.mark.usefixtures("no_pictures")


def test_the_search_is_on_the_board_as_the_model_has_it(softmmp, table):
    settings = "max_iter=4", "model.map=plain", "model.keep=last", "data.test_fraction=0"
    softmmp("train", "--data", table, *settings, "--out", "run")
    model = load("run")
    board = EventAccumulator("run", {"histograms": 0}).Reload()
    last = {tag: board.Scalars(tag)[-1].value for tag in board.Tags()["scalars"]}
    pseudo = model.chain_.network.pseudo
    assert last["pseudo_probability/beta"] == pytest.approx(pseudo.log_beta.exp().mean().item())
    assert last["pseudo_probability/log_kappa"] == pytest.approx(pseudo.log_kappa.mean().item())
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert last["spent/evaluations"] == metrics["evaluations"]
    assert last["spent/seconds"] == pytest.approx(metrics["train_seconds"])

    rows = pd.read_csv(table, keep_default_na=False, dtype={"kind": str})
    f = model.pseudo_proba(rows)
    is_own = rows["kind"].to_numpy(str)[:, None] == model.classes_
    for tag, wanted in ("own", f[is_own]), ("rival", np.where(is_own, 0, f).max(1)):
        histogram = board.Histograms(f"soft_target/{tag}")[-1].histogram_value
        assert (histogram.num, histogram.sum) == pytest.approx((300, wanted.sum()), rel=1e-3)

    notes = pd.read_csv("run/projector/labels.tsv", sep="\t", keep_default_na=False, dtype=str)
    assert notes["label"].tolist() == rows["kind"].tolist()
    mapped = model.chain_.map(model.encoder_.encode(rows, "cpu").float())
    np.testing.assert_allclose(np.loadtxt("run/projector/features.tsv"), mapped, atol=1e-3)


def test_the_gradients_norm_is_the_length_of_a_step_of_descent_over_its_rate(blobs):
    seen = []
    options = {"lr": 0.5, "adaptive": False}
    model = SoftMMPClassifier("gd", optimizer_options=options, max_iter=3, map="plain")
    model.fit(*blobs, callback=seen.append)
    curves = seen[-1].generations
    shifts = np.array(curves["generation/shift"])
    np.testing.assert_allclose(curves["generation/gradient_norm"], shifts / 0.5, rtol=1e-3)


def test_each_hyperparameter_has_one_type_and_a_table_has_no_settings_of_images():
    pca = ["features=custom", "features._target_=sklearn.decomposition.PCA"]
    sweep = [
        [],
        ["optimizer=cmaes", "model.n_components=3", "model.n_features=null", "max_seconds=2"],
        ["model=ecoc", "model.n_bits=8", "model.patience=null", "data.per_class=9"],
        ["model=ecoc", "model.n_features=20"],
        [*pca, "+features.n_components=3"],
        [*pca, "+features.n_components=mle"],
    ]
    configs = [resolve(compose(overrides)) for overrides in sweep]
    rows = [hyperparameters(config, is_table=False) for config in configs]
    for name in {name for row in rows for name in row}:
        assert len({isinstance(row[name], str) for row in rows if name in row}) == 1, name
    assert (rows[0]["optimizer.sigma"], rows[0]["features.grid"]) == (0.004, 5)
    of_table = hyperparameters(configs[0], is_table=True)
    assert not [name for name in of_table if name.startswith("features.") or "distort" in name]


def test_the_short_codes_preset_moves_its_codewords_and_gains_by_it(softmmp):
    softmmp("train", "-m", "experiment=short_code", "model.code=random,learned", "--out", "sweep")
    fixed, learned = (json.loads(p.read_text()) for p in sorted(Path("sweep").glob("*/*.json")))
    assert fixed["code"]["flips"] == 0 < learned["code"]["flips"]
    assert learned["val_error"] < fixed["val_error"]
