import pytest
import torch
from sklearn.datasets import make_blobs

from softmmp_torch import SoftMMPClassifier
from softmmp_torch.softmmp import shortlists


@pytest.fixture(scope="module")
def crowd():
    x, y = make_blobs(2000, 5, centers=100, cluster_std=1.5, random_state=0)
    return torch.tensor(x).float(), torch.tensor(y)


def test_shortlists_hold_the_pairs_that_matter_with_their_true_scores(crowd):
    x, y = crowd
    validation_steps = []
    for selection in True, False:
        model = SoftMMPClassifier(
            "adam",
            n_components=1,
            data_selection=selection,
            validation_fraction=0.5,
            map="plain",
            random_state=0,
        )
        trainer = model.make_trainer(x, y)
        validation_steps.append(trainer.validate(trainer.init(), torch.Generator()))
    short, full = validation_steps
    watched = short.scores != shortlists.UNLISTED_SCORE
    assert watched.float().mean() == pytest.approx(0.32)
    assert watched[:, torch.arange(len(y)), y].all()
    assert watched[0].gather(1, full.scores[0].topk(3).indices).all()
    torch.testing.assert_close(short.scores[watched], full.scores[watched], rtol=1e-4, atol=1e-4)
    assert short.objective_value == pytest.approx(full.objective_value, rel=0.05)


def test_training_on_shortlists_is_as_accurate_as_on_all_pairs(crowd):
    x, y = crowd
    settings = {"n_components": 1, "max_iter": 40, "validation_fraction": 0, "random_state": 0}
    short, full = (
        SoftMMPClassifier("adam", data_selection=selection, **settings).fit(x[:1500], y[:1500])
        for selection in (True, False)
    )
    assert short.score(x[1500:], y[1500:]) == pytest.approx(
        full.score(x[1500:], y[1500:]), abs=0.01
    )


def test_few_classes_or_a_giant_one_need_no_shortlists():
    assert shortlists.shortlist_length(torch.arange(1000) % 50) == 1000
    assert shortlists.shortlist_length(torch.arange(1000).clamp(max=500)) == 1000
