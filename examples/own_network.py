"""Two networks of one's own for `model=custom`. docs/own_network.md has the commands."""

from torch import nn


def small(width: int = 16, channels: int = 1) -> nn.Module:
    """Build a convolutional network from images `[batch, channels, height, width]`."""
    return nn.Sequential(
        nn.Conv2d(channels, width, 3, padding=1),
        nn.BatchNorm2d(width),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(width, 2 * width, 3, padding=1),
        nn.BatchNorm2d(2 * width),
        nn.ReLU(),
        nn.AdaptiveMaxPool2d(4),
        nn.Flatten(),
        nn.Linear(32 * width, 64),
        nn.ReLU(),
    )


def perceptron(width: int = 64) -> nn.Module:
    """Build a network for a table. Its first layer finds out how many features a row has."""
    return nn.Sequential(nn.LazyLinear(width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())
