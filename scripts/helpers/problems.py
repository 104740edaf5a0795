"""Problems for the optimizers: smooth ones, rugged ones, and ones whose gradient misleads.

Each objective maps `[runs, population, parameters]` to losses, and its minimum is about 0.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Function = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Problem:
    kind: str
    function: Function
    size: int
    target: float
    """A run is solved at this loss."""
    evaluations: int
    bounds: tuple[float, float] | None = (-5.0, 5.0)

    def starts(self, runs: int) -> Tensor:
        low, high = self.bounds or (-1.0, 1.0)
        uniform = torch.rand(runs, self.size, generator=_generator(), dtype=torch.float64)
        return low + (high - low) * uniform


def _generator() -> torch.Generator:
    return torch.Generator().manual_seed(0)


def _normal(*shape: int) -> Tensor:
    return torch.randn(*shape, generator=_generator(), dtype=torch.float64)


def _grid(start: float, end: float, count: int) -> Tensor:
    return torch.linspace(start, end, count, dtype=torch.float64)


def moved(function: Function, size: int, rotated: bool = False) -> Function:
    """Move a function's minimum from 0 to a random place, and perhaps turn its axes."""
    centre = _normal(size)
    rotation = torch.linalg.qr(_normal(size, size)).Q
    return lambda x: function((x - centre) @ rotation if rotated else x - centre)


def ellipsoid(z: Tensor) -> Tensor:
    return (1e6 ** _grid(0, 1, z.shape[-1]) * z**2).sum(-1)


def rosenbrock(z: Tensor) -> Tensor:
    z = z + 1
    return (100 * (z[..., 1:] - z[..., :-1] ** 2) ** 2 + (1 - z[..., :-1]) ** 2).sum(-1)


def sharp_ridge(z: Tensor) -> Tensor:
    return z[..., 0] ** 2 + 100 * z[..., 1:].norm(dim=-1)


def rastrigin(z: Tensor) -> Tensor:
    return (z**2 + 10 * (1 - (2 * math.pi * z).cos())).sum(-1)


def ackley(z: Tensor) -> Tensor:
    bowl = 20 * (-0.2 * z.square().mean(-1).sqrt()).exp()
    return 20 + math.e - bowl - (2 * math.pi * z).cos().mean(-1).exp()


def levy(z: Tensor) -> Tensor:
    w = 1 + z / 4
    waves = 1 + 10 * (math.pi * w + 1).sin() ** 2
    return (math.pi * w[..., 0]).sin() ** 2 + ((w - 1) ** 2 * waves).sum(-1)


def schaffer(z: Tensor) -> Tensor:
    radii = (z[..., 1:] ** 2 + z[..., :-1] ** 2).sqrt()
    return (radii.sqrt() * (1 + (50 * radii**0.2).sin() ** 2)).mean(-1) ** 2


def cluster(x: Tensor) -> Tensor:
    """Return the Lennard-Jones energy of seven atoms, above that of the best arrangement."""
    atoms = x.unflatten(-1, (7, 3))
    first, second = torch.triu_indices(7, 7, 1)
    attraction = (atoms[..., first, :] - atoms[..., second, :]).square().sum(-1) ** -3
    return (4 * attraction * (attraction - 1)).sum(-1) + 16.505384


def oscillator_network(x: Tensor) -> Tensor:
    """Return the residual of u'' + 9u = 0, u(0) = 1 and u'(0) = 0, for ten tanh units."""
    slopes, biases, weights = x[..., None].chunk(3, dim=-2)
    hidden = (slopes * _grid(0, 2, 24) + biases).tanh()
    steepness = slopes * (1 - hidden**2)
    u = (weights * hidden).sum(-2)
    velocity = (weights * steepness).sum(-2)
    acceleration = (-2 * weights * slopes * hidden * steepness).sum(-2)
    at_start = (u[..., 0] - 1) ** 2 + velocity[..., 0] ** 2
    return (acceleration / 9 + u).square().mean(-1) + at_start


