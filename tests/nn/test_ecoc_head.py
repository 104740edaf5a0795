import math

import pytest
import torch
from torch.nn import functional

from softmmp_torch.ecoc import make_code
from softmmp_torch.nn import ECOCHead
from softmmp_torch.nn.codes import decode

CODE = make_code("random", 5, 7)


def test_each_bit_is_its_own_network():
    head, x = ECOCHead(4, CODE, hidden=3), torch.randn(6, 4)
    with torch.no_grad():
        head.biases.normal_()
        head.out_biases.normal_()
    for j in range(7):
        hidden = functional.linear(x, head.weights[j], head.biases[j]).relu()
        torch.testing.assert_close(
            head.outputs(x)[:, j], (hidden @ head.out_weights[j] + head.out_biases[j]).tanh()
        )
    assert "code" in dict(head.named_buffers())


def test_the_loss_is_the_bits_cross_entropy():
    head, x, labels = ECOCHead(4, CODE), 30 * torch.randn(20, 4), torch.arange(20) % 5
    wanted = functional.binary_cross_entropy_with_logits(
        2 * head.activations(x), (CODE[labels] + 1) / 2
    )
    torch.testing.assert_close(head.loss(x, labels), wanted)


def test_the_decoders_follow_their_definitions():
    activations = 2 * torch.randn(200, 7)
    outputs = activations.tanh()
    torch.testing.assert_close(
        decode(activations, CODE, "euclidean"), -(torch.cdist(outputs, CODE) ** 2) / 4
    )
    likelihood = functional.logsigmoid(2 * activations[:, None] * CODE).sum(2)
    torch.testing.assert_close(decode(activations, CODE, "likelihood"), likelihood)

    wrong_bits = (outputs.sign()[:, None] != CODE).sum(2)
    nearest_of_the_tied = (1000 * wrong_bits + torch.cdist(outputs, CODE)).argmin(1)
    assert torch.equal(decode(activations, CODE, "hamming").argmax(1), nearest_of_the_tied)


def test_confidence_falls_from_the_codeword_to_the_centre():
    head, confidences = ECOCHead(1, CODE), []
    for strength in 20, 1, 0:
        with torch.no_grad():
            head.out_biases.copy_(strength * CODE[2])
        confidences.append(head.assess(torch.zeros(1, 1))[1].item())
    assert confidences == pytest.approx([1, math.tanh(1), 0])


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ([[1, -1], [1, -1], [-1, 1]], "Rows 0 and 1"),
        ([[1, 1], [1, -1]], "Column 0"),
        ([[0, 1], [1, 0]], r"-1 and \+1"),
        ([[1, -1], [1]], "equal length"),
        ([1, -1], "matrix"),
    ],
)
def test_a_bad_code_is_refused(code, message):
    with pytest.raises(ValueError, match=message):
        ECOCHead(3, code)
