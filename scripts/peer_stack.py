"""What a user would assemble without us: pycma, and one offspring at a time through torch.distributions."""

import ctypes
import platform

import cma
import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor, distributions
from workloads import OFFSPRING, milliseconds

from softmmp_torch.softmmp.trainer import SoftMMPTrainer


def plain_fitness(theta: Tensor, z: Tensor, own: Tensor, floor: float) -> float:
    """Eq. 6 for one offspring."""
    features = z.shape[1]
    components = (len(theta) - 4) // (2 * features + 1)
    scalars, logits, means, log_variances = theta.split([4, components, *[components * features] * 2])
    deviations = (log_variances.exp() + floor).sqrt()
    normal = distributions.Normal(
        means.view(components, -1), deviations.view(components, -1), validate_args=False
    )
    mixture = distributions.MixtureSameFamily(
        distributions.Categorical(logits=logits), distributions.Independent(normal, 1), validate_args=False
    )
    f = 1 - torch.exp(-torch.exp(scalars[0] + scalars[1].exp() * mixture.log_prob(z)))
    high, low = scalars[2:].sigmoid()
    loss = (high - f[own]).relu().square().mean() + (f[~own] - low).relu().square().mean()
    return float(0.01 * (1 - high + low) ** 2 + 0.99 * loss)


def peer_time(trainer: SoftMMPTrainer, generations: int = 4) -> float:
    """Milliseconds a generation, under the conditions that suit the peer best. Call it last."""
    if platform.libc_ver()[0] == "glibc":
        # Else the peer's large temporaries go back to the system, and cost page faults every time.
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)
    space = trainer.space
    rotated = (trainer.x - space.frames.centres[:, None]) @ space.frames.axes[:, 0]
    options = {"popsize": OFFSPRING, "seed": 1, "verbose": -9}
    strategies = [cma.CMAEvolutionStrategy(start.tolist(), 0.02, options) for start in space.origin]

    def run() -> None:
        for _ in range(generations):
            for k, strategy in enumerate(strategies):
                points, own = strategy.ask(), trainer.folds.labels == k
                thetas = torch.from_numpy(np.array(points)).to(trainer.x)
                strategy.tell(points, [plain_fitness(t, rotated[k], own, space.floor) for t in thetas])

    with threadpool_limits(1, "blas"):  # NumPy's idle threads would take the cores from torch's.
        return milliseconds(run) / generations
