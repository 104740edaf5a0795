"""How long a fit may train: in iterations, in evaluations of the objective, or in seconds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Budget:
    """The first limit to be reached ends the training. At least one is set."""

    iterations: int | None
    evaluations: int | None = None
    seconds: float | None = None

    def total(self, done: int, evaluations: float, seconds: float) -> int:
        """The iterations that it allows, going by what the first `done` have taken. One tells the rate."""
        rates = (self.evaluations, evaluations), (self.seconds, seconds)
        limits = [
            int(done * most / spent) if spent else done + 1 for most, spent in rates if most is not None
        ]
        return min(limits if self.iterations is None else [*limits, self.iterations])