def _populations(rates: Tensor) -> Tensor:
    """Integrate Lotka and Volterra's equations in logarithms, by the symplectic Euler method."""
    birth, predation, death, feeding = (rates / 4).unbind(-1)
    prey = torch.zeros_like(birth)
    predators = prey
    path = []
    for _ in range(12):
        prey = prey + birth - predation * predators.exp()
        predators = predators - death + feeding * prey.exp()
        path += [prey, predators]
    return torch.stack(path, dim=-1)


OBSERVED = _populations(torch.tensor([2.0, 1.2, 3.0, 1.0], dtype=torch.float64))


def predator_prey(x: Tensor) -> Tensor:
    return (_populations(x) - OBSERVED).square().mean(-1)


def chaotic_rollout(x: Tensor) -> Tensor:
    """Return a bowl plus the end of a logistic map's orbit, which grows with the distance."""
    state = x.sigmoid()
    for _ in range(16):
        state = 3.99 * state * (1 - state)
    return ((x - _normal(x.shape[-1])).square() * (1 + state)).sum(-1)


def straight_through(hard: Tensor, soft: Tensor) -> Tensor:
    return soft + (hard - soft).detach()


INPUTS = _normal(64, 12)
TRUE_WEIGHTS = (2 * _normal(12)).round()


def integer_weights(x: Tensor) -> Tensor:
    """Return the error of a linear model on correlated inputs whose weights are rounded."""
    errors = straight_through(x.round(), x) - TRUE_WEIGHTS
    return (errors @ (INPUTS + 2 * INPUTS[:, :1]).T).square().mean(-1)


def sign_units(x: Tensor) -> Tensor:
    """Return the share of mistakes of two sign units' product, on a problem like XOR."""
    inputs = INPUTS[:, :4]
    sums = x.unflatten(-1, (2, 4)) @ inputs.T
    outputs = straight_through(sums.sign(), sums.tanh()).prod(-2)
    wanted = ((inputs[:, 0] + inputs[:, 1]) * (inputs[:, 2] - inputs[:, 3])).sign()
    return (outputs - wanted).square().mean(-1) / 4


def staircase(z: Tensor) -> Tensor:
    return (10 ** _grid(0, 1, z.shape[-1]) * (4 * z).round()).square().sum(-1)


PROBLEMS = {
    "Rotated ellipsoid": Problem("Smooth", moved(ellipsoid, 20, True), 20, 1e-8, 3000),
    "Rosenbrock": Problem("Smooth", moved(rosenbrock, 50), 50, 1e-8, 2000),
    "Predator and prey": Problem("Smooth", predator_prey, 4, 1e-8, 400, (0.1, 5.0)),
    "Physics-informed network": Problem("Smooth", oscillator_network, 30, 1e-5, 2000, None),
    "Lennard-Jones cluster": Problem("Rugged", cluster, 21, 1e-4, 2000, (-1.5, 1.5)),
    "Rastrigin": Problem("Rugged", moved(rastrigin, 3, True), 3, 1e-6, 3000),
    "Ackley": Problem("Rugged", moved(ackley, 10), 10, 1e-4, 3000),
    "Levy": Problem("Rugged", moved(levy, 10), 10, 1e-6, 3000),
    "Schaffer F7": Problem("Rugged", moved(schaffer, 5), 5, 1e-3, 3000),
    "Sharp ridge": Problem("Misleading", moved(sharp_ridge, 8, True), 8, 1e-3, 4000),
    "Chaotic rollout": Problem("Misleading", chaotic_rollout, 8, 1e-6, 2000),
    "Integer weights, straight through": Problem("Misleading", integer_weights, 12, 1e-9, 6000),
    "Sign units, straight through": Problem("Misleading", sign_units, 8, 1e-9, 2000, None),
    "Staircase": Problem("Misleading", moved(staircase, 10, True), 10, 1e-9, 2000),
}
