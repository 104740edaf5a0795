"""The thresholds by which the learned maps are fitted. Tests and benchmarks pass other values."""

from dataclasses import dataclass


@dataclass(frozen=True)
class NetworkRecipe:
    """How the small networks are trained."""

    hidden: int = 64
    learning_rate: float = 0.04
    decay: float = 2.0
    """Over the whole training, the weights would shrink by e to this power."""
    label_smoothing: float = 0.03
    epochs: int = 6
    min_steps: int = 110
    max_steps: int = 1500
    """Past this, there are only as many steps as it takes to see every row once."""
    batch_sizes: tuple[int, int] = 128, 512
    """The least and the greatest."""


@dataclass(frozen=True)
class KernelRecipe:
    """How the kernel ridge ensemble is fitted."""

    members: int = 4
    penalties: tuple[float, ...] = 0.003, 0.03, 0.3, 2.0
    landmarks_per_root: int = 14
    """A member's landmarks for the square root of its samples, up to `usual_landmarks`."""
    usual_landmarks: int = 700
    landmarks_per_class: int = 12
    max_landmarks: int = 1600
    max_samples: int = 10_000
    """Further samples are the networks' to gain from."""
    max_rows_with_copies: int = 120_000
    """The limit in its place, for images with their distorted copies."""
