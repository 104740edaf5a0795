"""A backbone of one's own for `features=custom`. docs/own_code.md has the command."""

from torch import Tensor, nn


class RandomFilters(nn.Module):
    """Untrained convolutions, pooled over a grid. A trained network would load its weights here."""

    def __init__(self, channels: int = 1, filters: int = 32) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(channels, filters, kernel_size=7)
        self.pooling = nn.AdaptiveAvgPool2d(4)

    def forward(self, images: Tensor) -> Tensor:
        """From `[images, channels, height, width]` to `[images, features]`."""
        return self.pooling(self.convolution(images).relu()).flatten(1)
