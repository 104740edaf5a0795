"""What each mechanism of a default fit earns, by switching it off.

These figures decide what stays, so they are measured on inner splits of the training data.
"""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from scripts.helpers.common import (
    TABLES,
    Split,
    load,
    load_table,
    on_each_core,
    print_table,
    run_parts,
)
from softmmp_torch import SoftMMPClassifier
from softmmp_torch.maps.feature_weights import fit_members
from softmmp_torch.maps.recipes import KernelRecipe, NetworkRecipe

KINDS = {
    "14 tables": TABLES,
    "Adult": ["adult"],
    "Diamonds": ["diamonds"],
    "Letter": ["letter"],
    "Images": ["digits"],
    "Wide": ["wide"],
    "Noise columns": ["diluted"],
}


@dataclass(frozen=True)
class Switch:
    """How a mechanism is switched off: by the user's settings, by a recipe, or by a stand-in."""

    settings: dict[str, Any] = field(default_factory=dict)
    recipes: dict[str, Any] = field(default_factory=dict)
    stand_in: Callable[[], AbstractContextManager[Any]] = nullcontext


def replacing(name: str, value: Any) -> Switch:
    return Switch(stand_in=lambda: patch(f"softmmp_torch.{name}", value))


def equal_shares(data: Any) -> list[float]:
    count = len(data.cached(fit_members, 0).members)
    return [1 / count] * count


def without_gains(learner: Any, x: Any) -> Any:
    return learner.network.of_inputs(x, 1 + 0 * learner.gains)


SWITCHES = {
    "Nothing": Switch(),
    "The networks": Switch({"map": "evidence"}),
    "The kernel": Switch({"map": "network"}),
    "The rival map": Switch({"map": "combined"}),
    "The kernel's later members": Switch(recipes={"kernel_ridge": KernelRecipe(members=1)}),
    "Their fitted shares": replacing("maps.feature_weights._member_shares", equal_shares),
    "The choice of the ridge penalty": Switch(
        recipes={"kernel_ridge": KernelRecipe(penalties=(0.03, 0.03))}
    ),
    "Ranks of skewed columns": replacing("maps.kernel_ridge.MAX_RANKED", 0),
    "The F test of wide data": replacing("maps.feature_weights.FALSE_DISCOVERIES", 0),
    "The piecewise-linear encoding": replacing("maps.binning.MAX_RAMPS", 0),
    "The inputs' gains": replacing("maps.network_training.Learner.forward", without_gains),
    "Label smoothing": Switch(recipes={"networks": NetworkRecipe(label_smoothing=0)}),
    "More than one component": Switch({"n_components": 1}),
    "The choice of the variance floor": Switch({"variance_floor": 1.0}),
    "The hybrid's training": Switch({"max_iter": 0}),
    "Distorted copies": Switch({"n_distortions": 0}),
}


def inner_split(name: str, root: Path) -> Split:
    if name == "wide":
        y = np.arange(1200) % 2
        x = np.random.default_rng(0).normal(size=(1200, 2000))
        x[:, :5] += 1.5 * y[:, None]
        return Split(x[:150], y[:150], x[150:], y[150:])
    if name == "diluted":
        x = np.random.default_rng(0).normal(size=(3000, 25))
        y = x[:, 0] * x[:, 1] + np.sin(2 * x[:, 2]) > 0
        return Split(x[:1000], y[:1000], x[1000:], y[1000:])
    if name == "digits":
        return Split(*_parted(load_digits().images, load_digits().target, 500))
    if name in TABLES:
        data = load_table(name, root, seed=0)
        return Split(*_parted(data.x, data.y, 0.67))
    data = load(name, root) if name == "letter" else load_table(name, root, 0, 16_000, 0.8)
    return Split(*_parted(data.x, data.y, 4000))


def _parted(x: Any, y: np.ndarray, size: float) -> tuple[Any, ...]:
    x, other_x, y, other_y = train_test_split(x, y, train_size=size, stratify=y, random_state=0)
    return x, y, other_x, other_y


def brier_score(root: Path, name: str, mechanism: str) -> float:
    data = inner_split(name, root)
    switch = SWITCHES[mechanism]
    model = SoftMMPClassifier(random_state=0, device="cpu", **switch.settings)
    settings = replace(model.fit_settings(), **switch.recipes)
    with (
        switch.stand_in(),
        patch.object(model, "fit_settings", lambda: settings),
        warnings.catch_warnings(action="ignore"),
    ):
        model.fit(data.x, data.y)
        probabilities = model.predict_proba(data.test_x)
    truth = np.asarray(data.test_y)[:, None] == model.classes_
    return float(np.square(probabilities - truth).sum(1).mean())


def mechanisms(root: Path) -> None:
    names = [name for names in KINDS.values() for name in names]
    scores = on_each_core(brier_score, [(root, name, each) for each in SWITCHES for name in names])

    def ratio(kind: str, mechanism: str) -> str:
        off, on = (
            np.array([scores[root, name, each] for name in KINDS[kind]]) + 0.01
            for each in (mechanism, "Nothing")
        )
        return f"{np.exp(np.log(off / on).mean()):.2f}"

    rows = [[each, *(ratio(kind, each) for kind in KINDS)] for each in list(SWITCHES)[1:]]
    print_table("Brier score, as a ratio to the default's", ["Without", *KINDS], rows)


if __name__ == "__main__":
    run_parts(__doc__, [mechanisms])
