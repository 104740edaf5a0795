"""CMA-ES's constants: recombination weights and learning rates.

Each rate depends on the number of searched parameters, which differs between problems, so each is
a `[problems, 1]` tensor. They are worked out in float64: at 5,000 parameters `c_cov` is near the
resolution of float32.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rates:
    """The symbols are those of Table 4, with `c_cov` split into its two shares as is usual
    today."""

    size: Tensor
    """s, the number of searched parameters."""
    weights: Tensor
    """`[offspring]`, best first: u for the μ parents, then zeros."""
    covariance_weights: Tensor
    """`[problems, offspring]`: the same, but negative for the worst under the active update."""
    mu_eff: Tensor
    c_sigma: Tensor
    d_sigma: Tensor
    c_c: Tensor
    c_1: Tensor
    c_mu: Tensor
    chi: Tensor
    """E‖N(0, I)‖."""
    # The rest follows from the above, and spares each generation a few dozen small operations.
    sigma_kept: Tensor
    sigma_gain: Tensor
    c_kept: Tensor
    c_gain: Tensor
    longest_path: Tensor
    """The squared length of the σ path past which H_σ stalls the path of C."""
    sigma_rate: Tensor
    sigma_drift: Tensor
    """log σ changes by drift + rate·‖path‖."""
    negative: Tensor
    """`[problems, offspring]`: the negative covariance weights, times c_μ and s."""
    decay: Tensor
    stalled_decay: Tensor


def population_size(wanted: int | str, size: int) -> int:
    """The number wanted, or for "auto" Table 4's λ."""
    return 4 + int(3 * math.log(size)) if isinstance(wanted, str) else wanted


def learning_rates(free: Tensor, population: int, *, paper: bool, diagonal: bool) -> Rates:
    """Table 4's constants if `paper`, else those of Hansen's tutorial (2016), with active
    weights."""
    s = free.sum(1, keepdim=True, dtype=torch.float64).clamp(min=1)
    mu = population // 2
    ranks = torch.arange(1, population + 1, dtype=s.dtype, device=s.device)
    raw = math.log(mu + 1 if paper else (population + 1) / 2) - ranks.log()
    weights = torch.where(ranks <= mu, raw, 0) / raw[:mu].sum()
    mu_eff = 1 / weights.square().sum()

    if paper:
        c_sigma = (mu_eff + 2) / (s + mu_eff + 3)
        c_c = 4 / (s + 4)
        rank_mu = ((2 * mu_eff - 1) / ((s + 2) ** 2 + mu_eff)).clamp(max=1)
        c_cov = 2 / (s + math.sqrt(2)) ** 2 / mu_eff + (1 - 1 / mu_eff) * rank_mu
        c_1 = c_cov / mu_eff
        c_mu = c_cov * (1 - 1 / mu_eff)
    else:
        c_sigma = (mu_eff + 2) / (s + mu_eff + 5)
        c_c = (4 + mu_eff / s) / (s + 4 + 2 * mu_eff / s)
        c_1 = 2 / ((s + 1.3) ** 2 + mu_eff)
        c_mu = 2 * (mu_eff - 1.75 + 1 / mu_eff) / ((s + 2) ** 2 + mu_eff)
    if diagonal:  # Far fewer entries to learn, so faster rates (Ros and Hansen, 2008).
        c_1 = c_1 * (s + 2) / 3
        c_mu = c_mu * (s + 2) / 3
    c_mu = torch.minimum(c_mu, 1 - c_1)
    d_sigma = 1 + 2 * (((mu_eff - 1) / (s + 1)).sqrt() - 1).relu() + c_sigma
    chi = s.sqrt() * (1 - 1 / (4 * s) + 1 / (21 * s**2))

    covariance_weights = weights.repeat(len(s), 1)
    if not paper:
        worst = torch.where(ranks > mu, raw, 0)
        worst = worst / -worst.sum()
        no_decay = 1 + c_1 / c_mu
        no_more_noise = 1 + 2 / worst.square().sum() / (mu_eff + 2)
        stays_positive = (1 - c_1 - c_mu) / (s * c_mu)
        covariance_weights += worst * no_decay.minimum(no_more_noise).minimum(stays_positive)

    # H_σ is misprinted in the paper. The tutorial's makes up for the variance that a stalled path
    # lacks.
    longest = chi * (1.5 + 1 / (s - 0.5) if paper else 1.4 + 2 / (s + 1))
    decay = c_1 + c_mu * covariance_weights.sum(1, keepdim=True)
    rates = [s, weights, covariance_weights, mu_eff, c_sigma, d_sigma, c_c, c_1, c_mu, chi]
    for rate in c_sigma, c_c:
        rates += [1 - rate, (rate * (2 - rate) * mu_eff).sqrt()]
    rates += [longest**2, c_sigma / d_sigma / chi, -c_sigma / d_sigma]
    rates += [c_mu * s * covariance_weights.clamp(max=0)]
    rates += [decay, decay if paper else decay - c_1 * c_c * (2 - c_c)]
    return Rates(*(rate.to(free.dtype) for rate in rates))
