import itertools
import math

import pytest
import torch

from softmmp_torch.ecoc import make_code
from softmmp_torch.ecoc.designs import code_from_means
from softmmp_torch.ecoc.networks import Batch, Madalines, Perceptrons, activations
from softmmp_torch.linalg import class_means
from softmmp_torch.nn import code_learning
from softmmp_torch.nn.code_learning import (
    CONFUSION_DECAY,
    crowding_gradient,
    expectation_gradient,
    regulariser,
    regulariser_gradient,
    step_code,
)
from softmmp_torch.nn.codes import check_code, hamming_distances, pair_distances
from softmmp_torch.optim.descent import Adam

SHAPES = [(2, 1), (2, 5), (3, 2), (4, 2), (6, 4), (8, 3), (10, 10)]


def flipped(word, bit):
    word = word.clone()
    word[bit] *= -1
    return word


def neighbourhood(word):
    return [word, *(flipped(word, bit) for bit in range(len(word)))]


@pytest.mark.parametrize(("classes", "bits"), [*SHAPES, (26, 5), (1000, 10), (1000, 80)])
@pytest.mark.parametrize("design", ["random", "hadamard"])
def test_designs_are_valid_at_any_possible_length(design, classes, bits):
    assert check_code(make_code(design, classes, bits)).shape == (classes, bits)


@pytest.mark.parametrize(("classes", "bits"), SHAPES)
def test_a_code_from_the_means_is_valid_even_if_they_coincide(classes, bits):
    for means in torch.randn(classes, 3), torch.zeros(classes, 1):
        assert check_code(code_from_means(means, bits, seed=0)).shape == (classes, bits)


def test_a_code_from_the_means_keeps_similar_classes_close():
    means = torch.randn(8, 8).repeat_interleave(2, 0) + 0.8 * torch.randn(16, 8)
    distances = hamming_distances(code_from_means(means, 12, seed=0))
    assert distances.diagonal(1)[::2].mean() < 0.8 * distances.mean()


def test_designs_are_well_separated():
    assert pair_distances(make_code("hadamard", 12)).unique().tolist() == [8]
    assert pair_distances(make_code("random", 10, 10)).min() >= 4


@pytest.mark.parametrize(
    ("design", "bits", "message"),
    [("random", 3, "at least 4"), ("one_per_class", 12, "has 10 bits")],
)
def test_an_impossible_length_is_refused(design, bits, message):
    with pytest.raises(ValueError, match=message):
        make_code(design, 10, bits)


def test_equations_11_and_15_to_17_against_plain_loops():
    code, priors = make_code("random", 6, 5), torch.rand(6, 6)
    pairs = itertools.combinations(code, 2)
    assert regulariser(code) == pytest.approx(sum(math.log(math.dist(a, b)) for a, b in pairs))
    for k, j in itertools.product(range(6), range(5)):
        assert expectation_gradient(priors)[k, j] == pytest.approx(
            (priors[k, 1 + j] - priors[k, 0]) / 2
        )
        wanted = sum(
            (math.dist(flipped(code[k], j), other) - math.dist(code[k], other))
            / 2
            / math.dist(code[k], other)
            for other in code[torch.arange(6) != k]
        )
        assert regulariser_gradient(code, code[k])[j] == pytest.approx(wanted, abs=1e-6)


@pytest.mark.parametrize(
    "code", [make_code("one_per_class", 5), *(make_code("random", *s) for s in SHAPES)]
)
@pytest.mark.parametrize("noise", [0, 0.5])
def test_each_vector_belongs_to_the_nearest_class_that_borders_it(code, noise):
    means = code + noise * torch.randn_like(code)
    claims = {}
    for k, word in enumerate(code):
        for column, vector in enumerate(neighbourhood(word)):
            rank = column > 0, math.dist(vector, means[k]), k, column
            claims.setdefault(tuple(vector.tolist()), []).append(rank)
    owned = code_learning.owned_neighbours(code, means)
    assert set(map(tuple, owned.nonzero().tolist())) == {
        min(ranks)[2:] for ranks in claims.values()
    }


