"""Print the lowest declared version of each light dependency, as requirements for pip."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

HEAVY = {"numba", "tensorboard", "torch", "torchvision"}
"""These are large, or bring a runtime of one exact version with them."""


def main() -> None:
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    for requirement in map(Requirement, project["dependencies"]):
        if requirement.name not in HEAVY:
            (lowest,) = (bound.version for bound in requirement.specifier if bound.operator == ">=")
            print(f"{requirement.name}=={lowest}")


if __name__ == "__main__":
    main()
