"""Train a small CNN with an `ECOCHead` in a plain PyTorch loop, on scikit-learn's digits."""

import torch
from sklearn.datasets import load_digits
from torch import nn

from softmmp_torch.ecoc import make_code
from softmmp_torch.nn import ECOCHead


def main() -> float:
    torch.manual_seed(0)
    digits = load_digits()
    images, labels = torch.tensor(digits.images[:, None] / 16).float(), torch.tensor(digits.target)
    train, test = torch.randperm(len(labels)).split(1200)

    backbone = nn.Sequential(
        nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    )
    head = ECOCHead(in_features=144, code=make_code("hadamard", n_classes=10), hidden=16)
    optimizer = torch.optim.Adam([*backbone.parameters(), *head.parameters()], lr=0.005)
    for _ in range(15):
        for batch in train[torch.randperm(len(train))].split(64):
            optimizer.zero_grad()
            head.loss(backbone(images[batch]), labels[batch]).backward()
            optimizer.step()

    with torch.no_grad():
        scores, confidence = head.assess(backbone.eval()(images[test]))
    wrong, accepted = (scores.argmax(1) != labels[test]).float(), confidence > 0.5
    print(
        f"Error {wrong.mean():.1%}; among the {accepted.sum()} most confident, {wrong[accepted].mean():.1%}"
    )
    return float(wrong.mean())


if __name__ == "__main__":
    main()
