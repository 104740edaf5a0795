"""The mixtures' log-densities by the evaluator's kernel, for validation steps and the structure
search."""

from functools import partial

import torch
from torch import Tensor

from softmmp_torch import distributed
from softmmp_torch.nn.mixture import Frames, log_density, turned_log_density
from softmmp_torch.nn.tiling import slices, tile_shape
from softmmp_torch.softmmp.evaluator import uses_numba


def densities_of_turned(coefficients: Tensor, z: Tensor) -> Tensor:
    """`turned_log_density`, which the CPU's kernel gives in one pass over `z`."""
    if not uses_numba(z):
        return turned_log_density(coefficients, z)
    from softmmp_torch.softmmp.evaluator.numba_kernel import numba_log_densities

    return numba_log_densities(coefficients.transpose(1, 2), z)


def densities(frames: Frames, coefficients: Tensor, x: Tensor) -> Tensor:
    """`log_density`, by the kernel wherever it pays to turn the samples."""
    mixtures, candidates, components, _ = coefficients.shape
    # One product serves all unrotated mixtures, and one candidate's full covariances.
    if not frames.rotates or (candidates == 1 and not frames.shared):
        return log_density(frames, coefficients, x)
    floats = max(frames.axes.shape[1] * x.shape[1], candidates * components)
    height, width = tile_shape(len(x), floats, x.device)
    rows = []
    for tile in slices(mixtures, height):
        pieces = (frames[tile].turn(piece.T[None]) for piece in x.split(width))
        rows.append(torch.cat([densities_of_turned(coefficients[tile], z) for z in pieces], dim=2))
    return torch.cat(rows)


def fold_densities(frames: Frames, coefficients: Tensor, x: Tensor) -> Tensor:
    """`[problems, candidates, samples]`: each problem's log-densities of its own fold's samples."""
    folds = zip(slices(len(coefficients), len(coefficients) // len(x)), x, strict=True)
    parts = [
        distributed.map_samples(partial(densities, frames[p], coefficients[p]), z) for p, z in folds
    ]
    return torch.cat(parts)
