import numpy as np
import pytest
import torch
from torch.utils import data

from softmmp_torch import SoftMMPClassifier
from softmmp_torch.readers.datasets import read_dataset

X = torch.arange(20.0).view(10, 2)
Y = torch.arange(10) % 2
PAIRS = data.TensorDataset(X, Y)


class Indexed:
    def __init__(self, items):
        self.items = list(items)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


class Stream(data.IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"batch_size": 4, "shuffle": True, "drop_last": True}, range(10)),
        ({"batch_size": None, "shuffle": True}, range(10)),
        ({"sampler": data.SubsetRandomSampler([7, 2, 5])}, [7, 2, 5]),
        ({"sampler": data.WeightedRandomSampler([0, 9, 1] + [0] * 7, 50)}, [1, 2]),
        ({"batch_sampler": [[3, 1], [8]]}, [3, 1, 8]),
    ],
)
def test_a_loader_gives_each_of_its_samples_once_and_draws_nothing(options, rows):
    before = torch.get_rng_state()
    x, y = read_dataset(data.DataLoader(PAIRS, **options))
    assert (x.tolist(), y.tolist()) == (X[list(rows)].tolist(), Y[list(rows)].tolist())
    assert torch.equal(torch.get_rng_state(), before)


def test_a_loaders_own_collation_counts():
    def collate(items):
        x, y = data.default_collate(items)
        return {"twice": 2 * x[:, 0]}, y

    table, y = read_dataset(data.DataLoader(Stream(), 4, collate_fn=collate, drop_last=True))
    assert (table["twice"].tolist(), y.tolist()) == ((2 * X[:, 0]).tolist(), Y.tolist())


def test_a_loader_and_a_bare_data_set_give_the_model_of_their_arrays(blobs):
    x, y = blobs
    model = SoftMMPClassifier(max_iter=0, map="plain", validation_fraction=0.5, random_state=0)
    wanted = model.fit(x, y).predict_proba(x)
    pairs = Indexed(zip(x.tolist(), y, strict=True))
    for given in pairs, data.DataLoader(pairs, 32, shuffle=True):
        np.testing.assert_array_equal(model.fit(given).predict_proba(given), wanted)
        assert model.score(given) == model.score(x, y)
    np.testing.assert_array_equal(model.predict_proba(Indexed(x.tolist())), wanted)
