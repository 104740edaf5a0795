"""The posterior pseudo-probability (Eq. 1) and the Soft-MMP loss (Eqs. 3 to 6)."""

import math

import torch
from torch import Tensor, nn

from softmmp_torch.devices import widened
from softmmp_torch.nn.labels import check_labels


def pseudo_probability(score: Tensor) -> Tensor:
    """Eq. 1, f = 1 - exp(-κ·p^β), of the score s = log κ + β·log p.

    Classify by s, since f rounds to 0 or 1 and ties. The clamp keeps the gradient finite.
    """
    return -torch.expm1(-score.clamp(-60, 4).exp())


def soft_target_losses(f: Tensor, sign: Tensor, high: Tensor, low: Tensor) -> Tensor:
    """Eqs. 3 and 4, squared: `sign` is +1 on a class's own samples and -1 on the others."""
    shortfall = torch.addcmul((high - low) / 2, sign, (high + low) / 2 - f)
    return shortfall.relu_().square()


def balanced_weights(own: Tensor, weights: Tensor) -> Tensor:
    """Eq. 5's 1/m and 1/n, for a mask `own` and sample weights, both `[classes, samples]`."""
    positive = (weights * own).sum(-1, keepdim=True)
    negative = (weights * ~own).sum(-1, keepdim=True)
    return weights / torch.where(own, positive, negative).clamp(min=1e-30)


def soft_mmp_objective(loss: Tensor, high: Tensor, low: Tensor, omega: float) -> Tensor:
    """Eq. 6: the empirical loss, and a pull that keeps the soft targets apart."""
    return omega * (1 - (high - low)).square() + (1 - omega) * loss


class PseudoProbability(nn.Module):
    """Map log-densities `[samples, classes]` into [0, 1], with a learned κ and β for each class."""

    def __init__(self, n_classes: int, kappa: float = 10.0, beta: float = 0.01) -> None:
        super().__init__()
        self.log_kappa = nn.Parameter(torch.full((n_classes,), math.log(kappa)))
        self.log_beta = nn.Parameter(torch.full((n_classes,), math.log(beta)))

    def score(self, log_density: Tensor) -> Tensor:
        """s = log κ + β·log p, which orders the classes as f does, without its ties."""
        shape = (*self.log_kappa.shape[:-1], 1, -1) if self.log_kappa.ndim > 1 else (-1,)
        return self.log_kappa.view(shape) + self.log_beta.exp().view(shape) * log_density

    def forward(self, log_density: Tensor) -> Tensor:
        return pseudo_probability(self.score(log_density))


class SoftMMPLoss(nn.Module):
    """Eq. 6, averaged over the classes. Its soft targets Ĥ and H̄ are parameters: train them too.

    >>> loss = SoftMMPLoss(n_classes=2)
    >>> round(loss(torch.eye(2), torch.tensor([0, 1])).item(), 6)  # only ω·(1 - d)² is left
    0.0001
    """

    def __init__(
        self, n_classes: int, omega: float = 0.01, high: float = 0.95, low: float = 0.05
    ) -> None:
        super().__init__()
        self.omega = omega
        self.high_logit = nn.Parameter(torch.full((n_classes,), high).logit())
        self.low_logit = nn.Parameter(torch.full((n_classes,), low).logit())

    def per_class(self, f: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        """F of each class, for pseudo-probabilities `[samples, classes]` and `cross_entropy`'s
        labels."""
        f = widened(f, self.high_logit)
        return self.of_shares(
            f, check_labels(labels, f, f.shape[-1]).by_class(f.shape[-1]), weights
        )

    def of_shares(self, f: Tensor, own: Tensor, weights: Tensor | None) -> Tensor:
        """F of each class, for each sample's share `own` in it. A sample with no share in any is
        ignored."""
        high = self.high_logit.sigmoid()
        low = self.low_logit.sigmoid()
        others = own.sum(-1, keepdim=True) - own
        too_low = _weighted_mean((high[..., None, :] - f).relu().square(), own, weights)  # Eq. 3
        too_high = _weighted_mean((f - low[..., None, :]).relu().square(), others, weights)  # Eq. 4
        return soft_mmp_objective(too_low + too_high, high, low, self.omega)

    def forward(self, f: Tensor, labels: Tensor) -> Tensor:
        return self.per_class(f, labels).mean()


def _weighted_mean(losses: Tensor, shares: Tensor, weights: Tensor | None) -> Tensor:
    """Eq. 5's mean over the samples, which is 0 for a class that has none."""
    shares = shares if weights is None else shares * weights[..., None]
    total = shares.sum(-2)
    return (losses * shares).sum(-2) / total.where(total > 0, 1)
