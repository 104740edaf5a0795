"""Train a torchvision network with either head in a plain PyTorch loop, on scikit-learn's digits.

python examples/network_with_head.py softmmp    # or ecoc
tensorboard --logdir runs
"""

import sys

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.tensorboard import SummaryWriter
from torchvision.models.resnet import BasicBlock, ResNet

from softmmp_torch.ecoc import make_code
from softmmp_torch.nn import ECOCHead, SoftMMPHead


def main(kind: str = "softmmp", epochs: int = 6) -> float:
    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.images[:, None] / 16).float().expand(-1, 3, -1, -1)
    labels = torch.tensor(digits.target)
    train, test = torch.randperm(len(labels)).split(1200)

    backbone = ResNet(BasicBlock, [1, 1, 1, 1])
    backbone.conv1, backbone.layer3, backbone.layer4 = (
        nn.Conv2d(3, 64, 3, padding=1),
        nn.Identity(),
        nn.Identity(),
    )
    backbone.fc = nn.Identity()  # The head takes its place, on 128 features.
    head = (
        SoftMMPHead(128, n_classes=10)
        if kind == "softmmp"
        else ECOCHead(128, make_code("one_per_class", 10), learn_code=True)
    )
    optimizer = torch.optim.Adam([*backbone.parameters(), *head.parameters()], lr=0.002)

    @torch.no_grad()
    def test_error() -> float:
        return float((head(backbone.eval()(images[test])).argmax(1) != labels[test]).float().mean())

    with SummaryWriter(f"runs/{kind}_head") as board:
        for epoch in range(epochs):
            backbone.train()
            for batch in train[torch.randperm(len(train))].split(64):
                optimizer.zero_grad()
                loss = head.loss(backbone(images[batch]), labels[batch])
                loss.backward()
                optimizer.step()
            if isinstance(head, ECOCHead) and epoch < epochs // 2:
                board.add_scalar("code/flips", head.update_code(), epoch)
            board.add_scalar("loss", loss.item(), epoch)
            board.add_scalar("error/test", test_error(), epoch)

        # The hybrid goes on with the head alone, on the frozen embeddings, and puts its result
        # back.
        with torch.no_grad():
            embeddings = backbone.eval()(images)
        head.refine(embeddings[train], labels[train], "hybrid", max_iter=20)
        board.add_scalar("error/test", error := test_error(), epochs)

    with torch.no_grad():
        scores, confidence = head.assess(embeddings[test])
    wrong, sure = scores.argmax(1) != labels[test], confidence >= confidence.quantile(0.1)
    print(
        f"Error {error:.1%}; among the most confident nine tenths, {wrong[sure].float().mean():.1%}"
    )
    return error


if __name__ == "__main__":
    main(*sys.argv[1:2])
