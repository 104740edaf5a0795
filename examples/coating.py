"""The design of an anti-reflection coating, as an objective for `softmmp minimize`.

docs/own_objective.md has the commands.
"""

import math

import torch
from torch import Tensor

GLASS = 1.52
LOW, HIGH = 1.38, 2.35
"""The refractive indices of magnesium fluoride and of titanium dioxide."""


class Coating:
    """Gives the percentage of visible light that coated glass reflects at normal incidence.

    The parameters are the layers' thicknesses in nanometres, from the air to the glass. The layers
    are of the low and the high index in turn. Interference makes many local minima.
    """

    def __init__(self, layers: int = 6) -> None:
        self.indices = [HIGH if layer % 2 else LOW for layer in range(layers)]
        self.wavelengths = torch.linspace(400, 700, 31, dtype=torch.float64)
        self.x0 = torch.full((1, layers), 60.0, dtype=torch.float64)
        self.bounds = 0.0, 200.0

    def __call__(self, thicknesses: Tensor) -> Tensor:
        """Map `[problems, population, layers]` to `[problems, population]`."""
        # The transfer-matrix method carries the electric and the magnetic field outwards.
        electric = torch.tensor(1.0)
        magnetic = torch.tensor(GLASS)
        for layer, index in reversed(list(enumerate(self.indices))):
            phase = 2 * math.pi * index * thicknesses[..., layer, None] / self.wavelengths
            outer = phase.cos() * electric + 1j * phase.sin() * magnetic / index
            magnetic = phase.cos() * magnetic + 1j * phase.sin() * electric * index
            electric = outer
        reflected = (electric - magnetic) / (electric + magnetic)
        return 100 * reflected.abs().square().mean(-1)
