"""What the learned map, the EM start and Soft-MMP's training each earn."""

from pathlib import Path

import numpy as np

from scripts.helpers.common import TABLES, load, load_table, on_each_core, print_table, run_parts
from softmmp_torch import SoftMMPClassifier

GROUPS = {
    "14 small tables": [(name, seed) for name in TABLES for seed in (0, 1)],
    **{name: [(name, 0)] for name in ("satimage", "letter", "adult", "usps", "mnist4k")},
}
STAGES = "one Gaussian", "EM start", "trained"


def errors(root: Path, name: str, seed: int, map: str) -> list[float]:
    """At each of the `STAGES`. The last two share their set-up, through the first checkpoint."""
    if name == "adult":
        data = load_table(name, root, seed, 26_000, 0.8)
    else:
        data = load_table(name, root, seed) if name in TABLES else load(name, root)
    settings, first = {"map": map, "random_state": seed, "device": "cpu"}, {}
    simple = SoftMMPClassifier(n_components=1, max_iter=0, **settings).fit(data.x, data.y)
    trained = SoftMMPClassifier(**settings).fit(
        data.x,
        data.y,
        callback=lambda p: first or first.update({n: t.clone() for n, t in p.checkpoint.items()}),
    )
    start = SoftMMPClassifier(max_iter=0, **settings).fit(data.x, data.y, resume=first)
    return [data.error(model) for model in (simple, start, trained)]


def stages(root: Path) -> None:
    maps = {"Plain map": "plain", "Chosen map": "auto"}
    jobs = [
        (root, *case, map)
        for cases in reversed(GROUPS.values())
        for case in cases
        for map in maps.values()
    ]
    results, rows = on_each_core(errors, jobs), []
    for group, cases in GROUPS.items():
        means = [np.mean([results[root, *case, map] for case in cases], 0) for map in maps.values()]
        rows.append([group, *(f"{error:.2f}" for error in np.ravel(means))])
    print_table(
        "Test error (%)",
        ["Data", *(f"{title}, {stage}" for title in maps for stage in STAGES)],
        rows,
    )


if __name__ == "__main__":
    run_parts(__doc__, [stages])
