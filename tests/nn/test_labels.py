"""The heads take labels as `cross_entropy` does."""

import copy

import pytest
import torch
from torch.nn import functional

from softmmp_torch.ecoc import make_code
from softmmp_torch.nn import ECOCHead, SoftMMPHead, SoftMMPLoss

CLASSES = 120
"""More than 100, so that -100 would be a valid index."""


@pytest.fixture(params=["softmmp", "ecoc", "learning ecoc"])
def head(request):
    if request.param == "softmmp":
        return SoftMMPHead(6, CLASSES)
    return ECOCHead(6, make_code("one_per_class", CLASSES), 2, learn_code=request.param != "ecoc")


@pytest.fixture
def batch():
    return torch.randn(21, 6), torch.randint(CLASSES, (21,))


def after_two_steps(head, features, labels):
    """The second loss, and all that the two have left in a copy of the head."""
    head = copy.deepcopy(head)
    head.loss(features, labels)
    (loss := head.loss(features, labels)).backward()
    return [loss, *head.buffers(), *(each.grad for each in head.parameters())]


def test_an_ignored_sample_is_as_good_as_absent(head, batch):
    features, labels = batch
    padding = torch.tensor([torch.nan, 1e6, 0]).repeat(10)[:, None].expand(-1, 6)
    padded = torch.cat([padding, features]), torch.cat([torch.full((30,), -100), labels])
    torch.testing.assert_close(after_two_steps(head, *padded), after_two_steps(head, *batch))
    assert all(
        each.isfinite().all() for each in after_two_steps(head, features, torch.full((21,), -100))
    )


def test_one_hot_labels_and_narrow_integers_are_class_numbers(head, batch):
    features, labels = batch
    for same in functional.one_hot(labels, CLASSES).float(), labels.to(torch.uint8):
        torch.testing.assert_close(
            after_two_steps(head, features, same), after_two_steps(head, *batch)
        )


def test_a_soft_label_weighs_its_classes(head, batch):
    features, labels = batch
    head.loss(*batch)
    head.eval()
    one, other = (
        functional.one_hot(each[:1], CLASSES).float() for each in (labels, (labels + 1) % CLASSES)
    )
    soft = head.loss(features[:1], 0.75 * one + 0.25 * other)
    repeated = head.loss(features[:1].expand(4, -1), torch.cat([one, one, one, other]).argmax(1))
    torch.testing.assert_close(soft, repeated)


BAD = {
    r"shape \[21, 1\]": lambda labels: labels[:, None],
    r"shape \[1\]": lambda labels: labels[:1],
    r"float32 of shape \[21\]": lambda labels: labels.float(),
    "torch.bool": lambda labels: labels > 0,
    "from 0 to 119.*got -1": lambda labels: labels * 0 - 1,
    "from 0 to 119.*got 120": lambda labels: labels * 0 + CLASSES,
    "sum to 1": lambda labels: torch.ones(21, CLASSES),
}


@pytest.mark.parametrize("message", BAD)
def test_other_labels_are_refused_by_name(message, head, batch):
    features, labels = batch
    for loss, x in (head.loss, features), (SoftMMPLoss(CLASSES), torch.rand(21, CLASSES)):
        with pytest.raises(ValueError, match=message):
            loss(x, BAD[message](labels))


def test_a_compiled_loss_ignores_and_refuses_alike(head, batch):
    features, labels = batch
    torch._dynamo.reset()
    compiled = torch.compile(copy.deepcopy(head).loss, fullgraph=True, backend="aot_eager")
    labels[::3] = -100
    torch.testing.assert_close(compiled(features, labels), head.loss(features, labels))
    with pytest.raises(RuntimeError, match="from 0 to 119"):
        compiled(features, labels.clamp(min=-1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_head_in_half_precision_follows_the_full_one(dtype, head, batch):
    features, labels = (30 * batch[0]).to(dtype), batch[1]
    half = copy.deepcopy(head).to(dtype)
    full = copy.deepcopy(half).float()
    for _ in range(3):
        losses = half.loss(features, labels).float(), full.loss(features.float(), labels)
    torch.testing.assert_close(*losses, rtol=0.02, atol=0.01)
    assert half(300 * features).isfinite().all()
