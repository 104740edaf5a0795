"""The codes to start from or to keep fixed."""

from collections.abc import Callable

import torch
from torch import Tensor

from softmmp_torch.checks import check_choice, check_number
from softmmp_torch.nn.codes import pair_distances

DESIGNS = "one_per_class", "random", "hadamard"
MAX_BITS = 4096


def make_code(design: str, n_classes: int, n_bits: int | None = None, seed: int = 0) -> Tensor:
    """A code `[classes, bits]` with distinct rows and no constant column.

    >>> make_code("one_per_class", 3).tolist()
    [[1.0, -1.0, -1.0], [-1.0, 1.0, -1.0], [-1.0, -1.0, 1.0]]

    Without `n_bits`, each design takes its natural length.
    """
    check_choice("design", design, DESIGNS)
    check_number("n_classes", n_classes, integer=True, min=2)
    check_number("n_bits", n_bits, integer=True, min=1, max=MAX_BITS, allow=[None])
    fewest = (n_classes - 1).bit_length()
    if n_bits is not None and n_bits < fewest:
        raise ValueError(
            f"{n_bits} bits cannot tell {n_classes} classes apart: "
            f"n_bits must be at least {fewest}."
        )
    generator = torch.Generator().manual_seed(seed)
    if design == "one_per_class":
        if n_bits not in (None, n_classes):
            raise ValueError(
                f"A one-per-class code for {n_classes} classes has {n_classes} bits, not {n_bits}."
            )
        return 2 * torch.eye(n_classes) - 1
    if design == "hadamard":
        return _hadamard(n_classes, n_bits or 2**fewest - 1, generator)
    bits = n_bits or 8 * fewest
    return _best_separated(lambda: _random(n_classes, bits, generator), n_classes, bits)


def code_from_means(means: Tensor, n_bits: int | None, seed: int) -> Tensor:
    """A well-separated code whose bits are easy to learn, given the class means
    `[classes, features]`.

    Each bit halves the classes along a random direction, so similar classes mostly share a side.
    Where that brings two classes too close, the answer is the random design.
    """
    fallback = make_code("random", len(means), n_bits, seed)
    generator = torch.Generator().manual_seed(seed)

    def draw() -> Tensor:
        heights = means @ torch.randn(means.shape[1], fallback.shape[1], generator=generator)
        return 2.0 * (heights.argsort(0).argsort(0) >= len(means) // 2) - 1

    code = _best_separated(draw, *fallback.shape)
    return code if 2 * _separation(code)[0] >= _separation(fallback)[0] else fallback


def _hadamard(classes: int, bits: int, generator: torch.Generator) -> Tensor:
    """Columns of Sylvester's matrix: the binary digits of the row first, which keep rows
    distinct."""
    digits = (classes - 1).bit_length()
    matrix = torch.ones(1, 1)
    for _ in range(digits):
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    others = (torch.randperm(len(matrix) - 1, generator=generator) + 1).tolist()
    columns = torch.tensor(sorted(others, key=lambda column: column.bit_count() > 1))
    return matrix[:classes, columns[torch.arange(bits) % len(columns)]]


def _best_separated(draw: Callable[[], Tensor], classes: int, bits: int) -> Tensor:
    tries = max(1, min(1000, classes**3, 20_000_000 // (classes**2 * bits)))
    return max((draw() for _ in range(tries)), key=_separation)


def _random(classes: int, bits: int, generator: torch.Generator) -> Tensor:
    """Every column halves the classes. The first spell out a shuffled numbering, so rows differ."""
    digits = torch.arange((classes - 1).bit_length())
    numbers = torch.randperm(classes, generator=generator)
    halves = torch.rand(classes, bits - len(digits), generator=generator).argsort(0) % 2
    return 2.0 * torch.cat([(numbers[:, None] >> digits) % 2, halves], dim=1) - 1


def _separation(code: Tensor) -> tuple[float, float]:
    """The least distance between rows; then Eq. 11's regulariser, which likes them all alike."""
    distances = pair_distances(code)
    return float(distances.min()), float(distances.log().sum())
