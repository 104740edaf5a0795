"""Code matrices `[classes, bits]` of -1 and +1: their rules, their distances and their decoders."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

DECODINGS = "euclidean", "hamming", "likelihood"


def check_code(matrix: Any) -> Tensor:
    """`matrix` as a float tensor, if its codewords are distinct and none of its bits is
    constant."""
    try:
        code = torch.tensor(
            np.array(matrix.tolist() if isinstance(matrix, Tensor) else matrix, np.float32)
        )
    except (TypeError, ValueError):
        raise ValueError("A code must be a matrix of numbers, with rows of equal length.") from None
    if code.ndim != 2 or not code.numel() or (code.abs() != 1).any():
        raise ValueError("A code must be a matrix [classes, bits] of -1 and +1 alone.")
    if len(twins := (hamming_distances(code) == 0).triu(1).nonzero()):
        first, second = twins[0].tolist()
        raise ValueError(
            f"Rows {first} and {second} of the code are equal: classes need distinct codewords."
        )
    if len(constant := (code.sum(0).abs() == len(code)).nonzero()):
        raise ValueError(
            f"Column {int(constant[0])} of the code is constant, so it tells no classes apart."
        )
    return code


def hamming_distances(code: Tensor) -> Tensor:
    """The Hamming distances `[classes, classes]` between the codewords (Eq. 20)."""
    return (code.shape[1] - code @ code.T) / 2


def pair_distances(code: Tensor) -> Tensor:
    """The Hamming distance of each pair of classes, once."""
    rows, columns = torch.triu_indices(len(code), len(code), 1, device=code.device)
    return hamming_distances(code)[rows, columns]


def decode(activations: Tensor, code: Tensor, decoding: str, hard: bool = False) -> Tensor:
    """Scores `[..., classes]` from the bits' activations a, `[..., bits]`. The highest score wins.

    The outputs are d = tanh(a), or the sign of a for `hard` threshold networks.

    - "euclidean" is Eq. 2: -‖d - t‖²/4, which counts a confidently wrong bit as 1.
    - "hamming" counts the bits whose sign is wrong. Codewords that tie are ordered by Eq. 2.
    - "likelihood" reads (1 + d)/2 as the probability of +1, and sums the bits' log-probabilities.
    """
    bits = code.shape[1]
    if decoding == "likelihood":
        return activations @ code.T - activations.logaddexp(-activations).sum(-1, keepdim=True)
    outputs = to_outputs(activations, hard)
    euclidean = (2 * outputs @ code.T - outputs.square().sum(-1, keepdim=True) - bits) / 4
    if decoding == "euclidean":
        return euclidean
    return (to_outputs(activations, hard=True) @ code.T - bits) / 2 + euclidean / (bits + 1)


def to_outputs(activations: Tensor, hard: bool) -> Tensor:
    return 1 - 2 * (activations < 0).to(activations) if hard else activations.tanh()


def nearness(outputs: Tensor, codewords: Tensor) -> Tensor:
    """1 on the codeword, falling with the distance to 0 at the centre of the cube and beyond."""
    return (1 - (outputs - codewords).norm(dim=-1) / math.sqrt(outputs.shape[-1])).clamp(min=0)