@pytest.mark.parametrize(("classes", "bits"), SHAPES)
def test_steps_keep_the_code_valid_and_flip_one_bit_a_class(classes, bits):
    code = make_code("random", classes, bits)
    for _ in range(30):
        stepped = step_code(
            code, torch.randn_like(code), code != 0, 0.1, 0.0, torch.randperm(classes)
        )
        assert (stepped != code).sum(1).max() <= 1
        code = check_code(stepped)


def test_a_class_sees_the_flips_made_before_its_turn():
    code = torch.tensor([[1.0, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])
    slopes = torch.full((4, 3), -1.0)
    slopes[0, 2] = slopes[1, 1] = 1  # Both want the codeword (1, 1, -1).
    for order in [0, 1, 2, 3], [1, 0, 2, 3]:
        stepped = step_code(code, slopes, code != 0, 0, 0, torch.tensor(order))
        assert (stepped != code).any(1).nonzero().flatten().tolist() == order[:1]


def test_the_e_step_is_equation_10():
    word, priors, output = (
        make_code("random", 4, 5)[0],
        torch.rand(6).softmax(0),
        torch.randn(5).tanh(),
    )
    normal = torch.distributions.Normal(torch.stack(neighbourhood(word)), math.sqrt(1.5))
    wanted = normal.log_prob(output).sum(1) + priors.log()
    joint = code_learning.log_joint(output[None], word[None], priors[None], 1.5)
    torch.testing.assert_close(joint[0], wanted)
    torch.testing.assert_close(
        code_learning.posterior_means(word[None], joint.softmax(1))[0],
        wanted.softmax(0) @ normal.loc,
    )


def test_both_halves_of_an_m_step_raise_e(blobs):
    x, labels = torch.tensor(blobs[0]).float() / 5, torch.tensor(blobs[1])
    codewords, priors = make_code("random", 3, 6)[labels], torch.full((3, 7), 1 / 7)
    networks, generator = Perceptrons(4, 5, 0.0, Adam(0.01)), torch.Generator()
    state = networks.init(6, generator)

    def joint():
        return code_learning.log_joint(
            activations(networks, state.x, x).T.tanh(), codewords, priors[labels], 1.5
        )

    posterior = joint().softmax(1)
    values = [code_learning.expectation(joint(), posterior).sum()]
    batch = Batch(
        x[None], code_learning.posterior_means(codewords, posterior).T, torch.ones(6, len(x))
    )
    for step in range(20):
        state = networks.learn(state, batch, generator, step, 1.0)
    values.append(code_learning.expectation(joint(), posterior).sum())
    priors = class_means(posterior, labels, 3)
    values.append(code_learning.expectation(joint(), posterior).sum())
    assert values[0] < values[1] < values[2]


def test_a_madaline_turns_only_the_fewest_and_least_sure_neurons():
    networks = Madalines(features=1, hidden=5)
    sums = torch.tensor([[2.0, -0.1, -3.0, -0.5, -1.0], [1.0, 0.1, 0.2, -0.1, -2.0]])
    state = networks.init(2, torch.Generator())
    state.x.copy_(torch.stack([sums, torch.zeros(2, 5)], dim=2).flatten(1))
    batch = Batch(torch.ones(1, 1, 1), targets=torch.ones(2, 1), weights=torch.ones(2, 1))
    learned = networks.learn(state, batch, torch.Generator(), 0, 1.0)
    assert (learned.x != state.x).view(2, 5, 2).any(2).nonzero().tolist() == [[0, 1], [0, 3]]
    assert (activations(networks, learned.x, batch.x[0]) > 0).all()


def test_the_crowding_slope_is_the_fall_in_the_chances_of_confusion():
    code = make_code("random", 12, 6)

    def crowding(word):
        return sum(math.exp(-CONFUSION_DECAY * float((word != other).sum())) for other in code[1:])

    falls = [crowding(code[0]) - crowding(code[0] * flip) for flip in 1 - 2 * torch.eye(6)]
    assert crowding_gradient(code, code[0]).tolist() == pytest.approx(falls, abs=1e-5)
